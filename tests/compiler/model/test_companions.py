"""What a file takes from a checkpoint's tokenizer and generation settings, against transformers."""

import io
import json
import zlib
from codecs import BOM_UTF8

import pytest
import sentencepiece
import transformers
from hdcc.compiler.model.checkpoint import Checkpoint
from hdcc.compiler.model.companions import read_companions
from hdcc.runtime import HdccError
from hdcc.runtime.text.vocabulary import Text
from tokenizers import Tokenizer, models, normalizers

from ...checkpoints import TEMPLATE, byte_tokenizer, edit_settings

SIZE = 320
TEXTS = ["the tide", " a", "a</s>\nb", "<s>sea <new> é<turn>b", "a  <other>\t潮"]
SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}


def write(path, **entries):
    path.write_text(json.dumps(entries))


def companions(folder):
    return read_companions(Checkpoint(str(folder), folder), SIZE)


def text_of(folder):
    found = companions(folder)
    return Text(lambda: found.tokens.unpack_tokenizer(SIZE), found.record)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "config.json", model_type="llama")
    byte_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def sentencepiece_alone(folder):
    lines, file = ["the tide is high", "a user sees the sea"] * 9, io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=file, vocab_size=290, model_type="bpe",
        byte_fallback=True, normalization_rule_name="identity", minloglevel=2, num_threads=1,
    )  # fmt: skip
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(file.getvalue())
    write(folder / SETTINGS, **LLAMA, add_bos_token=True)


def vocabulary_and_merges(folder):
    (folder / "tokenizer.json").unlink()
    byte_tokenizer().backend_tokenizer.model.save(str(folder))
    write(folder / SETTINGS, tokenizer_class="GPT2Tokenizer")


