"""Writing a file loses nothing, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys

import pytest
from hdcc.runtime import HdccError, load
from hdcc.runtime.files import ARRAY, MANIFEST, check_output, replacing


@pytest.fixture
def result(tmp_path):
    (tmp_path / "meshes").mkdir()
    for name in "rows.npy", "mine.npy":
        (tmp_path / name).write_bytes(b"\x93NUMPY")
    (tmp_path / MANIFEST).write_text(json.dumps({"files": {"rows.npy": "0"}}))
    return tmp_path


@pytest.mark.parametrize("name", ["rows.npy", "model.hdc", "meshes/9-9.hdc", "meshes/new.npz"])
def test_no_output_replaces_or_adds_to_part_of_a_result(result, name, tmp_path_factory):
    (link := tmp_path_factory.mktemp("elsewhere") / "link").symlink_to(result / name)
    for path in result / name, link:
        with pytest.raises(HdccError, match="part of a saved model"):
            check_output(path, ARRAY)


def test_a_users_own_files_may_be_written_in_a_result(result):
    for name in "mine.npy", "new.npy":
        with replacing(result / name, ARRAY) as file:
            file.write(b"new")
        assert (result / name).read_bytes() == b"new"


def test_saving_from_python_spares_a_result_too(result, causal, compiled_model):
    for source, name in (causal, "meshes/9-9.hdc"), (compiled_model, "model.hdc"):
        with pytest.raises(HdccError, match="would become part of a saved model"):
            load(source).save(result / name)


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_file_is_replaced_whole_and_keeps_its_mode(tmp_path, monkeypatch, unnamed):
    if not unnamed:
        monkeypatch.setattr("hdcc.runtime.files.OPEN_FILES", tmp_path / "absent")
    (path := tmp_path / "a").write_bytes(b"old")
    path.chmod(0o600)
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    with replacing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_writer_leaves_no_draft(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("this file system has no unnamed files")
    code = """if True:
        import os, sys
        from hdcc.runtime.files import replacing
        with replacing(sys.argv[1]) as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), 9)
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "a"], check=False)
    assert done.returncode == -signal.SIGKILL and not list(tmp_path.iterdir())
