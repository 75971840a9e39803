"""Scores any function from tokens to logits against the float32 model, on four kinds of text."""

import random
import statistics
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

from ...compiler.model.probes import divergences
from ...surrogate.text.reading import read_articles

FILES = {"SQuAD": "squad-dev-v1.1.json", "novel": "frankenstein.txt", "chats": "chats.jsonl"}
KINDS = "SQuAD", "novel", "code", "chats"
ROWS_AT_ONCE = 128

Logits = Callable[[NDArray[np.int64]], NDArray[np.float32]]
"""From one sequence's tokens."""


class Scores(NamedTuple):
    kl: dict[str, list[float]]
    """By kind: each passage's mean, over its second half."""
    agreement: float

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: statistics.fmean(own) for kind, own in self.kl.items()}

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_kind.values())

    @property
    def geometric_mean(self) -> float:
        return statistics.geometric_mean(self.by_kind.values())


class FourKinds:
    """`corpora` holds the `FILES`. The code is Python's standard library."""

    def __init__(
        self, model: str, corpora: Path, passages: int = 12, tokens: int | None = 256
    ) -> None:
        """With no `tokens`, a passage fills the model's context."""
        self.native: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self.tokens = tokens or self.native.config.max_position_embeddings
        self.passages = {kind: self._passages(kind, corpora, passages) for kind in KINDS}
        self._states = {
            kind: [self.last_states(ids) for ids in rows] for kind, rows in self.passages.items()
        }

    @torch.no_grad()
    def last_states(self, ids: NDArray[np.int64]) -> Any:
        body = self.native.base_model(torch.from_numpy(ids)[None], use_cache=False)
        return body.last_hidden_state[0, self.tokens // 2 :]

    def _texts(self, kind: str, corpora: Path) -> Iterator[str]:
        if kind == "code":
            library = Path(sysconfig.get_path("stdlib"))
            sources: list[Any] = sorted(library.glob("[a-z]*.py"))
        else:
            sources = read_articles(corpora / FILES[kind])
        random.Random(0).shuffle(sources)
        for source in sources:
            if kind == "code":  # from the middle, since a file begins with prose
                lines = source.read_text().splitlines(keepends=True)
                yield "".join(lines[len(lines) // 2 :])
            elif source.messages and self._tokenizer.chat_template:
                yield self._tokenizer.apply_chat_template(list(source.messages), tokenize=False)
            else:
                yield source.text + "\n\n"

    def _passages(self, kind: str, corpora: Path, count: int) -> NDArray[np.int64]:
        """Each begins with a text of its own, and others follow until it is full."""
        texts, rows = self._texts(kind, corpora), [self._tokenizer.encode("") for _ in range(count)]
        for row in rows:
            while len(row) < self.tokens:
                row += self._tokenizer.encode(next(texts), add_special_tokens=False, verbose=False)
        return np.array([row[: self.tokens] for row in rows])

    @torch.no_grad()
    def score(self, logits_of: Logits) -> Scores:
        kls: dict[str, list[float]] = {kind: [] for kind in KINDS}
        agreed = []
        for kind, rows in self.passages.items():
            for ids, states in zip(rows, self._states[kind], strict=True):
                logits, each = logits_of(ids)[-len(states) :], []
                for start in range(0, len(states), ROWS_AT_ONCE):
                    some = slice(start, start + ROWS_AT_ONCE)
                    wanted = self.native.lm_head(states[some]).log_softmax(-1).numpy()
                    agreed.append(wanted.argmax(axis=1) == logits[some].argmax(axis=1))
                    each.append(divergences(wanted, np.array(logits[some])))
                kls[kind].append(float(np.concatenate(each).mean()))
        return Scores(kls, float(np.concatenate(agreed).mean()))
