"""Damaged and crafted artifacts and saved streams are refused, whichever engine is asked for."""

import hashlib
import json
import struct
import sys
from dataclasses import replace

import msgpack
import numpy as np
import pytest
from hdcc.runtime import ArtifactError, InputError, load
from hdcc.runtime.fast.native import message
from hdcc.runtime.format.artifact import MAX_FILE_SIZE, encode
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.program import ENGINES

from ..csrc.hostile import crafted, sealed, sound
from ..csrc.toolchains import run
from ..csrc.write_vectors import Draft

MOST_RECORD = 1 << 22


def with_record(packed):
    body = bytearray(sound()[:-33] + packed)
    struct.pack_into("<I", body, 40, len(packed))
    return sealed(body)


def damaged(data):
    yield from (data[:size] for size in range(len(data)))
    yield data + b"\0"
    for at in range(len(data)):
        for flip in (1, 0x80, 0xFF):
            yield data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]


@pytest.mark.parametrize("engine", ENGINES)
def test_every_truncation_and_flipped_byte_is_refused(engine):
    named = replace(load(sound()).artifact, model="a/b", blocks=(1, 2), record={"key": [1.5]})
    program = load(encode(named), engine)
    for data in damaged(program.data):
        with pytest.raises(ArtifactError):
            load(data, engine)
    stream = program.stream()
    stream(np.ones((3, 5), np.float32))
    for saved in damaged(stream.save()):
        with pytest.raises(ArtifactError):
            program.stream(saved)


MEMORY_CAP = """
import json, pathlib, resource, sys
from hdcc.runtime import ArtifactError, load
if sys.platform == "linux":
    used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
"""
LOAD_EACH = """
def outcome(path, engine):
    try:
        load(path, engine, threads=1)
    except (ArtifactError, MemoryError) as error:
        return str(error).removeprefix(f"{path}: ")
print(json.dumps({
    path.name: [outcome(path, engine) for engine in ("fast", "literal")]
    for path in pathlib.Path(sys.argv[1]).iterdir()
}))
"""


def refusals(folder, files):
    """The messages of both engines, under `python -O` and with 100 MiB of memory to spare."""
    for name, data in files.items():
        (folder / name).write_bytes(data)
    found = json.loads(run(sys.executable, "-O", "-c", MEMORY_CAP + LOAD_EACH, folder))
    assert all(fast is not None and fast == literal for fast, literal in found.values()), found
    return {name: fast for name, (fast, _) in found.items()}


def test_crafted_files_are_refused_by_name_without_assertions(tmp_path):
    found = refusals(tmp_path, {name: data for name, _, data in crafted()})
    for name, status, _ in crafted():
        assert found[name].startswith(message(status)), name


