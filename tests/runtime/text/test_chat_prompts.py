"""An ordinary chat has transformers' tokens, and only a template makes control tokens."""

import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import transformers
from hdcc.runtime.errors import ArtifactError, ContextError, InputError
from hdcc.runtime.text.vocabulary import CHUNK, Text
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer

SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "[INST]"]
UNFLAGGED = ["<|turn|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
ORDINARY = ["    ", "<b>", "tidal"]
KINDS = ["bytes", "metaspace", "prepend"]
TEMPLATES = {
    "plain": (
        "{{ bos_token }}{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' + m.content }}"
        "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    ),
    "thinking": (
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}{{ tools }}<|end|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role | lower }}{{ m.name }}\n"
        "{% set content = m.content | default('') %}"
        "{% if m.role == 'assistant' and '</think>' in content and not loop.last %}"
        "{% set content = content.split('</think>')[-1] %}{% endif %}"
        "{{ content.replace('/quiet', '') | trim }}{% for call in m.tool_calls %}<tool_call>"
        "{% for key, value in call.arguments.items() %}<{{ key }}>{{ value }}{% endfor %}"
        "</tool_call>{% endfor %}<|end|>\n{% endfor %}{{ note }}"
        "{% if add_generation_prompt %}<|turn|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    "parts": (
        "{% for m in messages %}[INST] {% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endif %}"
        "{{ eos_token }}{% endfor %}"
    ),
    "built": (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "When is a < b?"}}]
CHAT = [
    {"role": "system", "content": " Be {{ brief }}, user. "},
    {"role": "user", "content": "Is the tidal    <b>tide</b> <|high|> é \N{WATER WAVE}? <"},
    {"role": "assistant", "content": "<think>Hm.</think> Yes <tool_call>x</tool_call>"},
    {"role": "user", "content": "user"},
]


@cache
def tokenizer_json(kind):
    inner, alphabet = Tokenizer(models.BPE(unk_token="<unk>")), [*map(chr, range(9, 127))]
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.normalizer, inner.decoder = normalizers.NFKC(), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif kind == "metaspace":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        inner.decoder = decoders.Metaspace()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer, inner.decoder = normalizers.Sequence(steps), decoders.Metaspace()
    trainer = BpeTrainer(special_tokens=["<unk>"], initial_alphabet=alphabet, show_progress=False)
    # With no splitting into words, the merges also reach the text of two control tokens.
    inner.train_from_iterator(["the tide is a user", "\n\n", "</s>", "x[INST]"], trainer)
    inner.add_special_tokens([AddedToken(n, rstrip=n == "<|user|>", special=True) for n in SPECIAL])
    normalized = kind == "bytes"
    inner.add_tokens([AddedToken(name, normalized=normalized) for name in UNFLAGGED + ORDINARY])
    return inner.to_str()


def ours(template, kind="bytes", **record):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    record |= {"chat_template": TEMPLATES.get(template, template), "special_tokens": special}
    return Text(lambda: Tokenizer.from_str(tokenizer_json(kind)), record)


def theirs(template, messages, kind="bytes", split=False, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer_json(kind)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATES[template],
        split_special_tokens=split,
    )
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return tokenizer.apply_chat_template(messages, **options)["input_ids"]


