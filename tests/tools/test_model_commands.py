"""The commands on a whole model, as a user calls them."""

import json
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hdcc.runtime import Chat, kernel_sets, load
from hdcc.runtime.format.artifact import encode
from hdcc.runtime.format.model_file import encode_model
from hdcc.tools.cli.terminal import stream_text

from ..checkpoints import tiny_mesh

IDS = np.random.default_rng(0).integers(260, size=(2, 5))
ON_A_MODEL = [
    "generate {} Hello --tokens 2",
    "chat {} --tokens 2",
    "run {} ids.npy -o logits.npy",
    "verify {}",
    "trace {} few.npy -o trace --no-counts",
    "inspect {}",
    "bench {} --tokens 2",
    "export {} -o c",
]


@pytest.fixture(autouse=True)
def model(compiled_model, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
    monkeypatch.setattr("hdcc.runtime.loading.MOST_DEFAULT_THREADS", 1)
    (tmp_path / "llama").symlink_to(tiny_checkpoint)
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "few.npy", IDS[0, :3])
    return load(shutil.copy(compiled_model, tmp_path / "tiny.hdc"))


def report(done):
    assert not done.error, done.error
    return json.loads(done.out)


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def rewritten(model, /, **changes):
    stages = [model.file.stage(index) for index in range(len(model.file.listed))]
    about = model.provenance | changes, model.file.tokens
    Path("tiny.hdc").unlink()
    Path("tiny.hdc").write_bytes(encode_model(stages, model.vocabulary, model.context, *about))


def test_compiling_with_a_mesh_gives_the_file_of_the_library(hdcc, model):
    tiny_mesh((1, 1)).save("mesh.hdc")
    done = hdcc("compile llama --mesh mesh.hdc")
    assert "blocks 1-1: a mesh" in done.out and "and its meshes" in done.out
    assert Path("model.hdc").read_bytes() == model.data


def test_a_mesh_that_names_its_model_by_a_path_suits_a_folder_of_that_name(hdcc):
    fitted = load(tiny_mesh((1, 1)).data).artifact
    for name, refused in ("other", True), ("llama", False):
        Path("mesh.hdc").write_bytes(encode(replace(fitted, model=f"/home/someone/{name}")))
        assert bool(hdcc("compile llama --mesh mesh.hdc").error) == refused
    assert load("model.hdc").meshes == [(1, 1)]


@pytest.mark.parametrize(("weights", "operands"), [(4, 8), (12, 16)])
def test_the_options_of_a_compile_reach_the_file(hdcc, weights, operands):
    widths = f"--weight-bits {weights} --operand-bits {operands}"
    made = report(hdcc(f"compile llama -o own.hdc --name a/b --max-kl 9 {widths} --json"))
    listed = report(hdcc("inspect own.hdc --json"))
    assert (listed["model"], listed["sha256"], made["probes"]["max_kl"]) == (
        "a/b",
        made["sha256"],
        9,
    )
    block = next(stage for stage in listed["stages"] if stage["role"] == "block")
    assert ({*block["weight_bits"]}, {*block["operand_bits"]}) == ({weights}, {operands})


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ("", {}),
        ("--engine literal", {}),
        ("--threads 3 --temperature 2 --seed 5", {"temperature": 2, "seed": 5}),
        ("--temperature 2 --top-k 3", {"temperature": 2, "top_k": 3}),
        ("--temperature 2 --top-p 0.3", {"temperature": 2, "top_p": 0.3}),
    ],
)
def test_generate_samples_as_the_library_does(hdcc, model, options, sampling):
    expected = list(model.generate(model.encode("Héllo"), 9, **sampling))
    written = report(hdcc(f"generate tiny.hdc Héllo --tokens 9 --json {options}"))
    assert (written["tokens"], written["text"]) == (expected, model.decode(expected))


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Rhyme"}]])
def test_generate_answers_one_message(hdcc, model, system):
    prompt = model.encode_chat([*system, {"role": "user", "content": "Hi"}])
    options = "--system Rhyme" if system else "--chat"
    written = report(hdcc(f"generate tiny.hdc Hi --tokens 9 --json {options}"))
    assert written["tokens"] == list(model.generate(prompt, 9))


