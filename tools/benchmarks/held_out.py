"""Scoring a model's files on four kinds of held-out text, with the scorer of `hdcc eval`."""

import hashlib
import random
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...runtime import load_whole
from ...surrogate.evaluation import score_logits
from ...surrogate.evaluation.scores import Logits
from ...surrogate.evaluation.statistics import RESAMPLES
from ...surrogate.evaluation.whole import last_logits
from ...surrogate.hosts import Host, Tokens, load_host
from ...surrogate.text.passages import Passages
from ...surrogate.text.reading import read_articles
from .llama_peer import LlamaCpp
from .model_files import BUILDS, ModelFiles
from .run import Figures

KINDS = "SQuAD", "novel", "code", "chats"
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


class HeldOut:
    """So many passages of each kind, of which the second half is scored."""

    def __init__(self, files: ModelFiles, count: int, tokens: int) -> None:
        self._files, self._run, self._count, self._tokens = files, files.run, count, tokens
        self._folder = f"{files.model}/held-out-{count}x{tokens}"

    def scores(self, name: str) -> Figures:
        """A file's mean KL on each passage, as [kind, passage], and its top-1 agreement."""
        path = self._files.path(name)

        def measure() -> Figures:
            if name in BUILDS:
                return self._score(partial(last_logits, load_whole(path)))
            with LlamaCpp(self._run).logits(path, self._tokens) as logits:
                return self._score(logits)

        return dict(self._run.kept(f"{self._folder}/{name}-{path.stat().st_mtime_ns}", measure))

    @property
    def tokens(self) -> Tokens:
        return np.array(self._run.kept(f"{self._folder}/passages", self._draw))

    def _score(self, logits: Logits) -> Figures:
        passages = Passages(self.tokens, np.arange(len(KINDS) * self._count), [])
        row = score_logits(self._host, passages, {"file": logits}, self._tokens // 2).rows["file"]
        kl = row.kl.mean(axis=1, dtype=np.float64).reshape(len(KINDS), self._count)
        return {"kl": kl.tolist(), "agreement": float(row.agrees.mean())}

    @cached_property
    def _host(self) -> Host:
        """The float32 model. Its final states are kept, so that its blocks run only once."""
        host = load_host(self._files.source, "transformers", dtype="float32")
        kept: Any = partial(self._kept_states, host.final_states)
        host.final_states = kept  # type: ignore[method-assign]
        return host

    def _kept_states(self, final_states: Callable[[Tokens], Any], tokens: Tokens) -> Any:
        def write(path: Path) -> None:
            np.save(path, self._host.numpy(final_states(tokens)))

        digest = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
        path = self._run.kept_file(f"{self._folder}/states-{digest}.npy", write)
        return self._host.array(np.load(path))

    def _draw(self) -> list[list[int]]:
        """Each passage begins with a text of its own, and others follow until it is full."""
        tokenizer, passages = self._host.tokenizer, []
        for kind in KINDS:
            texts = self._texts(kind)
            for _ in range(self._count):
                row = tokenizer.encode("")
                while len(row) < self._tokens:
                    row += tokenizer.encode(next(texts), add_special_tokens=False, verbose=False)
                passages.append(row[: self._tokens])
        return passages

    def _texts(self, kind: str) -> Iterator[str]:
        tokenizer = self._host.tokenizer
        if kind == "code":
            sources: list[Any] = sorted(STANDARD_LIBRARY.glob("[a-z]*.py"))
        else:
            sources = read_articles(self._run.corpus(kind))
        random.Random(0).shuffle(sources)
        for source in sources:
            if kind == "code":  # A module begins with prose, so its second half is taken.
                lines = source.read_text(encoding="utf-8").splitlines(keepends=True)
                yield "".join(lines[len(lines) // 2 :])
            elif source.messages and tokenizer.chat_template:
                yield tokenizer.apply_chat_template(list(source.messages), tokenize=False)
            else:
                yield source.text + "\n\n"


def paired_ratio(values: Sequence[ArrayLike], baselines: Sequence[ArrayLike]) -> Figures:
    """The ratio of means, as a geometric mean over kinds of text, with its 95% interval.

    Each kind has one value for each of its independent samples, which are resampled in pairs.
    """
    generator, ratios, resampled = np.random.default_rng(0), [], []
    for own, baseline in zip(map(np.asarray, values), map(np.asarray, baselines), strict=True):
        drawn = generator.integers(len(own), size=(RESAMPLES, len(own)))
        ratios.append(own.sum() / baseline.sum())
        resampled.append(own[drawn].sum(axis=1) / baseline[drawn].sum(axis=1))
    interval = np.quantile(np.exp(np.log(resampled).mean(axis=0)), [0.025, 0.975])
    return {"ratio": float(np.exp(np.log(ratios).mean())), "interval": interval.tolist()}
