"""`hdcc export`: a folder that one compiler command turns into the same bits."""

import io
import json
import re
import subprocess
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import Chat, HdccError, kernel_sets, load
from hdcc.runtime.format.artifact import encode
from hdcc.tools.cli.app import build
from hdcc.tools.cli.terminal import stream_text
from hdcc.tools.export.c_folder import export, name_for
from typer.testing import CliRunner

from ..random_programs import random_program
from .toolchains import CSRC, ROOT, WARNINGS, need, run

DATA = ROOT / "tests/data"
X = np.load(DATA / "inputs.npy")
MESHES = [path for path in sorted(DATA.glob("*.npz")) if path.stem != "expected"]
EXAMPLE = ROOT / "tools/examples/mesh.npz"


@pytest.fixture(scope="module")
def program():
    return load(compile_mesh(DATA / "causal.npz", X).data)


@pytest.fixture(scope="module")
def binary(program, tmp_path_factory):
    need("cc")
    folder = tmp_path_factory.mktemp("exported")
    program.save(folder / "mesh.hdc")
    arguments = ["export", str(folder / "mesh.hdc"), "-o", str(folder / "c"), "--json"]
    assert json.loads(CliRunner().invoke(build(), arguments).stdout)["name"] == "c"
    run("cc", "-O2", *(folder / "c").glob("*.c"), "-o", folder / "mesh", "-lpthread")
    return folder / "mesh"


@pytest.fixture(scope="module")
def first(program, tmp_path_factory):
    """An export named `first`, and the objects of its copy of the library."""
    need("cc")
    folder = tmp_path_factory.mktemp("one") / "first"
    export(program, folder, "first")
    run("cc", "-O1", "-c", *folder.glob("*.c"), cwd=folder)
    return folder, [
        path for path in folder.glob("*.o") if path.stem not in ("main", "first_artifact")
    ]


@pytest.mark.parametrize("isa", kernel_sets())
def test_every_kernel_set_is_built_in(binary, program, isa):
    assert run(binary, input=X[0].tobytes(), env={"HDCC_ISA": isa}) == program(X[0]).tobytes()


def test_a_long_sequence_on_threads(binary, program):
    x = np.tile(X[1], (9, 1))
    assert run(binary, "3", input=x.tobytes()) == program(x).tobytes()
    assert run(binary, input=b"") == b""


