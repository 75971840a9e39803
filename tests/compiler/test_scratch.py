import tempfile

from hdcc.compiler.scratch import LOCK, PREFIX, scratch_folder


def test_a_killed_runs_scratch_folder_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (killed := tmp_path / f"{PREFIX}killed").mkdir()
    (killed / LOCK).touch()
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())
