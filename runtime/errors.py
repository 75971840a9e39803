"""The errors that hdcc raises on purpose. The command line prints their message and no more."""

import errno


def inert(text: object) -> str:
    """`text` with each control character spelled out as an escape, so that it can be shown."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class HdccError(ValueError):
    """A request that hdcc refuses. The message names the cause."""


class ArtifactError(HdccError):
    """An artifact or a saved stream is damaged, malformed or past a limit."""


class InputError(HdccError):
    """Rows of the wrong shape or type, or with a value that the program cannot take."""


class ContextError(InputError):
    """A prompt or a conversation that does not fit in the model's context."""


class MissingFileError(FileNotFoundError, HdccError):
    """There is no artifact at a path, or under a name on the Hub."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.errno = errno.ENOENT
