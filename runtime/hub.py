"""Asking the Hugging Face Hub: what a name stands for, and what to say when that fails."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from .errors import HdccError

MAIN = "main"
WORD = r"\w[\w.-]*"
PATH = rf"{WORD}(?:/{WORD})*"
NAME = re.compile(rf"({WORD}/{WORD})(?:@({PATH}))?(?::({PATH}))?", re.ASCII)
FILE_SUFFIXES = ".hdc", ".npz", ".gguf", ".safetensors", ".bin", ".json"
SECONDS_TO_ANSWER = 10


class HubName(NamedTuple):
    """It is written `owner/model`, then `@revision` and `:file` where those are needed."""

    repository: str
    revision: str = MAIN
    file: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self | None:
        found = NAME.fullmatch(text)
        return cls(found[1], found[2] or MAIN, found[3]) if found else None

    @classmethod
    def unless_path(cls, text: str) -> Self | None:
        """None for anything that may be meant as a path, so that a mistyped one fetches nothing."""
        name = cls.parse(text)
        if name is None or os.path.lexists(text):
            return None
        like_a_path = text.endswith(FILE_SUFFIXES) or os.path.lexists(text.partition("/")[0])
        return None if like_a_path and text == name.repository else name

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        return self.repository + revision + (f":{self.file}" if self.file else "")


class Listing(NamedTuple):
    commit: str
    files: dict[str, str]
    """The hash of each file, by its path in the repository."""


def list_files(name: HubName) -> Listing:
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    api, (repository, revision, _) = HfApi(), name
    with explaining(repository, revision):
        commit = api.model_info(repository, revision=revision, timeout=SECONDS_TO_ANSWER).sha
        tree = api.list_repo_tree(repository, revision=commit, recursive=True)
        files = {entry.path: entry.blob_id for entry in tree if isinstance(entry, RepoFile)}
    return Listing(commit or revision, files)


@contextmanager
def explaining(name: str, revision: str | None) -> Iterator[None]:
    """Turn the library's errors into messages that say what to do next."""
    from huggingface_hub import errors, is_offline_mode

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except HdccError:
        raise
    except errors.GatedRepoError:
        raise HdccError(
            f"{name} is gated: ask for access on its page on the Hub, and then {log_in}"
        ) from None
    except errors.RevisionNotFoundError:
        raise HdccError(
            f"{name} has no revision {revision}: give one of its branches, tags or commits"
        ) from None
    except errors.RepositoryNotFoundError:
        raise HdccError(
            f"{name} is no folder here, and the Hub shows no such model: check the name, and if "
            f"the model is private, {log_in}"
        ) from None
    except errors.HFValidationError:
        raise HdccError(
            f"{name} is no folder here, and no name of a model on the Hub, which is owner/model"
        ) from None
    except Exception as error:  # Each version of the library has its own network errors.
        if is_offline_mode():
            cause, advice = "HF_HUB_OFFLINE is set", "unset it"
        else:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            advice = "check the name and the connection"
        raise HdccError(
            f"{name} is no folder here, is not in the Hub's cache, and cannot be fetched "
            f"({cause}): {advice}, or give the model's folder"
        ) from None
