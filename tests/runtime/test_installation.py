"""The package in the places and the company that people put it in."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import hdcc.runtime
import pytest
from hdcc.runtime import HdccError, kernel_sets, load
from hdcc.runtime.fast.native import PREFIX

ROOT = Path(__file__).parents[2]
RUN = """
import sys, numpy
from hdcc.runtime import load
program = load(sys.argv[1], sys.argv[2], threads=2)
print(program(numpy.ones((300, 576), numpy.float32)).tobytes().hex()[-64:])
"""


@pytest.fixture
def artifact(causal, tmp_path):
    load(causal).save(tmp_path / "mesh.hdc")
    return tmp_path / "mesh.hdc"


def test_the_fast_engine_loads_neither_numba_nor_a_framework(python, artifact):
    loaded = python(RUN + "print(*sys.modules)", artifact, "fast").split()
    assert not {"numba", "torch", "mlx", "pycparser"} & set(loaded)


def test_no_openmp_is_linked_and_torch_may_come_before_or_after(python, artifact):
    assert not any(b"omp_" in file.read_bytes() for file in PREFIX.glob("lib/libhdcc.*"))
    torch = "import torch; torch.ones(300, 300) @ torch.ones(300, 300)\n"
    before = python(torch + RUN, artifact, "fast")
    assert python(RUN + torch + RUN, artifact, "fast") == before * 2


def test_the_literal_engine_runs_where_no_cache_can_be_written(python, artifact, tmp_path):
    """Files stand where the cache folders would go, which stops even root."""
    package = tmp_path / "site" / "hdcc" / "runtime"
    sources = Path(hdcc.runtime.__file__).parent
    shutil.copytree(sources, package, ignore=shutil.ignore_patterns("__pycache__"))
    caches = [folder / "__pycache__" for folder in package.glob("**")]
    for blocked in (*caches, package.parent / "__init__.py", tmp_path / "home"):
        blocked.touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA", "XDG"))}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(sys.path)}
    # With no `site`, an editable install cannot redirect the import.
    code = RUN + "print(load.__code__.co_filename)"
    command = [sys.executable, "-S", "-c", code, artifact, "literal"]
    printed = subprocess.check_output(command, cwd=package.parents[1], env=environment, text=True)
    digits, source = printed.split()
    assert Path(source).resolve().is_relative_to(package)
    assert digits == python(RUN, artifact, "fast").strip()


def test_a_clone_named_hdcc_may_shadow_the_install(python, artifact, tmp_path):
    (tmp_path / "hdcc").symlink_to(ROOT)
    assert python(RUN, artifact, "fast", cwd=tmp_path) == python(RUN, artifact, "fast")


def test_a_kernel_set_can_be_forced_but_not_invented(causal, monkeypatch):
    assert load(causal).isa == kernel_sets()[0]
    monkeypatch.setenv("HDCC_ISA", "portable")
    assert load(causal).isa == "portable"
    monkeypatch.setenv("HDCC_ISA", "mmx")
    with pytest.raises(HdccError, match=r"mmx; it has .*portable"):
        load(causal)
