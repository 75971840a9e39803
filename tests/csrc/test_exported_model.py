"""An exported model's program writes the very bytes that `hdcc generate` and `hdcc chat` do."""

import json
import random
import subprocess

import pytest
from hdcc.compiler.model.token_bytes import token_bytes
from hdcc.runtime import Chat, load
from hdcc.runtime.fast.native import PREFIX, lib, message
from hdcc.runtime.format.model_file import encode_model
from hdcc.runtime.format.tokens import PackedTokens
from hdcc.tools.cli.app import build
from hdcc.tools.export.c_folder import export
from hdcc.tools.export.text_tables import text_tables
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)
from typer.testing import CliRunner

from ..terminals import pasted, typed_into
from .toolchains import HERE, WARNINGS, need, need_to_link, run

SMOL_TEMPLATE = (
    "{% for message in messages %}{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<turn>system\nBe kind.<end>\n' }}{% endif %}"
    "{{ '<turn>' + message['role'] + '\n' + message['content'] + '<end>' + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\n' }}{% endif %}"
)
PARTS = [
    *"aaabet  \n\n\t\r'.1²٣Ⅷ潮é\0\4\x1c\x85\xa0\u2028\u3000\u0301\ufeff\ufffd\N{WATER WAVE}",
    *["\U00011de0", "\U0002ebf0", "'s", "'ll", "'S", "the", " tide", "<end>", "<end", "<end>s"],
]


def built(model, folder, source=None, flags=()):
    """Against the installed library, whose names an export's header would change."""
    need("cc")
    export(model, folder, "writer")
    (folder / "hdcc.h").unlink()
    library = f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lhdcc"
    strict = *WARNINGS, "-pedantic", "-std=c11", *flags, f"-I{folder}"
    run("cc", *strict, source or folder / "main.c", *library, "-o", folder / "a")
    return folder / "a"


def with_text(model, tokenizer=None, **record):
    """The same weights, with another tokenizer or record."""
    stages = [model.file.stage(index) for index in range(len(model.file.listed))]
    tokens = model.file.tokens
    if tokenizer is not None:
        tokens = PackedTokens.of(tokenizer.to_str(), token_bytes(tokenizer, model.vocabulary))
    return load(encode_model(stages, model.vocabulary, 400, model.provenance | record, tokens))


def attempt(*command, given=b""):
    done = subprocess.run([*map(str, command)], input=given, capture_output=True, check=False)
    return done.returncode, done.stdout, done.stderr.decode()


@pytest.fixture(scope="module")
def model(compiled_model):
    return with_text(load(compiled_model), chat_template=SMOL_TEMPLATE, stop_tokens=[1, 3, 9, 70])


@pytest.fixture(scope="module")
def writer(model, tmp_path_factory):
    return built(model, tmp_path_factory.mktemp("writer"))


def both(writer, command, *arguments, given=b""):
    """The status and the output of the program, which must be those of `hdcc`."""
    words = [command, str(writer.with_name("model.hdc")), *map(str, arguments)]
    ours, theirs = attempt(writer, *words, given=given), CliRunner().invoke(build(), words, given)
    assert ours[0] == theirs.exit_code
    if theirs.exit_code:  # Python then drops what it held back, as perhaps part of a character
        assert ours[1].startswith(theirs.stdout_bytes.rstrip(b"\n"))
    else:
        assert ours[1] == theirs.stdout_bytes
    return ours


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--temperature 0.8 --tokens 500",
        "--temperature 1e-9 --seed 1 --tokens 9",
        f"--temperature {2.5 / 65536} --seed 3 --top-p 0",
        f"--temperature 40 --seed {2**64 - 1} --threads 3 --top-k 200 --top-p 0.9",
        "--temperature 1.5 --min-p 0.2 --repetition-penalty 1.3 --tokens 40",
        "--presence-penalty 0.7 --frequency-penalty -0.01 --tokens 40",
    ],
)
def test_it_continues_a_text(writer, options):
    for prompt in "The tide \N{WATER WAVE}", "<s>It's":
        assert both(writer, "generate", prompt, *options.split())[0] == 0


@pytest.mark.parametrize("system", [(), ("--system", "Be <end> brief."), ("--system", "")])
@pytest.mark.parametrize("seed", range(3))
def test_it_holds_a_chat(writer, system, seed):
    """A random model's replies are full of control codes and broken characters."""
    lines = "\ufeffHi\r\n\n \u3000\x1c\n潮 a\0b\nWhy?".encode()
    options = "--temperature", 2, "--tokens", 24, "--seed", seed
    status, written, _ = both(writer, "chat", *system, *options, given=lines)
    assert status == 0 and written.count(b"\n") >= 3


