"""`hdcc chat`: a conversation with a whole model."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from ....runtime import Chat, InputError, load_whole
from ..options.artifacts import EngineOption, ThreadsOption
from ..options.sampling import (
    MostTokensOption,
    SeedOption,
    SystemOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
)
from ..terminal import read_messages, stream_text, warn


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A compiled instruction model.")],
    system: SystemOption = None,
    tokens: MostTokensOption = 512,
    temperature: TemperatureOption = 0.0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = 0,
    threads: ThreadsOption = None,
    engine: EngineOption = "fast",
) -> None:
    """Talk with a model: each line is a message. Ctrl-C ends a reply, and Ctrl-D the chat."""
    whole = load_whole(model, engine, threads)
    chat = Chat(whole, system, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    for message in read_messages(whole.text.most_characters(whole.context)):
        try:
            with suppress(*[KeyboardInterrupt] * sys.stdin.isatty()):
                for piece in chat.reply(message, tokens):
                    stream_text(piece)
        except InputError as error:
            if chat.stream.position + 1 >= whole.context:
                raise InputError(
                    f"the conversation has filled the model's context of {whole.context} tokens: "
                    "start a new chat"
                ) from None
            if not sys.stdin.isatty():
                raise
            warn(f"that message is left out: {error}")
        finally:
            print(flush=True)
