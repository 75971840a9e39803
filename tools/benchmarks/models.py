"""Regenerates the page on whole models. From a checkout: python -m hdcc.tools.benchmarks.models"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import cpuinfo
import jinja2
import numpy as np
import torch
import typer
from matplotlib.figure import Figure

from ...compiler import compile_model
from ...compiler.names import short_name
from ...runtime import Model, kernel_sets, load, load_whole
from ...runtime.verify.models import LiteralRun
from ...surrogate import attach
from .four_kinds import KINDS, FourKinds, Scores
from .llama_peer import LlamaPeer
from .model_speed import CASES, interfaces, timed

SMALL = "HuggingFaceTB/SmolLM2-135M"
MODELS = SMALL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"
PEER_FILES = {"Q8_0": None, "Q4_0": None, "IQ4_NL": None, "IQ4_XS": "q5_1"}
"""Its types, each with that of its embedding."""


def _summary(scores: Scores) -> dict[str, Any]:
    return {"by_kind": scores.by_kind, "kl": scores.mean, "agreement": scores.agreement}


@dataclass
class Run:
    corpora: Path
    peer: LlamaPeer
    meshes: list[Path]
    small: Path | None

    def compiled(self, model: str) -> Path:
        if not (path := self.peer.work / f"{short_name(model)}.hdc").exists():
            compile_model(model).save(path)
        return path

    def peer_file(self, kind: str) -> Path:
        corpus = None if kind == "Q8_0" else self.corpora / "wikitext2.jsonl"
        return self.peer.quantised(SMALL, kind, PEER_FILES[kind], corpus)

    @cached_property
    def four_kinds(self) -> FourKinds:
        return FourKinds(SMALL, self.corpora)

    def quality(self, model: str, full: bool) -> dict[str, Any]:
        compiled = load(self.compiled(model), threads=torch.get_num_threads())
        if full:
            kinds = FourKinds(model, self.corpora, 1, None)
        else:
            kinds = self.four_kinds if model == SMALL else FourKinds(model, self.corpora)
        about = {"model": short_name(model), "bytes": compiled.size, "tokens": kinds.tokens}
        return about | _summary(kinds.score(compiled))

    def peer_quality(self) -> dict[str, Any]:
        path, kinds = self.peer_file("Q8_0"), self.four_kinds
        scores = kinds.score(self.peer.logits(path, kinds.tokens))
        return {"bytes": path.stat().st_size} | _summary(scores)

    def with_meshes(self) -> dict[str, Any]:
        data, kinds = compile_model(SMALL, self.meshes).data, self.four_kinds
        model, literal, ids = (
            load_whole(data),
            load_whole(data, "literal"),
            kinds.passages["SQuAD"][0],
        )
        literal(ids[:2])
        start = time.process_time()
        run = LiteralRun(literal, ids)
        speed, expected = len(ids) / (time.process_time() - start), model(ids)
        wrong = [why for isa in kernel_sets() if (why := run.differs(load(data, isa=isa)))]
        for threads, chunk in (1, 1), (2, 1), (2, 7), (3, 100), (8, 256):
            stream = load(data, threads=threads).stream()
            found = np.concatenate(
                [stream(ids[at : at + chunk]) for at in range(0, len(ids), chunk)]
            )
            wrong += [f"{threads} threads, by {chunk}"] * (found.tobytes() != expected.tobytes())
        if wrong:
            raise SystemExit(f"the engines disagree: {wrong}")

        integer = _summary(kinds.score(load(data, threads=torch.get_num_threads())))
        attach(kinds.native, *self.meshes)
        del self.four_kinds  # Its model is no longer the native one.
        floating = kinds.score(
            lambda row: kinds.native(torch.from_numpy(row)[None]).logits[0].numpy()
        )
        about = {"windows": model.meshes, "bytes": model.size, "kernel_sets": kernel_sets()}
        return about | {"literal_speed": speed, "integer": integer, "floating": _summary(floating)}

    def speed(self) -> list[dict[str, Any]]:
        ours = {"8 bits": self.compiled(SMALL)} | ({"small": self.small} if self.small else {})
        rows = []
        for case in (case for case in CASES if case.ours in ours):
            for threads in 1, 2:
                model = load_whole(ours[case.ours], threads=threads)
                before = timed(model, case)
                theirs = {k: case.peer(self.peer, self.peer_file(k), threads) for k in case.theirs}
                fastest = max(theirs, key=theirs.__getitem__)
                speed = statistics.median([*before, *timed(model, case)])
                rows.append(
                    {"case": case.name, "bytes": model.size, "threads": threads, "hdcc": speed}
                    | {"type": fastest, "peer": theirs[fastest], "ratio": speed / theirs[fastest]}
                )
        return rows

    def costs(self) -> dict[str, Any]:
        def command(*arguments: object) -> float:
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "hdcc.tools", *map(str, arguments)],
                check=True,
                capture_output=True,
            )
            return time.perf_counter() - start

        with tempfile.TemporaryDirectory() as folder:
            compiling = command("compile", SMALL, "-o", Path(folder, "model.hdc"))
        path = self.compiled(SMALL)
        first = statistics.median(command("generate", path, "The", "--tokens", 1) for _ in range(7))
        model: Model = load_whole(path)
        return {"compiling": compiling, "first_token": first, **interfaces(model, path)}


def _plot(rows: list[dict[str, Any]], path: Path) -> None:
    names = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(8, 0.6 * len(names) + 1), layout="constrained")
    axes = figure.subplots()
    for threads in 1, 2:
        ratios = [row["ratio"] for row in rows if row["threads"] == threads]
        places = np.arange(len(names)) + (threads - 1.5) * 0.4
        bars = axes.barh(places, ratios, 0.4, label=f"{threads} thread{'s' * (threads - 1)}")
        axes.bar_label(bars, fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("times as fast as llama.cpp, on SmolLM2-135M")
    axes.legend()
    figure.savefig(path, dpi=100)


def main(
    corpora: Annotated[Path, typer.Option(help="Holds WikiText-2 and the held-out texts.")],
    peer: Annotated[Path, typer.Option(help="Holds llama.cpp, built for this CPU.")],
    work: Annotated[Path, typer.Option(help="Keeps the files, and each finished part.")],
    mesh: Annotated[list[Path], typer.Option(help="A mesh of SmolLM2-135M. Give two.")],
    small: Annotated[Path | None, typer.Option(help="That model in about 70 MB.")] = None,
    part: Annotated[list[str] | None, typer.Option(help="Measure only these, and stop.")] = None,
    docs: Path = Path("docs/results"),
) -> None:
    run = Run(corpora, LlamaPeer(peer, work), mesh, small)
    parts: dict[str, Callable[[], Any]] = {"peer": run.peer_quality}
    for length in "short", "full":
        parts |= {
            f"{length}-{n}": partial(run.quality, m, length == "full") for n, m in enumerate(MODELS)
        }
    parts |= {"meshes": run.with_meshes, "speed": run.speed, "costs": run.costs}
    work.mkdir(parents=True, exist_ok=True)
    for name in part or parts:
        if not (path := work / f"{name}.json").exists():
            path.write_text(json.dumps(parts[name](), indent=1))
    if part:
        return
    found = {name: json.loads((work / f"{name}.json").read_bytes()) for name in parts}
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string((files(__package__) / "models.md.jinja").read_text())
    _plot(found["speed"], docs / "models.png")
    machine = {"cpu": cpuinfo.get_cpu_info(), "isa": kernel_sets()[0]}
    (docs / "models.md").write_text(page.render(found=found, kinds=KINDS, **machine) + "\n")


if __name__ == "__main__":
    typer.run(main)
