"""A server on the loopback that stands in for the Hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Serves the folder `models/MODEL/BRANCH` as that branch of `team/MODEL`."""

    def answer(self):
        hub, path = self.server.hub, self.path.partition("?")[0].removeprefix("/api/models")
        hub.asked += 1
        model, route, revision, name = [*path.split("/", 5)[2:], "", "", ""][:4]
        if not (hub.models / model).is_dir():
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        branches = {sha(bytes(folder)): folder for folder in (hub.models / model).iterdir()}
        found = (c for c, folder in branches.items() if (revision or "main") in (c, folder.name))
        if (commit := next(found, None)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = {path.name: path.read_bytes() for path in branches[commit].iterdir()}
        headers = {"X-Repo-Commit": commit}
        if route == "tree":
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": sha(data)}
                for name, data in files.items()
            ]
            return 200, headers, json.dumps(rows).encode()
        if route != "resolve":
            return 200, headers, json.dumps({"id": f"team/{model}", "sha": commit}).encode()
        if hub.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        hub.sent += [name] * (self.command == "GET")
        return 200, headers | {"ETag": f'"{sha(files[name])}"'}, files[name]

    def do_GET(self):
        status, headers, body = self.answer()
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(folder, monkeypatch):
    """This process and its children ask it, and keep their caches in `folder`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub = hub = SimpleNamespace(models=folder / "models", gated=False, sent=[], asked=0)
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HDCC_CACHE", str(folder / "own"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        server.shutdown()
