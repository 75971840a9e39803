"""A draft mesh in a model's file: it changes no digest, is checked, and runs in both engines."""

import hashlib
import pickle

import numpy as np
import pytest
from hdcc.runtime import ArtifactError, InputError, kernel_sets, load
from hdcc.runtime.format.draft import DraftMesh
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role
from hdcc.runtime.verify.models import LiteralRun

from ..random_models import StageBuilder, random_draft, random_model, with_random_draft

IDS = np.arange(9) * 5 % 24


@pytest.fixture(scope="module")
def plain():
    return load(random_model(1, width=16), threads=1)


@pytest.mark.parametrize("seed", range(6))
def test_the_engines_agree_on_its_steps(seed):
    data = with_random_draft(random_model(seed), seed)
    run = LiteralRun(load(data, "literal"), IDS)
    for isa in kernel_sets():
        assert run.differs(load(data, isa=isa, threads=1 + seed % 3)) is None
    other = with_random_draft(random_model(seed), seed + 1)
    assert "draft mesh" in run.differs(load(other, threads=1))


def test_each_input_counts_and_any_state_is_held_to_its_limit(plain):
    data = with_random_draft(plain.data)
    engines = [load(data, name, threads=1).engine for name in ("fast", "literal")]
    ones, wild = np.ones(16, np.float32), np.resize(np.float32([np.nan, -np.inf, 1e-40, 3]), 16)
    found = set()
    for given in (ones, 1, 2), (-ones, 1, 2), (ones, 3, 2), (ones, 1, 3), (wild, 1, 2):
        fast, literal = (np.concatenate(engine.draft_step(*given)) for engine in engines)
        assert fast.tobytes() == literal.tobytes() and np.isfinite(fast).all()
        found.add(fast.tobytes())
    assert len(found) == 5 and len(fast) == 16 + 18 + 1
    for engine, token in (engines[0], 24), (plain.engine, 1):
        with pytest.raises(InputError):
            engine.draft_step(ones, 0, token)


def test_it_keeps_the_digest_and_saved_streams_and_is_kept_in_copies(plain, tmp_path):
    data, stream = with_random_draft(plain.data), plain.stream()
    drafted = load(data, threads=1)
    stream(IDS)
    assert (drafted.digest, drafted.size) == (plain.digest, len(data))
    assert drafted.stream(stream.save())([1]).tobytes() == stream([1]).tobytes()
    drafted.save(path := tmp_path / "drafted.hdc")
    assert load(path, threads=1).data == pickle.loads(pickle.dumps(drafted)).data == data
    assert len(drafted.proofs(len(drafted.file.listed))) == 5


def test_every_damaged_or_missing_byte_is_noticed(plain):
    data = with_random_draft(plain.data)
    for at in [*range(plain.size, plain.size + 140), *range(plain.size + 140, len(data), 61)]:
        flipped = data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]
        for damaged in flipped, data[: min(at + 1, len(data) - 1)], data + b"\0":
            with pytest.raises(ArtifactError, match="damaged"):
                load(damaged, threads=1)


def _with_a_memory():
    b = StageBuilder(0, 48, 1)
    b.push(Opcode.GATHER, 19, b.push(Opcode.LAG, 48, b.clip(0), tokens=1), indices=np.arange(19))
    return DraftMesh(np.uint32([1, 2]), b.stage(Role.HEAD).data)


@pytest.mark.parametrize(
    ("draft", "reason"),
    [
        (random_draft(0, 16, []), "needs tokens"),
        (random_draft(0, 16, [2, 2]), "must rise"),
        (random_draft(0, 16, [2, 24]), "in the vocabulary"),
        (random_draft(0, 15, [1, 2]), "three states"),
        (random_draft(0, 16, [1, 2])._replace(tokens=np.uint32([1])), "a logit for each"),
        (DraftMesh(np.uint32([1]), b""), "does not begin like one"),
        (_with_a_memory(), "may have a state"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_a_draft_that_does_not_suit_the_model_is_refused(plain, draft, reason):
    with pytest.raises(ArtifactError, match=f"{reason}.*, in the draft"):
        load(plain.data + draft.encode(plain.file.digest), threads=1)


def test_another_models_draft_is_refused(plain):
    with pytest.raises(ArtifactError, match="belongs to another model"):
        load(plain.data + random_draft(0, 16, [1]).encode(hashlib.sha256().digest()), threads=1)
