"""Whole models that commit 3034dc8 wrote, which later releases must read. Never rewrite them."""

import hashlib
import json

import pytest
from hdcc.runtime import load
from hdcc.runtime.program import ENGINES

from .toolchains import HERE

STORED = HERE / "version-2"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())

pytestmark = [pytest.mark.parametrize("name", EXPECTED), pytest.mark.parametrize("engine", ENGINES)]


def test_the_logits_and_the_saved_stream_are_the_same(name, engine):
    model, tokens = load(STORED / f"{name}.hdc", engine), EXPECTED[name]["tokens"]
    logits, saved = model(tokens), (STORED / f"{name}.stream").read_bytes()
    assert hashlib.sha256(logits.tobytes()).hexdigest() == EXPECTED[name]["logits_sha256"]
    assert model.stream(saved)(tokens[2:]).tobytes() == logits[2:].tobytes()
    assert model.data == (STORED / f"{name}.hdc").read_bytes()


def test_the_text_for_a_seed_is_the_same(name, engine):
    model, expected = load(STORED / f"{name}.hdc", engine), EXPECTED[name]
    chat = model.encode_chat([{"role": "user", "content": "Hello"}])
    assert (chat, model.encode("The tide comes in")) == (expected["chat"], expected["tokens"])
    assert model.decode(model.generate(chat, 24)) == expected["greedy"]
    sampled = model.generate(chat, 24, temperature=0.8, top_k=40, top_p=0.9, seed=7)
    assert model.decode(sampled) == expected["sampled"]
