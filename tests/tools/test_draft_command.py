"""`hdcc draft` adds a mesh that guesses well, changes no reply, and refuses what it cannot do."""

import json

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import HdccError, load
from hdcc.runtime.feeds import Feed
from hdcc.runtime.model_stream import feed_streams
from hdcc.surrogate import fit_draft, reuse_draft

from ..random_models import random_model


@pytest.fixture(scope="module")
def drafted(compiled_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("drafted") / "drafted.hdc"
    fit_draft(compiled_model, effort=0.15).save(path)
    return path


def test_the_integer_mesh_guesses_the_models_tokens(drafted):
    model, right = load(drafted, threads=1), []
    for seed in range(6):
        tokens = model.encode_chat([{"role": "user", "content": "Why?"}])
        tokens += model.generate(tokens, 24, temperature=0.7, seed=seed, stop=[])
        logits, hidden = (np.empty((len(tokens), n), "f") for n in (model.vocabulary, model.width))
        stream = model.stream()
        feed_streams(model, [stream], [Feed(stream.cache, np.uint32(tokens), logits, hidden)])
        for at in range(len(tokens) - 24, len(tokens)):
            guesses = model.engine.draft_step(hidden[at - 1], *tokens[at - 1 : at + 1])[1][:-1]
            right.append(model.file.draft.tokens[guesses.argmax()] == logits[at].argmax())
    assert np.mean(right) > 0.3


def test_replies_and_receipts_are_those_of_the_plain_file(hdcc, compiled_model, drafted):
    request = "Why? --chat --tokens 32 --json"
    plain = json.loads(hdcc(f"generate {compiled_model} {request} --no-draft --receipt r.json").out)
    assert json.loads(hdcc(f"generate {drafted} {request}").out)["tokens"] == plain["tokens"]
    assert not hdcc(f"verify {drafted} --receipt r.json").error
    assert not hdcc(f"verify {drafted}").error


def test_the_command_fits_on_text_and_takes_the_place_of_an_earlier_draft(hdcc, drafted, tmp_path):
    (tmp_path / "notes.txt").write_text("The tide came in, and the tide went out. " * 20)
    found = json.loads(
        hdcc(f"draft {drafted} -o new.hdc --effort 0.02 --text notes.txt --json").out
    )
    before, after = load(drafted), load(tmp_path / "new.hdc")
    assert after.digest == before.digest and after.file.draft.program != before.file.draft.program
    assert after.size == before.file.size_without_draft + found["draft_bytes"]
    assert b"tide" not in after.file.draft.program


def test_a_draft_is_reused_only_for_the_same_checkpoint(tiny_checkpoint, drafted, compiled_model):
    other = load(compile_model(tiny_checkpoint, weight_bits=12).data)
    reused = load(reuse_draft(other, drafted).data)
    assert reused.digest == other.digest
    assert reused.file.draft.program == load(drafted).file.draft.program
    with pytest.raises(HdccError, match="has none"):
        reuse_draft(other, compiled_model)
    with pytest.raises(HdccError, match="same checkpoint"):
        reuse_draft(load(random_model(1, width=other.width)), drafted)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o out.hdc --effort 0", "above zero"),
        ("-o out.hdc --effort nan", "above zero"),
        ("-o out.hdc --effort 1e9", "at most"),
        ("-o out.hdc --column body", "goes with --text"),
        ("-o out.hdc --reuse other.hdc --effort 2", "does not go with --reuse"),
        ("-o out.hdc --text missing.txt", "missing.txt"),
    ],
)
def test_bad_options_name_their_cause(hdcc, compiled_model, tmp_path, options, cause):
    assert cause in hdcc(f"draft {compiled_model} {options}").error
    assert not (tmp_path / "out.hdc").exists()
