"""What libraries keep for themselves, which would let a long-running server's memory creep up."""

from ...runtime import Model


def forget_words(model: Model) -> None:
    """Switch off the tokenizer's cache of words, which keeps megabytes of prompts in each thread.

    Tokenizing then takes about a third longer, which is under a microsecond for a token.
    """
    if resize := getattr(model.text.tokenizer.model, "_resize_cache", None):
        resize(0)
