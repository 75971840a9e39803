"""The C library under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer."""

import pytest
from hdcc.runtime import kernel_sets
from hdcc.runtime.format.ir import Opcode
from hdcc.runtime.format.model_file import Role, encode_model

from .fuzzing import compare_engines, fuzz, sanitized
from .toolchains import conform, run
from .write_hybrid_vectors import hybrid_block
from .write_model_vectors import StageDraft, small_model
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


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """With a mesh, a carried state, pages large enough for slabs, and a block whose work threads
    share even for one token."""
    d = StageDraft(6, 30)
    wide = d.mapped(d.quantised(d.spread(0, 2048)), 128, 4)
    d.picked(d.q32(d.attend(wide, wide, wide, heads=8), 24), range(0, 128, 22))
    *body, first_head, second_head = small_model(mesh=True, context=160)
    path = tmp_path_factory.mktemp("large") / "model.hdc"
    path.write_bytes(
        encode_model(
            [*body, hybrid_block(6), d.stage(Role.BLOCK), first_head, second_head], 7, 160, {}
        )
    )
    return path


def test_vectors_and_crafted_files_touch_nothing_out_of_bounds(build, vectors):
    assert conform([build.link("conformance")], vectors) == kernel_sets()


def test_the_interface_keeps_its_promises_and_leaks_nothing(build, large, large_model):
    assert run(build.link("interface"), large) == KEPT
    assert run(build.link("model_interface"), large_model) == KEPT


def test_a_short_fuzzing_run_finds_nothing(build):
    accepted = fuzz(build, "-seed=1", "-runs=4000", "-verbosity=0")
    meshes, models = compare_engines(accepted)
    assert meshes > 200 and models > 60


def test_threads_do_not_race(large, large_model, tmp_path):
    watched = sanitized(tmp_path, "thread")
    assert run(watched.link("interface"), large) == KEPT
    assert run(watched.link("model_interface"), large_model) == KEPT
