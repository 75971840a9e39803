"""Distils a model into a draft mesh, over several steps that start from its own guessed states."""

import numpy as np

from ...compiler.graph.block_arrays import BlockArrays
from ...compiler.graph.block_gradients import BlockGradients, Taped
from ...compiler.graph.ops import Singles
from ...compiler.graph.products import product
from ...compiler.model.architecture import Part, Parts
from ...compiler.progress import track
from ..fitting.descent import Schedule, batch_at
from ..fitting.soap import Soap
from .examples import Examples, Places
from .mesh import affine, encoded, normed, refined
from .start import softmax

BATCH, PASSES, FEWEST_BATCHES = 512, 2.0, 20
RATE = 0.064
"""Divided by the root of the rank."""
STEP_WEIGHTS = (1.0, 0.7)
STATE_WEIGHT = 8.0
"""The loss is the cross-entropy with the model, plus this times the state's mean squared error."""
FIXED = "head"
"""Only its bias is trained. Its rows would learn the few places where a rare token occurs."""


class Trainer:
    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def train(self, parts: Parts, seed: int) -> dict[str, Part]:
        starts, head = self.examples.starts(held_out=False), parts[FIXED].weight
        steps = max(round(PASSES * len(starts) / BATCH), FEWEST_BATCHES)
        schedule = Schedule(steps, RATE / head.shape[1] ** 0.5)
        weights = {name: part.weight for name, part in parts.items() if name != FIXED}
        optimiser = Soap(weights | {f"{name} bias": part.bias for name, part in parts.items()})
        for step in track(range(steps), "Training"):
            batch = starts[batch_at(step, BATCH, len(starts), [seed])]
            now = optimiser.advance(self.gradients(parts, batch), schedule.at(step))
            parts = {name: Part(now.get(name, head), now[f"{name} bias"]) for name in parts}
        return dict(parts)

    def gradients(self, parts: Parts, starts: Places) -> dict[str, Singles]:
        examples, ops, used = self.examples, BlockGradients(), list[tuple[str, Taped, Taped]]()
        state, rows = Taped(examples.states[starts][None], fixed=True), np.arange(len(starts))
        for step, weight in enumerate(STEP_WEIGHTS, 1):
            places, share = starts + step, weight / len(starts)
            tokens = Taped(examples.token_inputs(places)[None], fixed=True)
            y = refined(ops, parts, encoded(ops, parts, state, tokens))
            guessed, logits = affine(ops, parts, "next", y), affine(ops, parts, "head", y)
            errors, width = softmax(logits.value), examples.states.shape[1]
            wanted = examples.candidates[places]
            np.subtract.at(errors[0], (rows[:, None], wanted), examples.chances[places])
            logits.gradient = np.multiply(errors, share, out=errors)
            guessed.gradient = guessed.value - examples.states[places]
            guessed.gradient *= 2 * STATE_WEIGHT * share / width
            state = normed(ops, guessed, width)
            used += [(name, *ends) for name, ends in ops.affines.items()]
        ops.flow_back(logits, logits.gradient)

        found: dict[str, Singles] = {}
        for name, x, y in used:
            gradient = np.asarray(y.gradient)[0]
            more = {f"{name} bias": gradient.sum(axis=0)}
            if name != FIXED:
                more[name] = product(gradient.T, x.value[0], rough=True)
            found |= {key: found[key] + own if key in found else own for key, own in more.items()}
        return found

    def logits(self, parts: Parts, starts: Places) -> Singles:
        """Those of the first guess after each of these places."""
        ops, tokens = BlockArrays(), self.examples.token_inputs(starts + 1)
        y = refined(ops, parts, encoded(ops, parts, self.examples.states[starts], tokens))
        return np.asarray(affine(ops, parts, "head", y))
