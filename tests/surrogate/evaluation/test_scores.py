from dataclasses import replace

import numpy as np
import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate.evaluation import Replacement, Scores, paired, score, summarise
from hdcc.surrogate.text.passages import draw_passages
from hdcc.surrogate.text.reading import read_articles

SKIP = [Replacement((2, 3), lambda x: x)]


@pytest.fixture
def host(tiny_host, host_name):
    return tiny_host("llama", host_name)


@pytest.fixture
def passages(host, tiny_text):
    return draw_passages(host, read_articles(tiny_text), 6, 16)


def test_figures_are_those_of_the_model_with_its_blocks_deleted(tiny_host, tiny_text, monkeypatch):
    import torch

    monkeypatch.setattr("hdcc.surrogate.hosts.interface.LOGITS_AT_ONCE", 128 * 7)
    monkeypatch.setattr("hdcc.surrogate.hosts.interface.STATES_AT_ONCE", 64 * 64 * 4)
    host = tiny_host()
    passages = draw_passages(host, read_articles(tiny_text), 6, 64)
    figures = summarise(score(host, passages, {"skip": SKIP}, scored=8))["skip"]

    ids = torch.tensor(passages.tokens, device=host.device)
    native = host.model(ids, use_cache=False).logits[:, 56:].double().log_softmax(-1)
    del host.blocks[2:4]
    cut = host.model(ids, use_cache=False).logits[:, 56:].double().log_softmax(-1)
    kl = (native.exp() * (native - cut)).sum(-1)
    assert figures["kl"] == pytest.approx(kl.mean().item(), rel=1e-4)
    assert figures["kl_by_position"] == pytest.approx(kl.mean(0).tolist(), rel=1e-4)
    assert figures["kl_percentiles"]["90"] == pytest.approx(kl.quantile(0.9).item(), rel=1e-4)
    assert (figures["agreed"], figures["positions"]) == (
        (native.argmax(-1) == cut.argmax(-1)).sum(),
        48,
    )
    for key, logs in {"perplexity": cut, "native_perplexity": native}.items():
        expected = (-logs[:, :-1].gather(-1, ids[:, 57:, None]).mean()).exp().item()
        assert figures[key] == pytest.approx(expected, rel=1e-4)
    assert figures["endpoint_error"] == 1


def test_the_true_update_in_the_last_window_gives_kl_zero(host, passages):
    true = host.trajectory(passages.tokens, [4, 6])
    rows = {
        "true": [Replacement((4, 5), lambda x: x + (true[6] - true[4]))],
        "half": [Replacement((4, 5), lambda x: x + (true[6] - true[4]) / 2)],
    }
    figures = summarise(score(host, passages, rows, scored=16))
    assert abs(figures["true"]["kl"]) < 1e-6 < 1e-3 < figures["half"]["kl"]
    assert figures["true"]["agreement"] == 1
    assert figures["half"]["endpoint_error"] == pytest.approx(0.5)


def test_the_prefix_runs_once_for_all_rows(host, passages):
    rows = {f"row {n}": SKIP for n in range(4)}
    calls = []

    def count(index, block, *args, **kwargs):
        calls.append(index)
        return block(*args, **kwargs)

    with host._intercepting(count):
        score(host, passages, rows, scored=8)
    assert np.bincount(calls).tolist() == [1, 1, 1, 1, 5, 5]


def test_only_a_later_window_receives_an_altered_input(host, passages):
    rows = {"joint": [Replacement((4, 4), lambda x: x), Replacement((1, 2), lambda x: x)]}
    change = score(host, passages, rows, scored=8).rows["joint"].input_change
    assert (change[:, 0] == 0).all() and (change[:, 1] > 0).all()


def test_merged_shards_give_the_figures_of_the_whole(host, passages):
    whole = summarise(score(host, passages, {"skip": SKIP}, 8))["skip"]
    shards = [score(host, passages[rank::2], {"skip": SKIP}, 8) for rank in range(2)]
    for key, value in summarise(Scores.merge(shards))["skip"].items():
        assert value == pytest.approx(whole[key], rel=1e-4)


def test_overlapping_windows_and_too_many_positions_are_refused(host, passages):
    with pytest.raises(HdccError, match="do not overlap"):
        score(host, passages, {"both": [*SKIP, Replacement((3, 4), None)]}, 8)
    with pytest.raises(HdccError, match="cannot score 17 positions"):
        score(host, passages, {"skip": SKIP}, 17)


def scores_with(groups, **kls):
    from hdcc.surrogate.evaluation.scores import RowScores

    ones = np.ones((len(groups), 1))
    rows = {name: RowScores(kl, kl < 1, ones, ones, ones, ones, ones) for name, kl in kls.items()}
    return Scores(rows, ones, groups)


def test_intervals_resample_articles_and_not_passages():
    levels = np.random.default_rng(0).normal(5, 1, 40)
    groups = np.repeat(np.arange(40), 25)
    scores = scores_with(groups, row=levels[groups, None] * np.ones(8))
    low, high = summarise(scores)["row"]["kl_interval"]
    assert high - low == pytest.approx(2 * 1.96 * levels.std() / np.sqrt(40), rel=0.1)
    assert summarise(replace(scores, groups=groups * 0))["row"]["kl_interval"] is None


def test_pairing_finds_a_difference_far_smaller_than_the_spread():
    random = np.random.default_rng(0)
    base, noise = random.uniform(1, 9, (30, 1)) * np.ones(8), random.normal(0, 0.01, (30, 8))
    scores = scores_with(
        np.arange(30), a=base, b=base + 0.01 + noise, c=base + noise - noise.mean()
    )
    clear = paired(scores, "a", "b")
    assert clear["kl_interval"][0] < clear["kl"] < clear["kl_interval"][1] < 0
    assert clear["kl_crosses_zero"] is False
    assert paired(scores, "a", "c")["kl_crosses_zero"] is True
