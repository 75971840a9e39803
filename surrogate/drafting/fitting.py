"""From a transcript to a draft mesh that fits in its share of the model's file."""

import numpy as np

from ...compiler.compiled import versions
from ...compiler.model.architecture import Part, Parts
from ...runtime import Model
from ...runtime.format.draft import DraftMesh
from .examples import Examples
from .lowering import in_model_terms, lower, whole_inputs
from .mesh import FEWEST_BITS, Shape
from .start import head_rows, softmax, starting_parts
from .training import Trainer
from .transcript import Transcript

SHARE_OF_FILE = 0.02
CALIBRATION_TOKENS = 6_000
SHARPENINGS = np.geomspace(0.7, 2, 13).tolist()


def allowed_size(model: Model) -> float:
    return SHARE_OF_FILE * model.file.size_without_draft


def fit(model: Model, transcript: Transcript, seed: int) -> DraftMesh:
    shape = Shape.within(allowed_size(model), model.width)
    examples = Examples.of(model, transcript, shape, seed)
    start = starting_parts(examples, head_rows(model, examples), shape, seed)
    trainer = Trainer(examples)
    parts, right = _calibrated(trainer, trainer.train(start, seed))

    fitting = (
        bits for bits in range(8, FEWEST_BITS, -1) if shape.size(bits) <= allowed_size(model)
    )
    record = {
        "fitted_on_tokens": transcript.tokens.size,
        "first_guess_right": round(right, 4),
        "versions": versions(),
    }
    starts = np.random.default_rng(seed).permutation(examples.starts(held_out=False))
    inputs = whole_inputs(examples, starts[:CALIBRATION_TOKENS])
    program = lower(in_model_terms(parts, examples), inputs, next(fitting, FEWEST_BITS), record)
    return DraftMesh(examples.short_list, program)


def _calibrated(trainer: Trainer, parts: Parts) -> tuple[Parts, float]:
    """Scales the logits, on held-out rows, until their softmax is the chance of being the model's
    likeliest token. Also gives how often the mesh's best guess is that token."""
    starts = trainer.examples.starts(held_out=True)[:CALIBRATION_TOKENS]
    logits, wanted = trainer.logits(parts, starts), trainer.examples.candidates[starts + 1, 0]
    chosen = np.arange(len(wanted)), wanted
    scale = max(SHARPENINGS, key=lambda own: np.log(softmax(own * logits)[chosen]).sum())
    head = Part(*(scale * np.asarray(array) for array in parts["head"]))
    return {**parts, "head": head}, float(np.mean(logits[:, :-1].argmax(axis=1) == wanted))
