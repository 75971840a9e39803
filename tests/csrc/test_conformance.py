"""Every compiler, CPU and kernel set gives the literal engine's bits, with no C warning."""

import re
import subprocess

import pytest
from hdcc.runtime import kernel_sets
from hdcc.runtime.fast.native import PREFIX

from .toolchains import (
    CSRC,
    HERE,
    MACHINE,
    SOURCES,
    WARNINGS,
    Build,
    conform,
    missing,
    need,
    need_to_link,
    run,
)
from .vector_format import replay

ARM_SETS = ["neon-i8mm", "neon-dot", "portable"]


@pytest.mark.parametrize("path", sorted(HERE.glob("vectors/*.txt")), ids=lambda path: path.stem)
def test_the_literal_engine_gives_the_stored_vectors(path):
    text = path.read_text()
    assert replay(text).splitlines() == re.sub(r"#.*\n", "", text).splitlines()


@pytest.mark.parametrize("compiler", ["gcc -O0", "gcc -O2", "clang -O2"])
def test_on_this_cpu(compiler, vectors, tmp_path):
    runner = Build(tmp_path, compiler.split(), ["-pthread"]).link("conformance")
    assert conform([runner], vectors) == kernel_sets()


@pytest.mark.parametrize(
    "compiler", ["aarch64-linux-gnu-gcc -O2", "clang --target=aarch64-linux-gnu -O2"]
)
def test_on_arm64(compiler, vectors, tmp_path):
    need("qemu-aarch64")
    runner = Build(tmp_path, compiler.split(), ["-static", "-pthread"]).link("conformance")
    assert conform(["qemu-aarch64", "-cpu", "max", runner], vectors) == ARM_SETS
    few = HERE / "vectors/sizes.txt"
    assert conform(["qemu-aarch64", "-cpu", "neoverse-n1", runner], few) == ARM_SETS[1:]
    assert conform(["qemu-aarch64", "-cpu", "cortex-a53", runner], few) == ARM_SETS[2:]


def test_on_32_bit_x86(vectors, tmp_path):
    need("qemu-i386")
    runner = Build(tmp_path, ["i686-linux-gnu-gcc", "-O2"], ["-static", "-pthread"])
    assert conform(["qemu-i386", runner.link("conformance")], vectors) == ["portable"]


@pytest.mark.skipif(MACHINE != "x86_64", reason="Wine does not emulate the CPU")
def test_on_windows(vectors, tmp_path, monkeypatch):
    """The runner is linked to the DLL that CMake builds with clang, and runs under Wine."""
    need("cmake", "clang", "wine", "wineserver")
    need_to_link([compiler := "x86_64-w64-mingw32-gcc"])
    toolchain = f"-DCMAKE_TOOLCHAIN_FILE={CSRC / 'windows.cmake'}"
    run("cmake", "-S", CSRC, "-B", tmp_path, toolchain, f"-DCMAKE_C_FLAGS={' '.join(WARNINGS)}")
    run("cmake", "--build", tmp_path, "--target", "hdcc")
    runner, library = tmp_path / "conformance.exe", tmp_path / "libhdcc.dll"
    run(compiler, "-O1", f"-I{CSRC}", HERE / "conformance.c", library, "-o", runner)
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    monkeypatch.setenv("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe=")
    try:
        assert conform(["wine", runner], vectors) == kernel_sets()
    finally:
        subprocess.run(["wineserver", "--kill"], check=False)


def test_as_webassembly(vectors, tmp_path):
    need("node")
    runner = Build(tmp_path, ["clang", "--target=wasm32-wasi", "-O2"]).link("conformance")
    assert conform(["node", HERE / "wasi.mjs", runner], vectors) == ["portable"]


@pytest.fixture(scope="module")
def installed_runner(tmp_path_factory):
    need("cc")
    runner, folder = tmp_path_factory.mktemp("installed") / "conformance", PREFIX / "lib"
    library = f"-I{PREFIX}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lhdcc"
    run("cc", "-O1", HERE / "conformance.c", *library, "-o", runner)
    return runner


def test_the_installed_library(installed_runner, vectors):
    assert conform([installed_runner], vectors) == kernel_sets()


def test_old_x86_cpus_run_the_same_binary(installed_runner, vectors, tmp_path):
    need("qemu-x86_64")
    runner, haswell = installed_runner, HERE / "vectors/sizes.txt"
    if MACHINE != "x86_64":
        build = Build(tmp_path, ["x86_64-linux-gnu-gcc", "-O2"], ["-static", "-pthread"])
        runner, haswell = build.link("conformance"), vectors
    assert conform(["qemu-x86_64", "-cpu", "Nehalem", runner], vectors) == ["portable"]
    assert conform(["qemu-x86_64", "-cpu", "Haswell", runner], haswell) == ["avx2", "portable"]


@pytest.mark.parametrize(
    ("file", "first", "entries"),
    [
        ("memories", "lag-1", ["output q24", r"state \d+"]),
        ("models", "tied", ["logits", r"stream \d+", r"sample .*"]),
        ("sampling", "extremes", [r"logprobs 8\s0(?= )", r"adjust .*\nsample .*"]),
    ],
)
def test_the_runner_notices_one_wrong_bit(installed_runner, file, first, entries):
    text = (HERE / f"vectors/{file}.txt").read_text()
    for entry in entries:
        at = re.search(entry + r"\s-?", text).end()
        wrong = f"{text[:at]}{int(text[at], 16) ^ 1:x}{text[at + 1 :]}"
        done = subprocess.run(
            installed_runner, input=wrong, text=True, capture_output=True, check=False
        )
        assert done.returncode == 1
        assert f"FAILED {first}" in done.stdout


def test_the_sources_compile_for_apple_silicon(tmp_path):
    """With no SDK at hand, Linux's Arm64 headers stand in for it. The code is never run."""
    linux = ["clang", "--target=aarch64-linux-gnu"]
    need_to_link([*linux, "-static"])
    search = subprocess.run(
        [*linux, "-E", "-v", "-xc", "-"], input="", capture_output=True, text=True, check=True
    )
    folders = re.findall(r"^ (/\S*include\S*)$", search.stderr, re.MULTILINE)
    if not folders:
        missing("Arm64 headers")
    (tmp_path / "sys").mkdir()
    (tmp_path / "sys/sysctl.h").write_text(
        "int sysctlbyname(const char *, void *, size_t *, void *, size_t);"
    )
    headers = [f"-isystem{folder}" for folder in (tmp_path, *folders)]
    apple = "clang", "--target=arm64-apple-macos11", "-nostdinc", "-U__nonnull", "-fno-blocks"
    run(*apple, *headers, *WARNINGS, "-O2", "-c", *SOURCES, cwd=tmp_path)
    assert (tmp_path / "kernel_neon_i8mm.o").read_bytes().startswith(b"\xcf\xfa\xed\xfe")
    assert b"neon-i8mm" in (tmp_path / "kernel_neon_i8mm.o").read_bytes()
    assert b"hw.optional.arm.FEAT_I8MM" in (tmp_path / "hdcc.o").read_bytes()
