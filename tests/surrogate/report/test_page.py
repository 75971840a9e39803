"""The HTML page, made from real reports of tiny models and read back with a parser."""

import base64
import json
import re
import sys
from copy import deepcopy
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import Protocol, evaluate
from hdcc.surrogate.compression import Job, Request, compress
from hdcc.surrogate.report import PAGE, plots, render, write_report
from hdcc.surrogate.report.view import ReportView
from hdcc.surrogate.text.reading import read_manifest
from hdcc.tools.cli.app import build
from matplotlib.figure import Figure
from typer.testing import CliRunner

MARKUP = '</title></p><script>alert("$\\frac$")</script><img src=x onerror=y>{{ 6 * 7 }}&amp;茶'
EVALUATED = ["quality", "paired", "positions"]


class Page(HTMLParser):
    """The text of each section, every tag with its attributes, and the plots."""

    def __init__(self, html):
        super().__init__()
        self.sections, self.tags = {"head": ""}, []
        self.feed(html)
        addresses = [a[key] for _, a in self.tags for key in ("src", "srcset", "href") if key in a]
        assert all(address.startswith("data:") for address in addresses)
        self.plots = [base64.b64decode(a.partition(",")[2]) for a in addresses if "svg" in a[:20]]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self.sections[dict(attributes)["id"]] = ""

    def handle_data(self, data):
        self.sections[next(reversed(self.sections))] += data

    @property
    def order(self):
        return list(self.sections)[1:]

    @property
    def marked(self):
        blocks = [attributes for tag, attributes in self.tags if tag == "li"]
        return [n for n, block in enumerate(blocks) if "marked" in block.get("class", "")]


@pytest.fixture(scope="module")
def mesh(tiny_mesh, tmp_path_factory):
    path = tmp_path_factory.mktemp("meshes") / "mesh.npz"
    tiny_mesh((2, 3)).save(path)
    return path


@pytest.fixture(scope="module")
def evaluation(tiny_host, tiny_mesh, tiny_text, mesh):
    protocol = Protocol(passages=6, tokens=16, continuations=1)
    meshes = mesh, tiny_mesh((5, 5))
    return evaluate(tiny_host(), *meshes, against=[[mesh]], text=tiny_text, protocol=protocol)


@pytest.fixture
def hdcc(tiny_folder, tiny_text, mesh):
    def invoke(command, *words, model=None):
        line = [command, model or tiny_folder(), *[mesh] * (command != "scan"), "--text", tiny_text]
        line += ["--tokens", 16, "--passages", 8, "--host", "transformers", "--json", *words]
        return CliRunner().invoke(build(), list(map(str, line)), catch_exceptions=False)

    return invoke


def test_an_evaluation_shows_its_own_figures(evaluation):
    page = Page(render(json.loads(json.dumps(evaluation))))
    assert page.order == ["verdict", "slices", "model", *EVALUATED, "continuations", "protocol"]
    assert page.marked == [2, 3, 5]
    joint = evaluation["results"]["joint"]
    for words in ("Gate missed", f"{joint['kl']:.4f}", "3 of 6 blocks", "Not checked for overlap"):
        assert words in page.sections["verdict"]
    for row in evaluation["results"].values():
        assert f"{row['kl']:.4f}" in page.sections["quality"]
        assert all(mesh["sha256"] in page.sections["protocol"] for mesh in row["meshes"])
    for made in evaluation["continuations"][0]["rows"].values():
        assert max(re.findall("[!-~]+", made["text"]), key=len) in page.sections["continuations"]


def test_plots_put_each_row_at_its_figures(evaluation):
    def dots(plot, measure):
        axes = Figure().add_subplot()
        plot(axes, ReportView.of(evaluation), measure)
        return [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "o"]

    rows = evaluation["results"]
    expected = {(rows[key]["bytes_added"], rows[key]["kl"]) for key in ("joint", "against", "mean")}
    expected |= {(0, rows["skip"]["kl"]), (rows["joint"]["bytes_replaced"], 0)}
    assert set(dots(plots.quality_against_bytes, "kl")) == expected
    gaps = [rows["joint"]["kl"] - rows[key]["kl"] for key in ("against", "mean", "skip")]
    assert [x for x, _ in dots(plots.paired_intervals, "kl")] == pytest.approx(gaps)


