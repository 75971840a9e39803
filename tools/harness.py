"""A whole model in lm-evaluation-harness, as `--model hdcc`. Run this module as `lm_eval` is run.

Requests are answered in the order of their tokens, on one stream, so that what they start with in
common is computed once. That changes no bit of any logit.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..runtime import HdccError, Model, load_whole
from ..runtime.extras import missing
from ..runtime.files import PathLike

if not find_spec("lm_eval"):
    lack = missing("lm-evaluation-harness", "harness")
    raise SystemExit(f"hdcc: {lack}") if __name__ == "__main__" else lack

import lm_eval.models  # noqa: F401  (its own models are listed only while no other is)
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

POSITIONS_AT_ONCE = 128
"""A long text's logits would not fit in memory together."""
SAMPLING = {
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
}

Scored = tuple[Any, list[int], list[int]]
"""A request's key in the harness's cache, its context, and its continuation."""
log = logging.getLogger("lm_eval")


@register_model("hdcc")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: PathLike | Model,
        threads: int | None = None,
        max_length: int | None = None,
        seed: int = 0,
        *,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
        trust_remote_code: object = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
    ) -> None:
        """The harness gives `batch_size` to `trust_remote_code` to every model, and they mean
        nothing here. `enable_thinking` and `chat_template_args` go to the chat template."""
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load_whole(str(pretrained), threads=threads)
        self.model = pretrained
        self.max_length = self.model.context if max_length is None else max_length
        if not 1 < self.max_length <= self.model.context:
            raise HdccError(f"max_length is from 2 to {self.model.context}, not {max_length}")
        self._stream, self._seed = self.model.stream(), seed
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking

    def _named(self, name: str) -> list[int]:
        token = self.model.text.special_tokens.get(name)
        found = self.model.text.tokenizer.token_to_id(token) if token else None
        return [] if found is None else [found]

    @property
    def eot_token_id(self) -> int:
        if ends := self._named("eos_token") or self.model.text.stop_tokens:
            return ends[0]
        raise HdccError("this task needs a model that has an end token")

    @property
    def prefix_token_id(self) -> int:
        return (self._named("bos_token") or [self.eot_token_id])[0]

    @property
    def tokenizer_name(self) -> str:
        return self.model.digest

    def get_model_info(self) -> dict[str, Any]:
        return {"model_sha": self.model.digest}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not self.model.text.is_opened(string)
        return self.model.text.encode(string, add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str:
        if chat_template not in (True, False, "default"):
            raise HdccError(f"a compiled model has one chat template, and no {chat_template!r}")
        return self.model.text.need_template()

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """With no generation prompt, the last message is left open, for the model to go on."""
        options = self._variables | {"continue_final_message": not add_generation_prompt}
        try:
            return self.model.text.render_chat(chat_history, **options)
        except HdccError:
            others = [message for message in chat_history if message["role"] != "system"]
            if others == chat_history:
                raise
        log.warning("The chat template refuses the system message, so it is left out, as HFLM does")
        return self.model.text.render_chat(others, **options)

    def _loglikelihood_tokens(
        self, requests: Sequence[Scored], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        contexts = self._cut(
            [(context or [self.prefix_token_id], len(rest) - 1) for _, context, rest in requests]
        )
        found = {}
        for index in _in_order(contexts, "Scoring", disable_tqdm):
            key, _, continuation = requests[index]
            found[index] = self._score(contexts[index], continuation)
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, found[index])
        return [found[index] for index in sorted(found)]

    def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
        if rest := context[self._stream.rewind_to(context[:-1]) : -1]:
            self._stream(rest, last=True)
        self._stream.mark()
        total, greedy, fed = 0.0, True, [context[-1], *continuation]
        for start in range(0, len(continuation), POSITIONS_AT_ONCE):
            wanted = continuation[start : start + POSITIONS_AT_ONCE]
            logits = self._stream(fed[start : start + len(wanted)])
            greedy &= logits.argmax(1).tolist() == wanted
            logits -= logits.max(1, keepdims=True)
            total += logits[range(len(wanted)), wanted].sum(dtype=float)
            total -= np.log(np.exp(logits).sum(1, dtype=float)).sum()
        return float(total), greedy

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for request in tqdm(requests, "Scoring", disable=disable_tqdm):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1)
            totals.append(sum(self._score(*make_disjoint_window(each))[0] for each in windows))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        settings = [dict(normalize_gen_kwargs(request.args[1])) for request in requests]
        prompts = self._cut(
            [
                (self.tok_encode(request.args[0]) or [self.prefix_token_id], own["max_gen_toks"])
                for request, own in zip(requests, settings, strict=True)
            ]
        )
        found = {}
        for index in _in_order(prompts, "Writing", disable_tqdm):
            found[index] = self._write(prompts[index], self._seed + index, **settings[index])
            self.cache_hook.add_partial("generate_until", requests[index].args, found[index])
        self._seed += len(requests)
        return [found[index] for index in sorted(found)]

    def _write(
        self,
        prompt: list[int],
        seed: int,
        /,
        until: list[str | None],
        max_gen_toks: int,
        do_sample: bool,
        temperature: float | None = None,
        **asked: Any,
    ) -> str:
        """What the task leaves open is as the model's author chose, as in transformers."""
        for name, value in asked.items():
            if name not in SAMPLING and (name, value) != ("num_beams", 1):
                raise HdccError(f"the task asks for {name}={value}, which hdcc does not implement")
        settings = {"temperature": 1.0, **self.model.text.sampling, "seed": seed}
        settings |= {name: value for name, value in asked.items() if name in SAMPLING}
        if not do_sample or temperature is not None:
            settings["temperature"] = temperature if do_sample else 0.0
        stops = [*filter(None, until)]
        written = self.model.generate(
            prompt,
            max_gen_toks,
            stream=self._stream,
            stop=stops or None,
            include_stop=True,
            **settings,
        )
        text = self.model.text.tokenizer.decode(list(written))
        return str(postprocess_generated_text(text, stops, None))

    def _cut(self, requests: list[tuple[list[int], int]]) -> list[list[int]]:
        """Each context, less as much of its start as leaves room for so many more tokens."""
        if (most := max((more for _, more in requests), default=0)) >= self.max_length:
            raise HdccError(
                f"the task asks for {most} tokens after a prompt, in a context of {self.max_length}"
            )
        contexts = [context[max(more, 0) - self.max_length :] for context, more in requests]
        if cut := sum(len(context) + more > self.max_length for context, more in requests):
            log.warning(
                f"{cut} of {len(requests)} requests lose their start, "
                f"to fit the context of {self.max_length} tokens"
            )
        return contexts


def _in_order(contexts: list[list[int]], work: str, quietly: bool) -> Iterator[int]:
    yield from tqdm(sorted(range(len(contexts)), key=contexts.__getitem__), work, disable=quietly)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except (HdccError, OSError) as error:
        sys.exit(f"hdcc: {error}")
