"""The checks that every compile of a model runs before its artifact may be saved."""

from typing import Any, NamedTuple

import numpy as np

from ...runtime import HdccError, Model, load
from ...runtime.verify.models import LiteralRun
from ..precision.rotation import Singles
from .native import Ids, NativeModel

AGREED_TOKENS = 12


class Distance(NamedTuple):
    kl: float
    agreement: float


class Reference:
    """What the floating model predicts on some passages."""

    def __init__(self, native: NativeModel, ids: Ids) -> None:
        self.ids, self._logs = ids, native.logits(ids)
        for logits in self._logs:
            _to_log_probabilities(logits)

    def distance(self, model: Model) -> Distance:
        """The means over every position."""
        kls, agreed = [], []
        for ids, wanted in zip(self.ids, self._logs, strict=True):
            found = model(ids)
            kls.append(divergences(wanted, found))
            agreed.append(wanted.argmax(axis=1) == found.argmax(axis=1))
        return Distance(max(float(np.mean(kls)), 0.0), float(np.mean(agreed)))

    def error_with(self, row: int, change: Singles) -> float:
        """The KL that changing one passage's logits would cause."""
        return float(divergences(self._logs[row], self._logs[row] + change).mean())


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


def probe(data: bytes, fast: Model, ids: Ids) -> dict[str, Any]:
    """Check that the engines agree, and that no logit depends on a later token."""
    tokens = ids[0, :AGREED_TOKENS]
    if difference := LiteralRun(load(data, "literal"), tokens).differs(fast):
        raise HdccError(f"the engines disagree, which is a fault in hdcc: {difference}")
    half, stream = (len(tokens) + 1) // 2, fast.stream()
    one_by_one = np.concatenate([stream(tokens[i : i + 1]) for i in range(half)])
    for future in ids[0, half:], ids[-1, half:][::-1]:
        if fast(np.concatenate([tokens[:half], future]))[:half].tobytes() != one_by_one.tobytes():
            raise HdccError("a logit depends on later tokens, which is a fault in hdcc")
    return {"engines_agree_on_tokens": len(tokens), "causal_on_tokens": half}
