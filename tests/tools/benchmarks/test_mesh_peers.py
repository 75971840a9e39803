"""The benchmark's peers compute the same mesh as hdcc, with real state when they stream."""

import numpy as np
import pytest
from hdcc.compiler import Mesh
from hdcc.compiler.mesh.features import FORMS
from hdcc.tools.benchmarks.mesh_speed import AVX2_PEERS, PEERS, Case, compare
from hdcc.tools.benchmarks.shapes import gaussian_inputs


@pytest.mark.parametrize("features", ["causal", "multiscale", "gated"])
def test_every_peer_is_as_close_as_its_precision_allows(features):
    form, rng = FORMS[features], np.random.default_rng(0)
    shapes = form.shapes(dict.fromkeys(form.required, (16, 48)))
    weights = {key: rng.standard_normal(shape) / 8 for key, shape in shapes.items()}
    case = Case(features, Mesh(features, weights, 1.0), gaussian_inputs(3, 64, 48))
    for row in compare([case], PEERS | AVX2_PEERS, rounds=1)["cases"]:
        assert row["drift"]["ONNX fp32"] < 1e-5
        assert row["drift"]["torch bf16"] < 0.01
        assert max(row["drift"].values()) < 0.1
