import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hdcc.compiler import compile_mesh, read_mesh
from hdcc.runtime import HdccError, load
from hdcc.surrogate import Protocol, evaluate, host_of, load_host, load_model, read_articles
from hdcc.surrogate.compression import Request, building, compress, patched
from hdcc.surrogate.compression.limit import most_within
from hdcc.surrogate.compression.workspace import Workspace
from hdcc.surrogate.patching import attached, load_tokenizer
from hdcc.surrogate.text.passages import draw_passages
from hdcc.tools.cli.app import build
from safetensors import safe_open
from typer.testing import CliRunner


@pytest.fixture(autouse=True)
def pages_only_where_they_are_read(finished, request, monkeypatch):
    """Drawing a page takes as long as the rest of a tiny run."""
    if "host_name" not in request.fixturenames:
        finished()
        monkeypatch.setattr("hdcc.surrogate.report.write_report", lambda *_: None)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_is_the_model_that_was_scored(finished, job, tiny_text, host_name):
    folder, report = finished(host_name)
    assert [path.name for path in folder.parent.iterdir()] == ["small"]
    assert json.loads((folder / "report.json").read_text()) == report
    assert report["windows"][0]["sha256"] in (folder / "report.html").read_text()
    for entry in report["windows"]:
        assert (
            compile_mesh(folder / entry["mesh"]).data == (folder / entry["artifact"]).read_bytes()
        )
        assert entry["bytes"] <= 2 * 64 * 64 * (entry["blocks"][1] - entry["blocks"][0] + 1)

    model = load_model(folder)
    assert [window[:2] for window in attached(model)] == [(1, 2), (4, 4)]
    native = load_host(job(host_name, replace=1).model, host_name)
    drawn = report["evaluation"]["text"]["manifest"]
    held_out = [article for article in read_articles(tiny_text) if article.sha256 in drawn]
    tokens = draw_passages(native, held_out, 6, 16).tokens
    small = host_of(model, load_tokenizer(folder))
    logits = [host.numpy(host._forward(tokens)) for host in (native, small)]
    logs = [native.log_softmax(native.array(each)) for each in logits]
    kl = native.numpy(native.divergence(*logs))[:, 8:].mean()
    results = report["evaluation"]["results"]
    assert results["joint"]["kl"] == pytest.approx(kl, rel=1e-3)
    assert results["joint"]["kl"] < results["skip"]["kl"]


def test_a_later_window_is_fitted_on_what_the_earlier_one_produces(job, tmp_path, monkeypatch):
    calls, fit = [], building.fit
    monkeypatch.setattr(building, "fit", lambda *a: calls.append((a[1], fit(*a))) or calls[-1][1])
    asked = job(blocks=[(1, 1), (3, 3)])
    report = compress(asked, tmp_path / "small")
    (split, first), (_, second) = calls
    host = load_host(asked.model)
    run = host.start(split.samples.tokens)
    replaced = load(first.compiled.data)(host.numpy(run.run(run.embedded, 0, 1)))
    expected = host.numpy(run.run(host.array(replaced), 2, 3))
    np.testing.assert_allclose(second.mesh.samples, expected, atol=1e-2)
    assert not np.allclose(expected, host.numpy(run.run(run.embedded, 0, 3)), atol=0.1)
    assert report["tuning"]["steps"] == 3
    assert report["validation"][report["kept"]]["kl"] <= report["validation"]["fitted"]["kl"]


def test_held_out_articles_are_apart_and_decide_nothing(finished, job, tiny_text, tmp_path):
    _, report = finished()
    text = report["selection"]["text"]
    sets = [set(part["manifest"]) for part in (text["train"], text["validation"])]
    sets.append(set(report["evaluation"]["text"]["manifest"]))
    assert len(set().union(*sets)) == sum(map(len, sets)) == 24
    assert report["evaluation"]["text"]["held_out"]

    held = [article.text for article in read_articles(tiny_text) if article.sha256 in sets[2]]
    (other := tmp_path / "other.json").write_text(json.dumps([*held, "and some more words " * 9]))
    again = compress(job(fields={"held_out": other}, blocks=[(1, 2), (4, 4)]), tmp_path / "again")
    assert again["frozen"] == report["frozen"]
    assert again["evaluation"]["text"]["sha256"] != report["evaluation"]["text"]["sha256"]


