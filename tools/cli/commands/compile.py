import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import HdccError, load_mesh, load_whole
from ....runtime.files import WHOLE_MODEL, check_output
from ....runtime.format.artifact import COMPILED_MESH
from ....runtime.format.model_file import COMPILED_MODEL
from ....runtime.heap import keep_freed_memory
from ..options.artifacts import refuse_options
from ..options.text import parse_blocks
from ..terminal import JsonOption, print_json, say

MESH_SUFFIXES = (".npz", ".safetensors", ".npy", ".hdc")


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|MESH",
            help="A model's name on the Hub, or its folder; or a .npz or .safetensors mesh.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: model.hdc, or the mesh's name as .hdc."),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="For a model on the Hub: a branch, a tag or a commit.")
    ] = None,
    adapter: Annotated[
        str | None,
        typer.Option(help="For a model: a LoRA adapter to merge, by its folder or its Hub name."),
    ] = None,
    mesh: Annotated[
        list[Path] | None,
        typer.Option(help="For a model: a mesh to put in its window. May repeat."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="FIRST-LAST", help="For a model: blocks to leave out. May repeat."),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            help="For a model: the most KL from the floating one. Default: 0.005 at 8 bits."
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="For a model: what to call it, if it is in a folder.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(help="For a mesh: real inputs (.npy) to calibrate on. Default: its own."),
    ] = None,
    expect: Annotated[
        Path | None, typer.Option(help="What your own code gives for those inputs (.npy).")
    ] = None,
    max_drift: Annotated[
        float | None, typer.Option(help="The most relative error in the update. Default: 0.05.")
    ] = None,
    weight_bits: Annotated[int | None, typer.Option(help="Force every weight: 2 to 16.")] = None,
    operand_bits: Annotated[int | None, typer.Option(help="Force activations: 8 or 16.")] = None,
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
    """Compile a whole model, or a mesh, to an integer artifact, and probe it."""
    from ....compiler import compile_mesh, compile_model

    path = Path(source)
    widths: dict[str, Any] = {"weight_bits": weight_bits, "operand_bits": operand_bits}
    of_model: dict[str, Any] = {"mesh": mesh, "skip": skip, "max_kl": max_kl, "name": name}
    of_model |= {"revision": revision, "adapter": adapter}
    of_mesh: dict[str, Any] = {"inputs": inputs, "expect": expect, "max_drift": max_drift}
    of_mesh |= {"scale": scale, "features": features, "model": model, "blocks": blocks}
    of_mesh |= {"key": key, "ignore": ignore}
    whole = not _is_a_mesh(path)
    kinds = ("mesh", "whole model")
    reason = f"is for a {kinds[not whole]}, and {source} is taken for a {kinds[whole]}"
    refuse_options(reason, **(of_mesh if whole else of_model))
    if whole:
        check_output(target := output or Path(WHOLE_MODEL), COMPILED_MODEL, *(mesh or ()))
        of_model["skip"] = [parse_blocks(window, "--skip") for window in skip or ()]
        keep_freed_memory()
        beside = target.resolve().parent  # the temporary folder is often in memory
        with _transformers_without_torch():
            if output is None and _is_there(target):
                _refuse_another_model(target, source, revision, adapter)
            meshes = of_model.pop("mesh") or ()
            compiled = compile_model(source, meshes, scratch=beside, **of_model, **widths)
    else:
        if bad := [pair for pair in key or () if "=" not in pair]:
            raise HdccError(f"--key takes hdcc's name and then the file's, as b=bias; not {bad[0]}")
        check_output(
            target := output or path.with_suffix(".hdc"), COMPILED_MESH, path, inputs, expect
        )
        keys = dict(pair.split("=", 1) for pair in of_mesh.pop("key") or ())
        of_mesh |= {"keys": keys, "ignore": ignore or ()}
        compiled = compile_mesh(path, **of_mesh, **widths)
        if output is None and _is_there(target):
            _refuse_another_mesh(target, compiled.data)
    compiled.save(target)
    if as_json:
        print_json({"output": str(target), **compiled.report})
    else:
        (_summarise_model if whole else _summarise)(target, compiled.report)


def _is_a_mesh(path: Path) -> bool:
    """A file of a checkpoint goes to the compiler of models, which says what to give instead."""
    from ....compiler.model.checkpoint import is_part_of_checkpoint

    if not path.is_file():
        return not path.is_dir() and path.suffix.lower() in MESH_SUFFIXES
    return not is_part_of_checkpoint(path)


