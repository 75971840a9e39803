"""What OpenAI's three APIs have in common."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ....runtime import Model
from ....runtime.generation import Step
from .. import limits
from ..errors import ApiError, Json, refusal
from ..reply import Choice, Reply, new_id
from ..wire import data_event
from .base import Body, Neutral, Schema, Shape, Stops, Writer, tool


class OpenAIBody(Body):
    inert = {"user", "metadata", "safety_identifier", "service_tier", "cache_prompt"}
    inert |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    neutral: ClassVar[Neutral] = {"store": [False]}


class StreamOptions(Shape):
    inert = {"include_obfuscation"}
    neutral = {"continuous_usage_stats": [False]}
    include_usage: bool = False


class ChoicesBody(OpenAIBody):
    """The fields of both chat completions and completions."""

    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stop: Stops = []
    stream_options: StreamOptions = StreamOptions()


class Function(Shape):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None

    def as_tool(self) -> Json:
        return tool(self.name, self.description, self.parameters, self.strict)


class NamedSchema(Shape):
    """A reply always keeps to the schema, so `strict` adds nothing."""

    inert = {"strict"}
    name: str = "reply"
    description: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")


class Format(NamedSchema):
    """Chat completions nest the schema in `json_schema`, and Responses does not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def as_schema(self, param: str) -> Json | None:
        schema = (self.json_schema or self).definition
        if self.type == "json_object" and schema is None:
            return {"type": "object"}
        if (schema is None) != (self.type == "text"):
            raise refusal(param, "the type json_schema needs a schema, and text takes none")
        return schema


def token_bytes(model: Model, token: int) -> bytes:
    """A model's vocabulary can be padded past its tokenizer's."""
    known = model.text.token_bytes
    return known[token] if token < len(known) else b""


def token_scores(model: Model, steps: Sequence[Step]) -> list[Json]:
    """Log-probabilities, as chat completions and Responses give them."""

    def score(token: int, logprob: float | None) -> Json:
        spelled = token_bytes(model, token)
        return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": [*spelled]}

    return [
        score(step.token, step.logprob) | {"top_logprobs": [score(*pair) for pair in step.top]}
        for step in steps
        if step.token is not None
    ]


class ChoicesWriter(Writer):
    """The envelope of both chat completions and completions."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, reply: Reply, options: StreamOptions) -> None:
        super().__init__(reply)
        self._include_usage = options.include_usage
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object,
            "created": reply.created,
            "model": reply.name,
            "system_fingerprint": f"hdcc-{reply.model.digest[:16]}",
        }

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    def whole(self) -> Json:
        choices = self.reply.choices
        written = [
            {"index": choice.index, **self.whole_choice(choice), "finish_reason": choice.finish}
            for choice in choices
        ]
        answer = self._head | {"object": self.whole_object, "choices": written}
        for holder, choice in zip(written if len(choices) > 1 else [answer], choices, strict=True):
            holder.update(self.reply.receipt_field(choice))
        return answer | {"usage": self._usage()}

    def chunk(self, choice: Choice, fields: Json, last: bool = False) -> str:
        finish = choice.finish if last else None
        chunk = self._head | {
            "choices": [{"index": choice.index, **fields, "finish_reason": finish}]
        }
        if self._include_usage:
            chunk["usage"] = None
        return data_event(chunk | self.reply.receipt_field(choice) if last else chunk)

    def end(self) -> Iterator[str]:
        if self._include_usage:
            yield data_event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def fail(self, error: ApiError) -> Iterator[str]:
        yield data_event(error.for_openai())
        yield "data: [DONE]\n\n"

    def _usage(self) -> Json:
        usage = self.reply.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.written,
            "total_tokens": usage.prompt + usage.written,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
