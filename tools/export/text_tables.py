"""What an exported program needs to take typed text: a tokenizer's tables, and a chat's pieces.

The program must never give other tokens than Python does. So only kinds of tokenizer and template
that it follows exactly are taken; for any other, it says why not, and takes token ids.
"""

import json
import sys
from collections.abc import Iterable, Sequence
from enum import IntEnum, IntFlag
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Regex, pre_tokenizers

from ...runtime import HdccError, Model
from ...runtime.feeds import Sampling
from ...runtime.format.tokens import BYTE_LEVEL
from ...runtime.text.control import ControlTokens
from .chat_pieces import ChatPieces, chat_pieces

NO_TOKEN = (1 << 32) - 1
WORDS = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
UNSUPPORTED_BPE_OPTIONS = (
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


class Author(IntEnum):
    """Who wrote a part of a chat, as in `characters.h`."""

    USER = 0
    ASSISTANT = 1
    TEMPLATE = 2


class Pairs(NamedTuple):
    """A byte-level BPE tokenizer."""

    byte_tokens: Sequence[int] = (NO_TOKEN,)
    merges: Sequence[tuple[int, int, int, int]] = ()
    """The two tokens, the merge's rank, and the token that it makes."""
    added: Sequence[tuple[str, int, Author]] = ()
    """Each added token's text and id, and the first author who may make it."""
    splits_digits: bool = False
    start: Sequence[int] = ()
    bos_token: str = ""
    longest: int = 1
    """The bytes of the longest token."""


class TextTables(NamedTuple):
    kinds: list[int]
    most_input: int
    pairs: Pairs = Pairs()
    chat: ChatPieces = ChatPieces()
    sampling: Sampling = Sampling()
    no_text: str | None = None
    no_chat: str | None = None


def text_tables(model: Model) -> TextTables:
    """The reasons are fixed sentences, with nothing of the file in them."""
    pairs = _pairs(model) if model.file.packed_tokenizer else None
    most_input = min(4 * model.text.most_characters(model.context), 1 << 31)
    tables = TextTables(_kinds(pairs is not None), most_input, pairs or Pairs())
    if pairs is None:
        why = f"the model has no tokenizer, {WITH_IDS}"
        if model.file.packed_tokenizer:
            why = f"the model's tokenizer is not of GPT-2's or SmolLM2's kind, {WITH_IDS}"
        return tables._replace(no_text=why, no_chat=why)
    if model.text.template is None:
        return tables._replace(no_chat="the model has no chat template")
    if _merges_make_a_control_token(model, pairs):
        return tables._replace(no_chat=f"a control token is also an ordinary word, {WITH_IDS}")
    if (chat := chat_pieces(model)) is None:
        why = f"the model's chat template does more than put the messages in a row, {WITH_IDS}"
        return tables._replace(no_chat=why)
    try:
        return tables._replace(chat=chat, sampling=Sampling.of(**model.text.sampling))
    except HdccError:
        return tables._replace(no_chat="the model's own sampling settings are out of range")


def _merges_make_a_control_token(model: Model, pairs: Pairs) -> bool:
    merged, splitter = {merge[-1] for merge in pairs.merges}, model.text.tokenizer.pre_tokenizer
    return any(
        token in merged and len(splitter.pre_tokenize_str(name)) == 1
        for name, token in model.text.control.ids.items()
    )


def _least_author(name: str, control: ControlTokens) -> Author:
    if name in control.reply_tags:
        return Author.ASSISTANT
    return Author.TEMPLATE if name in control.ids else Author.USER


def _pairs(model: Model) -> Pairs | None:
    given = json.loads(model.text.tokenizer.to_str())
    bpe, splitter, added = given["model"], given["pre_tokenizer"] or {}, given["added_tokens"]
    steps = [
        {key: value for key, value in step.items() if key != "trim_offsets"}
        for step in splitter.get("pretokenizers", [splitter])
    ]
    if (
        bpe["type"] != "BPE"
        or any(bpe.get(key) for key in UNSUPPORTED_BPE_OPTIONS)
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
    control = model.text.control
    tokens = [(a.content, n, _least_author(a.content, control)) for n, a in control.added.items()]
    tokens.sort(key=lambda token: (-len(token[0]), token[1]))
    bos_token = model.text.special_tokens.get("bos_token", "")
    longest = max(*map(len, ids), *(len(token[0].encode()) for token in tokens), 1)
    return Pairs(byte_tokens, sorted(merges), tokens, len(steps) > 1, start, bos_token, longest)


@cache
def _kinds(for_tokenizer: bool) -> list[int]:
    """Python and the tokenizer are each asked, since they follow different Unicode versions."""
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
