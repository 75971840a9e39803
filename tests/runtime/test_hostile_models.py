"""Damaged and crafted whole models, their saved streams and their tokenizers are refused."""

import json
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hdcc.runtime import ArtifactError, kernel_sets, load
from hdcc.runtime.fast.native import ffi, lib, message
from hdcc.runtime.format.artifact import decode, encode
from hdcc.runtime.format.model_file import Role, Stage

from ..csrc.hostile_models import (
    KEYS,
    MEMORIES,
    MESH,
    REMEMBERED,
    STAGES,
    crafted_models,
    crafted_streams,
    forged_stream,
    model_of,
    with_stage,
)
from ..csrc.write_model_vectors import StageDraft, small_model
from .test_hostile_files import damaged, refusals

WORDS = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "absent"}


def test_every_truncation_and_flipped_byte_is_refused():
    model = load(model_of(record={"model": "a/b"}, tokenizer=b"packed"), threads=1)
    for data in damaged(model.data):
        with pytest.raises(ArtifactError):
            load(data, threads=1)
    stream = model.stream()
    stream([1, 2, 3])
    for saved in damaged(stream.save()):
        with pytest.raises(ArtifactError):
            model.stream(saved)


def test_crafted_models_are_refused_by_name_in_little_memory(tmp_path):
    crafted = [file for file in crafted_models() if file[0] != "a-mesh"]
    found = refusals(tmp_path, {name: data for name, _, data in crafted})
    for name, status, _ in crafted:
        assert found[name].startswith(message(status)), name


@pytest.mark.parametrize("engine", ["fast", "literal"])
def test_crafted_streams_are_refused_by_name(engine):
    model = load(model_of(), engine)
    for _, status, saved in crafted_streams():
        with pytest.raises(ArtifactError, match=message(status)):
            model.stream(saved)


@pytest.mark.parametrize(
    "words",
    [
        [(KEYS, "h", 51), (KEYS + 4, "h", 4095), (KEYS + 6, "h", -4095)],
        [(KEYS + 2, "h", 53), (KEYS + 12, "h", 1023), (KEYS + 14, "h", -1023)],
        [(KEYS, "h", 51), (KEYS + 2, "h", 53), (KEYS + 4, "q", 0), (KEYS + 12, "q", 0)],
        [(MEMORIES + 4 * n, "i", (REMEMBERED.low, REMEMBERED.high)[n % 2]) for n in range(18)],
    ],
)
def test_a_stream_at_the_edge_of_its_range_goes_on_alike_in_every_engine(words):
    saved, ids = forged_stream(*words), np.arange(7)
    expected = load(model_of(), "literal").stream(saved)(ids)
    for isa in kernel_sets():
        assert load(model_of(), isa=isa).stream(saved)(ids).tobytes() == expected.tobytes()


def test_a_long_context_costs_a_small_file_little_until_it_is_used():
    entry = StageDraft(6)
    entry.times(0)
    *tables, _, block, first_head, second_head = small_model()
    stages = [*tables, entry.stage(Role.ENTRY), block, first_head, second_head]
    model = load(model_of(stages, context=1 << 20), threads=1)
    assert model.bytes_per_token < 200
    assert lib.hdcc_model_workspace_size(model.engine.handle, ffi.NULL) < 26 << 20
    assert model([1, 2, 3]).tobytes() == load(model_of(stages))([1, 2, 3]).tobytes()


@pytest.mark.parametrize(
    "record",
    [
        {"model": 5},
        {"licence": ["a"]},
        {"blocks": "3"},
        {"meshes": None},
        {"fitting": []},
        {"fingerprint": [0.5, "1"]},
        *(
            {"windows": windows}
            for windows in (1, "ab", [1], [[1]], [[1, "2"]], [{"a": 1, "b": 2}])
        ),
    ],
    ids=str,
)
def test_a_record_that_misdescribes_the_model_is_refused(record):
    with pytest.raises(ArtifactError, match=f"the record's `{next(iter(record))}`"):
        load(model_of(record=record))


@pytest.mark.parametrize("engine", ["fast", "literal"])
def test_a_bad_record_in_a_stage_is_refused_by_the_load(engine):
    role, data = STAGES[MESH]
    bad = Stage(role, encode(replace(decode(data), record={"a": b"not plain"})))
    with pytest.raises(ArtifactError, match=f"the record is not .*, in stage {MESH}"):
        load(model_of(with_stage(MESH, bad)), engine)


def packed(**tokenizer):
    return zlib.compress(json.dumps({"model": WORDS} | tokenizer).encode())


def test_a_hostile_tokenizer_is_a_plain_error(monkeypatch):
    monkeypatch.setattr("hdcc.runtime.format.tokens.MAX_TOKENIZER_SIZE", 1000)
    lost = [{"SpecialToken": {"id": "lost", "type_id": 0}}]
    template = {"type": "TemplateProcessing", "single": lost, "pair": lost, "special_tokens": {}}
    for tokenizer, text, why in [
        (b"not packed", "a", "cannot be unpacked"),
        (zlib.compress(b"\xff"), "a", "cannot be unpacked"),
        (packed()[:-9], "a", "cut short"),
        (zlib.compress(b" " * 1001), "a", "over 1000 bytes"),
        (zlib.compress(b"[]"), "a", "cannot be unpacked"),
        (packed(), "c", "cannot encode"),
        (packed(post_processor=template), "a", "the tokenizer cannot"),
    ]:
        with pytest.raises(ArtifactError, match=why):
            load(model_of(tokenizer=tokenizer)).encode(text)


def test_a_tokenizer_cannot_pad_a_text():
    padding = {"strategy": {"Fixed": 1 << 20}, "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    assert load(model_of(tokenizer=packed(padding=padding))).encode("b") == [1]
