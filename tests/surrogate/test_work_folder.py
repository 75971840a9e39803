import tempfile

from hdcc.surrogate.work_folder import LOCK, SCRATCH, scratch


def test_a_killed_runs_scratch_folder_is_removed_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (killed := tmp_path / f"{SCRATCH}killed").mkdir()
    (killed / LOCK).touch()
    with scratch() as first, scratch() as second:
        assert set(tmp_path.iterdir()) == {first, second}
    assert not list(tmp_path.iterdir())
