"""Calling a transformers model on a few tokens, in whichever way its family expects."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache

from ..structure import Tap, Values, states_of
from .decoding import as_numpy
from .structure import find_stack, setting

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


class Conversation:
    """Calls that share one cache."""

    def __init__(self, model: Any) -> None:
        self.model, self.seen = model, 0
        self.accepted = inspect.signature(type(model).forward).parameters
        self.keyword = next((k for k in CACHE_KEYWORDS if k in self.accepted), "past_key_values")
        self.cache: Any = None

    def __call__(self, tokens: torch.Tensor, last: bool = False, **options: Any) -> torch.Tensor:
        """The logits of the next tokens, or at least of the `last` one."""
        start, self.seen = self.seen, self.seen + tokens.shape[1]
        if "position_ids" in self.accepted:  # Some families count from 0 again without them.
            options["position_ids"] = torch.arange(start, self.seen, device=tokens.device)[None]
        if last and "logits_to_keep" in self.accepted:
            options["logits_to_keep"] = 1
        with ExitStack() as stack:
            if self.cache is None:
                block = find_stack(self.model).blocks[0]
                stack.enter_context(block.register_forward_pre_hook(self._note, with_kwargs=True))
            else:
                options[self.keyword] = self.cache
            output = self.model(tokens, use_cache=True, **options)
        self.cache = output.get(self.keyword, self.cache)
        logits: torch.Tensor = output.logits
        return logits

    def _note(self, block: Any, args: Any, kwargs: Any) -> None:
        """Some families hand their cache to the blocks, and never return it."""
        self.cache = next((a for a in (*args, *kwargs.values()) if isinstance(a, Cache)), None)


def trial(
    model: Any,
    chunks: Sequence[list[int]],
    taps: Mapping[int, Tap],
    *,
    cached: bool,
    padded: bool,
) -> Values:
    padding, mask, logits = int(padded), [0] * padded, []

    def call(tap: Tap, block: Any, args: Any, output: Any) -> Any:
        states = states_of(output)
        changed = tap(as_numpy(args[0][0].cpu()), as_numpy(states[0].cpu()), padding)
        if changed is None:
            return output
        states = (
            torch.from_numpy(changed.astype(np.float64))[None].to(states.dtype).to(states.device)
        )
        return (states, *output[1:]) if isinstance(output, tuple) else states

    step = Conversation(model) if cached else lambda *a, **k: model(*a, use_cache=False, **k).logits
    with inferring(model), ExitStack() as hooks:
        blocks = find_stack(model).blocks
        for index, tap in taps.items():
            hooks.enter_context(blocks[index].register_forward_hook(partial(call, tap)))
        for chunk in chunks:
            mask += [1] * len(chunk)
            tokens = as_input(model, chunk[:1] * padding + chunk)
            logits.append(step(tokens, attention_mask=as_input(model, mask))[0, padding:])
            padding = 0
            if setting(model, "num_attention_heads") is None:
                mask = []  # With no attention, a model takes the mask of the new tokens alone.
    return as_numpy(torch.cat(logits).cpu())


def as_input(model: Any, values: list[int]) -> torch.Tensor:
    weight = model.get_input_embeddings().weight
    return torch.tensor([values], device="cpu" if weight.is_meta else weight.device)


@contextmanager
def inferring(model: Any) -> Iterator[None]:
    """The model with no gradients, no dropout and no `Trainer`'s mixed precision, for a while."""
    state = vars(model)
    with torch.no_grad(), ExitStack() as undo:
        for module in model.modules():
            if module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        if "_original_forward" in state and "forward" in state:
            undo.callback(state.__setitem__, "forward", state["forward"])
            state["forward"] = state["_original_forward"]
        yield
