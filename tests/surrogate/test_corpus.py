import json
import textwrap

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.text.corpus import (
    Article,
    leave_out,
    read_articles,
    read_manifest,
    split_articles,
)
from hdcc.surrogate.text.passages import draw_passages, sample, write_articles

ARTICLES = {"Tea": ["Café au lait.", "Чай\u2028and 茶。"], "Rain": ["It fell.", "It stopped."]}
LINES = [
    json.dumps({"title": t, "text": p}, ensure_ascii=False) for t in ARTICLES for p in ARTICLES[t]
]
SQUAD = [{"title": t, "paragraphs": [{"context": p} for p in ps]} for t, ps in ARTICLES.items()]
FORMS = {
    "lines.jsonl": "\n".join(LINES),
    "windows.JSONL": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n\r\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "decomposed.jsonl": "\n".join(LINES).replace("é", "e\u0301"),
    "twice.jsonl": "\n".join([*LINES, json.dumps("It fell.\n\nIt stopped.")]),
    "squad.json": json.dumps({"data": SQUAD}),
    "list.json": "[" + ",".join(LINES) + "]",
}


def prose(sentences, seed=0):
    numbers = np.random.default_rng(seed).integers(10**9, size=sentences)
    return " ".join(f"The count came to {number}." for number in numbers)


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def hashes(articles):
    return {article.sha256 for article in articles}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_articles(tmp_path, name):
    articles = read_articles(written(tmp_path / name, FORMS[name]))
    assert [article.text for article in articles] == ["\n\n".join(p) for p in ARTICLES.values()]


def test_a_folder_gives_an_article_for_each_visible_file(tmp_path):
    written(tmp_path / "a.txt", "\ufeffOne.\r\nTwo.\r\n")
    written(tmp_path / "deeper" / "b.md", "Three.")
    written(tmp_path / "empty.txt", "\n")
    written(tmp_path / ".DS_Store", b"\0\xff")
    assert [article.text for article in read_articles(tmp_path)] == ["One.\nTwo.", "Three."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "x"}\n\n{"body": "y"}', 'line 3 has no "text"'),
        ("a.jsonl", '{"text": "x"}\n{"text": ', "line 2 is not JSON"),
        ("a.json", '{"text": "x"}\n{"text": "y"}', "name it .jsonl"),
        ("a.json", '{"data": [{"paragraphs": [{}]}]}', 'no "context"'),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", '{"id": 1, "content": "y"}', 'no "text" string, only "content"$'),
        ("a.jsonl", '[\n{"text": "x"}\n]', "name it .json if"),
        ("a.json", '[\n{"text": "x",}]', "line 2 is not JSON: .* at column 1[34]$"),
        pytest.param("a.json", "[" * 100_000, "cannot read", id="nested"),
        ("a.txt", '{"text": "x"}\n{"text": "y"}', "holds JSON"),
        ("export", '[\n  {\n    "text": "x"\n  }\n]', "holds JSON"),
        ("a.CSV", "title,text\nTea,Hot", "is a table"),
        ("a.txt", " \n", "there is no text"),
    ],
)
def test_bad_text_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(HdccError, match=message):
        read_articles(written(tmp_path / name, content))


def test_sections_of_plain_text_survive_an_edit_elsewhere(tmp_path):
    before = read_articles(written(tmp_path / "a.txt", prose(2000)))
    assert "".join(section.text for section in before) == prose(2000)
    after = read_articles(written(tmp_path / "b.txt", f"{prose(50, seed=1)} {prose(2000)}"))
    assert len(after) > 20 and len(leave_out(after, hashes(before))) <= 3


@pytest.mark.parametrize("stop", [".", ""])
def test_sections_keep_their_hashes_however_the_file_is_wrapped(tmp_path, stop):
    text = prose(1000).replace(".", stop)
    before = read_articles(written(tmp_path / "a.txt", text))
    wrapped = " \r\n\t".join(textwrap.wrap(text, 50))
    after = read_articles(written(tmp_path / "b.txt", wrapped))
    assert len(before) > 10 and hashes(after) == hashes(before)
    assert "".join(section.text for section in after) == wrapped.replace("\r", "")
    assert all(section.text[0] == " " for section in after[1:])


def test_a_file_is_recognised_whether_read_alone_or_in_its_folder(tmp_path):
    sections, whole = (
        read_articles(written(tmp_path / "a.txt", prose(500))),
        read_articles(tmp_path),
    )
    assert len(sections) > len(whole) == 1
    assert leave_out(sections, hashes(whole)) == leave_out(whole, hashes(sections[1:2])) == []


def test_splits_are_disjoint_seeded_and_blind_to_order(tiny_text):
    articles = read_articles(tiny_text)
    parts = split_articles(articles, [0.25, 0.01], seed=1)
    assert [len(part) for part in parts] == [17, 6, 1]
    assert set().union(*map(hashes, parts)) == hashes(articles)
    assert parts == split_articles(articles[::-1], [0.25, 0.01], seed=1)
    assert parts != split_articles(articles, [0.25, 0.01], seed=2)
    with pytest.raises(HdccError, match="too few"):
        split_articles(articles[:1], [0.1])


def test_a_manifest_without_hashes_is_refused(tmp_path):
    with pytest.raises(HdccError, match="lists no article hashes"):
        read_manifest(written(tmp_path / "notes.txt", "Tea"))


@pytest.mark.parametrize(("family", "bos"), [("llama", 1), ("gpt2", None)])
def test_passages_have_one_bos_where_the_model_wants_one(tiny_host, host_name, family, bos):
    host = tiny_host(family, host_name)
    text = ("<s>" if bos else "") + "abcdefgh"
    tokens = draw_passages(host, [Article("", text)], 1, 9 if bos else 8).tokens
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
    with pytest.raises(HdccError, match="no article has 201 tokens"):
        draw_passages(host, articles, 1, 201)
    with pytest.raises(HdccError, match="past the context"):
        draw_passages(host, articles, 1, 257)


def test_a_long_passage_spans_sections_of_plain_text(tiny_host, tmp_path, monkeypatch):
    monkeypatch.setattr("hdcc.surrogate.text.corpus.SHORTEST_SECTION", 20)
    sections = read_articles(written(tmp_path / "a.txt", prose(40)))
    passages = draw_passages(tiny_host("gpt2"), sections, 3, 256)
    assert [bytes(row).decode() in prose(40) for row in passages.tokens.tolist()] == [True] * 3


def test_tokens_are_sampled_in_proportion():
    shares = {3: 0.1, 255: 0.2, 256: 0.3, 599: 0.4}
    logits = np.full((4000, 600), -np.inf, np.float32)
    logits[:, list(shares)] = np.log(list(shares.values()))
    tokens, counts = np.unique(sample(logits, np.random.default_rng(0)), return_counts=True)
    assert dict(zip(tokens, counts / 4000, strict=True)) == pytest.approx(shares, abs=0.025)


def test_written_text_is_seeded(tiny_host, host_name):
    host = tiny_host("llama", host_name)
    first, again, other = (write_articles(host, 3, 12, seed) for seed in (0, 0, 1))
    assert first == again and not hashes(first) & hashes(other)
    assert draw_passages(host, first, 3, 12).tokens.shape == (3, 12)
