"""Compilers and emulators. A missing one skips a test, unless HDCC_REQUIRE_TOOLCHAINS=1."""

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CSRC = ROOT / "csrc"
SOURCES = sorted(CSRC.glob("*.c"))
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror"]
MACHINE = platform.machine()


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **options)
    assert done.returncode == 0, (done.stdout[-2000:] + done.stderr[-6000:]).decode(
        errors="replace"
    )
    return done.stdout


def missing(what):
    required = os.environ.get("HDCC_REQUIRE_TOOLCHAINS") == "1"
    (pytest.fail if required else pytest.skip)(f"needs {what}")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            missing(program)


def need_to_link(compiler, source="int main(void) { return 0; }"):
    """A compiler can be there without its target's C library, or its sanitizers."""
    need(compiler[0])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.c").write_text(source)
        if subprocess.run(
            [*compiler, "a.c"], cwd=folder, capture_output=True, check=False
        ).returncode:
            missing(" ".join(compiler))


class Build:
    """The library's objects from one compiler and its flags, with warnings as errors."""

    def __init__(self, folder, compiler, linking=()):
        need_to_link([*compiler, *linking])
        self.folder, self._linker = folder, [*compiler, *linking]
        run(*compiler, "-std=c11", *WARNINGS, "-c", *SOURCES, cwd=folder)
        self.objects = sorted(folder.glob("*.o"))

    def link(self, name, *flags):
        """The program in this folder's `name`.c."""
        output = self.folder / name
        run(*self._linker, *flags, f"-I{CSRC}", HERE / f"{name}.c", *self.objects, "-o", output)
        return output


def conform(command, vectors):
    """Run the C runner on a file of vectors, and return the kernel sets that passed them all."""
    entries = ("output ", "state ", "bad ", "refused", "logits", "stream ", "text ")
    entries += ("sample ", "logprobs ")
    checks = sum(line.startswith(entries) for line in vectors.read_text().splitlines())
    with vectors.open() as file:
        report = run(*command, stdin=file).decode()
    assert report.startswith(f"{checks} checks pass with "), report
    return report.split()[4:]