def test_generate_says_when_the_context_cut_it_short(hdcc):
    done = hdcc(f"generate tiny.hdc {'a' * 92} --json")
    assert len(report(done)["tokens"]) == 3 and "context of 96 tokens is full" in done.warned


def replies(model, capsys, messages, most, **options):
    chat = Chat(model, **options)
    for message in messages:
        stream_text("".join(chat.reply(message, most)) + "\n")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ("--engine literal", {}),
        ("--system Be --threads 2", {"system": "Be"}),
        (
            "--temperature 3 --top-k 9 --top-p 0.5 --seed 4",
            {"temperature": 3, "top_k": 9, "top_p": 0.5, "seed": 4},
        ),
        (
            "--temperature 2 --min-p 0.2 --repetition-penalty 3",
            {"temperature": 2, "min_p": 0.2, "repetition_penalty": 3},
        ),
        ("--presence-penalty 2 --stop a", {"presence_penalty": 2, "stop": ["a"]}),
    ],
)
def test_chat_answers_each_line_of_a_pipe(hdcc, model, capsys, options, given):
    done = hdcc(f"chat tiny.hdc --tokens 4 {options}", "\ufeffHi\r\n\n  \nné".encode())
    assert (done.error, done.out) == (0, replies(model, capsys, ["Hi", "né"], 4, **given))


def test_chat_takes_the_authors_sampling_and_the_templates_variables(hdcc, model, capsys):
    template = "{% if shout %}<turn>{% endif %}" + model.text.template
    rewritten(model, sampling={"temperature": 3, "top_k": 9}, chat_template=template)
    for options, given in [
        ("", {"temperature": 3, "top_k": 9}),
        ("--top-k 50", {"temperature": 3, "top_k": 50}),
        ("--temperature 0 --variable shout=false", {}),
    ]:
        written = hdcc(f"chat tiny.hdc --tokens 9 {options}", b"Hi").out
        assert written == replies(model, capsys, ["Hi"], 9, **given)
    shouted = hdcc("chat tiny.hdc --variable shout=true", b"a" * 99).error
    assert int(shouted.split()[1]) == 1 + int(hdcc("chat tiny.hdc", b"a" * 99).error.split()[1])


def test_a_chat_that_fills_the_context_ends_with_the_reason(hdcc, model, capsys):
    done = hdcc("chat tiny.hdc --tokens 4", b"Hi\n" + b"a" * 60)
    assert "do not fit in the model's context of 96" in done.error
    assert done.out.startswith(replies(model, capsys, ["Hi"], 4))


def test_at_a_terminal_a_refused_message_does_not_end_the_conversation(hdcc, model, capsys):
    done = hdcc("chat tiny.hdc --tokens 4", b"a" * 99 + b"\ncaf\xe9\nHi\n", terminal=True)
    assert not done.error and done.warned.count("that message is left out") == 2
    assert replies(model, capsys, ["Hi"], 4) in done.out


def test_a_reply_that_fills_the_context_ends_the_chat(hdcc):
    done = hdcc("chat tiny.hdc", b"a" * 72 + b"\nHi\n", terminal=True)
    assert "has filled the model's context of 96 tokens" in done.error


@pytest.mark.parametrize("given", [b"caf\xe9\n", "Hi\n".encode("utf-16")])
def test_a_chat_in_another_encoding_is_refused(hdcc, given):
    assert "not valid Unicode" in hdcc("chat tiny.hdc", given).error


@pytest.mark.parametrize("terminal", [True, False])
def test_ctrl_c_ends_a_reply_at_a_terminal_and_the_command_in_a_pipe(hdcc, monkeypatch, terminal):
    pieces = []

    def interrupted_once(piece):
        pieces.append(piece)
        if len(pieces) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr("hdcc.tools.cli.commands.chat.stream_text", interrupted_once)
    done = hdcc("chat tiny.hdc --tokens 4", b"Hi\nGo\n", terminal)
    assert (not done.error, len(pieces) > 1) == (terminal, terminal)


