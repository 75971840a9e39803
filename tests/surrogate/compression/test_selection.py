from dataclasses import replace
from itertools import combinations

import pytest
from hdcc.surrogate.compression import selection
from hdcc.surrogate.compression.request import Amounts
from hdcc.surrogate.compression.selection import Selection, blocks_in, runs_in
from hdcc.surrogate.fitting import Source, Store, split_text

AMOUNTS = Amounts(train=64, validation=4, scanned=64, compared=4, sets=8, written=0, replies=False)


@pytest.fixture
def select(tiny_host, tiny_text, tmp_path):
    def make(host=None, amounts=AMOUNTS, **options):
        store = Store(host or tiny_host(), tmp_path)
        split = split_text(store, Source.read(tiny_text), 64, 32, validation=4)
        return Selection(store, split, amounts, **options)

    return make


def test_blocks_that_do_nothing_are_chosen(select, tiny_host):
    host = tiny_host()
    for index in (1, 4):
        host.blocks[index].mlp.down_proj.weight.mul_(1e-3)
        host.blocks[index].self_attn.o_proj.weight.mul_(1e-3)
    assert select(host).best(2) == ((1, 1), (4, 4))
    together = select(host, max_runs=1)
    assert runs_in(together.best(2)) == 1
    assert blocks_in(together.best(6)) == 6


def test_with_enough_tries_the_search_matches_trying_every_pair(select):
    search = select(amounts=replace(AMOUNTS, sets=40))
    found = search.kl(2)
    singles = [(block, block) for block in range(6)]
    every = [*combinations(singles, 2), *(((first, first + 1),) for first in range(5))]
    assert any(blocks_in([one["blocks"]]) == 2 for one in search.describe()["windows"])
    search._measure(every)
    assert found == min(search._kl[windows] for windows in every)


def test_a_resumed_search_scores_nothing_twice(select, monkeypatch):
    first = select()
    chosen = first.best(3)
    monkeypatch.setattr(selection, "score", None)
    again = select()
    assert again.best(3) == chosen
    assert again.describe() == first.describe()
