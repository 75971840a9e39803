"""A token's bytes as C gives them, and the tokenizer that is stored beside them."""

import json
import zlib

import pytest
from hdcc.compiler.model.token_bytes import token_bytes
from hdcc.runtime import ArtifactError, load
from hdcc.runtime.fast.model import FastModel
from hdcc.runtime.fast.native import ffi, lib
from hdcc.runtime.format.model_file import Role, encode_model
from hdcc.runtime.format.tokens import PackedTokens
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ...csrc.write_model_vectors import StageDraft, table

TEXT = "The tide,  the tides\tand\nthe \N{WATER WAVE} of 潮汐 \ufffd: café, ébb and flow. "
UNSEEN = "Þe 海 \N{FULL MOON SYMBOL}\x00 <end>  two words "
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def sentencepiece():
    """As Llama 2 has it: the bytes come first, and a text gains a space."""
    trained = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=BYTES, show_progress=False)
    trained.train_from_iterator(TEXT.replace(" ", " ▁").split(" "), trainer)
    model = json.loads(trained.to_str())["model"]
    tokenizer = Tokenizer(
        models.BPE(model["vocab"], [*map(tuple, model["merges"])], byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def unigram():
    pieces = [(name, -1.0) for name in ["<unk>", *BYTES, "▁", "▁the", "tide", "é", "a"]]
    tokenizer = Tokenizer(models.Unigram(pieces, 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return tokenizer


def model_with(tokens, vocabulary, stops=()):
    entry = StageDraft(1)
    entry.zeros(1)
    rows = [min(vocabulary - start, 2**15) for start in range(0, vocabulary, 2**15)]
    stages = [entry.stage(Role.ENTRY), *(table([[1]] * n)._replace(role=Role.HEAD) for n in rows)]
    return encode_model(stages, vocabulary, 8, {"stop_tokens": stops}, tokens)


def bytes_in_c(data, count):
    model, size = FastModel(data, 1, None), ffi.new("size_t *")
    found = ((lib.hdcc_token_bytes(model.handle, token, size), size[0]) for token in range(count))
    return [ffi.unpack(start, length) if start else None for start, length in found]


@pytest.mark.parametrize("make", [byte_level, sentencepiece, unigram])
def test_the_bytes_of_a_texts_tokens_are_the_text(make):
    tokenizer = make()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.add_tokens(["two words"])
    padded = tokenizer.get_vocab_size() + 3
    data = model_with(PackedTokens.of(tokenizer.to_str(), token_bytes(tokenizer, padded)), padded)
    found = bytes_in_c(data, padded + 1)
    for text in TEXT, UNSEEN, " the tide":
        assert b"".join(found[token] for token in tokenizer.encode(text).ids) == text.encode()
    assert found[-5:] == [b"two words", b"", b"", b"", None]
    assert load(data).text.tokenizer.to_str() == tokenizer.to_str()


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_names_that_follow_from_the_bytes_are_not_stored_again(make):
    tokenizer = make()
    fewer = tokenizer.get_vocab_size() - 2
    packed = PackedTokens.of(tokenizer.to_str(), token_bytes(tokenizer, fewer))
    names = json.loads(zlib.decompress(packed.tokenizer))["short"]["names"]
    assert len({*names} - {None, *BYTES}) == 2
    assert packed.unpack_tokenizer(fewer).to_str() == tokenizer.to_str()


def test_a_vocabulary_past_16_bits_and_tokens_too_long_to_join():
    tokens = [b"a" * 32, b"a" * 64, b"a" * 96, *(str(n).encode() for n in range(70_000))]
    packed = PackedTokens.of(unigram().to_str(), tokens)
    assert len(packed.token_bytes) == -(-len(tokens) * 34 // 8) + 32 + 96 + 10
    assert packed.unpack_bytes(len(tokens)) == tokens
    assert bytes_in_c(model_with(packed, len(tokens)), len(tokens)) == tokens


def test_with_no_tokenizer_there_are_stop_tokens_but_no_bytes():
    data = model_with(PackedTokens(), 5, [0, 3])
    model = FastModel(data, 1, None)
    assert [lib.hdcc_token_stops(model.handle, token) for token in range(6)] == [1, 0, 0, 1, 0, 0]
    assert load(data).text.stop_tokens == [0, 3]
    assert bytes_in_c(data, 5) == [None] * 5


@pytest.mark.parametrize(
    "change",
    [
        {"naming": "runes"},
        {"names": [None] * 999},
        {"names": [[]] * 300},
        {"steps": [999]},
        {"cuts": []},
        {"names": ["a" * 2**20], "steps": [0] * 2**9, "cuts": [1] * 2**9},
    ],
)
def test_a_shortened_tokenizer_that_is_wrong_is_refused(change):
    tokenizer = byte_level()
    packed = PackedTokens.of(tokenizer.to_str(), token_bytes(tokenizer, 300))
    stored = json.loads(zlib.decompress(packed.tokenizer))
    stored["short"] |= change
    with pytest.raises(ArtifactError, match="tokenizer cannot be unpacked"):
        packed._replace(tokenizer=zlib.compress(json.dumps(stored).encode())).unpack_tokenizer(300)
