"""The README's first example, on a real instruction model."""

import subprocess
import sys

import pytest
import torch
import transformers
from hdcc.compiler import compile_model
from hdcc.runtime import load

from ...checkpoints import kl, logits_of

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "model.hdc"
    compile_model(NAME).save(path)
    return path


def test_it_is_the_model_of_transformers_in_half_the_bytes(path):
    model, tokenizer = load(path), transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": "Écris un poème sur la mer \N{WATER WAVE}, puis `sorted`."}]
    ids = model.encode_chat(chat)
    assert ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ids += model.generate(ids, 100, temperature=1, seed=4)
    native = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    assert kl(logits_of(native, ids), model(ids)) < 0.004
    assert model.size < 138_000_000
    assert (model.name, model.licence) == (NAME, "apache-2.0")


def test_it_chats_and_remembers(path):
    said = f"{QUESTION}\nWhich river runs through that city?\n"
    command = [sys.executable, "-m", "hdcc.tools", "chat", path, "--tokens", "60"]
    first, second = subprocess.check_output(command, input=said, text=True).split("\n", 1)
    assert "Paris" in first and "Seine" in second
