"""Checkpoints in FP8 and MXFP4 are read as transformers unpacks them."""

import numpy as np
import pytest
import torch
from hdcc.compiler import compile_model
from hdcc.compiler.model.native import NativeModel
from hdcc.runtime import HdccError, load
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ...checkpoints import VOCABULARY, edit_settings, floating, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=48)
IN_BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 20]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def with_fp8(folder, settings, suffix, spans):
    """Packs the folder's matrices, and gives the tensors that those stand for."""
    tensors, packed = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        shape = tensors[name].shape
        places = [torch.arange(size) // span for size, span in zip(shape, spans, strict=True)]
        scales = 0.01 + torch.rand(*(int(own[-1]) + 1 for own in places)) / 100
        spread = scales[places[0]][:, places[1]]
        packed[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        packed[name + suffix] = scales.reshape(()) if scales.numel() == 1 else scales
        tensors[name] = packed[name].float() * spread
    save_file(tensors | packed, folder / "model.safetensors")
    edit_settings(folder, quantization_config=settings)
    return tensors


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    "form",
    [
        (IN_BLOCKS, "_scale_inv", (32, 20)),
        (COMPRESSED, "_scale", (1, 999)),
        ({"quant_method": "fp8"}, "_scale", (999, 999)),
    ],
    ids=["blocks", "rows", "whole"],
)
def test_fp8(family, form, tmp_path):
    packed, plain = (saved(tiny_model(family), tmp_path / name) for name in ("packed", "plain"))
    save_file(with_fp8(packed, *form), plain / "model.safetensors")
    assert np.array_equal(floating(packed, IDS), floating(plain, IDS))
    assert NativeModel(packed).source["checkpoint_bits"] == [8]


@pytest.mark.parametrize(
    ("settings", "suffix", "message"),
    [
        (IN_BLOCKS | {"weight_block_size": [8, 8]}, "_scale_inv", "which does not suit"),
        (IN_BLOCKS | {"weight_block_size": [0, 8]}, "_scale_inv", "two whole numbers"),
        (IN_BLOCKS, "_other", "lacks the tensor .*_scale_inv"),
        (None, "_scale_inv", "holds F8_E4M3"),
    ],
)
def test_fp8_with_the_wrong_scales_is_refused(settings, suffix, message, tmp_path):
    with_fp8(saved(tiny_model(), tmp_path), settings, suffix, (32, 20))
    with pytest.raises(HdccError, match=message):
        compile_model(tmp_path)


def test_mxfp4(tmp_path):
    model = tiny_model("gpt_oss", hidden_size=64, intermediate_size=96)
    tensors = load_file(saved(model, tmp_path) / "model.safetensors")
    for name, parameter in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, tmp_path / "model.safetensors")
    edit_settings(tmp_path, quantization_config={"quant_method": "mxfp4"})
    expected = logits_of(model, IDS)
    np.testing.assert_allclose(floating(tmp_path, IDS), expected, atol=2e-4)
    assert kl(expected, load(compile_model(tmp_path).data)(IDS)) < 5e-3
