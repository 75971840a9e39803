"""`hdcc generate`: stream text from a saved, patched model."""

import re
import time
from pathlib import Path
from typing import Annotated

import typer

from ..options.text import TrustOption
from ..terminal import JsonOption, inert, print_json


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A saved, patched model.")],
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="For sampling.")] = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    host: Annotated[
        str | None, typer.Option(help="transformers or mlx; by default, the one that saved DIR.")
    ] = None,
    engine: Annotated[str, typer.Option(help="fast or literal.")] = "fast",
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Stream text from a saved, patched model."""
    from ....surrogate.patching.generation import generate, open_for_generation

    model, tokenizer = open_for_generation(folder, host, engine, trust_remote_code)
    pieces: list[str] = []

    def show(text: str) -> None:
        print(re.sub(r"[^\n\t]+", lambda line: inert(line[0]), text), end="", flush=True)

    start = time.perf_counter()
    made = generate(
        model,
        tokenizer,
        prompt,
        pieces.append if as_json else show,
        tokens=tokens,
        temperature=temperature,
        seed=seed,
        chat=chat,
    )
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces), "tokens": made, "seconds": seconds})
    else:
        print()