def _is_there(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


@contextmanager
def _transformers_without_torch() -> Iterator[None]:
    """Where torch is installed, transformers imports it, which costs a compile 240 MB for nothing.

    So torch is hidden while transformers is imported. That copy of transformers can run no model,
    and is forgotten afterwards.
    """
    from ....compiler.model.settings import asking_transformers

    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    try:
        sys.modules["torch"] = None  # type: ignore[assignment]
        with asking_transformers("be imported"):
            del sys.modules["torch"]
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            del sys.modules[name]


def _refuse_another_model(
    target: Path, source: str, revision: str | None, adapter: str | None
) -> None:
    from ....compiler.model.native import NativeModel, compilable_checkpoint
    from ....compiler.names import public_name

    there = load_whole(target, threads=1, mapped=False).provenance
    native = NativeModel(compilable_checkpoint(source, revision, adapter))
    if "checksum" in there:
        same = there["checksum"] == native.checksum
    else:  # A file of version 0.1 has only its name and a few of its embeddings to go by.
        same = not native.checkpoint.adapter and there.get("model") == public_name(source)
        same = same and there.get("fingerprint") == native.fingerprint
    if not same:
        raise _occupied(target, f"another model, {there.get('model')}")


def _refuse_another_mesh(target: Path, data: bytes) -> None:
    """A mesh for the same window of the same model is taken for an earlier fit of this one."""
    there, new = (
        (mesh.model, mesh.blocks, mesh.width) for mesh in (load_mesh(target), load_mesh(data))
    )
    if there != new:
        raise _occupied(target, "a mesh for another model or other blocks")


def _occupied(target: Path, what: str) -> HdccError:
    return HdccError(f"{target} holds {what}: give -o another name, or -o {target} to replace it")


def _summarise_model(output: Path, report: dict[str, Any]) -> None:
    probes, precision = report["probes"], report["precision"]
    say(f"{output}: {report['bytes']:,} bytes, {report['model']}, {_bits(precision)}")
    say(f"  KV cache: {precision['cache_bits']} bits")
    if revision := report.get("revision"):
        say(f"  revision: {revision}")
    if adapter := report.get("adapter"):
        say(f"  the adapter {adapter['name']} is merged into {adapter['base']}")
    say(*(f"  left out: {what}" for what in report.get("left_out", ())))
    if not report["tokenizer"]:
        say("  the checkpoint has no tokenizer, so the model takes only token ids")
    if settings := report["passed_over"]:
        say(f"  settings passed over: {', '.join(settings)}")
    if bits := report.get("checkpoint_bits"):
        say(f"  the floating model is MLX's, at {' and '.join(map(str, bits))} bits")
    say(*(f"  blocks {first}-{last}: a mesh" for first, last in report["windows"]))
    say(*(f"  blocks {first}-{last}: skipped" for first, last in report.get("skipped", ())))
    changes = " and its meshes" * bool(report["windows"])
    changes += ", less the skipped blocks" * ("skipped" in report)
    say(*(f"  {name}: {_bits(widths)}" for name, widths in precision["widened"].items()))
    say(
        f"KL {probes['kl']:.3g} (limit {probes['max_kl']:g}) and {probes['agreement']:.1%} "
        f"agreement with the floating model{changes}, "
        f"on {probes['kl_measured_on_tokens']:,} tokens that were not calibrated on",
        _checks(probes),
    )


def _bits(widths: dict[str, Any]) -> str:
    return f"{widths['weight_bits']}-bit weights, {widths['operand_bits']}-bit operands"


def _checks(probes: dict[str, Any]) -> str:
    return (
        f"fast equals literal on {probes['engines_agree_on_tokens']} tokens; "
        f"{probes['causal_on_tokens']} outputs ignore later tokens"
    )


def _summarise(output: Path, report: dict[str, Any]) -> None:
    probes = report["probes"]
    say(f"{output}: {report['bytes']:,} bytes, {report['mesh']['features']} features")
    for name, chosen in report["precision"].items():
        line = f"  {name}: {_bits(chosen)}"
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
        _checks(probes),
    )
    if report["expect_mismatch"] is not None:
        say(
            f"your outputs match the floating mesh to {report['expect_mismatch']:.2g} of the update"
        )
