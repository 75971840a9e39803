"""Text from a model, through transformers' own generation loop."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from ..interface import Sampling


def stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    stops = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    return {*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None}


def continue_text(
    model: Any, tokenizer: Any, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
) -> list[int]:
    class Streamer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    torch.manual_seed(sampling.seed)
    ids = torch.tensor([prompt], device=model.device)
    warm = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
    stops = sorted(stop_tokens(model, tokenizer))
    # The model's own settings, such as beams and penalties, would overrule or add to the options.
    own, model.generation_config = model.generation_config, transformers.GenerationConfig()
    try:
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=sampling.tokens,
            do_sample=bool(sampling.temperature),
            eos_token_id=stops or None,
            pad_token_id=min(stops, default=0),
            use_cache=True,
            streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
            **warm if sampling.temperature else {},
        )
    finally:
        model.generation_config = own
    made: list[int] = output[0, len(prompt) :].tolist()
    return made
