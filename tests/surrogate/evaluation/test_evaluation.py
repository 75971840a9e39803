import base64
import json
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import Protocol, attach, evaluate, read_articles
from hdcc.surrogate.text.corpus import SHORT_HASH, Article
from hdcc.surrogate.text.overlap import Seen

QUICK = Protocol(passages=8, tokens=16, continuations=0, speed=False, slices=False, quote_text=True)


def test_the_joint_row_is_the_attached_model(tiny_host, host_name, tiny_text, files):
    host = tiny_host("qwen3_5", host_name, bits=4 if host_name == "mlx" else None)
    meshes = [files / name for name in ("4-5.hdc", "1-1.hdc", "2-2.hdc")]
    report = evaluate(host, *meshes, text=tiny_text, protocol=QUICK)
    results, tokens = report["results"], np.array(report["positions"]["tokens"])
    assert list(results) == [
        "joint",
        "alone-1-1",
        "alone-2-2",
        "alone-4-5",
        "mean",
        "skip",
        "native",
    ]
    inputs = {
        key: [(w["blocks"], w["input"]) for w in row["windows"]] for key, row in results.items()
    }
    assert inputs["joint"] == [([1, 2], "native"), ([4, 5], "altered")]
    assert inputs["alone-4-5"] == [([4, 5], "native")]
    assert (results["native"]["final_change"], results["native"]["kl"]) == (0, 0)
    assert results["joint"]["bytes_added"] == sum(path.stat().st_size for path in meshes)
    assert results["joint"]["bytes_replaced"] == sum(map(host.block_bytes, (1, 2, 4, 5)))

    def log_probabilities():
        output = host.model(host.array(tokens))
        return host.log_softmax(getattr(output, "logits", output)[:, 8:])

    native = host.array(host.numpy(log_probabilities()))
    attach(host.model, *meshes)
    expected = host.numpy(host.divergence(native, log_probabilities()))
    np.testing.assert_allclose(report["positions"]["rows"]["joint"]["kl"], expected, atol=1e-5)
    with pytest.raises(HdccError, match="already has meshes"):
        evaluate(host, meshes[0], text=tiny_text, protocol=QUICK)


def test_both_hosts_and_both_engines_give_the_same_figures(tiny_host, tiny_text, files):
    fast, literal, mlx = (
        evaluate(
            tiny_host("llama", host),
            files / "2-2.hdc",
            text=tiny_text,
            protocol=replace(QUICK, engine=engine),
        )
        for host, engine in [("transformers", "fast"), ("transformers", "literal"), ("mlx", "fast")]
    )
    assert (fast["results"], fast["positions"]) == (literal["results"], literal["positions"])
    for key in ("joint", "skip"):
        assert mlx["results"][key]["kl"] == pytest.approx(fast["results"][key]["kl"], rel=1e-3)


def test_a_large_model_runs_as_it_is_stored(tiny_host, host_name, tiny_text, files, monkeypatch):
    bits = 4 if host_name == "mlx" else None
    widened = tiny_host("qwen3_5", host_name, bits)
    monkeypatch.setattr(sys.modules[type(widened).__module__], "SMALL_MODEL", 0)
    stored = tiny_host("qwen3_5", host_name, bits)
    protocol = replace(QUICK, speed=True, continuations=1)
    report = evaluate(stored, files / "2-2.hdc", text=tiny_text, protocol=protocol)
    assert report["model"]["dtype"] == ("bfloat16" if bits else "float32")
    assert report["results"]["joint"]["bytes_replaced"] == widened.block_bytes(2)


def test_a_harness_that_misses_the_native_states_is_an_error(tiny_host, tiny_text, files):
    host = tiny_host()
    host.blocks[3].register_forward_hook(lambda _, x, y: y + 1e-3 * host.xp.randn_like(y))
    with pytest.raises(HdccError, match="native control is off"):
        evaluate(host, files / "2-2.hdc", text=tiny_text, protocol=QUICK)


def test_fitted_and_excluded_articles_are_left_out(tiny_host, tiny_mesh, tiny_text, tmp_path):
    host, hashes = tiny_host(), [article.sha256 for article in read_articles(tiny_text)]
    mesh = tiny_mesh(provenance={"articles": {"train": hashes[:9], "validation": hashes[9:11]}})
    rival = tiny_mesh(provenance={"articles": {"train": [hashes[11][:SHORT_HASH]]}})
    options = {"text": read_articles(tiny_text), "against": [[rival]], "protocol": QUICK}
    first = evaluate(host, compile_mesh(mesh), **options)
    assert first["text"]["left_out"]["fitted"] == 12

    (tmp_path / "first.json").write_text(json.dumps(first))
    second = evaluate(host, mesh, exclude=[tmp_path / "first.json"], **options)["text"]
    assert (second["left_out"]["excluded"], second["passages"], second["groups"]) == (8, 8, 4)
    assert sorted(first["text"]["manifest"] + second["manifest"]) == sorted(hashes[12:])

    everything = tiny_mesh(provenance={"articles": {"train": hashes}})
    with pytest.raises(HdccError, match="all 24 articles were fitted on"):
        evaluate(host, everything, text=tiny_text, protocol=QUICK)
    seen = evaluate(host, everything, text=tiny_text, protocol=replace(QUICK, allow_seen=True))
    assert (seen["text"]["held_out"], seen["text"]["reused"]) == (False, 8)


