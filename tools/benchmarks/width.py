"""Times each part of a fit, and the compiler, on a few random blocks of a 27B model's shape.

The fit is cut to a few steps on a little text, since random weights teach nothing. From the rates
of the same blocks follows the estimate for the whole model, in docs/guide/scale.md.
"""

import cProfile
import resource
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from ...compiler import compile_mesh
from ...surrogate.compression.costs import Rates, Shape, costs
from ...surrogate.compression.request import Amounts, Request
from ...surrogate.evaluation import Protocol
from ...surrogate.fitting import Recipe, Source, Store, fit, split_text
from ...surrogate.fitting.descent import descend
from ...surrogate.fitting.endpoints import train_on_endpoints
from ...surrogate.fitting.gradient_check import check_gradient
from ...surrogate.fitting.neurons import copied_gates
from ...surrogate.fitting.outputs import train_on_outputs
from ...surrogate.fitting.reduced_rank import Regression, regression_moments
from ...surrogate.fitting.sensitivity import fisher_moments, metric_of
from ...surrogate.hosts import load_host
from ..cli.options.fitting import keep_freed_memory
from ..cli.terminal import print_json
from .quality import SMALL, TOKENS

WHOLE = Shape(depth=64, width=5120, vocabulary=151_936, weight_bytes=54_000_000_000)
BLOCKS, PASSAGES, ENDPOINT_STEPS, OUTPUT_STEPS = 3, 32, 4, 2
PARTS: dict[str, Any] = {
    "capture": Store.boundaries,
    "sensitivity": fisher_moments,
    "regression sums": regression_moments,
    "metric": metric_of,
    "regression solve": Regression.solve,
    "copying neurons": copied_gates,
    "endpoint training": train_on_endpoints,
    "output training": train_on_outputs,
    "its gradient check": check_gradient,
    "all descents": descend,
    "compiling": compile_mesh,
    "the whole fit": fit,
}


def save_random_model(folder: Path, width: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    config = transformers.AutoConfig.for_model(
        "qwen3",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=width * 17 // 5,
        num_hidden_layers=BLOCKS,
        num_attention_heads=max(1, width // 640) * 8,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for part in (model, tokenizer):
        part.save_pretrained(folder)


def main(
    text: Annotated[Path, typer.Option(exists=True, help="Any text of a few articles.")],
    width: int = WHOLE.width,
    budget: Annotated[int | None, typer.Option(help="As in hdcc fit.")] = None,
) -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory(prefix="hdcc-") as scratch:
        save_random_model(Path(scratch, "model"), width)
        host, source = load_host(f"{scratch}/model", "transformers", fast=True), Source.read(text)
        rates, store = Rates.measure(host), Store(host, Path(scratch, "cache"))
        split = split_text(store, source, PASSAGES, TOKENS, validation=2)
        recipe = Recipe(budget=budget, endpoint_steps=ENDPOINT_STEPS, steps=OUTPUT_STEPS)
        with cProfile.Profile() as profile:
            report = fit(store, split, (1, 1), recipe).report
    seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
    rates = replace(rates, head=rates.head * WHOLE.vocabulary / host.vocabulary)
    requests = {effort: Request(4, effort=effort, budget=budget) for effort in (0.1, 1.0)}
    print_json(
        {
            "block_bytes": host.block_bytes(1),
            "mesh": report["candidates"][report["chosen"]],
            "seconds": {name: seconds[part.__code__] for name, part in PARTS.items()},
            "peak_kilobytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            "rates": vars(rates),
            "whole_model_by_effort": {
                effort: costs(WHOLE, rates, r, Amounts.of(r, source, host, TOKENS), Protocol())
                for effort, r in requests.items()
            },
        }
    )


if __name__ == "__main__":
    typer.run(main)
