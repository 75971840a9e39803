from contextlib import ExitStack

import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import load

from ...checkpoints import TEMPLATE, VOCABULARY, byte_tokenizer, saved, tiny_model
from .serving import CONTEXT, serving

THINKING = "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}"


@pytest.fixture(scope="session")
def served_file(tmp_path_factory):
    """A random Llama with room in its context for tools, and with the tokens of reasoning."""
    folder = tmp_path_factory.mktemp("served")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    network = tiny_model(depth=1, context=CONTEXT, vocab_size=VOCABULARY + 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
        compile_model(saved(network, folder / "llama", tokenizer)).save(folder / "tiny.hdc")
    return folder / "tiny.hdc"


@pytest.fixture(scope="session")
def model(served_file):
    return load(served_file, threads=1)


@pytest.fixture(scope="session")
def server(model):
    with serving(model) as running:
        yield running


@pytest.fixture(scope="session")
def thinker(served_file):
    """A server of the same model, with a template that opens the reasoning on request."""
    model = load(served_file, threads=1)
    model.text.template = TEMPLATE + THINKING
    with serving(model) as running:
        yield running


@pytest.fixture
def serve(model):
    """Starts a server of the test's own, with any options of `create_app`."""
    with ExitStack() as stack:
        yield lambda model=model, **options: stack.enter_context(serving(model, **options))
