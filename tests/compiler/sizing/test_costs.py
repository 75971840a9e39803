"""The estimate of what compiling to a size takes."""

import tracemalloc

import pytest
from hdcc.compiler.sizing import Sizer, costs

from ...checkpoints import saved, tiny_model


@pytest.mark.parametrize("shape", [{"intermediate_size": 1024}, {"hidden_size": 256}])
def test_the_estimate_of_memory_is_near_what_the_arrays_take(shape, tmp_path):
    folder = saved(tiny_model(depth=1, context=192, **shape), tmp_path)
    sizer = Sizer(folder, "1GB", effort=0.1, meshes=False)
    Sizer(folder, "1GB", effort=0.01, meshes=False).run()  # what is loaded once is not counted
    tracemalloc.start()
    try:
        sizer.run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 0.75 < (costs.costs(sizer, 1)["memory_bytes"] - costs.BASE_BYTES) / peak < 1.35
