"""A saved model has all that its checkpoint had, says what it is, and holds nothing private."""

import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import transformers
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_host, load_model, save_model
from hdcc.surrogate.patching import check_saveable, load_tokenizer, written_files
from safetensors.numpy import load_file, save_file

COMPANIONS = ["LICENSE", "preprocessor_config.json", "projector.safetensors", "assets/logo.png"]
PRIVATE = ["trainer_state.json", "checkpoint-5/a.txt", ".git/HEAD", "train.jsonl", "book.txt"]
PRIVATE += ["cache/0123.states"]
COPIES = ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth"]


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_companions_go_along_and_nothing_private_does(tiny_folder, host_name, program, tmp_path):
    source = shutil.copytree(tiny_folder("llama", host_name), tmp_path / "secret-place/model")
    for name in COMPANIONS + PRIVATE + COPIES:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    (source / "README.md").write_text("---\nlicense: apache-2.0\ntags:\n- a\n---\nThe original.")
    host = load_host(str(source), host_name)
    first, second = source / "small", tmp_path / "again"
    save_model(
        attach(host.model, program()), first, host.tokenizer, leave_out=[source / "book.txt"]
    )
    save_model(load_model(first), second)
    for folder in (first, second):
        assert names_in(folder) >= {*COMPANIONS, *names_in(tiny_folder()) - {"model.safetensors"}}
        assert not names_in(folder) & {*PRIVATE, *COPIES, "carried.safetensors"}
        assert (folder / "README.original.md").read_text().endswith("The original.")
        readme = (folder / "README.md").read_text()
        assert all(part in readme for part in ("license: apache-2.0\n", "blocks 2-3", "load_model"))
        files = [folder / name for name in names_in(folder)]
        assert not [path.name for path in files if b"secret-place" in path.read_bytes()]
        assert len({path.stat().st_mode for path in files}) == 1
        assert load_tokenizer(folder).encode("a") == [1, 97]


def test_tensors_that_the_host_does_not_load_go_along(tiny_folder, host_name, program, tmp_path):
    source = shutil.copytree(tiny_folder("qwen3_5", host_name), tmp_path / "model")
    extra = {"mtp.layers.0.fc.weight": np.arange(6.0, dtype=np.float32)}
    save_file(
        load_file(source / "model.safetensors") | extra,
        source / "model.safetensors",
        {"format": "pt"},
    )
    save_model(attach(load_host(str(source), host_name).model, program()), tmp_path / "first")
    save_model(load_model(tmp_path / "first"), tmp_path / "second")
    for name in ("first", "second"):
        np.testing.assert_equal(load_file(tmp_path / name / "carried.safetensors"), extra)


def test_a_vision_tower_is_kept(tiny_folder, host_name, program, tmp_path):
    text = transformers.AutoConfig.from_pretrained(tiny_folder("qwen3_5")).to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    source = shutil.copytree(tiny_folder("qwen3_5"), tmp_path / "model")
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(source)

    def tower(folder):
        files = map(load_file, folder.glob("*.safetensors"))
        return {key: value for file in files for key, value in file.items() if "visual" in key}

    host = load_host(str(source), host_name, fast=True)
    check_saveable(host)
    model = load_host(str(source), host_name).model
    save_model(attach(model, program()), tmp_path / "small")
    assert tower(source)
    np.testing.assert_equal(tower(tmp_path / "small"), tower(source))
    assert "vision_config" in json.loads((tmp_path / "small/config.json").read_text())
    if host_name == "transformers":
        assert load_model(tmp_path / "small").model.visual
        text_only = transformers.AutoModelForCausalLM.from_pretrained(source)
        save_model(attach(text_only, program()), tmp_path / "text")
        np.testing.assert_equal(load_file(tmp_path / "text/carried.safetensors"), tower(source))


