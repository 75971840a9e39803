"""A compression from end to end. Held-out text is scored only after the result is frozen."""

import json
from contextlib import closing
from functools import partial
from typing import Any

from ...runtime.files import PathLike, replacing
from .. import sharding
from ..hosts import choose_host
from . import patched, sized
from .job import Job, Size
from .stages import Stages
from .workspace import Workspace


def estimate(job: Job) -> dict[str, Any]:
    """The time, memory and disk that `compress` would take on this machine, and its gate."""
    if isinstance(job.request, Size):
        return sized.estimate(job, job.request)
    return patched.estimate(job, job.request)


def compress(job: Job, folder: PathLike, overwrite: bool = False) -> dict[str, Any]:
    """Write the smaller model and its report to `folder`. The same call resumes a stopped run."""
    if job.hosted:  # whatever is not installed is named now, and not after the work
        choose_host(job.host)
        from ..report import write_report
    stages = Stages()
    with closing(Workspace(folder, overwrite)) as work:
        sharding.led(partial(work.open, [job.model, job.adapter, *job.files]))
        if isinstance(job.request, Size):
            report, account = sized.make(job, job.request, work, stages)
        else:
            report, account = patched.make(job, job.request, work, stages)
        verdict = report["evaluation"]["verdict"] if job.hosted else None
        report = {"verdict": verdict or {"summary": account}} | report | {"stages": stages.seconds}
        if job.hosted:
            sharding.led(partial(write_report, report, work.draft / "report.html"))
        sharding.led(partial(_publish, job, report, account, work))
    return report


def _publish(job: Job, report: dict[str, Any], account: str, work: Workspace) -> None:
    """The draft's README already says what the model is, and how to open it."""
    with replacing(work.draft / "report.json") as file:
        file.write(json.dumps(report).encode())
    places = "the reports" if isinstance(job.request, Size) else "the reports and in `floating/`"
    privacy = (
        f"**This folder holds parts of the text that it was made with**, in {places}, since "
        "`--quote-text` was given."
        if job.protocol.quote_text
        else "No file here holds any text that was given for fitting or scoring, only its hashes."
    )
    paragraphs = ["## What it cost", report["verdict"]["summary"]]
    if job.hosted:
        paragraphs.append(
            f"{account}\n`report.html` has the measurements and their method, "
            "and `report.json` the same as data."
        )
    with (work.draft / "README.md").open("a", encoding="utf-8") as readme:
        readme.writelines(f"\n{paragraph}\n" for paragraph in (*paragraphs, privacy))
    work.publish()
