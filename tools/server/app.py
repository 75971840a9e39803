"""The ASGI application: its routes, and the guards around them."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from ...runtime import HdccError, Model
from ...runtime.generation import Scheduler
from ...runtime.generation.scheduler import DEFAULT_CACHE_BYTES
from . import metrics
from .apis.chat import ChatBody
from .apis.completions import CompletionBody
from .apis.messages import MessagesBody, TokenCountBody
from .apis.responses import ResponsesBody
from .errors import ApiError, Json, as_api_error
from .exchange import Endpoint, Service, TokenCountEndpoint
from .guard import LOCAL_ORIGIN, SiteGuard, check_key
from .memory import forget_words
from .wire import error_response, json_response
from .worker import Worker

PAGE = Path(__file__).parent / "page"
PAGE_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(
    model: Model,
    *,
    name: str | None = None,
    api_key: str | None = None,
    allowed_hosts: Iterable[str] = (),
    max_running: int = 64,
    max_waiting: int = 512,
    cache_bytes: int = DEFAULT_CACHE_BYTES,
) -> Starlette:
    """An ASGI application that serves `model`, and calls it `name` in its answers.

    It answers to localhost and to `allowed_hosts`, where "*" is any. Those need an `api_key`.
    """
    hosts = list(allowed_hosts)
    if api_key is not None and not (api_key and all("!" <= c <= "~" for c in api_key)):
        raise HdccError("an API key is one or more ASCII characters, with no spaces")
    if hosts and api_key is None:
        raise HdccError("a server that answers to other names than localhost needs an API key")
    forget_words(model)  # This also refuses a model with no tokenizer.
    worker = Worker(partial(Scheduler, model, max_running, cache_bytes))
    name = name or str(model.name or "model")
    service = Service(model, name, worker, max_running + max_waiting, api_key)
    app = Starlette(
        routes=[
            Route("/v1/chat/completions", Endpoint(service, ChatBody), methods=["POST"]),
            Route("/v1/completions", Endpoint(service, CompletionBody), methods=["POST"]),
            Route("/v1/responses", Endpoint(service, ResponsesBody), methods=["POST"]),
            Route("/v1/messages", Endpoint(service, MessagesBody), methods=["POST"]),
            Route(
                "/v1/messages/count_tokens",
                TokenCountEndpoint(service, TokenCountBody),
                methods=["POST"],
            ),
            Route("/v1/models", _models),
            Route("/v1/models/{name:path}", _models),
            Route("/health", _health),
            Route("/metrics", _metrics),
            Route("/", _page),
            Route("/page/{name}", _page),
        ],
        middleware=[
            Middleware(SiteGuard, hosts),
            Middleware(
                CORSMiddleware,
                allow_origin_regex=LOCAL_ORIGIN,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
            ),
        ],
        exception_handlers={HTTPException: _refuse, ApiError: _refuse},
        lifespan=_lifespan,
    )
    app.state.service, app.state.started = service, int(time.time())
    return app


@asynccontextmanager
async def _lifespan(app: Starlette) -> AsyncIterator[None]:
    yield
    await app.state.service.worker.close()


async def _refuse(request: Request, error: Exception) -> Response:
    return error_response(as_api_error(error), request.scope)


def _authorised(request: Request) -> Service:
    service: Service = request.app.state.service
    check_key(request.headers, service.api_key)
    return service


async def _models(request: Request) -> Response:
    """The one model, with the fields of both OpenAI's and Anthropic's listing."""
    service, started = _authorised(request), request.app.state.started
    card: Json = {
        "id": service.name,
        "object": "model",
        "created": started,
        "owned_by": "hdcc",
        "type": "model",
        "display_name": service.name,
        "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        "lifecycle": "active",
        "max_model_len": service.model.context,
        "digest": service.model.digest,
    }
    if "name" in request.path_params:
        return json_response(card)
    ends = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return json_response({"object": "list", "data": [card], **ends})


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _metrics(request: Request) -> Response:
    text = metrics.render(_authorised(request).worker.totals)
    return Response(text, media_type=metrics.MEDIA_TYPE)


async def _page(request: Request) -> Response:
    files = {path.name: path for path in PAGE.glob("*.*")}
    if (name := request.path_params.get("name", "index.html")) not in files:
        raise HTTPException(404)
    return FileResponse(files[name], headers=PAGE_HEADERS)
