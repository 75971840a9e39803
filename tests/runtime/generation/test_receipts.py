"""A receipt replays anywhere, and any change to it shows."""

import json
import subprocess

import numpy as np
import pytest
from hdcc.runtime import HdccError, kernel_sets, load
from hdcc.runtime.generation import Request, Scheduler, replay

SAMPLED = {"temperature": np.float32(1.5), "seed": 2**64 - 1, "top_p": 0.9, "logit_bias": {9: 2}}
MASKED = {"logit_bias": {1: 100, 3: -np.inf}}


def receipt_of(model, count=30, **options):
    return json.loads(json.dumps(model.complete([5, 6], count, receipt=True, **options).receipt()))


@pytest.mark.parametrize(
    "options",
    [
        {"count": 0},
        {"count": 200, "stop": (), "repetition_penalty": 1.2, **SAMPLED},
        MASKED,
        {"regex": "one, two", "stop": ["tw"]},
        {"schema": {"type": "boolean"}, **SAMPLED},
    ],
    ids=["empty", "long", "stop token", "stop string", "schema"],
)
def test_it_replays_in_every_engine(talker, talker_path, options):
    receipt = receipt_of(talker, **options)
    for model in load(talker_path, "literal"), *(load(talker_path, isa=i) for i in kernel_sets()):
        assert replay(model, receipt) is None


def test_it_replays_in_a_few_passes(talker, read):
    receipt = receipt_of(talker, 300, stop=())
    read.clear()
    assert replay(talker, receipt) is None and len(read) == 3


def test_a_cancelled_reply_has_a_receipt_for_what_was_written(talker):
    scheduler = Scheduler(talker)
    reply = scheduler.submit(Request.of(talker, [5], 50, receipt=True, stop=()))
    scheduler.step(), scheduler.step(), reply.cancel(), scheduler.step()
    assert len(reply.tokens) == 2 and replay(talker, reply.receipt()) is None


def test_the_first_difference_is_named(talker):
    receipt = receipt_of(talker, stop=(), **SAMPLED)
    tokens, request = receipt["tokens"], receipt["request"]
    changes = [
        ({"tokens": [*tokens[:7], tokens[7] ^ 1, *tokens[8:]]}, "token 7 of the reply differs"),
        ({"tokens": tokens[:20]}, "token 20 of the reply differs: the receipt has no more"),
        ({"tokens": [*tokens, 5]}, "token 30 of the reply differs"),
        ({"seed": 1}, "of the reply differs"),
        ({"request": request | {"prompt": [5, 7]}}, "of the reply differs"),
        ({"text": "Something else"}, "text does not"),
        ({"finish_reason": "stop"}, "finish_reason does not"),
        ({"logits_sha256": "0" * 64}, "logits_sha256 does not"),
    ]
    for change, message in changes:
        assert message in replay(talker, receipt | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "ab" * 32}, "from the model abab"),
        ({"version": 2}, "version 2"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": [10**6]}, "the id 1000000"),
        ({"request": {}}, "cannot be replayed"),
        ({"request": {"prompt": [5], "colour": 1}}, "colour"),
        ({"request": {"prompt": [5], "logit_bias": [1]}}, "cannot be replayed"),
    ],
)
def test_a_receipt_that_cannot_be_replayed_is_refused(talker, change, message):
    with pytest.raises(HdccError, match=message):
        replay(talker, receipt_of(talker, 2) | change)


def test_the_commands_write_and_check_one(talker_path, tmp_path):
    def hdcc(*arguments, given=""):
        command = ["hdcc", arguments[0], talker_path, *arguments[1:]]
        return subprocess.run(command, cwd=tmp_path, input=given, capture_output=True, text=True)

    (tmp_path / "schema.json").write_text('{"enum": ["é", "ü"]}', "utf-16")
    written = hdcc("generate", "-", "--schema", "schema.json", "--receipt", "r.json", given="a\nb")
    assert json.loads(written.stdout) in ("é", "ü")
    report = json.loads(hdcc("verify", "--receipt", "r.json", "--json").stdout)
    assert report["agree"] and report["prompt"] == "<s>a\nb"
    receipt = json.loads((tmp_path / "r.json").read_text())
    (tmp_path / "answer.json").write_text(json.dumps({"receipt": receipt | {"tokens": [9]}}))
    forged = hdcc("verify", "--receipt", "answer.json")
    assert forged.returncode == 1 and "token 0 of the reply differs" in forged.stdout
    assert "is not a receipt" in hdcc("generate", "a", "--receipt", "schema.json").stderr
