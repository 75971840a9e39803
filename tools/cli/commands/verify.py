from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import HdccError, Model, Program, kernel_sets, load, load_whole
from ....runtime.files import ARRAY, artifacts_in, check_output, replacing
from ....runtime.generation import replay
from ....runtime.model_cache import located
from ....runtime.rows import Rows, as_sequences
from ..options.artifacts import ArtifactArgument, StageOption, refuse_options, report_on_each
from ..options.json_files import read_json_file
from ..options.rows import Q24Option, read_floats, read_inputs
from ..terminal import JsonOption, say

Report = dict[str, Any]
"""With its `mismatches`, and as `summary` the lines to say if there are none."""
Cases = list[tuple[str, Rows]]
DRAWN_TOKENS = 72
"""Enough to reach a second page of a model's cache."""


def command(
    source: ArtifactArgument,
    inputs: Annotated[
        Path | None, typer.Option(help="Rows (.npy), or a model's token ids, to check as well.")
    ] = None,
    outputs: Annotated[
        Path | None,
        typer.Option(help="Another implementation's outputs for --inputs: .npy, or bare float32."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(help="Its trace for --inputs: any of hdcc trace's files.")
    ] = None,
    stage: StageOption = None,
    export_inputs: Annotated[
        Path | None, typer.Option(help="Write the inputs that it checks (.npy), as one sequence.")
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=1, help=f"For a model: how many tokens to draw. Default: {DRAWN_TOKENS}."),
    ] = None,
    q24: Q24Option = False,
    receipt: Annotated[
        Path | None, typer.Option(help="Replay a reply's receipt, in place of the other checks.")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="For --receipt: fast, the default, or literal.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check that every engine, or someone else's, agrees with the literal one on every bit."""
    artifact = located(source)
    if receipt:
        others = {"inputs": inputs, "outputs": outputs, "trace": trace, "tokens": tokens}
        refuse_options("does not go with --receipt", **others, export_inputs=export_inputs, q24=q24)
    else:
        refuse_options("goes with --receipt", engine=engine)
    if inputs is None and (outputs or trace):
        raise HdccError("--outputs and --trace need the --inputs that gave them")
    refuse_options("goes with --trace", stage=None if trace else stage)
    if len(artifacts_in(artifact)) > 1:
        reason = f"is for one mesh, and {artifact} has several: name one in its folder meshes"
        refuse_options(reason, outputs=outputs, trace=trace, export_inputs=export_inputs)

    def examine(path: Path) -> Report:
        if receipt:
            return _check_receipt(path, engine or "fast", receipt)
        target = load(path)
        x = None if inputs is None else read_inputs(inputs, target, q24)
        if isinstance(target, Model):
            refuse_options("is for a mesh: a whole model takes token ids", q24=q24)
        else:
            refuse_options("is for a whole model: a mesh takes its worst cases", tokens=tokens)
        if export_inputs:
            check_output(export_inputs, ARRAY, path, inputs, outputs)
            _export(target, export_inputs, q24, tokens or DRAWN_TOKENS)
        if x is not None and (outputs or trace):
            report = _check_theirs(target, x, outputs, trace, stage)
        elif isinstance(target, Model):
            cases, record = _sequences(target, tokens or DRAWN_TOKENS, x, inputs), target.provenance
            del target  # so that memory holds one engine's weights at a time
            report = _check_model(path, record, cases, inputs)
        else:
            report = _check_mesh(target, x, inputs)
        report["summary"] += [f"those inputs are in {export_inputs}"] if export_inputs else []
        return {"agree": not report["mismatches"], **report}

    def show(report: Report) -> None:
        say(*(report["summary"] if report["agree"] else ["MISMATCH", *report["mismatches"]]))

    if not all(report["agree"] for report in report_on_each(artifact, as_json, examine, show)):
        raise typer.Exit(1)


def _check_receipt(path: Path, engine: str, file: Path) -> Report:
    """The file may also be a server's whole answer, with the receipt in it."""
    receipt = read_json_file(file)
    if isinstance(receipt, dict):
        receipt = receipt.get("receipt", receipt)
    model = load_whole(path, engine)
    difference = replay(model, receipt)
    prompt, count = receipt["request"]["prompt"], len(receipt["tokens"])
    where = "the literal engine" if engine == "literal" else model.isa
    return {
        "agree": difference is None,
        "prompt": model.decode(prompt) if model.file.packed_tokenizer else None,
        "tokens": count,
        "mismatches": [difference] if difference else [],
        "summary": [
            f"the receipt holds: this model writes its {count:,} tokens after its prompt of "
            f"{len(prompt):,}, with the same logits, on {where}"
        ],
    }


def _export(target: Program | Model, path: Path, q24: bool, tokens: int) -> None:
    import numpy as np

    from ....runtime.array_files import write_array
    from ....runtime.rows import to_q24
    from ....runtime.verify.differences import worst_cases
    from ....runtime.verify.models import drawn_tokens

    x: Rows
    if isinstance(target, Model):
        x = drawn_tokens(target, tokens)
    else:
        x = np.concatenate([rows for _, rows in worst_cases(target)])
        x = to_q24(x, target.artifact.exponent) if q24 else x
    with replacing(path, ARRAY) as file:
        write_array(file, x)


def _check_mesh(program: Program, x: Rows | None, inputs: Path | None) -> Report:
    from ....runtime.verify.differences import Verifier, known_answer, worst_cases

    cases: Cases = list(worst_cases(program))
    if x is not None:
        program.q24(x) if x.dtype.kind == "i" else program(x)  # names the place of a bad value
        cases += [(f"{inputs}, sequence {i}", rows) for i, rows in enumerate(as_sequences(x))]
    verifier = Verifier(program.data)
    mismatches = [f"{name}: {found}" for name, rows in cases if (found := verifier.check(rows))]
    engines = {"literal": verifier.literal} | {fast.isa: fast for fast in verifier.fast}
    answers = {name: known_answer(engine) for name, engine in engines.items()}
    return _ours(program.provenance, cases, mismatches, answers, "worst cases", inputs)


def _sequences(model: Model, drawn: int, x: Rows | None, inputs: Path | None) -> Cases:
    from ....runtime.verify.models import drawn_tokens

    cases: Cases = [("drawn tokens", drawn_tokens(model, drawn))]
    if x is not None:
        model(x, last=True)  # refuses what the model cannot take
        cases += [
            (f"{inputs}, sequence {i}", ids) for i, ids in enumerate(x.reshape(-1, x.shape[-1]))
        ]
    return cases


def _check_model(path: Path, record: dict[str, Any], cases: Cases, inputs: Path | None) -> Report:
    from ....runtime.verify.models import LiteralRun, known_logits

    literal, mismatches = load(path, "literal"), []
    runs = {name: LiteralRun(literal, ids) for name, ids in cases}
    answers = {"literal": known_logits(literal)}
    del literal
    for isa in kernel_sets():
        fast = load(path, isa=isa)
        answers[isa] = known_logits(fast)
        mismatches += [f"{name}: {why}" for name, run in runs.items() if (why := run.differs(fast))]
        del fast
    return _ours(record, cases, mismatches, answers, "drawn ones", inputs)


def _ours(
    record: dict[str, Any],
    cases: Cases,
    mismatches: list[str],
    answers: dict[str, str],
    kind: str,
    inputs: Path | None,
) -> Report:
    recorded = record.get("known_answer")
    mismatches += [
        f"{name} does not give the known answer in the artifact's record"
        for name, answer in answers.items()
        if recorded not in (None, answer)
    ]
    isas, tokens = list(answers)[1:], sum(len(rows) for _, rows in cases)
    return {
        "kernel_sets": isas,
        "tokens": tokens,
        "known_answer_checked": recorded is not None,
        "mismatches": mismatches,
        "summary": [
            f"every bit agrees: the literal engine and {', '.join(isas)}",
            f"checked {tokens:,} tokens: {kind}{f' and {inputs}' if inputs else ''}",
            "the known answer matches" if recorded else "the artifact records no known answer",
        ],
    }


def _check_theirs(
    target: Program | Model, x: Rows, outputs: Path | None, trace: Path | None, stage: int | None
) -> Report:
    from ....runtime.verify.differences import compare_outputs
    from ....runtime.verify.models import compare_logits
    from ....runtime.verify.tracing import tracer_for
    from ...export.trace_folder import compare_trace, trace_files

    if not x.size:
        raise HdccError("the inputs have no tokens, so there is nothing to compare")
    paths, differences = [], []
    if trace:
        if not (paths := trace_files(trace)):
            raise HdccError(f"{trace} has no file with a name that hdcc trace writes")
        counts = any(path.stem.endswith("counts") for path in paths)
        differences.append(compare_trace(tracer_for(target, x, stage, counts), paths))
    if outputs and isinstance(target, Model):
        theirs = read_floats(outputs, target.vocabulary)
        differences.append(compare_logits(target, x, theirs, str(outputs)))
    elif outputs and isinstance(target, Program):
        theirs = read_floats(outputs, target.width)
        differences.append(compare_outputs(target, x, theirs, str(outputs)))
    paths += [outputs] if outputs else []
    tokens = x.size if isinstance(target, Model) else x.size // target.width
    what = f"{len(paths)} files" if len(paths) > 1 else paths[0]
    return {
        "files": list(map(str, paths)),
        "tokens": tokens,
        "mismatches": [difference for difference in differences if difference],
        "summary": [f"every bit agrees: the literal engine and {what}, on {tokens:,} tokens"],
    }
