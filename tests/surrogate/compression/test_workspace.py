"""Replacing an earlier result, with no fitting: the new result is a copy with other bytes."""

import json
import os
import shutil
import stat
from contextlib import closing
from pathlib import Path

import pytest
from hdcc.runtime import HdccError
from hdcc.surrogate.compression.workspace import Workspace
from hdcc.surrogate.patching import written_files

MINE = {"notes.txt": "Mine.", ".git/HEAD": "ref: main", "meshes/mine.hdc": "Mine too."}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def add(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def earlier(finished, tmp_path):
    folder = shutil.copytree(finished()[0], tmp_path / "small")
    add(folder, MINE)
    return folder


@pytest.fixture
def overwrite(finished):
    """Replaces a result by one that has no `floating/`, and another report."""

    def run(folder):
        with closing(Workspace(folder, overwrite=True)) as work:
            work.open([])
            shutil.copytree(finished()[0], work.draft, ignore=shutil.ignore_patterns("floating"))
            (work.draft / "report.html").write_text("New.")
            work.publish()

    return run


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_only_what_hdcc_wrote_is_replaced(earlier, overwrite, lists_its_files):
    if not lists_its_files:
        manifest = json.loads((earlier / "hdcc.json").read_text())
        del manifest["files"]
        (earlier / "hdcc.json").write_text(json.dumps(manifest))
        (earlier / "README.md").unlink()
    inode = earlier.stat().st_ino
    overwrite(earlier)
    assert earlier.stat().st_ino == inode and os.listdir(earlier.parent) == ["small"]  # noqa: PTH208
    assert (earlier / "report.html").read_text() == "New." and not (earlier / "floating").exists()
    own = {path.relative_to(earlier).as_posix() for path in written_files(earlier)}
    assert {k: v.decode() for k, v in contents(earlier).items() if k not in own} == MINE


def test_edited_files_outlive_any_number_of_new_results(earlier, overwrite, finished):
    add(earlier, {"README.md": "My card.", "config.json": "{}"})
    for _ in range(2):
        overwrite(earlier)
        now, new = contents(earlier), contents(finished()[0])
        assert (now["README.md"], now["config.json.kept-1"]) == (b"My card.", b"{}")
        assert (now["README.hdcc.md"], now["config.json"]) == (new["README.md"], new["config.json"])
        assert "config.json.kept-2" not in now


@pytest.mark.parametrize(("step", "calls"), [("unlink", 3), ("rename", 2), ("rename", 6)])
def test_a_death_while_files_move_loses_nothing(earlier, overwrite, monkeypatch, step, calls):
    expected = shutil.copytree(earlier, earlier.with_name("undisturbed"))
    overwrite(expected)
    real, left = getattr(Path, step), [calls]

    def dying(path, *arguments, **options):
        left[0] -= path.is_relative_to(earlier) or path.parent.name == "ready"
        if not left[0]:
            raise KeyboardInterrupt
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, step, dying)
        overwrite(earlier)
    assert contents(earlier) != contents(expected)
    with closing(Workspace(earlier, False)) as work, pytest.raises(HdccError, match="--overwrite"):
        work.open([])
    assert contents(earlier) == contents(expected) and not work.folder.exists()


def test_unfinished_work_is_private_and_announced(tmp_path, capsys):
    with closing(Workspace(tmp_path / "small", False)) as work:
        work.open([])
        add(work.folder, {"cache/some.states": "Activations."})
    assert stat.S_IMODE(work.folder.stat().st_mode) == 0o700
    assert "*" in (work.folder / ".gitignore").read_text().split()
    assert "Do not publish it" in capsys.readouterr().err
