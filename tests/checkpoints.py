"""Tiny random checkpoints of real families, as transformers saves them."""

import json

import numpy as np
import torch
import transformers
from hdcc.compiler import Mesh, compile_mesh
from hdcc.compiler.model.native import NativeModel
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SPECIAL = ["<s>", "</s>", "<turn>", "<end>"]
VOCABULARY = 256 + len(SPECIAL)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SHAPE = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
HYBRID = GROUPED | {"head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 16}
ROUTED = {"num_experts_per_tok": 2, "num_local_experts": 5}
GRANITE = GROUPED | {"embedding_multiplier": 3.0, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.2, "residual_multiplier": 0.6}
MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 20, "mamba_chunk_size": 16}
MAMBA |= {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 40}
GEMMA_4 = GROUPED | {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "pad_token_id": None,
}
GEMMA_4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 0}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 3.0}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
SHAPES = {
    "gpt2": {"n_embd": 48, "n_head": 4},
    "gpt_neox": SHAPE,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": GROUPED | QWEN_EXPERTS | {"norm_topk_prob": True},
    "mixtral": GROUPED | ROUTED,
    "gpt_oss": GROUPED | ROUTED | {"head_dim": 16, "sliding_window": 9, "swiglu_limit": 0.9},
    "granite": GRANITE,
    "granitemoe": GRANITE | ROUTED,
    "granitemoehybrid": GRANITE | ROUTED | MAMBA,
    "gemma4_text": GEMMA_4,
    "lfm2": GROUPED | {"full_attn_idxs": [1], "block_multiple_of": 16, "pad_token_id": None},
    "phi3": GROUPED | {"pad_token_id": 0},
    "smollm3": GROUPED | {"pad_token_id": 0, "no_rope_layer_interval": 2},
}


def tiny_model(family="llama", depth=2, context=96, **settings):
    """With every norm and bias away from its starting value, so that dropping one would show."""
    shape = SHAPES.get(family, GROUPED)
    shape = shape | {"vocab_size": VOCABULARY, "num_hidden_layers": depth, "initializer_range": 0.1}
    shape |= {"max_position_embeddings": context, "bos_token_id": 0, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
        for name, parameter in model.named_parameters():
            if name.endswith("dt_bias"):  # from a head that forgets at once to one that never does
                parameter.copy_(torch.linspace(1, -14, len(parameter)))
            if family == "gemma4_text" and "k_norm" in name:  # Nothing else scales its scores.
                parameter /= len(parameter) ** 0.5
        for name, buffer in model.named_buffers():
            buffer *= 0.8 if name.endswith("layer_scalar") else 1
    return model


def byte_tokenizer(template=TEMPLATE):
    """One token a byte, so that most characters of most languages are split across tokens."""
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.add_special_tokens(SPECIAL)
    inner.enable_truncation(20)  # as people leave it after training
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def saved(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def edit_settings(folder, without=(), file="config.json", **changes):
    settings = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({k: v for k, v in settings.items() if k not in without}))


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.tensor(np.array([ids]))).logits[0].float().numpy()


def kl(expected, found):
    p, q = (torch.log_softmax(torch.tensor(x).double(), -1) for x in (expected, found))
    return float((p.exp() * (p - q)).sum(-1).mean())


def tiny_mesh(blocks, width=48, compiled=True, **fields):
    rng = np.random.default_rng(blocks[0])
    shapes = {"E": (8, width), "C": (8, 49), "D": (width, 8), "c": (8,), "b": (width,)}
    weights = {key: rng.normal(size=shape) / 6 for key, shape in shapes.items()}
    mesh = Mesh("multiscale" if blocks[0] % 2 else "causal", weights, 2.0, blocks=blocks, **fields)
    return compile_mesh(mesh) if compiled else mesh


def floating(folder, ids):
    """The logits of hdcc's own floating model of a checkpoint."""
    native = NativeModel(folder)
    native.check_tensors()
    return native.logits(ids[None])[0]
