"""Typing at a terminal: with editing and a history, at any length, and a paste as one message."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import Output, create_output


def edited_lines(screen: TextIO) -> Iterator[str]:
    """What is entered at each prompt, until Ctrl-D. Close it to restore the terminal."""
    keys = KeyBindings()
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    with _terminal(screen) as output, suppress(EOFError):
        session = PromptSession[str]("> ", output=output, key_bindings=keys, enable_suspend=True)
        while True:
            line = session.prompt()
            output.enable_bracketed_paste()  # A paste may also come during a reply.
            output.flush()
            yield line


@contextmanager
def _terminal(screen: TextIO) -> Iterator[Output]:
    if sys.platform == "win32":
        yield create_output(screen)
        return
    import termios
    import tty

    from prompt_toolkit.output.vt100 import Vt100_Output

    output = Vt100_Output.from_pty(screen)
    output.enable_cpr = False  # Not every terminal answers a request for the cursor's position.
    settings = termios.tcgetattr(sys.stdin)
    try:
        # Between prompts too it is out of its line mode, which drops a line's bytes past 4,095.
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        yield output
    finally:
        with suppress(OSError, termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
            output.disable_bracketed_paste()
            output.flush()
