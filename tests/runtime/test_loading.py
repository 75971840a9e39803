"""What `load` says of things that are not artifacts, and how many threads it takes."""

import os
from pathlib import Path

import pytest
from hdcc.runtime import HdccError, load
from hdcc.runtime.loading import usable_cores


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("gpt2", "hdcc compile gpt2 -o model.hdc"),
        ("my model", "hdcc compile 'my model' -o model.hdc"),
        ("my model/model.safetensors", "hdcc compile 'my model' -o model.hdc"),
        ("sha256-1f", "is a GGUF file"),
    ],
)
def test_something_to_compile_first_is_named_as_that(tmp_path, monkeypatch, given, advice):
    monkeypatch.chdir(tmp_path)
    Path("my model").mkdir()
    for name in "my model/config.json", "my model/model.safetensors":
        Path(name).write_text("{}")
    Path("sha256-1f").write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(HdccError, match=advice):
        load(given)


def test_a_missing_file_is_an_os_error_with_no_word_of_the_hub():
    with pytest.raises(FileNotFoundError, match=r"No such file or directory: 'a/absent\.hdc'$"):
        load("a/absent.hdc")


V1 = {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "root", "files", "cores"),
    [
        ("0::/", "/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/a/b", "/", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "max 100000\n"}, 3),
        ("0::/a/b", "/", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "1000 100000\n"}, 1),
        ("0::/a", "/", {"other/cpu.max": "100000 100000\n"}, 12),
        ("3:cpu,cpuacct:/docker/1f", "/docker/1f", V1, 3),
        ("3:cpu:/a\n2:cpuset:/b", "/", {f"a/{name}": text for name, text in V1.items()}, 3),
        ("3:cpu:/", "/", V1 | {"cpu.cfs_quota_us": "-1\n"}, 12),
    ],
)
def test_the_default_threads_keep_within_every_cgroups_quota(
    tmp_path, monkeypatch, group, root, files, cores
):
    system = "cgroup2" if group.startswith("0:") else "cgroup"
    mount = f"37 36 0:33 {root} {tmp_path} rw shared:9 - {system} cgroup rw\n"
    for name, text in (files | {"cgroup": group, "mountinfo": mount}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("hdcc.runtime.cores.PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    assert usable_cores() == cores