def test_a_stopped_run_resumes_and_the_old_folder_stays_whole(finished, job, tmp_path, monkeypatch):
    def stop(*arguments, **options):
        raise KeyboardInterrupt

    def stopped_in(module, name):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(module, name, stop)
            compress(asked, folder, overwrite=True)
        assert contents(folder) == before

    source, whole = finished()
    folder, asked = shutil.copytree(source, tmp_path / "small"), job(blocks=[(1, 2), (4, 4)])
    before = contents(folder)
    stopped_in(building, "tune")
    monkeypatch.setattr(building, "fit", stop)
    stopped_in(patched, "evaluate")
    monkeypatch.setattr(building, "tune", stop)
    assert compress(asked, folder, overwrite=True)["frozen"] == whole["frozen"]
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_what_would_lose_data_or_fail_late_is_refused_at_once(finished, job, tiny_text, tmp_path):
    def refused(message, asked, folder="new", **options):
        before = contents(tmp_path)
        with pytest.raises(HdccError, match=message):
            compress(asked, tmp_path / folder, **options)
        assert contents(tmp_path) == before

    for name in ("mine", "taken.partial"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("Mine.")
    earlier = shutil.copytree(finished()[0], tmp_path / "earlier")
    inner = {"text": shutil.copy(tiny_text, earlier)}
    refused("is no result of compress", job(replace=1), "mine", overwrite=True)
    refused("is not a folder", job(replace=1), "mine/notes.txt")
    refused("holds something else", job(replace=1), "taken")
    refused("--overwrite replaces it", job(replace=1), "earlier")
    refused("is an input", job(fields=inner, replace=1), "earlier", overwrite=True)
    refused("cannot replace 7 blocks", job(replace=7))
    refused("no window 5-6", job(blocks=[(5, 6)]))
    refused("needs a budget of at least", job(replace=1, budget=100))
    refused("in --held-out too", job(fields={"held_out": tiny_text}, replace=1))
    short = {"held_out": tmp_path / "mine" / "notes.txt"}
    refused("fills a passage of 16 tokens", job(fields=short, replace=1))
    running = Workspace(tmp_path / "new", overwrite=False)
    running.open([])
    refused("another run is writing", job(replace=1))
    running.close()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"replace": 1, "max_kl": 0.1},
        {"replace": 0},
        {"max_kl": float("nan")},
        {"blocks": [(1, 2), (2, 3)]},
        {"replace": 1, "effort": 0},
    ],
)
def test_a_request_that_makes_no_sense_is_refused(fields):
    with pytest.raises(HdccError):
        Request(**fields)


@pytest.mark.parametrize("gain", [0.2, 0.7, 2.0])
@pytest.mark.parametrize("limit", [0.001, 0.1, 0.5, 100])
def test_the_limit_search_finds_the_most_blocks_with_few_builds(gain, limit):
    built = []

    def true_kl(count):
        return gain * 0.02 * count**1.3

    found = most_within(limit, 30, lambda n: 0.02 * n**1.3, lambda n: built.append(n) or true_kl(n))
    assert found == max(count for count in range(31) if true_kl(count) <= limit)
    assert len(built) == len(set(built)) <= 3
    assert found in (0, *built)


def test_a_kl_limit_keeps_the_largest_set_within_it(job, tmp_path):
    with pytest.raises(HdccError, match="no block stays within KL 1e-06"):
        compress(job(max_kl=1e-6), tmp_path / "small")
    assert not (tmp_path / "small").exists()
    report = compress(job(max_kl=0.06), tmp_path / "small")
    chosen = max((a for a in report["attempts"] if a["within"]), key=lambda a: a["replaced"])
    assert chosen["windows"] == [entry["blocks"] for entry in report["windows"]]
    assert report["validation"][report["kept"]]["kl_interval"][1] <= 0.06
    assert 1 <= chosen["replaced"] < 6


