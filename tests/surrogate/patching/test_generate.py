"""`hdcc generate` on a saved, patched model."""

import json
import subprocess
import sys

import pytest
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, save_model
from hdcc.tools.cli.app import build
from typer.testing import CliRunner


def generated(folder, *arguments):
    command = ["generate", str(folder), *arguments, "--json", "--tokens", "8"]
    return json.loads(CliRunner().invoke(build(), command, catch_exceptions=False).stdout)


def test_generate_runs_in_a_new_process_without_the_other_host_or_the_removed_weights(
    tiny, host_name, program, tmp_path
):
    """The config claims blocks of 1.6 terabytes each: making any of them would be fatal."""
    driver = tiny(host=host_name)
    save_model(attach(driver.model, program(0, 5)), tmp_path, driver.tokenizer)
    config = json.loads((tmp_path / "config.json").read_text()) | {"intermediate_size": 2**31 - 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    absent = "torch" if host_name == "mlx" else "mlx"
    script = f"import sys; sys.modules['{absent}'] = None; import hdcc.tools.__main__"
    command = [sys.executable, "-c", script, "generate", tmp_path, "Once", "--tokens", "6"]
    result = subprocess.run(command, capture_output=True, text=True)
    expected = driver.greedy_uncached(driver.tokenizer.encode("Once"), 6)
    text = driver.tokenizer.decode(expected, skip_special_tokens=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.rstrip("\n") == text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def test_generate_samples_by_seed_and_refuses_what_cannot_run(tiny, host_name, program, tmp_path):
    driver = tiny("gpt2", host_name)
    save_model(attach(driver.model, program()), tmp_path, driver.tokenizer)

    def generate(*arguments):
        return generated(tmp_path, *arguments)

    samples = [generate("a", "--temperature", "2", "--seed", seed)["tokens"] for seed in "112"]
    assert samples[0] == samples[1] != samples[2]
    assert generate("a", "--temperature", "1e-45")["tokens"] == generate("a")["tokens"]
    assert len(generate("a" * 254)["tokens"]) == 2
    for message, arguments in {
        "256 tokens, and the model's context is 256": ["a" * 256],
        "prompt is empty": [""],
        "no chat template": ["a", "--chat"],
        "not UTF-8": ["caf\udce9"],
        "the seed is from": ["a", "--seed", str(2**64)],
        "finite number from 0 up, not inf": ["a", "--temperature", "inf"],
        "no host 'jax'": ["a", "--host", "jax"],
        "engine.*slow": ["a", "--engine", "slow"],
    }.items():
        with pytest.raises(HdccError, match=message):
            generate(*arguments)


def test_the_options_alone_decide_the_text_in_either_host_and_engine(tiny, program, tmp_path):
    driver = tiny("qwen3", dtype="float16")
    driver.tokenizer.chat_template = "{% for turn in messages %}[{{ turn.content }}]{% endfor %}"
    attach(driver.model, program())
    expected = driver.greedy_uncached(driver.tokenizer.encode("[a]"), 8)
    stop = expected[5]
    driver.model.generation_config.update(
        num_beams=3, num_return_sequences=2, repetition_penalty=9.0, eos_token_id=[2, stop]
    )
    save_model(driver.model, tmp_path, driver.tokenizer)
    for host in ("transformers", "mlx"):
        for options in (["--engine", "literal"], ["--temperature", "2e-6"]):
            made = generated(tmp_path, "a", "--chat", "--host", host, *options)["tokens"]
            assert made == expected[: expected.index(stop) + 1]


def test_a_special_token_typed_in_a_chat_stays_text(tiny, host_name, program, tmp_path):
    driver = tiny("qwen3")
    driver.tokenizer.chat_template = "{{ messages[0].content }}</s>"
    attach(driver.model, program())
    expected = driver.greedy_uncached([*b"a</s><s>", 2], 3)
    assert expected != driver.greedy_uncached([97, 2, 1, 2], 3)
    save_model(driver.model, tmp_path, driver.tokenizer)
    assert generated(tmp_path, "a</s><s>", "--chat", "--host", host_name)["tokens"][:3] == expected
