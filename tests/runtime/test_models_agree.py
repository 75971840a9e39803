"""A whole model's logits depend on its tokens, and on nothing else."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from hdcc.runtime import ArtifactError, HdccError, InputError, kernel_sets, load, load_mesh
from hdcc.runtime.feeds import Feed, in_rounds
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role, encode_model
from hdcc.runtime.program import ENGINES
from hdcc.runtime.verify.models import LiteralRun
from hdcc.runtime.verify.tracing import StageTracer

from ..random_models import OF_BLOCKS, StageBuilder, random_model
from ..random_programs import random_program

REMEMBERING = [Opcode.ATTEND, Opcode.DECAY, Opcode.LAG, Opcode.PREFIX_MEAN, Opcode.ATTEND]
CARRYING = [Opcode.CONVOLVE, Opcode.DELTA_RULE, Opcode.DECAY, Opcode.ATTEND]
MIXING = [Opcode.STATE_SPACE, Opcode.EXPERTS, Opcode.ATTEND, Opcode.EXPERTS]


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(24, size=count)


@pytest.mark.parametrize("code", OF_BLOCKS, ids=lambda code: code.name.lower())
def test_each_operation_agrees_on_every_kernel_set(code):
    varied = 0
    for seed in range(40 if code is Opcode.ATTEND else 16):
        data = random_model(seed, [code])
        ids = tokens(150 if code is Opcode.ATTEND else 30, seed)
        run = LiteralRun(load(data, "literal"), ids)
        for isa in kernel_sets():
            fast = load(data, isa=isa, threads=1)
            assert run.differs(fast) is None, seed
        varied += len(np.unique(fast(ids))) > 24
    assert varied > 8


@pytest.mark.parametrize("seed", range(24))
def test_a_random_model_agrees_and_stays_within_its_proof(seed):
    data, ids = random_model(seed, mesh=seed % 2), tokens(70, seed)
    run = LiteralRun(load(data, "literal"), ids)
    for isa in kernel_sets():
        model = load(data, isa=isa, threads=1 + seed % 3)
        assert run.differs(model) is None
    stage = [listed.role for listed in model.file.listed].index(Role.BLOCK)
    proofs = model.proofs(stage)
    for noted in StageTracer(model, stage, ids[:5], counts=False).tokens():
        values = [words for signal, words in noted if signal.name.endswith("_value")]
        for proof, value in zip(proofs, values, strict=True):
            assert proof.low <= value.min() <= value.max() <= proof.high


@pytest.mark.parametrize("engine", ENGINES)
def test_a_feed_gets_the_hidden_states_that_the_head_reads(engine):
    model, ids = load(random_model(1, width=24), engine), tokens(150).astype(np.uint32)
    logits, hidden = np.empty((2, 100, 24), np.float32)
    for feeds in in_rounds([Feed(model.stream().cache, ids, logits, hidden)], 80):
        model.engine.advance(feeds)
    assert logits.tobytes() == model(ids)[50:].tobytes()
    assert len(np.unique(hidden)) > 24
    assert np.array_equal(np.rint(hidden * 2**24) / 2**24, logits)  # This head shows its input.


@pytest.mark.parametrize("seed", range(18))
def test_chunks_batches_threads_truncation_and_saving_change_nothing(seed):
    codes = REMEMBERING if seed < 10 else CARRYING if seed < 14 else MIXING
    rng, data = np.random.default_rng(seed), random_model(seed, codes, mesh=True)
    sequences = [tokens(n, seed + n) for n in (1, 47, 64, 65, 200)]
    literal = load(data, "literal")
    expected = [literal(ids) for ids in sequences]
    fast = load(data, isa=rng.choice(kernel_sets()), threads=1 + seed % 4)
    assert fast(sequences[-1]).tobytes() == expected[-1].tobytes()
    model = fast if seed % 5 else literal
    streams = [model.stream() for _ in sequences]
    while any(s.position < len(ids) for s, ids in zip(streams, sequences, strict=True)):
        starts, sizes = [s.position for s in streams], rng.choice([0, 1, 1, 5, 30, 100], 5)
        chunks = [ids[at:][:n] for ids, at, n in zip(sequences, starts, sizes, strict=True)]
        found = model.advance(streams, np.concatenate(chunks), [*map(len, chunks)])
        wanted = [y[at:][:n] for y, at, n in zip(expected, starts, sizes, strict=True)]
        assert found.tobytes() == np.concatenate(wanted).tobytes()
        chosen = rng.integers(5)
        stream, position = streams[chosen], streams[chosen].position
        if position < 190:
            if rng.random() < 0.5:
                stream.mark()
            stream(tokens(9, chosen))
            stream.truncate(max(position - rng.choice([0, 0, 7]), 0))
        other = literal if model is fast else fast
        streams[chosen] = rng.choice(
            [stream.copy(), model.stream(other.stream(stream.save()).save())]
        )


@pytest.fixture(scope="module", params=ENGINES)
def model(request):
    return load(random_model(1, [*REMEMBERING, *CARRYING[:2]], context=100), request.param)


def test_last_batches_and_single_steps_are_rows_of_the_whole(model):
    ids = tokens((3, 70))
    whole = model(ids)
    assert whole.shape == (3, 70, 24) and whole.dtype == np.float32
    assert np.array_equal(model(ids, last=True), whole[:, -1])
    assert np.array_equal(model.stream()(ids[1].tolist(), last=True), whole[1, -1])
    assert np.array_equal(model.advance([model.stream() for _ in ids], ids[:, 0]), whole[:, 0])


def test_a_call_longer_than_a_round_gives_the_same(model, monkeypatch):
    ids = tokens((2, 50))
    whole = model(ids)
    monkeypatch.setattr("hdcc.runtime.model_stream.ROUND_TOKENS", 7)
    assert np.array_equal(model(ids), whole)
    assert np.array_equal(model(ids, last=True), whole[:, -1])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([3, 24], "token 1 has the id 24; the vocabulary has ids 0 to 23"),
        ([-1], "the id -1"),
        ([2**32], "the id 4294967296"),
        ([1.0], "integers"),
        ("text", "encode"),
        ([], "empty"),
        ([[1, 2]], "one sequence"),
        ([1] * 91, r"101 tokens \(10 so far, and 91 more\) do not fit .* of 100"),
    ],
)
def test_an_error_leaves_the_stream_as_it_was(model, given, message):
    stream = model.stream()
    stream(tokens(10))
    before = stream.save()
    with pytest.raises(InputError, match=message):
        stream(given)
    assert stream.save() == before


def test_when_one_stream_cannot_advance_none_does(model):
    empty, full = model.stream(), model.stream()
    full(tokens(100))
    with pytest.raises(InputError, match="do not fit"):
        model.advance([empty, full], [1, 2])
    with pytest.raises(HdccError, match="already in use"):
        model.advance([empty, empty], [1, 2])
    with pytest.raises(InputError, match="another model"):
        model.advance([empty, load(model.data).stream()], [1, 2])
    with pytest.raises(InputError, match="cannot keep 101"):
        full.truncate(101)
    assert (empty.position, full.position) == (0, 100)


def test_an_interrupted_call_is_taken_back(model, monkeypatch):
    stream, advance = model.stream(), model.engine.advance
    expected = model(tokens(20))
    stream(tokens(20)[:5])

    def interrupted(feeds):
        advance(feeds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine, "advance", interrupted)
        stream(tokens(30, 9))
    assert np.array_equal(stream(tokens(20)[5:]), expected[5:])


def test_streams_pickle_and_copy(model):
    stream = model.stream()
    stream(tokens(9))
    twins = pickle.loads(pickle.dumps(stream)), copy.deepcopy(stream), copy.copy(stream)
    expected = stream([4])
    assert all(np.array_equal(twin([4]), expected) for twin in twins)
    assert stream.tokens.tolist() == [*tokens(9), 4]


def test_a_loaded_model_outlives_its_file_and_notices_a_change_in_place(tmp_path):
    path, first = tmp_path / "model.hdc", load(random_model(1))
    first.save(path)
    model = load(tmp_path, "literal")
    load(random_model(2)).save(path)
    assert np.array_equal(model([1, 2]), first([1, 2])) and model.data == first.data
    model = load(path)
    path.write_bytes(first.data)
    with pytest.raises(ArtifactError, match="changed since it was opened"):
        model.save(tmp_path / "copy.hdc")
    assert not (tmp_path / "copy.hdc").exists()


def test_a_model_and_a_mesh_are_not_taken_for_each_other(tmp_path):
    load(random_model(1)).save(tmp_path / "model.hdc")
    with pytest.raises(HdccError, match="is a whole model"):
        load_mesh(tmp_path / "model.hdc")
    with pytest.raises(HdccError, match="is not a compiled mesh"):
        load(random_program(0)).save(tmp_path / "model.hdc")


@pytest.mark.parametrize("bits", range(2, 10))
def test_each_width_of_weights_agrees_as_a_tied_head_in_whole_and_narrow_panels(bits):
    """The tokens take every path: escaped, alone, in groups and in tiles, on 1 and 3 threads."""
    entry, head = StageBuilder(bits, 352, 200), StageBuilder(bits, 352, 200)
    entry.header = head.header = 0, 40
    entry.push(Opcode.BIND, 352, 0, entry.table(np.full(352, 1 << 26)))
    a = head.push(Opcode.RMS_NORM, 352, 0, group=352, centred=0, epsilon_root=9)
    head.matrix(a, 299, bits)
    head.operations[-3].parameters.update(bits=8, escape=62)
    data = encode_model([entry.stage(Role.ENTRY), head.stage(Role.HEAD)], 299, 200, {})
    ids = np.arange(298, 0, -2)
    expected = load(data, "literal")(ids)
    for isa, threads in itertools.product(kernel_sets(), (1, 3)):
        stream = load(data, isa=isa, threads=threads).stream()
        found = [stream(part) for part in np.split(ids, np.cumsum([2, *range(1, 10), 13, 16, 17]))]
        assert np.concatenate(found).tobytes() == expected.tobytes(), isa
