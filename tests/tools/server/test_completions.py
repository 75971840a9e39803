import numpy as np
import pytest

from .serving import COMPLETIONS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, of this API


def complete(server, **options):
    return server.openai.completions.create(**{"model": "any", "seed": 1} | options)


def test_text_and_token_ids_are_the_same_prompt(server, model):
    ids = model.encode("Once")
    expected = model.decode(model.generate(ids, 16, temperature=1.0, seed=1))
    for prompt in "Once", ids, ["Once"], [ids]:
        assert complete(server, prompt=prompt).choices[0].text == expected


def test_each_of_several_prompts_gets_what_it_would_alone(server):
    together = complete(server, prompt=["One", "Three"], n=2)
    alone = [complete(server, prompt=prompt, n=2) for prompt in ("One", "Three")]
    assert [c.text for c in together.choices] == [c.text for each in alone for c in each.choices]
    assert together.usage.prompt_tokens == sum(each.usage.prompt_tokens for each in alone)


def test_echo_puts_the_prompt_first(server):
    plain = complete(server, prompt="Once").choices[0].text
    assert complete(server, prompt="Once", echo=True).choices[0].text == "Once" + plain
    assert complete(server, prompt="Once", echo=True, max_tokens=0).choices[0].text == "Once"


def test_log_probabilities_are_the_models(server, model):
    answer = server.post(COMPLETIONS, logprobs=2, regex="aé[b-z]", receipt=True).json()
    scores, receipt = answer["choices"][0]["logprobs"], answer["receipt"]
    logits = model(receipt["request"]["prompt"] + receipt["tokens"])[-5:-1].astype(np.float64)
    expected = logits[range(4), receipt["tokens"]] - np.log(np.exp(logits).sum(axis=1))
    assert scores["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert scores["tokens"][:3] == ["a", r"bytes:\xc3", r"bytes:\xa9"]
    assert scores["text_offset"] == [0, 1, 2, 2]
    assert all(len(top) in (2, 3) for top in scores["top_logprobs"])


def test_a_stop_token_ends_the_reply(server):
    tokens = server.post(COMPLETIONS, seed=1, receipt=True, ignore_eos=True).json()["receipt"][
        "tokens"
    ]
    answer = server.post(
        COMPLETIONS, seed=1, receipt=True, ignore_eos=True, stop_token_ids=[tokens[3]]
    ).json()
    assert answer["receipt"]["tokens"] == tokens[: tokens.index(tokens[3])]
