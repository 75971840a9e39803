"""`hdcc chat`: a conversation with a whole model."""

import sys
from contextlib import closing
from typing import Annotated

import typer

from ....runtime import Chat, InputError, load_whole
from ..options.artifacts import EngineOption, ThreadsOption
from ..options.models import ON_THE_HUB, chosen_draft, model_path
from ..options.sampling import (
    DraftOption,
    FrequencyPenaltyOption,
    MinPOption,
    MostTokensOption,
    NoDraftOption,
    PresencePenaltyOption,
    RepetitionPenaltyOption,
    SeedOption,
    StopOption,
    SystemOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
    VariableOption,
    parse_variables,
)
from ..terminal import read_messages, stream_text, warn


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"A compiled model, {ON_THE_HUB}.")],
    system: SystemOption = None,
    tokens: MostTokensOption = 512,
    temperature: TemperatureOption = None,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    min_p: MinPOption = None,
    repetition_penalty: RepetitionPenaltyOption = None,
    presence_penalty: PresencePenaltyOption = None,
    frequency_penalty: FrequencyPenaltyOption = None,
    seed: SeedOption = 0,
    stop: StopOption = None,
    variable: VariableOption = None,
    parse_special: Annotated[
        bool,
        typer.Option("--parse-special", help="Take special tokens typed in a message as tokens."),
    ] = False,
    draft: DraftOption = None,
    no_draft: NoDraftOption = False,
    threads: ThreadsOption = None,
    engine: EngineOption = "fast",
) -> None:
    """Talk with a model. Ctrl-C ends a reply, and Ctrl-D the chat.

    Each line is a message, and so is a paste at a terminal. A sampling setting that you do not
    give is the one that the model's author chose.
    """
    variables = {"parse_special": parse_special} | parse_variables(variable)
    smaller = chosen_draft(draft, no_draft)
    whole = load_whole(model_path(model), engine, threads, draft=smaller)
    chat = Chat(
        whole,
        system,
        variables=variables,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=stop or None,
    )
    with closing(read_messages(whole.text.most_characters(whole.context))) as messages:
        for message in messages:
            _answer(chat, message, tokens)


def _answer(chat: Chat, message: str, most: int) -> None:
    """At a terminal, the chat goes on after Ctrl-C or a message that is refused."""
    try:
        for piece in chat.reply(message, most):
            stream_text(piece)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    except InputError as error:
        if chat.stream.position + 1 >= chat.model.context:
            raise InputError(
                f"the conversation has filled the model's context of {chat.model.context} tokens: "
                "start a new chat"
            ) from None
        if not sys.stdin.isatty():
            raise
        warn(f"that message is left out: {error}")
    finally:
        print(flush=True)
