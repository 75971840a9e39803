"""How each family of models writes its tool calls and its reasoning. A new format is a row.

A row spells a call as a sequence of parts, from which come the parser, the grammar and the text of
an earlier call. A part is a marker, a `Slot`, whitespace, or `Maybe` some parts. The parser takes
any whitespace before any part, and the grammar allows a little where the row has some.
"""

# ruff: noqa: RUF001

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto


class Slot(Enum):
    NAME = auto()
    ID = auto()
    """A name that the model gives to the call. It is dropped."""
    ARGUMENTS = auto()
    """The arguments, as a JSON object."""
    OBJECT = auto()
    """The name and the arguments together, as a JSON object."""
    PARAMETERS = auto()
    """The arguments as `<parameter=key>` elements."""
    FIELDS = auto()
    """The arguments in Gemma's notation."""
    KEYWORDS = auto()
    """The arguments as in a call in Python."""


class Maybe:
    def __init__(self, *parts: "Part") -> None:
        self.parts = parts


Part = str | Slot | Maybe
Parts = tuple[Part, ...]


@dataclass(frozen=True)
class CallFormat:
    name: str
    sign: str
    """Text that the chat templates of this format hold, and those of later rows do not."""
    call: Parts
    begin: Parts = ()
    """What comes before the first call of a reply."""
    between: Parts = ()
    end: Parts = ()
    exact: Parts = ()
    """The call as a grammar spells it, where `call` has a notation that no schema can check."""
    answer: str = ""
    """If a reply is a series of messages on channels, the header of the one that answers."""
    arguments_key: str = "arguments"
    padded: bool = False
    """Whether the whitespace between content and a call belongs to the format."""
    parallel: bool = True
    """Whether one message can hold several calls."""
    drops_system: bool = False
    """Whether the templates leave the system message out when a tool's result comes last."""
    ends_reasoning: bool = False
    """Whether these models may begin a call without closing their reasoning."""

    @property
    def openers(self) -> list[str]:
        """The texts that can begin the calls. A `{` counts only at the start of a reply."""
        found = []
        for part in self.begin + self.call:
            first = part.parts[0] if isinstance(part, Maybe) else part
            found.append(first if isinstance(first, str) else "{")
            if not isinstance(part, Maybe):
                break
        return found

    @property
    def spelled_call(self) -> Parts:
        """`call`, with any `Slot.OBJECT` laid out in the order that the models are trained on."""
        name = '"name"', ":", " ", '"', Slot.NAME, '"'
        arguments = f'"{self.arguments_key}"', ":", " ", Slot.ARGUMENTS
        spelled = "{", *name, ",", " ", *arguments, "}"
        call = self.exact or self.call
        return tuple(p for part in call for p in (spelled if part is Slot.OBJECT else [part]))


# fmt: off
CALL_FORMATS = (
    CallFormat(
        "qwen-xml", "<parameter=",
        call=(Maybe("<tool_call>", "\n"), "<function=", Slot.NAME, ">", "\n", Slot.PARAMETERS,
              "</function>", "\n", "</tool_call>"),
        between=("\n",), padded=True, ends_reasoning=True,
    ),
    CallFormat(
        "hermes", "<tool_call>",
        call=("<tool_call>", "\n", Slot.OBJECT, "\n", "</tool_call>"),
        between=("\n",), padded=True,
    ),
    CallFormat(
        "mistral", "[ARGS]",
        call=("[TOOL_CALLS]", Slot.NAME, Maybe("[CALL_ID]", Slot.ID), "[ARGS]", Slot.ARGUMENTS),
    ),
    CallFormat(
        "mistral-list", "[TOOL_CALLS]",
        begin=("[TOOL_CALLS]", " ", "["), call=(Slot.OBJECT,), between=(",", " "), end=("]",),
        drops_system=True,
    ),
    CallFormat(
        "deepseek", "<｜tool▁calls▁begin｜>",
        begin=("<｜tool▁calls▁begin｜>",),
        call=("<｜tool▁call▁begin｜>", "function", "<｜tool▁sep｜>", Slot.NAME, "\n",
              "```json", "\n", Slot.ARGUMENTS, "\n", "```", "<｜tool▁call▁end｜>"),
        between=("\n",), end=("<｜tool▁calls▁end｜>",),
    ),
    CallFormat(
        "llama", "ipython",
        call=(Maybe("<|python_tag|>"), Slot.OBJECT), end=(Maybe(";"),),
        arguments_key="parameters", parallel=False,
    ),
    CallFormat(
        "granite-3", "<|tool_call|>",
        begin=("<|tool_call|>", " ", "["), call=(Slot.OBJECT,), between=(",", " "), end=("]",),
    ),
    CallFormat(
        "lfm", "List of tool",
        begin=("<|tool_call_start|>", "["), between=(",", " "), end=("]", "<|tool_call_end|>"),
        call=(Maybe(Slot.OBJECT), Maybe(Slot.NAME, Slot.KEYWORDS)), exact=(Slot.OBJECT,),
    ),
    CallFormat(
        "gemma", "<|tool_call>",
        call=("<|tool_call>", "call:", Slot.NAME, Slot.FIELDS, "<tool_call|>"),
        exact=("<|tool_call>", "call:", Slot.NAME, Slot.ARGUMENTS, "<tool_call|>"),
    ),
    CallFormat(
        "harmony", "<|channel|>",
        call=("<|channel|>commentary to=functions.", Slot.NAME, " <|constrain|>json<|message|>",
              Slot.ARGUMENTS),
        answer="<|channel|>final<|message|>", parallel=False,
    ),
    # This is what SmolLM2 was trained on. It serves every template that has no format of its own.
    CallFormat(
        "list", "",
        begin=("<tool_call>", Maybe("["), "\n"), call=(Slot.OBJECT,), between=(",", "\n"),
        end=("\n", Maybe("]"), "</tool_call>"), padded=True,
    ),
)
# fmt: on


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str
    end: str
    label: str = ""
    """A word that follows `begin`, and is no part of the reasoning."""
    then: str = ""
    """What must follow `end`."""


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|channel>", "<channel|>", label="thought"),
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", then="<|start|>assistant"),
)


def call_format(template: str) -> CallFormat:
    return next(row for row in CALL_FORMATS if row.sign in template)


def reasoning_format(texts: Iterable[str]) -> ReasoningFormat | None:
    """The first format that one of `texts` mentions."""
    for text in texts:
        for row in REASONING_FORMATS:
            if row.begin in text or (row.end in text and not row.then):
                return row
    return None
