"""What a transformers model calls in the place of a replaced block."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NoReturn

import ml_dtypes
import torch
from transformers.cache_utils import Cache

from .past import Past, run
from .torch_cache import slot_for
from .torch_masks import read_marks
from .windows import Run


class StandIn(torch.nn.Module):
    """Runs the mesh at the first block of a run, and passes the state through at the others."""

    def __init__(
        self, block: Any, index: int, own: Run, runs: Sequence[Run], extras: int | None, config: Any
    ) -> None:
        super().__init__()
        self.run, self.runs = own, runs
        self.leads = index == own.first
        self.tail = None if extras is None else (None,) * extras
        self.extras = extras
        self.names = list(inspect.signature(type(block).forward).parameters)[2:]
        self.chunked = bool(getattr(config, "attention_chunk_size", None))

    def extra_repr(self) -> str:
        return str(self.run)

    def follow(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return hidden_states if self.tail is None else (hidden_states, *self.tail)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args:
            kwargs.update(zip(self.names, args, strict=False))
        batch, tokens, _ = hidden_states.shape
        slot, pasts = None, None
        for value in kwargs.values():
            if isinstance(value, Cache):
                cache = getattr(value, "self_attention_cache", value)
                slot = slot_for(cache, self.run, self.runs, tokens)
                pasts = slot.pasts
                if cache.offloading:  # Each block fetches the next one's keys and values.
                    cache.prefetch(self.run.last + 1, cache.only_non_sliding)
                break
        pasts = pasts or [Past()] * batch

        program = self.run.program
        if program is None:
            if slot is not None:
                slot.pasts = [Past(None, past.length + tokens) for past in pasts]
            return self.follow(hidden_states)

        mask, marks = kwargs.get("attention_mask"), None
        if mask is not None or tokens > 1:
            positions = kwargs.get("position_ids")
            marks = read_marks(mask, positions, batch, tokens, pasts[0].length, self.chunked)
        if hidden_states.dtype is torch.float32:
            x = narrow = hidden_states.numpy(force=True)
        else:
            here = hidden_states.detach().cpu()
            x = here.float().numpy()
            if here.dtype is torch.bfloat16:
                narrow = here.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            else:
                narrow = here.numpy()

        y, streams = run(program, pasts, x, marks)
        if slot is not None:
            slot.pasts = [
                past.then(
                    streams[i], narrow[i], None if marks is None else marks[i], slot.trimmable
                )
                for i, past in enumerate(pasts)
            ]
        output = torch.from_numpy(y)
        if x is not narrow or not hidden_states.is_cpu:
            output = output.to(hidden_states.dtype).to(hidden_states.device)
        if hidden_states.requires_grad and torch.is_grad_enabled():
            output = _NoGradient.apply(hidden_states, [output], self.run)  # type: ignore[no-untyped-call]
        return output if self.tail is None else (output, *self.tail)


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass outside `no_grad` go on, and stops the backward one."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, boxed: list[torch.Tensor], own: Run) -> torch.Tensor:
        context.run = own
        return boxed[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise context.run.gradient_error()


def hollow(block: torch.nn.Module, stand_in: StandIn) -> torch.nn.Module:
    """A twin of `block` with no weights.

    It has the block's class, attributes and hooks, because the model reads them: to pick a mask,
    to collect hidden states, to spread itself over devices.
    """
    shell = copy.copy(block)
    state = vars(shell)
    state.update(_modules={"mesh": stand_in}, _parameters={}, _buffers={})
    state["forward"] = stand_in.forward if stand_in.leads else stand_in.follow
    if {weight.is_meta for weight in block.parameters()} == {True}:
        state.update(block._modules)  # They cost nothing, and some models visit them while loading.
    for offloading in ("_hf_hook", "_old_forward"):
        state.pop(offloading, None)
    return shell
