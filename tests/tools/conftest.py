import io
import shlex
import sys
from types import SimpleNamespace

import pytest
from hdcc.tools.cli.app import main


@pytest.fixture
def hdcc(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in a folder of its own, with `given` as its input."""
    monkeypatch.chdir(tmp_path)

    def run(line, given=b"", terminal=False):
        stdin = io.TextIOWrapper(io.BytesIO(given), "utf-8")
        monkeypatch.setattr(stdin, "isatty", lambda: terminal)
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "argv", ["hdcc", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(error=stop.value.code, out=printed.out, warned=printed.err)

    return run
