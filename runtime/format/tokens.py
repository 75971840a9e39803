"""The parts of a model's file that hold its tokens' bytes and its tokenizer.

Most tokens are two earlier ones joined, and most of a tokenizer follows from its tokens' bytes, so
neither is spelled out. See docs/spec/format.md.
"""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..errors import ArtifactError, HdccError

if TYPE_CHECKING:  # A program that runs only meshes need not import it.
    from tokenizers import Tokenizer

MAX_JOINED_SIZE = 64
MAX_TOKENIZER_SIZE = 1 << 28
"""Unpacked."""

_UNPRINTED = [*range(33), *range(127, 161), 173]
BYTE_LEVEL = {byte: byte for byte in range(256)} | {b: 256 + n for n, b in enumerate(_UNPRINTED)}
"""The character that stands for each byte, in the names of a byte-level tokenizer."""
NAMINGS: dict[str, Callable[[bytes], str]] = {
    "bytes": lambda own: own.decode("latin-1").translate(BYTE_LEVEL),
    "pieces": lambda own: own.decode(errors="replace").replace(" ", "\u2581"),
}
BPE_OPTIONS = (
    "dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk",
    "byte_fallback", "ignore_merges",
)  # fmt: skip
ADDED_OPTIONS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"


@contextmanager
def blaming_the_tokenizer(task: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library's panics are not even an Exception
        raise ArtifactError(f"malformed: the tokenizer cannot {task}: {error}") from None


class PackedTokens(NamedTuple):
    tokenizer: bytes = b""
    token_bytes: bytes = b""

    @classmethod
    def of(cls, tokenizer: str, tokens: Sequence[bytes]) -> "PackedTokens":
        """From the text of a `tokenizer.json`, and the bytes of every token of the model."""
        short = json.dumps(_shortened(json.loads(tokenizer), tokens), separators=(",", ":"))
        return cls(zlib.compress(short.encode(), 9), _pack_bytes(tokens))

    def unpack_bytes(self, vocabulary: int) -> list[bytes]:
        """Of a file that the C library has accepted."""
        if not (packed := self.token_bytes):
            return []
        bits = _number_bits(vocabulary)
        count = 2 * vocabulary * bits
        digits = np.unpackbits(np.frombuffer(packed, np.uint8), count=count, bitorder="little")
        numbers = digits.reshape(-1, bits) @ (1 << np.arange(bits, dtype=np.int32))
        tokens: list[bytes] = []
        at = -(-count // 8)
        for left, right in zip(numbers[::2].tolist(), numbers[1::2].tolist(), strict=True):
            if left == vocabulary:
                tokens.append(packed[at : (at := at + right)])
            else:
                tokens.append(tokens[left] + tokens[right])
        return tokens

    def unpack_tokenizer(self, vocabulary: int) -> "Tokenizer":
        from tokenizers import Tokenizer

        unpacker = zlib.decompressobj()
        with blaming_the_tokenizer("be unpacked"):
            text = unpacker.decompress(self.tokenizer, MAX_TOKENIZER_SIZE)
            if not unpacker.eof:
                raise ValueError(f"it is cut short, or has over {MAX_TOKENIZER_SIZE} bytes")
            if "short" not in (stored := json.loads(text)):
                return Tokenizer.from_buffer(text)
            return _lengthened(stored, self.unpack_bytes(vocabulary))


def _number_bits(vocabulary: int) -> int:
    return max(vocabulary.bit_length(), 16)


def _pack_bytes(tokens: Sequence[bytes]) -> bytes:
    bits, numbers, spelled = _number_bits(len(tokens)), [], []
    earlier: dict[bytes, int] = {}
    for token, own in enumerate(tokens):
        for cut in range(1, len(own) * (len(own) <= MAX_JOINED_SIZE)):
            if own[:cut] in earlier and own[cut:] in earlier:
                numbers += [earlier[own[:cut]], earlier[own[cut:]]]
                break
        else:
            if len(own) >> bits:
                raise HdccError(f"token {token} has {len(own):,} bytes, which is too many to store")
            numbers += [len(tokens), len(own)]
            spelled.append(own)
        earlier.setdefault(own, token)
    words = np.array(numbers, "<u4").view(np.uint8).reshape(-1, 4)
    digits = np.unpackbits(words, axis=1, count=bits, bitorder="little")
    return np.packbits(digits, bitorder="little").tobytes() + b"".join(spelled)


def _shortened(tokenizer: dict[str, Any], tokens: Sequence[bytes]) -> dict[str, Any]:
    """Any tokenizer but a plain one of byte pairs stays as it is."""
    model = tokenizer["model"]
    if model["type"] != "BPE" or sorted(model["vocab"].values()) != [*range(len(model["vocab"]))]:
        return tokenizer
    ids, merges = model["vocab"], model["merges"]
    if not all(left + right in ids for left, right in merges):
        return tokenizer

    def listed(naming: str) -> list[str | None]:
        implied = dict(enumerate(map(NAMINGS[naming], tokens)))
        return [None if implied.get(ids[n]) == n else n for n in sorted(ids, key=ids.__getitem__)]

    names = {naming: listed(naming) for naming in NAMINGS}
    naming = max(names, key=lambda naming: names[naming].count(None))
    merged = [0, *(ids[left + right] for left, right in merges)]
    short = {
        "naming": naming,
        "names": names[naming],
        "steps": [after - before for before, after in pairwise(merged)],
        "cuts": [len(left) for left, _ in merges],
    }
    return tokenizer | {"model": model | {"vocab": {}, "merges": []}, "short": short}


def _lengthened(stored: Any, tokens: Sequence[bytes]) -> "Tokenizer":
    """The pairs go straight to the library: through JSON, they would take four times as long."""
    from tokenizers import AddedToken, Tokenizer, models

    short, added = stored.pop("short"), stored["added_tokens"]
    named = NAMINGS[short["naming"]]
    names = [named(tokens[n]) if own is None else own for n, own in enumerate(short["names"])]
    merged = [names[token] for token in accumulate(short["steps"])]
    if sum(map(str.__len__, merged)) > MAX_TOKENIZER_SIZE:
        raise ValueError(f"it has over {MAX_TOKENIZER_SIZE} bytes")
    merges = [(name[:cut], name[cut:]) for name, cut in zip(merged, short["cuts"], strict=True)]
    options = {key: own for key in BPE_OPTIONS if (own := stored["model"].get(key)) is not None}
    tokenizer = Tokenizer.from_str(json.dumps(stored | {"added_tokens": []}))
    tokenizer.model = models.BPE(
        {name: token for token, name in enumerate(names)}, merges, **options
    )
    tokenizer.add_tokens([AddedToken(**{key: own[key] for key in ADDED_OPTIONS}) for own in added])
    return tokenizer
