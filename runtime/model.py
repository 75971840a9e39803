"""A loaded whole model: tokens in, logits or a reply out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError
from .fast.guessing import Guesser
from .fast.model import FastModel
from .fast.native import lib, text
from .feeds import Cache, Feed, Hidden, Logits, LogProbabilities, Mask, Sampling, Tokens, as_tokens
from .files import PathLike, replacing
from .format.artifact import Artifact, decode
from .format.model_file import COMPILED_MODEL, ModelFile
from .generation import Generation, Request, Step
from .generation.alone import check_not_cut, run_alone, tokens_before_stop
from .generation.speculation import PassCost, check_draft
from .model_stream import ModelStream, feed_streams
from .program import Proof, check_choices, proofs_from

if TYPE_CHECKING:
    from .text.vocabulary import Text


class ModelEngine(Protocol):
    def new_cache(self, saved: bytes | None = None) -> Cache: ...

    def advance(self, feeds: Sequence[Feed]) -> None:
        """The tokens are in the vocabulary, and fit in the context."""

    def settle(self, cache: Any, most: int) -> None:
        """Reads up to `most` tokens again, of those that a truncation has left to read."""

    def size_of(self, caches: Sequence[Any]) -> int: ...

    def draft_step(self, hidden: Hidden, previous: int, token: int) -> tuple[Hidden, Logits]:
        """As `hdcc_draft_step`, in a model that has a draft mesh."""

    def sample(
        self,
        logits: Logits,
        sampling: Sampling,
        position: int,
        history: Tokens | None = None,
        prompt_length: int = 0,
        mask: Mask | None = None,
    ) -> int: ...

    def log_probabilities(self, logits: Logits, token: int, top: int) -> LogProbabilities: ...


class Model:
    """Immutable, and safe to share between threads. Make one with `load`."""

    def __init__(
        self,
        source: Path | bytes,
        engine: str,
        threads: int,
        isa: str | None,
        draft: "Model | bool" = True,
        mapped: bool = True,
    ) -> None:
        check_choices(engine, threads)
        self._choices, self.threads = (engine, threads, isa, draft), threads
        self._fast = fast = FastModel(source, threads, isa, mapped)
        digest = bytes(fast.info.digest)
        self.file = ModelFile.open(
            fast.read, digest, fast.info.draft_size, bytes(fast.info.draft_digest)
        )
        self.digest, self.size, self.isa = digest.hex(), self.file.size, text(fast.info.isa)
        self.vocabulary: int = fast.info.vocabulary
        self.context: int = fast.info.context
        self.width: int = fast.info.width
        self.bytes_per_token: int = fast.info.bytes_per_token
        self.window: int = fast.info.window
        self.sliding_bytes_per_token: int = fast.info.sliding_bytes_per_token
        """The part of `bytes_per_token` that is freed behind the sliding `window`."""
        self.needs_snapshots = bool(fast.info.snapshot_size)
        self.provenance = self.file.record
        self.name = self.provenance.get("model")
        self.licence = self.provenance.get("licence")
        self.draft = draft if isinstance(draft, Model) else None
        if self.draft:
            check_draft(self, self.draft)
        self.speculates, self.pass_cost = bool(draft) and engine == "fast", PassCost()
        self.engine: ModelEngine = fast
        if engine == "literal":
            from .literal.model import LiteralModel

            self.engine = LiteralModel(self.file, self.context, fast.new_cache)

    def __call__(self, tokens: ArrayLike, last: bool = False) -> Logits:
        """The logits of [tokens] or [batch, tokens], from a fresh start."""
        ids = as_tokens(tokens, self.vocabulary)
        if ids.ndim != 2 or not ids.size:
            return self.stream()(ids, last)
        streams = [self.stream() for _ in ids]
        logits = self.advance(streams, ids.ravel(), [ids.shape[1]] * len(ids), last)
        return logits if last else logits.reshape(*ids.shape, -1)

    def stream(self, saved: bytes | None = None) -> ModelStream:
        """A fresh stream, or the one whose `save()` gave `saved`."""
        given = None if saved is None else bytes(memoryview(saved))
        return ModelStream(self, self.engine.new_cache(given))

    def advance(
        self,
        streams: Sequence[ModelStream],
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
        feed_streams(self, streams, feeds)
        return logits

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
        rounded = np.rint(np.clip(row, -(2.0**37), 2.0**37) * 2**24) / 2**24
        row = np.where(np.isneginf(row), row, rounded)  # Minus infinity masks a token.
        return self.engine.sample(row, Sampling.of(temperature, top_k, top_p, seed), position)

    def generate(
        self,
        tokens: ArrayLike,
        count: int | None = None,
        *,
        stream: ModelStream | None = None,
        include_stop: bool = False,
        **options: Any,
    ) -> Iterator[int]:
        """Up to `count` tokens that follow `tokens`. `options` are those of `Request.of`.

        A stop token ends them, and is not given. Nor are the tokens that spell a stop string,
        unless `include_stop` is set. A `stream` keeps what it has in common with the start of
        `tokens`, and is left after what was written.
        """
        request = Request.of(self, tokens, count, **options)
        # Guesses would take the caller's stream past the token that was last given.
        generation, steps = run_alone(
            self, request, stream, with_text=bool(request.stop_strings), speculate=stream is None
        )

        def written() -> Iterator[int]:
            if request.stop_strings and not include_stop:
                yield from tokens_before_stop(generation, steps)
            else:
                yield from (step.token for step in steps if step.token is not None)
            if count is None:
                check_not_cut(generation)

        return written()

    def complete(
        self,
        tokens: ArrayLike,
        count: int | None = None,
        *,
        stream: ModelStream | None = None,
        on_step: Callable[[Step], object] | None = None,
        **options: Any,
    ) -> Generation:
        """As `generate`, but gives the finished reply: its tokens, text, finish reason and receipt.

        `on_step` sees each token as it comes, with its text and any log-probabilities.
        """
        generation, steps = run_alone(self, Request.of(self, tokens, count, **options), stream)
        for step in steps:
            if on_step:
                on_step(step)
        return generation

    @cached_property
    def text(self) -> "Text":
        """The tokenizer, the chat template and the stop tokens."""
        from .text.vocabulary import Text

        return Text.of(self.file)

    def encode(self, prompt: str) -> list[int]:
        """The tokens of a text, after any that the tokenizer starts every text with."""
        return self.text.encode(prompt)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **options: Any) -> list[int]:
        """The tokens of a conversation, through the chat template, up to the start of a reply.

        `options` are `tools`, `continue_final_message` and the template's own variables.
        """
        options.setdefault("limit", self.context)
        return self.text.encode_chat(messages, **options)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.text.decode(as_tokens(list(tokens), self.vocabulary).tolist())

    @property
    def meshes(self) -> list[tuple[int, int]]:
        """The first and last block of each window that a mesh stands for."""
        return [(first, last) for first, last in self.provenance.get("windows", ())]

    @property
    def skipped(self) -> list[tuple[int, int]]:
        """The first and last block of each window that is left out."""
        return [(first, last) for first, last in self.provenance.get("skipped", ())]

    def guesser(self) -> Guesser:
        """For one reply of the generation loop."""
        return Guesser(self._fast, self.draft._fast if self.draft else None)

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
