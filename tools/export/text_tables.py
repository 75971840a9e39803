"""What an exported program needs to take typed text: a tokenizer's tables, and a chat's pieces.

The program must never give other tokens than Python does. So only kinds of tokenizer and template
that it follows exactly are taken; for any other, it says why not, and takes token ids.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from enum import IntFlag
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Regex, pre_tokenizers

from ...runtime import Model
from ...runtime.format.tokens import BYTE_LEVEL
from .chat_pieces import ChatPieces, chat_pieces

NO_TOKEN = (1 << 32) - 1
WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
OTHER_PAIRS = (
    "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges",
)  # fmt: skip
WITH_IDS = "so give the prompt as token ids, with --ids"


class Kind(IntFlag):
    """As in `characters.h`."""

    LETTER = 1
    NUMBER = 2
    SPACE = 4
    DIGIT = 8
    BLANK = 16


class Pairs(NamedTuple):
    """A byte-level tokenizer of byte pairs."""

    byte_tokens: Sequence[int] = (NO_TOKEN,)
    merges: Sequence[tuple[int, int, int, int]] = ()
    """The two tokens, the merge's rank, and the token that it makes."""
    added: Sequence[tuple[str, int]] = ()
    splits_digits: bool = False
    start: Sequence[int] = ()
    opener: str = ""


class TextTables(NamedTuple):
    kinds: list[int]
    pairs: Pairs
    chat: ChatPieces
    no_text: str | None
    no_chat: str | None


def text_tables(model: Model) -> TextTables:
    """The reasons are fixed sentences, with nothing of the file in them."""
    if not model.file.packed_tokenizer:
        why = f"the model has no tokenizer, {WITH_IDS}"
    elif (pairs := _pairs(model)) is None:
        why = f"the model's tokenizer is not of GPT-2's or SmolLM2's kind, {WITH_IDS}"
    elif model.text.template is None:
        return TextTables(_kinds(True), pairs, ChatPieces(), None, "the model has no chat template")
    elif (chat := chat_pieces(model)) is None:
        why = f"the model's chat template does more than put the messages in a row, {WITH_IDS}"
        return TextTables(_kinds(True), pairs, ChatPieces(), None, why)
    else:
        return TextTables(_kinds(True), pairs, chat, None, None)
    return TextTables(_kinds(False), Pairs(), ChatPieces(), why, why)


def _pairs(model: Model) -> Pairs | None:
    given = json.loads(model.text.tokenizer.to_str())
    bpe, splitter, added = given["model"], given["pre_tokenizer"] or {}, given["added_tokens"]
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in splitter.get("pretokenizers", [splitter])
    ]
    if (
        bpe["type"] != "BPE"
        or any(bpe.get(key) for key in OTHER_PAIRS)
        or given["normalizer"]
        or steps not in ([WORDS], [DIGITS, WORDS])
        or (given["decoder"] or {}).get("type") != "ByteLevel"
        or any(token[flag] for token in added for flag in ("single_word", "lstrip", "rstrip"))
        or len({token["normalized"] for token in added}) > 1
    ):
        return None
    ids, start = bpe["vocab"], model.encode("")
    byte_tokens = [ids.get(chr(BYTE_LEVEL[byte]), NO_TOKEN) for byte in range(256)]
    if bpe["unk_token"] is not None and NO_TOKEN in byte_tokens:
        return None
    if model.encode("a b") != start + model.text.encode("a b", with_start=False):
        return None
    merges = [(ids[a], ids[b], rank, ids[a + b]) for rank, (a, b) in enumerate(bpe["merges"])]
    spelled = [(token["content"], token["id"]) for token in added]
    spelled.sort(key=lambda token: -len(token[0]))
    opener = str(model.provenance.get("special_tokens", {}).get("bos_token") or "")
    return Pairs(byte_tokens, sorted(merges), spelled, len(steps) > 1, start, opener)


@cache
def _kinds(for_tokenizer: bool) -> list[int]:
    """Each library is asked about every character, since they know different years of Unicode."""
    codes = np.r_[:0xD800, 0xE000 : sys.maxunicode + 1].astype("<u4")
    every, kinds = codes.tobytes().decode("utf-32-le"), np.zeros(len(codes), np.int64)
    kinds += Kind.BLANK * np.fromiter(map(str.isspace, every), bool)

    def mark(kind: Kind, pieces: Iterable[Any]) -> None:
        for _, (start, end) in pieces:
            kinds[start:end] += kind

    if for_tokenizer:
        for kind, own in (Kind.LETTER, r"\p{L}"), (Kind.NUMBER, r"\p{N}"), (Kind.SPACE, r"\s"):
            runs = pre_tokenizers.Split(Regex(f"{own}+"), "removed", invert=True)
            mark(kind, runs.pre_tokenize_str(every))
        mark(Kind.DIGIT, pre_tokenizers.Digits().pre_tokenize_str(every)[1::2])
    firsts = np.flatnonzero(np.diff(kinds, prepend=-1))
    return list((codes[firsts] * 256 + kinds[firsts]).tolist())
