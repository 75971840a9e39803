from collections import Counter

import pytest
from hdcc.compiler.prompts import FITTING, SCORING, SHARES, mixed


def test_no_prompt_serves_both_fitting_and_scoring():
    assert set(FITTING) == set(SCORING) == set(SHARES)
    texts = [text for prompts in (FITTING, SCORING) for same in prompts.values() for text in same]
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize("chat", [False, True])
def test_a_mix_has_each_kind_in_its_share_from_the_start(chat):
    mix = mixed(FITTING, 400, chat=chat)
    shares = {kind: share for kind, share in SHARES.items() if chat or kind != "chat"}
    assert {prompt.kind for prompt in mix[: len(shares)]} == set(shares)
    for count in (40, 400):
        counts = Counter(prompt.kind for prompt in mix[:count])
        for kind, share in shares.items():
            assert counts[kind] == pytest.approx(count * share / sum(shares.values()), abs=2)


def test_a_mix_uses_every_prompt_before_any_comes_again():
    code = [text for kind, text in mixed(FITTING, 400, seed=3) if kind == "code"]
    assert sorted(code[: len(FITTING["code"])]) == sorted(FITTING["code"])
    assert mixed(FITTING, 20, seed=3) == mixed(FITTING, 20, seed=3) != mixed(FITTING, 20, seed=4)