def test_hostile_records_and_huge_files_are_refused_in_little_memory(tmp_path):
    def list_of(count):
        return b"\xdd" + count.to_bytes(4)

    many = MOST_RECORD - 100
    records = {
        "lists-that-claim-much": (b"\x81\xa0" + list_of(many) * 800).ljust(MOST_RECORD, b"\xc0"),
        "many-maps": b"\x81\xa0" + list_of(many) + b"\x80" * many,
        "many-extensions": b"\x81\xa0" + list_of(many // 3) + b"\xd4\x01\x01" * (many // 3),
        "many-timestamps": b"\x81\xa0" + list_of(many // 6) + b"\xd6\xffabcd" * (many // 6),
        "deep": b"\x81\xa0" * 33 + b"\xc0",
        "deeper": b"\x81\xa0" * 100_000 + b"\xc0",
        "long": b"\x81\xa0" + msgpack.packb("a" * MOST_RECORD),
        "empty": b"",
        "cut-short": b"\x82\xa0\xc0",
        "trailing": b"\x80\x80",
        "reserved": b"\xc1",
        "not-a-map": b"\x90",
        "bad-utf-8": b"\x81\xa0\xa1\xff",
        "binary": msgpack.packb({"a": [b""]}),
        "binary-key": msgpack.packb({b"a": 1}),
        "number-key": msgpack.packb({1: 1}),
        "nan": msgpack.packb({"a": float("nan")}),
    }
    with (tmp_path / "huge").open("wb") as file:
        file.write(sound())
        file.truncate(MAX_FILE_SIZE + 1)
    found = refusals(tmp_path, {name: with_record(packed) for name, packed in records.items()})
    assert found.pop("huge").startswith("over a limit")
    assert [name for name, why in found.items() if "record" not in why] == []


def test_a_record_at_the_limits_is_accepted():
    nested = load(with_record(b"\x81\xa0" * 32 + b"\xc0")).provenance
    assert json.dumps(nested).count("{") == 32
    record = {"lists": [[]] * (2**16 - 2), "text": "a" * 4_000_000}
    assert load(with_record(msgpack.packb(record))).provenance == record


def test_too_many_weights_are_refused():
    d = Draft(2**16)
    rows = 2**13 + 1
    tables = {"multipliers": np.zeros(rows), "exponents": np.zeros(rows)}
    planes = np.zeros((rows, 2, 2**13), np.uint8)
    d.push(Opcode.PROJECT, rows, d.operand(0, "8"), d.zeros(rows), bits=2, planes=planes, **tables)
    with pytest.raises(ArtifactError, match=r"over a limit.*weights"):
        load(d.data())


def test_a_small_product_stays_in_its_proven_range():
    """Each factor is trimmed upwards, so the result passes the product of the bounds."""
    d = Draft(1)
    small = d.q32(0, 0)
    a = d.map(
        Opcode.ADD, d.q32(0, 25), d.map(Opcode.ADD, small, d.map(Opcode.ADD, small, d.q32(0, 2)))
    )
    b = d.push(Opcode.CONSTANT, 1, shift=0, values=np.array([2**23 - 3]))
    d.map(Opcode.LAG, d.q32(d.map(Opcode.BIND, a, b)), tokens=1)
    program = load(d.data(), "literal")
    stream = program.stream()
    values = program.engine.values(stream.state, np.array([[2**30]]))
    assert all(p.low <= v <= p.high for p, v in zip(program.proofs(), values, strict=True))
    assert program.stream(stream.save()).position == 1


def forged(program, position, words):
    state = program.fresh_state[:20] + np.array([position, *words], "<i4").tobytes()
    return state + hashlib.sha256(state).digest()


@pytest.fixture(params=ENGINES)
def remembering(request):
    """Its state: two rows of a lag, a mean and its remainder, a decay; all from 0 to 256."""
    d = Draft(1)
    lagged = d.map(Opcode.LAG, d.map(Opcode.RELU, d.q32(0, 8)), tokens=2)
    d.map(Opcode.DECAY, d.map(Opcode.PREFIX_MEAN, lagged), shift=1)
    return load(d.data(), request.param)


@pytest.mark.parametrize(
    ("position", "words"),
    [
        (2**30 + 1, [0, 0, 0, 0, 0]),
        (-1, [0, 0, 0, 0, 0]),
        (0, [0, 0, 0, 0, 1]),
        (1, [0, 1, 0, 0, 0]),
        (9, [257, 0, 0, 0, 0]),
        (9, [0, -1, 0, 0, 0]),
        (9, [0, 0, 257, 0, 0]),
        (9, [0, 0, 5, 5, 0]),
        (9, [0, 0, 5, -(2**31), 0]),
        (9, [0, 0, 256, 1, 0]),
        (9, [0, 0, 0, -1, 0]),
        (9, [0, 0, 0, 0, 2**31 - 1]),
        (9, [0, 0, 0, 0]),
    ],
)
def test_a_forged_state_out_of_range_is_refused(remembering, position, words):
    with pytest.raises(ArtifactError, match="not a stream state of this program"):
        remembering.stream(forged(remembering, position, words))


def test_a_state_at_the_edge_of_its_range_runs_to_the_last_position(remembering):
    stream = remembering.stream(forged(remembering, 2**30 - 1, [256, 256, 256, -4, 256]))
    assert stream.q24([[0]]).tolist() == [[256]]
    with pytest.raises(InputError, match=r"2\^30"):
        stream.q24([[0]])


def test_a_state_of_another_program_is_refused(remembering):
    other = load(encode(replace(remembering.artifact, model="other")))
    with pytest.raises(ArtifactError, match="not a stream state of this program"):
        other.stream(remembering.stream().save())


TOO_MANY_THREADS = """
import os
before = len(os.listdir("/proc/self/task"))
try:
    load(sys.argv[1], threads=256)
except MemoryError as error:
    while len(os.listdir("/proc/self/task")) > before:  # a joined thread is listed a moment longer
        os.sched_yield()
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_pool_that_cannot_start_leaves_no_thread(tmp_path):
    (tmp_path / "a.hdc").write_bytes(sound())
    script = MEMORY_CAP + TOO_MANY_THREADS
    assert (
        run(sys.executable, "-c", script, tmp_path / "a.hdc", timeout=120)
        == b"cannot start 256 threads\n"
    )
