"""How much of the time saved by deleting blocks outright an attached model keeps.

Three models share one set of weights: native, with the blocks taken out of its list, and attached.
Each round times all three in a random order, so that differences are paired. The whole call
is noisy beside a few blocks, so in transformers the stretch near the meshes is timed too: from the
end of the block before them to the end of the block after them.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from ...compiler.progress import track
from ...runtime.errors import HdccError
from ...surrogate.hosts import Host, find_stack, host_of, load_host
from ...surrogate.patching import attach, attached
from ..cli.options.text import DtypeOption, HostOption, ModelArgument
from ..cli.terminal import JsonOption, print_json, print_table

DECODE_PROMPT, DECODE_STEPS = 64, 64
"""A conversation is started again after this many steps, so that its length stays comparable."""


def three_models(native: Host, meshes: list[Path], stamps: list[float]) -> list[Host]:
    """In transformers, the blocks on either side of the meshes note in `stamps` when they end."""

    def twin() -> Any:
        weights = native.model.parameters() if native.kind == "transformers" else ()
        return copy.deepcopy(native.model, {id(weight): weight for weight in weights})

    patched, deleted = attach(twin(), *meshes, name=native.name), twin()
    config = getattr(deleted, "config", None) or deleted.args
    kinds, windows = getattr(config, "layer_types", None) or (), attached(patched)
    before, after = windows[0].first - 1, windows[-1].last + 1
    if before < 0 or after == native.depth or len(set(kinds)) > 1:
        raise HdccError("this needs blocks of one kind, and the first and last of them left native")
    hosts = [
        native,
        *(host_of(model, native.tokenizer, native.name) for model in (deleted, patched)),
    ]
    if native.kind == "transformers":
        for host, index in product(hosts, (before, after)):
            host.blocks[index].register_forward_hook(lambda *_: stamps.append(time.perf_counter()))
    for window in reversed(windows):
        del find_stack(deleted).blocks[window.first : window.last + 1]
    return hosts


def timed(step: Callable[[Any], Any], tokens: Any) -> float:
    start = time.perf_counter()
    step(tokens)
    return time.perf_counter() - start


def timed_in_mlx(model: Any, tokens: Any) -> float:
    """One token's time in mlx-lm's own loop, which builds the next graph while one is running."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    stamps = [time.perf_counter() for _ in generate_step(mx.array(tokens[0]), model, max_tokens=10)]
    return float(np.median(np.diff(stamps[1:-1])))


def measure(
    name: str, rounds: int, calls: Callable[[int], list[Callable[[], Any]]], stamps: list[float]
) -> dict[str, Any]:
    random = np.random.default_rng(0)
    whole, near = np.zeros((2, rounds + 1, 3))
    for number in track(range(rounds + 1), name):
        ready = calls(number)
        for which in random.permutation(3):
            whole[number, which] = ready[which]()
            near[number, which] = stamps[-1] - stamps[-2] if stamps else 0
    spans = {name: whole, f"{name}, near the meshes": near}
    return {span: summarise(seconds[1:]) for span, seconds in spans.items() if seconds.any()}


def summarise(seconds: Any) -> dict[str, Any]:
    def kept(sample: Any) -> float:
        native, deleted, patched = sample.T
        return float(1 - np.median(patched - deleted) / np.median(native - deleted))

    resampled = np.random.default_rng(0).choice(seconds, (1000, len(seconds)))
    medians = np.median(seconds, axis=0) * 1e3
    return {
        "rounds": len(seconds),
        "milliseconds": dict(zip(("native", "deleted", "attached"), medians.tolist(), strict=True)),
        "kept": kept(seconds),
        "interval": np.percentile([kept(sample) for sample in resampled], [2.5, 97.5]).tolist(),
    }


def main(
    model: ModelArgument,
    meshes: Annotated[list[Path], typer.Argument(help="Compiled meshes.")],
    host: HostOption = None,
    dtype: DtypeOption = None,
    decodes: Annotated[int, typer.Option(min=0, help="Rounds of one cached token.")] = 500,
    prefills: Annotated[int, typer.Option(min=0, help="Rounds of one prompt.")] = 40,
    tokens: Annotated[int, typer.Option(min=1, help="The length of that prompt.")] = 256,
    as_json: JsonOption = False,
) -> None:
    """Time a model natively, with the meshes' blocks deleted, and with the meshes attached."""
    stamps: list[float] = []
    hosts = three_models(load_host(model, host, dtype=dtype), meshes, stamps)
    text = np.resize(hosts[0].encode(__doc__), (1, max(tokens, DECODE_PROMPT + DECODE_STEPS)))
    steps: list[Any] = []

    def decode(number: int) -> list[Callable[[], Any]]:
        if hosts[0].kind == "mlx":
            return [partial(timed_in_mlx, each.model, text[:, :1]) for each in hosts]
        at = DECODE_PROMPT + number % DECODE_STEPS
        if at == DECODE_PROMPT:
            steps[:] = [each.decoder() for each in hosts]
            for step in steps:
                step(text[:, :at])
        return [partial(timed, step, text[:, at : at + 1]) for step in steps]

    def prefill(number: int) -> list[Callable[[], Any]]:
        return [partial(timed, each.decoder(), text[:, :tokens]) for each in hosts]

    work = {"decode": (decodes, decode), "prefill": (prefills, prefill)}
    results: dict[str, Any] = {}
    for name, (rounds, calls) in work.items():
        results |= measure(name, rounds, calls, stamps) if rounds else {}
    if as_json:
        print_json({"model": hosts[0].describe(), "tokens": tokens, "times": results})
        return
    print_table(
        ["", "native ms", "deleted ms", "attached ms", "kept", "95% interval"],
        [
            [
                name,
                *(f"{value:.3f}" for value in result["milliseconds"].values()),
                f"{result['kept']:.1%}",
                "{:.1%} to {:.1%}".format(*result["interval"]),
            ]
            for name, result in results.items()
        ],
    )


if __name__ == "__main__":
    typer.run(main)
