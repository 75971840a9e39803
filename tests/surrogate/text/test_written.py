import numpy as np
import pytest
from hdcc.surrogate.text.passages import draw_passages, sample, write_articles


def hashes(articles):
    return {article.sha256 for article in articles}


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
