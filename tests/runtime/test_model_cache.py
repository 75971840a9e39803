"""`load` takes the name of a repository that holds a compiled file."""

import errno
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hdcc.runtime import HdccError, Model, Program, load
from hdcc.runtime.model_cache import cached_models, located, remove
from huggingface_hub import constants


@pytest.fixture
def publish(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files, branch="main"):
        (folder := hub.models / "ready" / branch).mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)

    return write


def test_a_compiled_file_is_fetched_once_and_again_only_when_it_changes(
    hub, publish, compiled_model, causal
):
    publish({"tiny.hdc": compiled_model.read_bytes(), "notes.txt": b"first"})
    with ThreadPoolExecutor() as threads:
        models = list(threads.map(load, ["team/ready", "team/ready@main"] * 2))
    assert {model.data for model in models} == {compiled_model.read_bytes()}
    publish({"notes.txt": b"second"})
    assert isinstance(load("team/ready"), Model)
    assert hub.sent == ["tiny.hdc"]

    publish({"tiny.hdc": causal})
    assert isinstance(load("team/ready"), Program)
    [path] = cached_models().values()
    assert list(path.parent.iterdir()) == [path]
    assert models[0]([1, 2]).tobytes() == load(compiled_model)([1, 2]).tobytes()


def test_what_was_fetched_opens_offline_until_it_is_removed(publish, causal, monkeypatch):
    publish({"mesh.hdc": causal})
    path = located("team/ready")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert located("team/ready") == path
    assert not path.parents[1].stat().st_mode & 0o077
    remove("team/ready@main")
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE is set") as refused:
        load("team/ready")
    assert refused.value.errno == errno.ENOENT
    assert cached_models() == {}


def test_a_name_may_choose_a_revision_and_a_file(publish):
    publish({"4.hdc": b"four", "8.hdc": b"eight"})
    publish({"4.hdc": b"older", "model.hdc": b"usual"}, branch="v1")
    names = "team/ready:4.hdc", "team/ready@v1:4.hdc", "team/ready@v1"
    assert [located(name).read_bytes() for name in names] == [b"four", b"older", b"usual"]
    assert set(cached_models()) == set(names)
    for name, message in [
        ("team/ready", r"name one of them: team/ready:4\.hdc, team/ready:8\.hdc"),
        ("team/ready:5.hdc", r"has no compiled file 5\.hdc\. It has 4\.hdc, 8\.hdc"),
        ("team/ready@v2", "has no revision v2"),
        ("team/absent", "check the name"),
        ("team/tiny", "hdcc compile team/tiny -o model.hdc"),
    ]:
        with pytest.raises(HdccError, match=message):
            load(name)


def test_a_fetch_that_fails_keeps_the_older_file_and_leaves_nothing(hub, publish):
    publish({"model.hdc": b"older"})
    older = located("team/ready")
    publish({"model.hdc": b"newer"})
    hub.gated = True
    for name in "team/ready", "team/ready:model.hdc":
        with pytest.raises(HdccError, match="is gated"):
            located(name)
    assert cached_models() == {"team/ready": older}
    assert list(older.parent.iterdir()) == [older]


def test_a_file_that_is_being_made_is_not_removed(hub):
    def compile_into(repository, revision, path):
        with pytest.raises(HdccError, match="another process is fetching or compiling team/tiny"):
            remove(repository)
        path.write_bytes(b"compiled")

    assert located("team/tiny", compile_into).read_bytes() == b"compiled"


@pytest.mark.parametrize(
    "path",
    ["models/typo", "team/ready.hdc", "./team/ready", "team/ready/a", "ready", Path("team/ready")],
)
def test_a_mistyped_path_is_never_sent_to_the_hub(hub, publish, causal, path):
    publish({"mesh.hdc": causal})
    assert hub.models.samefile("models")
    with pytest.raises(FileNotFoundError, match="No such file"):
        load(path)
    assert not hub.asked


def test_a_revision_marks_a_name_whose_owner_is_also_a_folder(publish):
    publish({"model.hdc": b"published"})
    Path("team").mkdir()
    assert located("team/ready") == Path("team/ready")
    assert located("team/ready@main").read_bytes() == b"published"