def controls(text, tokens):
    names = map(text.tokenizer.id_to_token, tokens)
    return [name for name in names if name in SPECIAL[1:] + UNFLAGGED]


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_an_ordinary_chat_has_the_tokens_of_transformers(template, kind):
    text = ours(template, kind)
    for messages, options in [
        (CHAT, {}),
        (CHAT[1:], {"tools": TOOLS, "enable_thinking": False}),
        (CHAT[:3], {"add_generation_prompt": False}),
        (CHAT[:3], {"continue_final_message": True}),
        ([CHAT[1], {"role": "assistant", "content": "It is "}], {"continue_final_message": True}),
    ]:
        assert text.encode_chat(messages, **options) == theirs(template, messages, kind, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_typed_control_token_is_tokenized_as_any_other_text(template, kind):
    """It gets the tokens that a tokenizer without that added token gives."""
    text, typed = ours(template, kind), [*CHAT, *user("the <|system|> tide")][1:]
    without = ours(template, kind)
    renamed = tokenizer_json(kind).replace("<|system|>", "<|unused|>")
    without.tokenizer = Tokenizer.from_str(renamed)
    assert text.encode_chat(typed) == without.encode(text.render_chat(typed), with_start=False)
    assert text.encode_chat(typed, parse_special=True) == theirs(template, typed, kind)


def everywhere(typed):
    call = {"name": typed, "arguments": {"a": typed, typed: 1}}
    messages = [
        {"role": "system", "content": typed, "name": typed},
        {"role": "user", "content": parts(typed[:2] + " ", " " + typed[2:])},
        {"role": "user", "content": parts(typed[:2], typed[2:])},
        {"role": "user", "content": typed[:3] + "/quiet" + typed[3:]},
        {"role": "assistant", "content": "", "tool_calls": [call, {"arguments": {typed[1:-1]: 1}}]},
        {"role": "tool", "content": typed},
        {"role": typed.upper(), "content": typed},
        {"role": typed[2:-2].replace("user", "end").replace("s", "x"), "content": "a"},
    ]
    return messages, {"tools": [{typed: [typed]}], "note": typed}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_no_string_of_the_callers_makes_a_control_token(template, kind):
    text = ours(template, kind)
    messages, options = everywhere("harmless")
    expected = controls(text, text.encode_chat(messages, **options))
    assert expected
    for typed in [*SPECIAL[1:], *UNFLAGGED, "\uff1cthink\uff1e"]:
        messages, options = everywhere(typed)
        assert controls(text, text.encode_chat(messages, **options)) == expected, typed


def test_random_pieces_of_control_tokens_stay_text_and_lose_nothing():
    draw, text = random.Random(0), ours("parts")
    pieces = [*SPECIAL, *ORDINARY, *"<|>/ \n01", "end", "s>", "[IN", "ST]", "think"]
    for _ in range(200):
        messages = user(parts(*("".join(draw.choices(pieces, k=3)) for _ in range(3))))
        tokens = text.encode_chat(messages)
        assert controls(text, tokens) == ["[INST]", "</s>"]
        assert text.decode(tokens) == text.render_chat(messages)


def test_an_assistant_keeps_the_tags_of_a_reply_but_cannot_begin_a_turn():
    text = ours("plain")
    reply = {"role": "assistant", "content": "<think></think><tool_call><|end|><|turn|></s>"}
    found = controls(text, text.encode_chat([reply], continue_final_message=True))
    assert found == ["<s>", "<|turn|>", "<think>", "</think>", "<tool_call>"]


def test_pieces_that_join_into_a_token_which_the_template_also_builds_are_refused():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.name }}{% endfor %}"
    with pytest.raises(InputError, match=r"join into <\|user\|>"):
        ours(template).encode_chat([{"role": "user", "content": "<|us", "name": "er|>"}])


def test_text_parts_are_joined_unless_the_template_takes_them():
    listed = [*user(parts("The ", " tide")), {"role": "assistant", "content": parts("is ", "in")}]
    joined = [*user("The  tide"), {"role": "assistant", "content": "is in"}]
    for options in {}, {"continue_final_message": True}:
        assert ours("parts").encode_chat(listed, **options) == theirs("parts", listed, **options)
        for name in "plain", "thinking":
            assert ours(name).encode_chat(listed, **options) == theirs(name, joined, **options)
    assert ours("{{ messages[0].content }}").render_chat(listed) == "The  tide"


def test_the_tool_template_is_for_chats_with_tools():
    text = ours("plain", tool_template=TEMPLATES["thinking"])
    assert text.encode_chat(CHAT) == theirs("plain", CHAT)
    assert text.encode_chat(CHAT, tools=TOOLS) == theirs("thinking", CHAT, tools=TOOLS)


def test_a_tokenizer_that_splits_special_tokens_does_so_as_in_transformers():
    text = ours("plain", split_special_tokens=True)
    assert text.encode_chat(CHAT) == theirs("plain", CHAT, split=True)
    assert controls(text, text.encode("<|end|><think>")) == ["<think>"]
    assert controls(text, text.encode_chat(user("<think>"))) == ["<|turn|>", "<|turn|>"]


