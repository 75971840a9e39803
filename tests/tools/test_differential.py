"""`hdcc trace`, `run` and `verify`, as the author of another implementation uses them."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import HdccError, load
from hdcc.runtime.format.artifact import encode
from hdcc.runtime.format.ir import NO_ESCAPE, Opcode
from hdcc.runtime.rows import to_q24
from hdcc.runtime.verify.differences import Verifier
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

from ..random_programs import random_inputs, random_program

TESTS = Path(__file__).parents[1]
ARTIFACT = TESTS / "csrc/version-1/mesh.hdc"
X = np.load(TESTS / "csrc/version-1/inputs.npy").reshape(2, 12, -1)
APP = build()


def hdcc(*arguments, status=0):
    result = CliRunner().invoke(APP, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def saved(folder, name, array):
    np.save(folder / name, array)
    return folder / name


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("inputs"), "x.npy", X)


@pytest.fixture(scope="module")
def ours(inputs):
    hdcc("trace", ARTIFACT, inputs, "-o", inputs.with_name("trace"))
    return inputs.with_name("trace")


@pytest.fixture
def theirs(ours, tmp_path):
    return shutil.copytree(ours, tmp_path / "theirs")


def signed_planes(planes, width, bits):
    """Integers from [..., plane, byte], where `bits` planes are in use."""
    unpacked = np.unpackbits(planes, axis=-1, count=width, bitorder="little").astype(int)
    return np.einsum("...pc,...p->...c", unpacked, plane_weights(planes.shape[-2], bits))


def plane_weights(planes, bits):
    return np.where(np.arange(planes) == np.asarray(bits)[..., None] - 1, -1, 1) << np.arange(
        planes
    )


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_the_signals_fit_together_and_equal_the_fast_engines(seed, tmp_path):
    program = load(ARTIFACT if seed is None else random_program(seed))
    x = X[0] if seed is None else random_inputs(program, 6, seed)
    program.save(tmp_path / "a.hdc")
    hdcc("trace", tmp_path / "a.hdc", saved(tmp_path, "x.npy", x), "-o", tmp_path)
    operations = program.artifact.operations

    def signal(index, part):
        return np.load(tmp_path / f"{index:03}_{operations[index].name}_{part}.npy")

    u, stream = to_q24(x, program.artifact.exponent), program.stream()
    assert np.array_equal(np.load(tmp_path / "input.npy"), u)
    assert np.array_equal(np.load(tmp_path / "output.npy"), program.q24(u))
    assert np.load(tmp_path / "output_float32.npy").tobytes() == program(x).tobytes()
    memory = b""
    for i, (op, fast) in enumerate(
        zip(operations, program.engine.values(stream.state, u), strict=True)
    ):
        assert np.array_equal(signal(i, "value"), fast[:, : op.width])
        if op.code is Opcode.NARROW:
            assert np.array_equal(signal(i, "exponent"), fast[:, -1])
            elements = signed_planes(signal(i, "planes"), op.width, signal(i, "bits"))
            assert np.array_equal(elements, signal(i, "value"))
        if op.code is Opcode.PROJECT:
            operand, bits, counts = op.arguments[0], op.parameters["bits"], signal(i, "counts")
            weights = signed_planes(signal(i, "stored_planes"), operations[operand].width, bits)
            assert np.array_equal(signal(i, "sums"), signal(operand, "value") @ weights.T)
            places = (
                plane_weights(counts.shape[2], signal(operand, "bits")),
                plane_weights(bits, bits),
            )
            assert np.array_equal(
                signal(i, "sums"), np.einsum("trij,ti,j->tr", counts.astype(int), *places)
            )
        if op.state_rows:
            memory += signal(i, "state")[-1].tobytes()
    assert memory == stream.memory[24:]


def test_hex_files_hold_the_same_words_as_the_manifest_says(ours):
    signals = json.loads((ours / "trace.json").read_text())["signals"]
    assert {path.stem for path in ours.iterdir()} == {*signals, "trace"}
    for name, about in signals.items():
        words, bits = np.load(ours / f"{name}.npy"), about["bits"]
        assert list(words.shape) == about["shape"] and len(about["axes"]) == words.ndim
        expected = [f"{word % 2**bits:0{-(-bits // 4)}x}" for word in words.ravel().tolist()]
        assert (ours / f"{name}.hex").read_text().splitlines() == expected


def test_our_own_trace_agrees(ours, inputs):
    assert "every bit agrees" in hdcc("verify", ARTIFACT, "--inputs", inputs, "--trace", ours)


def test_the_earliest_difference_is_named(theirs, inputs):
    sums, counts = sorted(theirs.glob("*_sums.npy")), sorted(theirs.glob("*_counts.npy"))
    for path, place in (sums[0], (1, 7, 0)), (counts[1], (1, 3, 2, 1, 0)), (sums[-1], (1, 3, 0)):
        words = np.load(path)
        words[place] += 1
        np.save(path, words)
    found = np.load(counts[1])[1, 3, 2, 1, 0]
    report = hdcc("verify", ARTIFACT, "--inputs", inputs, "--trace", theirs, "--json", status=1)
    assert json.loads(report)["mismatches"] == [
        f"{counts[1]}, sequence 1, token 3, row 2, activation plane 1, weight plane 0: "
        f"{found}, where the literal engine has {found - 1}"
    ]


def test_one_file_from_a_simulator_is_enough(ours, inputs, tmp_path):
    words = (ours / "output.hex").read_text().upper().split()

    def verify(words, status=0, address=0x10):
        lines = ["// memory data file", "@0", " ".join(words[:16]), f"@{address:x}", *words[16:]]
        (tmp_path / "output.hex").write_text("\r\n".join(lines), newline="")
        return hdcc("verify", ARTIFACT, "--inputs", inputs, "--trace", tmp_path, status=status)

    assert "every bit agrees" in verify(words)
    wrong = verify([*words[:26], "F" * 16, *words[27:]], status=1)
    assert "sequence 0, token 1, channel 2: -1, where" in wrong
    for given, why in [
        ([*words[:26], "xxxx", *words[27:]], "word 26 is xxxx"),
        (["1" + words[0], *words[1:]], "not a hexadecimal number of 64 bits"),
        (words[:-1], "holds 575 words; expected 576"),
    ]:
        with pytest.raises(HdccError, match=why):
            verify(given)
    with pytest.raises(HdccError, match="jumps from word 16 to word 17"):
        verify(words, address=0x11)


def test_nothing_passes_for_want_of_being_compared(ours, inputs, tmp_path):
    verify = "verify", ARTIFACT, "--inputs", inputs, "--trace", tmp_path
    with pytest.raises(HdccError, match="has no file"):
        hdcc(*verify)
    shutil.copy(ours / "input.npy", tmp_path / "000_input_values.npy")
    with pytest.raises(HdccError, match="is not a signal"):
        hdcc(*verify)
    with pytest.raises(HdccError, match="need the --inputs"):
        hdcc("verify", ARTIFACT, "--trace", ours)


def test_a_new_trace_replaces_an_old_one_and_nothing_else(theirs, inputs, tmp_path):
    (theirs / "notes.txt").write_text("mine")
    hdcc("trace", ARTIFACT, inputs, "-o", theirs, "--no-counts")
    assert (theirs / "notes.txt").exists() and not list(theirs.glob("*counts*"))
    with pytest.raises(HdccError, match="is also an input"):
        hdcc("trace", ARTIFACT, theirs / "input.npy", "--q24", "-o", theirs)
    with pytest.raises(HdccError, match="sequence 0, token 0, channel 0 is nan"):
        hdcc("trace", ARTIFACT, saved(tmp_path, "bad.npy", X * np.nan), "-o", theirs)
    for name in "100_mine.npy", "trace.json":
        (theirs / name).write_text("[]")
        with pytest.raises(HdccError, match=f"{name} is not from hdcc trace"):
            hdcc("trace", ARTIFACT, inputs, "-o", theirs)


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f2"])
def test_outputs_are_compared_bit_for_bit(dtype, inputs, tmp_path):
    y = load(ARTIFACT)(X).astype(dtype)
    verify = "verify", ARTIFACT, "--inputs", inputs, "--outputs", tmp_path / "y.npy"
    saved(tmp_path, "y.npy", y)
    assert "every bit agrees" in hdcc(*verify)
    y[1, 4:6, 9] = np.nextafter(y[1, 4:6, 9], y.dtype.type(0))
    saved(tmp_path, "y.npy", y)
    assert re.search("sequence 1, token 4, channel 9: .* 2 of 576 values", hdcc(*verify, status=1))
    saved(tmp_path, "y.npy", y[:1])
    with pytest.raises(HdccError, match=r"\[1, 12, 24\]; expected"):
        hdcc(*verify)


def test_worst_cases_go_round_in_q24(tmp_path):
    u, y = tmp_path / "u.npy", tmp_path / "y.npy"
    assert "the known answer matches" in hdcc("verify", ARTIFACT, "--export-inputs", u, "--q24")
    assert np.abs(np.load(u)).max() == 2 ** load(ARTIFACT).artifact.input_bits
    with pytest.raises(HdccError, match="add --q24"):
        hdcc("run", ARTIFACT, u, "-o", y)
    hdcc("run", ARTIFACT, u, "-o", y, "--q24")
    hdcc("trace", ARTIFACT, u, "-o", tmp_path, "--q24", "--no-counts")
    assert np.load(y).dtype == np.int64
    assert np.array_equal(np.load(y), np.load(tmp_path / "output.npy"))
    hdcc("verify", ARTIFACT, "--inputs", u, "--outputs", y, "--trace", tmp_path, "--q24")
    hdcc("verify", ARTIFACT, "--inputs", u, "--q24")


def test_a_wrong_known_answer_is_a_mismatch(tmp_path):
    artifact = replace(load(ARTIFACT).artifact, record={"known_answer": "00"})
    (tmp_path / "a.hdc").write_bytes(encode(artifact))
    assert "literal does not give the known answer" in hdcc("verify", tmp_path / "a.hdc", status=1)


def test_a_wrong_engine_is_traced_to_its_first_wrong_operation():
    artifact = load(ARTIFACT).artifact
    index, op = next((i, op) for i, op in enumerate(artifact.operations) if op.name == "constant")
    operations = artifact.operations.copy()
    operations[index] = replace(op, tables={"values": op.tables["values"] // 2})
    verifier = Verifier(ARTIFACT.read_bytes(), ["portable"])
    wrong = load(encode(replace(artifact, operations=operations)), "literal")
    verifier.literal.engine = wrong.engine
    assert str(verifier.check(X[0])).startswith(f"portable: operation {index} (constant), token 0")


@pytest.mark.parametrize(("weight_bits", "operand_bits"), [(8, 8), (6, 16), (16, 16)])
def test_forced_widths_give_one_datapath(weight_bits, operand_bits):
    forced = {"weight_bits": weight_bits, "operand_bits": operand_bits, "max_drift": 10}
    mesh = compile_mesh(TESTS / "data/causal-two-stage.npz", TESTS / "data/inputs.npy", **forced)
    operations = load(mesh.data).artifact.operations
    narrows = [op.parameters for op in operations if op.code is Opcode.NARROW]
    assert {(narrow["bits"], narrow["escape"]) for narrow in narrows} == {(operand_bits, NO_ESCAPE)}
    assert [op.parameters["bits"] for op in operations if op.name == "project"] == [weight_bits] * 4


def test_text_from_a_file_reaches_the_terminal_inert(tmp_path):
    text = "\x1b]0;title\x07\u202e\r"
    artifact = replace(
        load(ARTIFACT).artifact, model=text, record={text: text, "known_answer": text}
    )
    (tmp_path / "a.hdc").write_bytes(encode(artifact))
    shown = hdcc("inspect", tmp_path / "a.hdc") + hdcc("verify", tmp_path / "a.hdc", status=1)
    assert r"\x1b]0;title\x07\u202e\r" in shown
    assert shown.replace("\n", "").isprintable()
