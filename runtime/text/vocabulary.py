"""From text to tokens and back, with what a model's file holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from tokenizers import Tokenizer

from ..errors import ArtifactError, ContextError, HdccError, InputError
from ..feeds import Tokens
from ..format.model_file import ModelFile
from ..format.tokens import blaming_the_tokenizer
from .control import ControlTokens
from .detokenizer import Detokenizer
from .messages import Messages, check_unicode, checked_messages, plain_data
from .prompt import ChatTemplate

CHUNK = 1 << 15
"""A longer text is first counted in chunks of so many characters, since tokenizing all of it
would take over 200 bytes of memory for each."""
CUT_TOKENS = 128
"""More than the tokens that cutting a text in two can add."""
ALWAYS_TOKENIZED = 1 << 20
"""Characters that are tokenized if they give few tokens, as those that a vocabulary lacks do."""
ALWAYS_READ = 1 << 24
"""Characters that are taken whatever the context, since a template may drop most of them."""
ALWAYS_RENDERED = 10_000
"""Likewise, messages, or typed control tokens."""
SAMPLING_KEYS = frozenset(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
RESERVED_VARIABLES = frozenset(
    ["messages", *(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))]
)


class Text:
    """A model's tokenizer, chat templates and stop tokens. It is safe to share between threads."""

    def __init__(
        self,
        read_tokenizer: Callable[[], Tokenizer] | None,
        record: Mapping[str, Any],
        read_token_bytes: Callable[[], list[bytes]] = list,
    ) -> None:
        self._read_tokenizer, self._read_token_bytes = read_tokenizer, read_token_bytes
        self.template: str | None = _entry(record, "chat_template", str | None, None)
        self.tool_template: str | None = _entry(record, "tool_template", str | None, None)
        self.stop_tokens: list[int] = _entry(record, "stop_tokens", list, [])
        self.special_tokens: dict[str, str] = _entry(record, "special_tokens", dict, {})
        self.sampling: dict[str, Any] = _entry(record, "sampling", dict, {})
        """The settings that the model's author gave for sampling."""
        self._split_special: bool = _entry(record, "split_special_tokens", bool, False)
        if (
            not all(isinstance(token, int) for token in self.stop_tokens)
            or not all(isinstance(name, str) for name in self.special_tokens.values())
            or not all(isinstance(value, int | float) for value in self.sampling.values())
            or not self.sampling.keys() <= SAMPLING_KEYS
        ):
            raise ArtifactError("malformed: the record's special tokens or sampling settings")
        self._templates: dict[str, ChatTemplate] = {}

    @classmethod
    def of(cls, file: ModelFile) -> "Text":
        tokens, vocabulary = file.tokens, file.vocabulary
        read = partial(tokens.unpack_tokenizer, vocabulary) if tokens.tokenizer else None
        return cls(read, file.record, partial(tokens.unpack_bytes, vocabulary))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._read_tokenizer is None:
            raise HdccError("this model was compiled with no tokenizer, so it takes only token ids")
        tokenizer = self._read_tokenizer()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self._split_special
        return tokenizer

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes that each token stands for."""
        return self._read_token_bytes()

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """The tokens that the tokenizer calls special. Qwen's `<think>` is not one of them."""
        named = set(self.special_tokens.values())
        added = self.tokenizer.get_added_tokens_decoder()
        return frozenset(n for n, token in added.items() if token.special or token.content in named)

    @cached_property
    def control(self) -> ControlTokens:
        templates = f"{self.template or ''}\n{self.tool_template or ''}"
        named = set(self.special_tokens.values())
        # Threads that race to make it must all get the same one, since it holds the secret marks.
        made = ControlTokens(self.tokenizer, templates, named, self.stop_tokens)
        kept: ControlTokens = vars(self).setdefault("control", made)
        return kept

    def most_characters(self, limit: int) -> int:
        """The length past which an input is refused unread, for a context of `limit` tokens."""
        return max(ALWAYS_READ, limit * self._longest_token)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.token_bytes), default=1)

    def encode(self, text: str, with_start: bool = True, limit: int | None = None) -> list[int]:
        """The tokens of a raw prompt, in which special tokens are special, as in AutoTokenizer.

        A text of far more than `limit` tokens raises ContextError before all of it is tokenized.
        """
        if not isinstance(text, str):
            raise InputError(f"the text must be a string, not {type(text).__name__}")
        self._check_characters(len(text), limit)
        self._check_tokens(check_unicode(text), limit)
        return self._ids(text, with_start)

    def encode_chat(
        self,
        messages: Messages,
        /,
        *,
        limit: int | None = None,
        parse_special: bool = False,
        **options: Any,
    ) -> list[int]:
        """The tokens of a conversation. Only the template makes control tokens.

        With `parse_special`, those that the caller's strings spell out are control tokens too.
        The options are `tools`, `continue_final_message`, `add_generation_prompt` and any
        variables of the template. `limit` is as for `encode`.
        """
        marked = self._prompt(messages, limit, parse_special, **options)
        text = self.control.without_marks(marked)
        self._check_tokens(check_unicode(text), limit)
        if parse_special:
            return self._ids(text, with_start=False)
        with blaming_the_tokenizer("encode this text"):
            return self.control.encode(marked)

    def render_chat(
        self,
        messages: Messages,
        /,
        *,
        limit: int | None = None,
        parse_special: bool = True,
        **options: Any,
    ) -> str:
        """The text of a conversation, in which a typed special token looks like the template's."""
        return self.control.without_marks(self._prompt(messages, limit, parse_special, **options))

    def encode_chats(self, chats: Sequence[Messages]) -> list[list[int]]:
        return [self.encode_chat(messages) for messages in chats]

    def _prompt(
        self,
        messages: Messages,
        limit: int | None,
        parse_special: bool,
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        source = (tools is not None and self.tool_template) or self.need_template()
        if taken := variables.keys() & (RESERVED_VARIABLES | self.special_tokens.keys()):
            raise InputError(f"a template variable cannot replace `{min(taken)}`")
        reply = add_generation_prompt and not continue_final_message
        variables |= {"tools": tools, "add_generation_prompt": reply}
        given, variables = self._checked_data(messages, variables, limit)
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self.special_tokens, self.control)
        return self._templates[source].prompt(
            checked_messages(given), variables, continue_final_message, parse_special
        )

    def _checked_data(
        self, messages: Messages, variables: dict[str, Any], limit: int | None
    ) -> Any:
        """Copies of both. It stops as soon as they are too large to be worth rendering."""
        if limit is None:
            return plain_data([messages, variables], check_unicode)
        most, characters, typed = max(limit, ALWAYS_RENDERED), 0, 0
        if isinstance(messages, list | tuple) and len(messages) > most:
            raise _too_long(f"{len(messages):,} messages", limit)

        def counted(text: str) -> str:
            nonlocal characters, typed
            characters += len(text) + 1
            self._check_characters(characters, limit)
            typed += self.control.count(text, most + 1)
            if typed > most:
                raise _too_long(f"over {most:,} special tokens", limit)
            return check_unicode(text)

        return plain_data([messages, variables], counted)

    def _ids(self, text: str, with_start: bool) -> list[int]:
        tokenizer = self.tokenizer
        with blaming_the_tokenizer("encode this text"):
            return list(tokenizer.encode(text, add_special_tokens=with_start).ids)

    def _check_characters(self, count: int, limit: int | None) -> None:
        if limit is not None and count > ALWAYS_READ and count > self.most_characters(limit):
            raise _too_long(f"over {self.most_characters(limit):,} characters", limit)

    def _check_tokens(self, text: str, limit: int | None) -> None:
        if limit is None or len(text) <= CHUNK:
            return
        if len(text) > ALWAYS_TOKENIZED and len(text) > limit * self._longest_token:
            raise _too_long(f"{len(text):,} characters", limit)
        at_least = 0
        for start in range(0, len(text), CHUNK):
            at_least += max(len(self._ids(text[start : start + CHUNK], False)) - CUT_TOKENS, 0)
            if at_least > limit:
                raise _too_long(f"at least {at_least} tokens", limit)

    def need_template(self) -> str:
        if self.template is None:
            raise HdccError("this model has no chat template: use an instruction model for a chat")
        return self.template

    def is_opened(self, text: str) -> bool:
        """Whether the text begins by spelling out the BOS token."""
        return bool(start := self.special_tokens.get("bos_token")) and text.startswith(str(start))

    def decode(self, tokens: Sequence[int]) -> str:
        tokenizer = self.tokenizer
        with blaming_the_tokenizer("decode these tokens"):
            return str(tokenizer.decode(tokens, skip_special_tokens=False))

    def detokenizer(self, after: Sequence[int] | Tokens = ()) -> Detokenizer:
        """Gives the text of tokens as they come, as it reads following the tokens `after`."""
        return Detokenizer(self.decode, after)

    def pieces(
        self, tokens: Iterable[int], after: Sequence[int] = (), seen: Callable[[int], object] = int
    ) -> Iterator[str]:
        """The text of `tokens` as they come, in whole characters. `seen` is given each token."""
        detokenizer = self.detokenizer(after)
        for token in tokens:
            seen(token)
            if piece := detokenizer.push(token):
                yield piece
        if piece := detokenizer.flush():
            yield piece


def _entry(record: Mapping[str, Any], key: str, kind: Any, default: Any) -> Any:
    if not isinstance(value := record.get(key, default), kind):
        raise ArtifactError(f"malformed: the record's `{key}` is of the wrong type")
    return value


def _too_long(amount: str, limit: int) -> ContextError:
    return ContextError(f"{amount} do not fit in the model's context of {limit}")
