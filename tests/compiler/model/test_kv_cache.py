"""The KV cache has 8 bits wherever that costs little beside the weights' own error."""

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import load

from ...checkpoints import VOCABULARY, kl, logits_of, saved, tiny_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=90)


@pytest.mark.parametrize("head_width", [64, 24])
def test_coarse_weights_get_a_byte_cache_and_fine_ones_do_not(head_width, tmp_path):
    model = tiny_model(head_dim=head_width)
    folder, expected = saved(model, tmp_path), logits_of(model, IDS)
    coarse = compile_model(folder, weight_bits=6)
    fine = compile_model(folder, weight_bits=12, operand_bits=16)
    assert [own.report["precision"]["cache_bits"] for own in (coarse, fine)] == [8, 16]
    small, large = load(coarse.data), load(fine.data)
    assert small.bytes_per_token < 0.56 * large.bytes_per_token
    assert kl(expected, small(IDS)) < 0.03 and kl(expected, large(IDS)) < 1e-4
