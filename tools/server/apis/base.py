"""What the APIs share: how a body is checked, its common fields, and what writes an answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from .. import limits
from ..errors import ApiError, Json, refusal
from ..job import Job
from ..reply import Choice, Reply, Update
from ..wire import to_json

T = TypeVar("T")
Neutral = Mapping[str, Sequence[object]]
SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "min_p", "logit_bias"}
SAMPLING_FIELDS |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


def invalid(reason: str, key: str | None = None) -> PydanticCustomError:
    """A validator's objection to a value, or to one `key` of it."""
    return PydanticCustomError("invalid", "{reason}", {"reason": reason, "key": key})


class Shape(BaseModel):
    """A JSON object. A null counts as left out, and a field that is not known is an error."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    inert: ClassVar[set[str]] = set()
    """Fields that change no reply, whatever their value."""
    neutral: ClassVar[Neutral] = {}
    """Fields that are not supported, each with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_extras(cls, given: object) -> Json:
        if not isinstance(given, dict):
            raise invalid("expected an object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items():
            if value is None or key in known or key in cls.inert:
                continue
            if key not in cls.neutral:
                raise invalid("this server does not support it", key[:100])
            if value not in cls.neutral[key]:
                raise invalid(f"this server supports only {to_json(cls.neutral[key][0])}", key)
        return {key: value for key, value in given.items() if key in known and value is not None}


def _within_size(value: T) -> T:
    if len(value if isinstance(value, str) else to_json(value)) > limits.SCHEMA_BYTES:
        raise invalid(f"it is larger than the limit of {limits.SCHEMA_BYTES} bytes")
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_parts(value: object) -> object:
    """Content is a list of typed parts, for which a string is short."""
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_typed(value: object) -> object:
    """A string is short for an object with only a type."""
    return {"type": value} if isinstance(value, str) else value


Items = Annotated[list[T], Field(fail_fast=True)]
Schema = Annotated[Json, AfterValidator(_within_size)]
Pattern = Annotated[str, AfterValidator(_within_size)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[Items[Stop], Field(max_length=limits.STOPS), BeforeValidator(_as_list)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 32)]
Count = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(Shape):
    inert = {"cache_control", "prompt_cache_breakpoint", "annotations", "logprobs", "citations"}
    inert |= {"parsed", "parsed_output"}
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: object) -> object:
        if isinstance(given, dict) and not str(given.get("type", "text")).endswith("text"):
            raise invalid("this server takes only text, and no images, audio or files", "type")
        return given


Texts = Annotated[Items[TextPart], BeforeValidator(as_parts)]


def joined(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat templates take it."""
    function = {"name": name, "description": description, "parameters": parameters}
    fields = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": fields | ({"strict": True} if strict else {})}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_message(role: str, content: str, reasoning: str | None, calls: list[Json]) -> Json:
    """A message as chat templates take it, with no field that is empty but its content."""
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": role, "content": content} | {k: v for k, v in optional.items() if v}


class Writer(ABC):
    """Writes one reply in an API's shape: `whole`, or as the events of the other four methods."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def start(self) -> Iterator[str]: ...

    @abstractmethod
    def update(self, choice: Choice, update: Update) -> Iterator[str]: ...

    @abstractmethod
    def end(self) -> Iterator[str]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[str]: ...


class Body(Shape, ABC):
    """The fields that every API takes here, whether or not its maker's does."""

    model: str
    """Programs written for other servers send any name, and all get the one model."""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1), AfterValidator(lambda k: max(k, 0))] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    json_schema: Schema | None = None
    regex: Pattern | None = None
    grammar: Pattern | None = None
    stop_token_ids: Annotated[Items[TokenId], Field(max_length=limits.STOPS)] = []
    ignore_eos: bool = False
    receipt: bool = False

    @model_validator(mode="before")
    @classmethod
    def _token_ids_as_numbers(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(biases := given.get("logit_bias"), dict):
            if len(biases) > limits.BIASES:
                raise invalid(f"it has at most {limits.BIASES} tokens", "logit_bias")
            if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in biases):
                raise invalid("each key must be a token id", "logit_bias")
            given["logit_bias"] = {int(key): bias for key, bias in biases.items()}
        return given

    @classmethod
    def checked(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        path = [*first["loc"], first.get("ctx", {}).get("key")]
        param = ".".join(str(step) for step in path if step is not None)
        raise refusal(param or "body", first["msg"][:500])

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def writer(self, reply: Reply, job: Job) -> Writer: ...

    def _job(self, source: Any, max_tokens: int | None, schema: Json | None, **rest: Any) -> Job:
        """`schema` is the one from the API's own field for a format."""
        offered = [("schema", schema), ("schema", self.json_schema)]
        offered_text = [("regex", self.regex), ("grammar", self.grammar)]
        given = [pair for pair in [*offered, *offered_text] if pair[1] is not None]
        if len(given) > 1:
            raise ApiError(400, "give only one of a format, json_schema, regex and grammar")
        sampling = self.model_dump(include=SAMPLING_FIELDS, exclude_none=True)
        # To llama.cpp and vLLM, and so to their clients, a seed of -1 means none.
        seed = None if self.seed in (None, -1) else self.seed % (1 << 64)
        rest |= self.model_dump(include={"receipt", "stop_token_ids", "ignore_eos"})
        return Job(source, sampling, dict(given), max_tokens, seed, **rest)
