"""A trace on disk: writing ours, and finding where someone else's first differs from it."""

import json
import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ...runtime import HdccError
from ...runtime.array_files import read_array
from ...runtime.literal.step import Signal
from ...runtime.rows import Rows
from ...runtime.verify.hex_files import read_hex, to_hex
from ...runtime.verify.tracing import Tracer

MANIFEST = "trace.json"
FOREIGN = "{} is not from hdcc trace: choose another folder"
TRACE_FILE = re.compile(r"((in|out)put(_float32)?|\d{3,4}_[a-z_]+)\.(npy|hex)")


def trace_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if TRACE_FILE.fullmatch(path.name))


def write_trace(tracer: Tracer, folder: Path) -> dict[str, Any]:
    """Returns the manifest. An earlier trace in the folder is replaced once this one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier, ours = trace_files(folder), _earlier_signals(folder / MANIFEST)
    if foreign := [path for path in earlier if path.stem not in ours]:
        raise HdccError(FOREIGN.format(foreign[0]))
    words = math.prod(tracer.leading)
    needed = sum(words * s.size * (s.dtype.itemsize + 1 + -(-s.bits // 4)) for s in tracer.signals)
    if needed > shutil.disk_usage(folder).free:
        raise HdccError(
            f"the trace needs {needed:,} bytes, more than {folder} has free: "
            "take fewer tokens, or use --no-counts"
        )

    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        draft = Path(scratch)
        entries = {s.name: _begin(draft, s, tracer.leading) for s in tracer.signals}
        for signal, table in tracer.tables():
            entries[signal.name] = _begin(draft, signal, ())
            _append(draft, signal, table)
        for _, chunk in tracer.chunks():
            for signal in tracer.signals:
                _append(draft, signal, chunk[signal.name])
        manifest = {"artifact": tracer.digest, "signals": entries}
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
        for path in earlier:
            path.unlink()
        for path in draft.iterdir():
            path.replace(folder / path.name)
    return manifest


def _earlier_signals(manifest: Path) -> set[str]:
    try:
        return set(json.loads(manifest.read_bytes())["signals"]) if manifest.exists() else set()
    except (ValueError, TypeError, KeyError, RecursionError):
        raise HdccError(FOREIGN.format(manifest)) from None


def _begin(folder: Path, signal: Signal, leading: tuple[int, ...]) -> dict[str, Any]:
    shape = leading + signal.shape
    with (folder / f"{signal.name}.npy").open("wb") as file:
        header = {"descr": signal.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    (folder / f"{signal.name}.hex").touch()
    axes = ["sequence", "token"][2 - len(leading) :] + list(signal.axes)
    return {"axes": axes, "shape": shape, "bits": signal.bits, "signed": signal.signed}


def _append(folder: Path, signal: Signal, words: Rows) -> None:
    for suffix, data in ("npy", words.tobytes()), ("hex", to_hex(words, signal.bits)):
        with (folder / f"{signal.name}.{suffix}").open("ab") as file:
            file.write(data)


def compare_trace(tracer: Tracer, paths: list[Path]) -> str | None:
    """The first difference: at the earliest token, in the earliest signal that has a file."""
    tables = list(tracer.tables())
    known = {signal.name for signal in tracer.signals} | {signal.name for signal, _ in tables}
    if strangers := [path for path in paths if path.stem not in known]:
        raise HdccError(f"{strangers[0]} is not a signal of this artifact on these inputs")
    for signal, table in tables:
        for path, found in _read(signal, paths, ()):
            if (place := _first(table[None], found)) is not None:
                return _describe(path, signal, [], place, table[None], found)

    theirs = [(s, *pair) for s in tracer.signals for pair in _read(s, paths, tracer.leading)]
    for first, chunk in tracer.chunks():
        differences = []
        for signal, path, words in theirs:
            expected = chunk[signal.name]
            found = words[first : first + len(expected)]
            if (place := _first(expected, found)) is not None:
                sequence, token = divmod(first + place[0], tracer.leading[-1])
                when = [f"sequence {sequence}", f"token {token}"][2 - len(tracer.leading) :]
                differences.append((token, _describe(path, signal, when, place, expected, found)))
        if differences:
            return min(differences, key=lambda difference: difference[0])[1]
    return None


def _read(
    signal: Signal, paths: list[Path], leading: tuple[int, ...]
) -> Iterator[tuple[Path, Rows]]:
    shape = leading + signal.shape
    for path in (path for path in paths if path.stem == signal.name):
        is_hex = path.suffix == ".hex"
        words = read_hex(path, signal.bits, signal.dtype) if is_hex else read_array(path)
        if signal.name.endswith("float32") and words.dtype == np.float32:
            words = words.view(np.uint32)
        if words.dtype.kind not in "iu" or words.size != math.prod(shape):
            raise HdccError(
                f"{path} holds {words.size:,} {'words' if is_hex else words.dtype.name}; "
                f"expected {math.prod(shape):,} integers, as {list(shape)}"
            )
        yield path, words.reshape(-1, *signal.shape)


def _first(expected: Rows, found: Rows) -> tuple[int, ...] | None:
    differs = expected != found
    return (
        tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
        if differs.any()
        else None
    )


def _describe(
    path: Path, signal: Signal, when: list[str], place: tuple[int, ...], expected: Rows, found: Rows
) -> str:
    where = [f"{axis} {index}" for axis, index in zip(signal.axes, place[1:], strict=True)]
    return (
        f"{', '.join([str(path), *when, *where])}: "
        f"{found[place]}, where the literal engine has {expected[place]}"
    )
