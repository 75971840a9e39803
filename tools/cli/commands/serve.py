"""`hdcc serve`: a whole model behind OpenAI's and Anthropic's HTTP APIs."""

from pathlib import Path
from typing import Annotated

import typer

from ....runtime import HdccError, load_whole
from ....runtime.extras import require
from ....runtime.generation.scheduler import DEFAULT_CACHE_BYTES
from ....runtime.hub import HubName
from ..options.artifacts import EngineOption, ThreadsOption
from ..options.models import ON_THE_HUB, chosen_draft, model_path
from ..options.sampling import DraftOption, NoDraftOption
from ..terminal import warn


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"A compiled model, {ON_THE_HUB}.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but the loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8080,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="HDCC_API_KEY", help="The key that every client must then send."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name, besides localhost, that the Host header may have. It needs --api-key. "
            "Default: none on the loopback, and any on another address.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(help="The model's name in answers. Default: the file's, or the Hub's."),
    ] = None,
    max_running: Annotated[int, typer.Option(min=1, help="Replies written at once.")] = 64,
    max_waiting: Annotated[
        int, typer.Option(min=0, help="Replies that may wait. More are refused, with status 429.")
    ] = 512,
    cache_mb: Annotated[
        int, typer.Option(min=1, help="The KV cache's budget, in MiB.")
    ] = DEFAULT_CACHE_BYTES >> 20,
    draft: DraftOption = None,
    no_draft: NoDraftOption = False,
    threads: ThreadsOption = None,
    engine: EngineOption = "fast",
) -> None:
    """Serve a model over HTTP, with OpenAI's and Anthropic's APIs and a chat page."""
    require("hdcc serve", "serve", "starlette", "uvicorn", "pydantic")
    from ...server import create_app
    from ...server.guard import ANY_HOST
    from ...server.listener import Address, Server, url_of

    address = Address.of(host, port)
    if not address.is_loopback and api_key is None:
        raise HdccError(f"other machines can reach {host}: give --api-key, or set HDCC_API_KEY")
    smaller = chosen_draft(draft, no_draft)
    whole = load_whole(model_path(model), engine, threads, draft=smaller)
    app = create_app(
        whole,
        name=name or (model if HubName.unless_path(model) else Path(model).resolve().stem),
        api_key=api_key,
        allowed_hosts=allow_host or ([] if address.is_loopback else [ANY_HOST]),
        max_running=max_running,
        max_waiting=max_waiting,
        cache_bytes=cache_mb << 20,
    )
    with address.listen() as listening:
        warn(f"serving {model} at {url_of(listening)}")
        Server(app).run_until_signalled(listening)
