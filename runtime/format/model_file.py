"""A whole model's `.hdc` file: a front, then each stage as a program. See docs/spec/format.md."""

import hashlib
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import IO, Any, NamedTuple, Protocol

import msgpack

from ..errors import ArtifactError
from ..files import beginning_with
from .artifact import DIGEST_SIZE, MAGIC, read_record
from .artifact import HEADER as PROGRAM_HEADER
from .draft import DraftMesh
from .reading import Reader
from .tokens import PackedTokens

VERSION = 2
START = MAGIC + VERSION.to_bytes(4, "little")
COMPILED_MODEL = beginning_with("a compiled model", START)
HEADER = struct.Struct("<12sIQIIIIII16x")
STAGE = struct.Struct("<II32s")
MAX_CONTEXT, MAX_EXPERTS = 1 << 20, 1 << 16
EXPERT_EXPONENT = 24
"""With this scale, an expert's input and output are Q24 values of its block."""
NO_TOKENS = PackedTokens()


class Role(IntEnum):
    TABLE = 1
    ENTRY = 2
    BLOCK = 3
    HEAD = 4
    EXPERT = 5


class Stage(NamedTuple):
    role: Role
    data: bytes
    """A program, as `artifact.encode` writes it."""


class Stages(Protocol):
    """A list of them, or something that reads each in its turn."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Stage]: ...


def write_model(
    file: IO[bytes],
    stages: Stages,
    vocabulary: int,
    context: int,
    record: dict[str, Any],
    tokens: PackedTokens = NO_TOKENS,
) -> None:
    """Into an empty file. The front comes last, since it lists the stages' hashes."""
    stops = record.get("stop_tokens", [])
    packed = msgpack.packb({key: value for key, value in record.items() if key != "stop_tokens"})
    rest = packed + tokens.tokenizer + struct.pack(f"<{len(stops)}I", *stops) + tokens.token_bytes
    file.seek(HEADER.size + len(stages) * STAGE.size + len(rest) + DIGEST_SIZE)
    listed = [STAGE.pack(role, file.write(data), data[-DIGEST_SIZE:]) for role, data in stages]
    sizes = len(packed), len(tokens.tokenizer), len(stops), len(tokens.token_bytes)
    header = HEADER.pack(START, len(stages), file.tell(), vocabulary, context, *sizes)
    front = b"".join([header, *listed, rest])
    file.seek(0)
    file.write(front + hashlib.sha256(front).digest())
    file.flush()


def encode_model(
    stages: Stages,
    vocabulary: int,
    context: int,
    record: dict[str, Any],
    tokens: PackedTokens = NO_TOKENS,
) -> bytes:
    write_model(file := io.BytesIO(), stages, vocabulary, context, record, tokens)
    return file.getvalue()


class Listed(NamedTuple):
    role: Role
    at: int
    size: int
    digest: bytes