def test_every_block_can_go_and_the_weights_keep_their_type(job, tiny_folder, tmp_path):
    host = load_host(str(tiny_folder("gpt2")), dtype="bfloat16")
    for part in (host.model, host.tokenizer):
        part.save_pretrained(tmp_path / "half")
    asked = job(fields={"model": str(tmp_path / "half")}, blocks=[(0, 2), (3, 5)])
    report = compress(asked, tmp_path / "small")
    with safe_open(tmp_path / "small" / "model.hdcc.safetensors", "pt") as weights:
        tensors = {name: weights.get_tensor(name) for name in weights.keys()}  # noqa: SIM118
    assert not [name for name in tensors if ".h." in name]
    assert {tensor.element_size() for tensor in tensors.values()} == {2}
    added = sum(entry["bytes"] for entry in report["windows"])
    assert report["size"]["after"] == added + sum(tensor.nbytes for tensor in tensors.values())
    assert len(report["evaluation"]["results"]["joint"]["windows"]) == 1


def test_the_command_needs_only_a_model_a_count_and_a_folder(
    tiny_folder, tmp_path, host_name, monkeypatch
):
    def hdcc(*words):
        result = CliRunner().invoke(build(), list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    model, folder = tiny_folder("llama", host_name), tmp_path / "small"
    words = "compress", model, "--host", host_name, "--replace", 2, "-o", folder
    words += "--effort", 0.005, "--passages", 16, "--tokens", 16, "--held-out-passages", 4
    monkeypatch.setattr(Protocol, "of", partial(Protocol.of, long_tokens=32, speed=False))
    expected = json.loads(hdcc(*words, "--estimate", "--json").stdout)
    assert expected["seconds"] > 0 and expected["gate"] == {"kl": 0.05, "agreement": 0.95}
    assert "Gate: KL at most 0.3," in hdcc(*words, "--estimate", "--gate-kl", 0.3).stdout
    assert not list(tmp_path.iterdir())
    result = hdcc(*words)
    assert "GB of memory" in result.stderr.splitlines()[0]
    assert "that the model wrote" in result.stdout
    assert "Not checked" not in result.stdout
    assert sum(last - first + 1 for first, last, _ in attached(load_model(folder))) == 2
    assert hdcc("generate", folder, "Once", "--tokens", 3).stdout


def test_the_report_serves_as_a_manifest_for_fresh_text(finished, tiny_folder, tiny_text):
    folder, report = finished()
    meshes = [read_mesh(folder / entry["mesh"]) for entry in report["windows"]]
    with pytest.raises(HdccError, match="all 24 articles"):
        evaluate(str(tiny_folder()), *meshes, text=tiny_text, exclude=[folder / "report.json"])


def test_a_result_holds_none_of_the_text_and_no_path(finished, tiny_text, tmp_path_factory):
    folder, _ = finished()
    texts = [article.text for article in read_articles(tiny_text)]
    pieces = [text[at : at + 8] for text in texts for at in range(0, 192, 4)]
    secrets = [*pieces, *(",".join(map(str, piece.encode())) for piece in pieces)]
    secrets += [tmp_path_factory.getbasetemp().name, tiny_text.name]
    for path, data in contents(folder).items():
        held = b"".join(data.split())
        assert not [secret for secret in secrets if secret.encode() in held], path.name
    assert all(word in (folder / "README.md").read_text() for word in ("load_model", "report.html"))


def test_the_text_is_quoted_only_when_asked_and_the_readme_says_so(job, tiny_text, tmp_path):
    asked = job(blocks=[(2, 2)])
    asked = replace(asked, protocol=replace(asked.protocol, quote_text=True))
    report = compress(asked, tmp_path / "small")
    assert bytes(report["evaluation"]["positions"]["tokens"][0][1:]) in tiny_text.read_bytes()
    assert "holds parts of the text" in (tmp_path / "small" / "README.md").read_text()


def test_held_out_text_in_another_arrangement_is_not_fitted_on(job, tiny_text, tmp_path):
    articles = read_articles(tiny_text)
    (joined := tmp_path / "joined.txt").write_text("\n\n".join(a.text for a in articles[:12]))
    report = compress(job(fields={"held_out": joined}, blocks=[(2, 2)]), tmp_path / "small")
    text = report["selection"]["text"]
    fitted = {*text["train"]["manifest"], *text["validation"]["manifest"]}
    assert fitted and fitted <= {article.sha256 for article in articles[12:]}
    assert report["evaluation"]["text"]["held_out"]
