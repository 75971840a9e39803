import base64
import json

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.text.corpus import Article, sections_of
from hdcc.surrogate.text.overlap import Seen, apart_from

LICENCE = "Anyone may copy this text and change it, so long as this very notice stays with it. " * 3


@pytest.fixture(scope="module")
def fitted(prose):
    return [Article("", prose(60, seed)) for seed in range(20)]


@pytest.fixture(scope="module")
def others(prose):
    return [Article("", prose(60, seed)) for seed in range(100, 120)]


def stored(articles, room=400):
    """As it comes back from a mesh."""
    hashes = {"articles": {"train": [article.sha256[:10] for article in articles]}}
    return Seen.recorded_in(json.loads(json.dumps(hashes | Seen.of(articles, room).record())))


def test_other_text_is_held_out_beside_whole_fitted_articles(fitted, others):
    assert stored(fitted).check([*fitted[:3], *others]) == (others, fitted[:3], None)


@pytest.mark.parametrize("arrangement", ["joined", "shouted", "paragraphs", "chats"])
def test_fitted_text_in_another_arrangement_is_never_held_out(fitted, others, arrangement):
    texts = [article.text for article in fitted]
    pieces = [text[at : at + 400] for text in texts for at in range(0, len(text), 400)]
    articles = {
        "joined": list(sections_of(Article("", "\n\n".join(texts[::-1])))),
        "shouted": [Article("", text.upper().replace(".", " !")) for text in texts],
        "paragraphs": [Article("", pieces[n]) for n in np.random.default_rng(0).permutation(40)],
        "chats": [Article.of_chat([{"role": "user", "content": f"Read: {t}"}]) for t in texts],
    }[arrangement]
    overlap = stored(fitted).check([*articles, *others])
    assert "another arrangement" in overlap.doubt
    assert overlap.seen and set(others) <= set(overlap.fresh)
    assert arrangement == "paragraphs" or overlap.fresh == others


def test_marks_take_the_room_given_and_one_for_each_article(fitted):
    assert 200 < len(Seen.of(fitted, 400).record()["marks"]) <= 400
    assert len(base64.b64decode(Seen.of(fitted, 0).record()["marks"])) == 5 * len(fitted)


def test_a_shared_licence_is_no_overlap(fitted, others):
    first, second = ([Article("", LICENCE + a.text) for a in each] for each in (fitted, others))
    assert apart_from(first, second[:1]) == first


def test_articles_that_share_a_paragraph_are_kept_apart(fitted, others):
    quoting = Article("", others[0].text + fitted[3].text[200:700])
    assert apart_from(fitted, [quoting, fitted[5]]) == fitted[:3] + fitted[4:5] + fitted[6:]


def test_what_could_not_be_checked_is_in_doubt(fitted, others):
    unmarked = {"articles": {"train": [fitted[0].sha256[:10]]}}
    for provenance in ({}, unmarked):
        assert "no marks" in (Seen.recorded_in(provenance) | stored(fitted)).check(others).doubt
    assert Seen.recorded_in(unmarked).check(fitted).seen == fitted[:1]
    assert "no marks" in stored([Article("", "Too short to mark.")]).check(others).doubt
    assert "so short" in stored(fitted).check([Article("", "A line.")]).doubt
    assert Seen.recorded_in({"articles": {"train": []}}).check(others).doubt is None
    with pytest.raises(HdccError, match="damaged"):
        Seen.recorded_in({"marks": 3})
