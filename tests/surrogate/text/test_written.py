import numpy as np
import pytest
from hdcc.compiler.prompts import FITTING, SCORING
from hdcc.surrogate.text.written import sample, write

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def test_written_text_is_seeded_and_has_every_kind_but_chats(tiny_host, host_name):
    host = tiny_host("llama", host_name)
    first, again, other = (write(host, FITTING, 6, 40, seed) for seed in (0, 0, 1))
    assert first.tokens.shape == (6, 40) and (first.tokens[:, 0] == 1).all()
    assert np.array_equal(first.tokens, again.tokens)
    assert not np.array_equal(first.tokens, other.tokens)
    assert set(first.kinds) == set(SCORING) - {"chat"}
    assert len(first.passages("code")) == first.kinds.count("code") < len(first.passages())


def test_a_long_passage_is_pieces_of_one_kind_after_one_bos(tiny_host):
    prompts = {"prose": ["abcdefgh"], "code": ["ABCDEFGH"]}
    rows = write(tiny_host("llama"), prompts, 2, 21, longest_piece=8).tokens.tolist()
    assert list(map(bytes, rows)) == [b"\1abcdefgabcdefgabcdef", b"\1ABCDEFGABCDEFGABCDEF"]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("chat", b"\1u:Hi\2a:x\2u:Hi\2a:x\2"), ("prose", b"\1Hi\n\nHi\n\nHi\n\nHi\n\nHi")],
)
def test_where_the_model_ends_a_text_the_next_prompt_follows(tiny_host, kind, expected):
    host = tiny_host("llama")
    host.tokenizer.chat_template = TEMPLATE
    # This model answers a colon with an x, and anything else with its end token.
    host.decoder = lambda: lambda ids: 99 * np.eye(128)[np.where(ids[:, 0] == 58, 120, 2)]
    assert bytes(write(host, {kind: ["Hi"]}, 1, 19).tokens[0].tolist()) == expected


def test_tokens_are_sampled_in_proportion():
    shares = {3: 0.1, 255: 0.2, 256: 0.3, 599: 0.4}
    logits = np.full((4000, 600), -np.inf, np.float32)
    logits[:, list(shares)] = np.log(list(shares.values()))
    tokens, counts = np.unique(sample(logits, np.random.default_rng(0)), return_counts=True)
    assert dict(zip(tokens, counts / 4000, strict=True)) == pytest.approx(shares, abs=0.025)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_a_fast_host_decodes_token_by_token_as_it_reads_a_whole_passage(tiny_host, family):
    host = tiny_host(family, dtype="bfloat16", fast=True)
    tokens, step = np.random.default_rng(0).integers(4, 128, (3, 12)), host.decoder()
    last = [step(tokens[:, n : n + 1]) for n in range(12)][-1]
    whole = host.numpy(host.logits(host.final_states(tokens)[:, -1]))
    assert np.linalg.norm(last - whole) < 0.03 * np.linalg.norm(whole)


def test_a_template_that_refuses_chats_leaves_the_other_kinds(tiny_host, capsys):
    host = tiny_host("llama")
    host.tokenizer.chat_template = "{{ raise_exception('a system prompt must come first') }}"
    assert set(write(host, FITTING, 5, 8).kinds) == set(FITTING) - {"chat"}
    assert "a system prompt must come first" in capsys.readouterr().err
