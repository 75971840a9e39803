"""Tiny random-weight models, saved once and loaded with the same weights by either host."""

import json
import shutil
import string
from functools import cache

import numpy as np
import pytest
from hdcc.compiler.mesh.definition import Mesh
from hdcc.surrogate.hosts import load_host

WIDTH, DEPTH, CONTEXT = 64, 6, 256
SHAPE = {
    "vocab_size": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.08,
}
DECODER = SHAPE | {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "max_position_embeddings": CONTEXT,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": ("llama", DECODER | {"tie_word_embeddings": True}),
    "gpt2": (
        "gpt2",
        SHAPE | {"n_embd": WIDTH, "n_layer": DEPTH, "n_head": 2, "n_positions": CONTEXT},
    ),
    "qwen2": ("qwen2", DECODER),
    "qwen3": ("qwen3", DECODER),
    "qwen3_5": (
        "qwen3_5_text",
        DECODER
        | {
            "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
        },
    ),
    "gemma3": (
        "gemma3_text",
        DECODER
        | {
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
            "sliding_window": 8,
            "query_pre_attn_scalar": 32,
        },
    ),
    "mistral": ("mistral", DECODER | {"sliding_window": None}),
    "moe": (
        "qwen3_moe",
        DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
}
PUBLISHED_SETTINGS = {
    "gpt2": {"n_ctx": CONTEXT},
    "qwen3_5": {"model_type": "qwen3_5", "full_attention_interval": 3},
    "gemma3": {"sliding_window_pattern": 3},
    "moe": {"num_experts": 4},
}
"""What published checkpoints have and mlx-lm reads, but transformers no longer writes."""


def make_tokenizer(bos):
    """One token for each ASCII character, numbered by its code."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    characters = [chr(code if 32 < code < 127 else 256 + min(code, 33)) for code in range(4, 128)]
    vocabulary = {text: n for n, text in enumerate(["<pad>", "<s>", "</s>", "<unk>", *characters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, padding_side="left", **specials)


def save_for_transformers(family, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and ("norm" in name or "ln_" in name):
                weight += 0.2 * torch.randn_like(weight)  # so that a repeated norm shows
    model.save_pretrained(folder)
    make_tokenizer(bos=family in ("llama", "gemma3", "mistral")).save_pretrained(folder)


def save_for_mlx(family, source, folder):
    from safetensors.numpy import load_file, save_file

    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"rope_theta": config.get("rope_parameters", {}).get("rope_theta", 1e6)}
    (folder / "config.json").write_text(json.dumps(config | PUBLISHED_SETTINGS.get(family, {})))
    weights = load_file(source / "model.safetensors")
    renamed = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
    save_file(renamed, folder / "model.safetensors")


@pytest.fixture(params=["transformers", "mlx"])
def host_name(request):
    return request.param


@pytest.fixture(params=list(FAMILIES))
def family(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """`tiny_folder(family, host, bits=None)`: a checkpoint with its tokenizer. `bits` is MLX's."""
    root = tmp_path_factory.mktemp("models")

    @cache
    def saved(family, host, bits):
        folder = root / (f"{host}-{bits}-bit" if bits else host) / f"tiny-{family}"
        if bits:
            from mlx_lm import convert

            source = str(saved(family, "mlx", None))
            convert(source, str(folder), True, q_group_size=32, q_bits=bits, dtype="bfloat16")
        elif host == "mlx":
            save_for_mlx(family, saved(family, "transformers", None), folder)
        else:
            save_for_transformers(family, folder)
        return folder

    return lambda family="llama", host="transformers", bits=None: saved(family, host, bits)


@pytest.fixture(scope="session")
def tiny_host(tiny_folder):
    """`tiny_host(family, host, bits=None, **options)`: a fresh `Host`, with `.model` to change."""

    def load(family="llama", host="transformers", bits=None, **options):
        return load_host(str(tiny_folder(family, host, bits)), host, **options)

    return load


@pytest.fixture(scope="session")
def tiny_mesh():
    """`tiny_mesh(blocks, seed=0, **fields)`: a random causal mesh for the tiny models."""

    def make(blocks=(2, 3), seed=0, **fields):
        random, rank = np.random.default_rng(seed), 8
        shapes = {"E": (rank, WIDTH), "C": (rank, 6 * rank + 1), "D": (WIDTH, rank)}
        weights = {key: random.normal(size=s) / np.sqrt(s[1]) for key, s in shapes.items()}
        weights |= {"c": random.normal(size=rank) / 10, "b": random.normal(size=WIDTH) / 10}
        return Mesh("causal", weights, 1.0, blocks=blocks, **fields)

    return make


@pytest.fixture(scope="session")
def tiny_text(tmp_path_factory):
    """JSON Lines: 24 articles of 200 letters, which are 200 tokens of the tiny models."""
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list(string.ascii_letters), 200)) for _ in range(24)]
    lines = [json.dumps({"title": f"Article {n}", "text": text}) for n, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("text") / "articles.jsonl"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="session")
def random_model():
    """`random_model(kind, **settings)`: a tiny transformers model of any family."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(kind, auto=AutoModelForCausalLM, **settings):
        torch.manual_seed(0)
        shape = {"vocab_size": 128, "hidden_size": WIDTH, "num_hidden_layers": DEPTH}
        shape |= {} if kind == "mamba" else {"num_attention_heads": 2}
        return auto.from_config(AutoConfig.for_model(kind, **shape | settings)).eval()

    return make
