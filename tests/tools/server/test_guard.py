import pytest
from hdcc.runtime import HdccError
from hdcc.tools.server import create_app
from starlette.applications import Starlette
from starlette.routing import Mount

from .serving import BODIES, CHAT

LOCAL = ["localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:8080", "app.localhost"]
FOREIGN = ["example.com", "localhost.example.com", "127.0.0.1.example.com", "notlocalhost"]
KEY = {"authorization": "Bearer sesame"}


def test_only_a_local_host_is_answered(server):
    for host in LOCAL + FOREIGN:
        for path in "/health", "/", "/v1/models":
            status = server.http.get(path, headers={"host": host}).status_code
            assert status == (200 if host in LOCAL else 403)


def test_a_foreign_page_is_refused_before_anything_runs(serve):
    server = serve()
    for origin in ["null", *(f"https://{host}" for host in FOREIGN)]:
        headers = {"origin": origin, "content-type": "text/plain"}
        response = server.post(headers=headers)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
        assert server.http.options(CHAT, headers=headers).status_code == 403
    assert server.metrics()["prompt_tokens_total"] == 0


def test_a_local_page_may_call_across_origins(serve):
    server, origin = serve(api_key="sesame"), "http://localhost:5173"
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    for response in (
        server.http.options(CHAT, headers={"origin": origin} | asking),
        server.post(headers={"origin": origin} | KEY, stream=True),
    ):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] == origin


def test_a_key_guards_all_but_the_page_and_health(serve):
    server = serve(api_key="sesame")
    wrong = [{}, {"authorization": "sesame"}, {"x-api-key": "sesam"}, {"x-api-key": b"\xe9"}]
    for headers in [*wrong, KEY, {"x-api-key": "sesame"}]:
        statuses = {server.post(path, headers).status_code for path in BODIES}
        statuses |= {
            server.http.get(p, headers=headers).status_code for p in ("/metrics", "/v1/models")
        }
        assert statuses == {401 if headers in wrong else 200}
    assert server.http.post("/v1/messages/count_tokens").status_code == 401
    assert server.http.get("/health").status_code == server.http.get("/").status_code == 200


def test_another_host_can_be_allowed_with_a_key(serve, model):
    server = serve(api_key="sesame", allowed_hosts=["Box.example"])
    own = KEY | {"host": "box.example:80", "origin": "http://box.example:80"}
    assert server.post(headers=own).status_code == 200
    assert server.post(headers=own | {"origin": "http://example.com"}).status_code == 403
    assert server.post(headers=KEY | {"host": "example.com"}).status_code == 403
    for options in {"allowed_hosts": ["*"]}, {"api_key": ""}, {"api_key": "a b"}:
        with pytest.raises(HdccError, match="API key"):
            create_app(model, **options)


def test_the_page_may_load_nothing_from_elsewhere(server):
    for path, kind in ("/", "text/html"), ("/page/chat.js", "text/javascript"):
        headers = server.http.get(path).headers
        assert headers["content-type"].startswith(kind)
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]


def test_the_application_can_be_mounted_in_another(serve):
    server = serve(wrap=lambda app: Starlette(routes=[Mount("/llm", app)]))
    assert server.http.post(f"/llm{CHAT}", json=BODIES[CHAT]).json()["object"] == "chat.completion"
