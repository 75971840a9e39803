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
from ..runtime.text.template import render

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
GOES_ON = "THE_REPLY_GOES_ON_HERE"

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
    ) -> None:
        """The harness gives the last three to every model, and they mean nothing here."""
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load_whole(str(pretrained), threads=threads)
        self.model = pretrained
        self.max_length = self.model.context if max_length is None else max_length
        if not 1 < self.max_length <= self.model.context:
            raise HdccError(f"max_length is from 2 to {self.model.context}, not {max_length}")
        self._stream, self._seed = self.model.stream(), seed
        self._special = self.model.provenance.get("special_tokens", {})

    def _token(self, *names: str) -> int:
        for name in filter(self._special.get, names):
            return self.tok_encode(self._special[name], add_special_tokens=False)[0]
        raise HdccError(f"this task needs a tokenizer that has {' or '.join(names)}")

    @property
    def eot_token_id(self) -> int:
        return self._token("eos_token")

    @property
    def prefix_token_id(self) -> int:
        return self._token("bos_token", "eos_token")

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
        template = self.chat_template()
        if add_generation_prompt:
            return render(template, [chat_history], self._special)[0]
        *earlier, last = chat_history
        marked = [*earlier, last | {"content": f"{last['content']}{GOES_ON} "}]
        text, found, rest = render(template, [marked], self._special, False)[0].rpartition(GOES_ON)
        if not found:
            raise HdccError("the model's chat template drops the message that is to be continued")
        return text if rest.startswith(" ") else text.rstrip()  # as the template trims a message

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
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        **others: Any,
    ) -> str:
        for name, value in others.items():
            if not (name in ("num_beams", "repetition_penalty") and value == 1):
                raise HdccError(f"the task asks for {name}={value}, which hdcc does not implement")
        sampling: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "seed": seed}
        written = self.model.generate(
            prompt,
            max_gen_toks,
            temperature=temperature * do_sample,
            stream=self._stream,
            **sampling,
        )
        stops, tokens, decode = [*filter(None, until)], [], self.model.text.tokenizer.decode
        for token in written:
            tokens.append(token)
            for stop in stops:  # a stop of n bytes is within n tokens, and may be a special one
                if stop in self.model.decode(tokens[-len(stop.encode()) - 1 :]):
                    return str(postprocess_generated_text(decode(tokens), stops, None))
        return str(decode(tokens))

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
