"""The checks that every compile of a model runs before its artifact may be saved."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...runtime import HdccError, Model, load_whole
from ...runtime.verify.models import LiteralRun, known_logits
from ..graph.ops import Singles
from ..progress import track
from .native import Ids, NativeModel

AGREED_TOKENS = 12
TOKENS_AT_ONCE = 1024


class Distance(NamedTuple):
    kl: float
    agreement: float


class Reference:
    """What the floating model predicts on some passages."""

    def __init__(self, native: NativeModel, ids: Ids) -> None:
        self.ids, self.native, self._last = ids, native, native.last(ids)
        self._together = max(1, TOKENS_AT_ONCE // ids.shape[1])
        self._held: dict[int, Singles] = {}

    def _logs(self, row: int) -> Singles:
        """A passage's log-probabilities. Those of only a few passages are held at a time."""
        if row not in self._held:
            some = self.native.logits_from(self._last[row : row + self._together])
            self._held = dict(enumerate(map(_to_log_probabilities, some), row))
        return self._held[row]

    def by_passage(self, model: Model) -> NDArray[np.float64]:
        """A row for each passage, with its mean KL and its mean agreement."""
        found = []
        for row, ids in enumerate(track(self.ids, "Measuring")):
            wanted, logits = self._logs(row), model(ids)
            agreed = wanted.argmax(axis=1) == logits.argmax(axis=1)
            found.append((max(float(divergences(wanted, logits).mean()), 0.0), agreed.mean()))
        return np.array(found)

    def distance(self, model: Model) -> Distance:
        return Distance(*self.by_passage(model).mean(axis=0).tolist())

    def record(self, distance: Distance, calibrated_on_tokens: int) -> dict[str, Any]:
        return {
            "calibrated_on_tokens": calibrated_on_tokens,
            "kl": float(f"{distance.kl:.4g}"),
            "agreement": round(distance.agreement, 4),
            "kl_measured_on_tokens": self.ids.size,
        }

    def kl_from(self, last: Singles) -> float:
        """The KL of the first few passages, if these were the head's inputs."""
        found = enumerate(self.native.logits_from(last))
        return float(np.mean([divergences(self._logs(row), own).mean() for row, own in found]))

    def kl_of(self, row: int, change: Singles) -> float:
        """The KL that changing one passage's logits would cause."""
        return float(divergences(self._logs(row), self._logs(row) + change).mean())


def divergences(wanted: Singles, logits: Singles) -> Any:
    """Each row's KL, from log-probabilities to `logits`, which it overwrites.

    Each term of the sum is p (e^d - 1 - d), which is never negative, so that none cancels another.
    """
    gaps = np.minimum(_to_log_probabilities(logits) - wanted, 80)
    return np.einsum("tv,tv->t", np.exp(wanted), np.expm1(gaps) - gaps)


def _to_log_probabilities(logits: Singles) -> Singles:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def probe(path: Path, ids: Ids) -> tuple[dict[str, Any], str]:
    """Check that the engines agree, and that no logit depends on a later token.

    Gives that for the record, and the known answer. One engine is loaded at a time.
    """
    tokens = ids[0, :AGREED_TOKENS]
    literal = LiteralRun(load_whole(path, "literal", mapped=False), tokens)
    if difference := literal.differs(fast := load_whole(path, mapped=False)):
        raise HdccError(f"the engines disagree, which is a fault in hdcc: {difference}")
    half, stream = (len(tokens) + 1) // 2, fast.stream()
    one_by_one = np.concatenate([stream(tokens[i : i + 1]) for i in range(half)])
    for future in ids[0, half:], ids[-1, half:][::-1]:
        if fast(np.concatenate([tokens[:half], future]))[:half].tobytes() != one_by_one.tobytes():
            raise HdccError("a logit depends on later tokens, which is a fault in hdcc")
    return {"engines_agree_on_tokens": len(tokens), "causal_on_tokens": half}, known_logits(fast)
