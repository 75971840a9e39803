from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime.errors import HdccError
from ....runtime.files import check_output
from ....runtime.format.artifact import COMPILED_MESH
from ..terminal import JsonOption, print_json, say


def command(
    mesh: Annotated[Path, typer.Argument(help="A .npz or .safetensors mesh.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the mesh's name, as .hdc.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(help="Real inputs (.npy) to calibrate on. Default: the mesh's own samples."),
    ] = None,
    expect: Annotated[
        Path | None, typer.Option(help="What your own code gives for those inputs (.npy).")
    ] = None,
    max_drift: Annotated[
        float | None, typer.Option(help="The most relative error in the update. Default: 0.05.")
    ] = None,
    weight_bits: Annotated[int | None, typer.Option(help="Force every weight: 2 to 16.")] = None,
    operand_bits: Annotated[int | None, typer.Option(help="Force every operand: 8 or 16.")] = None,
    scale: Annotated[float | None, typer.Option(help="The mesh's s, a power of two.")] = None,
    features: Annotated[str | None, typer.Option(help="Such as causal or multiscale.")] = None,
    model: Annotated[str | None, typer.Option(help="The model that it was fitted to.")] = None,
    blocks: Annotated[str | None, typer.Option(help="The blocks it replaces, as 14-15.")] = None,
    key: Annotated[
        list[str] | None, typer.Option(help="Rename a key of the file, as b=bias. May repeat.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(help="Leave out a key of the file. May repeat.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compile a mesh to an integer artifact, and probe it."""
    from ....compiler import compile_mesh

    if bad := [pair for pair in key or () if "=" not in pair]:
        raise HdccError(f"--key takes hdcc's name and then the file's, as b=bias; not {bad[0]}")
    output = output or mesh.with_suffix(".hdc")
    check_output(output, COMPILED_MESH, mesh, inputs, expect)
    compiled = compile_mesh(
        mesh,
        inputs,
        expect=expect,
        max_drift=max_drift,
        weight_bits=weight_bits,
        operand_bits=operand_bits,
        scale=scale,
        features=features,
        model=model,
        blocks=blocks,
        keys=dict(pair.split("=", 1) for pair in key or ()),
        ignore=ignore or (),
    )
    compiled.save(output)
    if as_json:
        print_json({"output": str(output), **compiled.report})
    else:
        _summarise(output, compiled.report)


def _summarise(output: Path, report: dict[str, Any]) -> None:
    probes = report["probes"]
    say(f"{output}: {report['bytes']:,} bytes, {report['mesh']['features']} features")
    for name, chosen in report["precision"].items():
        line = (
            f"  {name}: {chosen['weight_bits']}-bit weights, {chosen['operand_bits']}-bit operands"
        )
        for kind in ("outlier_columns", "wide_rows"):
            line += f", {chosen[kind]} {kind.replace('_', ' ')}" if chosen[kind] else ""
        say(line)
    if probes["calibrated_on_tokens"]:
        say(f"calibrated on {probes['calibrated_on_tokens']} tokens")
    elif report["precision"]:
        say("not calibrated: with real --inputs, the compiler can use 8 bits safely")
    say(
        f"drift {probes['drift']:.3g} (limit {probes['max_drift']:g}), "
        f"on {probes['drift_measured_on']}",
        f"fast equals literal on {probes['engines_agree_on_tokens']} tokens; "
        f"{probes['causal_on_tokens']} outputs ignore later tokens",
    )
    if report["expect_mismatch"] is not None:
        say(
            f"your outputs match the floating mesh to {report['expect_mismatch']:.2g} of the update"
        )