def test_a_folder_knows_which_files_hdcc_wrote(tiny, drive, program, tokens, tmp_path):
    driver, folder = tiny(), tmp_path / "small"
    save_model(attach(driver.model, program()), folder)
    own = {folder / name for name in names_in(folder)} - {folder / "README.md"}
    for path in (folder / "README.md", folder / "notes.txt", folder / "meshes/0-1.hdc"):
        path.write_text("mine")
    record = json.loads((folder / "hdcc.json").read_text())
    (tmp_path / "outside.safetensors").touch()
    record["files"]["../outside.safetensors"] = "0 bytes"
    (folder / "hdcc.json").write_text(json.dumps(record))
    assert set(written_files(folder)) == own

    first_release = {key: record[key] for key in ("format", "host", "model", "extras", "meshes")}
    (folder / "hdcc.json").write_text(json.dumps(first_release))
    assert set(written_files(folder)) == own
    assert np.array_equal(drive(load_model(folder)).logits(tokens), driver.logits(tokens))


def test_a_write_that_fails_is_named_and_leaves_nothing(tiny, host_name, program, tmp_path):
    model, limits = (
        attach(tiny(host=host_name).model, program()),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(HdccError, match=r"cannot save to .*small: .*(too large|write)"):
            save_model(model, tmp_path / "small")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_save_pretrained_spares_the_original(tiny_folder, program, tmp_path):
    source = shutil.copytree(tiny_folder(), tmp_path / "model")
    model = attach(transformers.AutoModelForCausalLM.from_pretrained(source), program())
    with pytest.raises(HdccError, match="holds the weights of another model"):
        model.save_pretrained(source)
    assert names_in(source) == names_in(tiny_folder())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_full_disk_is_named(tiny, program, tmp_path):
    (tmp_path / "generation_config.json").symlink_to("/dev/full")
    with pytest.raises(HdccError, match="the disk is full"):
        attach(tiny().model, program()).save_pretrained(tmp_path)


def test_no_credential_is_saved(tiny_folder, host_name, program, tmp_path):
    source = shutil.copytree(tiny_folder("llama", host_name), tmp_path / "model")
    key = "hf_" + "MadeUp" * 6
    settings = {
        "use_auth_token": "MadeUp-one",
        "token": "MadeUp-two",
        "hf_token": "MadeUp",
        "hub": {"api_key": "MadeUp"},
    }
    (source / "processor_config.json").write_text("{}")
    for path in source.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    for name in ("token", "hf_token.txt", "keys/server.pem", "prod.env"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("MadeUp-three")
    (source / "upload.py").write_text(f"login({key!r})")
    host = load_host(str(source), host_name)
    save_model(attach(host.model, program()), saved := tmp_path / "small", host.tokenizer)
    assert [name for name in names_in(saved) if b"MadeUp" in (saved / name).read_bytes()] == []
    assert (saved / "upload.py").read_text().startswith("login('<redacted")
    assert load_tokenizer(saved).encode("a</s>") == [1, 97, 2]
    assert set(written_files(saved)) == {saved / name for name in names_in(saved)}


def test_the_draft_of_a_killed_save_goes_with_the_next(tiny_host, program, tmp_path):
    (tmp_path / "small.partial/draft").mkdir(parents=True)
    for name in ("hdcc.lock", "draft/model.hdcc.safetensors"):
        (tmp_path / "small.partial" / name).touch()
    save_model(attach(tiny_host().model, program()), tmp_path / "small")
    assert [path.name for path in tmp_path.iterdir()] == ["small"]


def test_save_pretrained_leaves_no_part_of_another_result(tiny_host, program, tmp_path):
    attach(tiny_host().model, program(0, 1)).save_pretrained(tmp_path)
    model = attach(tiny_host().model, program(2, 3))
    model.save_pretrained(tmp_path)
    assert names_in(tmp_path / "meshes") == {"2-3.hdc"}
    (tmp_path / "report.json").write_text("{}")
    with pytest.raises(HdccError, match="holds a result of compress"):
        model.save_pretrained(tmp_path)
