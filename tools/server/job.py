"""The one form that every API's request is translated into, and its requests to the scheduler."""

import hashlib
import inspect
import secrets
from dataclasses import dataclass, field
from typing import Any

from ...runtime import Model
from ...runtime.generation import Request
from ...runtime.generation.tools import Turn, prepare_turn
from ...runtime.text.vocabulary import Text
from . import limits
from .errors import ApiError, Json, refusal
from .reply import Choice

SEED_BITS = 53
"""JavaScript reads a larger integer inexactly, which would spoil a receipt."""
API_DEFAULTS = {"temperature": 1.0}
RESERVED_VARIABLES = {
    *inspect.signature(prepare_turn).parameters,
    *inspect.signature(Text.encode_chat).parameters,
    "add_generation_prompt",
    "continue_final_message",
}
"""These names would set an option, and not a variable of the template."""


@dataclass
class Conversation:
    """Messages and tools, in the shape of OpenAI's chat completions."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    prefill: bool = False
    """Whether the reply continues the last message."""
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    variables: Json = field(default_factory=dict)

    def turn(self, model: Model, constraint: Json) -> Turn:
        if reserved := RESERVED_VARIABLES & self.variables.keys():
            raise refusal("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        options = self._reasoning_variables() | self.variables
        if self.prefill:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        turn = prepare_turn(
            model,
            self.messages,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_budget=self.reasoning_budget,
            **constraint,
            **options,
        )
        if self.reasoning_effort == "none":
            if turn.shape.reasoning_is_open:
                raise ApiError(400, "this model always reasons, so that cannot be switched off")
        elif self.reasoning_effort and not (turn.shape.reasoning or self.prefill):
            raise ApiError(400, "this model does not reason: leave out the effort or the thinking")
        return turn

    def _reasoning_variables(self) -> Json:
        if self.reasoning_effort is None:
            return {}
        if self.reasoning_effort == "none":
            return {"enable_thinking": False}
        return {"enable_thinking": True, "reasoning_effort": self.reasoning_effort}


@dataclass
class Job:
    source: Conversation | list[str | list[int]]
    """A conversation, or raw prompts as text or as token ids."""
    sampling: dict[str, Any]
    """Only the settings that the request gave."""
    constraint: Json
    """At most one of `schema`, `regex` and `grammar`."""
    max_tokens: int | None
    seed: int | None
    receipt: bool
    stop_token_ids: list[int]
    ignore_eos: bool
    stop: list[str] = field(default_factory=list)
    n: int = 1
    logprobs: int | None = None

    def settings(self, model: Model) -> dict[str, Any]:
        return API_DEFAULTS | model.text.sampling | self.sampling

    def count_tokens(self, model: Model) -> int:
        assert isinstance(self.source, Conversation)
        return len(self.source.turn(model, self.constraint).prompt)

    def choices(self, model: Model) -> list[Choice]:
        """This renders, tokenizes and compiles, so it is called off the event loop."""
        turn, constraint = None, self.constraint
        if isinstance(self.source, Conversation):
            turn = self.source.turn(model, constraint)
            prompts, constraint = [turn.prompt], {"grammar": turn.grammar}
        elif len(self.source) * self.n > limits.CHOICES:
            raise refusal("n", f"n times the number of prompts is at most {limits.CHOICES}")
        else:
            prompts = [_token_ids(model, prompt) for prompt in self.source]
        seed = secrets.randbits(SEED_BITS) if self.seed is None else self.seed
        choices: list[Choice] = []
        for prompt in prompts:
            shared = self._request(model, prompt, constraint)
            for sample in range(self.n):
                request = shared.with_seed(sample_seed(seed, sample))
                choices.append(Choice(len(choices), request, turn.parser() if turn else None))
        return choices

    def _request(self, model: Model, prompt: list[int], constraint: Json) -> Request:
        # Clients often send a limit meant for a larger model, so the context's end is one too.
        room = max(model.context - len(prompt), 1)
        return Request.of(
            model,
            prompt,
            room if self.max_tokens is None else min(self.max_tokens, room),
            stop=self.stop or None,
            stop_tokens=[
                *([] if self.ignore_eos else model.text.stop_tokens),
                *self.stop_token_ids,
            ],
            starts_text=isinstance(self.source, Conversation) and not self.source.prefill,
            logprobs=self.logprobs,
            receipt=self.receipt,
            **self.settings(model),
            **constraint,
        )


def _token_ids(model: Model, prompt: str | list[int]) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    return model.text.encode(prompt, not model.text.is_opened(prompt), limit=model.context)


def sample_seed(seed: int, sample: int) -> int:
    """The first of `n` samples keeps the seed. A hash keeps the others apart from seed + 1's."""
    if sample == 0:
        return seed
    digest = hashlib.sha256(f"{seed}/{sample}".encode()).digest()
    return int.from_bytes(digest, "little") % (1 << SEED_BITS)
