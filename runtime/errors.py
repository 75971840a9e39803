"""The errors that hdcc raises on purpose. The command line prints their message and no more."""


class HdccError(ValueError):
    """A request that hdcc refuses. The message names the cause."""


class ArtifactError(HdccError):
    """An artifact or a saved stream is damaged, malformed or past a limit."""


class InputError(HdccError):
    """Rows of the wrong shape or type, or with a value that the program cannot take."""
