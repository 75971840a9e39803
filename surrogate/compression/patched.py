"""Replacing blocks with meshes, in a model that stays in its host."""

import gc
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from .. import sharding
from ..evaluation import evaluate
from ..fitting import Store, split_text
from ..fitting.costs import Rates, Shape
from ..fitting.jobs import note_short_articles
from ..fitting.store import digest_of
from ..hosts import STORED, Host, Tokens
from ..patching import attach, check_saveable, save_model
from ..phrases import Report, controls_kept, instead_of_replacing
from ..text.corpus import Corpus
from ..text.passages import check_passage_size
from .building import Builder, MeshSet, control_in
from .costs import costs
from .job import Job
from .limit import most_within
from .request import Amounts, Request
from .selection import Selection
from .sized import size_for
from .stages import Stages
from .texts import Texts
from .workspace import Workspace

ACCOUNT = """\
`hdcc compress` took the weights from {before:,} to {after:,} bytes. `floating/` has the
meshes before compiling, for further training. The model runs without them."""


def estimate(job: Job, request: Request) -> dict[str, Any]:
    return _prepare(job, request)[-1]


def make(job: Job, request: Request, work: Workspace, stages: Stages) -> tuple[Report, str]:
    """Fill the draft. Gives the report, and what the README should say of the result."""
    built, held_out, validation, report = _choose_and_build(job, request, work, stages)
    gc.collect()  # one copy of the model at a time
    with stages.during("saving", "nothing is chosen after this"):
        report |= sharding.led(partial(_freeze, job, built, work.draft))
    gc.collect()
    with stages.during("evaluating", "on text that decided nothing"):
        host = job.load(job.dtype)
        report["evaluation"] = evaluate(host, *built.programs, text=held_out, protocol=job.protocol)
    del host
    gc.collect()
    with stages.during("comparing", "what the same KL would buy with --size"):
        kl = report["evaluation"]["results"]["joint"]["kl"]
        report["with_size"] = sharding.led(partial(size_for, job, kl, validation, work))
    remarks = [*controls_kept(report), *instead_of_replacing(report)]
    return report, "\n".join([ACCOUNT.format(**report["size"]), *remarks])


def _prepare(job: Job, request: Request) -> tuple[Host, Texts, Amounts, dict[str, Any]]:
    protocol, (text, held_out) = job.protocol, job.read()
    host = job.load(job.dtype, fast=True)
    request.check(host)
    check_saveable(host)
    check_passage_size(host, protocol.passages, protocol.tokens)
    texts = Texts.apart(host, text, held_out, protocol.tokens, protocol.seed)
    amounts = Amounts.of(request, texts.fitting, host, protocol.tokens)
    expected = costs(Shape.of(host), Rates.measure(host), request, amounts, protocol)
    return host, texts, amounts, expected | {"gate": job.gate}


def _choose_and_build(
    job: Job, request: Request, work: Workspace, stages: Stages
) -> tuple[MeshSet, Corpus | None, Tokens, dict[str, Any]]:
    """Also gives the held-out articles, which it has not used, and the validation passages."""
    protocol = job.protocol
    host, texts, amounts, expected = _prepare(job, request)
    each = f" for each try, at {expected['blocks']} blocks" if request.max_kl else ""
    stages.begin(expected, each, work)
    store = Store(host, work.cache)

    with stages.during(
        "preparing",
        "cutting the text into passages" if job.text else "the model writes its own text",
    ):
        split = split_text(
            store,
            texts.fitting,
            amounts.train,
            protocol.tokens,
            scored=protocol.positions,
            validation=amounts.validation,
            seed=protocol.seed,
        )
    note_short_articles(split)
    builder = Builder(store, split, request, stages)
    selection = Selection(store, split, amounts, request.max_runs)
    report: dict[str, Any] = {
        "command": "compress",
        "model": host.describe(),
        "settings": asdict(request) | {"blocks": list(map(list, request.blocks))},
        "estimate": expected,
    }
    if request.max_kl:
        built, report["attempts"] = _most_blocks(request.max_kl, host, selection, builder, stages)
    elif request.replace:
        with stages.during("selecting", f"{request.replace} of {host.depth} blocks"):
            windows = selection.best(request.replace)
        built = builder.build(windows)
    else:
        built = builder.build(sorted(request.blocks))
    report["selection"] = {"text": split.describe()} | selection.describe()
    report["diagnoses"] = builder.error_splits(built)
    if not sharding.leads():
        store.finish(keep_activations=False)
    return built, texts.held_out, split.validation.tokens, report | built.report


def _most_blocks(
    limit: float, host: Host, selection: Selection, builder: Builder, stages: Stages
) -> tuple[MeshSet, list[dict[str, Any]]]:
    """A set is within the limit if the top of its validation interval is."""
    builds: dict[int, MeshSet] = {}

    def quick_kl(count: int) -> float:
        with stages.during("selecting", f"{count} of {host.depth} blocks"):
            return selection.kl(count)

    def built_kl(count: int) -> float:
        builds[count] = builder.build(selection.best(count))
        stages.note(f"With {count} replaced, validation KL is at most {builds[count].kl_bound:.4f}")
        return builds[count].kl_bound

    if not (count := most_within(limit, host.depth, cache(quick_kl), built_kl)):
        raise HdccError(
            f"no block stays within KL {limit:g}: for the best, block {builds[1].windows[0][0]}, "
            f"validation KL is up to {builds[1].kl_bound:.3g}"
        )
    return builds[count], [
        {"replaced": n, "windows": list(map(list, built.windows)), "kl": built.validation["kl"]}
        | {"kl_bound": built.kl_bound, "within": built.kl_bound <= limit}
        for n, built in builds.items()
    ]


def _freeze(job: Job, built: MeshSet, draft: Path) -> dict[str, Any]:
    """Save the model, in the types that it came in, and say what was saved."""
    host = job.load(STORED)
    before = host.weight_bytes()
    windows: list[dict[str, Any]] = [
        {
            "blocks": [first, last],
            "artifact": f"meshes/{first}-{last}.hdc",
            "mesh": f"floating/{first}-{last}.npz",
            "bytes": len(program.data),
            "bytes_replaced": sum(map(host.block_bytes, range(first, last + 1))),
            "sha256": program.digest,
            "control_kept": control_in(mesh),
        }
        for (first, last), mesh, program in zip(
            built.windows, built.meshes, built.programs, strict=True
        )
    ]
    after = before + sum(entry["bytes"] - entry["bytes_replaced"] for entry in windows)
    model = attach(host.model, *built.programs, name=host.name)
    save_model(model, draft, host.tokenizer, leave_out=job.files)
    (draft / "floating").mkdir()
    for mesh, entry in zip(built.meshes, windows, strict=True):
        mesh.save(draft / entry["mesh"])
    return {
        "windows": windows,
        "frozen": {"sha256": digest_of([entry["sha256"] for entry in windows])},
        "size": {"before": before, "after": after},
    }
