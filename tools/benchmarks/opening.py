"""How long a new process takes to a model's first logits, and what memory it keeps to itself."""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

from .markdown import Results, Rows, Table
from .model_files import ModelFiles
from .run import HEADLINE, TINY, Figures, Parts, Run

WAYS = {"read": "with no cache", "first": "the first time", "mapped": "again"}
PROCESS = """
import json, pathlib, re, sys, time
started = time.perf_counter()
from hdcc.runtime import load
imported = time.perf_counter()
model = load(sys.argv[1], mapped=sys.argv[2] != "read")
model([1])
opened = time.perf_counter()
private = re.search(r"RssAnon:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(json.dumps({
    "import_seconds": imported - started, "seconds": opened - imported,
    "private_megabytes": 1024 * int(private) / 1e6,
}))
"""


def parts(run: Run) -> Parts:
    model = run.choose(HEADLINE, TINY)
    return {model: partial(measure, ModelFiles(run, model), rounds=run.choose(5, 1))}


def measure(files: ModelFiles, rounds: int) -> Figures:
    path, found = files.path("8-bit"), {way: list[Figures]() for way in WAYS}
    for _ in range(rounds):
        with TemporaryDirectory(dir=files.run.work) as cache:
            for way, runs in found.items():
                command = sys.executable, "-c", PROCESS, path, way
                printed = subprocess.check_output(command, env=os.environ | {"HDCC_CACHE": cache})
                runs.append(json.loads(printed))
                os.sync()  # Or the next process would run beside the writing of the cache.
    return {
        way: {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        for way, runs in found.items()
    }


def table(results: Results) -> Rows:
    yield "opened", "import, s", "then to first logits, s", "private memory, MB"
    for figures in results.of("opening").values():
        for way, name in WAYS.items():
            own = figures[way]
            seconds = f"{own['import_seconds']:.2f}", f"{own['seconds']:.2f}"
            yield name, *seconds, f"{own['private_megabytes']:,.0f}"


TABLES: dict[str, Table] = {"opening": table}
