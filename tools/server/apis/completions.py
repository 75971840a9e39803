"""OpenAI's completions, of raw text or token ids."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field, PlainValidator

from ....runtime.generation import Step
from .. import limits
from ..errors import Json, refusal
from ..job import Job
from ..reply import Choice, Reply, Update
from .base import TopLogprobs, invalid
from .openai import ChoicesBody, ChoicesWriter, Format, token_bytes

Prompt = str | list[int]


def _is_prompt(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {*map(type, value)} == {int})


def _as_prompts(value: object) -> object:
    if _is_prompt(value):
        return [value]
    if not (isinstance(value, list) and value and all(map(_is_prompt, value))):
        raise invalid("expected a string, a list of token ids, or a list of either")
    if len(value) > limits.CHOICES:
        raise invalid(f"a request has at most {limits.CHOICES} prompts")
    return value


class CompletionBody(ChoicesBody):
    neutral = {**ChoicesBody.neutral, "suffix": [""]}
    prompt: Annotated[list[Prompt], PlainValidator(_as_prompts)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    response_format: Format = Format()

    def job(self) -> Job:
        if self.best_of not in (None, 1, self.n):
            raise refusal("best_of", "this server returns every sample, so use n")
        if self.echo and self.logprobs is not None:
            raise refusal("echo", "this server gives no log-probabilities for a prompt's tokens")
        schema = self.response_format.as_schema("response_format")
        return self._job(
            self.prompt, self.max_tokens, schema, stop=self.stop, n=self.n, logprobs=self.logprobs
        )

    def writer(self, reply: Reply, job: Job) -> "CompletionWriter":
        return CompletionWriter(reply, self)


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, reply: Reply, body: CompletionBody) -> None:
        super().__init__(reply, body.stream_options)
        prompts = body.prompt if body.echo else [""] * len(body.prompt)
        texts = [each if isinstance(each, str) else reply.model.decode(each) for each in prompts]
        self._echoes = [text for text in texts for _ in range(body.n)]
        self._offsets = [len(text) for text in self._echoes]

    def whole_choice(self, choice: Choice) -> Json:
        text = self._echoes[choice.index] + choice.text_of("text")
        return {"text": text, "logprobs": self._logprobs(choice, choice.scored)}

    def start(self) -> Iterator[str]:
        for choice, echo in zip(self.reply.choices, self._echoes, strict=True):
            if echo:
                yield self.chunk(choice, {"text": echo, "logprobs": None})

    def update(self, choice: Choice, update: Update) -> Iterator[str]:
        text = "".join(change.text for change in update.changes)
        if text or update.scored or choice.finish:
            fields = {"text": text, "logprobs": self._logprobs(choice, update.scored)}
            yield self.chunk(choice, fields, last=choice.finish is not None)

    def _logprobs(self, choice: Choice, scored: Sequence[Step]) -> Json | None:
        """Each call takes the tokens after those of the last, whose offsets it continues."""
        if choice.request.logprobs is None:
            return None
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for step in scored:
            if step.token is None:
                continue
            top = [*step.top, (step.token, step.logprob)]
            columns["tokens"].append(self._spelled(step.token))
            columns["token_logprobs"].append(step.logprob)
            columns["top_logprobs"].append({self._spelled(token): value for token, value in top})
            columns["text_offset"].append(self._offsets[choice.index])
            # Every byte of UTF-8 begins a character, except those of the form 10xxxxxx.
            spelled = token_bytes(self.reply.model, step.token)
            self._offsets[choice.index] += sum(byte >> 6 != 0b10 for byte in spelled)
        return columns

    def _spelled(self, token: int) -> str:
        """A piece of a character is written as OpenAI writes it, which keeps the keys distinct."""
        spelled = token_bytes(self.reply.model, token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
