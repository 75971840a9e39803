"""Mixtures of experts, Mamba-2 and Gemma 4, from a checkpoint to each thing that takes a model."""

import numpy as np
import pytest
import torch
from hdcc.compiler import compile_model
from hdcc.compiler.graph.block_gradients import BlockGradients, Taped
from hdcc.compiler.model import decoder
from hdcc.compiler.model.native import NativeModel
from hdcc.compiler.sizing import Sizer
from hdcc.runtime import HdccError, load
from hdcc.runtime.format.ir import PROJECTIONS
from hdcc.runtime.format.model_file import Role
from hdcc.runtime.format.trellis import stored_bits
from hdcc.surrogate import fit_draft

from ...checkpoints import VOCABULARY, byte_tokenizer, floating, kl, logits_of, saved, tiny_model
from .test_families import CASES

IDS = np.random.default_rng(0).integers(VOCABULARY, size=2048)
UNLIKE = "qwen3-some-experts", "qwen3.5-experts", "granite4-mamba", "gpt-oss", "gemma4-small"


def made(case, **settings):
    return tiny_model(CASES[case][0], **CASES[case][1] | settings)


@pytest.fixture(autouse=True)
def short_passages(monkeypatch):
    monkeypatch.setattr("hdcc.compiler.sizing.pipeline.PASSAGE_TOKENS", 48)
    monkeypatch.setattr("hdcc.compiler.sizing.pipeline.VALIDATION_TOKENS", 1024)


@pytest.mark.parametrize(
    "case", [*UNLIKE, "mixtral", "granite-experts", "gemma4-experts", "lfm2", "phi3", "smollm3"]
)
def test_the_error_does_not_grow_over_thousands_of_tokens(case, tmp_path):
    model = made(case, context=len(IDS))
    expected, folder = logits_of(model, IDS), saved(model, tmp_path)
    close = np.isclose(floating(folder, IDS), expected, atol=2e-3).all(axis=1)
    assert close.mean() > 0.995  # A last bit can send a token to another expert.
    found = load(compile_model(folder, weight_bits=16, operand_bits=16).data)(IDS)
    assert kl(expected[-1024:], found[-1024:]) < 3e-4


@pytest.mark.parametrize("case", [*UNLIKE, "granite4-switches", "gemma4-experts", "lfm2"])
def test_the_gradient_is_that_of_torch(case, tmp_path):
    model, seen = made(case), []
    native, ids = NativeModel(saved(model, tmp_path)), IDS[:80].reshape(2, 40)

    def watched(_, given):
        """A copy takes no gradient from what else reads the embedding."""
        seen.append(given[0].clone())
        seen[0].retain_grad()
        return seen[0], *given[1:]

    model.model.layers[0].register_forward_pre_hook(watched)
    pull = np.random.default_rng(0).normal(size=(2, 40, 48)).astype(np.float32)
    model.model(torch.tensor(ids)).last_hidden_state.backward(torch.tensor(pull))

    ops, a = BlockGradients(), native.architecture
    x = first = Taped(native.enter(ids))
    for index in range(native.depth):
        x = ops.add(x, decoder.block(ops, a, index, native.block(index), x))
    ops.flow_back(decoder.head_input(ops, a, native.outer, x), pull)
    expected, found = seen[0].grad.numpy(), first.gradient[..., :48]
    expected /= getattr(model.config, "logits_scaling", 1)  # hdcc has that in its last norm.
    # Slopes are differences over a short way, which round the corners of gpt-oss's limits.
    assert np.linalg.norm(found - expected) < (0.03 if a.neuron_limit else 1e-3) * np.linalg.norm(
        expected
    )


@pytest.mark.parametrize("case", UNLIKE)
def test_it_is_compiled_to_a_size_and_drafted_and_its_streams_are_saved(case, tmp_path):
    model = made(case)
    folder = saved(model, tmp_path / "model", byte_tokenizer())
    plain = compile_model(folder, weight_bits=4, max_kl=10).data
    planned = Sizer(folder, len(plain), effort=0.1).run(tmp_path).data
    assert 0.85 * len(plain) < len(planned) <= len(plain)
    expected, compiled = logits_of(model, IDS[:48]), load(planned, draft=False)
    assert kl(expected, compiled(IDS[:48])) < kl(expected, load(plain)(IDS[:48]))

    (stream := compiled.stream())(IDS[:30])
    restored = load(planned, "literal").stream(stream.save())
    assert restored(IDS[30:34]).tobytes() == compiled(IDS[:34])[30:].tobytes()
    drafted = load(fit_draft(compiled, effort=0.005).data)
    replies = (own.generate(IDS[:9], 40, temperature=0.3, stop=[]) for own in (compiled, drafted))
    assert np.array_equal(*map(list, replies))


@pytest.fixture
def lopsided(tmp_path):
    """Nearly every token goes to expert 0, and none to expert 4."""
    model = made("gpt-oss", depth=1)
    with torch.no_grad():
        model.model.layers[0].mlp.router.bias[[0, 4]] = torch.tensor([3.0, -30.0])
    return model, saved(model, tmp_path / "model", byte_tokenizer())


def bits_of_experts(model):
    experts = (
        s
        for s, own in zip(model.stages(), model.file.listed, strict=True)
        if own.role is Role.EXPERT
    )
    return [
        np.mean([stored_bits(op) for op in s.operations if op.code in PROJECTIONS]) for s in experts
    ]


def test_an_expert_gets_bits_by_its_use(lopsided, tmp_path):
    size = compile_model(lopsided[1], weight_bits=4, max_kl=10).size
    bits = bits_of_experts(load(Sizer(lopsided[1], size, effort=0.1).run(tmp_path).data))
    assert bits[0] > max(bits[1:]) and bits[4] == min(bits)


def test_an_expert_that_the_text_never_reached_is_rounded_as_well_as_the_others(lopsided):
    model, folder = lopsided
    compiled, experts = (
        load(compile_model(folder).data, "literal"),
        model.model.layers[0].mlp.experts,
    )
    x = np.random.default_rng(0).normal(size=(20, 48)).astype(np.float32)
    errors = []
    for number in range(5):
        with torch.no_grad():
            expected = experts(
                torch.tensor(x), torch.full((20, 1), number), torch.ones(20, 1)
            ).numpy()
        rows = np.rint(x * 2**24).astype(np.int64)
        found = np.array([compiled.engine._expert(number, row, 1) for row in rows]) / 2**24
        errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    assert errors[4] < min(1.3 * max(errors[:4]), 0.03)


def test_no_block_with_side_channels_is_skipped(tmp_path):
    with pytest.raises(HdccError, match="none can be replaced or skipped"):
        compile_model(saved(made("gemma4-small"), tmp_path), skip=[(1, 1)])
