"""Text from a model, through transformers' own generation loop."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from ...patching.generation import Sampling


def generation_options() -> dict[str, Any]:
    transformers.utils.logging.disable_progress_bar()
    return {"device_map": "auto"}


def continue_text(
    model: Any, tokenizer: Any, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
) -> list[int]:
    class Streamer(transformers.TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            write(text)

    torch.manual_seed(sampling.seed)
    ids = torch.tensor([prompt], device=model.device)
    warm = {"temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=sampling.tokens,
        do_sample=bool(sampling.temperature),
        pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
        streamer=Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **warm if sampling.temperature else {},
    )
    made: list[int] = output[0, len(prompt) :].tolist()
    return made
