"""Words as text for Verilog's `$readmemh`: one a line, in two's complement."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import HdccError
from ..rows import Rows

BLOCK_SIZE = 1 << 22


def to_hex(words: Rows, bits: int) -> bytes:
    digits, size = -(-bits // 4), words.itemsize
    text = np.frombuffer(words.astype(f">u{size}").tobytes().hex().encode(), np.uint8)
    lines = np.full((words.size, digits + 1), ord("\n"), np.uint8)
    lines[:, :-1] = text.reshape(-1, 2 * size)[:, -digits:]
    return lines.tobytes()


def read_hex(path: Path, bits: int, dtype: np.dtype[np.integer]) -> Rows:
    """Also reads what `$writememh` writes: comments, and addresses that leave no gap."""
    blocks, count = [np.empty(0, dtype)], 0
    with path.open("rb") as file:
        while lines := file.readlines(BLOCK_SIZE):
            for address, text in _runs(re.sub(rb"//.*|_", b"", b"".join(lines))):
                if address is not None and address != count:
                    raise HdccError(f"{path} jumps from word {count} to word {address}")
                words = _words(text.split(), bits, path, count) << np.uint64(64 - bits)
                signed = words.view(np.int64) if dtype.kind == "i" else words
                blocks.append((signed >> 64 - bits).astype(dtype))
                count += len(words)
    return np.concatenate(blocks)


def _runs(text: bytes) -> list[tuple[int | None, bytes]]:
    first, *rest = re.split(rb"@([0-9a-fA-F]+)", text)
    return [(None, first), *((int(a, 16), b) for a, b in zip(rest[::2], rest[1::2], strict=True))]


def _words(texts: list[bytes], bits: int, path: Path, first: int) -> NDArray[np.uint64]:
    numbers = {text: _number(text, bits) for text in set(texts)}
    if None in numbers.values():
        index = next(i for i, text in enumerate(texts) if numbers[text] is None)
        raise HdccError(
            f"{path}: word {first + index} is {texts[index][:40].decode(errors='replace')}, "
            f"which is not a hexadecimal number of {bits} bits"
        )
    return np.fromiter(map(numbers.get, texts), np.uint64, len(texts))


def _number(text: bytes, bits: int) -> int | None:
    return n if re.fullmatch(rb"[0-9a-fA-F]+", text) and not (n := int(text, 16)) >> bits else None
