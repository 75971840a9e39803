"""Anthropic's Messages."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from .. import limits
from ..errors import ApiError, Json, refusal
from ..job import Conversation, Job
from ..reply import Choice, Part, Reply, Update, new_id
from ..wire import named_event, to_json
from .base import (
    Body,
    Count,
    Effort,
    Items,
    Schema,
    Shape,
    Stops,
    TextPart,
    Texts,
    Writer,
    as_parts,
    chat_message,
    joined,
    tool,
    tool_call,
)

DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
"""For each kind of part, its delta's type and the field that holds the text."""


class ThinkingBlock(Shape):
    inert = {"signature", "cache_control"}
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Shape):
    inert = {"cache_control", "caller"}
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Shape):
    inert = {"cache_control"}
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False

    def for_template(self) -> Json:
        content = f"Error: {joined(self.content)}" if self.is_error else joined(self.content)
        return {"role": "tool", "content": content, "tool_call_id": self.tool_use_id}


Block = Annotated[
    TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(as_parts)]


def _for_template(role: str, blocks: list[Block]) -> list[Json]:
    """One turn as chat messages, in which each result of a tool is a message of its own."""
    texts = [block for block in blocks if isinstance(block, TextPart)]
    thoughts = [block.thinking for block in blocks if isinstance(block, ThinkingBlock)]
    calls = [tool_call(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
    results = [block.for_template() for block in blocks if isinstance(block, ToolResultBlock)]
    if results if role == "assistant" else calls or thoughts:
        raise refusal("messages", f"a block there does not belong in the {role}'s turn")
    message = chat_message(role, joined(texts), "\n".join(thoughts), calls)
    return [*results, message] if texts or not results else results


class Tool(Shape):
    inert = {"cache_control", "eager_input_streaming"}
    neutral = {"type": ["custom"], "defer_loading": [False], "allowed_callers": [["direct"]]}
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None


class ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_turn(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise refusal("tool_choice", "the type tool needs a name, and no other takes one")
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Shape):
    neutral = {"display": ["summarized"]}
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: Count | None = None


class OutputFormat(Shape):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Shape):
    neutral = {"effort": ["high"]}
    format: OutputFormat | None = None


class TokenCountBody(Body):
    inert = {"metadata", "cache_control", "service_tier", "inference_geo", "speed"}
    neutral = {
        "context_management": [
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ]
    }
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    system: Texts = []
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: Annotated[Items[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: Schema = {}

    def job(self) -> Job:
        system = joined(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        for role, turn in groupby(self.messages, lambda message: message.role):
            messages += _for_template(role, [block for each in turn for block in each.content])
        efforts: dict[str, Effort] = {"enabled": "medium", "disabled": "none"}
        conversation = Conversation(
            messages,
            [tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            self.tool_choice.for_turn(),
            not self.tool_choice.disable_parallel_tool_use,
            prefill=messages[-1]["role"] == "assistant",
            reasoning_effort=efforts.get(self.thinking.type),
            reasoning_budget=self.thinking.budget_tokens,
            variables=self.chat_template_kwargs,
        )
        wanted = self.output_config.format or self.output_format
        schema = wanted.definition if wanted else None
        return self._job(conversation, self.max_tokens, schema, stop=self.stop_sequences)

    def writer(self, reply: Reply, job: Job) -> "MessageWriter":
        return MessageWriter(reply)


class MessagesBody(TokenCountBody):
    max_tokens: Count


class MessageWriter(Writer):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._choice = reply.choices[0]
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = reply.name

    def whole(self) -> Json:
        choice = self._choice
        content = [_block(part, part.text) for part in choice.parts]
        message = {**self._head, "content": content, **self._ending(choice.finish)}
        return message | {"usage": self._usage()} | self.reply.receipt_field(choice)

    def start(self) -> Iterator[str]:
        message = {**self._head, "content": [], **self._ending(None), "usage": self._usage()}
        yield named_event("message_start", message=message)

    def update(self, choice: Choice, update: Update) -> Iterator[str]:
        for action, part, text, _ in update.changes:
            if action == "open":
                block = _block(part, "")
                yield named_event("content_block_start", index=part.index, content_block=block)
            elif action == "grow":
                kind, key = DELTAS[part.kind]
                delta = {"type": kind, key: text}
                yield named_event("content_block_delta", index=part.index, delta=delta)
            else:
                yield named_event("content_block_stop", index=part.index)

    def end(self) -> Iterator[str]:
        ending, receipt = self._ending(self._choice.finish), self.reply.receipt_field(self._choice)
        yield named_event("message_delta", delta=ending, usage=self._usage(), **receipt)
        yield named_event("message_stop")

    def fail(self, error: ApiError) -> Iterator[str]:
        yield named_event("error", error=error.for_anthropic()["error"])

    def _ending(self, finish: str | None) -> Json:
        sequence = self._choice.generation.stop_string if finish else None
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        reason = "stop_sequence" if sequence else reasons.get(finish or "")
        unused = {"stop_details": None, "container": None}
        return {"stop_reason": reason, "stop_sequence": sequence, **unused}

    def _usage(self) -> Json:
        """Here `input_tokens` leaves out those that were read from the cache."""
        usage = self.reply.usage
        return {
            "input_tokens": usage.prompt - usage.cached,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.written,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
            **dict.fromkeys(["cache_creation", "inference_geo", "server_tool_use", "service_tier"]),
        }


def _block(part: Part, text: str) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": text, "citations": None}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    call = {"type": "tool_use", "id": f"toolu_{part.key}", "name": part.name}
    return call | {"input": _arguments(text), "caller": {"type": "direct"}}


def _arguments(text: str) -> Json:
    """The input must be an object, so a call that was cut short gives as much as is whole."""
    try:
        parsed = from_json(text or "{}", allow_inf_nan=False, allow_partial=True)
        to_json(parsed)  # this refuses a number too large for a float
    except ValueError:
        return {}
    return parsed if isinstance(parsed, dict) else {}
