"""Typing at a terminal: with editing and a history, at any length, and a paste as one message."""

import sys
import termios
import tty
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output.vt100 import Vt100_Output


def edited_lines(screen: TextIO) -> Iterator[str]:
    """What is entered at each prompt, until Ctrl-D. Close it to restore the terminal."""
    output = Vt100_Output.from_pty(screen)
    output.enable_cpr = False  # Not every terminal answers a request for the cursor's position.
    keys = KeyBindings()
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    session = PromptSession[str]("> ", output=output, key_bindings=keys, enable_suspend=True)
    settings = termios.tcgetattr(sys.stdin)
    try:
        # A paste may also come during a reply. So between prompts too the terminal brackets
        # pastes, and is out of its line mode, which drops what a line has past 4,095 bytes.
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        with suppress(EOFError):
            while True:
                line = session.prompt()
                output.enable_bracketed_paste()
                output.flush()
                yield line
    finally:
        with suppress(OSError, termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
            output.disable_bracketed_paste()
            output.flush()
