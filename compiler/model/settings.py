"""A checkpoint's settings. They note which are used, so that none is ignored unseen."""

import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from typing import Any

from ...runtime.errors import HdccError


class Settings:
    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        """A message calls a setting by its key, after `prefix`."""
        self.given, self.prefix = dict(given), prefix
        self._taken: set[str] = set()
        self._nested: dict[str, Settings] = {}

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
            raise HdccError(f"the setting {self.prefix}{key} is missing")
        return value

    def nested(self, key: str) -> "Settings":
        """The settings in the dictionary of that name."""
        return self._nested.setdefault(key, Settings(self.take(key, {}), f"{self.prefix}{key}."))

    def ignore(self, *patterns: str) -> None:
        self._taken.update(key for key in self.given if matches(key, *patterns))

    def refusal(self, key: str, why: str) -> HdccError:
        return HdccError(f"the setting {self.prefix}{key} is {self.given.get(key)!r:.100}: {why}")

    def unused(self) -> list[str]:
        """The keys of the settings that are switched on, and that nothing has taken."""
        keys = [key for key, value in self.given.items() if value and key not in self._taken]
        for key, nested in self._nested.items():
            keys += [f"{key}.{inner}" for inner in nested.unused()]
        return keys

    def refuse_unused(self) -> None:
        for key in self.unused():
            raise self.refusal(key, "hdcc does not implement it")


def matches(key: str, *patterns: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


@contextmanager
def asking_transformers(task: str) -> Iterator[Any]:
    """Gives the module. Its advice is kept quiet, and its errors say that it cannot do `task`."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            import transformers

            yield transformers
    except (HdccError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in the tokenizers library is not an Exception.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise HdccError(f"transformers cannot {task}: {cause:.400}") from None
    finally:
        logging.disable(before)