@pytest.mark.parametrize("seed", range(3))
def test_it_ends_at_a_stop_string(writer, seed):
    options = "--temperature", 3, "--tokens", 60, "--seed", seed
    for command, given in [("generate", "Hi"), b""], [("chat",), b"Hi\nGo"]:
        whole = both(writer, *command, *options, given=given)[1].decode()
        middle = len(whole) // 3
        for stop in whole[middle : middle + 2].replace("\0", "a"), "\ufffd", whole[-2] + "never":
            stops = f"--stop={stop}", "--stop", "absent"
            written = both(writer, *command, *options, *stops, given=given)[1].decode()
            assert (written == whole) == (stop not in whole)


def test_it_reads_a_prompt_from_standard_input(writer):
    prompt = "One\r\n\nné\n"
    piped = both(writer, "generate", "-", "--temperature", 1, given=f"\ufeff{prompt}".encode())
    assert piped == both(writer, "generate", prompt, "--temperature", 1)
    assert both(writer, "generate", "-")[0] == 1


def test_a_typed_special_token_is_text_unless_it_is_asked_for(writer):
    """As text these are 450 tokens, which do not fit, and as special tokens they are 90."""
    assert both(writer, "chat", "--tokens", 2, given=b"<end>" * 90)[0] == 1
    assert both(writer, "chat", "--tokens", 2, "--parse-special", given=b"<end>" * 90)[0] == 0


def test_a_chat_samples_as_the_author_says_and_keeps_the_tags_of_a_reply(model, tmp_path):
    """The tags take the place of tokens that the model writes, and so come back in later turns."""
    stored = json.loads(model.text.tokenizer.to_str())
    vocabulary = stored["model"]["vocab"]
    tags = [f"<think{n}>" for n in range(30)] + [f"<|turn{n}|>" for n in range(30)] + ["  "]
    for tag, name in zip(tags, [*map(chr, range(0xC4, 0x101))], strict=True):
        vocabulary[tag] = vocabulary.pop(name)
    (tokenizer := Tokenizer.from_str(json.dumps(stored))).add_tokens(
        [AddedToken(tag, normalized=False) for tag in tags]
    )
    sampling = {"temperature": 2, "top_k": 99, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 2}
    writer = built(with_text(model, tokenizer, sampling=sampling, stop_tokens=[3]), tmp_path)
    lines, short = b"a  <think1>\n<|turn2|>\nGo", ("--tokens", 16)
    status, sampled, _ = both(writer, "chat", *short, given=lines)
    assert status == 0 and b"<think" in sampled and b"<|turn" in sampled
    assert both(writer, "chat", *short, "--temperature", 0, given=lines)[1] != sampled
    assert both(writer, "generate", "Hi") == both(writer, "generate", "Hi", "--temperature", 0)


def test_at_a_terminal_a_paste_is_one_message_and_a_line_has_any_length(writer, model):
    """The blanks at the end of the long line are typed, and then all but one are erased."""
    keys = b"x\x15" + pasted("né\n\n\tb\n") + b"\r\r"
    keys += b"a" + b" " * 4200 + b"\x7f" * 4199 + "é".encode() + b"\x7f\x1b[Dz\r"
    options = "--tokens", 9, "--temperature", 1
    command = writer, "chat", writer.with_name("model.hdc"), *options
    status, written, screen = typed_into(command, keys)
    chat = Chat(model, temperature=1)
    replies = ["".join(chat.reply(message, 9)) + "\n" for message in ("né\n\n\tb", "a z")]
    assert (status, written.decode()) == (0, "".join(replies))
    assert screen.startswith(b"\x1b[?2004h> ")


@pytest.mark.parametrize(
    ("lines", "why"),
    [(b"Hi\n" * 20, "context"), (b"Hi\ncaf\xe9\n", "UTF-8"), (b"a" * 10**5, "context")],
)
def test_a_chat_ends_with_an_error_where_pythons_does(writer, lines, why):
    status, _, error = both(writer, "chat", "--tokens", 30, given=lines)
    assert status == 1 and why in error


def test_it_takes_token_ids_for_any_model_but_text_only_for_its_own(writer, compiled_model):
    other = load(compiled_model)
    expected = CliRunner().invoke(build(), ["generate", str(compiled_model), "Hi", "--tokens", "9"])
    ids = "\r\n".join(map(str, other.encode("Hi"))).encode()
    found = run(writer, "generate", compiled_model, "--ids", "--tokens", 9, input=ids)
    assert found == expected.stdout_bytes
    assert "another model" in attempt(writer, "generate", compiled_model, "Hi")[2]


def test_with_no_tokenizer_it_takes_and_writes_ids(model, tmp_path, capsys):
    stages = [model.file.stage(index) for index in range(len(model.file.listed))]
    bare = load(encode_model(stages, model.vocabulary, 20, {}))
    command = built(bare, tmp_path), "generate", tmp_path / "model.hdc"
    assert "cannot take text" in capsys.readouterr().err
    written = run(*command, "--ids", "--tokens", 9, input=b"0 259 9")
    assert [*map(int, written.split())] == [*bare.generate([0, 259, 9], 9)]
    assert "no tokenizer" in attempt(*command, "Hi")[2]


