"""A model's draft mesh, which follows the last stage of its file. See docs/spec/format.md."""

import hashlib
import struct
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .artifact import DIGEST_SIZE

MAGIC = b"HDCDRAFT"
HEADER = struct.Struct("<8sII32s16x")


class DraftMesh(NamedTuple):
    tokens: NDArray[np.uint32]
    """The short list, rising. The mesh gives a logit for each, and one for all other tokens."""
    program: bytes

    @property
    def size(self) -> int:
        return HEADER.size + 4 * len(self.tokens) + len(self.program) + DIGEST_SIZE

    def encode(self, owner: bytes) -> bytes:
        """What is added to the file of the model whose digest is `owner`."""
        header = HEADER.pack(MAGIC, len(self.tokens), len(self.program), owner)
        body = header + self.tokens.astype("<u4").tobytes() + self.program
        return body + hashlib.sha256(body).digest()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Read bytes that the C library has accepted."""
        tokens = np.frombuffer(data, "<u4", HEADER.unpack_from(data)[1], HEADER.size).copy()
        return cls(tokens, data[HEADER.size + tokens.nbytes : -DIGEST_SIZE])
