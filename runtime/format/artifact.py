"""The `.hdc` file, to and from the IR. See docs/spec/format.md. Only the C library validates."""

import hashlib
import itertools
import math
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from ..errors import ArtifactError
from ..files import PathLike, beginning_with
from .ir import DESCRIPTIONS, MAX_ARGUMENTS, Opcode, Operation

MAGIC = b"\x89HDCC\r\n\x1a"
VERSION = 1
COMPILED_MESH = beginning_with("a compiled mesh", MAGIC + VERSION.to_bytes(4, "little"))
MAX_FILE_SIZE = 1 << 30
MAX_RECORD_CONTAINERS = 1 << 16
MAX_RECORD_DEPTH = 32
ALIGNMENT = 64
DIGEST_SIZE = 32
HEADER = struct.Struct("<8sIIIiIiiII20x")
OPERATION = struct.Struct("<BBxxI4i8H")
SCALARS = frozenset({str, int, bool, type(None)})
NOT_PLAIN = "malformed: the record is not msgpack of plain JSON data"


@dataclass(frozen=True)
class Artifact:
    operations: list[Operation]
    exponent: int
    input_bits: int
    model: str | None = None
    blocks: tuple[int, int] | None = None
    record: dict[str, Any] = field(default_factory=dict)


def encode(artifact: Artifact) -> bytes:
    model, record = (artifact.model or "").encode(), msgpack.packb(artifact.record)
    body = bytearray(HEADER.size)
    for op in artifact.operations:
        parameters = [op.parameters[name] for name in op.description.parameters]
        body += OPERATION.pack(
            op.code,
            len(op.arguments),
            op.width,
            *(*parameters, 0, 0, 0, 0)[:4],
            *(op.arguments + (0,) * MAX_ARGUMENTS)[:MAX_ARGUMENTS],
        )
    body += model
    for op in artifact.operations:
        if op.description.tables:
            body += bytes(-len(body) % ALIGNMENT)
        for table in op.description.tables:
            body += np.ascontiguousarray(op.tables[table.name], table.dtype).data
    body += record
    HEADER.pack_into(
        body,
        0,
        MAGIC,
        VERSION,
        len(body) + DIGEST_SIZE,
        len(artifact.operations),
        artifact.exponent,
        artifact.input_bits,
        *(artifact.blocks or (-1, -1)),
        len(model),
        len(record),
    )
    body += hashlib.sha256(body).digest()
    return bytes(body)


def decode(data: bytes) -> Artifact:
    """Read bytes that the C library has accepted. The tables are views of `data`."""
    header = HEADER.unpack_from(data)
    count, exponent, input_bits, first, last, model_size, record_size = header[3:]
    at = HEADER.size + count * OPERATION.size
    records = OPERATION.iter_unpack(data[HEADER.size : at])
    model = str(data[at : at + model_size], errors="replace")
    at += model_size

    operations: list[Operation] = []
    for number, arity, width, *rest in records:
        code, arguments = Opcode(number), tuple(rest[4 : 4 + arity])
        description = DESCRIPTIONS[code]
        parameters = dict(zip(description.parameters, rest, strict=False))
        op = Operation(code, width, arguments, parameters, {})
        if description.tables:
            at += -at % ALIGNMENT
        for name, dtype, axes in description.tables:
            shape = tuple(axes(op, [operations[argument] for argument in arguments]).values())
            op.tables[name] = np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape)
            at += op.tables[name].nbytes
        operations.append(op)

    blocks = (first, last) if first >= 0 else None
    record = read_record(data[at : at + record_size])
    return Artifact(operations, exponent, input_bits, model or None, blocks, record)


def read_record(packed: bytes) -> dict[str, Any]:
    containers = itertools.count(1)

    def counted(container: Any) -> Any:
        if next(containers) > MAX_RECORD_CONTAINERS:
            raise ArtifactError(
                f"over a limit: a record may have {MAX_RECORD_CONTAINERS} maps and lists"
            )
        return container

    try:
        # Unpacking reserves room for the entries that a list claims, so first see that they exist.
        skimmer = msgpack.Unpacker(max_buffer_size=len(packed))
        skimmer.feed(packed)
        skimmer.skip()
        record = msgpack.unpackb(packed, object_hook=counted, list_hook=counted, ext_hook=_no_ext)
    except ArtifactError:
        raise
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ArtifactError(NOT_PLAIN) from error
    if not isinstance(record, dict):
        raise ArtifactError("malformed: the record is not a map")
    _check_plain(record, 1)
    return record


def _no_ext(code: int, data: bytes) -> None:
    raise ArtifactError(NOT_PLAIN)


def _check_plain(container: dict[Any, Any] | list[Any], depth: int) -> None:
    if depth > MAX_RECORD_DEPTH:
        raise ArtifactError(f"over a limit: a record may nest {MAX_RECORD_DEPTH} deep")
    if isinstance(container, dict) and bytes in map(type, container):
        raise ArtifactError(NOT_PLAIN)
    for entry in container.values() if isinstance(container, dict) else container:
        kind = type(entry)
        if kind is dict or kind is list:
            _check_plain(entry, depth + 1)
        elif kind not in SCALARS and not (kind is float and math.isfinite(entry)):
            raise ArtifactError(NOT_PLAIN)


def read(path: PathLike) -> bytes:
    """A file's bytes; of one that is no artifact, just enough for the validator to say so."""
    with Path(path).open("rb", buffering=0) as file:
        start = file.read(len(MAGIC))
        if start != MAGIC:
            return start
        if os.fstat(file.fileno()).st_size > MAX_FILE_SIZE:
            raise ArtifactError(f"over a limit: a file may have {MAX_FILE_SIZE} bytes")
        file.seek(0)
        return file.readall()
