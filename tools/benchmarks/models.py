"""Regenerates docs/results/models.md: how close a model is when compiled with no options."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import jinja2
import numpy as np
import torch
import typer

from ...compiler import compile_model
from ...compiler.names import short_name
from ...runtime import kernel_sets, load, load_whole
from ...runtime.verify.models import LiteralRun
from ...surrogate import attach
from .four_kinds import KINDS, FourKinds, Scores
from .llama_peer import LlamaPeer
from .performance import Subject
from .quality import kept_json

SMALL = "HuggingFaceTB/SmolLM2-135M"
MODELS = SMALL, "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"


def _summary(scores: Scores) -> dict[str, Any]:
    return {"by_kind": scores.by_kind, "kl": scores.mean, "agreement": scores.agreement}


@dataclass
class Run:
    corpora: Path
    peer: LlamaPeer
    meshes: list[Path]

    @cached_property
    def four_kinds(self) -> FourKinds:
        return FourKinds(SMALL, self.corpora)

    def quality(self, model: str, full: bool) -> dict[str, Any]:
        path = Subject(model, self.peer, self.corpora).compiled()
        compiled = load(path, threads=torch.get_num_threads())
        if full:
            kinds = FourKinds(model, self.corpora, 1, None)
        else:
            kinds = self.four_kinds if model == SMALL else FourKinds(model, self.corpora)
        about = {"model": short_name(model), "bytes": compiled.size, "tokens": kinds.tokens}
        return about | _summary(kinds.score(compiled))

    def peer_quality(self) -> dict[str, Any]:
        path, kinds = self.peer.quantised(SMALL, "Q8_0"), self.four_kinds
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


def main(
    corpora: Annotated[Path, typer.Option(help="Holds WikiText-2 and the held-out texts.")],
    peer: Annotated[Path, typer.Option(help="Holds llama.cpp, built for this CPU.")],
    work: Annotated[Path, typer.Option(help="Keeps the files, and each finished part.")],
    mesh: Annotated[list[Path], typer.Option(help="A mesh of SmolLM2-135M. Give two.")],
    part: Annotated[list[str] | None, typer.Option(help="Measure only these, and stop.")] = None,
    docs: Path = Path("docs/results"),
) -> None:
    run = Run(corpora, LlamaPeer(peer, work), mesh)
    parts: dict[str, Callable[[], Any]] = {"peer": run.peer_quality}
    for length in "short", "full":
        parts |= {
            f"{length}-{n}": partial(run.quality, m, length == "full") for n, m in enumerate(MODELS)
        }
    parts["meshes"] = run.with_meshes
    work.mkdir(parents=True, exist_ok=True)
    for name in part or parts:
        if not (path := work / f"{name}.json").exists():
            kept_json(path, parts[name]())
    if part:
        return
    found = {name: json.loads((work / f"{name}.json").read_bytes()) for name in parts}
    environment = jinja2.Environment(trim_blocks=True, undefined=jinja2.StrictUndefined)
    page = environment.from_string((files(__package__) / "models.md.jinja").read_text())
    (docs / "models.md").write_text(page.render(found=found, kinds=KINDS) + "\n")


if __name__ == "__main__":
    typer.run(main)
