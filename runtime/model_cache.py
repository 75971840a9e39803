"""The compiled files that stand for names on the Hub: fetched from there, or compiled here.

Each name has a folder with one file. That file is named by a hash of what it was made from, so
it is made again when the repository's files change, and is used as it is when the Hub is silent.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote

from .cache_folder import cache_folder
from .errors import HdccError, MissingFileError
from .files import WHOLE_MODEL, compile_first
from .hub import HubName, Listing, explaining, list_files

Compile = Callable[[str, str, Path], object]
"""Given a checkpoint's repository and revision, it writes the compiled file at the path."""
DOWNLOAD = "download"


def located(source: str, compile_into: Compile | None = None) -> Path:
    """The path on this machine of a file, a folder, or a name on the Hub."""
    if (name := HubName.unless_path(source)) is None:
        return Path(source)
    folder = _folder_of(name)
    try:
        listing = list_files(name)
    except HdccError as error:
        if kept := _file_in(folder):
            return kept
        if not (compile_into and _has_checkpoint(name)):
            raise MissingFileError(str(error)) from None
        listing = Listing(name.revision, {})
    file = _compiled_file(name, listing)
    if (path := folder / f"{_version(listing, file)}.hdc").exists():
        return path
    if file:
        _make(path, lambda: _download(name.repository, listing.commit, file, path))
    elif compile_into:
        _make(path, lambda: compile_into(name.repository, listing.commit, path))
    else:
        raise MissingFileError(f"{name} holds no compiled file. {compile_first(name.repository)}")
    return path


def cached_models() -> dict[str, Path]:
    """Each name with its file, or with its folder if the work on it was not finished."""
    folders = sorted(filter(Path.is_dir, cache_folder("models").glob("*")))
    return {unquote(folder.name): _file_in(folder) or folder for folder in folders}


def remove(source: str) -> None:
    from filelock import FileLock, Timeout

    if (name := HubName.parse(source)) is None or not (folder := _folder_of(name)).is_dir():
        raise HdccError(f"{source} is not in the cache: `hdcc cache` lists what is")
    try:
        with FileLock(_lock_of(folder), timeout=0):
            shutil.rmtree(folder)
    except Timeout:
        raise HdccError(f"another process is fetching or compiling {name}") from None


def _folder_of(name: HubName) -> Path:
    return cache_folder("models") / quote(str(name), safe="")


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


def _file_in(folder: Path) -> Path | None:
    return max(folder.glob("*.hdc"), key=lambda path: path.stat().st_mtime_ns, default=None)


def _has_checkpoint(name: HubName) -> bool:
    """Whether another program left it in the Hub's own cache."""
    from huggingface_hub import try_to_load_from_cache

    return not name.file and any(
        isinstance(try_to_load_from_cache(name.repository, settings, revision=name.revision), str)
        for settings in ("config.json", "adapter_config.json")
    )


def _compiled_file(name: HubName, listing: Listing) -> str | None:
    """None for a checkpoint, whose `meshes` folder may have compiled files that are not meant."""
    files = sorted(file for file in listing.files if file.endswith(".hdc"))
    if name.file:
        if name.file not in files:
            there = ", ".join(files) or "none"
            raise MissingFileError(
                f"{name.repository} has no compiled file {name.file}. It has {there}"
            )
        return name.file
    files = [file for file in files if not file.startswith("meshes/")]
    if WHOLE_MODEL in files:
        return WHOLE_MODEL
    if len(files) > 1:
        names = ", ".join(str(name._replace(file=file)) for file in files)
        raise HdccError(f"{name} holds several compiled files; name one of them: {names}")
    return files[0] if files else None


def _version(listing: Listing, file: str | None) -> str:
    """An edit of a model card does not make a new version."""
    counted = [file] if file else sorted(name for name in listing.files if not name.endswith(".md"))
    described = json.dumps([(name, listing.files[name]) for name in counted])
    return hashlib.sha256(described.encode()).hexdigest()[:16]


def _make(path: Path, write: Callable[[], object]) -> None:
    """One process writes the file while others wait. Only then does the older version go."""
    from filelock import FileLock

    folder = path.parent
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(_lock_of(folder)):
        if path.exists():
            return
        folder.mkdir(exist_ok=True)
        try:
            write()
        finally:
            shutil.rmtree(folder / DOWNLOAD, ignore_errors=True)
            if not any(folder.iterdir()):
                folder.rmdir()
        for older in set(folder.glob("*.hdc")) - {path}:
            older.unlink()


def _download(repository: str, commit: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    with explaining(repository, commit):
        fetched = hf_hub_download(
            repository, file, revision=commit, local_dir=path.with_name(DOWNLOAD)
        )
    Path(fetched).replace(path)
