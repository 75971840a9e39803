"""The layers that stand in for the replaced blocks in a transformers KV cache."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from ..history import History
from ..runs import Run
from .decoding import Decoding


class Slot(CacheLayerMixin):
    """Holds each sequence's history for a run, or, for a run's later blocks, refers to its first.

    The model builds positions and masks by asking whichever layer comes first of its kind. So a
    slot counts positions, and leaves the size of a mask to a remaining layer of that kind.
    """

    is_croppable = True
    supports_early_init = False

    def __init__(self, run: Run, native: Any, twin: Any, leader: "Slot | None") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.run, self.twin, self.leader = run, twin, leader
        self._histories: list[History] = []
        self.decoding: Decoding | None = None
        self.truncatable = True
        self.is_sliding = getattr(native, "is_sliding", False)
        self.is_compileable = native.is_compileable
        self.max_cache_len: int = getattr(native, "max_cache_len", -1)

    @property
    def histories(self) -> list[History]:
        if self.decoding is not None:
            self._histories, self.decoding = [self.decoding.history()], None
        return self._histories

    @histories.setter
    def histories(self, histories: list[History]) -> None:
        self._histories, self.decoding = histories, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_histories": self.histories, "decoding": None}

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.run.cache_error()

    lazy_initialization = update

    @property
    def max_batch_size(self) -> int:
        return len((self.leader or self).histories)

    def get_seq_length(self) -> int:
        slot = self.leader or self
        if slot.decoding is not None:
            return slot.decoding.start.length + slot.decoding.count
        return slot._histories[0].length if slot._histories else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if self.twin is None:
            return self.get_seq_length() + query_length, 0
        sizes: tuple[int, int] = self.twin.get_mask_sizes(query_length)
        return sizes

    def get_max_length(self) -> int:
        return self.max_cache_len

    get_max_cache_shape = get_max_length

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.histories, self.truncatable = self.histories, True

    def reset(self) -> None:
        self.histories = []

    def crop(self, tokens: int) -> None:
        """Drop `-tokens` positions, or keep `tokens` of them."""
        length = tokens if tokens > 0 else self.get_seq_length() + int(tokens)
        self.histories = [
            history.truncated(self.run.program, int(length)) for history in self.histories
        ]

    def batch_select_indices(self, indices: Any) -> None:
        if self.histories:
            rows = torch.arange(len(self.histories))[torch.as_tensor(indices, device="cpu")]
            self.histories = [self.histories[row] for row in rows.tolist()]

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.histories = [history for history in self.histories for _ in range(repeats)]


class RecurrentSlot(Slot, LinearAttentionLayer):  # type: ignore[misc]
    """For a hybrid model with no recurrent block left, which still looks for such a layer."""

    is_compileable = False

    def __init__(self, run: Run, native: Any, twin: Any, leader: Slot | None) -> None:
        LinearAttentionLayer.__init__(self)
        Slot.__init__(self, run, native, twin, leader)


def slot_for(cache: Cache, run: Run, runs: Sequence[Run], tokens: int) -> Slot:
    """The slot of `run`. The first of a model's `runs` to meet a cache puts in the slots of all."""
    layers: list[Any] = cache.layers
    if run.first < len(layers) and isinstance(slot := layers[run.first], Slot):
        if slot.run.key != run.key:
            raise run.cache_error()
        return slot

    for index, layer in enumerate(layers):
        expected = tokens if index < run.first else 0
        if isinstance(layer, CacheLayerMixin) and layer.get_seq_length() > expected:
            raise run.cache_error()
    while cache.layer_class_to_replicate and len(layers) <= runs[-1].last:
        layers.append(cache.layer_class_to_replicate())

    replaced = {index for each in runs for index in range(each.first, each.last + 1)}
    kept = [layer for index, layer in enumerate(layers) if index not in replaced]
    recurrent = [layer for layer in kept if isinstance(layer, LinearAttentionLayer)]
    for each in runs:
        leader = None
        for index in range(each.first, each.last + 1):
            native = layers[index]
            orphan = isinstance(native, LinearAttentionLayer) and not recurrent
            slot = (RecurrentSlot if orphan else Slot)(each, native, _twin(native, kept), leader)
            slot.truncatable = all(getattr(layer, "record_past", False) for layer in recurrent)
            layers[index], leader = slot, leader or slot
    found: Slot = layers[run.first]
    return found


def _twin(native: Any, kept: list[Any]) -> Any:
    sliding = getattr(native, "is_sliding", False)
    attending = (layer for layer in kept if isinstance(layer, CacheLayerMixin))
    return next((a for a in attending if getattr(a, "is_sliding", False) == sliding), None)
