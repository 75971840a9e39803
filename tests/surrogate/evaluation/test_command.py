"""`hdcc eval`: every option works, or is refused by name."""

import json

import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, save_model
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

CHEAP = "--no-speed --no-slices --continuations 0"


@pytest.fixture
def run(tiny_folder, tiny_text, files, monkeypatch):
    monkeypatch.chdir(files)

    def invoke(line, model=None):
        usual = f"--text {tiny_text} --tokens 16 --host transformers {CHEAP}"
        arguments = ["eval", str(model or tiny_folder()), *usual.split(), *line.split()]
        return CliRunner().invoke(build(), arguments, catch_exceptions=False)

    return invoke


def test_each_against_option_is_one_set(run):
    line = "1-1.hdc 4-5.hdc --against 1-1.npz 4-5.npz --against=2-2.hdc --json"
    report = json.loads(run(line).stdout)
    labels = [report["results"][key]["label"] for key in ("joint", "against", "against-2")]
    assert labels == ["1-1.hdc + 4-5.hdc", "against: 1-1.npz + 4-5.npz", "against: 2-2.hdc"]
    kl = {key: row["kl"] for key, row in report["results"].items()}
    assert kl["joint"] == pytest.approx(kl["against"], rel=0.02)
    for pair in report["differences"]:
        assert pair["kl"] == pytest.approx(kl[pair["row"]] - kl[pair["other"]], abs=1e-9)


def test_a_missed_gate_is_an_exit_status_only_on_request(run):
    missed = run("2-2.hdc --against 2-2.hdc --speed --continuations 1")
    assert missed.exit_code == 0 and "Gate missed" in missed.stdout
    assert "crosses zero" in missed.stdout and "one BOS" in missed.stdout
    quick = "2-2.hdc --require-gate"
    assert run(quick).exit_code == 3
    assert run(f"{quick} --gate-kl 99").exit_code == 3
    assert run(f"{quick} --gate-kl 99 --gate-agreement 0").exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2-2.hdc 2-2.npz", "overlap"),
        ("2-2.hdc --blocks 3-4", "fitted to blocks 2-2"),
        ("2-2.hdc --scored 17", "cannot score 17"),
        ("2-2.hdc --gate-agreement 95", "--gate-agreement is a share from 0 to 1"),
        ("2-2.hdc --gate-kl nan", "--gate-kl is a finite number"),
        ("2-2.npz --engine slow", "no engine 'slow'"),
        ("2-2.npz --threads 0", "--threads must be at least 1"),
        ("2-2.hdc --passages 0", "--passages must be at least 1"),
        ("2-2.hdc --continuations -1", "--continuations must be at least 0"),
        ("2-2.hdc --long-tokens -1", "--long-tokens must be at least 0"),
        ("2-2.hdc --replies 99", "--replies must be at most"),
        ("2-2.hdc --reply-tokens 0", "--reply-tokens must be at least 1"),
        ("2-2.hdc --tokens 300", "past the context"),
        ("2-2.hdc --dtype int8", "no dtype 'int8'"),
        ("2-2.hdc --host jax", "no host 'jax'"),
        ("2-2.hdc 4-5.hdc --blocks 2", "--blocks once for each mesh"),
        ("2-2.hdc --column body", "body"),
        (".", "not a result of hdcc"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(run, line, message):
    with pytest.raises(HdccError, match=message):
        run(line)


@pytest.mark.parametrize(
    "options",
    [
        "--dtype float16",
        "--dtype bfloat16",
        "--threads 2 --blocks 2 --name other",
        f"--seed {2**70} --allow-seen --column text --trust-remote-code",
    ],
)
def test_an_option_works_through_every_stage(run, chat_folder, options):
    stages = "--passages 2 --slices --long-tokens 32 --continuations 1 --replies 1 --reply-tokens 2"
    report = json.loads(run(f"2-2.hdc {stages} {options} --json", chat_folder).stdout)
    assert report["results"]["joint"]["kl"] > 0 == report["results"]["native"]["kl"]
    assert report["slices"]["long"]["rows"]["joint"]["kl"] > 0 and report["replies"]["requests"]


def test_quick_lowers_only_the_amounts_that_were_not_given(run):
    protocol = json.loads(run("2-2.hdc --quick --replies 7 --json").stdout)["protocol"]
    assert (protocol["passages"], protocol["long_tokens"], protocol["replies"]) == (32, 1024, 7)


def test_a_result_folder_stands_for_its_artifacts(run, tiny_host, files, tmp_path):
    host = tiny_host()
    save_model(attach(host.model, files / "4-5.hdc", files / "1-1.hdc"), tmp_path / "small")
    line = f"{tmp_path}/small --against 1-1.hdc 4-5.hdc --against {tmp_path}/small --json"
    results = json.loads(run(line).stdout)["results"]
    assert results["joint"]["kl"] == results["against"]["kl"] == results["against-2"]["kl"]


def test_a_shortfall_of_passages_is_said(run):
    assert "only 24 of the 64 passages" in run("2-2.hdc --tokens 128").stdout


def test_the_terminal_leads_with_the_verdict_and_shows_the_replies(run, chat_folder):
    line = "2-2.hdc --passages 4 --slices --long-tokens 32 --replies 2 --reply-tokens 8"
    printed = run(line, chat_folder).stdout
    assert printed.startswith("Worse than skipping the blocks on ")
    assert "Request: Hi!" in printed and "prompts of one token" in printed
