"""Meshes for the same blocks against skipping them, on several texts: for docs/results/quality.md.

The figures are those of `hdcc eval`, but one pass of the model in float32 serves every mesh.
"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from ...runtime import load
from ...runtime.files import artifacts_in
from ...surrogate.evaluation import Replacement, score
from ...surrogate.fitting import replacement
from ...surrogate.hosts import load_host
from ...surrogate.text.passages import Passages, draw_passages
from ...surrogate.text.reading import read_articles
from ..cli.options.fitting import keep_freed_memory
from ..cli.terminal import say

RESAMPLES = 2000


def ratio_in_words(kl: np.ndarray, skip: np.ndarray, groups: np.ndarray) -> str:
    """Of the mean KLs, with a 95% interval from a bootstrap over articles."""
    own, base = (np.bincount(groups, each.sum(1)) for each in (kl, skip))
    picks = np.random.default_rng(0).integers(len(own), size=(RESAMPLES, len(own)))
    low, high = np.quantile(own[picks].sum(1) / base[picks].sum(1), [0.025, 0.975])
    return f"{own.sum() / base.sum():.3f} ({low:.3f} to {high:.3f})"


def main(
    model: str,
    results: Annotated[list[Path], typer.Argument(help="Artifacts, or folders from compress.")],
    text: Annotated[list[Path], typer.Option(exists=True, help="One row of the table each.")],
    tokens: Annotated[int, typer.Option(min=1, help="The second half is scored.")] = 256,
    passages: Annotated[int, typer.Option(min=1)] = 48,
) -> None:
    keep_freed_memory()
    host = load_host(model, dtype="float32")
    rows = {
        path.stem: [replacement(host, load(file)) for file in artifacts_in(path)]
        for path in results
    }
    if len({tuple(step.window for step in row) for row in rows.values()}) > 1:
        raise typer.BadParameter("the results must all replace the same blocks")
    skip = [Replacement(step.window, lambda x: x) for step in rows[results[0].stem]]
    say(f"| text | passages | KL of skipping | {' | '.join(rows)} |")
    say("| --- | ---: | ---: |" + " --- |" * len(rows))
    for path in text:
        drawn = draw_passages(host, read_articles(path), passages, max(tokens, 2))
        drawn = Passages(drawn.tokens[:, :tokens], drawn.groups, drawn.articles)
        scores = score(host, drawn, rows | {"": skip}, max(tokens // 2, 1)).rows
        ratios = [ratio_in_words(scores[name].kl, scores[""].kl, drawn.groups) for name in rows]
        say(f"| {path.name} | {len(drawn)} | {scores[''].kl.mean():.4f} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    typer.run(main)
