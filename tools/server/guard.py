"""Who may call the server: the checks of the Host, the Origin and the API key."""

import hmac
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError
from .wire import error_response

LOCAL_HOST = r"(([a-z0-9-]+\.)*localhost|127(\.[0-9]{1,3}){3}|\[::1\])"
LOCAL_ORIGIN = rf"https?://{LOCAL_HOST}(:[0-9]+)?"
ANY_HOST = "*"


class SiteGuard:
    """Keeps out the pages of other sites, which any browser on this machine can be made to run.

    Such a page gives itself away by its Origin or, after DNS rebinding, by the Host. It is refused
    outright, since CORS alone would hide the answer but still let the request run.
    """

    def __init__(self, app: ASGIApp, hosts: Iterable[str]) -> None:
        self.app, self.hosts = app, {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (reason := self._objection(Headers(scope=scope))):
            await error_response(ApiError(403, reason), scope)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        name = re.sub(r":[0-9]+$", "", host)
        if not (re.fullmatch(LOCAL_HOST, name) or self.hosts & {name, ANY_HOST}):
            return "the Host header does not name this server: use localhost, or see --allow-host"
        own = f"http://{host}", f"https://{host}"
        for origin in headers.getlist("origin"):
            if origin not in own and not re.fullmatch(LOCAL_ORIGIN, origin):
                return "only a page from localhost may call this server across origins"
        return None


def check_key(headers: Headers, key: str | None) -> None:
    if key is None:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
    if not any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in offered):
        reason = "the API key is wrong or missing: send it as a Bearer token, or in x-api-key"
        raise ApiError(401, reason, code="invalid_api_key")
