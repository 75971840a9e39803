"""A model that version 0.1.0 saved, which every later release must open. Never rewrite it."""

from pathlib import Path

import numpy as np
from hdcc.compiler import compile_model
from hdcc.runtime import load
from hdcc.surrogate import load_model, save_model
from hdcc.surrogate.patching.folder import load_tokenizer

from ...checkpoints import kl, logits_of

STORED = Path(__file__).with_name("version-1")
IDS, LOGITS = [1, 40, 50, 60, 70, 80, 90, 100], np.load(STORED / "logits.npy")


def test_it_opens_with_the_same_logits_and_can_be_saved_again(tmp_path):
    model = load_model(STORED)
    np.testing.assert_allclose(logits_of(model, IDS), LOGITS, atol=1e-3)
    assert load_tokenizer(STORED).encode("ab") == [4, 5]
    save_model(model, tmp_path / "again")
    assert np.array_equal(logits_of(load_model(tmp_path / "again"), IDS), logits_of(model, IDS))


def test_it_compiles_to_a_whole_model():
    whole = load(compile_model(STORED).data)
    assert whole.meshes == [(1, 2)] and whole.encode("ab") == [4, 5]
    assert kl(LOGITS, whole(IDS)) < 1e-4
