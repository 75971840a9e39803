import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ....runtime import load
from ....runtime.format.ir import FRACTION_BITS
from ..options.artifacts import ArtifactArgument
from ..terminal import JsonOption, print_json, print_table, say

LONGEST_ENTRY = 100


def command(artifact: ArtifactArgument, as_json: JsonOption = False) -> None:
    """List an artifact's operations, with their proven ranges and sizes, and its provenance."""
    program = load(artifact)
    operations: list[dict[str, Any]] = [
        {
            "operation": op.name,
            "arguments": op.arguments,
            "parameters": op.parameters,
            "width": op.width,
            **asdict(proof),
            "payload": op.payload,
        }
        for op, proof in zip(program.artifact.operations, program.proofs(), strict=True)
    ]
    about = {
        "bytes": len(program.data),
        "sha256": program.digest,
        "model": program.model,
        "blocks": program.blocks,
        "width": program.width,
        "scale": program.scale,
        "input_limit": program.scale * 2.0 ** (program.artifact.input_bits - FRACTION_BITS),
        "state_bytes": len(program.fresh_state),
    }
    if as_json:
        print_json({**about, "operations": operations, "provenance": program.provenance})
        return
    say(*_entries(about), "")
    print_table(
        ("#", "operation", "of", "parameters", "width", "bits", "proven range", "sums", "payload"),
        (_row(index, op) for index, op in enumerate(operations)),
    )
    say("", *_entries(program.provenance))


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