@pytest.mark.parametrize("options", ["", "--engine literal", "--threads 2"])
def test_run_writes_the_logits(hdcc, model, options):
    assert report(hdcc(f"run tiny.hdc ids.npy -o y.npy --json {options}"))["shape"] == [2, 5, 260]
    assert np.load("y.npy").tobytes() == model(IDS).tobytes()


def test_verify_takes_every_kernel_set_through_drawn_tokens_and_yours(hdcc, model):
    checked = report(hdcc("verify tiny.hdc --inputs ids.npy --export-inputs drawn.npy --json"))
    assert checked["agree"] and checked["known_answer_checked"]
    assert (checked["kernel_sets"], checked["tokens"]) == (kernel_sets(), 72 + IDS.size)
    assert np.load("drawn.npy").shape == (72,)
    rewritten(model, known_answer="0" * 64)
    wrong = hdcc("verify tiny.hdc")
    assert wrong.error == 1 and "does not give the known answer" in wrong.out


@pytest.mark.parametrize("name", ["theirs.npy", "theirs.f32"])
def test_verify_finds_one_wrong_bit_in_someones_logits(hdcc, model, name):
    logits, line = model(IDS), f"verify tiny.hdc --inputs ids.npy --outputs {name}"
    for flip, expected in (0, "every bit agrees"), (1, "sequence 1, token 3, channel 17"):
        logits.view(np.uint32)[1, 3, 17] ^= flip
        np.save("theirs.npy", logits)
        logits.tofile("theirs.f32")
        done = hdcc(line)
        assert done.error == flip and expected in done.out


@pytest.mark.parametrize(
    ("stage", "signal"),
    [("", "attend_weights"), ("--stage 3", "decay_state"), ("--stage 5", "project_sums")],
)
def test_a_trace_of_a_stage_verifies_until_it_is_changed(hdcc, stage, signal):
    signals = report(hdcc(f"trace tiny.hdc few.npy -o ours --no-counts --json {stage}"))["signals"]
    line = f"verify tiny.hdc --inputs few.npy --trace ours {stage}"
    assert "every bit agrees" in hdcc(line).out
    path = next(f"ours/{name}.npy" for name in signals if name.endswith(signal))
    words = np.load(path)
    words[2].flat[0] ^= 1
    np.save(path, words)
    assert f"{path}, token 2" in hdcc(line).out


def test_the_trace_of_the_head_ends_in_the_logits(hdcc, model):
    assert not hdcc("trace tiny.hdc few.npy -o head --stage 5").error
    assert np.load("head/output_float32.npy").tobytes() == model(IDS[0, :3]).tobytes()
    assert list(Path("head").glob("*_project_counts.hex"))


def test_inspect_lists_the_stages_and_the_operations_of_each(hdcc, model):
    listed = report(hdcc("inspect tiny.hdc --json"))
    roles = ["table", "entry", "block", "mesh", "block", "head"]
    assert [stage["role"] for stage in listed["stages"]] == roles
    assert [stage["blocks"] for stage in listed["stages"][2:5]] == [[0, 0], [1, 1], [2, 2]]
    assert model.digest in hdcc("inspect tiny.hdc").out
    for index, stage in enumerate(listed["stages"]):
        own = report(hdcc(f"inspect tiny.hdc --stage {index} --json"))
        assert (own["bytes"], len(own["operations"])) == (stage["bytes"], stage["operations"])
    assert "attend" in hdcc("inspect tiny.hdc --stage 2").out


@pytest.mark.parametrize(
    ("options", "sizes"), [("", [1, 64, 96]), ("--tokens 7 --threads 2 --inputs ids.npy", [7])]
)
def test_bench_times_calls_that_fit_the_context(hdcc, options, sizes):
    timed = report(hdcc(f"bench tiny.hdc --json {options}"))
    shapes = [(row["sequences"], row["tokens"]) for row in timed["timings"]]
    assert shapes == [*((1, size) for size in sizes), (16, 1)]
    assert timed["threads"] == 1 + bool(options)


