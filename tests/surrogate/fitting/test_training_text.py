"""What a mesh is trained on: the lengths, the blend, and whose text its samples are."""

import string

import numpy as np
import pytest
from hdcc.surrogate.fitting import Recipe, Source, Store, fit, split_text
from hdcc.surrogate.fitting.lengths import Lengths
from hdcc.surrogate.fitting.mix import Mix
from hdcc.surrogate.text.corpus import Article
from hdcc.surrogate.text.reading import read_articles

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def letters(count, seed):
    return "".join(np.random.default_rng(seed).choice(list(string.ascii_letters), count))


def rows_of(mix):
    return [bytes(row) for chunk in mix.chunks for row in chunk.tolist()]


def test_every_batch_has_one_length_and_a_pass_has_every_passage_once():
    mix = Mix.dealt([np.zeros((64, 64), int), np.ones((32, 256), int), np.full((2, 2048), 2)])
    assert mix.size == 16_384 and set(mix.first(6000).lengths) == {64, 256, 2048}
    for seed in (None, [3]):
        batches = mix.batches(512, seed)
        assert sorted(np.concatenate(batches)) == list(range(98))
        assert {mix.rows(batch).shape for batch in batches} == {(8, 64), (2, 256), (1, 2048)}
    passages, starts = Mix.dealt([np.zeros((1, 4), int), np.zeros((1, 10), int)]).stretches(4)
    assert list(zip(passages, starts, strict=True)) == [(0, 0), (1, 0), (1, 4), (1, 6)]


@pytest.mark.parametrize("short", [2, 31, 64, 100, 256])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_lengths_add_up_to_the_text_asked_for(tiny_host, family, short):
    host = tiny_host(family)
    for host.context in (256, 1000, 8192):
        for passages in (1, 7, 300, 4096):
            counts = Lengths(host, short).counts(passages * short)
            size = sum(length * count for length, count in counts.items())
            assert (passages - 1) * short < size <= passages * short
            assert min(counts) >= short and max(counts) <= host.context
    longest = max(Lengths(host, short).counts(1 << 16))
    assert longest == (8192 if family == "gpt2" else 1024)


@pytest.mark.parametrize("blend", [0, 0.25, None])
def test_every_learned_position_is_trained_on_even_if_no_article_is_that_long(
    tiny_host, tmp_path, blend
):
    articles = [Article("", letters(40, n)) for n in range(80)]
    source = Source() if blend is None else Source(articles, blend=blend)
    split = split_text(Store(tiny_host("gpt2"), tmp_path), source, 64, 16, validation=2)
    assert split.train.lengths.min() == 16 and split.train.lengths.max() == 256
    share = split.written_tokens / split.train.size
    assert share == pytest.approx(1 if blend is None else blend, abs=0.02)


def test_written_text_reaches_the_positions_that_a_tiny_text_cannot(tiny_host, tmp_path):
    source = Source([Article("", letters(40, n)) for n in range(4)])
    split = split_text(Store(tiny_host("gpt2"), tmp_path), source, 64, 16)
    assert split.train.lengths.max() == 256


def test_a_small_text_is_blended_in_proportion_and_validates_alone(bench, tiny_text):
    texts = [article.text.encode() for article in read_articles(tiny_text)]
    split = split_text(bench()[0], Source.read(tiny_text), 4096, 32)
    own = [row for row in rows_of(split.train) if any(row[1:] in text for text in texts)]
    assert sum(map(len, own)) == split.train.size - split.written_tokens
    assert split.written_tokens / split.train.size == pytest.approx(1 / 8, abs=0.01)
    assert all(any(row[1:] in text for text in texts) for row in rows_of(Mix.of(split.validation)))


def test_chats_keep_their_starts_and_their_replies(tiny_host, tmp_path):
    host = tiny_host("llama")
    host.tokenizer.chat_template = TEMPLATE
    turns = [[("user", letters(30, n)), ("assistant", letters(50, 99 + n))] for n in range(30)]
    chats = [Article.of_chat([{"role": r, "content": c} for r, c in chat]) for chat in turns]
    rows = rows_of(split_text(Store(host, tmp_path), Source(chats, blend=0), 64, 16).train)
    whole = [f"u:{asked}\2a:{reply}\2".encode() for (_, asked), (_, reply) in turns]
    assert len(rows) == 4 and all(any(row[1:].startswith(c) for c in whole) for row in rows)
    written = rows_of(split_text(Store(host, tmp_path), Source(), 96, 16, validation=1).train)
    assert {len(row) for row in written if row.startswith(b"\1u:")} == {256}


@pytest.mark.parametrize("blend", [0, 0.5])
@pytest.mark.parametrize("keep_text", [False, True])
def test_samples_are_of_the_users_text_only_when_asked(bench, tiny_text, blend, keep_text):
    store, articles = bench()[0], read_articles(tiny_text)
    split = split_text(store, Source(articles, keep_text=keep_text, blend=blend), 64, 32)
    mesh = fit(store, split, (0, 0), Recipe(["bias"])).mesh
    # The first block's input is the embedding, so here the text can be read back exactly.
    table = store.host.model.get_input_embeddings().weight.numpy()
    read = np.abs(mesh.samples[:, 1:, None] - table).sum(-1).argmin(-1).tolist()
    quoted = [any(bytes(row[:12]) in a.text.encode() for a in articles) for row in read]
    assert quoted == [keep_text] * 4
