import re
import signal
import subprocess
import sys

import pytest

from .serving import CONTEXT, Clients


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_serves_on_the_loopback_until_a_signal(served_file, monkeypatch, number):
    monkeypatch.setenv("HDCC_API_KEY", "sesame")
    line = [
        sys.executable,
        "-m",
        "hdcc.tools",
        "serve",
        served_file,
        "--port",
        "0",
        "--threads",
        "1",
    ]
    process = subprocess.Popen(line, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        server = Clients(re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0])
        assert server.post().status_code == 401
        server.http.headers["x-api-key"] = "sesame"
        assert server.post().json()["model"] == "tiny"
        server.connect(max_tokens=CONTEXT).close()
        process.send_signal(number)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
    finally:
        process.kill()


@pytest.mark.parametrize("option", ["--host 0.0.0.0", "--host ::", "--allow-host box.example"])
def test_any_other_address_needs_a_key(hdcc, served_file, monkeypatch, option):
    monkeypatch.delenv("HDCC_API_KEY", raising=False)
    monkeypatch.setattr("hdcc.tools.server.listener.Address.listen", pytest.fail)
    assert re.search("api.key", hdcc(f"serve {served_file} {option}").error, re.IGNORECASE)


def test_a_port_in_use_is_named(hdcc, served_file, server):
    port = server.url.rpartition(":")[2]
    assert re.search(f"in use.*{port}", hdcc(f"serve {served_file} --port {port}").error)


def test_without_the_extra_it_says_how_to_install_it(hdcc, served_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert re.search("needs the serve extra.*pip install", hdcc(f"serve {served_file}").error)


def test_no_other_command_imports_the_servers_libraries(python):
    code = "import sys, hdcc.tools.cli.app as app; app.build(); print(*sys.modules)"
    assert not {"starlette", "uvicorn", "pydantic"} & {*python(code).split()}
