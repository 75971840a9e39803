"""Meshes as a choice of the planner."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from hdcc.compiler.graph.block_arrays import BlockArrays
from hdcc.compiler.model.plan import Map
from hdcc.compiler.model.swapping import swap_stages
from hdcc.compiler.sizing import Sizer, pipeline
from hdcc.compiler.sizing.meshes import HALVES, PlannedMesh, fitted_maps
from hdcc.compiler.sizing.overheads import Overheads
from hdcc.compiler.sizing.planner import BITS, DISTORTIONS, MeshCandidate, Planner
from hdcc.runtime import load

from ...checkpoints import VOCABULARY, byte_tokenizer, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}


def test_a_mesh_learns_what_its_input_and_its_memories_hold():
    random = np.random.default_rng(0)
    seen = random.normal(size=(64, 64, 32)).astype("f")
    update = BlockArrays().remember(seen[..., :16]) @ random.normal(size=(16, 32)).astype("f")
    errors = []
    for maps in fitted_maps(seen[8:], update[8:], None, [8, 32]):
        ops = BlockArrays()
        features = ops.remember(ops.affine("encoder", seen[:8], *maps["encoder"]))
        made = ops.affine("decoder", features, *maps["decoder"])
        errors.append(np.mean((made - update[:8])[:, 1:] ** 2) / np.mean(update**2))
    assert errors[1] < 0.01 < 0.2 < errors[0] < 0.8


@pytest.mark.parametrize("seed", range(5))
def test_the_best_meshes_are_chosen_and_none_overlap(seed):
    random = np.random.default_rng(seed)
    maps = [Map(name, n) for n in range(3) for half in HALVES.values() for name in half]
    overheads = Overheads(dict.fromkeys(maps, (64, 64)), 0, 0)
    places = [PlannedMesh(kind, n, n) for kind in ("attention", "mlp") for n in range(3)]
    places += [PlannedMesh("window", *ends) for ends in ((0, 1), (1, 2), (1, 1))]
    kls = {mesh: random.uniform(8, 20) * len(mesh.halves) for mesh in places}
    candidates = [MeshCandidate(mesh, own, {}, Overheads({}, 0, 0)) for mesh, own in kls.items()]
    plan = Planner(dict.fromkeys(maps, np.ones(64, "f")), overheads, candidates).reaching(45)
    a_matrix = min(64 * DISTORTIONS + plan.price * 512 * BITS)

    def apart(meshes):
        halves = sorted((mesh.halves.start, mesh.halves.stop) for mesh in meshes)
        return all(one[1] <= other[0] for one, other in pairwise(halves))

    least = min(
        12 * a_matrix + sum(kls[mesh] - len(mesh.replaced) * a_matrix for mesh in meshes)
        for count in range(7)
        for meshes in filter(apart, combinations(places, count))
    )
    assert plan.meshes
    assert apart(plan.meshes)
    assert plan.kl + plan.price * plan.size == pytest.approx(least)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_meshes_take_the_places_that_do_little_and_lower_the_error(family, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "PASSAGE_TOKENS", 48)
    monkeypatch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
    if family == "llama":
        model = tiny_model(family, depth=4, **WIDE)
        ends = [
            (b.self_attn.o_proj.weight.data, b.mlp.down_proj.weight.data)
            for b in model.model.layers
        ]
    else:
        model = tiny_model(family, depth=4, hidden_size=128)
        ends = [
            (b.attn.c_proj.weight.data, b.mlp.c_proj.weight.data.T) for b in model.transformer.h
        ]
    for weight in (*ends[1], *ends[2], ends[3][0], ends[0][1][:, 1::2]):
        weight /= 1000
    folder = saved(model, tmp_path / "model", byte_tokenizer())
    size = Sizer(folder, "1GB").overheads.uniform(2)
    with_meshes, without = (
        Sizer(folder, size, effort=0.05, meshes=meshes).run(tmp_path) for meshes in (True, False)
    )
    assert len(with_meshes.data) <= size
    assert without.report["precision"]["meshes"] == []
    places = {
        (mesh["replaces"], mesh["first"], mesh["last"])
        for mesh in with_meshes.report["precision"]["meshes"]
    }
    assert places == {("mlp", 0, 0), ("window", 1, 2), ("attention", 3, 3)}

    fast, expected = load(with_meshes.data), logits_of(model, IDS)
    assert fast.meshes == [(1, 2)]
    skipping = swap_stages(fast, {(1, 2): None})
    assert list(filter(None, skipping.file.stage_blocks())) == [(0, 0), (3, 3)]
    assert kl(expected, found := fast(IDS)) < 0.7 * kl(expected, load(without.data)(IDS))
    assert load(with_meshes.data, "literal")(IDS[:8]).tobytes() == found[:8].tobytes()
    (stream := fast.stream())(IDS[:30])
    stream.truncate(11)
    assert stream(IDS[11:]).tobytes() == found[11:].tobytes()
