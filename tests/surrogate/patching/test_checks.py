"""What runs is what was measured, or hdcc refuses it and leaves the model as it was."""

import json
import shutil

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_host, load_model, save_model
from hdcc.surrogate.hosts import find_stack
from hdcc.surrogate.patching import attached, check_saveable

OWN_CODE = """
import transformers

class LlamaForCausalLM(transformers.LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.logits = 3 * output.logits
        return output
"""
OWN_MLX_CODE = """
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs

class Model(llama.Model):
    def __call__(self, *args, **kwargs):
        return 3 * super().__call__(*args, **kwargs)
"""


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_misread_mask_is_refused(random_model, drive, program, tokens, monkeypatch):
    driver = drive(random_model("mpt"))
    native = driver.logits(tokens)
    monkeypatch.setattr("hdcc.surrogate.hosts.transformers.block.INVERTED", ())
    with pytest.raises(HdccError, match="what leaves blocks 2-3 is not the mesh's output"):
        attach(driver.model, program())
    assert not attached(driver.model) and "save_pretrained" not in vars(driver.model)
    assert np.array_equal(driver.logits(tokens), native)


@pytest.mark.parametrize("fault", ["differ from the reference", "fails without them"])
def test_a_model_that_needs_a_replaced_block_is_refused(
    tiny_host, drive, host_name, program, tokens, fault
):
    host = tiny_host("qwen3", host_name)
    blocks, driver = find_stack(host.model).blocks, drive(host.model)
    kind, original = type(host.model), blocks[2]

    def call(self, *args, **kwargs):
        output = kind.__call__(self, *args, **kwargs)
        if not (hasattr(blocks[2], "mesh") or hasattr(blocks[2], "leads")):
            return output
        if fault == "fails without them":
            return float(blocks[2].mlp.up_proj.weight.sum())
        if host_name == "mlx":
            return output * 1.1
        output.logits *= 1.1
        return output

    object.__setattr__(host.model, "__class__", type(kind.__name__, (kind,), {"__call__": call}))
    native = driver.logits(tokens)
    for refused in (lambda: attach(host.model, program()), lambda: check_saveable(host)):
        with pytest.raises(HdccError, match=fault):
            refused()
    assert blocks[2] is original
    assert np.array_equal(driver.logits(tokens), native)


def test_a_change_that_saving_would_lose_is_refused(tiny, host_name, program, tmp_path):
    model = attach(tiny(host=host_name).model, program())
    if host_name == "mlx":
        model.model.norm.eps = 1.0
    else:
        model.model.norm.variance_epsilon = 1.0
    with pytest.raises(HdccError, match=r"would not be this one \(its logits differ"):
        save_model(model, tmp_path / "small")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default", "rope_theta": 100.0},
        {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0},
    ],
)
def test_the_positions_survive_a_change_of_host(
    tiny, drive, program, tokens, tmp_path, close, rope
):
    driver = tiny(rope_parameters=rope)
    driver.model.save_pretrained(tmp_path / "native")
    driver.tokenizer.save_pretrained(tmp_path / "native")
    close(
        drive(load_host(str(tmp_path / "native"), "mlx").model).logits(tokens),
        driver.logits(tokens),
    )
    save_model(attach(driver.model, program()), tmp_path / "small")
    close(drive(load_model(tmp_path / "small", "mlx")).logits(tokens), driver.logits(tokens))

    edit_json(tmp_path / "small/config.json", rope_parameters=None)
    with pytest.raises(HdccError, match=r"differ by .* from those in transformers"):
        load_model(tmp_path / "small", "mlx")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "moe"])
def test_renamed_settings_reach_mlx(tiny, drive, family, program, tokens, tmp_path, close):
    driver = tiny(family)
    save_model(attach(driver.model, program()), tmp_path)
    close(drive(load_model(tmp_path, "mlx")).logits(tokens), driver.logits(tokens))


def test_a_models_own_code_runs_only_when_trusted_and_is_never_dropped(
    tiny, tiny_folder, drive, host_name, program, tokens, tmp_path, close, monkeypatch
):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    source = shutil.copytree(tiny_folder("llama", host_name), tmp_path / "own")
    if host_name == "mlx":
        (source / "own.py").write_text(OWN_MLX_CODE)
        edit_json(source / "config.json", model_file="own.py")
    else:
        (source / "own.py").write_text(OWN_CODE)
        edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    with pytest.raises(HdccError, match="--trust-remote-code"):
        load_host(str(source), host_name)
    model = attach(load_host(str(source), host_name, trust_remote_code=True).model, program())
    expected = 3 * tiny(host=host_name).reference(tokens, [program()])
    for name in ("first", "second"):
        save_model(model, tmp_path / name)
        with pytest.raises(HdccError, match="--trust-remote-code"):
            load_model(tmp_path / name)
        model = load_model(tmp_path / name, trust_remote_code=True)
        close(drive(model).logits(tokens), expected)


def test_rounding_in_a_real_bfloat16_model_is_not_taken_for_a_fault(data, tmp_path):
    model = load_host("HuggingFaceTB/SmolLM2-135M", "transformers", dtype="bfloat16").model
    save_model(attach(model, data / "causal.npz", blocks=(14, 15)), tmp_path)
    assert len(attached(load_model(tmp_path, "mlx"))) == 1
