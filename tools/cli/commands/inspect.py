import json
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby, starmap
from typing import Any

from ....runtime import HdccError, Model, Program, load
from ....runtime.format.artifact import Artifact, decode
from ....runtime.format.ir import FRACTION_BITS, PROJECTIONS
from ....runtime.format.trellis import stored_bits
from ....runtime.model_cache import located
from ....runtime.program import Proof
from ..options.artifacts import ArtifactArgument, StageOption, refuse_options, report_on_each
from ..terminal import JsonOption, print_table, say

LONGEST_ENTRY = 100


def command(
    source: ArtifactArgument, stage: StageOption = None, as_json: JsonOption = False
) -> None:
    """List an artifact's operations, with their proven ranges and sizes, and its provenance.

    Of a whole model it lists the stages, or with --stage the operations of one.
    """
    artifact = located(source)
    report_on_each(artifact, as_json, lambda path: _examine(load(path), stage), _show)


def _examine(target: Program | Model, stage: int | None) -> dict[str, Any]:
    if isinstance(target, Program):
        refuse_options("is for a whole model: a mesh is one program", stage=stage)
        about = {"bytes": len(target.data), "sha256": target.digest}
        listing = _program(target.artifact, target.proofs())
        return about | {"state_bytes": len(target.fresh_state)} | listing
    if stage is not None:
        if stage not in range(count := len(target.file.listed) + bool(target.file.draft)):
            raise HdccError(f"the stages are 0 to {count - 1}, not {stage}")
        role, data = target.file.stage(stage)
        name = role.name.lower() if stage < len(target.file.listed) else "draft"
        about = {"stage": stage, "role": name, "bytes": len(data)}
        return about | _program(decode(data), target.proofs(stage))
    return {
        "bytes": target.size,
        "sha256": target.digest,
        "model": target.name,
        "vocabulary": target.vocabulary,
        "context": target.context,
        "width": target.width,
        "cache_bytes_a_token": target.bytes_per_token,
        "draft_tokens": len(target.file.draft.tokens) if target.file.draft else 0,
        "stages": list(_stages(target)),
        "provenance": target.provenance,
    }


def _program(artifact: Artifact, proofs: list[Proof]) -> dict[str, Any]:
    return {
        "model": artifact.model,
        "blocks": artifact.blocks,
        "width": artifact.operations[0].width,
        "scale": 2.0**artifact.exponent,
        "input_limit": 2.0 ** (artifact.exponent + artifact.input_bits - FRACTION_BITS),
        "operations": [
            {
                "operation": op.name,
                "arguments": op.arguments,
                "parameters": op.parameters,
                "width": op.width,
                **asdict(proof),
                "payload": op.payload,
            }
            for op, proof in zip(artifact.operations, proofs, strict=True)
        ],
        "provenance": artifact.record,
    }


def _stages(model: Model) -> Iterator[dict[str, Any]]:
    file = model.file
    for listed, artifact, own in zip(file.listed, model.stages(), file.stage_blocks(), strict=True):
        role, blocks = listed.role.name.lower(), own
        if own and (artifact.blocks or own in model.meshes):
            role, blocks = "mesh", artifact.blocks or own
        yield _stage(role, blocks, artifact, listed.size)
    if draft := model.file.draft:
        yield _stage("draft", None, decode(draft.program), draft.size)


def _stage(
    role: str, blocks: tuple[int, int] | None, artifact: Artifact, size: int
) -> dict[str, Any]:
    products = [op for op in artifact.operations if op.code in PROJECTIONS]
    activations = [artifact.operations[op.arguments[0]] for op in products]
    return {
        "role": role,
        "blocks": blocks,
        "operations": len(artifact.operations),
        "weight_bits": [*map(stored_bits, products)],
        "operand_bits": [op.parameters["bits"] for op in activations],
        "bytes": size,
    }


def _show(report: dict[str, Any]) -> None:
    tables = "operations", "stages", "provenance"
    say(*_entries({key: value for key, value in report.items() if key not in tables}), "")
    if "stages" in report:
        headings = "#", "stage", "blocks", "operations", "weight bits", "operand bits", "bytes"
        print_table(headings, starmap(_stage_row, _with_experts_joined(report["stages"])))
    else:
        columns = "#", "operation", "of", "parameters", "width", "bits", "proven range", "sums"
        print_table((*columns, "payload"), starmap(_row, enumerate(report["operations"])))
    say("", *_entries(report["provenance"]))


def _with_experts_joined(stages: list[dict[str, Any]]) -> Iterator[tuple[object, dict[str, Any]]]:
    """There may be thousands, so they share a row, with the widths that occur among them."""
    for role, run in groupby(enumerate(stages), lambda pair: pair[1]["role"]):
        if role != "expert":
            yield from run
            continue
        indices, experts = zip(*run, strict=True)
        joined = {key: sum(own[key] for own in experts) for key in ("operations", "bytes")}
        for key in "weight_bits", "operand_bits":
            joined[key] = sorted({bits for own in experts for bits in own[key]})
        yield f"{indices[0]}-{indices[-1]}", experts[0] | joined


def _stage_row(index: object, stage: dict[str, Any]) -> tuple[object, ...]:
    blocks = "-".join(map(str, dict.fromkeys(stage["blocks"] or ())))
    bits = (" ".join(map(str, stage[key])) for key in ("weight_bits", "operand_bits"))
    return index, stage["role"], blocks, stage["operations"], *bits, f"{stage['bytes']:,}"


def _row(index: int, op: dict[str, Any]) -> tuple[object, ...]:
    unit = 2.0**FRACTION_BITS if op["bits"] > 16 else 1
    return (
        index,
        op["operation"],
        " ".join(map(str, op["arguments"])),
        " ".join(f"{name}={value}" for name, value in op["parameters"].items()),
        op["width"],
        op["bits"],
        f"{op['low'] / unit:.5g} to {op['high'] / unit:.5g}",
        f"{op['accumulator'].bit_length() + 1} bits" if op["operation"] == "project" else "",
        f"{op['payload']:,}" if op["payload"] else "",
    )


def _entries(record: dict[str, Any], depth: int = 0) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and value and depth < 2:
            yield f"{'  ' * depth}{key}:"
            yield from _entries(value, depth + 1)
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            rest = " ... (--json has it all)" if len(text) > LONGEST_ENTRY else ""
            yield f"{'  ' * depth}{key}: {text[:LONGEST_ENTRY]}{rest}"
