"""Writes a Llama or a Mixtral of random weights, to measure time and memory at any size.

The large ones have SmolLM2's tokenizer, so that llama.cpp's converter takes them too.
"""

import json
import math
import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer

from ...compiler.model.checkpoint import find_checkpoint
from ...compiler.progress import track

TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
TOKENIZER_FILES = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
BYTES = "bytes"
"""In the place of a tokenizer's name: one token for each byte, which needs no download."""
SPREAD = 0.02
"""The standard deviation of a matrix's weights, as transformers starts them."""


class Shape(NamedTuple):
    width: int
    hidden: int
    blocks: int
    heads: int
    key_heads: int
    vocabulary: int = 49152
    """The head is tied to the embedding."""
    context: int = 8192
    experts: int = 0
    """With any, the model is a Mixtral, and each has `hidden` neurons."""
    chosen: int = 0

    def shards(self) -> Iterator[dict[str, tuple[int, ...]]]:
        """The tensors of each file: one for each block, and one for the rest."""
        width, keys = self.width, self.width // self.heads * self.key_heads
        yield {"embed_tokens": (self.vocabulary, width), "norm": (width,)}
        block = {
            "input_layernorm": (width,),
            "self_attn.q_proj": (width, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, width),
            "post_attention_layernorm": (width,),
        }
        mlp = (self.hidden, width), (width, self.hidden), (self.hidden, width)
        if not self.experts:
            block |= {"mlp.gate_proj": mlp[0], "mlp.up_proj": mlp[2], "mlp.down_proj": mlp[1]}
        else:
            block["block_sparse_moe.gate"] = self.experts, width
        for number, (at, shape) in product(range(self.experts), enumerate(mlp, 1)):
            block[f"block_sparse_moe.experts.{number}.w{at}"] = shape
        for index in range(self.blocks):
            yield {f"layers.{index}.{name}": shape for name, shape in block.items()}

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shard in self.shards() for shape in shard.values())


SHAPES = {
    "tiny": Shape(32, 64, 3, 2, 1, vocabulary=257, context=512),
    "135M-random": Shape(576, 1536, 30, 9, 3),
    "1.5B-random": Shape(2048, 8192, 24, 32, 8),
    "3B-random": Shape(3072, 8192, 30, 24, 8),
    "tiny-experts": Shape(32, 32, 2, 2, 1, vocabulary=257, context=512, experts=4, chosen=2),
    "1B-experts-random": Shape(2048, 1024, 2, 16, 4, experts=64, chosen=8),
    "7B-experts-random": Shape(2048, 1024, 16, 16, 4, experts=64, chosen=8),
}


def write_checkpoint(shape: Shape, folder: Path, tokenizer: str | None = TOKENIZER) -> Path:
    """In bfloat16, a block at a time. The folder must be new; `config.json` comes last."""
    folder.mkdir(parents=True)
    if tokenizer == BYTES:
        _write_byte_tokenizer(folder)
    elif tokenizer:
        for name in TOKENIZER_FILES:
            shutil.copyfile(find_checkpoint(tokenizer, TOKENIZER_FILES) / name, folder / name)
    random, shards = np.random.default_rng(0), list(shape.shards())
    places: dict[str, str] = {}
    for number, shard in enumerate(track(shards, "Writing"), 1):
        tensors = {}
        for name, own in shard.items():
            values = SPREAD * random.standard_normal(own, np.float32) + (len(own) == 1)
            tensors[f"model.{name}.weight"] = values.astype(ml_dtypes.bfloat16)
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        places |= dict.fromkeys(tensors, file)
    index = {"metadata": {"total_size": 2 * shape.parameters}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    settings = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "hidden_size": shape.width,
        "intermediate_size": shape.hidden,
        "num_hidden_layers": shape.blocks,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.key_heads,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": True,
        "hidden_act": "silu",
        "max_position_embeddings": shape.context,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if shape.experts:
        settings |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        settings |= {"num_local_experts": shape.experts, "num_experts_per_tok": shape.chosen}
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    return folder


def _write_byte_tokenizer(folder: Path) -> None:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([], 257, show_progress=False, special_tokens=["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": template})
    )
