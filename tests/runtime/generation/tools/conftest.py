# ruff: noqa: RUF001

import pytest
from hdcc.compiler import compile_model
from hdcc.runtime import load

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "[THINK]", "[/THINK]"]
SPECIAL += [f"<|{name}|>" for name in ("start", "end", "message", "channel", "constrain", "call")]
SPECIAL += ["<|tool_call>", "<tool_call|>", "<|tool_call|>", "<|tool_call_start|>"]
# Qwen and DeepSeek add these to their tokenizers without calling them special.
ADDED = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<｜tool▁sep｜>"]
ADDED += [f"<｜tool▁{what}▁{side}｜>" for what in ("call", "calls") for side in ("begin", "end")]


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """Loads a random model with some template. Its markers are tokens, or else spelled in bytes."""
    from ....checkpoints import byte_tokenizer, saved, tiny_model

    folder = tmp_path_factory.mktemp("chat")

    def with_template(template, marker_tokens=False):
        path = folder / f"{marker_tokens}.hdc"
        if not path.exists():
            tokenizer = byte_tokenizer()
            if marker_tokens:
                tokenizer.add_tokens(SPECIAL, special_tokens=True)
                tokenizer.add_tokens(ADDED)
            model = tiny_model(depth=1, context=4096, vocab_size=len(tokenizer))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("hdcc.compiler.model.pipeline.PASSAGE_TOKENS", 32)
                compile_model(saved(model, folder / path.stem, tokenizer)).save(path)
        loaded = load(path)
        loaded.text.template = template
        return loaded

    return with_template
