"""The fast engine's shortcuts for long contexts, pieces of matrices and wide vocabularies."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hdcc.runtime import kernel_sets, load
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role, encode_model

from ..random_models import StageBuilder, random_model


def model_with(head, width, vocabulary, context=64):
    """A model whose logits are the last value of `head`, which reads a random row of each token."""
    table, entry = StageBuilder(1, width, 64), StageBuilder(2, width, 64)
    table.header = entry.header = head.header = 0, 40
    table.matrix(standardised(table, width), vocabulary, 8)
    entry.push(Opcode.BIND, width, 0, entry.table(np.full(width, 1 << 26)))
    stages = [table.stage(Role.TABLE), entry.stage(Role.ENTRY), head.stage(Role.HEAD)]
    return encode_model(stages, vocabulary, context, {})


def standardised(stage, width):
    return stage.push(Opcode.RMS_NORM, width, 0, group=width, centred=0, epsilon_root=9)


def assert_every_way_agrees(data, ids):
    expected = load(data, "literal")(ids)
    assert len(np.unique(expected)) > expected.shape[1]
    for isa, threads in itertools.product(kernel_sets(), (1, 2, 5)):
        stream = load(data, isa=isa, threads=threads).stream()
        found = [stream(part) for part in np.split(ids, [1, 2, 4])]
        assert np.concatenate(found).tobytes() == expected.tobytes(), (isa, threads)


@pytest.mark.parametrize("seed", range(16))
def test_threads_that_share_a_lone_tokens_keys_give_what_one_thread_does(seed):
    """The tokens change along the way, so that each part has another best score."""
    data = random_model(seed, [Opcode.ATTEND] * 2, context=4096)
    ids = np.random.default_rng(seed).integers(3, size=1090) + np.arange(1090) // 50
    expected = load(data, threads=1)(ids)
    for isa, threads in zip(itertools.cycle(kernel_sets()), (2, 3, 4, 7)):
        stream = load(data, isa=isa, threads=threads).stream()
        for at in 256, 319, 320, 700, 1088, 1089:
            if at > stream.position:
                stream(ids[stream.position : at], last=True)
            assert stream(ids[at : at + 1]).tobytes() == expected[at].tobytes(), (isa, at)


@pytest.mark.parametrize("rows", [(64, 192, 320), (5, 70, 300, 1), (40,) * 8], ids=str)
def test_a_matrix_in_pieces_is_put_back_in_order(rows):
    head, width = StageBuilder(0, 256, 64), sum(rows)
    source, pieces = standardised(head, 256), []
    for bits, count in enumerate(rows):
        pieces.append(head.matrix(source, count, 2 + bits % 7))
        head.operations[pieces[0] - 2].parameters.update(bits=8, escape=62)
        own = head.operations[-1]
        head.operations[-1] = replace(own, arguments=(pieces[0] - 2, own.arguments[1]))
    owners = np.random.default_rng(0).permutation(np.repeat(range(len(rows)), rows))
    order = np.argsort(np.argsort(owners, kind="stable"))
    head.push(Opcode.GATHER, width, head.push(Opcode.CONCATENATE, width, *pieces), indices=order)
    assert_every_way_agrees(model_with(head, 256, width), np.arange(19))


@pytest.mark.parametrize("bits", range(2, 9))
def test_any_number_of_tokens_takes_a_deep_matrix_in_chunks(bits):
    """Each size of tile has several chunks, the last of them short. Some of the tokens escape."""
    depth, sizes = 8192 + 96, [*range(1, 9), 11, 13, 18, 19, 23, 50]
    head = StageBuilder(bits, 32, 256)
    deep = head.push(Opcode.GATHER, depth, 0, indices=head.rng.integers(32, size=depth))
    quantise = head.operations[head.matrix(deep, 150, bits) - 2]
    ids, found = np.arange(sum(sizes)) % 150, set()
    for escape in 62, 22:
        quantise.parameters.update(bits=8, escape=escape)
        data = model_with(head, 32, 150, 256)
        found.add(expected := load(data, "literal")(ids).tobytes())
        for isa, threads in itertools.product(kernel_sets(), (1, 2)):
            stream = load(data, isa=isa, threads=threads).stream()
            parts = [stream(part) for part in np.split(ids, np.cumsum(sizes[:-1]))]
            assert np.concatenate(parts).tobytes() == expected, (isa, threads, escape)
    assert len(found) == 2


def test_threads_that_split_a_tiles_rows_give_what_one_thread_does():
    codes = [Opcode.RMS_NORM, Opcode.HADAMARD, Opcode.ROPE, Opcode.ACTIVATE, Opcode.GATHER]
    for seed in range(4):
        data, ids = random_model(seed, codes, width=1024), np.arange(23)
        expected = load(data, threads=1)(ids).tobytes()
        assert [load(data, threads=count)(ids).tobytes() for count in (2, 5)] == [expected] * 2


@pytest.mark.parametrize("width", [15, 16, 17, 40, 112, 113, 300])
def test_a_gather_takes_any_channels_up_to_the_last(width):
    head, rng = StageBuilder(0, width, 64), np.random.default_rng(width)
    indices = [width - 1, *rng.integers(width, size=74)]
    head.push(Opcode.GATHER, 75, standardised(head, width), indices=indices)
    assert_every_way_agrees(model_with(head, width, 75), np.arange(19))


def test_both_engines_pick_the_same_token_of_thousands():
    """The fast one lists only those near the top, unless the draw or a limit reaches past them."""
    head, rng, picked = StageBuilder(0, 16, 64), np.random.default_rng(0), set()
    head.matrix(standardised(head, 16), 3001, 8)
    data = model_with(head, 16, 3001)
    literal, fast = load(data, "literal"), [load(data, isa=isa) for isa in kernel_sets()]
    for position in range(600):
        logits = rng.normal(size=3001) * rng.choice([0, 1e-6, 0.2, 3, 1e4, 1e30])
        logits = logits.round(rng.choice([0, 9])) + rng.choice([0, -40, 1e5])
        logits[rng.integers(3001)] += rng.choice([0, 10, 10.5])
        sampling = {
            "temperature": rng.choice([0, 1e-9, 0.3, 1, 1, 1, 3, 1000]),
            "top_k": rng.choice([0, 0, 0, 1, 5, 24, 25, 500, 9999]),
            "top_p": rng.choice([0, 0, 0.3, 0.95, 0.999]),
        }
        picked.add(expected := literal.sample(logits, position, **sampling))
        assert [model.sample(logits, position, **sampling) for model in fast] == [expected] * len(
            fast
        )
    assert len(picked) > 300
