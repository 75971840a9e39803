"""The fast engine for a whole model: the C library's model, streams and sampler."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArtifactError, InputError
from ..feeds import Feed, Hidden, Logits, LogProbabilities, Mask, Sampling, Tokens, as_mask
from ..format.reading import reader_of
from .native import Workspaces, ffi, lib, message, start_threads
from .opening import Loader

FEEDS, FLOATS, IDS = (ffi.typeof(f"{kind}[]") for kind in ("hdcc_feed", "float", "uint32_t"))
SAMPLING, ADJUSTMENTS = ffi.typeof("hdcc_sampling *"), ffi.typeof("hdcc_adjustments *")
BIASES, LOG_PROBABILITIES = ffi.typeof("hdcc_logit_bias[]"), ffi.typeof("hdcc_log_probability[]")
WAY_BACK: int = lib.HDCC_WAY_BACK


class FastCache:
    def __init__(self, model: Any, make: Any, *arguments: Any) -> None:
        made = ffi.new("hdcc_stream **")
        if (status := make(*arguments, made)) == lib.HDCC_NO_MEMORY:
            raise MemoryError("there is no room for the stream")
        if status:
            raise ArtifactError(f"cannot restore the stream: {message(status)}")
        self._model, self.handle = model, ffi.gc(made[0], lib.hdcc_stream_free)

    @property
    def position(self) -> int:
        return int(lib.hdcc_stream_position(self.handle))

    @property
    def settled(self) -> int:
        return int(lib.hdcc_stream_settled(self.handle))

    def tokens(self) -> Tokens:
        ids = np.empty(self.position, np.uint32)
        lib.hdcc_stream_tokens(self.handle, ffi.from_buffer(IDS, ids))
        return ids

    def truncate(self, tokens: int) -> None:
        lib.hdcc_stream_truncate(self.handle, tokens)

    def mark(self) -> None:
        if lib.hdcc_stream_mark(self.handle):
            raise MemoryError("there is no room for the stream's snapshot")

    def copy(self) -> "FastCache":
        return FastCache(self._model, lib.hdcc_stream_copy, self.handle)

    def save(self) -> bytes:
        saved = bytearray(lib.hdcc_stream_saved_size(self.handle))
        lib.hdcc_stream_save(self.handle, ffi.from_buffer(saved))
        return bytes(saved)


class FastModel:
    """Loading it is also the validation, for both engines."""

    def __init__(
        self, source: Path | bytes, threads: int, isa: str | None, mapped: bool = False
    ) -> None:
        self.read = reader_of(source)
        loader = Loader(source, self.read, isa, pool := start_threads(threads))
        self.handle = loader.through_cache() if mapped else loader.from_file()
        self.info = lib.hdcc_model_describe(self.handle)
        self.workspaces = Workspaces("hdcc_model_workspace", self.handle, pool)

    def new_cache(self, saved: bytes | None = None) -> FastCache:
        if saved is None:
            return FastCache(self.handle, lib.hdcc_stream_create, self.handle)
        return FastCache(self.handle, lib.hdcc_stream_restore, self.handle, saved, len(saved))

    def size_of(self, caches: Iterable[Any]) -> int:
        handles = [cache.handle for cache in caches]
        return int(lib.hdcc_streams_size(handles, len(handles)))

    def advance(self, feeds: Sequence[Feed]) -> None:
        table = [
            (cache.handle, _ids(ids), len(ids), _floats(logits), len(logits), 0, _floats(hidden))
            for cache, ids, logits, hidden in feeds
        ]
        self.call(lib.hdcc_advance, ffi.new(FEEDS, table), len(table))

    def settle(self, cache: Any, most: int) -> None:
        self.call(lib.hdcc_settle, cache.handle, most)

    def draft_step(self, hidden: Hidden, previous: int, token: int) -> tuple[Hidden, Logits]:
        if hidden.dtype != np.float32 or hidden.shape != (self.info.width,):
            raise InputError(f"a hidden state is one row of {self.info.width} float32 values")
        results = np.empty_like(hidden), np.empty(self.info.draft_count + 1, np.float32)
        self.call(lib.hdcc_draft_step, _floats(hidden), previous, token, *map(_floats, results))
        return results

    def sample(
        self,
        logits: Logits,
        sampling: Sampling,
        position: int,
        history: Tokens | None = None,
        prompt_length: int = 0,
        mask: Mask | None = None,
    ) -> int:
        # A C structure does not keep its arrays alive, so these names do.
        allowed = ffi.NULL if mask is None else _ids(as_mask(mask, self.info.vocabulary))
        biases = ffi.new(BIASES, sampling.logit_bias)
        past = _ids(np.ascontiguousarray(() if history is None else history, np.uint32))
        adjustments = (
            *(allowed, biases, len(biases), past, len(past), prompt_length),
            *(sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty),
            sampling.min_p,
        )
        settings = ffi.new(SAMPLING, sampling[:4]), ffi.new(ADJUSTMENTS, adjustments)
        token = ffi.new(IDS, 1)
        self.call(lib.hdcc_sample_adjusted, self._row(logits), *settings, position, token)
        return int(token[0])

    def log_probabilities(self, logits: Logits, token: int, top: int) -> LogProbabilities:
        chosen = ffi.new(LOG_PROBABILITIES, [(token, 0)])
        best = ffi.new(LOG_PROBABILITIES, min(top, self.info.vocabulary))
        self.call(lib.hdcc_log_probabilities, self._row(logits), chosen, best, len(best))
        return chosen[0].value, [(entry.token, entry.value) for entry in best]

    def _row(self, logits: Logits) -> Any:
        if logits.dtype != np.float32 or logits.shape != (self.info.vocabulary,):
            raise InputError(f"sampling takes one row of {self.info.vocabulary} float32 logits")
        return ffi.from_buffer(FLOATS, logits)

    def call(self, function: Any, *arguments: Any) -> None:
        status = self.workspaces.call(function, *arguments)
        if status == lib.HDCC_NO_MEMORY:
            raise MemoryError("there is no room for the stream's KV cache")
        if status:
            raise InputError(message(status))


def _ids(words: Tokens) -> Any:
    return ffi.from_buffer(IDS, words)


def _floats(rows: Logits | None) -> Any:
    return ffi.NULL if rows is None else ffi.from_buffer(FLOATS, rows)
