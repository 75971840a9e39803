"""Refusals and failures, in each API's own shape."""

import logging
import traceback
from typing import Any

from starlette.exceptions import HTTPException

from ...runtime.errors import ContextError, HdccError

Json = dict[str, Any]

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.type = ERROR_TYPES.get(status, "invalid_request_error")
        self.headers = HEADERS.get(status, {})

    def for_openai(self) -> Json:
        details = {"message": self.message, "type": self.type}
        return {"error": details | {"param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        return {"type": "error", "error": {"type": self.type, "message": self.message}}


def refusal(param: str, reason: str) -> ApiError:
    return ApiError(400, f"{param}: {reason}", param)


def as_api_error(error: BaseException) -> ApiError:
    """What to tell the client. An unexpected error is logged too."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, ContextError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, HdccError):
        return ApiError(400, str(error))
    # An exception's message can quote a prompt, so the log gets only its type and its place.
    kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("hdcc.server").error("A request failed with %s, at:\n%s", kind, frames)
    return ApiError(500, f"the server failed with {kind}: its log says where")
