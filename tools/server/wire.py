"""Bytes in and out: a request's JSON body, JSON answers and server-sent events."""

import asyncio
import codecs
import json

from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from . import limits
from .errors import ApiError, Json

# The output is ASCII, since some clients also split a stream's lines at U+2028 and U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


async def read_body(request: Request) -> bytes:
    too_large = f"the body is larger than the limit of {limits.BODY_BYTES} bytes"
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(limits.STALL_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.BODY_BYTES:
                    raise ApiError(413, too_large)
    except TimeoutError:
        raise ApiError(408, f"the body took over {limits.STALL_SECONDS:g} s to arrive") from None
    return bytes(body)


def parse_json(body: bytes) -> object:
    """The parser refuses NaN, lone surrogates, and nesting more than 200 deep."""
    try:
        parsed = from_json(
            body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False
        )
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if body.count(b"{") + body.count(b"[") > limits.JSON_CONTAINERS:
        _check_containers(parsed)
    return parsed


def _check_containers(parsed: object) -> None:
    found = [parsed]
    for value in found:
        if isinstance(value, dict | list):
            inside = value.values() if isinstance(value, dict) else value
            found += [each for each in inside if type(each) in (dict, list)]
        if len(found) > limits.JSON_CONTAINERS:
            raise ApiError(400, f"a body has at most {limits.JSON_CONTAINERS} objects and arrays")


def json_response(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    anthropic = "/v1/messages" in scope["path"] or (
        scope["path"].startswith("/v1/models") and "anthropic-version" in Request(scope).headers
    )
    content = error.for_anthropic() if anthropic else error.for_openai()
    return Response(to_json(content), error.status, error.headers, "application/json")


def data_event(data: Json) -> str:
    return f"data: {to_json(data)}\n\n"


def named_event(name: str, /, **fields: object) -> str:
    return f"event: {name}\ndata: {to_json({'type': name, **fields})}\n\n"
