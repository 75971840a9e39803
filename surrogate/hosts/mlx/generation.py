"""Text from a model, through mlx-lm's own generation loop."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx_lm.generate import stream_generate
from mlx_lm.sample_utils import make_sampler

from ..interface import Sampling


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    """mlx-lm's wrapper lists them all. A bare tokenizer knows one."""
    stops = getattr(tokenizer, "eos_token_ids", None)
    return {*(stops if isinstance(stops, set) else ()), tokenizer.eos_token_id} - {None}


def continue_text(
    model: Any, tokenizer: Any, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
) -> list[int]:
    mx.random.seed(sampling.seed)
    made, choose = [], make_sampler(sampling.temperature)

    def sampler(scores: mx.array) -> Any:
        return choose(scores.astype(mx.float32))  # A low temperature overflows float16.

    for piece in stream_generate(model, tokenizer, prompt, sampling.tokens, sampler=sampler):
        write(piece.text)
        made.append(piece.token)
    return made
