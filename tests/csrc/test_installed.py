"""The library as embedders get it: from plain CMake, and from the wheel."""

import os
import re
import shlex
import sys
from importlib.metadata import version

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import load
from hdcc.runtime.fast.native import DISTRIBUTION, PREFIX, lib, message, text

from .toolchains import CSRC, ROOT, WARNINGS, need, run

EXAMPLES = ROOT / "docs/examples"
HDCC = sys.executable, "-c", "from hdcc.tools.cli.app import main; main()"


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "causal.hdc"
    compile_mesh(ROOT / "tests/data/causal.npz", ROOT / "tests/data/inputs.npy").save(path)
    return path


@pytest.fixture(scope="module")
def printed(artifact):
    """What each example should print."""
    program = load(artifact, "literal")
    x = (np.arange(5 * program.width, dtype=np.float32) % 7 - 3).reshape(5, -1)
    stream = [f"{value:.9g}" for value in program(x)[:, 0]]
    server = [stream[2], f"{program(x[3])[0]:.9g}", message(lib.HDCC_BAD_INPUT)]
    return {"stream": stream, "server": server}


@pytest.fixture(scope="module")
def from_cmake(tmp_path_factory):
    """Installed, then moved: nothing may remember where it was built or put."""
    need("cmake", "cc")
    folder = tmp_path_factory.mktemp("cmake")
    run("cmake", "-S", CSRC, "-B", folder / "build", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder / "installed")
    (folder / "build").rename(folder / "gone")
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(params=["cmake", "wheel"])
def prefix(request):
    return PREFIX if request.param == "wheel" else request.getfixturevalue("from_cmake")


def lines(*command, **options):
    return run(*command, **options).decode().splitlines()


def test_find_package_builds_the_examples(prefix, artifact, printed, compiled_model, tmp_path):
    need("cmake", "c++")
    where = f"-DCMAKE_PREFIX_PATH={prefix}"
    if prefix == PREFIX:
        where = f"-Dhdcc_DIR={lines(*HDCC, 'config', '--cmakedir')[0]}"
    strict = [f"-DCMAKE_{name}_FLAGS={' '.join(WARNINGS)} -pedantic" for name in ("C", "CXX")]
    run(
        "cmake", "-S", EXAMPLES, "-B", tmp_path, where, *strict, "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=1"
    )
    run("cmake", "--build", tmp_path)
    for name, expected in printed.items():
        assert lines(tmp_path / name, artifact) == expected
    sampling = {"temperature": 0.75, "top_k": 40, "seed": 7}
    written = load(compiled_model, "literal").generate([57, 76, 73], 16, **sampling)
    text = run(tmp_path / "generate", compiled_model).decode(errors="replace")
    assert text and text == load(compiled_model).decode(written)
    stop = re.findall("[ -~]{2}", text)[-1]
    cut = run(tmp_path / "generate", compiled_model, stop).decode(errors="replace")
    assert cut == text[: text.index(stop)]
    assert (
        run(tmp_path / "generate", compiled_model, text[-1] + "never").decode(errors="replace")
        == text
    )
    greedy = load(compiled_model, draft=False).complete([57, 76, 73], 64).text
    assert greedy and run(tmp_path / "speculate", compiled_model).decode(errors="replace") == greedy


def test_pkg_config_builds_the_example(prefix, artifact, printed, tmp_path):
    need("pkg-config", "cc")
    folders = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    environment = os.environ | folders
    assert lines("pkg-config", "--modversion", "hdcc", env=environment) == [version(DISTRIBUTION)]
    flags = shlex.split(lines("pkg-config", "--cflags", "--libs", "hdcc", env=environment)[0])
    run("cc", EXAMPLES / "stream.c", *flags, "-o", tmp_path / "stream")
    assert lines(tmp_path / "stream", artifact, env=environment) == printed["stream"]


def test_hdcc_config_builds_the_example(artifact, printed, tmp_path):
    need("cc")
    flags = shlex.split(lines(*HDCC, "config", "--cflags", "--libs")[0])
    run("cc", EXAMPLES / "stream.c", *flags, "-o", tmp_path / "stream")
    assert lines(tmp_path / "stream", artifact) == printed["stream"]


def test_the_python_example(artifact, printed):
    assert lines(sys.executable, EXAMPLES / "stream.py", artifact) == printed["stream"]


def test_the_manual_quotes_the_examples_as_they_are():
    sources = "".join(path.read_text() for path in EXAMPLES.iterdir() if path.is_file())
    manual = (ROOT / "docs/guide/embedding.md").read_text()
    blocks = re.findall(r"```(?:c|cpp|python|cmake)\n(.*?)```", manual, re.DOTALL)
    assert len(blocks) >= 4
    assert [line for block in blocks for line in block.splitlines() if line not in sources] == []


def test_the_library_has_the_version_of_the_package():
    assert text(lib.hdcc_version()) == version(DISTRIBUTION)


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
class TestTheBinary:
    def symbols(self, *arguments):
        need("nm")
        return {line.split()[-1].split("@")[0] for line in lines("nm", *arguments) if " " in line}

    def test_exports_just_what_the_header_declares(self, prefix):
        header = re.sub(r"/\*.*?\*/", "", (prefix / "include/hdcc.h").read_text(), flags=re.DOTALL)
        declared = set(re.findall(r"(hdcc_\w+)\(", header)) - {"hdcc_task", "hdcc_writer"}
        assert self.symbols("-D", "--defined-only", prefix / "lib/libhdcc.so") == declared
        static = self.symbols("-g", "--defined-only", prefix / "lib/libhdcc.a")
        assert {name for name in static if not name.startswith("hdcc_")} == set()

    def test_cannot_print_exit_or_abort_and_has_no_openmp(self, prefix):
        imported = self.symbols("-D", "--undefined-only", prefix / "lib/libhdcc.so")
        forbidden = re.compile(r"exit|abort|assert|raise|put|write|perror|(?<!sn)printf|(?i:omp_)")
        assert "malloc" in imported
        assert [name for name in imported if forbidden.search(name)] == []

    def test_only_the_allocator_and_the_pool_ask_the_system_for_memory(self, prefix):
        need("nm")
        uses = lines("nm", "-A", "--undefined-only", prefix / "lib/libhdcc.a")
        asking = "alloc|memalign|mmap|strdup|pthread_create"
        allocating = re.compile(rf":(\w+)\.c\.o:.* U (?!hdcc_).*(?:{asking})")
        assert {found[1] for found in map(allocating.search, uses) if found} == {
            "blocks",
            "memory",
            "pool",
        }

    def test_is_under_1100_kb(self, prefix, tmp_path):
        need("strip")
        run("strip", prefix / "lib/libhdcc.so", "-o", tmp_path / "stripped")
        assert (tmp_path / "stripped").stat().st_size < 1_100_000
