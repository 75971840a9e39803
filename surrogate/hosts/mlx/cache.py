"""The entry that stands in an mlx-lm KV cache where a replaced block's keys and values were."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import ml_dtypes
import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as native
from numpy.typing import NDArray

from ....runtime.errors import HdccError
from ..history import PADDING, TOKEN, History, TokenKinds, advance
from ..runs import Run

UNBOUNDED = 1 << 62
ATTACHED: WeakValueDictionary[str, Run] = WeakValueDictionary()
"""The runs now in some model, by key. A cache that is read from a file finds its own here."""


class MeshCache(native._BaseCache):
    """Each sequence's history, around a `clock`: the block's own kind of cache, with no values.

    The model takes offsets and masks from the caches of particular blocks, replaced or not, and
    the clock answers for them exactly as the block's cache would have.
    """

    def __init__(self, clock: Any, own: Run, truncatable: bool = True) -> None:
        self.clock = clock
        self.run = own
        self.truncatable = truncatable
        padding = getattr(clock, "left_padding", None)
        skips = [0] if padding is None else padding.tolist()
        self.histories = [History()] * len(skips)
        self.spans = [(skip, UNBOUNDED) for skip in skips]
        """Where each row's own tokens lie among the positions to come."""

    @classmethod
    def claim(cls, cache: Any, own: Run) -> None:
        """Make sure that `cache` serves this run. An empty one of mlx-lm's is adopted, in place."""
        if isinstance(cache, cls):
            if cache.run.key != own.key:
                raise own.cache_error()
            return
        if not cache.empty():
            raise own.cache_error()
        clock = copy.copy(cache)
        vars(cache).clear()
        cache.__class__ = cls
        cls.__init__(cache, clock, own, clock.is_trimmable())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("clock", "to_quantized"):
            raise AttributeError(name)
        return getattr(self.clock, name)

    def __getitem__(self, index: int) -> Any:
        return self.clock[index]

    def update_and_fetch(self, keys: Any, values: Any) -> None:
        raise self.run.cache_error()

    def tick(self, batch: int, tokens: int) -> TokenKinds | None:
        """Count `tokens` positions, and say which of them are padding."""
        if len(self.histories) != batch and self.empty():
            self.histories, self.spans = self.histories[:1] * batch, self.spans[:1] * batch
        _tick(self.clock, batch, tokens)
        spans = self.spans
        self.spans = [(max(begin - tokens, 0), end - tokens) for begin, end in spans]
        if all(begin == 0 and end >= tokens for begin, end in spans):
            return None
        starts, ends = np.array(spans).T[..., None]
        at = np.arange(tokens)
        return np.where((starts <= at) & (at < ends), TOKEN, PADDING).astype(np.int8)

    def prepare(self, **padding: Any) -> None:
        self.clock.prepare(**padding)
        starts = padding.get("left_padding") or [begin for begin, _ in self.spans]
        ends = padding.get("lengths") or [UNBOUNDED] * len(starts)
        self.spans = list(zip(starts, ends, strict=True))

    def finalize(self) -> None:
        """Padding that was announced before this cache was adopted has to be taken out again."""
        self.clock.finalize()
        if self.truncatable and isinstance(offset := getattr(self.clock, "offset", None), mx.array):
            pairs = zip(self.histories, np.array(offset).tolist(), strict=True)
            self.histories = [history.truncated(self.run.program, n) for history, n in pairs]
        self.spans = [(0, UNBOUNDED)] * len(self.histories)

    def is_trimmable(self) -> bool:
        return self.truncatable and bool(self.clock.is_trimmable())

    def trim(self, tokens: int) -> int:
        count: int = self.clock.trim(tokens)
        self.histories = [
            history.truncated(self.run.program, history.length - count)
            for history in self.histories
        ]
        return count

    def filter(self, rows: Any) -> None:
        self.clock.filter(rows)
        rows = np.array(rows).tolist()
        self.histories, self.spans = (
            [self.histories[r] for r in rows],
            [self.spans[r] for r in rows],
        )

    def extend(self, other: Any) -> None:
        self.claim(other, self.run)
        self.clock.extend(other.clock)
        self.histories, self.spans = self.histories + other.histories, self.spans + other.spans

    def extract(self, row: int) -> "MeshCache":
        return self._around(self.clock.extract(row), [self.histories[row]])

    @classmethod
    def merge(cls, caches: Sequence[Any]) -> Any:
        run = next(cache.run for cache in caches if isinstance(cache, cls))
        for cache in caches:
            cls.claim(cache, run)
        clocks = [cache.clock for cache in caches]
        return caches[0]._around(clocks[0].merge(clocks), [cache.histories[0] for cache in caches])

    def _around(self, clock: Any, histories: list[History]) -> "MeshCache":
        cache = copy.copy(self)
        cache.clock, cache.histories, cache.spans = (
            clock,
            histories,
            [(0, UNBOUNDED)] * len(histories),
        )
        return cache

    def size(self) -> int:
        return int(self.clock.size())

    def empty(self) -> bool:
        return bool(self.clock.empty())

    @property
    def nbytes(self) -> int:
        return sum(history.nbytes for history in self.histories)

    @property
    def state(self) -> Any:
        """Arrays, numbers and strings, as `save_prompt_cache` takes them."""
        histories = [_saved(history) for history in self.histories]
        return (
            self.run.key,
            self.truncatable,
            type(self.clock).__name__,
            self.clock.state,
            histories,
        )

    @state.setter
    def state(self, state: Any) -> None:
        key, truncatable, kind, clock, histories = state
        if key not in ATTACHED:
            raise HdccError("this cache needs its model: attach the same meshes before loading it")
        MeshCache.__init__(
            self, getattr(native, kind).from_state(clock), ATTACHED[key], truncatable
        )
        self.histories = [_restored(self.run.program, *history) for history in histories]