def test_with_a_template_that_it_cannot_follow_it_builds_and_says_why(model, tmp_path):
    program = built(with_text(model, chat_template="{{ messages[0].content | trim }}"), tmp_path)
    assert "the model's chat template does" in attempt(program, "chat", tmp_path / "model.hdc")[2]


@pytest.mark.parametrize(
    ("arguments", "ids", "why"),
    [
        ("", "1", "usage"),
        ("Hi --ids", "1", "usage"),
        ("Hi --system Hi", "", "usage"),
        ("Hi --colour", "", "usage"),
        ("Hi --tokens many", "", "usage"),
        ("Hi --tokens -1", "", "usage"),
        ("Hi --temperature 0,8", "", "the temperature"),
        ("Hi --temperature nan", "", "the temperature"),
        ("Hi --top-p 2", "", "top-p"),
        ("Hi --min-p 2", "", "min-p"),
        ("Hi --repetition-penalty 0", "", "repetition penalty"),
        ("Hi --stop=", "", "stop string"),
        (f"Hi --seed {2**64}", "", "usage"),
        ("Hi --threads 0", "", "usage"),
        ("--ids", "", "empty"),
        ("--ids", "1, 2", "must be token ids"),
        ("--ids", "260", message(lib.HDCC_BAD_TOKEN)),
        ("--ids", "-1", message(lib.HDCC_BAD_TOKEN)),
        ("--ids", "1 " * 500, message(lib.HDCC_CONTEXT_FULL)),
    ],
)
def test_it_refuses_what_it_cannot_take(writer, arguments, ids, why):
    command = writer, "generate", writer.with_name("model.hdc"), *arguments.split()
    status, written, error = attempt(*command, given=ids.encode())
    assert (status, written) == (1, b"") and why in error


def trained(digits):
    """With merges of every kind of character, and no token for the byte 4."""
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    texts = ["".join(random.Random(n).choices(PARTS, k=30)).replace("\4", "") for n in range(200)]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, show_progress=False))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*[pre_tokenizers.Digits(True)] * digits, words]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>", "<end>s", "é\t"])
    return tokenizer


@pytest.mark.parametrize("digits", [False, True])
def test_its_tokens_are_the_tokenizers_on_any_text(model, digits, tmp_path):
    need_to_link(["cc", *(checks := ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"])])
    model = with_text(model, trained(digits))
    encoder = built(model, tmp_path, HERE / "encode.c", [*checks, "-Wno-unused"])
    draw = random.Random(0)
    texts = ["".join(draw.choices(PARTS, k=draw.randrange(12))) for _ in range(4000)]
    texts += ["a" * 5001, " " * 999, "".join(map(chr, draw.sample(range(0xE000, 0x32000), 3000)))]
    found = run(encoder, input=b"".join(text.encode() + b"\xff" for text in texts)).splitlines()
    for text, ids in zip(texts, found, strict=True):
        assert [*map(int, ids.split())] == model.encode(text), ascii(text)


def changed_tokenizers():
    for name, value in [
        ("normalizer", normalizers.NFC()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.Metaspace()),
        ("decoder", decoders.Metaspace()),
    ]:
        setattr(tokenizer := trained(False), name, value)
        yield tokenizer
    for token in AddedToken("<mask>", lstrip=True, normalized=False), AddedToken("two words"):
        (tokenizer := trained(False)).add_tokens([token])
        yield tokenizer
    for change in {"ignore_merges": True}, {"unk_token": "a"}, {"dropout": 0.1}:
        stored = json.loads(trained(False).to_str())
        yield Tokenizer.from_str(json.dumps(stored | {"model": stored["model"] | change}))


def test_a_tokenizer_that_it_would_not_follow_exactly_is_left_out(model):
    for tokenizer in changed_tokenizers():
        assert "--ids" in text_tables(with_text(model, tokenizer)).no_text


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content | trim }}",
        "{{ m.content }}{{ m.content[0] }}",
        "{{ m.content.split('</think>')[-1] }}",
        "{{ m.content }}{% if m.content == 'rare' %}!{% endif %}",
        "{{ m.content }}{% if not m.content %}!{% endif %}",
        "{{ m.content or '...' }}",
        "{{ m.content }}{% if m == messages[0] and not loop.first %}!{% endif %}",
        "{{ m.content }}{% if loop.index == 99 %}!{% endif %}",
        "{{ m.content }}{{ strftime_now('%Y') }}",
        "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
        "{{ m.content }}{% if loop.last %}{{ m }}{% endif %}",
        "{% if %}",
    ],
)
def test_a_template_that_it_would_not_follow_exactly_is_left_out(model, body):
    def tables(body):
        template = "{% for m in messages %}{{ m.role }}: " + body + "\n{% endfor %}assistant: "
        return text_tables(with_text(model, chat_template=template))

    assert tables("{{ m.content }}").no_chat is None
    assert tables(body).no_text is None and "--ids" in tables(body).no_chat
