"""Prepares the assistant's next turn: its prompt, its grammar and the parser of its reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...errors import ContextError, HdccError, InputError
from ...text.messages import Message, Messages
from ..constraints import grammar_of
from .conversation import (
    normalised,
    with_plain_calls,
    with_single_calls,
    with_written_calls,
    without_system_role,
)
from .definitions import Tool, read_tools
from .formats import ReasoningFormat, call_format, reasoning_format
from .grammar import reply_grammar
from .parser import ReplyParser
from .reply import ReplyShape

if TYPE_CHECKING:
    from ...model import Model

PROMPT_TAIL = 16
"""The last tokens of a prompt, which are enough to spell a marker and the whitespace after it."""


@dataclass(frozen=True)
class Turn:
    prompt: list[int]
    grammar: str | None
    shape: ReplyShape

    def parser(self) -> ReplyParser:
        return ReplyParser(self.shape)


def prepare_turn(
    model: "Model",
    messages: Messages,
    tools: Sequence[Mapping[str, Any]] | None = None,
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    schema: Any = None,
    regex: str | None = None,
    grammar: str | None = None,
    reasoning_budget: int | None = None,
    **template_options: Any,
) -> Turn:
    """`messages` and `tools` have the shapes of OpenAI's chat completions.

    `tool_choice` is "auto", "none", "required" or `{"name": ...}`. A `schema`, `regex` or `grammar`
    constrains the content alone: the model may still reason first, or call a tool instead.
    `reasoning_budget` is the number of tokens after which any reasoning is made to end.
    """
    if reasoning_budget is not None and reasoning_budget < 1:
        raise InputError(f"the budget for reasoning must be at least 1, not {reasoning_budget}")
    offered = {} if tool_choice == "none" else read_tools(tools or [])
    callable_tools = _chosen(offered, tool_choice)
    constrained = (schema, regex, grammar) != (None, None, None)
    answer = grammar_of(schema=schema, regex=regex, grammar=grammar) if constrained else None

    text = model.text
    template = (offered and text.tool_template) or text.need_template()
    calls, conversation = call_format(template), normalised(messages)
    if calls.sign and re.search(r"\btools\b", template):
        adapted = conversation if calls.parallel else with_single_calls(conversation)
        if "tool_calls" not in template:
            adapted = with_written_calls(adapted, calls)
        if calls.drops_system and adapted[-1]["role"] == "tool":
            adapted = without_system_role(adapted)
        template_options["tools"] = [tool.for_template() for tool in offered.values()] or None
    else:
        adapted = with_plain_calls(conversation, offered.values(), calls)
    prompt = _encode(model, adapted, template_options)

    continued = template_options.get("continue_final_message")
    written = conversation[-1]["content"] if continued else ""
    reasoning, is_open = _reasoning(
        template, conversation, text.decode(prompt[-PROMPT_TAIL:]), written
    )
    is_limited = reasoning and reasoning_budget and reasoning_budget < model.context
    shape = ReplyShape(
        calls,
        callable_tools,
        forced=tool_choice not in ("auto", "none"),
        parallel=parallel_tool_calls and not isinstance(tool_choice, Mapping),
        reasoning=reasoning,
        reasoning_is_open=is_open,
        reasoning_budget=reasoning_budget if is_limited else None,
        answer=answer,
    )
    return Turn(prompt, reply_grammar(shape, lambda marker: _special_token(model, marker)), shape)


def _chosen(offered: dict[str, Tool], choice: str | Mapping[str, Any]) -> dict[str, Tool]:
    if isinstance(choice, Mapping):
        name = choice.get("name")
        if not isinstance(name, str) or name not in offered:
            raise InputError(f"tool_choice names {name!r}, which is not one of the tools")
        return {name: offered[name]}
    if choice not in ("auto", "none", "required"):
        raise InputError('tool_choice must be "auto", "none", "required" or {"name": ...}')
    if choice == "required" and not offered:
        raise InputError("tool_choice requires a call, but there are no tools")
    return offered


def _encode(model: "Model", messages: list[Message], options: Mapping[str, Any]) -> list[int]:
    try:
        return model.encode_chat(messages, **options)
    except HdccError as error:
        if isinstance(error, ContextError) or all(each["role"] != "system" for each in messages):
            raise
    return model.encode_chat(without_system_role(messages), **options)


def _reasoning(
    template: str, messages: list[Message], prompt_tail: str, written: str
) -> tuple[ReasoningFormat | None, bool]:
    """The format in which the reply may reason, and whether the prompt has begun to.

    `written` is the start of the reply, where the caller gave one.
    """
    # Some models are told their markers by the system message, and their template has none.
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    form = reasoning_format([template, *instructions])
    if form is None:
        return None, False
    tail = prompt_tail.rstrip()
    if tail.endswith(form.begin) or written.rfind(form.begin) > written.rfind(form.end):
        return form, True
    return (None if written or tail.endswith(form.end) else form), False


def _special_token(model: "Model", marker: str) -> int | None:
    """To llguidance, an added token in angle brackets is special, whatever the tokenizer says."""
    tokenizer = model.text.tokenizer
    token: int | None = tokenizer.token_to_id(marker)
    is_bracketed = marker.startswith("<") and marker.endswith(">")
    if token is None or token in model.text.special_ids:
        return token
    return token if is_bracketed and token in tokenizer.get_added_tokens_decoder() else None
