"""JSON schemas, regular expressions and grammars, as masks of tokens. llguidance does the work."""

import json
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from ..errors import HdccError

if TYPE_CHECKING:
    from ..model import Model

MAX_GRAMMAR_SIZE = 1 << 18
"""In characters, of a schema as JSON, a regular expression or a grammar."""
KEPT_GRAMMARS = 16
SPARE_END = "<|end of the grammar|>"
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""One line, as `json.dumps` writes it. Given free white space, a model may write nothing else."""
LIMITS = LLParserLimits(verbose_errors=False)
"""llguidance's own limits on work. A verbose error would quote the reply."""

_compilers: "WeakKeyDictionary[Model, Callable[[str], LLMatcher]]" = WeakKeyDictionary()
_starting = threading.Lock()


def grammar_of(
    schema: Mapping[str, Any] | bool | None = None,
    regex: str | None = None,
    grammar: str | None = None,
) -> str:
    """llguidance's form of the one that is given. A grammar is in Lark, GBNF or that form."""
    kinds = {"schema": schema, "regex": regex, "grammar": grammar}
    given = [kind for kind, value in kinds.items() if value is not None]
    if len(given) != 1:
        raise HdccError(f"give one of a schema, a regex and a grammar, not {' and '.join(given)}")
    try:
        if schema is not None:
            if not isinstance(schema, Mapping | bool):
                raise TypeError(f"it must be a JSON object, not {type(schema).__name__}")
            text = _bounded(json.dumps({} if schema is True else schema, allow_nan=False))
            return LLMatcher.grammar_from_json_schema(text, defaults=JSON_LAYOUT)
        if regex is not None:
            return LLMatcher.grammar_from_regex(_bounded(regex))
        text = _bounded(grammar)
        return text if text.lstrip().startswith("{") else grammar_from("grammar", text)
    except (TypeError, ValueError, RecursionError) as error:
        raise HdccError(f"the {given[0]} cannot be used: {error}") from None


def _bounded(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"it must be a string, not {type(text).__name__}")
    if len(text) > MAX_GRAMMAR_SIZE:
        raise ValueError(f"it has {len(text):,} characters, and the limit is {MAX_GRAMMAR_SIZE:,}")
    return text


def compiled(model: "Model", grammar: str) -> LLMatcher:
    """A matcher at the grammar's start. It is shared, so only its copies may take tokens."""
    with _starting:
        if model not in _compilers:
            _compilers[model] = lru_cache(KEPT_GRAMMARS)(partial(_compile, _token_trie(model)))
    return _compilers[model](grammar)


def _token_trie(model: "Model") -> LLTokenizer:
    tokenizer, ends = model.text.tokenizer, model.text.stop_tokens
    if not ends:  # llguidance needs an end token, so it gets one that stands for no text.
        tokenizer = deepcopy(tokenizer)
        tokenizer.add_special_tokens([SPARE_END])
        ends = [tokenizer.get_vocab()[SPARE_END]]
    size = max(model.vocabulary, tokenizer.get_vocab_size())
    try:
        return LLTokenizer(tokenizer.to_str(), size, ends)
    except ValueError as error:
        raise HdccError(f"this model's tokenizer cannot follow a grammar: {error}") from None


def _compile(tokens: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokens, grammar, log_level=0, limits=LIMITS)
    # This can be slow, and here no other reply waits for it.
    if len(matcher.compute_ff_bytes()) > MAX_GRAMMAR_SIZE:
        raise HdccError(f"the grammar forces a text of over {MAX_GRAMMAR_SIZE:,} bytes")
    if matcher.is_error():
        raise HdccError(f"the schema or grammar cannot be used: {matcher.get_error()[:500]}")
    return matcher


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, start: LLMatcher, vocabulary: int) -> None:
        self._matcher, self._words = start.deep_copy(), -(-vocabulary // 32)

    def mask(self) -> NDArray[np.uint32]:
        """Bit `t % 32` of word `t // 32` is set if token `t` may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32, self._words)
        self._check()
        return mask

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def take(self, token: int) -> bool:
        """Returns whether nothing can follow it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise HdccError(f"the reply cannot go on within its grammar: {cause}")
