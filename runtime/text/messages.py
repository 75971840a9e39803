"""What a caller gives a chat template, checked and turned into plain JSON data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
MOST_NESTING = 100
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


def plain_data(value: Any, text: Callable[[str], str] = str, depth: int = 0) -> Any:
    """A copy made of JSON's types, in which `text` has been applied to each string and key."""
    if isinstance(value, str):
        return text(str.__str__(value))
    if value is None or isinstance(value, int | float):
        return value
    if depth > MOST_NESTING:
        raise InputError(f"the conversation is nested more than {MOST_NESTING} levels deep")
    if isinstance(value, Mapping):
        return {text(str(key)): plain_data(item, text, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, text, depth + 1) for item in value]
    if isinstance(value, np.generic):
        return plain_data(value.item(), text, depth + 1)
    if hasattr(value, "model_dump"):  # Such as a message from OpenAI's client.
        return plain_data(value.model_dump(), text, depth + 1)
    raise InputError(f"a chat template takes only JSON data, and not a {type(value).__name__}")


def check_unicode(text: str) -> str:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode, at character {error.start}") from None
    return text


def checked_messages(messages: Any) -> list[Message]:
    """As transformers gives them to a template: with no None, and reasoning under each name."""
    if not (isinstance(messages, list) and messages):
        raise InputError("a conversation is a list of at least one message")
    return [_checked_message(message, index) for index, message in enumerate(messages)]


def _checked_message(given: Any, index: int) -> Message:
    if not (isinstance(given, dict) and isinstance(given.get("role"), str)):
        raise InputError(f"message {index} must be a dictionary with a `role`")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "")
    if given["role"] == "tool" and not _is_parts(content):
        return message  # A tool's result may be any data, which its template writes as JSON.
    if not isinstance(content, str | list):
        raise InputError(f"the content of message {index} must be a string or a list of parts")
    for part in content if isinstance(content, list) else ():
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InputError(
                f"message {index} has a part of type {kind!r}, and the model reads only parts "
                'of the form {"type": "text", "text": "..."}'
            )
    if reasoning := [message[field] for field in REASONING_FIELDS if field in message]:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def has_parts(message: Message) -> bool:
    return _is_parts(message.get("content"))


def with_parts_joined(message: Message) -> Message:
    if not has_parts(message):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}


def with_texts(message: Message, change: Callable[[str], str]) -> Message:
    """The message with `change` applied to its content, or to each of its parts."""
    content = message.get("content")
    if has_parts(message):
        return message | {"content": [p | {"text": change(p["text"])} for p in message["content"]]}
    return message | {"content": change(content)} if isinstance(content, str) else message


def with_ending(message: Message, ending: str) -> Message:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": content + ending}
    if not (content and has_parts(message)):
        raise InputError("the last message has no content to continue")
    *earlier, last = content
    return message | {"content": [*earlier, last | {"text": last["text"] + ending}]}
