"""The requests of OpenAI's Responses API. Nothing is stored, so each brings its whole history."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from .. import limits
from ..errors import Json, refusal
from ..job import Conversation, Job
from ..reply import Reply
from .base import (
    Count,
    Effort,
    Items,
    Schema,
    Shape,
    Texts,
    TopLogprobs,
    as_typed,
    chat_message,
    joined,
    tool_call,
)
from .openai import Format, Function, OpenAIBody
from .responses_output import ResponseWriter

LOGPROBS = "message.output_text.logprobs"
REPEATED_SETTINGS = ["temperature", "top_p", "presence_penalty", "frequency_penalty"]
REPEATED_FIELDS = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning"}
REPEATED_FIELDS |= {"top_logprobs", "metadata", "previous_response_id"}


class Item(Shape):
    inert = {"id", "status", "phase", "caller", "parsed_arguments", "encrypted_content"}


class MessageItem(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Texts = []
    content: Texts = []


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _with_type(item: object) -> object:
    return {"type": "message"} | item if isinstance(item, dict) else item


AnyItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def _for_template(instructions: str | None, items: list[AnyItem]) -> list[Json]:
    """Chat templates want one system message, and an assistant's turn as one message."""
    if instructions:
        first = MessageItem.model_validate(
            {"type": "message", "role": "system", "content": instructions}
        )
        items = [first, *items]
    messages = []
    for role, group in groupby(items, _role):
        run = list(group)
        if role in ("system", "assistant"):
            messages.append(_merged(role, run))
        else:
            messages += [_merged(role, [item]) for item in run]
    return messages


def _role(item: AnyItem) -> str:
    if isinstance(item, MessageItem):
        return "system" if item.role == "developer" else item.role
    return "tool" if isinstance(item, CallOutputItem) else "assistant"


def _merged(role: str, items: list[AnyItem]) -> Json:
    if isinstance(first := items[0], CallOutputItem):
        return {"role": role, "content": joined(first.output), "tool_call_id": first.call_id}
    texts = [joined(item.content) for item in items if isinstance(item, MessageItem)]
    thoughts = [joined(i.content or i.summary) for i in items if isinstance(i, ReasoningItem)]
    calls = [tool_call(i.call_id, i.name, i.arguments) for i in items if isinstance(i, CallItem)]
    return chat_message(role, "\n\n".join(texts), "\n\n".join(thoughts), calls)


class Tool(Function):
    neutral = {"type": ["function"], "defer_loading": [False]}


class ToolChoice(Shape):
    type: Literal["auto", "none", "required", "function"] = "auto"
    name: str | None = None

    def for_turn(self) -> str | Json:
        if (self.type == "function") != (self.name is not None):
            raise refusal("tool_choice", "the type function needs a name, and no other takes one")
        return self.type if self.name is None else {"name": self.name}


class TextOptions(Shape):
    neutral = {"verbosity": ["medium"]}
    format: Format = Format()


class ReasoningOptions(Shape):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(OpenAIBody):
    inert = OpenAIBody.inert | {"stream_options", "max_tool_calls", "client_metadata"}
    neutral = {**OpenAIBody.neutral, "background": [False], "truncation": ["disabled"]}
    input: Annotated[
        Items[AnyItem], Field(min_length=1, max_length=limits.MESSAGES), BeforeValidator(_as_items)
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[Items[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed)] = ToolChoice()
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    """Reasoning comes back as plain text, which a client can send again, so none is encrypted."""
    top_logprobs: TopLogprobs = 0
    metadata: Schema = {}
    previous_response_id: str | None = None
    chat_template_kwargs: Schema = {}

    def job(self) -> Job:
        if self.previous_response_id is not None:
            reason = "this server stores nothing, so send the whole conversation as the input"
            raise refusal("previous_response_id", reason)
        conversation = Conversation(
            _for_template(self.instructions, self.input),
            [tool.as_tool() for tool in self.tools],
            self.tool_choice.for_turn(),
            self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )
        schema = self.text.format.as_schema("text.format")
        logprobs = self.top_logprobs if self.top_logprobs or LOGPROBS in self.include else None
        return self._job(conversation, self.max_output_tokens, schema, logprobs=logprobs)

    def writer(self, reply: Reply, job: Job) -> ResponseWriter:
        """A response repeats the settings that it was made with."""
        settings = {"top_p": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        settings |= job.settings(reply.model)
        choice, wanted = self.tool_choice, self.text.format
        text_format: Json = {"type": wanted.type}
        if wanted.type == "json_schema":
            text_format |= {"name": wanted.name, "description": wanted.description}
            text_format |= {"schema": wanted.definition, "strict": True}
        repeated = {
            **{key: settings[key] for key in REPEATED_SETTINGS},
            **self.model_dump(include=REPEATED_FIELDS),
            "tools": [{"type": "function", **tool.model_dump()} for tool in self.tools],
            "tool_choice": choice.model_dump() if choice.name else choice.type,
            "text": {"format": text_format},
        }
        return ResponseWriter(reply, repeated, as_summary=self.reasoning.summary is not None)
