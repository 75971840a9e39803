"""Replaying a receipt: its reply's logits come at the speed of prefill, and are sampled again."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import HdccError
from ..feeds import Logits, Tokens, as_tokens
from .generation import RECEIPT_VERSION, Generation
from .request import Request

if TYPE_CHECKING:
    from ..model import Model

LOGITS_AT_ONCE = 192
FIELDS = {
    "model": str,
    "request": dict,
    "seed": int,
    "tokens": list,
    "text": str,
    "finish_reason": str,
    "logits_sha256": str,
}


def replay(model: "Model", receipt: Mapping[str, Any]) -> str | None:
    """The first way in which the receipt differs from what the model writes, if there is one."""
    request, tokens = _read(model, receipt)
    generation, cancelled = Generation(model, request), receipt["finish_reason"] == "cancelled"
    if not request.max_tokens:
        generation.end("length")
    rows = _logits(model, request.prompt, tokens[: max(request.max_tokens - 1, 0)])
    for index, claimed in enumerate([*tokens.tolist(), *[None] * (not cancelled)]):
        written = None if generation.finish_reason else generation.take(next(rows)).token
        if written != claimed:
            return (
                f"token {index} of the reply differs: the receipt has {_named(model, claimed)}, "
                f"and the model writes {_named(model, written)}"
            )
    if not generation.finish_reason:
        generation.end("cancelled")
    again = generation.receipt()
    for field in "text", "finish_reason", "logits_sha256":
        if again[field] != receipt[field]:
            return f"every token agrees, but the receipt's {field} does not"
    return None


def _read(model: "Model", receipt: Mapping[str, Any]) -> tuple[Request, Tokens]:
    if not isinstance(receipt, Mapping) or "version" not in receipt:
        raise HdccError("this is not a receipt: it has no version")
    if receipt["version"] != RECEIPT_VERSION:
        raise HdccError(f"the receipt is of version {receipt['version']!r:.20}: upgrade hdcc")
    for field, kind in FIELDS.items():
        if not isinstance(receipt.get(field), kind):
            raise HdccError(f"the receipt's {field} is missing, or is of the wrong type")
    if receipt["model"] != model.digest:
        raise HdccError(
            f"the receipt is from the model {receipt['model']:.16}, and this is {model.digest:.16}"
        )
    try:
        asked = dict(receipt["request"])
        asked["logit_bias"] = {
            int(token): -math.inf if bias is None else bias
            for token, bias in asked.get("logit_bias", {}).items()
        }
        request = Request.of(model, **asked, seed=receipt["seed"], receipt=True)
        return request, as_tokens(receipt["tokens"], model.vocabulary).ravel()
    except (AttributeError, TypeError, ValueError) as error:
        raise HdccError(f"the receipt cannot be replayed: {error}") from None


def _logits(model: "Model", prompt: Tokens, reply: Tokens) -> Iterator[Logits]:
    stream = model.stream()
    yield stream(prompt, last=True)
    for start in range(0, len(reply), LOGITS_AT_ONCE):
        yield from stream(reply[start : start + LOGITS_AT_ONCE])


def _named(model: "Model", token: int | None) -> str:
    if token is None:
        return "no more"
    return f"{token} ({model.decode([token])!r})" if model.file.packed_tokenizer else str(token)
