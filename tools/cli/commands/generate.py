"""`hdcc generate`: stream text from a whole model, or from a saved, patched one."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import InputError, Model, load_whole
from ....runtime.files import WHOLE_MODEL
from ..options.artifacts import EngineOption, ThreadsOption, refuse_options
from ..options.sampling import (
    MostTokensOption,
    SeedOption,
    SystemOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
)
from ..options.text import TrustOption
from ..terminal import JsonOption, print_json, stream_text, warn


def command(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="A compiled model, or a saved, patched one.")
    ],
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    tokens: MostTokensOption = 128,
    temperature: TemperatureOption = 0.0,
    top_k: TopKOption = None,
    top_p: TopPOption = None,
    seed: SeedOption = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    system: SystemOption = None,
    threads: ThreadsOption = None,
    engine: EngineOption = "fast",
    host: Annotated[
        str | None,
        typer.Option(
            help="For a patched model: transformers or mlx. Default: the one that saved it."
        ),
    ] = None,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Continue a text, or answer one message."""
    sampling: dict[str, Any] = {"temperature": temperature, "seed": seed}
    limits: dict[str, Any] = {"top_k": top_k, "top_p": top_p}
    run: Callable[[Callable[[str], None]], list[int]]
    if model.is_dir() and not (model / WHOLE_MODEL).exists():
        from ....surrogate.patching.generation import generate, open_for_generation

        reason = f"is for a compiled model: make one with `hdcc compile {model}`"
        refuse_options(reason, **limits, system=system, threads=threads)
        patched, tokenizer = open_for_generation(model, host, engine, trust_remote_code)
        run = partial(generate, patched, tokenizer, prompt, tokens=tokens, chat=chat, **sampling)
    else:
        reason = "is for a patched model: a compiled one needs no host"
        refuse_options(reason, host=host, trust_remote_code=trust_remote_code)
        whole = load_whole(model, engine, threads)
        ids = _prompt_tokens(whole, prompt, chat or system is not None, system)
        run = partial(_continue, whole, ids, most=tokens, sampling=sampling | limits)

    pieces: list[str] = []
    start = time.perf_counter()
    made = run(pieces.append if as_json else stream_text)
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces), "tokens": made, "seconds": seconds})
    else:
        print()


def _prompt_tokens(model: Model, prompt: str, chat: bool, system: str | None) -> list[int]:
    if not prompt:
        raise InputError("the prompt is empty")
    if not chat:
        return model.text.encode(prompt, with_start=not model.text.is_opened(prompt))
    opening = [] if system is None else [{"role": "system", "content": system}]
    return model.encode_chat([*opening, {"role": "user", "content": prompt}])


def _continue(
    model: Model, ids: list[int], write: Callable[[str], None], most: int, sampling: dict[str, Any]
) -> list[int]:
    made: list[int] = []
    count = max(min(most, model.context - len(ids)), 1)
    for piece in model.text.pieces(model.generate(ids, count, **sampling), ids, made.append):
        write(piece)
    if len(made) == count < most:
        warn(f"the model's context of {model.context} tokens is full")
    return made
