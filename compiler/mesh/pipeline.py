"""The compiler, from end to end."""

import json
from dataclasses import replace
from os import PathLike as OsPath
from typing import Any

import msgpack
import numpy as np
from numpy.typing import ArrayLike

from ...runtime import HdccError, InputError, load
from ...runtime.array_files import read_array
from ...runtime.files import PathLike
from ...runtime.format.artifact import encode
from ...runtime.rows import Rows, as_rows, as_sequences
from ...runtime.verify.differences import known_answer
from ..compiled import Compiled, versions
from ..names import public_name
from .calibration import observe
from .definition import Mesh
from .floating import check_finite
from .probes import check_expected, probe
from .reader import read_mesh
from .search import INPUT_BITS, Demands, PrecisionSearch, describe, share_at_8_bits

RECORD_ALLOWANCE = 1024
"""Bytes of the record besides what it says of the mesh."""


def compile_mesh(
    mesh: Mesh | PathLike,
    inputs: ArrayLike | PathLike | None = None,
    *,
    max_drift: float | None = None,
    weight_bits: int | None = None,
    operand_bits: int | None = None,
    expect: ArrayLike | PathLike | None = None,
    **reading: Any,
) -> Compiled:
    """Compile and probe a mesh. `reading` holds the options of `read_mesh`, for a path.

    `inputs` are real rows to calibrate on, by default the mesh's own samples; without any,
    everything is 16 bits. `expect` is what your own code gives for them.
    """
    if not isinstance(mesh, Mesh):
        mesh = read_mesh(mesh, **reading)
    elif reading:
        raise TypeError(f"unexpected options for a Mesh: {', '.join(reading)}")
    if mesh.model:
        mesh = replace(mesh, model=public_name(mesh.model))
    demands = Demands.of(mesh, max_drift, weight_bits, operand_bits)
    given = mesh.samples if inputs is None else inputs
    x = None if given is None else _inputs(given, mesh)
    mismatch = None if expect is None else _compare(mesh, x, expect)

    try:
        about_mesh = mesh.record(mesh.digest())
        json.dumps(about_mesh, allow_nan=False)
        record_size = len(msgpack.packb(about_mesh)) + RECORD_ALLOWANCE
    except (TypeError, ValueError, OverflowError) as error:
        raise HdccError(f"the mesh's provenance cannot be stored: {error}") from None
    sample = observe(mesh, x)
    choice, draft, drift = PrecisionSearch(mesh, sample, demands).choose(record_size)
    record = {
        "mesh": about_mesh,
        "versions": versions(),
        "precision": describe(choice),
        "share_with_8_bit_operands": round(share_at_8_bits(draft), 4),
        "probes": {
            "calibrated_on_tokens": sample.calibrated_tokens,
            "drift": float(f"{drift.worst:.4g}"),
            "drift_with_first": float(f"{drift.overall:.4g}"),
            "drift_without_first": float(f"{drift.without_first:.4g}"),
            "drift_measured_on": sample.description,
            "max_drift": demands.max_drift,
            **probe(draft, sample),
        },
        "known_answer": known_answer(draft),
    }
    final = load(encode(replace(draft.artifact, record=record)))
    if known_answer(final) != record["known_answer"]:
        raise HdccError("the artifact changed when it was reloaded, which is a fault in hdcc")
    about_file = {"bytes": len(final.data), "sha256": final.digest, "expect_mismatch": mismatch}
    return Compiled(final.data, record | about_file)


def _sequences(source: ArrayLike | PathLike, width: int, role: str) -> Rows:
    is_path = isinstance(source, str | OsPath)
    try:
        rows = as_rows(read_array(source) if isinstance(source, str | OsPath) else source, width)
        if not rows.size:
            raise InputError("there are no tokens")
        check_finite(rows)
    except InputError as error:
        raise InputError(f"{source if is_path else role}: {error}") from None
    return as_sequences(rows)


def _inputs(source: ArrayLike | PathLike, mesh: Mesh) -> Rows:
    x = _sequences(source, mesh.width, "inputs")
    limit = mesh.scale * 2.0 ** (INPUT_BITS[0] - 24)
    if (largest := max(float(x.max()), -float(x.min()))) > limit:
        raise InputError(
            f"the inputs reach {largest:.3g}; with s = {mesh.scale:g} the limit is {limit:.3g}"
        )
    return x


def _compare(mesh: Mesh, x: Rows | None, expect: ArrayLike | PathLike) -> float:
    if x is None:
        raise HdccError("--expect needs the --inputs that gave those outputs")
    y = _sequences(expect, mesh.width, "expect")
    if y.shape != x.shape:
        raise InputError(f"the expected outputs are {list(y.shape)}; the inputs, {list(x.shape)}")
    return check_expected(mesh, x.astype(np.float32, copy=False), y)
