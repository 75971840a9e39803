"""Stores and splits of the tiny models, and one default fit on each host."""

from functools import cache

import pytest
from hdcc.surrogate.fitting import Recipe, Source, Store, fit, split_text


@pytest.fixture(scope="session")
def bench(tiny_host, tiny_text, tmp_path_factory):
    """`bench(host)`: a store and a split, shared by every test that only reads them."""

    @cache
    def make(host="transformers"):
        store = Store(tiny_host("llama", host), tmp_path_factory.mktemp("store"))
        return store, split_text(store, Source.read(tiny_text), 96, 32, validation=8)

    return make


@pytest.fixture(scope="session")
def default_fit(bench):
    @cache
    def make(host="transformers"):
        recipe = Recipe(budget=20_000, endpoint_steps=60, steps=6)
        return fit(*bench(host), (2, 3), recipe)

    return make
