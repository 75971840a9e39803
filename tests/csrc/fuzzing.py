"""Builds and runs the fuzzer, then takes what it accepted through both engines.

For a long run: `python -m tests.csrc.fuzzing FOLDER SECONDS`. The corpus stays in the folder.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hdcc.runtime import ArtifactError
from hdcc.runtime.verify.differences import Verifier, worst_cases

from ..random_programs import random_inputs, random_program
from .hostile import crafted
from .toolchains import HERE, Build, run
from .vector_format import programs

# Instrumenting the kernels once they are inlined and unrolled takes clang minutes a file.
NOT_UNROLLED = "-Dalways_inline=", "-D_Pragma(x)=", "-Wno-builtin-macro-redefined"


def sanitized(folder, sanitizers="address,undefined,float-cast-overflow,fuzzer-no-link"):
    checks = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-gline-tables-only"
    return Build(folder, ["clang", "-O1", "-DNDEBUG", *checks, *NOT_UNROLLED], ["-pthread"])


def fuzz(build, *flags):
    """Returns the folder of the corpus's files that the loader accepts, once repaired."""
    corpus, accepted = build.folder / "corpus", build.folder / "accepted"
    shutil.rmtree(accepted, ignore_errors=True)
    corpus.mkdir(exist_ok=True)
    accepted.mkdir()
    seeds = [random_program(seed, 1 + seed % 19, 2 + seed % 5) for seed in range(60)]
    seeds += [data for path in sorted(HERE.glob("vectors/*.txt")) for data in programs(path)]
    seeds += [data for _, _, data in crafted()]
    for index, data in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(data)

    fuzzer = build.link("fuzz", "-fsanitize=fuzzer")
    subprocess.run([fuzzer, corpus, "-max_len=16384", *flags], cwd=build.folder, check=True)
    run(fuzzer, corpus, "-runs=0", env=os.environ | {"HDCC_FUZZ_KEEP": str(accepted)})
    return accepted


def compare_engines(folder):
    """Returns how many files both engines ran. They must agree on all."""
    compared = 0
    for path in sorted(folder.iterdir()):
        try:
            verifier = Verifier(path.read_bytes())
        except ArtifactError as error:  # only Python reads the record
            assert "record" in str(error), path
            continue
        program = verifier.literal
        for x in random_inputs(program, 30, 0), *(rows for _, rows in worst_cases(program)):
            assert (difference := verifier.check(x)) is None, f"{path}: {difference}"
        compared += 1
    return compared


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    accepted = fuzz(sanitized(folder), f"-max_total_time={sys.argv[2]}", *sys.argv[3:])
    print(f"both engines agree on {compare_engines(accepted)} accepted files")
