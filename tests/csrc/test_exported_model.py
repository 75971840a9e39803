"""An exported model's program writes the very bytes that `hdcc generate` and `hdcc chat` do."""

import json
import random
import subprocess

import pytest
from hdcc.compiler.model.token_bytes import token_bytes
from hdcc.runtime import load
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
