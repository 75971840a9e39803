"""Regenerates docs/results/performance.md: the speed of whole models, beside llama.cpp's."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import cpuinfo
import jinja2
import numpy as np
import typer
from matplotlib.figure import Figure

from ...compiler import compile_model
from ...compiler.names import short_name
from ...compiler.sizing import compile_within
from ...runtime import kernel_sets, load_whole
from ...runtime.loading import usable_cores
from ..cli.commands.compress import QUICK_SIZE_EFFORT
from .four_kinds import FourKinds
from .interfaces import interfaces
from .llama_peer import LlamaPeer
from .model_speed import Contest, cases
from .quality import kept_json
from .random_checkpoint import SHAPES, write_checkpoint

TUNED = "HuggingFaceTB/SmolLM2-135M"
CHATTING = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM = "1.5B"
REPEATS = {
    TUNED: 3,
    "openai-community/gpt2": 3,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 2,
    RANDOM: 1,
}
TUNED_SIZE, SMALL_SHARE = 70_000_000, 70 / 82
"""Another model's small file is the same share of the peer's IQ4_XS."""
TYPES = "Q4_0", "IQ4_NL", "IQ4_XS"
"""The peer's fastest in prefill. With more bits it is slower."""


@dataclass
class Subject:
    """One model, and its files in both engines. Each is made once, in the peer's work folder."""

    name: str
    peer: LlamaPeer
    corpora: Path

    @cached_property
    def source(self) -> str:
        if self.name != RANDOM:
            return self.name
        folder = self.peer.work / RANDOM
        return str(folder if folder.exists() else write_checkpoint(SHAPES[RANDOM], folder))

    @property
    def types(self) -> tuple[str, ...]:
        """The K types need a width that 256 divides."""
        return (*TYPES, "Q4_K_S") if self.name == RANDOM else TYPES

    def peer_file(self, kind: str) -> Path:
        plain = kind == "Q8_0" or self.name == RANDOM
        embedding = "q5_1" if (self.name, kind) == (TUNED, "IQ4_XS") else None
        corpus = None if plain else self.corpora / "wikitext2.jsonl"
        return self.peer.quantised(self.source, kind, embedding, corpus)

    def compiled(self) -> Path:
        if not (path := self.peer.work / f"{short_name(self.name)}.hdc").exists():
            compile_model(self.source).save(path)
        return path

    def small(self) -> Path:
        if (path := self.peer.work / f"{short_name(self.name)}-small.hdc").exists():
            return path
        if self.name == RANDOM:
            compile_model(self.source, weight_bits=4).save(path)
        else:
            theirs = self.peer_file("IQ4_XS").stat().st_size
            size = TUNED_SIZE if self.name == TUNED else round(SMALL_SHARE * theirs)
            compile_within(self.source, size, effort=QUICK_SIZE_EFFORT).save(path)
        return path

    def files(self) -> dict[str, Path]:
        theirs = {kind: self.peer_file(kind) for kind in ("Q8_0", *self.types)}
        return theirs | {"8 bits": self.compiled(), "small": self.small()}

    @cached_property
    def kinds(self) -> FourKinds:
        return FourKinds(self.name, self.corpora)

    def described(self, file: Path) -> dict[str, Any]:
        """Its size, and its KL, unless its weights are random."""
        if self.name == RANDOM:
            return {"bytes": file.stat().st_size, "kl": None}
        if not (kept := file.with_suffix(".json")).exists():
            ours = file.suffix == ".hdc"
            logits = load_whole(file) if ours else self.peer.logits(file, self.kinds.tokens)
            kl = self.kinds.score(logits).geometric_mean
            kept_json(kept, {"bytes": file.stat().st_size, "kl": kl})
        return dict(json.loads(kept.read_bytes()))

    def timed(self, isa: str | None = None) -> list[dict[str, Any]]:
        """Held to an instruction set, both engines run only the cases with an empty context."""
        peer = replace(self.peer, build=f"build-{isa}") if isa else self.peer
        contest = Contest(
            self.files(), peer, isa, sorted({1, 2, usable_cores()}), REPEATS[self.name]
        )
        chosen = cases(load_whole(self.compiled()).context, self.types).values()
        return [row for case in chosen if not (isa and case.depth) for row in contest.rows(case)]


def order(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["streams"], row["depth"], row["phase"] == "decode", row["file"], row["threads"]


def label(row: dict[str, Any]) -> str:
    if row["streams"] > 1:
        return f"{row['streams']} streams decoding"
    if row["depth"]:
        return f"{row['phase']} after {row['depth']:,} tokens"
    return f"{row['phase']}, {row['file']}"


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    names = list(dict.fromkeys(map(label, rows)))
    counts = sorted({row["threads"] for row in rows})
    figure = Figure((7.2, 0.45 * len(names) + 1), dpi=130, layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(counts)
    for index, count in enumerate(counts):
        ratios = {label(row): row["ratio"] for row in rows if row["threads"] == count}
        places = np.arange(len(names)) + (index + 0.5) * height - 0.4
        title = f"{count} thread{'s' * (count > 1)}"
        bars = axes.barh(places, [ratios[name] for name in names], height, label=title)
        axes.bar_label(bars, fmt=" %.1fx", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_title(f"{short_name(TUNED)}: times as fast as llama.cpp", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main(
    corpora: Annotated[Path, typer.Option(exists=True, help="WikiText-2 and the held-out texts.")],
    peer: Annotated[Path, typer.Option(exists=True, help="Holds llama.cpp's builds.")],
    work: Annotated[Path, typer.Option(help="Keeps the files, and each finished part.")],
    part: Annotated[list[str] | None, typer.Option(help="Measure only these, and stop.")] = None,
    docs: Path = Path("docs/results"),
) -> None:
    llama = LlamaPeer(peer, work)
    subjects = {short_name(name): Subject(name, llama, corpora) for name in REPEATS}
    tuned, chatting = subjects[short_name(TUNED)], Subject(CHATTING, llama, corpora)
    parts: dict[str, Callable[[], Any]] = {name: own.timed for name, own in subjects.items()}
    parts["avx2"] = partial(tuned.timed, "avx2")
    parts["interfaces"] = lambda: interfaces(tuned.compiled(), tuned.small(), chatting.compiled())
    if unknown := set(part or ()) - parts.keys():
        raise typer.BadParameter(f"no part {', '.join(unknown)}: choose from {', '.join(parts)}")
    work.mkdir(parents=True, exist_ok=True)
    for name in part or parts:
        if not (path := work / f"speed-{name}.json").exists():
            kept_json(path, parts[name]())
    if part:
        return

    found = {name: json.loads((work / f"speed-{name}.json").read_bytes()) for name in parts}
    for name, subject in [*subjects.items(), ("avx2", tuned)]:
        found[name].sort(key=order)
        for row in found[name]:
            row["ours"], row["theirs"] = (
                subject.described(subject.files()[row[key]]) for key in ("file", "type")
            )
    source = files(__package__).joinpath("performance.md.jinja").read_text()
    page = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
    machine = {"cpu": cpuinfo.get_cpu_info(), "isa": kernel_sets()[0]}
    text = page.render(found=found, models=list(subjects), label=label, **machine)
    (docs / "performance.md").write_text(text + "\n")
    plot(found[short_name(TUNED)], docs / "performance.png")


if __name__ == "__main__":
    typer.run(main)
