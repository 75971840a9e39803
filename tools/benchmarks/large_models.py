"""The processor time and the memory that each command takes, as models grow. It needs Linux."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ...runtime import HdccError
from ...runtime.files import WHOLE_MODEL
from .model_files import ModelFiles
from .random_checkpoint import SHAPES
from .run import HDCC, TINY, Figures, Parts, Run

CASES = [
    *(("135M-random", 8), ("1.5B-random", 8), ("135M-random", 12), ("3B-random", 12)),
    *(("1B-experts-random", 8), ("7B-experts-random", 8)),
]
"""Each is a shape, and the bits of its weights."""
GENERATING = "The tide", "--tokens", 16, "--temperature", 0.8, "--seed", 7, "--threads", 1
VERIFIED_TOKENS = 8
ANY_KL = 1
"""With this limit no compile searches for matrices to widen, as it might with random weights."""
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print("", used.ru_utime + used.ru_stime, used.ru_maxrss)
"""
"""A child's peak of memory starts at its parent's size, so a small process starts each command."""


def parts(run: Run) -> Parts:
    return {
        f"{model}/{bits}-bit": partial(measure, ModelFiles(run, model), bits)
        for model, bits in run.choose(CASES, quick=[(TINY, 8)])
    }


def measure(files: ModelFiles, bits: int) -> Figures:
    checkpoint, costs = files.source, {}

    def command(name: str, *words: object) -> bytes:
        costs[name], printed = _cost_of([str(word) for word in words])
        return printed

    with TemporaryDirectory(dir=files.run.work) as scratch:
        model, exported = Path(scratch, WHOLE_MODEL), Path(scratch, "c")
        options = "--weight-bits", bits, "--max-kl", ANY_KL, "-o", model
        command("compile", *HDCC, "compile", checkpoint, *options)
        command("inspect", *HDCC, "inspect", model)
        written = command("generate", *HDCC, "generate", model, *GENERATING)
        if not files.run.quick:
            command("export", *HDCC, "export", model, "-o", exported, "--name", "writer")
            program = exported / "writer"
            sources = map(str, exported.glob("*.c"))
            subprocess.check_call(["cc", "-O2", *sources, "-o", program, "-lpthread", "-lm"])
            in_c = command(
                "generate in C", program, "generate", exported / WHOLE_MODEL, *GENERATING
            )
            if in_c != written:
                raise HdccError("the exported program does not write what Python writes")
            command("verify", *HDCC, "verify", model, "--tokens", VERIFIED_TOKENS)
        size = {"parameters": SHAPES[files.model].parameters, "bits": bits}
        return size | {"gigabytes": model.stat().st_size / 1e9, "commands": costs}


def _cost_of(command: list[str]) -> tuple[Figures, bytes]:
    """A command's processor seconds and its peak of resident memory, and what it printed."""
    uncached = os.environ | {"HDCC_WEIGHT_CACHE_MB": "0"}
    output = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command], env=uncached)
    printed, seconds, kilobytes = output.rsplit(maxsplit=2)
    return {"seconds": float(seconds), "peak_gigabytes": 1024 * int(kilobytes) / 1e9}, printed
