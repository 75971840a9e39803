"""A model that was opened before is mapped from the cache, and nothing there can change a bit."""

import gc
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hdcc.runtime import ArtifactError, HdccError, kernel_sets, load, load_whole
from hdcc.runtime.fast import weight_cache

from ..csrc.hostile_models import crafted_models
from ..random_models import random_model, with_random_draft

IDS = np.arange(70) % 7
MAPS = Path("/proc/self/maps")
pytestmark = pytest.mark.skipif(not MAPS.exists(), reason="needs Linux")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HDCC_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    return tmp_path / "weights"


@pytest.fixture
def stored(tmp_path):
    def store(data, name="model.hdc"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return store


def entries(cache):
    return sorted(cache.glob("*.packed"))


def is_mapped(entry):
    return str(entry) in MAPS.read_text()


def logits(model):
    return model(IDS[: model.context] % model.vocabulary).tobytes()


def flip(path, at):
    with path.open("r+b") as file:
        file.seek(at)
        byte = file.read(1)[0]
        file.seek(at)
        file.write(bytes([byte ^ 4]))


@pytest.mark.parametrize("isa", kernel_sets())
def test_mapped_models_give_the_same_logits_and_proofs(stored, cache, isa):
    for seed in range(24):
        data = random_model(seed, mesh=seed % 2)
        path, read = stored(data), load(data, isa=isa)
        first, [entry] = load(path, isa=isa), entries(cache)
        written = entry.stat().st_mtime_ns
        again = load(path, isa=isa)
        assert is_mapped(entry) and entry.stat().st_mtime_ns == written
        assert logits(first) == logits(again) == logits(read)
        assert again.proofs(1) == read.proofs(1) and again.isa == isa


def test_copies_and_drafted_files_share_one_entry_that_is_packed_once(stored, cache):
    data = with_random_draft(random_model(0))
    paths = stored(data), stored(random_model(0), "plain.hdc")
    with ThreadPoolExecutor() as threads:
        models = list(threads.map(load, paths * 2))
    assert len(entries(cache)) == 1 and f"{entries(cache)[0]} (deleted)" not in MAPS.read_text()
    assert [bool(model.file.draft) for model in models] == [True, False] * 2
    assert list(models[0].generate([1, 2], 20)) == list(load(data).generate([1, 2], 20))


def test_a_damaged_entry_is_packed_again(stored, cache):
    path = stored(random_model(0))
    expected, [entry] = logits(load(path)), entries(cache)
    size = entry.stat().st_size
    for at in range(0, size, size // 23):
        flip(entry, at)
        damaged = entry.read_bytes()
        assert logits(load(path)) == expected and entry.read_bytes() != damaged
    for kept in 0, 100, size - 64:
        os.truncate(entry, kept)
        assert logits(load(path)) == expected and entry.stat().st_size == size
    entry.with_suffix(".json").write_text('{"a": ')
    assert logits(load(path)) == expected


def test_damage_to_a_file_is_seen_though_its_weights_are_cached(stored):
    path = stored(random_model(0))
    load(path)
    before = path.stat()
    for at in *range(40, before.st_size, before.st_size // 17), before.st_size - 1:
        flip(path, at)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(ArtifactError):
            load(path)
        flip(path, at)


def test_crafted_files_get_the_same_refusal_and_leave_nothing(stored, cache):
    for data in (data for _, status, data in crafted_models() if status):
        messages = []
        for mapped in False, True:
            with pytest.raises(HdccError) as refused:
                load_whole(stored(data), mapped=mapped)
            messages.append(str(refused.value))
        assert messages[0] == messages[1]
    weight_cache.remove_unused()
    assert not entries(cache)


def test_an_open_model_outlives_its_file_and_the_cache(stored, cache):
    path = stored(random_model(0))
    stream, expected = load(path).stream(), logits(load(path, mapped=False))
    stored(random_model(2))
    shutil.rmtree(cache)
    assert stream(IDS).tobytes() == expected
    assert logits(load(path)) == logits(load(random_model(2)))


def test_the_cache_keeps_within_its_budget_and_drops_what_is_longest_unused(
    stored, cache, monkeypatch
):
    paths, made = [stored(random_model(seed), f"{seed}.hdc") for seed in (0, 2, 4)], []
    for path in paths[:2]:
        load(path)
        made += set(entries(cache)) - set(made)
    os.utime(made[1].with_suffix(".json"), (0, 0))
    budget = made[0].stat().st_size + made[1].stat().st_size + paths[2].stat().st_size
    monkeypatch.setattr(weight_cache, "_budget", lambda: budget)
    load(paths[2])
    assert [entry.exists() for entry in made] == [True, False] and len(entries(cache)) == 2
    paths[0].unlink()
    weight_cache.remove_unused()
    assert not made[0].exists() and len(entries(cache)) == 1


def test_the_cache_can_be_switched_off(stored, cache, monkeypatch):
    path = stored(random_model(0))
    load(path, mapped=False)
    monkeypatch.setenv("HDCC_WEIGHT_CACHE_MB", "0")
    load(path)
    assert not cache.exists()
    monkeypatch.setenv("HDCC_WEIGHT_CACHE_MB", "2GB")
    with pytest.raises(HdccError, match="give a whole number"):
        load(path)


@pytest.mark.parametrize(("system", "count"), [("nfs4", 0), ("ext4", 1)])
def test_nothing_is_mapped_from_a_network(stored, cache, monkeypatch, system, count):
    path = stored(random_model(0))
    device = f"{os.major(path.stat().st_dev)}:{os.minor(path.stat().st_dev)}"
    mounts = stored(f"37 36 {device} / /home rw shared:9 - {system} disk rw\n".encode(), "mounts")
    monkeypatch.setattr("hdcc.runtime.cache_folder.MOUNTS", mounts)
    assert logits(load(path)) == logits(load(path, mapped=False))
    assert len(entries(cache)) == count


def test_a_write_that_fails_leaves_nothing_and_the_model_opens(stored, cache):
    path, limits = stored(random_model(0)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        model = load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert logits(model) == logits(load(path, mapped=False))
    assert {file.name for file in cache.iterdir()} <= {"lock"}


def test_nothing_is_mapped_that_another_account_could_have_written(stored, cache, monkeypatch):
    path = stored(random_model(0))
    expected, [entry] = logits(load(path)), entries(cache)
    assert (cache.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)

    def assert_it_is_read():
        model = load(path)
        assert not is_mapped(entry) and logits(model) == expected

    gc.collect()
    cache.chmod(0o770)
    assert_it_is_read()
    cache.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert_it_is_read()
    entry.chmod(0o666)
    assert logits(load(path)) == expected and entry.stat().st_mode & 0o777 == 0o600
