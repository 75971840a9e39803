"""The C library under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer."""

import pytest
from hdcc.runtime import kernel_sets
from hdcc.runtime.format.ir import Opcode

from .fuzzing import compare_engines, fuzz, sanitized
from .toolchains import conform, run
from .write_vectors import Draft

KEPT = b"all promises are kept\n"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return sanitized(tmp_path_factory.mktemp("sanitized"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A program with memories, and enough weights for threads to share even a short call."""
    d = Draft(512)
    z = d.q32(d.product(d.operand(0, "8"), d.weights(1024, 512, 8), 8, -19))
    memory = d.map(Opcode.PREFIX_MEAN, d.map(Opcode.LAG, z, tokens=4))
    d.product(d.operand(memory, "8"), d.weights(512, 1024, 4), 4, -16)
    path = tmp_path_factory.mktemp("large") / "large.hdc"
    path.write_bytes(d.data())
    return path


def test_vectors_and_crafted_files_touch_nothing_out_of_bounds(build, vectors):
    assert conform([build.link("conformance")], vectors) == kernel_sets()


def test_the_interface_keeps_its_promises_and_leaks_nothing(build, large):
    assert run(build.link("interface"), large) == KEPT


def test_a_short_fuzzing_run_finds_nothing(build):
    accepted = fuzz(build, "-seed=1", "-runs=4000", "-verbosity=0")
    assert compare_engines(accepted) > 200


def test_threads_do_not_race(large, tmp_path):
    assert run(sanitized(tmp_path, "thread").link("interface"), large) == KEPT
