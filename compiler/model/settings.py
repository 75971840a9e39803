"""A checkpoint's settings. It notes which are used, so that none is ignored unseen."""

import math
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from ...runtime.errors import HdccError

NO_EFFECT = (
    "_*", "*_version", "*_fixed", "architectures", "model_type", "*dtype", "use_cache", "task*",
    "*_token_id", "*token_ids", "*dropout*", "*pdrop", "initializer_range", "*label*", "summary_*",
    "output_*", "transformers*", "is_llama_config", "pretraining_tp", "gradient_checkpointing",
    "n_ctx", "*_implementation", "return_dict*", "is_decoder", "tokenizer_class",
    "reorder_and_upcast_attn", "do_sample", "max_length", "min_length", "temperature", "top_[kp]",
    "typical_p", "num_beam*", "*_penalty", "*ngram_size", "num_return_sequences",
    "chunk_size_feed_forward", "use_bfloat16", "predict_special_tokens",
    "attention_softmax_in_fp32", "*name_or_path", "problem_type",
)  # fmt: skip
"""Settings that concern training, generation or bookkeeping, and change no logit."""


class Settings:
    """Each is taken with the value that transformers gives it where the checkpoint is silent."""

    def __init__(self, given: Mapping[str, Any], within: str = "") -> None:
        self.given, self._within = dict(given), within
        self._taken: set[str] = set()

    def take(self, key: str, default: Any = None, kind: Any = None) -> Any:
        """A null counts as absent. The kind is the default's; an int or a float is above zero."""
        self._taken.add(key)
        if (value := self.given.get(key)) is None:
            return default
        kind = kind or type(default)
        number = kind in (int, float)
        right = type(value) in (kind, int) if number else isinstance(value, kind)
        if not right or (number and not 0 < value < math.inf):
            wanted = {int: "a whole number above zero", float: "a number above zero"}
            raise self.refusal(key, f"it must be {wanted.get(kind, f'a {kind.__name__}')}")
        return value

    def need(self, key: str, kind: Any = int) -> Any:
        if (value := self.take(key, None, kind)) is None:
            raise HdccError(f"the setting {self._within}{key} is missing from config.json")
        return value

    def ignore(self, *keys: str) -> None:
        self._taken.update(keys)

    def refusal(self, key: str, why: str) -> HdccError:
        return HdccError(f"the setting {self._within}{key} is {self.given.get(key)!r:.100}: {why}")

    def finish(self) -> None:
        """Refuse any setting that is switched on, and that nothing has taken."""
        for key, value in self.given.items():
            if value and key not in self._taken and not any(fnmatch(key, p) for p in NO_EFFECT):
                raise self.refusal(
                    key,
                    "hdcc does not implement it. If it changes no logit, take it out of the file",
                )
