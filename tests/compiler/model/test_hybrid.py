"""Qwen3.5: long sequences, the text of a multimodal checkpoint, chats, meshes and sizes."""

import numpy as np
import pytest
import torch
import transformers
from hdcc.compiler import compile_model
from hdcc.compiler.graph.block_gradients import BlockGradients, Taped
from hdcc.compiler.model import decoder
from hdcc.compiler.model.native import NativeModel
from hdcc.compiler.sizing import Sizer
from hdcc.runtime import Chat, HdccError, load
from hdcc.surrogate import attach, save_model
from safetensors.torch import load_file, save_file

from ...checkpoints import (
    TEMPLATE,
    VOCABULARY,
    byte_tokenizer,
    edit_settings,
    kl,
    logits_of,
    saved,
    tiny_mesh,
    tiny_model,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=4096)
THINKING = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
"""As Qwen's does, it opens a reply with something that it drops from the replies before."""
TOWERS = {
    "qwen3_5": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2},
    "gemma3": {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    | {"num_attention_heads": 2, "image_size": 32},
}


def hybrid(**settings):
    return tiny_model("qwen3_5_text", **settings)


@pytest.mark.parametrize("rate_bias", [None, -30], ids=["mixed", "never"])
def test_the_error_does_not_grow_over_thousands_of_tokens(rate_bias, tmp_path):
    """With the bias no head forgets, and many tokens write little, so old errors would stay."""
    model = hybrid(depth=4, full_attention_interval=4, context=len(IDS))
    with torch.no_grad():
        for layer in model.model.layers[:3] if rate_bias else ():
            layer.linear_attn.dt_bias.fill_(rate_bias)
            layer.linear_attn.in_proj_b.weight *= 8
    expected, folder = logits_of(model, IDS), saved(model, tmp_path)
    for bits, limit in (None, 5e-3), (16, 2e-5):
        found = load(compile_model(folder, weight_bits=bits, operand_bits=bits).data)(IDS)
        early, late = (kl(expected[part], found[part]) for part in (np.s_[:512], np.s_[-512:]))
        assert late < min(2 * early, limit)


@pytest.mark.parametrize("taps", [0.0, 0.1, 300.0])
def test_rates_and_taps_far_from_the_usual_pass_the_proof(taps, tmp_path):
    model = hybrid()
    with torch.no_grad():
        (own := model.model.layers[0].linear_attn).conv1d.weight *= taps
        own.A_log[:], own.dt_bias[:] = torch.tensor([[7.0, 5, -7, -20], [-9, 0, 90, 0]])
    compiled = compile_model(saved(model, tmp_path), weight_bits=16, operand_bits=16)
    assert kl(logits_of(model, IDS[:96]), load(compiled.data)(IDS[:96])) < 2e-5


@pytest.mark.parametrize("family", TOWERS)
def test_the_text_of_a_multimodal_checkpoint_is_compiled_and_the_rest_is_named(family, tmp_path):
    text = tiny_model(f"{family}_text", eos_token_id=3, head_dim=16).config.to_dict()
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=TOWERS[family]
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    expected, folder = logits_of(model, IDS[:96]), saved(model, tmp_path)
    (folder / "generation_config.json").unlink()
    left_out, weights = ["the vision tower"], folder / "model.safetensors"
    if family == "qwen3_5":
        save_file(load_file(weights) | {"mtp.fc.weight": torch.ones(2)}, weights)
        left_out.insert(0, "the multi-token predictor")
    edit_settings(folder, text_config=text | {"note": 4}, model_name="someone/base")
    compiled = load(compile_model(folder).data)
    assert kl(expected, compiled(IDS[:96])) < 5e-3
    assert compiled.provenance["passed_over"] == ["model_name", "text_config.note"]
    assert compiled.provenance["left_out"] == left_out and 3 in compiled.text.stop_tokens

    save_file(load_file(weights) | {"model.audio.weight": torch.ones(2)}, weights)
    with pytest.raises(HdccError, match=r"the tensor audio.weight, which .* does not use"):
        compile_model(folder)


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return compile_model(saved(hybrid(context=1500), folder, byte_tokenizer(THINKING))).data


