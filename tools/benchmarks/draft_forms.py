"""Whether memories or bindings make a better draft mesh than gated layers of as many weights.

Each form gives the mesh more inputs, and pays for their weights in neurons.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...compiler.graph.ops import Array, Singles
from ...runtime import load_whole
from ...surrogate.drafting.examples import Examples, Places
from ...surrogate.drafting.fitting import allowed_size
from ...surrogate.drafting.mesh import LAYERS, Shape
from ...surrogate.drafting.pipeline import ROWS
from ...surrogate.drafting.start import head_rows, starting_parts
from ...surrogate.drafting.training import Trainer
from ...surrogate.drafting.writing import write
from .held_out import paired_ratio
from .markdown import Results, Rows, Table, with_interval
from .model_files import ModelFiles
from .run import TINY, Figures, Parts, Run

CONTROL = "gated layers alone"
REMEMBERED_TOKENS = 4, 32


def decayed(tokens: Singles) -> Singles:
    """Means of the earlier tokens' components, which fade at two rates."""
    gaps = np.subtract.outer(*[np.arange(tokens.shape[1])] * 2)
    fades = (np.tril((1 - 1 / span) ** abs(gaps), -2) for span in REMEMBERED_TOKENS)
    return np.concatenate([np.float32(own) @ tokens[..., ::2] for own in fades], axis=2)


def bound(tokens: Singles) -> Singles:
    """Each token times the one before, whose components are shifted to keep the order."""
    return np.asarray(tokens * np.roll(tokens, (1, 1), axis=(1, 2)))


def recalled(tokens: Singles) -> Singles:
    """Each token is bound to the one before it, and the sum of those is unbound by the last."""
    keys = tokens / np.linalg.norm(tokens, axis=2, keepdims=True)
    likeness = np.tril(keys @ keys[:, :-1].transpose(0, 2, 1), -1)
    return np.asarray(likeness @ tokens[:, 1:])


FORMS: dict[str, Callable[[Singles], Singles]] = {
    CONTROL: lambda tokens: tokens[..., :0],
    "decaying memories": decayed,
    "a binding of two tokens": bound,
    "a binding memory": recalled,
}
"""From the tokens' components to more inputs. Both are [rows, positions, channels]."""


@dataclass(frozen=True)
class WithInputs(Examples):
    more: Singles

    def token_inputs(self, places: Places) -> Singles:
        return np.hstack([super().token_inputs(places), self.more[places]])


def parts(run: Run) -> Parts:
    model, rows = run.choose(("SmolLM2-135M-Instruct", ROWS), quick=(TINY, 4))
    return {model: partial(measure, ModelFiles(run, model), rows)}


def measure(files: ModelFiles, rows: int) -> Figures:
    model = load_whole(files.path("8-bit"), draft=False)
    shape, transcript = Shape.within(allowed_size(model), model.width), write(model, rows)
    plain = Examples.of(model, transcript, shape, 0)
    head, starts = head_rows(model, plain), plain.starts(held_out=True)
    tokens = plain.embeddings[plain.tokens].reshape(*transcript.tokens.shape, -1)
    row_of = np.unique(starts // tokens.shape[1], return_inverse=True)[1]

    def right_in_each_row(form: Callable[[Singles], Singles]) -> Array:
        more = form(tokens).reshape(len(plain.tokens), -1)
        examples = WithInputs(**vars(plain), more=more / np.linalg.norm(more) * more.size**0.5)
        own = shape._replace(neurons=shape.neurons - more.shape[1] // (3 * LAYERS))
        trainer = Trainer(examples)
        trained = trainer.train(starting_parts(examples, head, own, 0), 0)
        logits = trainer.logits(trained, starts)
        return np.bincount(row_of, logits[:, :-1].argmax(axis=1) == plain.candidates[starts + 1, 0])

    right = {name: right_in_each_row(form) for name, form in FORMS.items()}
    return {
        name: {"right": own.sum() / len(starts)} | paired_ratio([own], [right[CONTROL]])
        for name, own in right.items()
    }


def table(results: Results) -> Rows:
    yield "form", "first guess right", "over the first row"
    for figures in results.of("draft-forms").values():
        for name, own in figures.items():
            yield name, f"{own['right']:.1%}", "" if name == CONTROL else with_interval(own)


TABLES: dict[str, Table] = {"draft-forms": table}
