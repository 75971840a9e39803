"""canitoolcall's fixtures, judged by its own checks. `pytest -s` prints each family's figure.

Each reply is parsed whole, a character at a time, and in five sets of random pieces. Its fixtures
for models that hdcc does not compile, such as Llama 4 and DeepSeek V3.1, are left out.
"""

import random

import pytest
from hdcc.runtime.generation.tools.definitions import read_tools
from hdcc.runtime.generation.tools.formats import reasoning_format
from hdcc.runtime.generation.tools.reply import ReplyShape

from .replies import FORMATS, cut, parsed

checks = pytest.importorskip("canitoolcall.checks")
fixtures = pytest.importorskip("canitoolcall.fixtures")
results = pytest.importorskip("canitoolcall.results")

# For each family: the start of a variant's name, its format, and the marker of its reasoning.
VARIANTS = {
    "llama": [("llama3", "llama", "")],
    "qwen3-hermes": [("", "hermes", "<think>")],
    "qwen3-xml": [("", "qwen-xml", "<think>")],
    "mistral": [
        ("v3", "mistral-list", ""),
        ("v11-think-text", "mistral", "<think>"),
        ("", "mistral", "[THINK]"),
    ],
    "deepseek": [("deepseek-v3$", "deepseek", "<think>")],
    "gemma4": [("", "gemma", "<|channel>")],
    "gpt-oss": [("", "harmony", "<|channel|>analysis<|message|>")],
}
# These expect the text of a call that is cut short, or is to no tool, to be dropped. It is content.
KNOWN_FAILURES = {
    "qwen3-hermes/truncated-second-parallel-call",
    "gemma4/truncated-second-parallel-call",
    "gpt-oss/llamacpp-builtin-python-recipient",
    "gemma4/vllm-text-before-call",  # It drops the space before a call, which two others keep.
}


def result_of(shape, pieces):
    reply = parsed(shape, pieces)
    calls = tuple(results.ParsedToolCall(*call) for call in reply.calls)
    return results.ParseResult(reply.content, reply.reasoning, calls)


def shape_of(fixture, family):
    model = family.reference_for(fixture.reference_model)
    for start, name, marker in VARIANTS[family.slug]:
        if f"{model.variant}$".startswith(start):
            prompt = fixture.generation_prompt or model.default_generation_prompt
            return ReplyShape(
                FORMATS[name],
                read_tools(fixture.tools),
                reasoning=reasoning_format([marker]),
                reasoning_is_open=prompt.rstrip().endswith("<think>"),
            )
    return None


@pytest.mark.parametrize("slug", VARIANTS)
def test_fixtures_pass_strictly(slug):
    family, rng, verdicts = fixtures.load_family(slug), random.Random(0), {}
    for fixture in fixtures.load_fixtures([fixtures.default_fixtures_dir() / slug]):
        if shape := shape_of(fixture, family):
            text = fixture.raw_output
            cuts = {"token": list(text)} | {f"rand:{n}:8": cut(text, rng) for n in range(1, 6)}
            streams = {name: result_of(shape, pieces) for name, pieces in cuts.items()}
            seen = results.Observation(result_of(shape, [text]), streams)
            rows = checks.run_checks(fixture, family, seen)
            verdicts[fixture.id] = {r.detail for r in rows if r.status != results.Status.PASS}
    failures = {name: details for name, details in verdicts.items() if details}
    print(f"\n{slug}: {len(verdicts) - len(failures)} of {len(verdicts)}")
    assert len(verdicts) > 10
    assert {name: why for name, why in failures.items() if name not in KNOWN_FAILURES} == {}