@pytest.mark.parametrize("line", ON_A_MODEL)
def test_a_result_folder_stands_for_its_model(hdcc, line):
    Path("result").mkdir()
    Path("tiny.hdc").rename("result/model.hdc")
    done = hdcc(line.format("result"), b"Hi")
    assert not done.error and done.out


@pytest.mark.parametrize("line", ON_A_MODEL)
def test_a_damaged_model_or_record_is_one_message(hdcc, model, line):
    rewritten(model, windows=[3])
    assert "tiny.hdc: malformed: the record's `windows`" in hdcc(line.format("tiny.hdc")).error
    Path("tiny.hdc").write_bytes(model.data[:-1])
    assert "tiny.hdc: damaged" in hdcc(line.format("tiny.hdc")).error


def test_any_other_entry_of_a_record_gives_no_raw_error_and_no_escape(hdcc, model):
    trusted = {"model", "licence", "blocks", "windows", "meshes", "fingerprint", "fitting"}
    trusted.add("stop_tokens")  # which C checks
    for odd in "\x1b[2J", [["\x1b[2J"]], {"bos_token": 1, "\x1b[2J": []}:
        rewritten(model, **dict.fromkeys(model.provenance.keys() - trusted, odd), model="\x1b[2J")
        for line in ON_A_MODEL[:2]:
            assert "malformed: the record's" in hdcc(line.format("tiny.hdc"), b"Hi").error
        assert "\x1b" not in hdcc("inspect tiny.hdc").out
    assert "known answer" in hdcc("verify tiny.hdc").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile llama --inputs ids.npy", "--inputs is for a mesh"),
        ("compile a.npz --max-kl 1", "--max-kl is for a whole model"),
        ("compile llama --max-kl 0", "above zero"),
        ("compile llama --weight-bits 1", "2 to 16"),
        ("compile llama --operand-bits 12", "8 or 16"),
        ("compile llama --weight-bits 2 --max-kl 0.001 -o tiny.hdc", "the limit is 0.001"),
        ("compile llama --mesh tiny.hdc", "whole model"),
        ("compile llama --mesh absent.hdc", "absent.hdc"),
        ("compile llama -o ids.npy", "is not a compiled model"),
        ("compile llama -o /dev/full", "not a regular file"),
        ("compile tiny.hdc -o again.hdc", "is a compiled artifact"),
        ("compile .", "config.json"),
        ("generate absent.hdc Hi", "absent.hdc"),
        ("generate tiny.hdc ''", "the prompt is empty"),
        (f"generate tiny.hdc {'a' * 95}", "do not fit"),
        ("generate tiny.hdc Hi --temperature 1001", "the temperature is 0 to 1000"),
        ("generate tiny.hdc Hi --top-p 2", "top-p is 0 to 1"),
        (f"generate tiny.hdc Hi --seed {2**64}", "the seed is"),
        ("generate tiny.hdc Hi --engine slow", "fast"),
        ("generate tiny.hdc Hi --threads 0", "threads"),
        ("generate tiny.hdc Hi --host mlx", "--host is for a patched model"),
        ("generate tiny.hdc Hi --trust-remote-code", "is for a patched model"),
        ("generate llama Hi", "Run `hdcc compile llama -o model.hdc`"),
        ("chat llama", "Run `hdcc compile llama -o model.hdc`"),
        ("chat gpt2", "Run `hdcc compile gpt2 -o model.hdc`"),
        ("chat tiny.hdc --variable a", "NAME=VALUE"),
        ("chat tiny.hdc --top-p 2", "top-p is 0 to 1"),
        ("run tiny.hdc floats.npy -o y.npy", "floats.npy: token ids are integers"),
        ("run tiny.hdc unknown.npy -o y.npy", "token 1 has the id 260"),
        ("run tiny.hdc none.npy -o y.npy", "empty"),
        ("run tiny.hdc long.npy -o y.npy", "do not fit"),
        ("run tiny.hdc cube.npy -o y.npy", "shape [2, 2, 2]"),
        ("run tiny.hdc ids.npy -o y.npy --q24", "--q24 is for a mesh"),
        ("run tiny.hdc ids.npy -o ids.npy", "also an input"),
        ("run tiny.hdc ids.npy -o /dev/full", "not a regular file"),
        ("verify tiny.hdc --q24", "--q24 is for a mesh"),
        ("verify tiny.hdc --stage 2", "goes with --trace"),
        ("verify tiny.hdc --inputs none.npy", "empty"),
        ("verify tiny.hdc --inputs ids.npy --outputs floats.npy", "expected float32 [2, 5, 260]"),
        ("verify tiny.hdc --export-inputs tiny.hdc", "also an input"),
        ("trace tiny.hdc ids.npy -o t", "one sequence"),
        ("trace tiny.hdc none.npy -o t", "empty"),
        ("trace tiny.hdc few.npy -o t --stage 0", "are 1 to 5, not 0"),
        ("trace tiny.hdc few.npy -o /dev/full", "not a folder"),
        ("inspect tiny.hdc --stage -1", "the stages are 0 to 5"),
        ("bench tiny.hdc --tokens 97", "do not fit"),
        ("bench tiny.hdc --inputs none.npy", "holds no tokens"),
        ("export tiny.hdc -o /dev/full", "not a folder"),
        ("export tiny.hdc -o c --name 1", "the name must be"),
    ],
)
def test_an_error_is_one_message_and_changes_no_file(hdcc, line, message):
    arrays = {"floats": np.ones(3, np.float32), "unknown": [0, 260], "none": np.zeros(0, int)}
    for name, array in (arrays | {"long": [0] * 97, "cube": np.ones((2, 2, 2), int)}).items():
        np.save(name, array)
    before = files()
    failed = hdcc(line)
    assert message in failed.error and not failed.out
    assert files() == before