def test_a_chat_whose_template_rewrites_replies_says_what_a_fresh_one_would(chatting):
    model = load(chatting)
    chat = Chat(model, temperature=1, seed=3)
    for message in "A long question. " * 9, "Why?", "No.", "Go on. " * 20, "Yes":
        prompt = model.encode_chat([*chat.messages, {"role": "user", "content": message}])
        expected = model.decode(model.generate(prompt, 12, temperature=1, seed=3))
        assert "".join(chat.reply(message, 12)) == expected


def test_a_chat_does_not_read_the_conversation_again(chatting):
    """A saved stream says how many of its tokens the state has taken."""
    model = load(chatting)
    chat, advance, unread = Chat(model), model.engine.advance, []

    def watched(feeds):
        cache = feeds[0].cache
        settled = np.frombuffer(cache.save(), "<u4", 1, 24 + 4 * cache.position)
        unread.append(cache.position - int(settled[0]))
        advance(feeds)

    model.engine.advance = watched
    for message in ["A long question. " * 9, "Why?", "No.", "Yes"] * 3:
        list(chat.reply(message, 4))
    assert chat.stream.position > 700 and 0 < max(unread) <= 64


def test_its_state_is_not_kept_for_each_token(chatting):
    stream = load(chatting).stream()
    empty = len(stream.save())
    stream(IDS[:100])
    keys_and_values = 2 * (3 + 16 + 16)  # in bytes, of the one block that attends
    assert len(stream.save()) - empty == 100 * (4 + keys_and_values)


def test_meshes_stand_in_for_either_kind_of_block(tmp_path):
    model = hybrid(depth=6)
    meshes = tiny_mesh((0, 0)), tiny_mesh((3, 4))
    native = saved(model, tmp_path / "native", byte_tokenizer())
    attach(model, *meshes)
    save_model(model, tmp_path / "small", byte_tokenizer())
    for compiled in compile_model(native, meshes), compile_model(tmp_path / "small"):
        found = load(compiled.data)(IDS[:96])
        assert kl(logits_of(model, IDS[:96]), found) < 5e-3
    assert load(compiled.data, "literal")(IDS[:96]).tobytes() == found.tobytes()


def test_the_gradient_of_each_kind_of_row_is_that_of_torch(tmp_path):
    model, made = hybrid(), {}
    native, ids = NativeModel(saved(model, tmp_path)), IDS[:80].reshape(2, 40)
    for name in "qkv", "z", "b", "a":
        model.model.layers[0].linear_attn.get_submodule(f"in_proj_{name}").register_forward_hook(
            lambda _, __, y, name=name: made.setdefault(name, y).retain_grad()
        )
    pull = np.random.default_rng(0).normal(size=(2, 40, 48)).astype(np.float32)
    model.model(torch.tensor(ids)).last_hidden_state.backward(torch.tensor(pull))

    ops, a, x, outputs = BlockGradients(), native.architecture, Taped(native.enter(ids)), []
    for index in range(native.depth):
        x = ops.add(x, decoder.block(ops, a, index, native.block(index), x))
        outputs.append(ops.affines["qkv"][1])
    ops.flow_back(decoder.normed(ops, a, native.outer["norm"], x), pull)
    expected = torch.cat([y.grad for y in made.values()], 2).numpy()
    for rows in np.split(np.arange(expected.shape[2]), np.cumsum([48, 48, 64, 64, 4])):
        error = (outputs[0].gradient - expected)[..., rows]
        assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(expected[..., rows])


def test_it_is_compiled_to_a_size(tmp_path, monkeypatch):
    monkeypatch.setattr("hdcc.compiler.sizing.pipeline.PASSAGE_TOKENS", 48)
    monkeypatch.setattr("hdcc.compiler.sizing.pipeline.VALIDATION_TOKENS", 1024)
    model = hybrid(depth=3)
    folder = saved(model, tmp_path / "model", byte_tokenizer())
    plain = compile_model(folder, weight_bits=4, max_kl=10).data
    planned = Sizer(folder, len(plain), effort=0.1).run(tmp_path).data
    assert 0.9 * len(plain) < len(planned) <= len(plain)
    expected = logits_of(model, IDS[:48])
    assert kl(expected, load(planned)(IDS[:48])) < kl(expected, load(plain)(IDS[:48]))
