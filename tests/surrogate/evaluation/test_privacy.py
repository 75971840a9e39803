"""A report can be published as it is: it holds none of the user's text, and no path."""

import json
from dataclasses import replace

import pytest
from hdcc.surrogate import Protocol, evaluate, read_articles
from hdcc.surrogate.report import render

PROTOCOL = Protocol(passages=6, tokens=16, long_tokens=64, speed=False)


def leaks(report, host, text):
    """The runs of six letters of the text that the JSON or the page has, as words or as tokens."""
    held = "".join((json.dumps(report) + render(report).partition("<main>")[2]).split())
    pieces = {a.text[at : at + 6] for a in read_articles(text) for at in range(194)}
    return [p for p in pieces if p in held or ",".join(map(str, host.encode(p))) in held]


def test_by_default_a_report_holds_neither_the_text_nor_a_path(
    tiny_host, tiny_mesh, tiny_folder, tiny_text, tmp_path
):
    tiny_mesh(model=str(tiny_folder())).save(tmp_path / "mesh.npz")
    (tmp_path / "train.jsonl").write_text(tiny_text.read_text().partition("\n")[0])
    (tmp_path / "hashes.txt").write_text("0" * 64)
    files = {"train_text": tmp_path / "train.jsonl", "exclude": [tmp_path / "hashes.txt"]}
    host = tiny_host()
    report = evaluate(host, tmp_path / "mesh.npz", text=tiny_text, protocol=PROTOCOL, **files)
    assert len(report["continuations"]) == 4 and not leaks(report, host, tiny_text)
    for secret in (str(tmp_path.parent), tiny_text.name, "train.jsonl", "hashes.txt"):
        assert secret not in json.dumps(report)


def test_the_text_is_quoted_on_request(tiny_host, tiny_mesh, tiny_text):
    host, protocol = tiny_host(), replace(PROTOCOL, quote_text=True, slices=False)
    report = evaluate(host, tiny_mesh(), text=tiny_text, protocol=protocol)
    assert report["continuations"][0]["prompt"].removeprefix("<s>") in tiny_text.read_text()
    assert leaks(report, host, tiny_text) and report["text"]["path"] == tiny_text.name


@pytest.mark.parametrize(("scored", "kept"), [(8, True), (15, False)])
def test_single_positions_are_left_out_where_they_would_spell_the_text(
    tiny_host, tiny_mesh, tiny_text, scored, kept
):
    protocol = replace(PROTOCOL, scored=scored, slices=False, continuations=0)
    report = evaluate(tiny_host(), tiny_mesh(), text=tiny_text, protocol=protocol)
    assert bool(report["positions"]["rows"]) == kept
