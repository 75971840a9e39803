"""A loaded whole model, and its streams: tokens in, logits out."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from .errors import HdccError, InputError
from .fast.model import FastModel
from .fast.native import lib, text
from .feeds import Cache, Feed, Logits, Sampling, Tokens, as_tokens, in_rounds
from .files import PathLike, replacing
from .format.artifact import Artifact, decode
from .format.model_file import COMPILED_MODEL, ModelFile, Reader
from .program import Proof, check_choices, proofs_from
from .stream import IN_USE

if TYPE_CHECKING:
    from .text.vocabulary import Text

ROUND_TOKENS = 576
"""For each thread, the most that one call into the engine takes."""
UNSURE_TOKENS = 64
"""A later prompt may rewrite the end of this one, as a chat template does with the opening of a
reply. So `generate` marks a stream this far before the end."""


class ModelEngine(Protocol):
    def new_cache(self, saved: bytes | None = None) -> Cache: ...

    def advance(self, feeds: Sequence[Feed]) -> None:
        """The tokens are in the vocabulary, and fit in the context."""

    def sample(self, logits: Logits, sampling: Sampling, position: int) -> int: ...


class Model:
    """Immutable, and safe to share between threads. Make one with `load`."""

    def __init__(self, source: Path | bytes, engine: str, threads: int, isa: str | None) -> None:
        check_choices(engine, threads)
        self._choices, self.threads = (engine, threads, isa), threads
        read = self._reader(source)
        self._fast = fast = FastModel(source, threads, isa)
        digest = bytes(fast.info.digest)
        self.file = ModelFile.open(read, digest)
        self.digest, self.size, self.isa = digest.hex(), self.file.size, text(fast.info.isa)
        self.vocabulary: int = fast.info.vocabulary
        self.context: int = fast.info.context
        self.width: int = fast.info.width
        self.bytes_per_token: int = fast.info.bytes_per_token
        self.provenance = self.file.record
        self.name = self.provenance.get("model")
        self.licence = self.provenance.get("licence")
        self.engine: ModelEngine = fast
        if engine == "literal":
            from .literal.model import LiteralModel

            self.engine = LiteralModel(self.file, fast.new_cache)

    def _reader(self, source: Path | bytes) -> Reader:
        """The file stays open, so that it can be read again even after another takes its name."""
        if isinstance(source, bytes):
            return lambda at, size: source[at : at + size]
        descriptor = os.open(source, os.O_RDONLY)

        def read(at: int, size: int) -> bytes:
            return os.pread(descriptor, size, at)

        weakref.finalize(read, os.close, descriptor)
        return read

    def __call__(self, tokens: ArrayLike, last: bool = False) -> Logits:
        """The logits of [tokens] or [batch, tokens], from a fresh start."""
        ids = as_tokens(tokens, self.vocabulary)
        if ids.ndim != 2 or not ids.size:
            return self.stream()(ids, last)
        streams = [self.stream() for _ in ids]
        logits = self.advance(streams, ids.ravel(), [ids.shape[1]] * len(ids), last)
        return logits if last else logits.reshape(*ids.shape, -1)

    def stream(self, saved: bytes | None = None) -> "ModelStream":
        """A fresh stream, or the one whose `save()` gave `saved`."""
        given = None if saved is None else bytes(memoryview(saved))
        return ModelStream(self, self.engine.new_cache(given))

    def advance(
        self,
        streams: Sequence["ModelStream"],
        tokens: ArrayLike,
        lengths: Sequence[int] | None = None,
        last: bool = False,
    ) -> Logits:
        """Advance each stream by its length, by default 1, sharing each pass over the weights.

        `tokens` holds theirs one after another, and so do the rows of the result. With `last`, each
        stream gives only its last token's row. After an error, no stream has moved.
        """
        ids = as_tokens(tokens, self.vocabulary)
        lengths = [1] * len(streams) if lengths is None else lengths
        if ids.ndim != 1 or len(lengths) != len(streams) or sum(lengths) != len(ids):
            raise InputError(
                f"{len(streams)} streams need a length each, and their tokens one after another; "
                f"got {len(lengths)} lengths that sum to {sum(lengths)}, "
                f"and shape {list(ids.shape)}"
            )
        if min(lengths, default=1) < last:
            raise InputError(f"each length must be at least {int(last)}")
        logits = np.empty((len(streams) if last else len(ids), self.vocabulary), np.float32)
        feeds, start = [], 0
        for index, (stream, length) in enumerate(zip(streams, lengths, strict=True)):
            rows = logits[index : index + 1] if last else logits[start : start + length]
            feeds.append(Feed(stream.cache, ids[start : start + length], rows))
            start += length
        self._feed(streams, feeds)
        return logits

    def _feed(self, streams: Sequence["ModelStream"], feeds: Sequence[Feed]) -> None:
        held: list[tuple[ModelStream, int]] = []
        try:
            for stream, feed in zip(streams, feeds, strict=True):
                if stream.model is not self:
                    raise InputError("a stream belongs to another model: restore it in this one")
                stream.claim()
                held.append((stream, stream.position))
                self._check_room(stream.position, len(feed.tokens))
            for some in in_rounds(feeds, ROUND_TOKENS * self.threads):
                self.engine.advance(some)
        except BaseException:
            for stream, position in held:
                stream.cache.truncate(position)
            raise
        finally:
            for stream, _ in held:
                stream.permit.append(None)

    def _check_room(self, position: int, tokens: int) -> None:
        if position + tokens > self.context:
            parts = f" ({position} so far, and {tokens} more)" if position else ""
            raise InputError(
                f"{position + tokens} tokens{parts} do not fit in the model's context "
                f"of {self.context}"
            )

    def sample(
        self,
        logits: ArrayLike,
        position: int,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> int:
        """The token for `position`, from the logits of the one before: as `generate` picks it."""
        row = np.ascontiguousarray(logits, np.float32)
        if row.shape != (self.vocabulary,) or np.isnan(row).any() or not 0 <= position < 1 << 32:
            raise InputError(f"sampling takes {self.vocabulary} logits, none NaN, and a position")
        row = np.asarray(np.rint(np.clip(row, -(2.0**37), 2.0**37) * 2**24) / 2**24, np.float32)
        return self.engine.sample(row, Sampling.of(temperature, top_k, top_p, seed), position)

    def generate(
        self,
        tokens: ArrayLike,
        count: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: Iterable[int] | None = None,
        stream: "ModelStream | None" = None,
    ) -> Iterator[int]:
        """Up to `count` tokens that follow `tokens`. A stop token ends them, and is not given.

        A `stream` keeps what it has in common with the start of `tokens`, is marked shortly before
        their end, and is left after what was written.
        """
        ids, sampling = self._sequence(tokens), Sampling.of(temperature, top_k, top_p, seed)
        self._check_room(0, len(ids))
        if count is not None and not (isinstance(count, Integral) and count >= 0):
            raise HdccError(f"the number of tokens to write must be 0 or more, not {count}")
        self._check_room(len(ids), count or 0)
        stops = frozenset(self.text.stop_tokens if stop is None else stop)
        return self._generate(stream, ids, count, sampling, stops)

    def _generate(
        self,
        given: "ModelStream | None",
        ids: Tokens,
        count: int | None,
        sampling: Sampling,
        stops: frozenset[int],
    ) -> Iterator[int]:
        stream = self.stream() if given is None else self._towards(given, ids)
        logits = np.empty((1, self.vocabulary), np.float32)
        feed = Feed(stream.cache, ids[stream.position :], logits)
        for position in range(len(ids), self.context + 1 if count is None else len(ids) + count):
            self._check_room(position, 1)
            if stream.position + len(feed.tokens) != position:
                raise HdccError("the stream was moved by another call while this one was writing")
            self._feed([stream], [feed])
            token = self.engine.sample(feed.logits[0], sampling, position)
            if token in stops:
                return
            yield token
            feed = feed._replace(tokens=np.array([token], np.uint32))

    def _towards(self, stream: "ModelStream", ids: Tokens) -> "ModelStream":
        """Leaves it with some start of `ids`, short of their last, and with a recent mark."""
        before, kept = stream.position, stream.rewind_to(ids[:-1])
        sure = max(kept, len(ids) - UNSURE_TOKENS)
        # A place that it went back to is marked already, and one token more only continues a reply.
        if sure > kept or before == kept < len(ids) - 1:
            self._feed([stream], [self._unscored(stream, ids[kept:sure])])
            stream.mark()
        return stream

    def _unscored(self, stream: "ModelStream", ids: Tokens) -> Feed:
        return Feed(stream.cache, ids, np.empty((0, self.vocabulary), np.float32))

    def _sequence(self, tokens: ArrayLike) -> Tokens:
        ids = as_tokens(tokens, self.vocabulary)
        if not ids.size:
            raise InputError("the prompt is empty: a model needs at least one token")
        if ids.ndim != 1:
            raise InputError(f"the tokens have shape {list(ids.shape)}; expected one sequence")
        return ids

    @cached_property
    def text(self) -> "Text":
        """The tokenizer, the chat template and the stop tokens."""
        from .text.vocabulary import Text

        read = partial(self.file.tokens.unpack_tokenizer, self.vocabulary)
        return Text(read if self.file.packed_tokenizer else None, self.provenance)

    def encode(self, prompt: str) -> list[int]:
        """The tokens of a text, after any that the tokenizer starts every text with."""
        return self.text.encode(prompt)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The tokens of a conversation, through the chat template, up to the start of a reply."""
        return self.text.encode_chats([messages])[0]

    def decode(self, tokens: Iterable[int]) -> str:
        return self.text.decode(as_tokens(list(tokens), self.vocabulary).tolist())

    @property
    def meshes(self) -> list[tuple[int, int]]:
        """The first and last block of each window that a mesh stands for."""
        return [(first, last) for first, last in self.provenance.get("windows", ())]

    def stages(self) -> Iterator[Artifact]:
        return (decode(self.file.stage(index).data) for index in range(len(self.file.listed)))

    def proofs(self, stage: int) -> list[Proof]:
        return proofs_from(
            lambda i, to: lib.hdcc_model_describe_value(self._fast.handle, stage, i, to)
        )

    def save(self, path: PathLike) -> None:
        with replacing(path, COMPILED_MODEL) as file:
            file.writelines(self.file.parts())

    @property
    def data(self) -> bytes:
        """The whole file, read again."""
        return b"".join(self.file.parts())

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.data, *self._choices)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self


