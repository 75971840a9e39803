"""A program run at a pseudo-terminal, as someone who types and pastes would run it."""

import os
import pty
import select
import subprocess
import termios
import time
from contextlib import suppress


def pasted(text):
    """As a terminal sends it, once a program has asked for bracketed pastes."""
    return b"\x1b[200~" + text.replace("\n", "\r").encode() + b"\x1b[201~"


def typed_into(command, keys):
    """Sends the keys and then Ctrl-D. Gives the status, what was piped out, and the screen."""
    keyboard, terminal = pty.openpty()
    usual, screen, deadline = termios.tcgetattr(terminal), b"", time.monotonic() + 120
    os.set_blocking(keyboard, False)
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen([*map(str, command)], **streams, start_new_session=True) as program:
        keys += b"\4"
        while program.poll() is None and time.monotonic() < deadline:
            ready = [keyboard] if keys and b"\x1b[?2004h" in screen else []
            readable, writable, _ = select.select([keyboard], ready, [], 0.05)
            screen += os.read(keyboard, 1 << 16) if readable else b""
            with suppress(BlockingIOError):
                keys = keys[os.write(keyboard, keys[:1024]) :] if writable else keys
        program.kill()
        written = program.stdout.read()
    assert termios.tcgetattr(terminal) == usual
    os.close(keyboard), os.close(terminal)
    return program.returncode, written, screen
