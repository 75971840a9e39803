from functools import partial

import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.hosts import ModelTokenizer
from hdcc.surrogate.text import passages as module
from hdcc.surrogate.text.corpus import Article
from hdcc.surrogate.text.passages import draw_mixed, draw_passages, draw_whole
from hdcc.surrogate.text.reading import read_articles
from transformers import ByT5Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
)


def chat(question, role="user"):
    turns = (role, question), ("assistant", "Yes.")
    return Article.of_chat({"role": role, "content": text} for role, text in turns)


def texts(passages):
    return [bytes(row).decode() for row in passages.tokens.tolist()]


@pytest.fixture
def chat_host(tiny_host, host_name):
    host = tiny_host("llama", host_name)
    tokenizer = host.tokenizer._tokenizer if host_name == "mlx" else host.tokenizer
    tokenizer.chat_template = TEMPLATE
    return host


@pytest.mark.parametrize(("family", "bos"), [("llama", 1), ("gpt2", None)])
def test_passages_have_one_bos_where_the_model_wants_one(tiny_host, host_name, family, bos):
    host = tiny_host(family, host_name)
    tokens = draw_passages(host, [Article("", "abcdefgh")], 1, 9 if bos else 8).tokens
    assert tokens.tolist() == [[bos] * bool(bos) + list(b"abcdefgh")]
    assert host.describe()["bos"] == bos


def test_passages_spread_over_articles_and_never_overlap(tiny_host, tiny_text):
    host, articles = tiny_host("gpt2"), read_articles(tiny_text)
    passages = draw_passages(host, articles, 1000, 50)
    texts = {article.sha256: article.text for article in articles}
    pieces = {sha: [] for sha in texts}
    for row, group in zip(passages.tokens.tolist(), passages.groups, strict=True):
        pieces[passages.articles[group]].append(bytes(row).decode())
    assert all("".join(sorted(pieces[sha], key=text.index)) == text for sha, text in texts.items())
    few = draw_passages(host, articles, 5, 50)
    assert few.groups.tolist() == [0, 1, 2, 3, 4] and len(few.articles) == 5
    with pytest.raises(HdccError, match=r"of the 24 .* of 201 tokens, and the longest has 200"):
        draw_passages(host, articles, 1, 201)
    with pytest.raises(HdccError, match="past the context"):
        draw_passages(host, articles, 1, 257)


def test_a_long_passage_spans_sections_of_plain_text(tiny_host, written, prose, monkeypatch):
    monkeypatch.setattr("hdcc.surrogate.text.corpus.SHORTEST_SECTION", 20)
    sections = read_articles(written("a.txt", prose(40)))
    passages = draw_passages(tiny_host("gpt2"), sections, 3, 256)
    assert [bytes(row).decode() in prose(40) for row in passages.tokens.tolist()] == [True] * 3


def test_articles_too_short_for_a_passage_are_counted(tiny_host):
    articles = [
        Article("", letter * length)
        for letter, length in zip("abcde", [5, 9, 20, 25, 3], strict=True)
    ]
    passages = draw_passages(tiny_host("gpt2"), articles, 10, 10)
    assert (len(passages), len(passages.articles), passages.too_short) == (4, 2, 3)


def test_mixed_lengths_use_no_text_twice(tiny_host, tiny_text):
    host, articles = tiny_host("gpt2"), read_articles(tiny_text)
    drawn = draw_mixed(host, articles, {16: 20, 256: 1, 64: 30}, seed=1)
    assert [passages.tokens.shape for passages in drawn] == [(34, 64), (20, 16)]
    left = {article.sha256: article.text for article in articles}
    for passages in drawn:
        for text, group in zip(texts(passages), passages.groups, strict=True):
            sha = passages.articles[group]
            assert text in left[sha]
            left[sha] = left[sha].replace(text, "|")


def test_only_the_needed_pieces_of_a_long_article_are_encoded(tiny_host, monkeypatch):
    host, text = tiny_host("gpt2"), "".join(f"{n:07}," for n in range(4000))
    sizes, encode = [], host.encode
    monkeypatch.setattr(module, "ENCODED_AT_ONCE", 1024)
    monkeypatch.setattr(host, "encode", lambda piece: sizes.append(len(piece)) or encode(piece))
    draw_passages(host, [Article("", text)], 4, 32)
    assert sum(sizes) <= 2048
    everything = draw_passages(host, [Article("", text)], 10**6, 32)
    assert "".join(sorted(texts(everything))) == text and max(sizes) <= 2048


def test_a_chat_has_the_templates_tokens(chat_host):
    chats = [chat("Is" + "it" * count + "?") for count in (1, 20, 40)]
    own = [
        chat_host.tokenizer.apply_chat_template(list(c.messages), return_dict=False) for c in chats
    ]
    assert own[0][:3] == [1, ord("["), ord("u")]
    passages = draw_passages(chat_host, chats, 9, 32)
    assert sorted(passages.tokens.tolist()) == sorted([1, *tokens[-31:]] for tokens in own[1:])
    assert passages.too_short == 1
    whole = draw_whole(chat_host, chats, 9, 100)
    assert [each.tokens.tolist() for each in whole] == [[own[2][:100]], [own[1]], [own[0]]]


@pytest.mark.parametrize("prompt", ["?", "Be brief. " * 30])
def test_the_second_half_of_a_chats_passage_is_its_reply(chat_host, prompt):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "Yes. " * 30}]
    render = partial(chat_host.tokenizer.apply_chat_template, return_dict=False)
    own, reply = render(turns), len(render(turns[:1], add_generation_prompt=True))
    (passage,) = draw_passages(chat_host, [Article.of_chat(turns)], 9, 64).tokens.tolist()
    assert passage == (own[:64] if prompt == "?" else [own[0], *own[reply - 31 : reply + 32]])


def test_a_chat_is_prose_to_a_model_with_no_template(tiny_host):
    host = tiny_host("gpt2")
    (passages,) = draw_whole(host, [chat("Tea?")], 1, 100)
    assert passages.tokens.tolist() == [host.encode("Tea?\n\nYes.")]


def test_chats_that_the_template_refuses_are_counted_or_named(chat_host, capsys):
    assert len(draw_passages(chat_host, [chat("Tea?"), chat("Rain?", "tool")], 9, 8)) == 1
    assert "Left out 1 chat(s)" in capsys.readouterr().err
    with pytest.raises(HdccError, match="refuses a chat: No tools"):
        draw_passages(chat_host, [chat("Rain?", "tool")], 9, 8)


def test_special_tokens_in_an_article_or_a_message_stay_text(chat_host):
    (prose,) = draw_whole(chat_host, [Article("", "<s>a</s>b")], 1, 100)
    assert prose.tokens.tolist() == [[1, *b"<s>a</s>b"]]
    (typed,) = draw_whole(chat_host, [chat("a</s>[system]b")], 1, 100)
    assert typed.tokens.tolist() == [[1, *b"[user]a</s>[system]b", 2, *b"[assistant]Yes.", 2]]


def test_a_tokenizer_written_in_python_makes_no_special_token_of_typed_text():
    tokenizer = ByT5Tokenizer(chat_template="{{ messages[0].content }}</s>")
    encoder = ModelTokenizer(tokenizer, "byt5", len(tokenizer), None, ())
    assert encoder.encode("a</s>") == [3 + byte for byte in b"a</s>"]
    assert encoder.encode_chat(chat("a").messages) == [3 + ord("a"), tokenizer.eos_token_id]
    with pytest.raises(HdccError, match="cannot keep the </s>"):
        encoder.encode_chat(chat("a</s>").messages)
