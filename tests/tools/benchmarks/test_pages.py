"""The pages show the published figures, and each of those has a part that measures it."""

import json
import shutil

import pytest
from hdcc.tools.benchmarks import pages
from hdcc.tools.benchmarks.__main__ import app
from hdcc.tools.benchmarks.plots import PLOTS
from typer.testing import CliRunner


def test_every_table_is_what_the_figures_render():
    for page, expected in pages.rendered().items():
        assert page.read_text() == expected, f"{page.name}: run `benchmarks pages`"


def test_every_table_is_on_a_page():
    marked = {
        found[1] for text in pages.rendered().values() for found in pages.MARKED.findall(text)
    }
    assert marked >= pages.TABLES.keys()


@pytest.mark.parametrize("benchmark", PLOTS)
def test_every_plot_is_of_the_published_figures(benchmark):
    assert pages.digest(benchmark).encode() in (pages.RESULTS / f"{benchmark}.png").read_bytes()


def test_every_published_part_can_be_measured_again():
    known = set(CliRunner().invoke(app, ["all", "--list"]).stdout.split())
    published = {f"{name}/{part}" for name, parts in pages.published().items() for part in parts}
    assert published and published <= known


def test_publishing_a_part_changes_its_figures_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", shutil.copytree(pages.RESULTS, tmp_path / "results"))
    before, name = pages.published(), "GPT-2/full-context"
    record = json.loads(json.dumps(before["quality"][name])) | {"version": "9.9"}
    record["figures"]["kl"] = 0.123456789
    pages.publish(f"quality/{name}", record)

    after, page = pages.published(), pages.RESULTS / "quality.md"
    assert after["quality"].pop(name)["figures"]["kl"] == 0.12346
    del before["quality"][name]
    assert after == before
    text = pages.rendered()[page]
    assert text != page.read_text() and "| 0.1235 |" in text and " 9.9 on " in text
