"""Passages that the model writes itself: a broad mix of kinds, none of it the user's text."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from ...compiler.progress import track
from ...compiler.prompts import SHARES, Prompts, mixed
from ...compiler.writing import Rows, write_rows
from ...runtime.errors import HdccError
from ..hosts import ChatRefused, Host
from ..notes import note
from .passages import Passages, check_passage_size

LONGEST_PIECE = 256
"""A longer passage is several pieces of one kind, since a token costs more the later it comes."""
WRITTEN_AT_ONCE = 256
CACHED_AT_ONCE = 300_000_000
"""The most blocks times tokens times width, for the pieces being written together."""
TOKENS_IN_A_BIN = 256
REPLY = "(the reply)"
"""Stands for a reply, to find what a chat template puts after one."""


@dataclass(frozen=True)
class Written:
    tokens: NDArray[np.int64]
    """[passages, tokens]. Each starts as the model's tokenizer or chat template starts a text."""
    kinds: list[str]
    """The kind of text, such as prose or code, of each passage."""

    def passages(self, kind: str | None = None) -> Passages:
        """All of them, or those of one kind. Each is a group of its own."""
        tokens = self.tokens[[kind in (None, own) for own in self.kinds]]
        return Passages(tokens, np.arange(len(tokens)), [])


def write(
    host: Host,
    prompts: Prompts,
    count: int,
    tokens: int,
    seed: int = 0,
    *,
    shares: Mapping[str, float] = SHARES,
    longest_piece: int = LONGEST_PIECE,
) -> Written:
    """`count` passages, in the mix that `mixed` gives. Chats need a model with a chat template.

    Where the model ends a text or a reply, the next prompt of the same kind follows.
    """
    check_passage_size(host, count, tokens)
    writer = _Writer(host, prompts, seed)
    kinds = [kind for kind, _ in mixed(prompts, count, chat=writer.can_chat(), shares=shares)]
    pieces, shared = math.ceil(tokens / longest_piece), len(host.start_tokens)
    length = shared + math.ceil((tokens - shared) / pieces)
    wanted = [kind for kind in kinds for _ in range(pieces)]
    most = min(WRITTEN_AT_ONCE, CACHED_AT_ONCE // (host.depth * length * host.width) or 1)
    batches = np.array_split(wanted, math.ceil(len(wanted) / most))
    rows = np.concatenate([writer.pieces(list(b), length) for b in track(batches, "Writing text")])
    joined = [rows[::pieces, :shared], rows[:, shared:].reshape(count, -1)]
    return Written(np.concatenate(joined, axis=1)[:, :tokens], kinds)


def not_finite(host: Host, what: str) -> HdccError:
    return HdccError(
        f"{host.name} computes values that are not finite in {what}: either its weights are "
        "damaged, or it overflows in a narrow type and needs --dtype float32"
    )


def sample(logits: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.int64]:
    """A token for each row: first a bin of them, which spares a running sum over the vocabulary."""

    def choose(weights: NDArray[np.float32]) -> NDArray[np.int64]:
        sums = weights.cumsum(-1, dtype=np.float64)
        return np.asarray((sums <= random.random((len(sums), 1)) * sums[:, -1:]).sum(-1))

    count, size = logits.shape
    odds = np.zeros((count, size + -size % TOKENS_IN_A_BIN), np.float32)
    np.exp(logits - logits.max(-1, keepdims=True), out=odds[:, :size])
    bins = odds.reshape(count, -1, TOKENS_IN_A_BIN)
    chosen = choose(bins.sum(-1))
    return chosen * TOKENS_IN_A_BIN + choose(bins[np.arange(count), chosen])


class _Writer:
    def __init__(self, host: Host, prompts: Prompts, seed: int) -> None:
        self._host, self._random = host, np.random.default_rng(seed)
        self._known = min(host.vocabulary, max(host.tokenizer.get_vocab().values()) + 1)
        self._ends = {*host.tokenizer.all_special_ids, *host.stop_tokens}
        self._next: dict[str, Iterator[str]] = {
            kind: cycle([texts[n] for n in self._random.permutation(len(texts))])
            for kind, texts in prompts.items()
        }

    def can_chat(self) -> bool:
        """A template that refuses a plain chat must not stop the other kinds from being written."""
        if not self._host.template:
            return False
        try:
            self._host.encode_chat(_messages(REPLY, REPLY, REPLY), reply=True)
        except ChatRefused as error:
            note(f"No chats are written, since {error}")
            return False
        return True

    def pieces(self, kinds: Sequence[str], length: int) -> NDArray[np.int64]:
        step = self._host.decoder()

        def next_tokens(rows: Rows, position: int, due: list[int]) -> list[int]:
            logits = step(np.array([[row[position - 1]] for row in rows]))[:, : self._known]
            if not np.isfinite(logits.max(-1)).all():
                raise not_finite(self._host, "its logits")
            return list(sample(logits, self._random)[due].tolist())

        def restart(row: int, _: int) -> list[int]:
            """What closes a text, and opens the next."""
            prompt = next(self._next[kinds[row]])
            if kinds[row] == "chat":
                return self._tokens(self._chat(prompt, REPLY, prompt).partition(REPLY)[2])
            return self._tokens(f"\n\n{prompt}")

        prompts = [self._start(kind) for kind in kinds]
        return write_rows(prompts, length, next_tokens, self._ends, restart, progress=False)

    def _start(self, kind: str) -> list[int]:
        prompt = next(self._next[kind])
        if kind == "chat":
            return self._tokens(self._chat(prompt))
        return [*self._host.start_tokens, *self._tokens(prompt)]

    def _chat(self, *turns: str) -> str:
        return self._host.render_chat(_messages(*turns), reply=True)

    def _tokens(self, text: str) -> list[int]:
        """Never empty, though a small vocabulary may have no token for any part of a prompt."""
        tokens = self._host.encode_rendered(text)
        return [token for token in tokens if token < self._known] or [self._known - 1]


def _messages(*turns: str) -> list[dict[str, str]]:
    roles = cycle(("user", "assistant"))
    return [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