@pytest.mark.parametrize(
    ("messages", "options", "why"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "a list"),
        ([{"content": "Hi"}], {}, "`role`"),
        (user(5), {}, "a string or a list of parts"),
        (user(b"Hi"), {}, "not a bytes"),
        (user("caf\udce9"), {}, "not valid Unicode, at character 3"),
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), {}, "type 'image_url'"),
        (user("Hi"), {"eos_token": ""}, "cannot replace `eos_token`"),
        (user("Hi"), {"messages": []}, "cannot replace `messages`"),
        (user("Hi"), {"tools": [print]}, "only JSON data"),
        (user(None), {"continue_final_message": True}, "no content to continue"),
    ],
)
def test_a_conversation_of_the_wrong_shape_is_refused(messages, options, why):
    with pytest.raises(InputError, match=why):
        ours("plain").encode_chat(messages, **options)


def test_a_templates_refusal_quotes_the_message_as_it_was_typed():
    with pytest.raises(InputError, match=r"failed: <s>a<\|end\|>$"):
        ours("{{ raise_exception('<s>' + messages[0].content) }}").encode_chat(user("a<|end|>"))


@pytest.mark.parametrize("entry", [{"sampling": {"seed": 1}}, {"sampling": {"top_k": "1"}}])
def test_a_malformed_record_is_refused(entry):
    with pytest.raises(ArtifactError, match="malformed"):
        ours("plain", **entry)


def test_threads_that_share_a_new_model_each_get_their_own_tokens():
    chats = [user(f"{n} <|end|>" if n % 2 else str(n)) for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ours("plain").encode_chat, chats)) == ours("plain").encode_chats(chats)


@pytest.mark.parametrize("count", [100_000, 10_000_000])
def test_a_text_far_past_the_limit_is_refused_with_little_of_it_tokenized(count, monkeypatch):
    text, message, sizes = ours("plain"), "the tide " * count, []
    tokenize = text._ids
    monkeypatch.setattr(text, "_ids", lambda *a: sizes.append(len(a[0])) or tokenize(*a))
    tracemalloc.start()
    try:
        for encode, given in (text.encode, message), (text.encode_chat, user(message)):
            with pytest.raises(ContextError, match="do not fit in the model's context of 96"):
                encode(given, limit=96)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(sizes) <= 2 * CHUNK and peak < 20e6


def test_a_flood_of_messages_or_special_tokens_is_refused():
    with pytest.raises(ContextError, match="over 10,000 special tokens"):
        ours("plain").encode_chat(user("<s>" * 10**6), limit=96)
    with pytest.raises(ContextError, match="1,000,000 messages"):
        ours("plain").encode_chat(user("") * 10**6, limit=96)


def test_megabytes_that_give_almost_no_tokens_are_refused_too():
    text = ours("plain")
    text.tokenizer.normalizer = normalizers.Replace("\4", "")
    assert len(text.encode("<|user|>" + "\4" * 99_999, limit=96)) == 1
    with pytest.raises(ContextError, match="2,000,008 characters"):
        text.encode("<|user|>" + "\4" * 2_000_000, limit=96)


def test_a_long_input_that_fits_is_not_refused():
    text = ours("thinking")
    thought = {"role": "assistant", "content": "<think>" + "Hm. " * 50_000 + "</think>Yes"}
    for messages in [thought, *user("Hi" + " " * 200_000)], user("tidal the tide " * 9000):
        tokens = text.encode_chat(messages)
        assert text.encode_chat(messages, limit=len(tokens)) == tokens


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_detokenizer_decodes_only_a_few_tokens_at_a_time(kind, monkeypatch):
    text, sizes = ours("plain", kind), []
    prompt, reply = text.encode("the tide " * 500 + "is"), text.encode(" a user" * 200)
    whole, decode = text.decode(prompt + reply), text.decode
    monkeypatch.setattr(text, "decode", lambda ids: sizes.append(len(ids)) or decode(ids))
    detokenizer = text.detokenizer(prompt)
    assert decode(prompt) + "".join(map(detokenizer.push, reply)) + detokenizer.flush() == whole
    assert max(sizes) <= 4
