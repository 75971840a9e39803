"""docs/examples/pack.py, which works only if the logits are exact."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hdcc.runtime import InputError, kernel_sets, load
from tokenizers import normalizers

SCRIPT = Path(__file__).parents[2] / "docs" / "examples" / "pack.py"
example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
TEXT = "Tides \N{WATER WAVE} 潮汐 rise, <end> and fall.\r\n".encode()


@pytest.fixture
def model(compiled_model):
    return load(compiled_model, threads=1)


@pytest.mark.parametrize(
    "data", [b"", b"a", TEXT * 9, b"\xef\xbb\xbf\0<s>caf\xe9", "Tide".encode("utf-16")]
)
def test_any_bytes_come_back_through_another_kernel_set_and_chunking(model, compiled_model, data):
    packed = example.pack(model, data)
    for chunk, isa in enumerate(kernel_sets(), 2):
        assert example.pack(load(compiled_model, threads=2, isa=isa), data, chunk) == packed
    assert example.unpack(load(compiled_model, threads=1, isa="portable"), packed) == data


def test_every_length_around_the_end_of_the_context(model):
    for length in range(model.context - 4, model.context + 2):
        assert example.unpack(model, example.pack(model, b"x" * length)) == b"x" * length


def test_text_that_the_tokenizer_changes_comes_back_as_it_was(model):
    model.text.tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    text = "  Cafe\N{COMBINING ACUTE ACCENT} au lait \n"
    assert model.decode(model.text.encode(text, False)) != text
    assert example.unpack(model, example.pack(model, text.encode())) == text.encode()


def test_the_size_is_what_the_model_predicts(model):
    ids = model.encode("\n" + "The tide came in, and the tide went out. " * 2)
    logits = model(ids[:-1])[1:].astype(float)
    nats = np.log(np.exp(logits).sum(1)) - logits[range(len(logits)), ids[2:]]
    beyond = len(example.pack(model, model.decode(ids[2:]).encode())) - nats.sum() / np.log(256)
    assert 16 < beyond < 28  # the header and checksum, the end mark, and whole words


def test_the_odds_are_pinned_whole_numbers():
    assert example.WEIGHTS[[0, 64, 640, -1]].tolist() == [2**32, 1580030168, 194991, 0]


def test_damage_and_another_model_are_refused(model):
    packed = example.pack(model, TEXT)
    for damaged in (b"", packed[:-1], packed[:5] + b"\xff" + packed[6:], TEXT):
        with pytest.raises(InputError, match="damaged"):
            example.unpack(model, damaged)
    model.digest = model.digest[::-1]
    with pytest.raises(InputError, match="another model"):
        example.unpack(model, packed)


def test_it_runs_as_a_script(model, compiled_model):
    command = [sys.executable, SCRIPT, "unpack", compiled_model]
    assert subprocess.check_output(command, input=example.pack(model, TEXT)) == TEXT
