"""What is asked of a model. With the model's file, it decides the whole reply."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import ArrayLike

from ..errors import HdccError
from ..feeds import Sampling, Tokens, as_tokens
from ..model_stream import as_sequence, check_room

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from ..model import Model

MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1024
MAX_ALTERNATIVES = 20

Stop = str | Iterable[int | str] | None


@dataclass(frozen=True, eq=False)
class Request:
    """Make one with `Request.of`, which checks it. It can be submitted any number of times."""

    prompt: Tokens
    max_tokens: int
    settings: Mapping[str, Any]
    """Those of sampling, as they were given."""
    sampling: Sampling
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    grammar: str | None
    matcher: "LLMatcher | None"
    starts_text: bool
    logprobs: int | None
    receipt: bool

    @classmethod
    def of(
        cls,
        model: "Model",
        prompt: ArrayLike,
        max_tokens: int | None = None,
        *,
        stop: Stop = None,
        stop_tokens: Iterable[int] | None = None,
        schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        starts_text: bool = False,
        logprobs: int | None = None,
        receipt: bool = False,
        **settings: Any,
    ) -> Self:
        """`settings` are those of `Sampling.of`. With no `max_tokens`, the context is the limit.

        `stop` holds strings, which end the reply as well as the model's stop tokens do, or token
        ids, which replace those as `stop_tokens` does. `starts_text` says that the reply is a text
        of its own, as in a chat, so that a SentencePiece token's leading space is no part of it.
        `logprobs` asks for each token's log-probability, and for so many of the likeliest others.
        """
        ids = as_sequence(prompt, model.vocabulary).copy()
        ids.flags.writeable = False
        check_room(model, 0, len(ids))
        if max_tokens is None:
            max_tokens = max(model.context - len(ids), 1)
        elif not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise HdccError(f"the number of tokens to write must be 0 or more, not {max_tokens}")
        check_room(model, len(ids), max_tokens)
        if logprobs is not None and logprobs not in range(MAX_ALTERNATIVES + 1):
            raise HdccError(f"logprobs is from 0 to {MAX_ALTERNATIVES}, not {logprobs}")

        settings = {name: value for name, value in settings.items() if value is not None}
        sampling = Sampling.of(**settings)
        if bias := settings.get("logit_bias"):
            settings["logit_bias"] = dict(bias)
            as_tokens(list(bias), model.vocabulary)

        strings, listed = _stops(stop)
        if strings:
            _ = model.text.tokenizer  # A model with none is refused now, and not in the reply.
        if stop_tokens is not None:
            listed = [*(listed or ()), *stop_tokens]
        ends = frozenset(map(int, model.text.stop_tokens if listed is None else listed))

        matcher = None
        if any(given is not None for given in (schema, regex, grammar)):
            from .constraints import compiled, grammar_of

            matcher = compiled(model, grammar := grammar_of(schema, regex, grammar))
            ends |= {*model.text.stop_tokens}  # These are how a model leaves a grammar.
        return cls(
            prompt=ids,
            max_tokens=int(max_tokens),
            settings=settings,
            sampling=sampling,
            stop_tokens=ends,
            stop_strings=strings,
            grammar=grammar,
            matcher=matcher,
            starts_text=starts_text,
            logprobs=None if logprobs is None else int(logprobs),
            receipt=receipt,
        )

    def with_seed(self, seed: int) -> Self:
        settings = {**self.settings, "seed": seed}
        return replace(self, settings=settings, sampling=Sampling.of(**settings))


def _stops(stop: Stop) -> tuple[tuple[str, ...], list[int] | None]:
    """The strings, and the ids, which are None if the model's own are to stay."""
    if stop is None:
        return (), None
    given: list[Any] = (
        [*stop] if isinstance(stop, Iterable) and not isinstance(stop, str | bytes) else [stop]
    )
    strings = tuple(each for each in given if isinstance(each, str))
    ids = [int(each) for each in given if isinstance(each, Integral)]
    if len(strings) + len(ids) != len(given):
        raise HdccError("a stop is a string or a token id")
    if len(strings) > MAX_STOP_STRINGS:
        raise HdccError(f"there may be {MAX_STOP_STRINGS} stop strings, not {len(strings)}")
    for string in strings:
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise HdccError(
                f"a stop string has 1 to {MAX_STOP_LENGTH} characters, not {len(string)}"
            )
        try:
            string.encode()
        except UnicodeEncodeError:
            raise HdccError("a stop string is not valid Unicode") from None
    return strings, None if strings and not ids else ids
