"""Meshes in their windows, widening, and the checks that a compile must pass."""

import numpy as np
import pytest
import torch
from hdcc.compiler import compile_model
from hdcc.compiler.model.swapping import swap_stages
from hdcc.compiler.model.widening import fewest
from hdcc.runtime import HdccError, load
from hdcc.runtime.literal import curves
from hdcc.surrogate import attach, save_model
from hdcc.surrogate.patching import patched

from ...checkpoints import VOCABULARY, byte_tokenizer, kl, logits_of, saved, tiny_mesh, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=90)


def test_meshes_compose_as_they_do_in_the_floating_model(tmp_path):
    model, meshes = tiny_model(depth=7), [tiny_mesh(blocks) for blocks in ((5, 6), (1, 2), (3, 3))]
    native, folder = logits_of(model, IDS), saved(model, tmp_path / "native", byte_tokenizer())
    meshes[0].save(tmp_path / "mesh.hdc")
    compiled = load(compile_model(folder, [tmp_path / "mesh.hdc", *meshes[1:]]).data)
    assert compiled.meshes == [(1, 2), (3, 3), (5, 6)]
    assert compiled.file.stage(3).data == meshes[1].data
    attach(model, *meshes)
    assert kl(logits_of(model, IDS), compiled(IDS)) < 2e-3 < kl(native, compiled(IDS)) / 100
    assert load(compiled.data, "literal")(IDS).tobytes() == compiled(IDS).tobytes()


def test_skipped_blocks_have_no_stage_and_are_left_out_as_in_the_floating_model(tmp_path):
    model, mesh = tiny_model(depth=7), tiny_mesh((3, 4))
    native, folder = logits_of(model, IDS), saved(model, tmp_path, byte_tokenizer())
    compiled = load(compile_model(folder, [mesh], skip=[(6, 6), (0, 1)]).data)
    assert (compiled.meshes, compiled.skipped) == ([(3, 4)], [(0, 1), (6, 6)])
    assert list(filter(None, compiled.file.stage_blocks())) == [(2, 2), (3, 4), (5, 5)]
    with patched(model, mesh, skip=[(0, 1), (6, 6)]):
        assert kl(logits_of(model, IDS), compiled(IDS)) < 2e-3 < kl(native, compiled(IDS)) / 100
    assert load(compiled.data, "literal")(IDS).tobytes() == compiled(IDS).tobytes()


@pytest.mark.parametrize(
    ("skip", "message"),
    [
        ([(0, 1)], "overlap"),
        ([(1, 2)], "there are no blocks 1-2"),
        ([(1, 0)], "there are no blocks 1-0"),
        ((1, 1), "takes pairs of blocks"),
        ("11", "takes pairs of blocks"),
    ],
)
def test_blocks_that_cannot_be_skipped_are_refused(skip, message, tmp_path):
    with pytest.raises(HdccError, match=message):
        compile_model(saved(tiny_model(), tmp_path), [tiny_mesh((0, 0))], skip=skip)


def test_swapping_changes_only_the_stages_of_its_windows(tmp_path):
    model, mesh = tiny_model(depth=6), tiny_mesh((0, 1))
    folder = saved(model, tmp_path)
    whole = load(compile_model(folder, [tiny_mesh((4, 5))], skip=[(2, 2)]).data)
    swapped = swap_stages(whole, {(0, 1): load(mesh.data), (4, 5): None})
    assert (swapped.meshes, swapped.skipped) == ([(0, 1)], [(2, 2), (4, 5)])
    before, after = (
        [one.file.stage(n).data for n in range(len(one.file.listed))] for one in (whole, swapped)
    )
    at = whole.file.stage_blocks().index((0, 0))
    assert after == [*before[:at], mesh.data, before[at + 2], *before[at + 4 :]]
    with patched(model, mesh, skip=[(2, 2), (4, 5)]):
        assert kl(logits_of(model, IDS), swapped(IDS)) < 5e-3
    for window in (4, 4), (2, 3), (6, 6):
        with pytest.raises(HdccError, match="no stages of the model stand for just the blocks"):
            swap_stages(whole, {window: None})


@pytest.mark.parametrize("compiled", [True, False])
def test_a_saved_model_brings_its_own_meshes(compiled, tmp_path):
    model = tiny_model(depth=4)
    attach(model, tiny_mesh((0, 1), compiled=compiled))
    save_model(model, tmp_path / "small", byte_tokenizer())
    whole = load(compile_model(tmp_path / "small", [tiny_mesh((3, 3))]).data)
    attach(model, tiny_mesh((3, 3)))
    assert whole.meshes == [(0, 1), (3, 3)]
    assert kl(logits_of(model, IDS), whole(IDS)) < 2e-3


