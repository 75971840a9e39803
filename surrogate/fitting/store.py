"""Captured activations on disk, in the compiler's disk cache.

One file holds the input of one block for a chunk of passages. So memory is flat in the amount of
text, an interrupted capture resumes, and commands that share text or block boundaries share files.
"""

import hashlib
import json
import math
import os
import re
import shutil
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.filesize import decimal

from ...compiler.disk_cache import Arrays, DiskCache, Folder
from ...compiler.graph.ops import Array
from ...compiler.progress import track
from ...compiler.prompts import FITTING
from ...compiler.scratch import scratch_folder
from ...runtime.errors import HdccError
from ...runtime.files import PathLike
from .. import sharding
from ..hosts import Host, Pass, Window
from ..text.passages import Passages
from ..text.written import Written, not_finite, write
from .mix import Mix

if sys.platform != "win32":
    import fcntl

States = NDArray[np.float32]

OWN_FILE = re.compile(r"\.?[0-9a-f]{24,32}(-\w+)?\.(states|text|checkpoint)(\.[0-9a-f]+)?")
CHECKPOINT = "state.checkpoint"


def digest_of(*things: Any) -> str:
    """SHA-256 of JSON data."""
    return hashlib.sha256(json.dumps(things, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Boundary:
    """The input of one block, for every passage."""

    files: list[Path]
    """There is one file for each chunk."""
    passages: Mix
    width: int

    def read(
        self, passages: Sequence[int], tokens: int | None = None, starts: Iterable[int] = ()
    ) -> States:
        """Whole passages of one length, or `tokens` of each passage from its place in `starts`."""
        lengths, mix = self.passages.lengths, self.passages
        states = np.empty((len(passages), tokens or lengths[passages[0]], self.width), np.float32)
        for out, passage, start in zip(states, passages, chain(starts, repeat(0)), strict=False):
            chunk, row = mix.places[passage]
            with self.files[chunk].open("rb", buffering=0) as file:
                file.seek((row * lengths[passage] + start) * out[0].nbytes)
                if file.readinto(out.data) != out.nbytes:
                    raise HdccError(f"{file.name} changed while it was in use")
        return states

    def chunk(self, number: int) -> States:
        return _read_chunk(self.files[number], (*self.passages.chunks[number].shape, self.width))


@dataclass(frozen=True)
class Activations:
    """A window's input `x` and its native output `y`."""

    window: Window
    x: Boundary
    y: Boundary

    @classmethod
    def between(cls, edges: Mapping[int, Boundary], window: Window) -> "Activations":
        return cls(window, edges[window[0]], edges[window[1] + 1])

    def __len__(self) -> int:
        return len(self.passages)

    @property
    def passages(self) -> Mix:
        return self.x.passages

    @property
    def key(self) -> str:
        return digest_of([file.name for file in self.x.files + self.y.files])

    def read(
        self, passages: Sequence[int], tokens: int | None = None, starts: Sequence[int] = ()
    ) -> tuple[States, States]:
        """The input and the output of these passages, as `Boundary.read` gives each."""
        return self.x.read(passages, tokens, starts), self.y.read(passages, tokens, starts)

    def stream(self, most_tokens: int | None = None) -> Iterator[tuple[States, States]]:
        """`x` and the update `y - x`, chunk by chunk."""
        passages = self.passages.first(most_tokens) if most_tokens else self.passages
        for number in range(len(passages.chunks)):
            x = self.x.chunk(number)
            yield x, self.y.chunk(number) - x

    def shares(self) -> list["Activations"]:
        """This process's part of the passages, if it has any, for `sharding.total`."""
        own = sharding.share(len(self.x.files))
        passages = replace(self.passages, chunks=self.passages.chunks[own])
        x, y = (Boundary(edge.files[own], passages, edge.width) for edge in (self.x, self.y))
        return [Activations(self.window, x, y)] if len(passages) else []


class Store:
    """A folder of activations, and of the checkpoints of unfinished training.

    Several runs may use one folder. Each holds a shared lock on it, and none removes activations
    while another holds its lock.
    """

    def __init__(self, host: Host, folder: PathLike) -> None:
        self.host, self.folder = host, Path(folder)
        self._files, self._checkpoints = Folder(folder), Folder(folder)
        # A name or a revision would not tell a folder from the same folder after more training.
        probe = host.final_states(
            np.arange(min(16, host.context or 16))[None] * 7 % host.vocabulary
        )
        if not np.isfinite(host.numpy(host.logits(probe[0]))).all():
            raise not_finite(host, "its logits")
        self._model = host.describe(), hashlib.sha256(host.numpy(probe).tobytes()).hexdigest()
        self._cache = DiskCache(self._files).made_from(self._model)
        self._lock = _shared_lock(self.folder)
        weakref.finalize(self, os.close, self._lock)

    @property
    def captured(self) -> int:
        """How many files were written."""
        return len(self._files.written)

    @property
    def reused(self) -> int:
        """How many files were found on disk."""
        return len(self._files.found)

    def capture(
        self, passages: Passages | Mix, window: Window, upstream: Sequence[Any] = ()
    ) -> Activations:
        """`upstream` holds programs for earlier windows. They alter `x`; `y` stays native, so that
        a mesh also learns to undo their errors.
        """
        self.host.check_window(window)
        spans = [*sorted(program.blocks for program in upstream), window]
        if any(before[1] >= after[0] for before, after in pairwise(spans)):
            raise HdccError("upstream windows must come before the window, and must not overlap")
        first, after = window[0], window[1] + 1
        edges = self.boundaries(passages, [after] if upstream else [first, after])
        edges |= self.boundaries(passages, [first], upstream) if upstream else {}
        self._hand_to_leader(edges[first].files, edges[after].files)
        return Activations.between(edges, window)

    def boundaries(
        self, passages: Passages | Mix, places: Iterable[int], upstream: Sequence[Any] = ()
    ) -> dict[int, Boundary]:
        """The inputs of these blocks, from one pass over whatever is not yet on disk.

        Under `torchrun`, each process captures and holds only its own share.
        """
        mix, width = Mix.of(passages), self.host.width
        altered = sorted((program.blocks, program.digest) for program in upstream)
        places, chunks, numbers = sorted(places), mix.chunks, range(len(mix.chunks))
        own = numbers[sharding.share(len(chunks))]

        @cache
        def made_from(number: int, programs: int) -> DiskCache:
            return self._cache.made_from(chunks[number], altered[:programs])

        def path(number: int, place: int) -> Path:
            """Only the programs before a place count, so a later capture carries on from it."""
            programs = sum(blocks[0] < place for blocks, _ in altered)
            return self.folder / made_from(number, programs).key(f"{place}.states")

        lacking = sum(chunks[n].size for n in own for p in places if not path(n, p).exists())
        check_room(self.folder, lacking * width * 4)
        for n in track(own, "Capturing"):
            if not (missing := [p for p in places if path(n, p).name not in self._files]):
                continue
            run = self.host.start(chunks[n])
            start = next((p for p in range(missing[0], 0, -1) if path(n, p).name in self._files), 0)
            states = run.embedded
            if start:
                states = self.host.array(_read_chunk(path(n, start), (*chunks[n].shape, width)))
            for place in missing:
                states, start = _advanced(run, states, start, place, upstream), place
                self._write(path(n, place), place, self.host.numpy(states))
        return {p: Boundary([path(n, p) for n in numbers], mix, width) for p in places}

    def written(self, count: int, tokens: int, seed: int, **manner: Any) -> Written:
        """`write`, from the prompts for fitting, kept like activations."""
        cache, kinds = self._cache.made_from(FITTING, count, tokens, seed, manner), list(FITTING)

        def make() -> Arrays:
            written = write(self.host, FITTING, count, tokens, seed, **manner)
            return {"tokens": written.tokens, "kinds": list(map(kinds.index, written.kinds))}

        kept = sharding.led(lambda: cache.once("written.text", make))
        return Written(kept["tokens"], [kinds[n] for n in kept["kinds"]])

    def checkpoints(self, *identity: Any) -> DiskCache:
        """Where the training that `identity` describes keeps its state, as `CHECKPOINT`."""
        return DiskCache(self._checkpoints).made_from(self._model, identity)

    def finish(self, keep_activations: bool) -> None:
        """Once the result is saved: remove its checkpoints, or every file that a store made."""
        self._checkpoints.remove_used()
        if not keep_activations and _is_only_holder(self._lock):
            for path in list(self.folder.glob("*")):  # those of abandoned runs too
                if OWN_FILE.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            with suppress(OSError):  # it holds something else too
                self.folder.rmdir()
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    def abandon(self, keep_activations: bool) -> None:
        """After an error: leave nothing behind, unless the folder holds work worth resuming."""
        if not (self.reused or self._checkpoints.found or self._checkpoints.written):
            self.finish(keep_activations)

    def describe(self) -> dict[str, int]:
        return {"files_captured": self.captured, "files_reused": self.reused}

    def _write(self, path: Path, place: int, states: States) -> None:
        if not np.isfinite(states).all():
            raise not_finite(self.host, f"the input of block {place}")
        self._files.write(path.name, np.ascontiguousarray(states).data)

    def _hand_to_leader(self, *boundaries: Sequence[Path]) -> None:
        """Training draws from all of the text. Processes that share a folder send nothing."""
        if sharding.processes() == 1:
            return
        own = [file for files in boundaries for file in files[sharding.share(len(files))]]
        owners = sharding.gathered([(file.name, sharding.rank()) for file in own])
        for name, owner in sharding.led(lambda: [o for o in owners if o[0] not in self._files]):
            data = sharding.led(partial(self._files.read, name), by=owner)
            sharding.led(partial(self._files.write, name, data))


def check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise HdccError(
            f"the disk is too full: the work needs {decimal(needed)} more in {folder}, which has "
            f"{decimal(free)} free. Make room, work on another disk, or lower --passages"
        )


def _shared_lock(folder: Path) -> int:
    """A descriptor of the folder. Activations reveal their text, so a new folder is private."""
    if sys.platform == "win32":
        raise HdccError("fitting a mesh in a framework's model needs Linux or macOS, or WSL")
    while True:  # a run that is just ending may remove the folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                return descriptor
            os.close(descriptor)


def _is_only_holder(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_chunk(path: Path, shape: tuple[int, ...]) -> States:
    return np.fromfile(path, np.float32, math.prod(shape)).reshape(shape)


def _advanced(run: Pass, states: Array, start: int, stop: int, upstream: Sequence[Any]) -> Array:
    """From the input of block `start` to that of `stop`, through any programs between them."""
    for program in sorted(upstream, key=lambda program: program.blocks):
        first, last = program.blocks
        if start <= first < stop:
            x = run.host.numpy(run.run(states, start, first))
            states, start = run.host.array(program(x)), last + 1
    return run.run(states, start, stop)


@contextmanager
def opened_store(host: Host, cache: PathLike | None) -> Iterator[Store]:
    """The user's cache, or a folder that lasts as long as the block."""
    with scratch_folder() as scratch:
        yield Store(host, cache or scratch)
