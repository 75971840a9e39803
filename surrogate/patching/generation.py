"""Text from a patched model, piece by piece, through each host's own generation loop."""

import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ..hosts import ModelTokenizer, choose_host, context_of, framework_named, framework_of
from ..hosts.interface import Sampling
from ..hosts.refusals import refusing
from .folder import load_model, load_tokenizer
from .manifest import read_manifest

COLDEST = 1e-6
"""Below this temperature the likeliest token is taken, since dividing by it can overflow."""


def open_for_generation(
    folder: Path, host: str | None, engine: str, trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """The model, on a GPU if there is one, and its tokenizer."""
    host = choose_host(host or read_manifest(folder).host)
    load = partial(load_model, folder, host, engine=engine, trust_remote_code=trust_remote_code)
    tokenizer = load_tokenizer(folder, host, trust_remote_code=trust_remote_code)
    return framework_named(host).placed(load), tokenizer


def generate(
    model: Any,
    tokenizer: Any,
    prompt: str,
    write: Callable[[str], None],
    *,
    tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool = False,
) -> list[int]:
    """Hand the continuation to `write` as it comes, and return its tokens.

    It ends at an end-of-text token, after `tokens` tokens, or when the model's context is full.
    """
    if prompt != prompt.encode(errors="replace").decode():
        raise HdccError("the prompt is not UTF-8 text")
    if not 0 <= seed < 2**64:
        raise HdccError(f"the seed is from 0 to 2^64 - 1, not {seed}")
    if not 0 <= temperature < math.inf:
        raise HdccError(f"the temperature is a finite number from 0 up, not {temperature}")
    if temperature < COLDEST:
        temperature = 0.0
    framework, context = framework_of(model), context_of(model)
    vocabulary = framework.setting(model, "vocab_size") or sys.maxsize
    encoder = ModelTokenizer(tokenizer, "this model", vocabulary, context, ())
    if not chat:
        has_bos = bool(tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
        ids = encoder.checked(
            tokenizer.encode(prompt, add_special_tokens=not has_bos, verbose=False)
        )
    elif encoder.template:
        ids = encoder.encode_chat([{"role": "user", "content": prompt}], reply=True)
    else:
        raise HdccError("this model has no chat template")
    if not ids:
        raise HdccError("the prompt is empty")
    if context:
        if len(ids) >= context:
            raise HdccError(
                f"the prompt has {len(ids)} tokens, and the model's context is {context}"
            )
        tokens = min(tokens, context - len(ids))
    sampling = Sampling(tokens, temperature, seed)
    with refusing(lambda cause: HdccError(f"the model fails to continue the prompt ({cause})")):
        return framework.continue_text(model, tokenizer, ids, sampling, write)
