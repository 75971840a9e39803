"""A compiled model's tokenizer, chat template and stop tokens, against transformers'."""

import numpy as np
import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import Chat, HdccError, InputError, load
from hdcc.runtime.format.tokens import BYTE_LEVEL
from hdcc.runtime.text import template
from hdcc.runtime.text.vocabulary import Text
from tokenizers import Tokenizer, decoders, models

from ...checkpoints import byte_tokenizer, edit_settings, saved, tiny_model

TEXT = "Tides \N{WATER WAVE} 潮汐, <end> and a text that is longer than the tokenizer's own limit."
CHAT = [
    {"role": "system", "content": "Be {{ brief }}."},
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Why?"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = saved(tiny_model(context=300), tmp_path_factory.mktemp("tiny"), byte_tokenizer())
    edit_settings(folder, file="generation_config.json", eos_token_id=[1, 3])
    return load(compile_model(folder).data)


def test_text_and_chats_have_the_tokens_of_transformers_with_one_start(model):
    theirs = byte_tokenizer()
    assert model.encode(TEXT) == theirs.encode(TEXT)
    assert model.decode(model.encode(TEXT)) == "<s>" + TEXT
    chat = model.text.encode_chat(CHAT, parse_special=True)
    assert chat == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert chat.count(0) == 1


def test_a_character_that_spans_tokens_is_streamed_whole(model):
    ids = model.encode(TEXT)[1:]
    pieces = list(model.text.pieces(ids, after=[0]))
    assert "".join(pieces) == TEXT and {"\N{WATER WAVE}", "潮"} <= set(pieces)
    assert "".join(model.text.pieces(ids[:8])) == "Tides \ufffd"


@pytest.mark.parametrize("count", [16, 17, 34, 60])
def test_a_long_run_of_tokens_that_each_end_inside_a_character(count):
    own = "é".encode().decode("latin-1").translate(BYTE_LEVEL)
    inner = Tokenizer(models.BPE({own[0]: 0, own[::-1]: 1, own[1]: 2}, []))
    inner.decoder = decoders.ByteLevel()
    text, ids = Text(lambda: inner, {}), [0, *[1] * (count - 1)]
    assert "".join(text.pieces([*ids, 2])) == "é" * count
    assert "".join(text.pieces(ids)) == "é" * (count - 1) + "\ufffd"


def test_spaces_and_stray_bytes_of_a_sentencepiece_tokenizer():
    names = ["▁a", "▁b", "c", "<0xC3>", "<0xA9>", "<0xFF>"]
    inner = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, []))
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    inner.decoder = decoders.Sequence(list(steps))
    text = Text(lambda: inner, {})
    assert list(text.pieces([1, 2, 3, 4, 0], after=[0])) == [" b", "c", "é", " a"]
    assert "".join(text.pieces([3, 4, 5, 2])) == "é\ufffdc"


def test_every_stop_token_ends_a_reply(model):
    endings = set()
    for seed in range(12):
        whole = list(model.generate([0], 299, temperature=50, seed=seed, stop=()))
        if ends := [at for at, token in enumerate(whole) if token in (1, 3)]:
            assert list(model.generate([0], 299, temperature=50, seed=seed)) == whole[: ends[0]]
            endings.add(whole[ends[0]])
    assert endings == {1, 3}


def test_a_chat_reuses_its_stream_and_says_what_a_fresh_one_would(model, monkeypatch):
    chat = Chat(model, "Be brief.", temperature=1, seed=3)
    first = "".join(chat.reply("Hello, and what is a tide?", 6))
    assert chat.messages[-1] == {"role": "assistant", "content": first}
    prompt = model.encode_chat([*chat.messages, {"role": "user", "content": "Why?"}])
    expected = model.decode(model.generate(prompt, 6, temperature=1, seed=3))
    fed, advance = [], model.engine.advance
    monkeypatch.setattr(model.engine, "advance", lambda f: (fed.append(f[0].tokens), advance(f)))
    assert "".join(chat.reply("Why?", 6)) == expected
    assert len(np.concatenate(fed)) < len(prompt) / 2
    with pytest.raises(InputError, match="context of 300"):
        list(chat.reply("x" * 300))
    assert len(chat.messages) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no system messages') }}", "no system messages"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'notes.txt' %}", "no loader"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{{ 'a' * 10**10 }}", "too much memory"),
        ("{{ 'a' * 10**7 }}", "10,000,000 characters"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_run_without_end(source, message, monkeypatch):
    monkeypatch.setattr(template, "SECONDS", 1)
    with pytest.raises(HdccError, match=message):
        template.render(source, [CHAT], {})


def test_what_real_templates_use_is_there():
    source = (
        "{% for m in messages %}{% if loop.index > 1 %}{% break %}{% endif %}"
        "{% generation %}{{ {'é': m.role} | tojson }}{% endgeneration %}\n{% endfor %}"
        "{{ strftime_now('%Y') | length }}{{ eos_token }}"
    )
    theirs = byte_tokenizer(source).apply_chat_template(CHAT, tokenize=False)
    assert template.render(source, [CHAT], {"eos_token": "</s>"}) == [theirs]


def test_a_model_with_no_tokenizer_says_so(tmp_path):
    model = load(compile_model(saved(tiny_model(), tmp_path)).data)
    with pytest.raises(HdccError, match="no tokenizer"):
        model.encode("a")
    with pytest.raises(HdccError, match="no chat template"):
        Chat(model)
