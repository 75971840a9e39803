from itertools import cycle

import pytest
from hdcc.compiler import compile_model
from hdcc.compiler.writing import ScheduledSampler, write_rows
from hdcc.runtime import load

from ..checkpoints import VOCABULARY, byte_tokenizer, saved, tiny_model

PROMPTS = [[5], [6, 7, 8], [9] * 40, [10, 11]]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_generation_loop_writes_the_rows_that_token_by_token_sampling_does(family, tmp_path):
    model = load(compile_model(saved(tiny_model(family), tmp_path, byte_tokenizer())).data)
    stops, seeds = range(0, VOCABULARY, 6), range(3, 8)

    def token_by_token(rows, position, due):
        return [model.sample(model(rows[n])[-1], position, 1.0, seed=seeds[n]) for n in due]

    def written(sampler):
        following = cycle(PROMPTS)
        firsts = [next(following) for _ in seeds]
        return write_rows(firsts, 32, sampler, stops, lambda _, stop: [stop, *next(following)])

    rows = written(ScheduledSampler(model, seeds, 32))
    assert rows.tolist() == written(token_by_token).tolist()
    assert rows[2].tolist() == [9] * 32
    assert sum(token in stops for token in rows[:, 3:].ravel()) > 4
