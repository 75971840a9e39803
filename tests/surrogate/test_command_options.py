"""Every option of scan, fit, diagnose and compress changes what it says, or is refused by name."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
from hdcc.compiler import read_mesh
from hdcc.runtime import HdccError
from hdcc.surrogate import Protocol, compression
from hdcc.surrogate.compression import Request
from hdcc.surrogate.fitting import jobs
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

AMOUNTS = "--passages 8 --tokens 16"
BASE = {
    "scan": f"{AMOUNTS} --validation 2 --length 5",
    "fit": f"{AMOUNTS} --validation 2 --blocks 2-3 -o m.npz --effort 0.002",
    "diagnose": f"mesh.npz {AMOUNTS} --validation 2",
    "compress": f"{AMOUNTS} --held-out-passages 2 --blocks 2 -o small --effort 0.002",
}
COMMANDS = list(BASE)
STUDIES = COMMANDS[:3]


@pytest.fixture
def hdcc(tiny_folder, tiny_text, tiny_mesh, tmp_path, monkeypatch):
    """`hdcc(command, words)`: its JSON report. A later option overrides one of `BASE`."""
    monkeypatch.chdir(tmp_path)
    least = partial(Protocol.of, slices=False, speed=False, continuations=0)
    monkeypatch.setattr(Protocol, "of", least)
    tiny_mesh().save("mesh.npz")
    records = [json.loads(line) for line in shutil.copy(tiny_text, tmp_path / "a.jsonl").open()]
    rows = [f"{record['text']},{record['text'][::-1]}" for record in records]
    (tmp_path / "two.csv").write_text("\n".join(["forth,back", *rows]))

    def run(name, words="", base=None):
        words = [name, str(tiny_folder()), *(base or BASE[name]).split(), *words.split(), "--json"]
        with monkeypatch.context() as patch:
            if name == "compress":  # Its page is slow to draw, and is tested elsewhere.
                patch.setattr("hdcc.surrogate.report.write_report", lambda *_: None)
            result = CliRunner().invoke(build(), words, catch_exceptions=False)
        if result.exit_code == 2:
            raise HdccError(result.stderr)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_the_shared_options_take_effect(hdcc, tiny_text, tmp_path, name):
    first = jobs.Source.read(tiny_text).articles[0].sha256
    (tmp_path / "used.txt").write_text(first)
    words = "--text two.csv --column forth --exclude used.txt --blend 0 --scored 3 --seed 7"
    report = hdcc(name, words + " --cache kept" * (name in STUDIES))
    text = report.get("selection", report)["text"]
    assert (text["left_out"], text["tokens"], text["scored"], text["seed"]) == (1, 16, 3, 7)
    assert text["train"]["passages"] == 8 and first not in text["train"]["manifest"]
    if name in STUDIES:
        assert text["validation"]["passages"] == 2 and list(tmp_path.glob("kept/*.states"))


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_each_narrow_dtype_gives_figures(hdcc, name, dtype):
    report = hdcc(name, f"--dtype {dtype} --host transformers")
    assert "NaN" not in json.dumps(report)
    assert report["model"]["host"] == "transformers"
    assert name != "compress" or report["evaluation"]["model"]["dtype"] == dtype


@pytest.mark.parametrize("name", COMMANDS)
def test_how_to_load_the_model_is_passed_on(hdcc, monkeypatch, name):
    def load(model, host, **options):
        raise HdccError(f"{host} {options['dtype']} {options['trust_remote_code']}")

    monkeypatch.setattr(compression.job if name == "compress" else jobs, "load_host", load)
    with pytest.raises(HdccError, match="mlx float32 True"):
        hdcc(name, "--host mlx --dtype float32 --trust-remote-code")
    with pytest.raises(HdccError, match="None None False"):
        hdcc(name)


def test_a_sweep_fits_every_form(hdcc):
    forms = ["gated", "normalised", "linear", "causal", "multiscale", "bias"]
    words = f"--features {','.join(forms)} --rank 8 --budget 30000 --endpoint-steps 1 --steps 0"
    candidates = hdcc("fit", words)["candidates"]
    assert [candidate["features"] for candidate in candidates.values()] == forms
    assert all(
        candidate["bytes"] <= candidate["budget"] == 30000 for candidate in candidates.values()
    )
    assert sum(stage["steps"] for stage in candidates["gated-8"]["endpoints"]) == 1


def test_each_setting_of_training_changes_the_mesh(hdcc):
    base = "--text a.jsonl --blend 0 --passages 80 --features bias --steps 3 --overwrite"
    options = "", "--rate 0.1", "--endpoint-weight 0", "--order sequential"
    trained = (hdcc("fit", f"{base} {words}")["candidates"]["bias"]["outputs"] for words in options)
    assert len({json.dumps(report["validation"]) for report in trained}) == len(options)


def test_samples_come_from_the_text_only_when_asked(hdcc, tmp_path):
    def samples(words):
        hdcc("fit", f"--features bias --overwrite --text two.csv {words}")
        return read_mesh("m.npz").samples

    assert np.array_equal(samples("--column forth"), samples("--column back"))
    quoted = (samples(f"--column {name} --quote-text") for name in ("forth", "back"))
    assert not np.array_equal(*quoted)


def test_scan_and_diagnose_take_their_own_options(hdcc, tiny_mesh, tmp_path):
    report = hdcc("scan", "--length 6 --rank 4,04 --ranks 8 --html scan.html")
    assert (len(report["windows"]), report["ranks"]) == (1, [4, 8])
    (tmp_path / "result/floating").mkdir(parents=True)
    tiny_mesh(None, model="other/model").save("result/floating/1-2.npz")
    base = f"result {AMOUNTS} --blocks 1-2 --rank 5"
    with pytest.raises(HdccError, match="other/model"):
        hdcc("diagnose", base=base)
    report = hdcc("diagnose", "--name other/model --html diagnose.html", base)
    assert (report["blocks"], report["ladder"][0]["rank"]) == ([1, 2], 5)
    assert len(list(tmp_path.glob("*.html"))) == 2


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--replace 2 --max-runs 1", {"request": Request(replace=2, max_runs=1)}),
        (
            "--blocks 4 --blocks 1-2 --budget 9",
            {"request": Request(blocks=((4, 4), (1, 2)), budget=9)},
        ),
        ("--replace 1 --quick", {"request": Request(replace=1, effort=0.0625), "passages": 32}),
        ("--replace 1 --held-out-passages 5 --quick", {"passages": 5}),
        ("--max-kl 0.2", {"request": Request(max_kl=0.2), "gate_kl": 0.2, "overwrite": False}),
        ("--max-kl 0.2 --gate-kl 0 --gate-agreement 0.5", {"gate_kl": 0, "gate_agreement": 0.5}),
        ("--replace 1 --overwrite --quote-text", {"overwrite": True, "quote_text": True}),
    ],
)
def test_compress_asks_for_what_its_options_say(hdcc, monkeypatch, words, expected):
    asked = {}

    def compress(job, folder, overwrite):
        asked.update(vars(job) | vars(job.protocol), overwrite=overwrite)

    monkeypatch.setattr(compression, "compress", compress)
    hdcc("compress", words, "-o small")
    assert {key: asked[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("names", "words", "message"),
    [
        (COMMANDS, "--text absent.txt", "--text"),
        (COMMANDS, "--text two.csv", "Choose one with --column"),
        (COMMANDS, "--column forth", "--column forth names no column"),
        (COMMANDS, "--blend 0.5", "--blend needs --text"),
        (COMMANDS, "--text a.jsonl --blend 1", "--blend"),
        (COMMANDS, "--text a.jsonl --blend nan", "--blend"),
        (COMMANDS, "--exclude two.csv", "lists no article hashes"),
        (COMMANDS, "--passages 0", "--passages"),
        (COMMANDS, "--tokens 257", "past the context"),
        (COMMANDS, "--text a.jsonl --tokens 250", "lower --tokens"),
        (COMMANDS, "--scored 17", "cannot score 17"),
        (COMMANDS, "--seed -1", "--seed"),
        (COMMANDS, "--host jax", "no host 'jax'"),
        (COMMANDS, "--dtype int8", "no dtype 'int8'"),
        (STUDIES, "--validation 0", "--validation"),
        (STUDIES, "--cache a.jsonl", "--cache"),
        (STUDIES, "--rank 0", "rank is from 1"),
        (["fit", "compress"], "--quote-text", "--quote-text needs --text"),
        (["fit", "compress"], "--effort inf", "--effort"),
        (["fit", "compress"], "--effort 1e308", "--effort"),
        (["fit", "compress", "diagnose"], "--blocks 3-2", "--blocks takes"),
        (["scan", "diagnose"], "--html mesh.npz", "--html"),
        (["scan"], "--length 7", "no window of 7"),
        (["fit"], "--order random", "--order"),
        (["fit"], "--endpoint-weight -1", "--endpoint-weight"),
        (["fit"], "--features linear --rate 0.1", "--rate needs --steps"),
        (["fit"], "--features linear --endpoint-steps 1", "--endpoint-steps applies only"),
        (["fit"], "--from mesh.npz --rank 4", "--rank and"),
        (["fit"], "--from a.jsonl", "a.jsonl"),
        (["compress"], "--quick", "one of --quick and --effort"),
        (["compress"], "--replace 1", "one of --replace"),
        (["compress"], "--max-runs 1", "--max-runs"),
        (["compress"], "--gate-kl nan", "--gate-kl"),
        (["compress"], "--gate-agreement 95", "--gate-agreement"),
    ],
)
def test_a_value_that_cannot_work_is_refused_and_leaves_nothing(
    hdcc, tmp_path, names, words, message
):
    before = set(tmp_path.iterdir())
    for name in names:
        with pytest.raises(HdccError, match=message):
            hdcc(name, words)
        assert set(tmp_path.iterdir()) == before


def test_a_disk_with_too_little_room_is_refused_with_both_sizes(hdcc, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    for name in COMMANDS:
        with pytest.raises(HdccError, match=r"needs [1-9][0-9.]* [kM]B more .* has 1\.0 kB free"):
            hdcc(name)


@pytest.mark.parametrize("kind", ["one letter", "unknown letters", "copies"])
def test_a_degenerate_text_gives_a_result_or_its_cause(hdcc, tmp_path, kind):
    texts = {
        "one letter": ["a" * (40 + n) for n in range(12)],
        "unknown letters": [chr(0x4E00 + n) * 40 for n in range(12)],
        "copies": ["The same words, again and again."] * 12,
    }[kind]
    (tmp_path / "odd.json").write_text(json.dumps(texts))
    for name in COMMANDS:
        if kind == "copies":
            with pytest.raises(HdccError, match="has 1 article"):
                hdcc(name, "--text odd.json --blend 0")
        else:
            assert "NaN" not in json.dumps(hdcc(name, "--text odd.json --blend 0"))
