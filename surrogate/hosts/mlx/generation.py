"""Text from a model, through mlx-lm's own generation loop."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.generate import stream_generate
from mlx_lm.sample_utils import make_sampler

from ...patching.generation import Sampling


def generation_options() -> dict[str, Any]:
    return {}


def continue_text(
    model: Any, tokenizer: Any, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
) -> list[int]:
    mx.random.seed(sampling.seed)
    made, sampler = [], make_sampler(sampling.temperature)
    for piece in stream_generate(model, tokenizer, prompt, sampling.tokens, sampler=sampler):
        write(piece.text)
        made.append(piece.token)
    return made
