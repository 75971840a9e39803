"""Builds and runs the fuzzer, then takes what it accepted through both engines.

For a long run: `python -m tests.csrc.fuzzing FOLDER SECONDS`. The corpus stays in the folder.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hdcc.runtime import ArtifactError, Model, load
from hdcc.runtime.verify.differences import Verifier, worst_cases
from hdcc.runtime.verify.models import LiteralRun, drawn_tokens

from ..random_models import random_model
from ..random_programs import random_inputs, random_program
from .hostile import crafted
from .hostile_models import crafted_models, model_with_tokens
from .toolchains import HERE, Build, run
from .vector_format import artifacts
from .write_model_vectors import small_model

# Instrumenting the kernels once they are inlined and unrolled takes clang minutes a file.
NOT_UNROLLED = "-Dalways_inline=", "-D_Pragma(x)=", "-Wno-builtin-macro-redefined"
# A child's peak of memory starts at its parent's, which libFuzzer would hold against its own limit.
FROM_A_SMALL_PROCESS = "sh", "-c", '"$@"; exit $?', "sh"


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
    seeds += [data for path in sorted(HERE.glob("vectors/*.txt")) for data in artifacts(path)]
    seeds += [random_model(seed, width=5, context=70, mesh=seed % 2) for seed in range(20)]
    seeds += [model_with_tokens(), model_with_tokens(stages=small_model(tied=True))]
    seeds += [data for _, _, data in (*crafted(), *crafted_models())]
    for index, data in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(data)

    fuzzer = *FROM_A_SMALL_PROCESS, build.link("fuzz", "-fsanitize=fuzzer")
    subprocess.run([*fuzzer, corpus, "-max_len=16384", *flags], cwd=build.folder, check=True)
    run(*fuzzer, corpus, "-runs=0", env=os.environ | {"HDCC_FUZZ_KEEP": str(accepted)})
    return accepted


def compare_engines(folder):
    """Returns how many meshes and how many models both engines ran. They must agree on all."""
    meshes = models = 0
    for path in sorted(folder.iterdir()):
        try:
            literal = load(path, "literal", threads=1)
        except ArtifactError as error:  # only Python reads the record
            assert "record" in str(error), path
            continue
        if isinstance(literal, Model):
            literal.file.tokens.unpack_bytes(literal.vocabulary)
            taken = LiteralRun(literal, drawn_tokens(literal, 9))
            assert (difference := taken.differs(load(path, threads=1))) is None, (path, difference)
            models += 1
            continue
        verifier = Verifier(literal.data)
        for x in random_inputs(literal, 30, 0), *(rows for _, rows in worst_cases(literal)):
            assert (difference := verifier.check(x)) is None, f"{path}: {difference}"
        meshes += 1
    return meshes, models


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    folder.mkdir(exist_ok=True)
    accepted = fuzz(sanitized(folder), f"-max_total_time={sys.argv[2]}", *sys.argv[3:])
    meshes, models = compare_engines(accepted)
    print(f"both engines agree on the accepted files: {meshes} meshes and {models} models")