def test_held_out_is_said_only_where_it_was_checked(tiny_host, tiny_mesh, tiny_text):
    host, articles = tiny_host(), read_articles(tiny_text)
    listed = {"articles": {"train": [article.sha256 for article in articles[:12]]}}
    marked = tiny_mesh(provenance=listed | Seen.of(articles[:12]).record())
    rejoined = [Article("", one.text + other.text) for one, other in pairwise(articles[:12])]

    def account(mesh, text, **options):
        return evaluate(host, mesh, text=text, protocol=QUICK, **options)["text"]

    assert account(marked, articles)["held_out"] is True
    mixed = account(marked, rejoined + articles[12:])
    assert mixed["held_out"] is None and mixed["left_out"]["fitted"] == 11
    for unmarked in (tiny_mesh(), tiny_mesh(provenance=listed)):
        assert account(unmarked, articles)["held_out"] is None
        assert account(marked, articles, against=[[unmarked]])["held_out"] is None


def test_the_mean_comes_from_provenance_or_from_other_text(
    tiny_host, tiny_mesh, tiny_text, tmp_path
):
    host, lines = tiny_host("gpt2"), tiny_text.read_text().split("\n")
    (tmp_path / "train.jsonl").write_text("\n".join(lines[:4]))
    protocol = replace(QUICK, tokens=50)
    options = {"train_text": tmp_path / "train.jsonl", "protocol": protocol}
    measured = evaluate(host, tiny_mesh(), text=tiny_text, **options)
    assert measured["text"]["left_out"]["training"] == 4
    assert not set(measured["mean"]["manifest"]) & set(measured["text"]["manifest"])

    letters = "".join(json.loads(line)["text"] for line in lines[:4])
    true = host.trajectory(np.array(list(letters.encode())).reshape(16, 50), [2, 4])
    mean = base64.b64encode(host.numpy(true[4] - true[2]).mean((0, 1)).astype("<f4")).decode()
    (tmp_path / "rest.jsonl").write_text("\n".join(lines[4:]))
    mesh = tiny_mesh(provenance={"mean_update": mean})
    recorded = evaluate(host, mesh, text=tmp_path / "rest.jsonl", protocol=protocol)
    assert [r["mean"]["sources"] for r in (measured, recorded)] == [
        ["training text"],
        ["provenance"],
    ]
    assert recorded["results"]["mean"]["kl"] == pytest.approx(
        measured["results"]["mean"]["kl"], 1e-4
    )


def test_with_no_text_the_model_writes_its_own(tiny_host, tiny_mesh):
    report = evaluate(tiny_host(), tiny_mesh(), protocol=QUICK)
    assert report["text"]["written_by_model"] and report["text"]["passages"] == 8
    assert report["mean"]["sources"] == ["written text"]
    assert report["text"]["held_out"] and np.shape(report["positions"]["tokens"]) == (8, 16)


def test_continuations_are_the_greedy_ones_and_the_model_is_restored(tiny_host, tiny_text, files):
    host = tiny_host("qwen2")
    protocol = replace(QUICK, continuations=1, speed=True)
    report = evaluate(host, files / "4-5.hdc", text=tiny_text, protocol=protocol)
    prompt = host.array(np.array(report["positions"]["tokens"])[:1, :8])

    def greedy():
        return host.model.generate(prompt, max_new_tokens=32, eos_token_id=None)[0, 8:].tolist()

    native = greedy()
    attach(host.model, files / "4-5.hdc")
    patched, rows = greedy(), report["continuations"][0]["rows"]
    assert [rows[key]["text"] for key in ("native", "joint")] == host.tokenizer.decode(
        [native, patched]
    )
    place = rows["joint"]["parts_at"]
    assert native[:place] == patched[:place] and native[place] != patched[place]
    timed = [key for key, row in report["results"].items() if row["speed"]]
    assert timed == ["joint", "skip", "native"]


PEAKS = """
import sys
sys.modules["torch"] = None
import mlx.core as mx
from hdcc.surrogate import Protocol, evaluate, load_host
from hdcc.surrogate.hosts import interface

interface.STATES_AT_ONCE, interface.LOGITS_AT_ONCE = 8 * 16 * 64, 128 * 32
host = load_host(sys.argv[1])
for passages in (16, 160):
    mx.reset_peak_memory()
    protocol = Protocol(passages=passages, tokens=16, speed=False, continuations=0, slices=False)
    report = evaluate(host, sys.argv[2], text=sys.argv[3], protocol=protocol)
    print(report["text"]["passages"], mx.get_peak_memory())
"""


def test_peak_memory_is_flat_at_ten_times_the_text_with_no_torch(tiny_folder, tiny_text, files):
    arguments = [tiny_folder("llama", "mlx"), files / "2-2.hdc", tiny_text]
    output = subprocess.check_output([sys.executable, "-c", PEAKS, *arguments], text=True)
    few, small_peak, many, large_peak = map(int, output.split())
    assert many == 10 * few and large_peak < 1.1 * small_peak