@pytest.mark.parametrize(
    ("meshes", "message"),
    [
        (lambda: [tiny_mesh((0, 1)), tiny_mesh((1, 1))], "overlap"),
        (lambda: [tiny_mesh((1, 2))], "there are no blocks 1-2"),
        (lambda: [tiny_mesh((0, 0), width=40)], "has width 40"),
        (lambda: [tiny_mesh((0, 0), model="someone/other")], "was fitted to someone/other"),
        (
            lambda: [tiny_mesh((0, 0), provenance={"fingerprint": [1.0] * 96})],
            "different embeddings",
        ),
    ],
)
def test_a_mesh_that_does_not_suit_is_refused(meshes, message, tmp_path):
    with pytest.raises(HdccError, match=message):
        compile_model(saved(tiny_model(), tmp_path), meshes())


def test_only_the_map_that_needs_more_bits_gets_them(tmp_path):
    """One block's MLP has neurons in identical pairs, whose large outputs cancel."""
    model = tiny_model(depth=3)
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        for projection in mlp.gate_proj, mlp.up_proj:
            projection.weight[40:] = projection.weight[:40]
        large = 30 * torch.randn(48, 40)
        mlp.down_proj.weight += torch.cat([large, -large], dim=1)
    folder, expected = saved(model, tmp_path), logits_of(model, IDS)
    compiled = compile_model(folder)
    widened = compiled.report["precision"]["widened"]
    assert "block 1 down" in widened and all(name.startswith("block 1 ") for name in widened)
    assert kl(expected, load(compiled.data)(IDS)) < 0.01
    assert kl(expected, load(compile_model(folder, max_kl=100).data)(IDS)) > 0.03
    with pytest.raises(HdccError, match=r"with the forced widths is .* the limit is 0\.005"):
        compile_model(folder, weight_bits=8, operand_bits=8)


def test_the_search_finds_the_shortest_start_that_passes():
    for needed in range(1, 14):
        assert len(fewest(range(13), lambda start, n=needed: len(start) >= n)) == needed


def test_fewer_bits_give_fewer_bytes_and_more_error(tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=256)
    folder, expected = saved(model, tmp_path), logits_of(model, IDS)
    models = [load(compile_model(folder, weight_bits=bits).data) for bits in (3, 4, 6)]
    sizes, errors = [m.size for m in models], [kl(expected, m(IDS)) for m in models]
    assert sizes == sorted(sizes) and errors[0] > 2 * errors[1] > 16 * errors[2]


def test_the_trellis_code_beats_the_plain_integers_of_a_forced_datapath(tmp_path):
    model = tiny_model(hidden_size=128, intermediate_size=256)
    folder, expected = saved(model, tmp_path), logits_of(model, IDS)
    coded, plain = (
        load(compile_model(folder, weight_bits=4, operand_bits=bits, max_kl=9).data)
        for bits in (None, 8)
    )
    for own, name in (coded, "project_trellis"), (plain, "project"):
        names = {op.name for stage in own.stages() for op in stage.operations}
        assert names & {"project", "project_trellis"} == {name}
    assert coded.size < 1.01 * plain.size
    assert kl(expected, coded(IDS)) < 0.8 * kl(expected, plain(IDS))


def test_a_limit_that_cannot_be_met_is_an_error(tmp_path):
    with pytest.raises(HdccError, match=r"even at 16 bits .* raise --max-kl"):
        compile_model(saved(tiny_model(), tmp_path), max_kl=1e-12)


def test_engines_that_disagree_stop_the_compile(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "HALVING_SLOPES", curves.HALVING_SLOPES + 9)
    with pytest.raises(HdccError, match="the engines disagree"):
        compile_model(saved(tiny_model(), tmp_path))


def test_the_file_holds_the_licence_and_no_path(tmp_path):
    folder = saved(tiny_model(), tmp_path / "private-place/tiny", byte_tokenizer())
    (folder / "README.md").write_text("---\nlicense: mit\n---\nA model.")
    compile_model(folder).save(tmp_path / "model.hdc")
    model = load(tmp_path / "model.hdc")
    assert (model.name, model.licence) == ("./tiny", "mit")
    assert b"private-place" not in model.data
