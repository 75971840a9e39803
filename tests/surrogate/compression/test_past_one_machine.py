"""Two processes on loopback, and a model that does not fit in memory."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hdcc.runtime import HdccError
from hdcc.surrogate import load_host, load_model
from hdcc.surrogate.compression import compress
from hdcc.surrogate.hosts.transformers import saving
from hdcc.surrogate.patching import attached

TWO_PROCESSES = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TWO_PROCESSES += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def launched(*words, cwd):
    done = subprocess.run(
        [*TWO_PROCESSES, *map(str, words)], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def study(model, text, cache):
    """A scan, a capture and an evaluation. Each process has a folder of its own."""
    from hdcc.surrogate import Protocol, evaluate, sharding
    from hdcc.surrogate.fitting import Source, Store, scan, split_text

    host = load_host(model)
    store = Store(host, f"{cache}-{sharding.rank()}")
    split = split_text(store, Source.read(text), 136, 31, validation=5)
    scanned = scan(store, split, 2, [8])
    captured = store.captured
    train = store.capture(split.train, (1, 4))
    mesh, protocol = scanned.meshes[2, 3]["rank-8"], Protocol(5, 16, speed=False)
    return {
        "scan": scanned.report["windows"],
        "captured": sharding.gathered([captured]),
        "sums": sharding.led(lambda: [float(np.abs(y).sum()) for _, y in train.stream()]),
        "evaluation": evaluate(host, mesh, blocks=[(2, 3)], protocol=protocol)["results"],
    }


def numbers(data):
    if isinstance(data, dict | list):
        return [
            n for item in (data.values() if isinstance(data, dict) else data) for n in numbers(item)
        ]
    return [data] if isinstance(data, int | float) else []


def test_two_processes_with_no_shared_disk_give_the_figures_of_one(tiny_folder, tmp_path):
    random = np.random.default_rng(0)
    texts = ["".join(map(chr, random.integers(97, 123, 400))) for _ in range(20)]
    (text := tmp_path / "text.json").write_text(json.dumps(texts))
    two = json.loads(launched(__file__, tiny_folder(), text, "two", cwd=tmp_path))
    one = study(str(tiny_folder()), text, tmp_path / "one")
    assert min(two["captured"]) > 0
    assert sum(two["captured"]) == sum(one["captured"])
    assert two["sums"] == pytest.approx(one["sums"], rel=1e-6)
    for part in ("scan", "evaluation"):
        assert numbers(two[part]) == pytest.approx(numbers(one[part]), rel=1e-4, abs=1e-6)


def test_compress_under_torchrun_prints_and_saves_once(tiny_folder, tiny_text, tmp_path):
    words = "compress", tiny_folder(), "--replace", 2, "-o", "small", "--text", tiny_text
    words += "--effort", 0.005, "--passages", 32, "--tokens", 16, "--held-out-passages", 3, "--json"
    report = json.loads(launched("-m", "hdcc.tools", *words, cwd=tmp_path))
    assert report["evaluation"]["environment"]["processes"] == 2
    assert report["evaluation"]["text"]["passages"] == 3
    assert [path.name for path in tmp_path.iterdir()] == ["small"]
    assert attached(load_model(tmp_path / "small"))


@pytest.mark.filterwarnings("ignore:.*offloaded")
def test_a_model_larger_than_the_memory_limit_compresses_alike(
    finished, job, tmp_path, monkeypatch
):
    _, resident = finished()
    asked = job(blocks=[(1, 2), (4, 4)])
    monkeypatch.setenv("HDCC_MAX_MEMORY", "350KB")
    monkeypatch.setattr(saving, "LARGEST_FILE", "200KB")
    assert next(load_host(asked.model).blocks[1].parameters()).is_meta
    offloaded = compress(asked, tmp_path / "small")
    kl = [report["evaluation"]["results"]["joint"]["kl"] for report in (offloaded, resident)]
    assert kl[0] == pytest.approx(kl[1], rel=0.02)
    assert offloaded["size"] == pytest.approx(resident["size"], rel=0.001)
    assert attached(load_model(tmp_path / "small"))
    assert len(list(tmp_path.glob("small/*.safetensors"))) > 1
    monkeypatch.setenv("HDCC_MAX_MEMORY", "plenty")
    with pytest.raises(HdccError, match="HDCC_MAX_MEMORY is a size"):
        load_host(asked.model)


def test_a_gradient_holds_no_offloaded_weights(tiny_host, monkeypatch):
    def gradient(host):
        def loss(at):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.append(t) or t, lambda t: t
            ):
                return host.start(tokens).run(at["x"], 2).square().sum()

        saved, tokens = [], np.arange(4, 9)[None]
        gradients = host.gradient(loss, {"x": host.start(tokens).embedded})[1]
        return gradients["x"], [tensor for tensor in saved if tensor.shape == (64, 128)]

    expected, held = gradient(tiny_host())
    assert held
    monkeypatch.setenv("HDCC_MAX_MEMORY", "350KB")
    got, held = gradient(offloaded := tiny_host())
    assert not held
    assert all(weight.is_meta for weight in offloaded.blocks[2:].parameters())
    torch.testing.assert_close(got, expected)


if __name__ == "__main__":
    from hdcc.surrogate.sharding import joined

    with joined():
        print(json.dumps(study(*sys.argv[1:])))
