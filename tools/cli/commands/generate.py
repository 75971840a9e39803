"""`hdcc generate`: stream text from a whole model, or from a saved, patched one."""

import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ....runtime import HdccError, InputError, Model, load_whole
from ....runtime.files import MANIFEST, WHOLE_MODEL, check_output, replacing
from ....runtime.generation import Step
from ..options import sampling
from ..options.artifacts import EngineOption, ThreadsOption, refuse_options
from ..options.json_files import RECEIPT, read_json_file
from ..options.models import ON_THE_HUB, chosen_draft, model_path
from ..options.text import TrustOption
from ..terminal import JsonOption, print_json, read_prompt, stream_text, warn

USUAL_TOKENS = 128
PATCHED_PROMPT_CHARACTERS = 1 << 24

Write = Callable[[str], None]


def command(
    source: Annotated[
        str,
        typer.Argument(metavar="MODEL", help=f"A compiled model, a patched one, {ON_THE_HUB}."),
    ],
    prompt: Annotated[str, typer.Argument(help="The text to continue, or - for standard input.")],
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"The most tokens to write. Default: {USUAL_TOKENS}, or with a schema, a regex "
            "or a grammar, as many as it takes.",
        ),
    ] = None,
    temperature: sampling.TemperatureOption = 0.0,
    top_k: sampling.TopKOption = None,
    top_p: sampling.TopPOption = None,
    min_p: sampling.MinPOption = None,
    repetition_penalty: sampling.RepetitionPenaltyOption = None,
    presence_penalty: sampling.PresencePenaltyOption = None,
    frequency_penalty: sampling.FrequencyPenaltyOption = None,
    seed: sampling.SeedOption = 0,
    stop: sampling.StopOption = None,
    schema: Annotated[
        Path | None, typer.Option(help="A JSON schema, in a file, that the reply must follow.")
    ] = None,
    regex: Annotated[
        str | None, typer.Option(help="A regular expression that the whole reply must match.")
    ] = None,
    grammar: Annotated[
        Path | None, typer.Option(help="A grammar in Lark or GBNF, in a file, for the reply.")
    ] = None,
    receipt: Annotated[
        Path | None, typer.Option(help="Write the reply's receipt, for hdcc verify --receipt.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    system: sampling.SystemOption = None,
    variable: sampling.VariableOption = None,
    draft: sampling.DraftOption = None,
    no_draft: sampling.NoDraftOption = False,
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
    common: dict[str, Any] = {"temperature": temperature, "seed": seed}
    options: dict[str, Any] = {
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "stop": stop or None,
        "schema": schema and _read_schema(schema),
        "regex": regex,
        "grammar": grammar and _read_grammar(grammar),
    }
    run: Callable[[Write], dict[str, Any]]
    model = model_path(source)
    if (model / MANIFEST).exists() and not (model / WHOLE_MODEL).exists():
        from ....surrogate.patching.generation import generate, open_for_generation

        reason = f"is for a compiled model: make one with `hdcc compile {model}`"
        refuse_options(reason, **options, receipt=receipt, system=system, threads=threads)
        refuse_options(reason, variable=variable or None, draft=draft)
        prompt = read_prompt(PATCHED_PROMPT_CHARACTERS) if prompt == "-" else prompt
        patched, tokenizer = open_for_generation(model, host, engine, trust_remote_code)
        common |= {"tokens": tokens or USUAL_TOKENS, "chat": chat}

        def run(write: Write) -> dict[str, Any]:
            return {"tokens": generate(patched, tokenizer, prompt, write, **common)}

    else:
        reason = "is for a patched model: a compiled one needs no host"
        refuse_options(reason, host=host, trust_remote_code=trust_remote_code)
        if receipt:
            check_output(receipt, RECEIPT, model, schema, grammar)
        variables = sampling.parse_variables(variable)
        whole = load_whole(model, engine, threads, draft=chosen_draft(draft, no_draft))
        if prompt == "-":
            prompt = read_prompt(whole.text.most_characters(whole.context))
        chat = chat or system is not None or bool(variables)
        ids = _prompt_tokens(whole, prompt, chat, system, variables)
        run = partial(_continue, whole, ids, tokens, common | options, receipt)

    pieces: list[str] = []
    start = time.perf_counter()
    made = run(pieces.append if as_json else stream_text)
    seconds = time.perf_counter() - start
    if as_json:
        print_json({"prompt": prompt, "text": "".join(pieces), **made, "seconds": seconds})
    else:
        print()


def _read_schema(path: Path) -> Any:
    if not isinstance(schema := read_json_file(path), dict):
        raise HdccError(f"{path} is not a JSON schema: it must hold an object")
    return schema


def _read_grammar(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise HdccError(f"{path} is not UTF-8, at byte {error.start}: save it as UTF-8") from None


def _prompt_tokens(
    model: Model, prompt: str, chat: bool, system: str | None, variables: dict[str, Any]
) -> list[int]:
    if not prompt:
        raise InputError("the prompt is empty")
    if not chat:
        return model.text.encode(prompt, not model.text.is_opened(prompt), model.context)
    first = [] if system is None else [{"role": "system", "content": system}]
    return model.encode_chat([*first, {"role": "user", "content": prompt}], **variables)


def _continue(
    model: Model,
    ids: list[int],
    most: int | None,
    options: dict[str, Any],
    receipt: Path | None,
    write: Write,
) -> dict[str, Any]:
    constrained = any(options[kind] is not None for kind in ("schema", "regex", "grammar"))
    most = most or (model.context if constrained else USUAL_TOKENS)
    count = max(min(most, model.context - len(ids)), 1)

    def show(step: Step) -> None:
        write(step.text)

    reply = model.complete(ids, count, on_step=show, receipt=bool(receipt), **options)
    if reply.finish_reason == "length" and count < most:
        warn(f"the model's context of {model.context} tokens is full")
    elif reply.finish_reason == "length" and constrained:
        warn(f"the reply was cut at {most} tokens, so it may not follow its schema or grammar")
    if receipt:
        with replacing(receipt, RECEIPT) as file:
            file.write(json.dumps(reply.receipt()).encode() + b"\n")
    return {
        "tokens": reply.tokens,
        "finish_reason": reply.finish_reason,
        "guesses": reply.guesses,
        "guesses_held": reply.guesses_held,
    }
