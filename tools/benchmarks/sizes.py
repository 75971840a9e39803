"""Regenerates the figures of docs/results/sizes.md: KL for the bytes, beside llama.cpp.

Each case leaves its figures in the output folder, and is not run again.
"""

import json
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import jinja2
import numpy as np
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ...compiler import compile_model
from ...compiler.sizing import Gate, Sizer
from ...runtime import load
from ..cli.commands.compress import QUICK_SIZE_EFFORT
from ..cli.options.fitting import keep_freed_memory
from .four_kinds import KINDS, FourKinds, Logits, Scores
from .llama_peer import LlamaPeer
from .quality import kept_json

Figures = dict[str, Any]

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "GPT-2": "openai-community/gpt2",
}
PEERS = {
    "135M": ("Q2_K iq4_nl", "IQ4_XS iq4_nl", "IQ4_XS q5_1", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"),
    "360M": ("Q4_K_M",),
    "GPT-2": ("IQ4_XS",),
}
"""Each is a type, and any other type for the embedding."""
MATCHED = {"135M": "IQ4_XS q5_1", "360M": "Q4_K_M", "GPT-2": "IQ4_XS"}
"""The file whose size each model is compiled to."""
PLOTTED_MEGABYTES = 45, 50, 55, 70
MESHLESS_MEGABYTES = 45, 50, 55
COLOUR, PEER_COLOUR = "#2456d6", "#b8740f"
RESAMPLES = 10_000
MARKER = "<!-- python -m hdcc.tools.benchmarks.sizes writes the rest of this page -->"


def cases(output: Path, corpora: Path, peer: LlamaPeer) -> dict[str, Callable[[], Figures]]:
    kinds = cache(lambda model: FourKinds(MODELS[model], corpora))

    def scored(model: str, logits: Logits, size: int) -> Figures:
        return {"bytes": size} | kinds(model).score(logits)._asdict()

    def peer_file(model: str, name: str) -> Path:
        kind, _, embedding = name.partition(" ")
        return peer.quantised(MODELS[model], kind, embedding or None, corpora / "wikitext2.jsonl")

    def of_peer(model: str, name: str) -> Figures:
        file = peer_file(model, name)
        return scored(model, peer.logits(file, kinds(model).tokens), file.stat().st_size)

    def sized(model: str, size: int | Gate | None, effort: float, meshes: bool = True) -> Figures:
        """Cases of one model and effort share their text and their survey, and only one pays."""
        size = size or peer_file(model, MATCHED[model]).stat().st_size
        goal = "gate" if isinstance(size, Gate) else size
        path = output / f"{model}-{goal}-{effort}{'' if meshes else '-meshless'}.hdc"
        (work := output / "work").mkdir(exist_ok=True)
        began, figures = time.process_time(), {}
        if not path.exists():
            sizer = Sizer(MODELS[model], size, effort=effort, meshes=meshes)
            sizer.run(work, note=typer.echo).save(path)
            figures["seconds"] = time.process_time() - began
        compiled = load(path, threads=1)
        plan = compiled.provenance["precision"]
        figures |= {"bits": plan["weight_bits"], "meshes": plan["meshes"]}
        return figures | scored(model, compiled, compiled.size)

    def plain() -> Figures:
        data = compile_model(MODELS["135M"]).data
        return scored("135M", load(data, threads=1), len(data))

    found: dict[str, Callable[[], Figures]] = {"135M plain": plain}
    for model, names in PEERS.items():
        found |= {f"{model} llama.cpp {name}": partial(of_peer, model, name) for name in names}
        found[f"{model} quick"] = partial(sized, model, None, QUICK_SIZE_EFFORT)
    for size in PLOTTED_MEGABYTES:
        found[f"135M quick {size}"] = partial(sized, "135M", size * 10**6, QUICK_SIZE_EFFORT)
    for size in MESHLESS_MEGABYTES:
        case = partial(sized, "135M", size * 10**6, QUICK_SIZE_EFFORT, meshes=False)
        found[f"135M meshless {size}"] = case
    found["135M quick gate"] = partial(sized, "135M", Gate(), QUICK_SIZE_EFFORT)
    return found | {"135M default": partial(sized, "135M", None, 1.0)}


def scores_of(figures: Figures) -> Scores:
    return Scores(figures["kl"], figures["agreement"])


def passes(figures: Figures) -> bool:
    scores, gate = scores_of(figures), Gate()
    return scores.mean <= gate.kl and scores.agreement >= gate.agreement


def smallest_passing(results: dict[str, Figures]) -> list[str]:
    """hdcc's own choice, whether it passes or not; and the smallest of llama.cpp's that does."""
    theirs = [name for name in results if name.startswith("135M llama") and passes(results[name])]
    ours = [name for name in results if name == "135M quick gate"]
    return ours + sorted(theirs, key=lambda name: results[name]["bytes"])[:1]


def ratio(ours: Figures, theirs: Figures) -> Figures:
    """Of the KLs: on each kind, and their geometric mean with its paired 95% interval."""
    pairs = np.array([[own["kl"][kind] for kind in KINDS] for own in (ours, theirs)])
    _, kinds, passages = pairs.shape
    drawn = np.random.default_rng(0).integers(passages, size=(RESAMPLES, kinds, passages))
    means = pairs[:, np.arange(kinds)[:, None], drawn].mean(axis=3)
    each = pairs[0].mean(axis=1) / pairs[1].mean(axis=1)
    interval = np.quantile(np.exp(np.log(means[0] / means[1]).mean(axis=1)), [0.025, 0.975])
    return {"kinds": each, "mean": np.exp(np.log(each).mean()), "interval": interval}


def plot(results: dict[str, Figures], path: Path) -> None:
    def points(*starts: str) -> list[tuple[float, float]]:
        chosen = [own for name, own in results.items() if name.startswith(starts)]
        return sorted((own["bytes"] / 1e6, scores_of(own).geometric_mean) for own in chosen)

    ours, theirs = points("135M quick", "135M plain"), points("135M llama.cpp")
    meshless = points("135M meshless")
    axes = (figure := Figure((7.6, 4.4), dpi=130, layout="constrained")).subplots()
    for label, line, style, colour, size in (
        ("llama.cpp, with an importance matrix", theirs, "o-", PEER_COLOUR, 5),
        ("hdcc --quick --no-meshes", meshless, "o--", "#8a93a3", 8),
        ("hdcc --quick", ours, "o-", COLOUR, 5),
        ("hdcc", points("135M default"), "*", "#12958a", 12),
    ):
        if line:
            axes.semilogy(*zip(*line, strict=True), style, color=colour, label=label, ms=size)
    for name in PEERS["135M"]:
        for point in points(f"135M llama.cpp {name}"):
            axes.annotate(
                name.split()[0],
                point,
                (6, 4),
                textcoords="offset points",
                color=PEER_COLOUR,
                size=8,
            )
    axes.set(xlabel="size of the file, MB", ylabel="KL from the original model (lower is better)")
    axes.set_title("SmolLM2-135M: error for the size, on four kinds of held-out text", loc="left")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(x=0.07)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, reverse=True)
    figure.savefig(path)


