import base64
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import Protocol, attach, evaluate, read_articles
from hdcc.surrogate.text.corpus import SHORT_HASH
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

QUICK = Protocol(passages=8, tokens=16, continuations=0, speed=False)


@pytest.fixture(scope="module")
def files(tiny_mesh, tmp_path_factory):
    """`1-1.hdc`, `1-1.npz` and so on."""
    folder = tmp_path_factory.mktemp("meshes")
    for first, last in [(1, 1), (2, 2), (4, 5)]:
        mesh = tiny_mesh((first, last), seed=first)
        mesh.save(folder / f"{first}-{last}.npz")
        compile_mesh(mesh).save(folder / f"{first}-{last}.hdc")
    return folder


@pytest.fixture
def run(tiny_folder, tiny_text, files, monkeypatch):
    monkeypatch.chdir(files)

    def invoke(line):
        common = ["--text", str(tiny_text), "--passages", "12", "--tokens", "16"]
        arguments = ["eval", str(tiny_folder()), *line.split(), *common, "--host", "transformers"]
        return CliRunner().invoke(build(), arguments, catch_exceptions=False)

    return invoke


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
    assert first["text"]["held_out"] and first["text"]["left_out"]["fitted"] == 12

    (tmp_path / "first.json").write_text(json.dumps(first))
    second = evaluate(host, mesh, exclude=[tmp_path / "first.json"], **options)["text"]
    assert (second["left_out"]["excluded"], second["passages"], second["groups"]) == (8, 8, 4)
    assert sorted(first["text"]["manifest"] + second["manifest"]) == sorted(hashes[12:])

    everything = tiny_mesh(provenance={"articles": {"train": hashes}})
    with pytest.raises(HdccError, match="all 24 articles were fitted on"):
        evaluate(host, everything, text=tiny_text, protocol=QUICK)
    seen = evaluate(host, everything, text=tiny_text, protocol=replace(QUICK, allow_seen=True))
    assert (seen["text"]["held_out"], seen["text"]["reused"]) == (False, 8)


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
    true = host.start(np.array(list(letters.encode())).reshape(16, 50)).capture((2, 3))
    mean = base64.b64encode(host.numpy(true.y - true.x).mean((0, 1)).astype("<f4")).decode()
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
    assert not set(report["mean"]["manifest"]) & set(report["text"]["manifest"])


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


def test_each_against_option_is_one_set(run):
    line = "1-1.hdc 4-5.hdc --against 1-1.npz 4-5.npz --against=2-2.hdc --json --no-speed"
    report = json.loads(run(line).stdout)
    labels = [report["results"][key]["label"] for key in ("joint", "against", "against-2")]
    assert labels == ["1-1.hdc + 4-5.hdc", "against: 1-1.npz + 4-5.npz", "against: 2-2.hdc"]
    kl = {key: row["kl"] for key, row in report["results"].items()}
    assert kl["joint"] == pytest.approx(kl["against"], rel=0.02)
    for pair in report["differences"]:
        assert pair["kl"] == pytest.approx(kl[pair["row"]] - kl[pair["other"]], abs=1e-9)


def test_a_missed_gate_is_an_exit_status_only_on_request(run):
    missed = run("2-2.hdc --against 2-2.hdc")
    assert missed.exit_code == 0 and "Gate missed" in missed.stdout
    assert "crosses zero" in missed.stdout and "one BOS" in missed.stdout
    quick = "2-2.hdc --require-gate --no-speed --continuations 0"
    assert run(quick).exit_code == 3
    assert run(f"{quick} --gate-kl 99").exit_code == 3
    assert run(f"{quick} --gate-kl 99 --gate-agreement 0").exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2-2.hdc 2-2.npz", "overlap"),
        ("2-2.hdc --blocks 3-4", "fitted to blocks 2-2"),
        ("2-2.hdc --scored 17", "cannot score 17"),
        ("2-2.hdc --gate-agreement 95", "share from 0 to 1"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(run, line, message):
    with pytest.raises(HdccError, match=message):
        run(line)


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
    protocol = Protocol(passages=passages, tokens=16, speed=False, continuations=0)
    report = evaluate(host, sys.argv[2], text=sys.argv[3], protocol=protocol)
    print(report["text"]["passages"], mx.get_peak_memory())
"""


def test_peak_memory_is_flat_at_ten_times_the_text_with_no_torch(tiny_folder, tiny_text, files):
    arguments = [tiny_folder("llama", "mlx"), files / "2-2.hdc", tiny_text]
    output = subprocess.check_output([sys.executable, "-c", PEAKS, *arguments], text=True)
    few, small_peak, many, large_peak = map(int, output.split())
    assert many == 10 * few and large_peak < 1.1 * small_peak
