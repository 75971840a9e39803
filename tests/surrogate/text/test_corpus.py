import textwrap

import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.text.corpus import Article, leave_out, split_articles
from hdcc.surrogate.text.reading import read_articles, read_manifest


def hashes(articles):
    return {article.sha256 for article in articles}


def test_sections_of_plain_text_survive_an_edit_elsewhere(written, prose):
    before = read_articles(written("a.txt", prose(2000)))
    assert "".join(section.text for section in before) == prose(2000)
    after = read_articles(written("b.txt", f"{prose(50, seed=1)} {prose(2000)}"))
    assert len(after) > 20 and len(leave_out(after, hashes(before))) <= 3


@pytest.mark.parametrize("stop", [".", ""])
def test_sections_keep_their_hashes_however_the_file_is_wrapped(written, prose, stop):
    text = prose(1000).replace(".", stop)
    before = read_articles(written("a.txt", text))
    wrapped = " \r\n\t".join(textwrap.wrap(text, 50))
    after = read_articles(written("b.txt", wrapped))
    assert len(before) > 10 and hashes(after) == hashes(before)
    assert "".join(section.text for section in after) == wrapped.replace("\r", "")
    assert all(section.text[0] == " " for section in after[1:])


def test_a_file_is_recognised_whether_whole_or_in_sections(written, prose):
    sections, whole = read_articles(written("a.txt", prose(500))), [Article("", prose(500))]
    assert len(sections) > 1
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


def test_a_manifest_without_hashes_is_refused(written, prose):
    with pytest.raises(HdccError, match="lists no article hashes"):
        read_manifest(written("notes.txt", "Tea"))


def test_text_with_no_stop_and_no_space_has_sections(written):
    text = "".join(chr(0x4E00 + n * n % 4999) for n in range(20_000))
    sections = read_articles(written("a.txt", text))
    assert len(sections) > 5 and "".join(section.text for section in sections) == text


def test_each_set_gets_an_article_that_fills_a_passage():
    articles = [Article("", f"{n} " * (200 if n < 2 else 1)) for n in range(40)]

    def long(article):
        return len(article.text) > 100

    for seed in range(5):
        sets = split_articles(articles, [0.1], seed, long)
        assert [sum(map(long, each)) for each in sets] == [1, 1]
        assert sum(map(len, sets)) == len(set().union(*map(hashes, sets))) == 40
    with pytest.raises(
        HdccError, match=r"40 article\(s\), 2 can fill a passage, too few to keep 3"
    ):
        split_articles(articles, [0.1, 0.1], 0, long)
