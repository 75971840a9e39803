"""A compression from end to end. Held-out text is scored only after the result is frozen."""

import gc
import json
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import PathLike, replacing
from .. import sharding
from ..evaluation import Protocol, evaluate
from ..fitting import Store, split_text
from ..fitting.store import check_room, digest_of
from ..hosts import STORED, Host, load_host
from ..patching import attach, fingerprint, save_model
from ..report import write_report
from ..text.passages import draw_passages
from .building import Builder, Built
from .costs import Rates, Shape, costs, in_words
from .limit import most_within
from .request import Amounts, Request
from .selection import Selection
from .stages import Stages
from .texts import Texts
from .workspace import REPORT, Workspace


@dataclass(frozen=True)
class Job:
    model: str
    """A folder, or a Hugging Face name."""
    request: Request
    text: PathLike | None = None
    """To fit and choose on. With no `held_out`, some of its articles are kept for the score."""
    held_out: PathLike | None = None
    exclude: Sequence[PathLike] = ()
    protocol: Protocol = field(default_factory=Protocol)
    """Of the held-out evaluation. Its tokens, scored positions and seed serve fitting too."""
    host: str | None = None
    dtype: str | None = None

    def texts(self) -> Texts:
        return Texts.read(self.text, self.held_out, self.exclude, self.protocol.seed)


def estimate(job: Job) -> dict[str, Any]:
    """The time, memory and disk that `compress` would take on this machine."""
    return _prepare(job, job.texts())[2]


def compress(job: Job, folder: PathLike, overwrite: bool = False) -> dict[str, Any]:
    """Write the smaller model and its report to `folder`. The same call resumes a stopped run."""
    texts, stages = job.texts(), Stages()
    with closing(Workspace(folder, overwrite)) as work:
        sharding.led(partial(work.open, [job.model, job.text, job.held_out, *job.exclude]))
        built, report = _choose_and_build(job, texts, work, stages)
        gc.collect()  # one copy of the model at a time
        with stages.during("saving", "the choice is frozen"):
            report |= sharding.led(partial(_freeze, job, built, work.draft))
        gc.collect()
        with stages.during("evaluating", "on held-out text"):
            evaluation = evaluate(
                job.model,
                *built.programs,
                text=texts.held_out,
                protocol=job.protocol,
                host=job.host,
                dtype=job.dtype,
            )
        origin = job.held_out or job.text
        evaluation["text"] |= {
            "path": origin and os.fspath(origin),
            "exclude": [os.fspath(path) for path in job.exclude],
        }
        report |= {"evaluation": evaluation, "stages": stages.seconds, "folder": os.fspath(folder)}
        sharding.led(partial(_publish, report, work))
    return report


def _prepare(job: Job, texts: Texts) -> tuple[Host, Amounts, dict[str, Any]]:
    protocol = job.protocol
    host = load_host(job.model, job.host, dtype=job.dtype, fast=True)
    job.request.check(host)
    # What cannot be patched, or is too short to score, is refused now and not at the end.
    with host.running():
        fingerprint(host.model)
    if texts.held_out:
        draw_passages(host, texts.held_out, 1, protocol.tokens, protocol.seed)
    amounts = Amounts.of(job.request, texts.fitting, host.width, protocol.tokens)
    written = 0 if texts.fitting.articles else amounts.train + amounts.validation
    written += 0 if texts.held_out else protocol.passages
    rates = Rates.measure(host)
    return host, amounts, costs(Shape.of(host), rates, job.request, amounts, protocol, written)


def _choose_and_build(
    job: Job, texts: Texts, work: Workspace, stages: Stages
) -> tuple[Built, dict[str, Any]]:
    request, protocol = job.request, job.protocol
    host, amounts, expected = _prepare(job, texts)
    each = f" for each try, at {expected['blocks']} blocks" if request.max_kl else ""
    stages.note(f"This takes {in_words(expected)}{each}.")
    stages.note(
        f"Gate: KL at most {protocol.gate_kl:g}, agreement at least {protocol.gate_agreement:.2%}"
    )
    if held := work.held_bytes():
        stages.note(f"Resuming from {work.folder}")
    store = Store(host, work.cache)
    sharding.led(partial(check_room, work.folder, expected["disk_bytes"] - held))

    with stages.during("preparing", "text" if job.text else "the model writes its own text"):
        split = split_text(
            store,
            texts.fitting,
            amounts.train,
            protocol.tokens,
            scored=protocol.positions,
            validation=amounts.validation,
            seed=protocol.seed,
        )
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
    return built, report | built.report


def _most_blocks(
    limit: float, host: Host, selection: Selection, builder: Builder, stages: Stages
) -> tuple[Built, list[dict[str, Any]]]:
    """A set is within the limit if the top of its validation interval is."""
    builds: dict[int, Built] = {}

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


def _freeze(job: Job, built: Built, draft: Path) -> dict[str, Any]:
    """Save the model, in the types that it came in, and say what was saved."""
    host = load_host(job.model, job.host, dtype=STORED)
    before = host.weight_bytes()
    windows: list[dict[str, Any]] = [
        {
            "blocks": [first, last],
            "artifact": f"meshes/{first}-{last}.hdc",
            "mesh": f"floating/{first}-{last}.npz",
            "bytes": len(program.data),
            "bytes_replaced": sum(map(host.block_bytes, range(first, last + 1))),
            "sha256": program.digest,
        }
        for (first, last), program in zip(built.windows, built.programs, strict=True)
    ]
    after = before + sum(entry["bytes"] - entry["bytes_replaced"] for entry in windows)
    save_model(attach(host.model, *built.programs, name=host.name), draft, host.tokenizer)
    (draft / "floating").mkdir()
    for mesh, entry in zip(built.meshes, windows, strict=True):
        mesh.save(draft / entry["mesh"])
    return {
        "windows": windows,
        "frozen": {"sha256": digest_of([entry["sha256"] for entry in windows])},
        "size": {"before": before, "after": after},
    }


def _publish(report: dict[str, Any], work: Workspace) -> None:
    with replacing(work.draft / REPORT) as file:
        file.write(json.dumps(report).encode())
    write_report(report, work.draft / "report.html")
    work.publish()
