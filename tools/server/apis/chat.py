"""OpenAI's chat completions."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ....runtime.generation import Step
from .. import limits
from ..errors import Json, refusal
from ..job import Conversation, Job
from ..reply import Change, Choice, Part, Reply, Update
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
from .openai import ChoicesBody, ChoicesWriter, Format, Function, token_scores


class CalledFunction(Shape):
    inert = {"parsed_arguments"}
    name: str
    arguments: str | Json = "{}"


class ToolCall(Shape):
    inert = {"index"}
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Shape):
    inert = {"refusal", "annotations", "parsed", "cache_control", "provider_specific_fields"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Texts | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise refusal("messages", f"a {self.role} message needs content")
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        reasoning = self.reasoning_content or self.reasoning
        message = chat_message(role, joined(self.content or []), reasoning, calls)
        return message | self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)


class Tool(Shape):
    inert = {"cache_control"}
    type: Literal["function"]
    function: Function


class ToolChoice(Shape):
    type: Literal["auto", "none", "required", "function"]
    function: Function | None = None

    def for_turn(self) -> str | Json:
        if self.type != "function":
            return self.type
        if self.function is None:
            raise refusal("tool_choice", "it must name a function")
        return {"name": self.function.name}


class ChatBody(ChoicesBody):
    inert = ChoicesBody.inert | {"prediction"}
    neutral = {**ChoicesBody.neutral, "modalities": [["text"]], "verbosity": ["medium"]}
    messages: Annotated[Items[Message], Field(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[Items[Tool], Field(max_length=limits.TOOLS)] = []
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Schema = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "it needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise refusal("add_generation_prompt", "it is the opposite of continue_final_message")
        conversation = Conversation(
            [message.for_template() for message in self.messages],
            [tool.function.as_tool() for tool in self.tools],
            self.tool_choice.for_turn(),
            self.parallel_tool_calls,
            prefill=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
        )
        return self._job(
            conversation,
            min(filter(None, [self.max_completion_tokens, self.max_tokens]), default=None),
            self.response_format.as_schema("response_format"),
            stop=self.stop,
            n=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def writer(self, reply: Reply, job: Job) -> "ChatWriter":
        return ChatWriter(reply, self.stream_options)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, choice: Choice) -> Json:
        text, calls = choice.text_of("text"), choice.calls
        message: Json = {"role": "assistant", "content": text, "refusal": None, "annotations": []}
        if reasoning := choice.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["content"] = text or None
            message["tool_calls"] = [_call(part, part.text) for part in calls]
        return {"message": message, "logprobs": self._logprobs(choice, choice.scored)}

    def start(self) -> Iterator[str]:
        for choice in self.reply.choices:
            yield self._delta(choice, {"role": "assistant", "content": ""})

    def update(self, choice: Choice, update: Update) -> Iterator[str]:
        deltas = [delta for change in update.changes if (delta := _delta_of(choice, change))]
        if update.scored:
            # They go with the first delta, or alone where the tokens have shown no text yet.
            yield self._delta(choice, deltas.pop(0) if deltas else {}, update.scored)
        for delta in deltas:
            yield self._delta(choice, delta)
        if choice.finish:
            yield self.chunk(choice, {"delta": {}, "logprobs": None}, last=True)

    def _delta(self, choice: Choice, delta: Json, scored: Sequence[Step] = ()) -> str:
        logprobs = self._logprobs(choice, scored) if scored else None
        return self.chunk(choice, {"delta": delta, "logprobs": logprobs})

    def _logprobs(self, choice: Choice, scored: Sequence[Step]) -> Json | None:
        if choice.request.logprobs is None:
            return None
        return {"content": token_scores(self.reply.model, scored), "refusal": None}


def _call(part: Part, arguments: str) -> Json:
    return tool_call(f"call_{part.key}", part.name, arguments)


def _delta_of(choice: Choice, change: Change) -> Json | None:
    action, part, text, _ = change
    if part.kind != "call":
        key = "content" if part.kind == "text" else "reasoning_content"
        return {key: text} if action == "grow" else None
    if action == "close":
        return None
    call = _call(part, "") if action == "open" else {"function": {"arguments": text}}
    return {"tool_calls": [{"index": choice.calls.index(part), **call}]}
