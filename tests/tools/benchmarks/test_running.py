"""The one command runs every benchmark, and keeps each part that it finishes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hdcc.runtime import HdccError
from hdcc.tools.benchmarks.__main__ import BENCHMARKS, app
from hdcc.tools.benchmarks.held_out import paired_ratio
from hdcc.tools.benchmarks.run import Run
from typer.testing import CliRunner


def test_a_quick_run_measures_every_benchmark_offline_and_leaves_nothing(tmp_path):
    command = sys.executable, "-m", "hdcc.tools.benchmarks", "all", "--quick"
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "none")}
    done = subprocess.run(command, cwd=tmp_path, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {line["part"]: line["figures"] for line in map(json.loads, done.stdout.splitlines())}
    assert {name.partition("/")[0] for name in found} == set(BENCHMARKS)
    assert not list(tmp_path.iterdir())

    assert 0 < found["quality/tiny/8-bit"]["kl"] < 1e-4
    routed = found["routing/tiny-experts"]
    assert routed["differs"] < 0.1 and routed["kl_of_routing"] <= routed["kl"] < 1e-3
    ghosted = found["mesh-quality/ghosted/64"]
    assert max(ghosted["mesh"]["kl"], ghosted["ghosted"]["kl"]) < ghosted["skip"]["kl"]
    windows = found["mesh-controls/tiny"]
    assert list(windows) == ["none", "0", "2", "0 and 2"]
    assert (
        windows["none"]["8-bit"]["kl"] < windows["0"]["linear"]["kl"] < windows["0"]["skip"]["kl"]
    )
    assert found["serving/tiny/throughput"]["servers"]["hdcc"]["changed"] == 0
    costs = found["large-models/tiny/8-bit"]["commands"]
    assert costs["inspect"]["peak_gigabytes"] < costs["compile"]["peak_gigabytes"]


def test_a_part_is_measured_once_unless_it_was_stopped_or_is_asked_for_again(tmp_path):
    run, counts = Run(tmp_path, quick=True), iter(range(9))

    def stopped():
        raise KeyboardInterrupt

    def part():
        return {"count": next(counts)}

    with pytest.raises(KeyboardInterrupt):
        run.measured("a/b", stopped)
    found = [run.measured("a/b", part, again)["figures"]["count"] for again in (0, 0, 1, 0)]
    assert found == [0, 0, 1, 1]


@pytest.mark.parametrize("words", [["speed/no-such/*"], ["sped"], ["all", "--quick", "--publish"]])
def test_a_bad_request_measures_nothing(words):
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 2 and '"part"' not in result.output


def test_a_part_names_the_text_that_it_lacks(tmp_path):
    with pytest.raises(HdccError, match=r"--corpora.*frankenstein\.txt"):
        Run(tmp_path, corpora=tmp_path).corpus("novel")


def test_a_ratio_of_kls_is_a_geometric_mean_over_kinds_and_is_resampled_in_pairs():
    baselines = np.random.default_rng(0).lognormal(size=(2, 12))
    found = paired_ratio(baselines * [[0.25], [1]], baselines)
    assert [found["ratio"], *found["interval"]] == pytest.approx([0.5] * 3)
    unpaired = paired_ratio(baselines[:, ::-1], baselines)
    assert unpaired["interval"][0] < unpaired["ratio"] < unpaired["interval"][1]
