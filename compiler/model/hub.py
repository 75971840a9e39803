"""Where a model's files come from: a folder, or a repository on the Hub."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from ...runtime.hub import explaining
from ...runtime.loading import GGUF

NO_GGUF = (
    "hdcc does not read GGUF, whose weights are rounded already. Give the original model's folder "
    "or its name on the Hub, which the GGUF's model card lists as its base model"
)


@dataclass(frozen=True)
class Repository:
    """The files of a folder, or those of one commit on the Hub, which are fetched one by one."""

    name: str
    """As the user gave it."""
    folder: Path
    files: frozenset[str]
    """The names of all files, down to one folder deep, whether they are fetched yet or not."""
    on_hub: bool = False
    offline: bool = False
    """Whether the Hub did not answer, so that `files` has only those in its cache."""

    def matching(self, *patterns: str) -> list[str]:
        """A `*` does not reach into a folder."""
        return sorted(
            name
            for name in self.files
            if any(fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns)
        )

    def fetch(self, names: Iterable[str]) -> list[Path]:
        paths = {name: self.folder / name for name in names}
        for name, path in paths.items():
            if self.on_hub and not path.exists():
                with explaining(self.name, self.folder.name):
                    _download(self.name, name, self.folder.name)
        return list(paths.values())


def open_repository(model: PathLike, revision: str | None = None) -> Repository:
    """The folder of that name, or else the Hub's model. Offline, the Hub's cache stands for it."""
    name, path = str(model), Path(os.path.expanduser(model))  # noqa: PTH111  (it never raises)
    if path.is_dir():
        if revision not in (None, commit_of(path)):
            raise HdccError(f"--revision is for a model on the Hub, and {name} is a folder here")
        return Repository(name, path, _files_in(path))
    if is_gguf(path):
        raise HdccError(f"{name} is a GGUF file: {NO_GGUF}")
    if path.exists():
        raise HdccError(f"{name} is a file: give the checkpoint's folder, or its name on the Hub")
    if name.startswith((".", "~", "/")):
        raise HdccError(f"there is no folder {name}")
    with explaining(name, revision):
        return _on_the_hub(name, revision)


def is_gguf(path: Path) -> bool:
    return GGUF.recognises(path) if path.is_file() else path.suffix.lower() == ".gguf"


def commit_of(folder: Path) -> str | None:
    """The Hub's cache names a folder after the commit that it holds."""
    folder = folder.resolve()
    cached = folder.parent.name == "snapshots" and folder.parents[1].name.startswith("models--")
    return folder.name if cached else None


def _files_in(folder: Path) -> frozenset[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    found = filter(os.path.isfile, paths)
    return frozenset(path.relative_to(folder).as_posix() for path in found)


def _on_the_hub(name: str, revision: str | None) -> Repository:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    absent: list[Exception] = []
    for settings in "config.json", "adapter_config.json":
        try:
            folder = _download(name, settings, revision).parent
        except EntryNotFoundError as error:
            absent.append(error)
            continue
        with suppress(Exception):  # Each version of the library has its own network errors.
            files = frozenset(HfApi().list_repo_files(name, revision=folder.name))
            return Repository(name, folder, files, on_hub=True)
        return Repository(name, folder, _files_in(folder), on_hub=True, offline=True)
    if isinstance(absent[-1], LocalEntryNotFoundError):  # The Hub did not answer.
        raise absent[-1]
    if any(file.endswith(".gguf") for file in HfApi().list_repo_files(name, revision=revision)):
        raise HdccError(f"{name} holds GGUF files: {NO_GGUF}")
    raise HdccError(f"{name} is not a checkpoint: it has no config.json")


def _download(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision))
