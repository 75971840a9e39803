"""The bytes that each token stands for, as its tokenizer's own decoder has them."""

import re
from collections.abc import Iterator

from tokenizers import Tokenizer

from ...runtime.format.tokens import BYTE_LEVEL

BYTE_OF = {chr(character): byte for byte, character in BYTE_LEVEL.items()}
FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


def token_bytes(tokenizer: Tokenizer, vocabulary: int) -> list[bytes]:
    """The bytes of each token, decoded between two words, since a decoder may trim a text's ends.

    A row of the model that the tokenizer has no token for has no bytes.
    """

    def decode(*tokens: int) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=False))

    def is_word(token: int) -> bool:
        return (name := tokenizer.id_to_token(token) or "").isascii() and name.isalnum()

    word = next(([token] for token in range(vocabulary) if is_word(token)), [])
    before = decode(*word)
    after = decode(*word, *word).removeprefix(before)

    def own(token: int) -> bytes:
        text = decode(*word, token, *word).removeprefix(before).removesuffix(after)
        if "\ufffd" not in text:
            return text.encode()
        parts = _parts_of_characters(tokenizer.id_to_token(token) or "")
        return next((raw for raw in parts if raw.decode(errors="replace") == text), text.encode())

    return [own(token) for token in range(vocabulary)]


def _parts_of_characters(name: str) -> Iterator[bytes]:
    """The bytes that a token's name may stand for, as a byte fallback or in a byte-level BPE."""
    if fallback := FALLBACK.fullmatch(name):
        yield bytes.fromhex(fallback[1])
    if BYTE_OF.keys() >= set(name):
        yield bytes(BYTE_OF[character] for character in name)
