"""Packs text by arithmetic coding on a model's logits. It needs `pip install constriction`.

    python pack.py pack model.hdc < book.txt > book.packed
    python pack.py unpack model.hdc < book.packed > book.txt

Packing feeds the model many tokens at a time, and unpacking one, perhaps on another kind of CPU.
A logit that differed between the two could garble all the rest.
"""

import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

import constriction
import numpy as np
from hdcc.runtime import HdccError, InputError, Model, load_whole

Categorical, coding = constriction.stream.model.Categorical, constriction.stream.queue
END = 256
"""After the model's tokens come 256 symbols for plain bytes, and this one to end some tokens."""
STEPS = 64
WEIGHTS = np.array([int(2**32 * (Decimal(-n) / STEPS).exp()) for n in range(23 * STEPS)], float)
"""e^-x as whole numbers, whose sums are exact. libm's `exp` differs between machines."""
HEADER = struct.Struct("<4sII")
"""The start of the model's digest, the number of symbols, and the text's checksum."""


def odds(logits: np.ndarray) -> Categorical:
    below = np.minimum((logits.max() - logits) * STEPS, len(WEIGHTS) - 1).astype(int)
    return Categorical(np.append(WEIGHTS[below], np.zeros(END + 1)), lazy=True, perfect=False)


def spelled(model: Model, text: str) -> list[int]:
    """Tokens wherever they give the text back as it is, and plain bytes elsewhere."""
    with suppress(InputError):
        if model.decode(tokens := model.text.encode(text, with_start=False)) == text:
            return [*tokens, model.vocabulary + END]
    if len(text) == 1:
        return [model.vocabulary + byte for byte in text.encode(errors="surrogateescape")]
    return spelled(model, text[: len(text) // 2]) + spelled(model, text[len(text) // 2 :])


def predictions(model: Model, symbols: list[int], count: int, chunk: int) -> Iterator[Categorical]:
    """For each symbol, from those before it. When a window is full, the next has half of it."""
    opening = model.encode("\n") or [0]
    window = min(model.context, 2048) - len(opening)

    def tokens(start: int, stop: int) -> list[int]:
        return [s if s < model.vocabulary else opening[-1] for s in symbols[start:stop]]

    done = 0
    while done < count:
        stream, start = model.stream(), max(done - window // 2, 0)
        yield odds(stream(opening + tokens(start, done), last=True))
        end = min(start + window + 1, count)
        for at in range(done, end - 1, chunk):
            yield from map(odds, stream(tokens(at, min(at + chunk, end - 1))))
        done = end


def pack(model: Model, data: bytes, chunk: int = 96) -> bytes:
    symbols, coder = spelled(model, data.decode(errors="surrogateescape")), coding.RangeEncoder()
    for at, predicted in enumerate(predictions(model, symbols, len(symbols), chunk)):
        coder.encode(symbols[at], predicted)
    header = HEADER.pack(bytes.fromhex(model.digest), len(symbols), zlib.crc32(data))
    body = header + coder.get_compressed().astype("<u4").tobytes()
    return body + zlib.crc32(body).to_bytes(4)


def unpack(model: Model, packed: bytes) -> bytes:
    if len(body := packed[:-4]) < HEADER.size or zlib.crc32(body).to_bytes(4) != packed[-4:]:
        raise InputError("this is damaged, or is no packed text")
    digest, count, checksum = HEADER.unpack_from(body)
    if not model.digest.startswith(digest.hex()):
        raise InputError("this was packed with another model")
    coder = coding.RangeDecoder(np.frombuffer(body[HEADER.size :], "<u4").astype(np.uint32))
    symbols, data, start = list[int](), bytearray(), 0
    for predicted in predictions(model, symbols, count, chunk=1):
        symbols.append(coder.decode(predicted))
        if (other := symbols[-1] - model.vocabulary) >= 0:
            data += model.decode(symbols[start:-1]).encode() if other == END else bytes([other])
            start = len(symbols)
    if zlib.crc32(data) != checksum:
        raise InputError("the text came back changed: use the libraries' versions that packed it")
    return bytes(data)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not (work := {"pack": pack, "unpack": unpack}.get(sys.argv[1])):
        sys.exit(__doc__)
    try:
        sys.stdout.buffer.write(work(load_whole(sys.argv[2]), sys.stdin.buffer.read()))
    except (HdccError, OSError) as error:
        sys.exit(f"pack.py: {error}")