native.MeshCache = MeshCache  # type: ignore[attr-defined]  # `load_prompt_cache` looks there


def _merging_with_ours(kind: Any) -> None:
    """mlx-lm lets a batch's first cache merge the others, and a new one is not adopted yet."""
    merge = kind.merge

    def either(caches: Sequence[Any]) -> Any:
        ours = any(isinstance(cache, MeshCache) for cache in caches)
        return MeshCache.merge(caches) if ours else merge(caches)

    kind.merge = staticmethod(either)


_merging_with_ours(native.KVCache)
_merging_with_ours(native.RotatingKVCache)


def _saved(history: History) -> tuple[int, mx.array | None, mx.array | None]:
    """Saves the inputs where they are kept, as they rebuild the stream, and else the stream."""
    if history.last is not None:
        rows = np.concatenate([step.rows for step in history.steps()][::-1])
        if rows.dtype == ml_dtypes.bfloat16:
            return history.length, mx.array(rows.view(np.uint16)).view(mx.bfloat16), None
        return history.length, mx.array(rows), None
    if hasattr(history.stream, "save"):
        return history.length, None, mx.array(np.frombuffer(history.stream.save(), np.uint8))
    return history.length, None, None


def _restored(program: Any, length: int, rows: mx.array | None, stream: mx.array | None) -> History:
    if rows is not None:
        wide, stored = to_numpy(rows[None])
        _, (after,) = advance(program, [History()], wide, None)
        return History().then(after, stored[0], None, truncatable=True)
    if stream is None and length and program is not None:
        raise HdccError(
            "the state of a floating mesh in a hybrid model cannot be saved: compile it"
        )
    return History(None if stream is None else program.stream(bytes(stream)), length)


def to_numpy(x: mx.array) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """`x` as float32, and in its own type. Waits for the device."""
    bits = x.view(mx.uint16) if x.dtype == mx.bfloat16 else x
    start(bits)
    # Scheduling frees thousands of small blocks, and the next large allocation pays for tidying
    # them up (0.4 ms in glibc). Make it while the device is still busy.
    wide = np.empty(x.shape, np.float32)
    mx.eval(bits)
    stored = np.asarray(bits) if bits is x else np.asarray(bits).view(ml_dtypes.bfloat16)
    wide[...] = stored
    return wide, stored


def start(*arrays: mx.array) -> None:
    """Set the device going, unless MLX forbids that because it is tracing a gradient."""
    with suppress(ValueError):
        mx.async_eval(*arrays)  # type: ignore[no-untyped-call]


def _tick(clock: Any, batch: int, tokens: int) -> None:
    if isinstance(clock, native.CacheList):
        for part in clock.caches:
            _tick(part, batch, tokens)
    elif isinstance(clock, native.ArraysCache):
        for index in range(len(clock.cache)):
            clock[index] = mx.zeros((batch, 0))
        clock.advance(tokens)
    else:
        nothing = mx.zeros((batch, 1, tokens, 0))
        clock.update_and_fetch(nothing, nothing)
        # Nobody evaluates these, so their graphs would grow with every token.
        clock.keys, clock.values = mx.zeros(clock.keys.shape), mx.zeros(clock.values.shape)
        if isinstance(clock.offset, mx.array):
            start(clock.offset, clock.left_padding)
