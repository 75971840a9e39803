"""A whole compiled model, scored against the native one."""

import json
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hdcc.compiler import FloatProgram, compile_model
from hdcc.compiler.model.swapping import swap_stages
from hdcc.runtime import load
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import Protocol, evaluate, load_host, read_articles
from hdcc.surrogate.evaluation import Replacement, replacement, score
from hdcc.surrogate.evaluation.means import window_states
from hdcc.surrogate.linear.quick_fit import QuickFit
from hdcc.surrogate.report import render
from hdcc.surrogate.text.overlap import Seen
from hdcc.surrogate.text.passages import Passages, draw_passages
from hdcc.tools.cli.app import build
from typer.testing import CliRunner

from ...random_models import random_model

SMALL = Protocol(6, 16, continuations=0, speed=False, slices=False, replies=0, controls=False)
CONTROLLED = replace(SMALL, controls=True, train_tokens=1024)


@pytest.fixture(scope="module")
def whole(chat_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("result") / "model.hdc"
    compile_model(chat_folder, name="someone/tiny-chat").save(path)
    return path


@pytest.fixture(scope="module")
def with_mesh(chat_folder, tiny_mesh, tiny_text):
    """Its mesh records the first half of the tiny text."""
    seen = read_articles(tiny_text)[:12]
    fit = {"articles": {"train": [article.sha256 for article in seen]}} | Seen.of(seen).record()
    return compile_model(chat_folder, [tiny_mesh(provenance=fit)])


@pytest.fixture
def host(chat_folder):
    return load_host(str(chat_folder), "transformers")


def test_the_figures_are_those_of_the_two_models_logits(host, whole, with_mesh, monkeypatch):
    monkeypatch.setattr("hdcc.surrogate.hosts.interface.LOGITS_AT_ONCE", 128 * 7)
    monkeypatch.setattr("hdcc.surrogate.evaluation.whole.POSITIONS_AT_ONCE", 5)
    report = evaluate(host, with_mesh, against=[[load(whole)]], protocol=SMALL)
    tokens = np.array(report["positions"]["tokens"])
    native = host.model(torch.tensor(tokens)).logits[:, 8:].double().log_softmax(-1)
    assert list(report["results"]) == ["joint", "against", "native"]
    for key, model in {"joint": load(with_mesh.data), "against": load(whole)}.items():
        own, row = (
            torch.tensor(model(tokens))[:, 8:].double().log_softmax(-1),
            report["results"][key],
        )
        kl = (native.exp() * (native - own)).sum(-1)
        np.testing.assert_allclose(report["positions"]["rows"][key]["kl"], kl, atol=1e-5)
        assert row["agreed"] == (native.argmax(-1) == own.argmax(-1)).sum()
        assert (row["bytes_added"], row["bytes_replaced"]) == (model.size, host.weight_bytes())
    assert not report["gate"]["passed"] and report["results"]["against"]["kl"] < 0.01
    assert "blocks 2-3: integer mesh" in render(report)


def test_the_command_gives_slices_replies_speeds_and_a_page(chat_folder, whole, tmp_path):
    options = "--passages 5 --tokens 16 --replies 3 --reply-tokens 8 --gate-agreement 0.5"
    line = ["eval", chat_folder, whole.parent, *options.split(), "--host", "transformers"]

    def printed(*more):
        arguments = list(map(str, [*line, *more]))
        return CliRunner().invoke(build(), arguments, catch_exceptions=False).stdout

    report, model = json.loads(printed("--json", "--html", tmp_path / "page.html")), load(whole)
    assert {"position-0", "first-token", "long", "recall", "code", "chat"} <= {*report["slices"]}
    assert all(0 < one["rows"]["joint"]["kl"] < 0.05 for one in report["slices"].values())
    assert report["results"]["joint"]["speed"]["decode_speedup"]["interval"]
    for each in report["replies"]["requests"]:
        prompt = model.encode_chat([{"role": "user", "content": each["request"]}])
        assert each["rows"]["joint"]["text"] == model.decode(model.generate(prompt, 8))
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<h2>Gate passed</h2>" in page and model.digest in page
    assert str(tmp_path.parent) not in page + json.dumps(report)
    text = printed("--no-speed", "--no-slices")
    assert text.startswith("Gate passed") and f"It has {model.size:,} bytes" in text


def test_the_controls_in_the_integer_model_score_as_they_do_in_the_floating_one(
    host, with_mesh, tiny_text, monkeypatch
):
    made = []

    def swap(*arguments):
        assert not any(earlier() for earlier in made), "only one control is loaded at a time"
        made.append(weakref.ref(model := swap_stages(*arguments)))
        return model

    monkeypatch.setattr("hdcc.surrogate.evaluation.whole.swap_stages", swap)
    report = evaluate(host, with_mesh, train_text=tiny_text, protocol=CONTROLLED)
    results, tokens = report["results"], np.array(report["positions"]["tokens"])
    assert list(results) == ["joint", "linear", "mean", "skip", "native"] and len(made) == 3

    train = draw_passages(host, read_articles(tiny_text), 64, 16)
    assert report["mean"]["manifest"] == train.articles
    fit = QuickFit.of(window_states(host, train.tokens, [(2, 3)]).values())
    meshes = {"linear": fit.linear(host.width), "mean": fit.mean()}
    rows = {key: [replacement(host, FloatProgram(mesh), (2, 3))] for key, mesh in meshes.items()}
    rows["skip"] = [Replacement((2, 3), lambda x: x)]
    floating = score(host, Passages(tokens, np.arange(6), []), rows, 8).rows
    for key, row in floating.items():
        assert np.abs(report["positions"]["rows"][key]["kl"] - row.kl).mean() < 0.1 * row.kl.mean()
    sizes = [results[key]["bytes_added"] for key in ("skip", "mean", "linear")]
    assert sizes == sorted(set(sizes)) and sizes[0] < with_mesh.size

    pairs = {pair["other"]: pair for pair in report["differences"] if pair["row"] == "joint"}
    assert list(pairs) == ["linear", "mean", "skip"]
    for key, pair in pairs.items():
        assert pair["kl"] == pytest.approx(results["joint"]["kl"] - results[key]["kl"])
        assert pair["kl_interval"][0] < pair["kl"] < pair["kl_interval"][1]


def test_the_command_shows_the_controls_and_a_mesh_that_is_worse_than_skipping(
    chat_folder, with_mesh, tmp_path
):
    with_mesh.save(path := tmp_path / "model.hdc")
    options = "--passages 5 --tokens 16 --replies 1 --reply-tokens 4 --long-tokens 64"
    line = ["eval", chat_folder, path, *options.split(), "--host", "transformers"]
    line += ["--train-tokens", 256, "--html", tmp_path / "page.html"]
    text = CliRunner().invoke(build(), list(map(str, line)), catch_exceptions=False).stdout
    assert text.startswith("Worse than skipping the blocks on")
    for shown in text, (tmp_path / "page.html").read_text(encoding="utf-8"):
        assert "are from 256 tokens of separate text that the model wrote" in shown
    assert re.search(r"\n *linear +[+-]0\.\d+ +[+-]0\.\d+ to [+-]0\.\d+", text)


def test_a_model_that_skips_blocks_has_no_controls_and_its_page_says_which(host, chat_folder):
    protocol = replace(SMALL, controls=True)
    report = evaluate(host, compile_model(chat_folder, skip=[(1, 2)]), protocol=protocol)
    assert list(report["results"]) == ["joint", "native"]
    assert "blocks 1-2: skipped" in render(report)


def test_the_literal_engine_gives_the_same_figures(host, whole):
    protocol = replace(SMALL, passages=1, tokens=4)
    fast, literal = (
        evaluate(host, whole, protocol=replace(protocol, engine=engine))["positions"]
        for engine in ("fast", "literal")
    )
    assert fast == literal


def test_the_text_of_a_mesh_inside_is_left_out(host, whole, with_mesh, tiny_text):
    for model, fitted in ((whole, 0), (with_mesh, 12)):
        text = evaluate(host, model, text=tiny_text, protocol=SMALL)["text"]
        assert text["held_out"] and text["left_out"]["fitted"] == fitted


def test_an_artifact_of_another_model_is_refused(host, whole, monkeypatch):
    def refused(message, **options):
        with pytest.raises(HdccError, match=f"compiled from someone/tiny-chat.*{message}"):
            evaluate(host, whole, protocol=SMALL, **options)

    refused("--name someone/tiny-chat", name="someone/tiny-base")
    with monkeypatch.context() as patch:
        table = host.model.get_input_embeddings()
        patch.setattr(table, "weight", torch.nn.Parameter(table.weight.detach().roll(1, 0)))
        refused("their embeddings differ")
    shifted = {token: number + 1 for token, number in host.tokenizer.get_vocab().items()}
    monkeypatch.setattr(host.tokenizer, "get_vocab", lambda: shifted)
    refused("tokenizers")
    host.depth = 8
    refused("6 blocks, and that model has 8")
    host.vocabulary = 256
    refused("128 tokens in its vocabulary, and that model has 256")


def test_an_artifact_that_records_no_origin_is_refused(host):
    with pytest.raises(HdccError, match="does not record what it was compiled from"):
        evaluate(host, load(random_model(0)), protocol=SMALL)


def test_what_is_only_for_meshes_is_refused_by_name(whole, files, tiny_text):
    mesh = files / "2-2.hdc"
    for message, artifacts, options in [
        ("--blocks is for meshes", [whole], {"blocks": [(2, 2)]}),
        ("--train-text is for meshes", [whole], {"train_text": tiny_text}),
        ("--train-tokens is for the controls", [whole], {"protocol": CONTROLLED}),
        ("--no-controls is for a whole model", [mesh], {"protocol": SMALL}),
        ("is a whole model", [mesh, whole], {}),
        ("is a whole model", [whole], {"against": [[mesh]]}),
        ("is a whole model", [mesh], {"against": [[whole]]}),
    ]:
        with pytest.raises(HdccError, match=message):
            evaluate("not loaded", *artifacts, **options)
