"""Turns messages in OpenAI's shape into what a chat template can render."""

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

from ...errors import InputError
from ...text.messages import Message, Messages, checked_messages, plain_data, with_parts_joined
from .definitions import Tool
from .formats import CallFormat, Maybe, Parts, Slot
from .parameters import CLOSE, OPEN

Call = Mapping[str, Any]
"""A `name`, and `arguments` as a dict."""

INSTRUCTIONS = """\
You can call functions to help the user. These are the tools that you have:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
{example}

If no function is needed, or its result has already been given to you, answer in plain text."""
EXAMPLE = {"name": "function_name", "arguments": {"parameter_name": "value"}}
RESULT = "The function returned: {result}"
AFTER_RESULTS = "\nIf you need no other function, now answer me in plain text."
"""Without this, a small model makes the same call again. Given results in tags, it copies them."""


def normalised(given: Messages) -> list[Message]:
    """Messages as templates expect them: content is a string, and arguments are a dict."""
    messages = [with_parts_joined(message) for message in checked_messages(plain_data(given))]
    for index, message in enumerate(messages):
        if message["role"] == "developer":
            message["role"] = "system"
        if not isinstance(message.setdefault("content", ""), str):
            message["content"] = json.dumps(message["content"], ensure_ascii=False)
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list):
                raise InputError(f"the tool_calls of message {index} must be a list")
            message["tool_calls"] = [_normalised_call(call, f"message {index}") for call in calls]
    return list(_merged(_renumbered(messages), "system"))


def _normalised_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call in {where} has no name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError(f"the arguments of a tool call in {where} are not a JSON object")
    function = {"name": function["name"], "arguments": dict(arguments)}
    return {"id": call.get("id"), "type": "function", "function": function}


def _merged(messages: Iterable[Message], role: str) -> Iterator[Message]:
    """Neighbours that both have `role` become one message."""
    for has_role, run in groupby(messages, lambda message: message["role"] == role):
        if has_role:
            neighbours = list(run)
            yield neighbours[0] | {"content": "\n\n".join(each["content"] for each in neighbours)}
        else:
            yield from run


def _renumbered(messages: list[Message]) -> Iterator[Message]:
    """Each call's id becomes nine digits, which is the form that Mistral's templates demand.

    Results are put in the order of their calls, since most templates show no ids.
    """
    ids: dict[str, str] = {}
    count = 0
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        for message in group:
            for call in message.get("tool_calls", ()):
                count += 1
                given, call["id"] = call["id"], f"{count:09}"
                ids[str(given)] = call["id"]
            if are_results:
                message["tool_call_id"] = ids.get(str(message.get("tool_call_id")), f"{count:09}")
        yield from sorted(group, key=itemgetter("tool_call_id")) if are_results else group


def with_single_calls(messages: list[Message]) -> list[Message]:
    """For a template that takes one call in a message. Each later call follows a result."""
    adapted: list[Message] = []
    later: deque[Message] = deque()
    for message in messages:
        if message["role"] == "tool":
            adapted += [message, later.popleft()] if later else [message]
            continue
        singles = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        adapted += [*later, singles[0] if singles else message]
        later = deque(singles[1:])
    return [*adapted, *later]


def with_plain_calls(
    messages: list[Message], tools: Iterable[Tool], form: CallFormat
) -> list[Message]:
    """For a template that knows nothing of tools: they are described in the system message.

    Earlier calls become the assistant's text, and their results the user's.
    """
    plain = [_as_plain_turn(message, form) for message in messages]
    for turn, (message, following) in zip(plain, pairwise([*messages, {}]), strict=True):
        if message["role"] == "tool" and following.get("role") != "tool":
            turn["content"] += AFTER_RESULTS
    if any(message["role"] == "tool" for message in messages):
        plain = list(_merged(plain, "user"))
    if offered := [tool.for_template() for tool in tools]:
        listed = json.dumps(offered, ensure_ascii=False)
        instructions = INSTRUCTIONS.format(tools=listed, example=_written([EXAMPLE], form))
        plain.insert(int(plain[0]["role"] == "system"), {"role": "system", "content": instructions})
    return list(_merged(plain, "system"))


def with_written_calls(messages: list[Message], form: CallFormat) -> list[Message]:
    """For a template that lists the tools, but would drop an earlier call."""
    return [_as_plain_turn(own, form) if "tool_calls" in own else own for own in messages]


def _as_plain_turn(message: Message, form: CallFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": RESULT.format(result=message["content"])}
    if "tool_calls" not in message:
        return message
    calls = _written([call["function"] for call in message["tool_calls"]], form)
    return {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip()}


def _written(calls: Sequence[Call], form: CallFormat) -> str:
    each = [_filled(form.spelled_call, call) for call in calls]
    return _filled(form.begin, {}) + _filled(form.between, {}).join(each) + _filled(form.end, {})


def _filled(parts: Parts, call: Call) -> str:
    text = ""
    for part in parts:
        if isinstance(part, str):
            text += part
        elif isinstance(part, Maybe):
            text += "" if Slot.ID in part.parts else _filled(part.parts, call)
        elif part is Slot.NAME:
            text += call["name"]
        elif part is Slot.ARGUMENTS:
            text += json.dumps(call["arguments"], ensure_ascii=False)
        else:
            for key, value in call["arguments"].items():
                bare = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                text += f"{OPEN}{key}>\n{bare}\n{CLOSE}\n"
    return text


def without_system_role(messages: list[Message]) -> list[Message]:
    """For a template that refuses a system message: the user says it instead."""
    turns = [each | {"role": "user"} if each["role"] == "system" else each for each in messages]
    return list(_merged(turns, "user"))
