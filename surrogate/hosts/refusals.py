"""Turning what goes wrong in a model's own code into one message that names the cause."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...runtime.errors import HdccError
from ...runtime.files import PathLike


@contextmanager
def refusing(refusal: Callable[[str], HdccError]) -> Iterator[None]:
    """A model's code may raise anything at all. Whatever it raises becomes a refusal."""
    try:
        yield
    except (HdccError, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise refusal(f"{type(error).__name__}: {cause}") from error


def untrusted(what: PathLike) -> HdccError:
    return HdccError(
        f"{what} comes with its own code. If you trust it, pass --trust-remote-code, "
        "or trust_remote_code=True in Python"
    )


def unopened(what: PathLike, failure: str, cause: str) -> HdccError:
    """The frameworks' own advice about a model's code names an argument, and no option."""
    asks_for_trust = "custom code" in cause or "trust_remote_code" in cause
    return untrusted(what) if asks_for_trust else HdccError(f"{failure} {what}: {cause}")


def not_causal(model: PathLike, evidence: str) -> HdccError:
    return HdccError(
        f"{model} {evidence}, so it is not a causal language model. hdcc fits and scores meshes "
        "by the next token: give a checkpoint that predicts it, such as this one's base model"
    )
