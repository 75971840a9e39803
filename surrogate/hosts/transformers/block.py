"""What a transformers model calls in the place of a replaced block."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import Cache

from ....compiler import FloatProgram
from ..history import History, advance, check_batch
from ..runs import Run
from .cache import slot_for
from .decoding import Decoding, as_numpy
from .gradients import Barrier
from .masks import INVERTED, read_token_kinds
from .structure import find_stack


class StandIn(torch.nn.Module):
    """Runs the mesh at the first block of a run, and passes the state through at the others."""

    def __init__(
        self, model: Any, index: int, own: Run, runs: Sequence[Run], extras: int | None
    ) -> None:
        super().__init__()
        block, config = find_stack(model).blocks[index], model.config.get_text_config()
        self.run, self.runs, self.barrier = own, runs, Barrier(model, own)
        self.leads = index == own.first
        self.tail = None if extras is None else (None,) * extras
        self.extras = extras
        self.names = list(inspect.signature(type(block).forward).parameters)[2:]
        self.keyword = ""
        """The argument in which a cache last came."""
        self.chunked = bool(getattr(config, "attention_chunk_size", None))
        self.inverted = config.model_type in INVERTED

    def extra_repr(self) -> str:
        return str(self.run)

    def follow(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return hidden_states if self.tail is None else (hidden_states, *self.tail)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args:
            kwargs.update(zip(self.names, args, strict=False))
        call = StandIn.advance
        if torch.compiler.is_compiling():
            if torch.compiler.is_exporting():
                raise self.run.tracing_error("torch.export")
            call = _uncompiled
        output = call(self, hidden_states, kwargs)
        return output if self.tail is None else (output, *self.tail)

    def advance(self, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> torch.Tensor:
        mask = arguments.get("attention_mask")
        try:
            decoding: Decoding | None = arguments[self.keyword].layers[self.run.first].decoding
        except (LookupError, AttributeError):
            decoding = None
        if decoding and mask is None and decoding.goes_on(self.run, hidden_states):
            return Decoding.step(decoding, hidden_states)

        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise self.run.tracing_error("torch.jit.trace")
        batch, tokens, _ = hidden_states.shape
        program, slot, offloading = self.run.program, None, False
        for keyword, value in arguments.items():
            if isinstance(value, Cache):
                self.keyword, cache = keyword, getattr(value, "self_attention_cache", value)
                slot = slot_for(cache, self.run, self.runs, tokens)
                if offloading := cache.offloading:  # Each block fetches the next one's keys.
                    cache.prefetch(self.run.last + 1, cache.only_non_sliding)
                break

        seen = slot.get_seq_length() if slot else 0
        if program is None:
            if slot:
                slot.histories = [History(None, seen + tokens)] * batch
            return hidden_states

        kinds = None
        if mask is not None or tokens > 1:
            positions = arguments.get("position_ids")
            if self.inverted and mask is not None and mask.ndim == 4:
                mask = ~mask
            kinds = read_token_kinds(mask, positions, batch, tokens, seen, self.chunked)
        simple = batch == tokens == 1 and kinds is None and not hidden_states.requires_grad
        if simple and slot and seen and not offloading and not isinstance(program, FloatProgram):
            if slot.decoding is None:
                check_batch(slot.histories, 1)
                slot.decoding = Decoding(
                    self.run, slot.histories[0], hidden_states, slot.truncatable
                )
            return slot.decoding.step(hidden_states)

        here = hidden_states.detach().cpu()
        try:
            x, stored = here.float().numpy(), as_numpy(here)
        except RuntimeError as error:  # The tensor has no values.
            raise self.run.tracing_error("torch.func's transforms") from error
        histories = (slot and slot.histories) or [History()] * batch
        y, streams = advance(program, histories, x, kinds)
        if slot:
            slot.histories = [
                history.then(
                    streams[i], stored[i], None if kinds is None else kinds[i], slot.truncatable
                )
                for i, history in enumerate(histories)
            ]
        output = torch.from_numpy(y).to(here.dtype).to(hidden_states.device)
        if hidden_states.requires_grad and torch.is_grad_enabled():
            output = self.barrier(hidden_states, output)
        return output


_uncompiled = torch.compiler.disable(StandIn.advance)


def run_of(block: Any) -> Run | None:
    stand_in = getattr(block, "mesh", None)
    return stand_in.run if isinstance(stand_in, StandIn) else None


def hollow(block: torch.nn.Module, stand_in: StandIn) -> torch.nn.Module:
    """A twin of `block` that runs `stand_in`, and owns no weights.

    It keeps the block's class, attributes and hooks, and the outline of its parts, because the
    model reads them: to pick a mask, to collect hidden states, to set itself up while loading.
    """
    shell = _outline(block)
    state = vars(shell)
    state |= shell._parameters | shell._buffers | shell._modules
    state.pop("mesh", None)
    state.update(_modules={"mesh": stand_in}, _parameters={}, _buffers={})
    state["forward"] = stand_in.forward if stand_in.leads else stand_in.follow
    return shell


def _outline(module: torch.nn.Module) -> torch.nn.Module:
    """A copy whose tensors have shapes and no values."""
    twin = copy.copy(module)
    state = vars(twin)
    state["_modules"] = {name: _outline(child) for name, child in module.named_children()}
    for kind in ("_parameters", "_buffers"):
        state[kind] = {
            name: held if held is None else torch.empty(held.shape, dtype=held.dtype, device="meta")
            for name, held in state[kind].items()
        }
    for offloading in ("_hf_hook", "_old_forward", "forward"):
        state.pop(offloading, None)
    return twin