@pytest.mark.parametrize(
    "line", ["compile llama", *(line for line in ON_A_MODEL if " -o " in line)]
)
def test_with_no_room_to_write_the_earlier_output_stays(hdcc, line):
    shutil.copy("tiny.hdc", "model.hdc")
    assert line.startswith("compile") or not hdcc(line.format("tiny.hdc")).error
    before, limits = files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        failed = hdcc(line.format("tiny.hdc"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in failed.error and files() == before


def test_an_export_replaces_another_model_only_by_force(hdcc, model):
    Path("mine").mkdir()
    shutil.copy("tiny.hdc", "mine/model.hdc")
    rewritten(model, model="another")
    assert "model.hdc exists" in hdcc("export tiny.hdc -o mine").error
    assert [path.read_bytes() for path in Path("mine").iterdir()] == [model.data]
    assert not hdcc("export mine -o mine").error
    assert "model.hdc exists" in hdcc("export tiny.hdc -o mine").error
    assert not hdcc("export tiny.hdc -o mine --force").error
    assert load("mine").name == "another"
    assert "--force" in hdcc("export tiny.hdc -o mine --name other").error
    assert report(hdcc("export tiny.hdc -o mine --name other --force --json"))["name"] == "other"


def test_an_export_spares_a_users_own_text_tables(hdcc):
    Path("text_tables.h").write_text("/* mine */")
    before = files()
    assert "text_tables.h exists" in hdcc("export tiny.hdc -o . --name own").error
    assert files() == before


@pytest.mark.parametrize(
    "line",
    [
        "compile llama -o small/model.hdc",
        "export tiny.hdc -o small --force",
        "export tiny.hdc -o small/meshes",
        "run tiny.hdc ids.npy -o small/meshes/y.npy",
    ],
)
def test_no_command_changes_part_of_a_result(hdcc, model, line):
    Path("small/meshes").mkdir(parents=True)
    Path("small/hdcc.json").write_text("{}")
    shutil.copy("tiny.hdc", "small/model.hdc")
    rewritten(model, model="another")
    before = files()
    assert "part of a saved model" in hdcc(line).error and files() == before