class ModelStream:
    """One sequence: its keys, values and mesh memories. An error leaves it as it was."""

    def __init__(self, model: Model, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self.permit: list[None] = [None]
        """Empty while a call has the stream."""
        self._readers = threading.Lock()

    def __call__(self, tokens: ArrayLike, last: bool = False) -> Logits:
        """The logits of the next tokens, [tokens, vocabulary]; with `last`, only [vocabulary]."""
        ids = self.model._sequence(tokens)
        logits = np.empty((1 if last else len(ids), self.model.vocabulary), np.float32)
        self.model._feed([self], [Feed(self.cache, ids, logits)])
        return logits[0] if last else logits

    def claim(self) -> None:
        try:
            self.permit.pop()
        except IndexError:
            raise HdccError(IN_USE) from None

    @contextmanager
    def _claimed(self) -> Iterator[Cache]:
        with self._readers:  # those that only read wait for each other
            self.claim()
            try:
                yield self.cache
            finally:
                self.permit.append(None)

    @property
    def position(self) -> int:
        """How many tokens it has taken."""
        return self.cache.position

    @property
    def tokens(self) -> Tokens:
        with self._claimed() as cache:
            return cache.tokens()

    def truncate(self, tokens: int) -> None:
        """Keep the first `tokens`, exactly as if no later one had been given.

        A carried state, such as Qwen3.5's, cannot be wound back. The next call first reads the
        tokens since the last mark again, or else all of them, and marks the place.
        """
        with self._claimed() as cache:
            if not (isinstance(tokens, Integral) and 0 <= tokens <= cache.position):
                raise InputError(
                    f"the stream has {cache.position} tokens, and cannot keep {tokens}"
                )
            if tokens < cache.position:
                cache.truncate(int(tokens))

    def rewind_to(self, tokens: ArrayLike) -> int:
        """Keep as much as agrees with the start of `tokens`, and say how many tokens that is."""
        ids = as_tokens(tokens, self.model.vocabulary).ravel()
        known = self.tokens[: len(ids)]
        self.truncate(kept := int(np.append(known != ids[: len(known)], True).argmax()))
        return kept

    def mark(self) -> None:
        """Keep what it takes to go back to here quickly, in place of an earlier `mark()`."""
        with self._claimed() as cache:
            self._settle()
            cache.mark()

    def _settle(self) -> None:
        """Even a call with no tokens reads again those that a truncation has left to read."""
        try:
            self.model.engine.advance([self.model._unscored(self, np.empty(0, np.uint32))])
        except BaseException:
            self.cache.truncate(self.position)
            raise

    def copy(self) -> "ModelStream":
        with self._claimed() as cache:
            return ModelStream(self.model, cache.copy())

    def save(self) -> bytes:
        """Bytes for `model.stream(saved)`, in any process and either engine. They hold its text."""
        with self._claimed() as cache:
            self._settle()
            return cache.save()

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelStream":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.model.stream, (self.save(),)
