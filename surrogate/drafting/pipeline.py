"""Adding a draft mesh to a compiled model, from end to end."""

from dataclasses import replace

from ...compiler import Compiled
from ...runtime import HdccError, Model, load_whole
from ...runtime.files import PathLike
from ...runtime.format.artifact import decode
from ...runtime.format.draft import DraftMesh
from ..text.reading import read_articles
from .fitting import fit
from .writing import write

ROWS, FEWEST_ROWS = 900, 4
MOST_EFFORT = 16
"""Every token's hidden state is held in memory."""
SHORTEST_CONTEXT = 16


def fit_draft(
    model: Model | PathLike,
    *,
    effort: float = 1.0,
    text: PathLike | None = None,
    column: str | None = None,
    seed: int = 0,
) -> Compiled:
    """The model with a new draft mesh, in the place of any that it has.

    The model writes the text to fit it on. With `text`, most of that starts from pieces of it.
    """
    if not 0 < effort <= MOST_EFFORT:
        raise HdccError(f"the effort must be above zero and at most {MOST_EFFORT}, not {effort}")
    model, articles = _opened(model), [] if text is None else read_articles(text, column)
    if model.context < SHORTEST_CONTEXT:
        raise HdccError(f"a draft needs a context of {SHORTEST_CONTEXT}, not {model.context}")
    transcript = write(model, max(round(effort * ROWS), FEWEST_ROWS), articles, seed)
    return _with_draft(model, fit(model, transcript, seed))


def reuse_draft(model: Model | PathLike, source: Model | PathLike) -> Compiled:
    """The model with the draft mesh of `source`, another compilation of the same checkpoint."""
    model, source = _opened(model), _opened(source)
    if not source.file.draft:
        raise HdccError("the file to reuse a draft from has none")
    ours, theirs = (
        (own.vocabulary, own.width, own.provenance.get("fingerprint")) for own in (model, source)
    )
    if ours != theirs:
        raise HdccError("a draft can be reused only by a compilation of the same checkpoint")
    return _with_draft(model, source.file.draft)


def _opened(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else load_whole(model, draft=False)


def _with_draft(model: Model, draft: DraftMesh) -> Compiled:
    file = replace(model.file, draft=draft)
    sizes = {"bytes": file.size, "draft_bytes": draft.size, "draft_tokens": len(draft.tokens)}
    return Compiled(file, sizes | {"sha256": model.digest} | decode(draft.program).record)
