"""Work kept on disk: in a folder that a later run resumes from, or in a file with no name."""

import numpy as np
import pytest
from hdcc.compiler.disk_cache import DiskCache, Folder, Scratch
from hdcc.runtime import HdccError


@pytest.mark.parametrize("storage", [Folder, Scratch])
def test_entries_come_back_and_are_told_apart_by_their_origin(storage, tmp_path):
    cache, columns = DiskCache(storage(tmp_path)), np.arange(6.0).reshape(2, 3).T
    cache["some arrays"] = {"columns": columns, "count": 3, "flag": True, "absent": None}
    cache.write("bytes", b"0123456789")
    cache.write("bytes", b"abcdefghij")
    found = dict(cache["some arrays"])
    assert np.array_equal(found.pop("columns"), columns)
    assert found == {"count": 3, "flag": True}
    assert (cache.read("bytes", 7), cache.read("bytes", 2, 3)) == (b"hij", b"cde")
    assert "bytes" in cache and "bytes" not in cache.made_from(columns)
    assert len(list(tmp_path.iterdir())) == (2 if storage is Folder else 0)


def test_a_damaged_entry_is_made_again_and_never_read(tmp_path):
    DiskCache(Folder(tmp_path))["x"] = {"x": np.zeros(100)}
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(bytes(8), b"damaged!", 5))
    later = DiskCache(Folder(tmp_path))
    with pytest.raises(HdccError, match="missing or damaged"):
        later["x"]
    assert later.once("x", lambda: {"x": 1}) == {"x": 1}