def write_page(page: Path, results: dict[str, Figures]) -> None:
    source = files(__package__).joinpath("sizes.md.jinja").read_text()
    template = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
    given: dict[str, Any] = {
        "scores_of": scores_of,
        "ratio": ratio,
        "models": MODELS,
        "matched": MATCHED,
    }
    given["by_model"] = {model: [n for n in results if n.startswith(model)] for model in MODELS}
    given |= {
        "meshless": MESHLESS_MEGABYTES,
        "passes": passes,
        "passing": smallest_passing(results),
    }
    figures = template.render(results=results, kinds=KINDS, gate=Gate(), **given)
    page.write_text(f"{page.read_text().partition(MARKER)[0]}{MARKER}\n\n{figures}")
    plot(results, page.with_suffix(".png"))


def main(
    corpora: Annotated[Path, typer.Option(exists=True, help="The texts, with wikitext2.jsonl.")],
    llama: Annotated[Path, typer.Option(exists=True, help="The folder of llama.cpp's build.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="A folder.")],
    case: Annotated[list[str] | None, typer.Option(help="Run only this. Default: all.")] = None,
    page: Annotated[Path | None, typer.Option(exists=True, help="docs/results/sizes.md")] = None,
) -> None:
    known = cases(output, corpora, peer := LlamaPeer(llama, llama / "files"))
    if unknown := set(case or ()) - known.keys():
        raise typer.BadParameter(f"no case {', '.join(unknown)}: choose from {', '.join(known)}")
    keep_freed_memory()
    for folder in output, peer.work:
        folder.mkdir(parents=True, exist_ok=True)
    records = {name: output / f"{name}.json" for name in known}
    for name in case or known:
        if not records[name].exists():
            kept_json(records[name], figures := known[name]())
            typer.echo(f"{name}: {figures['bytes']:,} bytes, KL {scores_of(figures).by_kind}")
    if page:
        write_page(page, {n: json.loads(p.read_text()) for n, p in records.items() if p.exists()})


if __name__ == "__main__":
    typer.run(main)