@pytest.mark.filterwarnings("ignore:Glyph", "ignore:constrained_layout")
def test_text_from_a_corpus_a_model_or_a_file_name_stays_text(evaluation, tmp_path):
    report = deepcopy(evaluation)
    report["model"]["name"] = report["results"]["joint"]["label"] = MARKUP
    report["text"] |= {"path": "caf\udce9.txt", "unchecked": [MARKUP]}
    report["results"][MARKUP] = report["results"]["mean"]
    report["differences"].append(report["differences"][0] | {"other": MARKUP})
    report["continuations"][0]["prompt"] = f"{MARKUP}\0\x1b"
    report["continuations"][0]["rows"]["joint"]["text"] = MARKUP
    write_report(report, tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not [tag for tag, attributes in page.tags if tag == "script" or "onerror" in attributes]
    assert all(MARKUP in page.sections[name] for name in ("head", "verdict", "quality", "protocol"))
    assert page.sections["continuations"].count(MARKUP) == 2
    assert "␀␛" in page.sections["continuations"] and "caf\\udce9" in page.sections["protocol"]
    assert any(MARKUP in ElementTree.fromstring(plot).itertext() for plot in page.plots)


def test_a_page_depends_on_the_report_alone(evaluation):
    first = render(evaluation)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert render(evaluation) == first


def test_a_compression_has_every_section_in_order(tiny_folder, tiny_text, tmp_path):
    request, protocol = Request(replace=2, effort=0.01, passages=16), Protocol(4, 16, speed=False)
    job = Job(str(tiny_folder()), request, tiny_text, protocol=protocol, host="transformers")
    report = compress(job, tmp_path / "small")
    page = Page((tmp_path / "small/report.html").read_text(encoding="utf-8"))
    middle = ["windows", *EVALUATED, "split", "continuations"]
    assert page.order == ["verdict", "slices", "model", *middle, "protocol"]
    chosen = [window["blocks"] for window in report["windows"]]
    assert page.marked == [block for first, last in chosen for block in range(first, last + 1)]
    assert f"{report['validation'][report['kept']]['kl']:.4f}" in page.sections["windows"]
    assert report["frozen"]["sha256"] in page.sections["protocol"]


@pytest.mark.parametrize(("command", "section"), [("scan", "windows"), ("diagnose", "split")])
def test_selection_evidence_gets_no_verdict(hdcc, tmp_path, command, section):
    report = json.loads(hdcc(command, "--html", tmp_path / "page.html").stdout)
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert page.order == ["verdict", "model", section, "protocol"]
    best = report["windows"][0] if command == "scan" else report["mesh"] | report
    assert page.marked == best["blocks"]
    assert f"{best['kl']:.4f}" in page.sections["verdict"]
    assert "No verdict" in page.sections["verdict"]
    assert read_manifest(tmp_path / "page.html") >= {*report["text"]["validation"]["manifest"]}


@pytest.mark.parametrize(("kl", "status", "verdict"), [(0, 3, "missed"), (99, 0, "passed")])
def test_the_smallest_evaluation_has_a_page_either_way(hdcc, tmp_path, kl, status, verdict):
    words = (
        f"--passages 1 --tokens 2 --no-speed --continuations 0 --gate-agreement 0 --gate-kl {kl}"
    )
    result = hdcc("eval", *words.split(), "--require-gate", "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert result.exit_code == status and f"Gate {verdict}" in page.sections["verdict"]
    assert page.order == ["verdict", "slices", "model", *EVALUATED, "protocol"]
    assert read_manifest(tmp_path / "page.html") >= {*json.loads(result.stdout)["text"]["manifest"]}


@pytest.mark.parametrize(("ends", "leads"), [([0.9, 2.3], False), ([1.2, 1.7], True)])
def test_a_speed_up_leads_only_if_its_interval_leaves_out_1(evaluation, ends, leads):
    report = deepcopy(evaluation)
    report["results"]["joint"]["speed"]["decode_speedup"] = {"ratio": 1.5, "interval": ends}
    page, shown = Page(render(report)), "{:.2f} to {:.2f}".format(*ends)
    assert shown in page.sections["quality"]
    assert ("1.50" in page.sections["verdict"]) == (shown in page.sections["verdict"]) == leads


def test_a_report_saved_before_there_were_slices_has_its_page(evaluation):
    report = deepcopy(evaluation)
    del report["verdict"], report["slices"], report["replies"], report["protocol"]["quote_text"]
    for speed in (row["speed"] for row in report["results"].values() if row["speed"]):
        speed.pop("decode_speedup", None)
        speed.pop("prefill_speedup", None)
    assert Page(render(report)).order == [
        "verdict",
        "model",
        *EVALUATED,
        "continuations",
        "protocol",
    ]


def test_a_page_replaces_an_earlier_page_and_no_other_file(evaluation, hdcc, tmp_path):
    (tmp_path / "earlier.html").write_text("<title>gpt2: hdcc scan</title>")
    write_report(evaluation, tmp_path / "earlier.html")
    assert PAGE.recognises(tmp_path / "earlier.html")
    (own := tmp_path / "index.html").write_text("<title>My hdcc notes</title>")
    with pytest.raises(HdccError, match="not a report page"):
        write_report(evaluation, own)
    with pytest.raises(HdccError, match="not a report page"):
        hdcc("eval", "--html", own, model=tmp_path / "no model")
    assert own.read_text() == "<title>My hdcc notes</title>"


@pytest.mark.parametrize("command", ["eval", "scan", "diagnose"])
def test_a_page_that_cannot_be_written_is_refused_first(hdcc, mesh, tmp_path, command):
    (earlier := tmp_path / "earlier.html").write_text("0" * 64)
    paths = {"ending in .html": mesh, "cannot write": tmp_path / "no/a.html", "an input": earlier}
    for message, path in paths.items():
        with pytest.raises(HdccError, match=message):
            hdcc(command, "--html", path, "--exclude", earlier, model=tmp_path / "no model")


def test_a_missing_matplotlib_is_named_first(hdcc, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hdcc.surrogate.report")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(HdccError, match="pip install matplotlib"):
        hdcc("eval", "--html", tmp_path / "page.html", model=tmp_path / "no model")


def test_with_no_extra_at_all_one_command_installs_everything(hdcc, tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hdcc.surrogate.report")]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("matplotlib", "transformers", "mlx_lm"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(HdccError, match=r"pip install .*torch.*matplotlib"):
        hdcc("eval", "--html", tmp_path / "page.html", model=tmp_path / "no model")


def test_sizes_have_three_figures():
    sizes = {0: "0 B", 999: "999 B", 108_632: "109 kB", 999_999: "1 MB", 54 * 10**9: "54 GB"}
    assert {count: plots.size(count) for count in sizes} == sizes
