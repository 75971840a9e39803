"""Captured activations on disk, named by what made them and sealed with a hash.

One file holds the input of one block for a few passages. So memory is flat in the amount of text,
an interrupted capture resumes, and commands that share text or block boundaries share files.
"""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...compiler.progress import track
from ...runtime.errors import HdccError
from ...runtime.files import PathLike, replacing
from .. import sharding
from ..hosts import Host, Pass, Window
from ..text.corpus import Article
from ..text.passages import Passages, write_articles

States = NDArray[np.float32]

TOKENS_IN_A_FILE = 1024
FILES_IN_A_PIECE = 4
"""Sums are taken piece by piece, so processes that share whole pieces get the same sums."""
SEAL_BYTES = 32
OWN_FILE = re.compile(r"\.?[0-9a-f]{32}(-\d+\.states|\.text|\.checkpoint)(\.[0-9a-f]+)?")


def digest_of(*things: Any) -> str:
    """SHA-256 of JSON data."""
    return hashlib.sha256(json.dumps(things, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Boundary:
    """The input of one block, for every passage."""

    files: list[Path]
    per_file: int
    shape: tuple[int, int]

    def read(self, passages: Collection[int]) -> States:
        states = np.empty((len(passages), *self.shape), np.float32)
        for row, passage in zip(states, passages, strict=True):
            with self.files[passage // self.per_file].open("rb", buffering=0) as file:
                file.seek(passage % self.per_file * row.nbytes)
                if file.readinto(row.data) != row.nbytes:
                    raise HdccError(f"{file.name} changed while it was in use")
        return states


@dataclass(frozen=True)
class Activations:
    """A window's input `x` and its native output `y`."""

    window: Window
    passages: Passages
    x: Boundary
    y: Boundary

    def __len__(self) -> int:
        return len(self.passages)

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def key(self) -> str:
        return digest_of([file.name for file in self.x.files + self.y.files])

    def read(self, passages: Collection[int]) -> tuple[States, States]:
        return self.x.read(passages), self.y.read(passages)

    def stream(self, most_tokens: int | None = None) -> Iterator[tuple[States, States]]:
        """`x` and the update `y - x`, a few passages at a time."""
        count = min(len(self), max(1, most_tokens // self.tokens)) if most_tokens else len(self)
        step = FILES_IN_A_PIECE * self.x.per_file
        for start in range(0, count, step):
            x, y = self.read(range(start, min(start + step, count)))
            yield x, y - x

    def shares(self) -> list["Activations"]:
        """This process's part of the passages, if it has any, for `sharding.total`."""
        files, step = _own_files(len(self.x.files)), self.x.per_file
        passages = self.passages[files.start * step : files.stop * step]
        x, y = (Boundary(edge.files[files], step, edge.shape) for edge in (self.x, self.y))
        return [Activations(self.window, passages, x, y)] if len(passages) else []


class Store:
    """A folder of activations, and of the checkpoints of unfinished training."""

    def __init__(self, host: Host, folder: PathLike) -> None:
        self.host, self.folder = host, Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.captured = self.reused = 0
        """Counts of files."""
        self._sound: set[Path] = set()
        self._checkpoints: set[Path] = set()
        # A name or a revision would not tell a folder from the same folder after more training.
        probe = host.final_states(np.arange(16)[None] * 7 % host.vocabulary)
        self._model = digest_of(
            host.describe(), hashlib.sha256(host.numpy(probe).tobytes()).hexdigest()
        )

    def capture(
        self, passages: Passages, window: Window, upstream: Sequence[Any] = ()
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
        return Activations(window, passages, edges[first], edges[after])

    def boundaries(
        self, passages: Passages, places: Iterable[int], upstream: Sequence[Any] = ()
    ) -> dict[int, Boundary]:
        """The inputs of these blocks, from one pass over whatever is not yet on disk.

        Under `torchrun`, each process captures and holds only its own share.
        """
        count, tokens = passages.tokens.shape
        per_file = max(1, TOKENS_IN_A_FILE // tokens)
        groups = [passages.tokens[start : start + per_file] for start in range(0, count, per_file)]
        altered = sorted((program.blocks, program.digest) for program in upstream)
        places, shape = sorted(places), (tokens, self.host.width)
        numbers = range(len(groups))
        own = numbers[_own_files(len(groups))]

        @cache
        def name(number: int, programs: int) -> str:
            return digest_of(self._model, groups[number].tolist(), altered[:programs])[:32]

        def path(number: int, place: int) -> Path:
            """Only the programs before a place count, so a later capture carries on from it."""
            programs = sum(blocks[0] < place for blocks, _ in altered)
            return self.folder / f"{name(number, programs)}-{place}.states"

        lacking = sum(not path(n, place).exists() for n in own for place in places)
        check_room(self.folder, lacking * groups[0].size * self.host.width * 4)
        for n in track(own, "Capturing"):
            if not (missing := [place for place in places if not self._holds(path(n, place))]):
                continue
            run = self.host.start(groups[n])
            start = next((p for p in range(missing[0], 0, -1) if self._holds(path(n, p))), 0)
            states = run.embedded
            if start:
                kept = Boundary([path(n, start)], per_file, shape)
                states = self.host.array(kept.read(range(len(groups[n]))))
            for place in missing:
                states, start = _advanced(run, states, start, place, upstream), place
                self._write(path(n, place), place, self.host.numpy(states))
        return {p: Boundary([path(n, p) for n in numbers], per_file, shape) for p in places}

    def written(self, count: int, tokens: int, seed: int) -> list[Article]:
        """`write_articles`, kept like activations."""
        path = self.folder / f"{digest_of(self._model, count, tokens, seed)[:32]}.text"

        def texts() -> Any:
            if not self._holds(path):
                articles = write_articles(self.host, count, tokens, seed)
                self._seal(path, json.dumps([article.text for article in articles]).encode())
            return json.loads(path.read_bytes()[:-SEAL_BYTES])

        return [Article("", text) for text in sharding.led(texts)]

    def checkpoint(self, *identity: Any) -> Path:
        """Where the training that `identity` describes keeps its state."""
        path = self.folder / f"{digest_of(self._model, identity)[:32]}.checkpoint"
        self._checkpoints.add(path)
        return path

    def finish(self, keep_activations: bool) -> None:
        """Once the result is saved: remove its checkpoints, or every file that a store made."""
        for path in self._checkpoints:
            path.unlink(missing_ok=True)
        if not keep_activations:
            for path in list(self.folder.glob("*")):  # those of abandoned runs too
                if OWN_FILE.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            with suppress(OSError):  # it holds something else too
                self.folder.rmdir()

    def abandon(self, keep_activations: bool) -> None:
        """After an error: leave nothing behind, unless the folder holds work worth resuming."""
        if not self.reused and not any(path.exists() for path in self._checkpoints):
            self.finish(keep_activations)

    def describe(self) -> dict[str, int]:
        return {"files_captured": self.captured, "files_reused": self.reused}

    def _holds(self, path: Path) -> bool:
        if path not in self._sound and path.exists():
            data = memoryview(path.read_bytes())
            if hashlib.sha256(data[:-SEAL_BYTES]).digest() == data[-SEAL_BYTES:]:
                self._sound.add(path)
                self.reused += 1
        return path in self._sound

    def _write(self, path: Path, place: int, states: States) -> None:
        if not np.isfinite(states).all():
            raise HdccError(f"the input of block {place} is not finite: try --dtype float32")
        self._seal(path, np.ascontiguousarray(states).data)

    def _seal(self, path: Path, data: bytes | memoryview) -> None:
        with replacing(path) as file:
            file.write(data)
            file.write(hashlib.sha256(data).digest())
        self._sound.add(path)
        self.captured += 1

    def _hand_to_leader(self, *boundaries: Sequence[Path]) -> None:
        """Training draws from all of the text. Processes that share a folder send nothing."""
        if sharding.processes() == 1:
            return
        own = [file for files in boundaries for file in files[_own_files(len(files))]]
        owners = sharding.gathered([(file.name, sharding.rank()) for file in own])
        lacking = sharding.led(lambda: [o for o in owners if not self._holds(self.folder / o[0])])
        for name, owner in lacking:
            data = sharding.led((self.folder / name).read_bytes, by=owner)
            sharding.led(partial(self._seal, self.folder / name, data[:-SEAL_BYTES]))


def check_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise HdccError(
            f"the activations need {needed / 1e9:.1f} GB, and {folder} has "
            f"{free / 1e9:.1f} GB free: lower --passages, or work on another disk"
        )


def _own_files(count: int) -> slice:
    pieces = sharding.share(-(-count // FILES_IN_A_PIECE))
    return slice(pieces.start * FILES_IN_A_PIECE, pieces.stop * FILES_IN_A_PIECE)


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
    with tempfile.TemporaryDirectory(prefix="hdcc-") as scratch:
        yield Store(host, cache or scratch)
