"""How close a fitted mesh comes to the blocks that it replaces, beside skipping them and beside
Ghosted Layers (arXiv 2605.15491). The text that is scored decides nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ...compiler import compile_mesh
from ...runtime import load
from ...surrogate.evaluation import Replacement, Scores, score
from ...surrogate.fitting import Recipe, Source, Split, controls, fit, replacement, split_text
from ...surrogate.fitting.store import Store, opened_store
from ...surrogate.hosts import Host, Window, load_host
from ...surrogate.text.passages import Passages, draw_passages
from ...surrogate.text.reading import read_articles
from ..cli.commands.compress import QUICK_EFFORT
from .held_out import KINDS, STANDARD_LIBRARY, paired_ratio
from .model_files import ModelFiles
from .run import TINY, Figures, Parts, Run

FITTED_TOKENS = 64


@dataclass(frozen=True)
class Fit:
    """A mesh as `hdcc fit` makes it, from WikiText or from text that the model writes."""

    files: ModelFiles
    window: Window
    with_text: bool = False
    recipe: Recipe = field(default_factory=Recipe)

    @contextmanager
    def prepared(self) -> Iterator[tuple[Store, Split]]:
        source = Source.read(self.files.run.corpus("WikiText") if self.with_text else None)
        with opened_store(load_host(self.files.source, fast=True), None) as store:
            count = source.passages_for(store.host, self.recipe.wanted_tokens(), FITTED_TOKENS)
            yield store, split_text(store, source, count, FITTED_TOKENS)

    def artifact(self) -> Path:
        def write(path: Path) -> None:
            with self.prepared() as (store, split):
                fitted = fit(store, split, self.window, self.recipe)
            compile_mesh(fitted.mesh).save(path)

        name = "mesh-{}-{}".format(*self.window) + ("-WikiText" if self.with_text else "")
        return self.files.run.kept_file(f"{self.files.model}/{name}.hdc", write)

    def rows(self, host: Host) -> dict[str, list[Replacement]]:
        mesh = replacement(host, load(self.artifact()))
        return {"skip": [Replacement(self.window, lambda x: x)], "mesh": [mesh]}


def parts(run: Run) -> Parts:
    if run.quick:
        recipe = Recipe(budget=10_000, effort=0.002)
        tiny = Fit(ModelFiles(run, TINY), (1, 1), with_text=True, recipe=recipe)
        return {
            "kinds/WikiText": partial(against_skipping, tiny, ["SQuAD"], count=4, tokens=32),
            "ghosted/64": partial(against_ghosted, tiny, count=4, tokens=64),
        }
    fit_of = partial(Fit, ModelFiles(run, "SmolLM2-135M"))
    no_text, wikitext = fit_of((14, 15)), fit_of((14, 15), with_text=True)
    brief = Recipe(effort=QUICK_EFFORT)
    first_token = partial(against_skipping, kinds=["SQuAD"], count=256, tokens=1)
    return {
        "kinds/no-text": partial(against_skipping, no_text, list(KINDS), count=32, tokens=256),
        "kinds/WikiText": partial(against_skipping, wikitext, list(KINDS), count=32, tokens=256),
        "first-token/10-11": partial(first_token, fit_of((10, 11), recipe=brief)),
        "first-token/28-29": partial(first_token, fit_of((28, 29), recipe=brief)),
        "ghosted/64": partial(against_ghosted, wikitext, count=128, tokens=64),
        "ghosted/1024": partial(against_ghosted, wikitext, count=8, tokens=1024),
    }


def against_skipping(mesh: Fit, kinds: list[str], count: int, tokens: int) -> Figures:
    host, figures = load_host(mesh.files.source, dtype="float32"), {}
    for kind in kinds:
        scores = _scores(mesh.files.run, host, mesh.rows(host), kind, count, tokens)
        own, skip = (scores.rows[name].kl for name in ("mesh", "skip"))
        by_article = [np.bincount(scores.groups, kl.sum(axis=1)) for kl in (own, skip)]
        figures[kind] = {"skip": float(skip.mean())} | paired_ratio(by_article[:1], by_article[1:])
    return figures


def against_ghosted(mesh: Fit, count: int, tokens: int) -> Figures:
    """Ghosted Layers is fitted on the mesh's text, which suits it better than WikiText alone."""
    with mesh.prepared() as (store, split):
        gram = controls.ghosted_gram(store.capture(split.train, mesh.window))
    host = load_host(mesh.files.source, dtype="float32")
    rows = mesh.rows(host) | {"ghosted": [controls.ghosted_layers(host, mesh.window, gram)]}
    sizes = {"skip": 0, "mesh": mesh.artifact().stat().st_size, "ghosted": 2 * host.width**2}
    scores = _scores(mesh.files.run, host, rows, "SQuAD", count, tokens)
    return {
        name: {"bytes": sizes[name], "kl": float(row.kl.mean()), "agreement": row.agrees.mean()}
        for name, row in scores.rows.items()
    }


def _scores(
    run: Run, host: Host, rows: dict[str, list[Replacement]], kind: str, count: int, tokens: int
) -> Scores:
    """The second half of each passage is scored. A passage of one token is cut from one of two."""
    paths = sorted(STANDARD_LIBRARY.glob("*.py")) if kind == "code" else [run.corpus(kind)]
    articles = [article for path in paths for article in read_articles(path)]
    drawn = draw_passages(host, articles, count, max(tokens, 2))
    passages = Passages(drawn.tokens[:, :tokens], drawn.groups, drawn.articles)
    return score(host, passages, rows, max(tokens // 2, 1))
