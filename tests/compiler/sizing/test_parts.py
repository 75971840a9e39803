"""The gradients and the planner, each against a slower way to the same."""

from itertools import product

import numpy as np
import pytest
import torch
from hdcc.compiler.graph.block_gradients import BlockGradients, Taped
from hdcc.compiler.model import decoder
from hdcc.compiler.model.native import NativeModel
from hdcc.compiler.model.plan import HEAD, Map, slices_of
from hdcc.compiler.quantise.codebook import TRELLIS
from hdcc.compiler.quantise.gptq import quantise_matrix
from hdcc.compiler.sizing import parse_size
from hdcc.compiler.sizing.overheads import Overheads
from hdcc.compiler.sizing.planner import BITS, DISTORTIONS, MOST_PIECES, Planner
from hdcc.runtime import HdccError

from ...checkpoints import saved, tiny_model

GEMMA = {"head_dim": 20, "sliding_window": 5, "sliding_window_pattern": 2}


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gemma3_text", GEMMA), ("gpt2", {}), ("gpt_neox", {"rotary_pct": 0.5})],
)
def test_gradients_are_those_of_torch(family, settings, tmp_path):
    model, random = tiny_model(family, **settings), np.random.default_rng(0)
    native, ids = NativeModel(saved(model, tmp_path)), random.integers(200, size=(2, 12))
    pull = random.normal(size=(2, 12, 48)).astype(np.float32)
    embedded = model.get_input_embeddings()(torch.tensor(ids)).detach().requires_grad_()
    model.base_model(inputs_embeds=embedded).last_hidden_state.backward(torch.tensor(pull))

    ops, a = BlockGradients(), native.architecture
    x = entered = Taped(native.enter(ids))
    for index, parts in native.walk():
        x = ops.add(x, decoder.block(ops, a, index, parts, x))
    ops.flow_back(decoder.normed(ops, a, native.outer["norm"], x), pull)
    expected = embedded.grad.numpy()
    assert np.linalg.norm(entered.gradient - expected) < 1e-3 * np.linalg.norm(expected)


def test_the_planner_knows_what_each_number_of_bits_loses():
    bits = BITS.repeat(100)
    weight = np.random.default_rng(0).standard_normal((len(bits), 576), "f")
    grid = quantise_matrix(weight, bits, TRELLIS)
    assert (np.abs(grid.integers + 0.5)[bits == 7] < 64).all()
    lost = ((grid.weights - weight) ** 2).reshape(len(BITS), -1).mean(axis=1)
    np.testing.assert_allclose(lost, DISTORTIONS, rtol=0.2)


def test_no_plan_of_its_size_is_better():
    maps = [Map(name, 0) for name in ("qkv", "out", "up")]
    costs = {m: np.full(64, cost, "f") for m, cost in zip(maps, (30, 1, 0.1), strict=True)}
    planner = Planner(costs, Overheads(dict.fromkeys(maps, (64, 64)), 1000, 0))
    for size in range(1000 + 6 * 512, 1000 + 25 * 512, 700):
        plan = planner.within(size)
        rivals = [
            own
            for own in product(range(len(BITS)), repeat=3)
            if 512 * BITS[list(own)].sum() + 1000 <= plan.size
        ]
        assert size - 1024 < plan.size <= size
        assert plan.kl == pytest.approx(
            min(64 * DISTORTIONS[list(o)] @ (30, 1, 0.1) for o in rivals)
        )
        assert planner.reaching(plan.kl).size == plan.size


def test_rows_that_matter_get_more_bits_wherever_they_are():
    head, block = np.ones(20_480, "f"), np.ones(256, "f")
    head[:1024] = head[-256:] = block[::4] = 300
    shapes = {HEAD: (20_480, 512), Map("qkv", 0): (256, 512)}
    plan = Planner(
        dict(zip(shapes, (head, block), strict=True)), Overheads(shapes, 0, 2000)
    ).within(4_500_000)
    for bits, costs in zip(plan.bits.values(), (head, block), strict=True):
        assert bits[costs > 1].min() >= bits[costs == 1].max() + 3
    stops = [own.stop for own in slices_of(plan.bits[HEAD])]
    assert stops == [1024, 3328, 11_520, 19_712, 20_224, 20_480]


def test_a_matrix_has_no_more_pieces_than_the_engine_gathers():
    which, costs = Map("qkv", 0), np.geomspace(1e-6, 1, 64 * 44, dtype="f")
    plan = Planner({which: costs}, Overheads({which: (len(costs), 8192)}, 0, 0)).within(14_000_000)
    assert 4 < len(set(plan.bits[which])) <= MOST_PIECES


def test_sizes_are_powers_of_ten():
    sizes = "70MB", " 0.07 gb", "70000kB", "70000000", "70000000B", 70_000_000
    assert set(map(parse_size, sizes)) == {70_000_000}
    assert parse_size("8.2MB") == 8_200_000


@pytest.mark.parametrize(
    "size", ["", "MB", "-1MB", "0", "70MiB", "70M", "1e9", "nan", "7,0MB", True]
)
def test_what_is_no_size_is_refused(size):
    with pytest.raises(HdccError, match="--size is a number of bytes"):
        parse_size(size)


def test_tokens_that_cost_alike_share_the_bytes_that_are_left():
    planner = Planner({HEAD: np.ones(8192, "f")}, Overheads({HEAD: (8192, 512)}, 0, 100))
    plan = planner.within(size := 8192 * 64 * 17 // 4)
    assert size - 256 * 64 <= plan.size <= size
    assert set(plan.bits[HEAD]) == {4, 4.5}