def test_rows_are_answered_as_they_arrive(binary, program):
    given, expected, row = X[0].tobytes(), program(X[0, :2]).tobytes(), X[0, 0].nbytes
    with subprocess.Popen(binary, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for piece, answer in (
            (given[: row + 5], expected[:row]),
            (given[row + 5 : 2 * row], expected[row:]),
        ):
            child.stdin.write(piece)
            child.stdin.flush()
            assert child.stdout.read(row) == answer
    assert child.returncode == 0


def test_bad_input_is_an_error_after_the_good_rows(binary, program):
    x = np.tile(X[0], (3, 1))
    expected = program(x[:150]).tobytes()
    x[150, 7] = np.nan
    for given, why in (
        (x.tobytes(), b"token 150, channel 7"),
        (x[:150].tobytes() + b"ab", b"inside a row"),
    ):
        done = subprocess.run(binary, input=given, capture_output=True, check=False)
        assert (done.returncode, done.stdout) == (1, expected)
        assert why in done.stderr


@pytest.mark.parametrize("mesh", [*MESHES, EXAMPLE], ids=lambda path: path.stem)
def test_exported_c_and_both_engines_give_the_same_bytes(mesh, first, tmp_path):
    data = compile_mesh(mesh, None if mesh == EXAMPLE else X).data
    export(load(data), tmp_path, "first")
    generated = tmp_path / "main.c", tmp_path / "first_artifact.c"
    run("cc", *WARNINGS, "-pedantic", *generated, *first[1], "-o", tmp_path / "mesh", "-lpthread")
    expected = load(data, "literal")(X)
    assert load(data)(X).tobytes() == expected.tobytes()
    for x, y in zip(X, expected, strict=True):
        assert run(tmp_path / "mesh", input=x.tobytes()) == y.tobytes()


def test_two_exports_link_into_one_program(first, program, tmp_path):
    other = load(random_program(1, 7))
    export(other, tmp_path / "second", "second")
    (tmp_path / "both.c").write_text(f"""
        #include <stdio.h>
        #include "{first[0]}/first_artifact.h"
        #include "second/second_artifact.h"
        int main(void) {{
          hdcc_program *a, *b;
          if (hdcc_load(first_artifact, first_artifact_size, NULL, &a, NULL)) return 1;
          if (hdcc_load(second_artifact, second_artifact_size, NULL, &b, NULL)) return 1;
          printf("%u %u", hdcc_describe(a)->width, hdcc_describe(b)->width);
        }}""")
    second = [path for path in tmp_path.glob("second/*.c") if path.name != "main.c"]
    both = tmp_path / "both.c", first[0] / "first_artifact.o", *first[1], *second
    run("cc", "-O1", *both, "-o", tmp_path / "both", "-lpthread")
    assert run(tmp_path / "both") == f"{program.width} 7".encode()


def test_the_sources_are_the_librarys_own(first):
    for path in CSRC.rglob("*.[ch]"):
        exported = (first[0] / path.relative_to(CSRC)).read_text()
        assert (
            exported.endswith(path.read_text())
            if path.name == "hdcc.h"
            else exported == path.read_text()
        )


def test_no_text_from_the_file_or_its_path_reaches_the_c(tmp_path):
    text = '*/ "); system("reboot"); ??/\n#include </dev/zero> /*'
    artifact = replace(load(random_program(0)).artifact, model=text, record={text: text})
    folder = tmp_path / '9 "); reboot(); é'
    assert name_for(folder) == "mesh_9_reboot"
    export(load(encode(artifact)), folder, "plain")
    assert not any("reboot" in path.read_text() for path in folder.rglob("*.*"))
    strings = re.findall(r'^    "(.*)"', (folder / "plain_artifact.c").read_text(), re.MULTILINE)
    assert bytes.fromhex("".join(strings).replace("\\x", "")) == encode(artifact)
    with pytest.raises(HdccError, match="the name must be"):
        export(load(encode(artifact)), folder, "a;b")


def test_exporting_again_replaces_the_data_but_not_an_edited_source(program, tmp_path):
    export(load(random_program(0)), tmp_path, "mesh")
    export(program, tmp_path, "mesh")
    assert program.digest in (tmp_path / "mesh_artifact.h").read_text()
    (tmp_path / "main.c").write_text("mine")
    with pytest.raises(HdccError, match=r"main\.c exists.*--force"):
        export(program, tmp_path, "mesh")
    assert (tmp_path / "main.c").read_text() == "mine"
    export(program, tmp_path, "mesh", force=True)
    assert "int main" in (tmp_path / "main.c").read_text()


def test_an_artifacts_source_that_the_user_edited_stays(program, tmp_path):
    export(program, tmp_path, "mesh")
    edited = "/* Mine. */\n" + (header := tmp_path / "mesh_artifact.h").read_text()
    header.write_text(edited)
    with pytest.raises(HdccError, match=r"mesh_artifact\.h exists.*--force"):
        export(program, tmp_path, "mesh")
    assert header.read_text() == edited


def test_sources_of_another_version_of_the_library_are_named_and_kept(program, tmp_path):
    (tmp_path / "app.c").write_text("int mine(void) {\n  if (hdcc_isa(0)) {\n  }\n}\n")
    (tmp_path / "load.c").write_text("void hdcc_free(\n    hdcc_program *program) {\n}\n")
    with pytest.raises(HdccError, match=r"another version.*first remove load\.c$"):
        export(program, tmp_path, "mesh", force=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["app.c", "load.c"]
    (tmp_path / "load.c").unlink()
    export(program, tmp_path, "mesh")


def test_an_exported_model_builds_from_its_folder_alone(compiled_model, first, tmp_path):
    export(model := load(compiled_model), tmp_path, "first")
    run("cc", tmp_path / "main.c", *first[1], "-o", tmp_path / "a", "-lpthread")
    written = run(tmp_path / "a", "chat", tmp_path / "model.hdc", "--tokens", 9, input=b"Hi")
    with redirect_stdout(io.StringIO()) as expected:
        stream_text("".join(Chat(model).reply("Hi", 9)))
    assert written.decode() == expected.getvalue() + "\n"
