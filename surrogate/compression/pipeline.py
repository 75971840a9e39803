"""A compression from end to end. Held-out text is scored only after the result is frozen."""

import gc
import json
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
from ..fitting import Source, Store, split_text
from ..fitting.jobs import note_short_articles, sources
from ..fitting.store import check_room, digest_of
from ..hosts import STORED, Host, load_host
from ..patching import attach, check_saveable, save_model
from ..report import write_report
from ..text.corpus import Corpus
from ..text.passages import opening_of
from .building import Builder, Built
from .costs import Rates, Shape, costs, in_words
from .limit import most_within
from .request import Amounts, Request
from .selection import Selection
from .stages import Stages
from .texts import Texts
from .workspace import Workspace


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
    column: str | None = None
    """Of the tables that hold the text."""
    blend: float | None = None
    """The share of the training text that the model writes, beside `text`."""
    trust_remote_code: bool = False

    @property
    def files(self) -> list[PathLike]:
        return [path for path in (self.text, self.held_out, *self.exclude) if path]

    def read(self) -> list[Source]:
        """`text` and `held_out`."""
        paths, quote = [self.text, self.held_out], self.protocol.quote_text
        return sources(paths, self.column, self.exclude, self.blend, quote)

    def load(self, dtype: str | None, fast: bool = False) -> Host:
        trust = self.trust_remote_code
        return load_host(self.model, self.host, dtype=dtype, fast=fast, trust_remote_code=trust)


def estimate(job: Job) -> dict[str, Any]:
    """The time, memory and disk that `compress` would take on this machine, and its gate."""
    return _prepare(job)[-1]


def gate_in_words(expected: dict[str, Any]) -> str:
    return "Gate: KL at most {kl:g}, agreement at least {agreement:.2%}".format(**expected["gate"])


def compress(job: Job, folder: PathLike, overwrite: bool = False) -> dict[str, Any]:
    """Write the smaller model and its report to `folder`. The same call resumes a stopped run."""
    stages = Stages()
    with closing(Workspace(folder, overwrite)) as work:
        sharding.led(partial(work.open, [job.model, *job.files]))
        built, held_out, report = _choose_and_build(job, work, stages)
        gc.collect()  # one copy of the model at a time
        with stages.during("saving", "nothing is chosen after this"):
            report |= sharding.led(partial(_freeze, job, built, work.draft))
        gc.collect()
        with stages.during("evaluating", "on text that decided nothing"):
            host = job.load(job.dtype)
            evaluation = evaluate(host, *built.programs, text=held_out, protocol=job.protocol)
        report = {"verdict": evaluation["verdict"]} | report
        report |= {"evaluation": evaluation, "stages": stages.seconds}
        sharding.led(partial(_publish, job, report, work))
    return report


def _prepare(job: Job) -> tuple[Host, Texts, Amounts, dict[str, Any]]:
    protocol, (text, held_out) = job.protocol, job.read()
    host = job.load(job.dtype, fast=True)
    job.request.check(host)
    check_saveable(host)
    opening_of(host, protocol.passages, protocol.tokens)
    texts = Texts.apart(host, text, held_out, protocol.tokens, protocol.seed)
    amounts = Amounts.of(job.request, texts.fitting, host, protocol.tokens)
    expected = costs(Shape.of(host), Rates.measure(host), job.request, amounts, protocol)
    gate = {"kl": protocol.gate_kl, "agreement": protocol.gate_agreement}
    return host, texts, amounts, expected | {"gate": gate}


def _choose_and_build(
    job: Job, work: Workspace, stages: Stages
) -> tuple[Built, Corpus | None, dict[str, Any]]:
    """Also gives the held-out articles, which it has not used."""
    request, protocol = job.request, job.protocol
    host, texts, amounts, expected = _prepare(job)
    each = f" for each try, at {expected['blocks']} blocks" if request.max_kl else ""
    stages.note(f"This takes {in_words(expected)}{each}.")
    stages.note(gate_in_words(expected))
    if held := work.held_bytes():
        stages.note(f"Resuming from {work.folder}")
    store = Store(host, work.cache)
    sharding.led(partial(check_room, work.folder, expected["disk_bytes"] - held))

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
    return built, texts.held_out, report | built.report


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
        }
        for (first, last), program in zip(built.windows, built.programs, strict=True)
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


def _publish(job: Job, report: dict[str, Any], work: Workspace) -> None:
    with replacing(work.draft / "report.json") as file:
        file.write(json.dumps(report).encode())
    write_report(report, work.draft / "report.html")
    with (work.draft / "README.md").open("a", encoding="utf-8") as readme:
        readme.write(_account(report, job.protocol.quote_text))
    work.publish()


def _account(report: dict[str, Any], quoted: bool) -> str:
    """For the README that saving wrote, which says what the model is and how to open it."""
    size = report["size"]
    privacy = (
        "**This folder holds parts of the text that it was made with**, in the reports and in "
        "`floating/`, since `--quote-text` was given."
        if quoted
        else "No file here holds any text that was given for fitting or scoring, only its hashes."
    )
    return f"""
## What it cost

{report["verdict"]["summary"]}

`hdcc compress` took the weights from {size["before"]:,} to {size["after"]:,} bytes. `report.html`
has the measurements and their method, and `report.json` the same as data. `floating/` has the
meshes before compiling, for further training. The model runs without them.

{privacy}
"""
