"""Text passes through the command line as it is, and a signal ends a command cleanly."""

import io
import json
import signal
import subprocess
import sys

import pytest
from hdcc.runtime.errors import ContextError
from hdcc.tools.cli.terminal import read_messages, read_prompt, stream_text

from ..terminals import pasted, typed_into

SHOWN = "שלום\u200f ก\u200bข 10\u2009km \U0001fa77\U0001fae9\t\n"
CODES = "1,Ann\r\n\x1b[2J\x9b\0"


def test_a_pipe_gets_the_exact_text_as_utf_8_in_any_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe := io.BytesIO(), "ascii"))
    stream_text(SHOWN + CODES)
    assert pipe.getvalue() == (SHOWN + CODES).encode()


def test_a_terminal_gets_only_its_control_codes_escaped(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    stream_text(SHOWN + CODES)
    assert capsys.readouterr().out == SHOWN + "1,Ann\\r\n\\x1b[2J\\x9b\\x00"


def given(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe := io.BytesIO(text.encode()), "ascii"))
    return pipe


def test_a_prompt_is_all_of_standard_input_but_a_byte_order_mark(monkeypatch):
    given(monkeypatch, "\ufeff" + SHOWN + CODES + "\n")
    assert read_prompt(100) == SHOWN + CODES + "\n"


def test_each_line_of_a_pipe_that_is_not_blank_is_a_message(monkeypatch):
    given(monkeypatch, "\ufeff  \r\n né\r\n\na\rb")
    assert list(read_messages(100)) == [" né", "a\rb"]


@pytest.mark.parametrize("read", [read_prompt, lambda limit: list(read_messages(limit))])
def test_input_past_the_limit_is_refused_before_it_is_all_read(monkeypatch, read):
    pipe = given(monkeypatch, "a" * 10**6)
    with pytest.raises(ContextError, match="over 100 characters"):
        read(100)
    assert pipe.tell() < 10**5


def test_at_a_terminal_a_paste_is_one_message_of_any_length():
    code = (
        "import json; from hdcc.tools.cli.terminal import read_messages\n"
        "print(json.dumps(list(read_messages(10**6))))"
    )
    long = "né\n\n\tb" + "c" * 9000
    keys = b"a\tx\x7f\r\r" + b"See " + pasted(long + "\n") + b"\r" + b"d" * 4200 + b"\r"
    status, written, _ = typed_into([sys.executable, "-c", code], keys)
    assert (status, json.loads(written)) == (0, ["a\t", "See " + long, "d" * 4200])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_command_with_its_cleanup_done(tmp_path, number):
    code = f"""if True:
        import signal, tempfile
        from hdcc.tools.cli import app

        def command(prog_name):
            with tempfile.NamedTemporaryFile(dir="."):
                try:
                    signal.raise_signal({number:d})
                finally:
                    signal.raise_signal({number:d})
                    print("cleaned")

        signal.signal({number:d}, signal.SIG_DFL)
        app.build = lambda: command
        app.main()
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (128 + number, b"cleaned\n", b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_chat_answers_or_refuses_in_less_than_a_gigabyte(compiled_model):
    main = "from hdcc.tools.cli.app import main; main()"
    chat = [sys.executable, "-c", main, "chat", compiled_model, "--threads", "1", "--tokens", "1"]
    limited = ["sh", "-c", 'ulimit -c 0; ulimit -v 1000000; exec "$@"', "sh", *chat]
    done = subprocess.run(limited, input=b"Hi\n" + b"the tide " * 900_000, capture_output=True)
    assert done.returncode == 1 and done.stdout and b"do not fit" in done.stderr