@dataclass(frozen=True)
class ModelFile:
    """The front of a file. Stages are read when they are asked for, and not kept."""

    read: Reader
    digest: bytes
    listed: list[Listed]
    record: dict[str, Any]
    """With the `stop_tokens`, which the file has apart, for C to read."""
    vocabulary: int
    tokens: PackedTokens
    draft: DraftMesh | None = None

    @classmethod
    def open(
        cls, read: Reader, digest: bytes, draft_size: int = 0, draft_digest: bytes = b""
    ) -> "ModelFile":
        """Of a file that the C library has accepted, and found to have these digests."""
        size, vocabulary, ends = _read_header(read)
        front = _checked(read(0, ends[-1] + DIGEST_SIZE), digest)
        directory, record, tokenizer, stops, token_bytes = (front[a:b] for a, b in pairwise(ends))
        entries = list(STAGE.iter_unpack(directory))
        places = accumulate((entry[1] for entry in entries), initial=len(front))
        listed = [
            Listed(Role(r), at, n, own) for (r, n, own), at in zip(entries, places, strict=False)
        ]
        for index, stage in enumerate(listed):
            _check_record(read, f"stage {index}", stage.at, stage.size)
        about = _model_record(record) | {
            "stop_tokens": [*struct.unpack(f"<{len(stops) // 4}I", stops)]
        }
        draft = _read_draft(read, size, draft_size, draft_digest) if draft_size else None
        tokens = PackedTokens(tokenizer, token_bytes)
        return cls(read, digest, listed, about, vocabulary, tokens, draft)

    @property
    def size(self) -> int:
        return self.size_without_draft + (self.draft.size if self.draft else 0)

    @property
    def size_without_draft(self) -> int:
        return self.listed[-1].at + self.listed[-1].size

    def stage(self, index: int) -> Stage:
        """The draft mesh counts as the stage after the last, and runs as a head does."""
        if self.draft and index == len(self.listed):
            return Stage(Role.HEAD, self.draft.program)
        role, at, size, digest = self.listed[index]
        return Stage(role, _checked(self.read(at, size), digest))

    def stage_blocks(self) -> list[tuple[int, int] | None]:
        """For each stage, the first and last of the checkpoint's blocks that it stands for."""
        meshes, skipped = (dict(self.record.get(key, ())) for key in ("windows", "skipped"))
        found: list[tuple[int, int] | None] = []
        first = 0
        for stage in self.listed:
            while first in skipped:
                first = skipped.pop(first) + 1
            if stage.role is Role.BLOCK:
                found.append((first, last := meshes.get(first, first)))
                first = last + 1
            else:
                found.append(None)
        return found

    def parts(self) -> Iterator[bytes]:
        """The whole file, checked again as it is read."""
        yield _checked(self.read(0, self.listed[0].at), self.digest)
        yield from (self.stage(index).data for index in range(len(self.listed)))
        if self.draft:
            yield self.draft.encode(self.digest)

    def check(self) -> None:
        for _ in self.parts():
            pass

    @property
    def packed_tokenizer(self) -> bytes:
        return self.tokens.tokenizer


def stated_digest(read: Reader) -> bytes:
    """The hash that a file gives for itself, which nothing has checked."""
    return read(_read_header(read)[-1][-1], DIGEST_SIZE)


def _read_header(read: Reader) -> tuple[int, int, list[int]]:
    """The file's size without a draft, the vocabulary, and where each part of the front ends."""
    header = read(0, HEADER.size).ljust(HEADER.size)
    _, count, size, vocabulary, _, *sizes, stop_count, bytes_size = HEADER.unpack(header)
    parts = HEADER.size, count * STAGE.size, *sizes, 4 * stop_count, bytes_size
    return size, vocabulary, list(accumulate(parts))


def _check_record(read: Reader, name: str, at: int, size: int) -> None:
    """A program's record is the one part of it that the C library does not read."""
    own = PROGRAM_HEADER.unpack(read(at, PROGRAM_HEADER.size).ljust(PROGRAM_HEADER.size))[-1]
    try:
        read_record(read(at + max(size - DIGEST_SIZE - own, 0), min(own, size)))
    except ArtifactError as error:
        raise ArtifactError(f"{error}, in {name}") from None


def _read_draft(read: Reader, at: int, size: int, digest: bytes) -> DraftMesh:
    draft = DraftMesh.decode(_checked(read(at, size), digest))
    end = at + size - DIGEST_SIZE
    _check_record(read, "the draft", end - len(draft.program), len(draft.program))
    return draft


def _model_record(packed: bytes) -> dict[str, Any]:
    """The entries that describe the model have their types, so that readers can trust them."""
    record, text = read_record(packed), str | None
    kinds: dict[str, Any] = {"model": text, "licence": text, "blocks": int, "fitting": dict}
    kinds |= dict.fromkeys(("windows", "skipped", "meshes", "fingerprint"), list)
    for key, kind in kinds.items():
        if key in record and not isinstance(record[key], kind):
            raise ArtifactError(f"malformed: the record's `{key}` is of the wrong type")
    for key in "windows", "skipped":
        for window in record.get(key, ()):
            if not (isinstance(window, list) and [*map(type, window)] == [int, int]):
                raise ArtifactError(f"malformed: the record's `{key}` are not pairs of blocks")
    if not all(isinstance(value, int | float) for value in record.get("fingerprint", ())):
        raise ArtifactError("malformed: the record's `fingerprint` is not a list of numbers")
    return record


def _checked(sealed: bytes, digest: bytes) -> bytes:
    found = hashlib.sha256(memoryview(sealed)[:-DIGEST_SIZE]).digest()
    if not found == sealed[-DIGEST_SIZE:] == digest:
        raise ArtifactError("damaged: the file has changed since it was opened")
    return sealed