def older_llama(folder):
    """Its tokenizer.json puts a space before each stretch of text, and its settings say not to."""
    names = ["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b", "<0x0A>"]
    pairs, vocabulary = [("▁", "a"), ("▁", "b")], {name: n for n, name in enumerate(names)}
    pieces = Tokenizer(models.BPE(vocabulary, pairs, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    pieces.normalizer = normalizers.Sequence(steps)
    pieces.add_special_tokens(names[:3])
    pieces.save(str(folder / "tokenizer.json"))
    write(folder / SETTINGS, **LLAMA, legacy=False)


@pytest.mark.parametrize("form", [None, sentencepiece_alone, vocabulary_and_merges, older_llama])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({}, {}),
        ({"add_prefix_space": True, "add_eos_token": True}, {}),
        ({"add_prefix_space": False, "split_special_tokens": True}, {}),
        ({"additional_special_tokens": ["<new>"], "image_token": "<other>"}, {}),
        ({"added_tokens_decoder": {"300": {"content": "<other>", "lstrip": True}}}, {}),
        ({}, {"added_tokens.json": {"<new>": 300}}),
        ({}, {"special_tokens_map.json": {"eos_token": "<new>", "pad_token": "<other>"}}),
    ],
)
def test_the_ids_are_those_of_auto_tokenizer(form, settings, files, folder):
    if form:
        form(folder)
    edit_settings(folder, file=SETTINGS, **settings)
    for name, entries in files.items():
        write(folder / name, **entries)
    ours, theirs = text_of(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.special_tokens == theirs.special_tokens_map


def test_byte_order_marks_and_windows_line_ends_change_nothing(folder):
    write(folder / GENERATION, eos_token_id=2)
    clean = companions(folder)
    for path in folder.iterdir():
        path.write_bytes(BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert companions(folder) == clean


@pytest.mark.parametrize("saved_again", [False, True])
def test_no_credential_goes_into_the_file(saved_again, folder):
    """transformers makes special tokens of them, and saves those in tokenizer.json."""
    secrets = {"use_auth_token": "hf_secret1", "access_token": "secret2", "token": "secret3"}
    edit_settings(folder, file=SETTINGS, **secrets, image_token="<image>")
    edit_settings(folder, use_auth_token="secret4")
    write(folder / GENERATION, hub_token="secret5")
    if saved_again:
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    record, tokens, passed_over = companions(folder)
    unpacked = [record, passed_over, zlib.decompress(tokens.tokenizer), tokens.unpack_bytes(SIZE)]
    assert "secret" not in repr(unpacked)
    assert record["special_tokens"]["image_token"] == "<image>"
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert text_of(folder).encode("<image>") == theirs.encode("<image>")


@pytest.mark.parametrize(
    ("template", "end_token", "stops"),
    [
        (TEMPLATE, None, [1, 3]),
        ("{% for m in messages %}<turn>{{ m.content }}{% endfor %}", None, [1, 2]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", 7.0, [1, 7]),
        ("{{ raise_exception('no') }}", [5, 6.0, SIZE], [1, 5, 6]),
    ],
)
def test_the_stop_tokens_include_the_one_that_ends_a_turn(template, end_token, stops, folder):
    (folder / "chat_template.jinja").write_text(template)
    edit_settings(folder, eos_token_id=end_token)
    assert companions(folder).record["stop_tokens"] == stops


def test_a_template_for_tools_is_kept_in_either_of_its_forms(folder):
    templates = {"default": "plain", "tool_use": "tools"}
    for as_files in True, False:
        own = folder / str(as_files)
        byte_tokenizer(templates).save_pretrained(own, save_jinja_files=as_files)
        write(own / "config.json", model_type="llama")
        assert (text_of(own).template, text_of(own).tool_template) == ("plain", "tools")


@pytest.mark.parametrize("file", [GENERATION, "config.json"])
@pytest.mark.parametrize(
    ("given", "kept", "passed_over"),
    [
        ({}, {}, []),
        ({"temperature": 0.6, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}, []),
        ({"do_sample": True}, {"temperature": 1.0, "top_k": 50}, []),
        (
            {"do_sample": True, "temperature": 0.7, "top_k": 0, "top_p": 0.8, "min_p": 0.05},
            {"temperature": 0.7, "top_p": 0.8, "min_p": 0.05},
            [],
        ),
        (
            {"no_repeat_ngram_size": 3, "num_beams": 1, "max_new_tokens": 9},
            {},
            ["generation_config.no_repeat_ngram_size"],
        ),
    ],
)
def test_the_sampling_settings_are_those_of_generate(given, kept, passed_over, file, folder):
    write(folder / file, **given, **({} if file == GENERATION else {"model_type": "llama"}))
    found = companions(folder)
    assert (found.record["sampling"], found.passed_over) == (kept, passed_over)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("chat_template.jinja", "café".encode("cp1252"), "chat_template.jinja is not UTF-8"),
        (SETTINGS, b'{"added_tokens_decoder": {"3": "<end>"}}', "added_tokens_decoder"),
        (SETTINGS, b"[]", "tokenizer_config.json does not hold a JSON object"),
        ("tokenizer.json", b'{"version":', "tokenizer.json is not JSON"),
        ("tokenizer.json", b"{}", "transformers cannot build the tokenizer"),
        (GENERATION, b'{"eos_token_id": "</s>"}', "eos_token_id is '</s>'"),
        (GENERATION, b'{"do_sample": true, "temperature": "hot"}', "temperature is 'hot'"),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(name, data, message, folder):
    (folder / name).write_bytes(data)
    with pytest.raises(HdccError, match=message):
        companions(folder)


def test_a_vocabulary_that_the_tokenizers_class_cannot_read_is_refused(folder):
    vocabulary_and_merges(folder)
    write(folder / SETTINGS, **LLAMA)
    with pytest.raises(HdccError, match="finds no vocabulary"):
        companions(folder)


def test_a_tokenizers_own_code_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_settings(folder, file=SETTINGS, auto_map={"AutoTokenizer": ["own.Own", None]})
    assert text_of(folder).encode("tide") == byte_tokenizer().encode("tide")
    assert not (folder / "ran").exists()
