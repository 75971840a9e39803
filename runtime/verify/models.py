"""Differential testing of a whole model: the fast engine against the literal one."""

import hashlib
import math
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from ..feeds import Feed, LogProbabilities, Sampling, as_tokens
from ..loading import load
from ..model import Model
from ..rows import Rows
from .differences import KNOWN_ANSWER_TOKENS, describe_difference, first_difference

SAMPLED_TOKENS = 8
SAMPLINGS = (
    Sampling.of(1.0),
    Sampling.of(0.7, top_k=40, top_p=0.9),
    Sampling.of(1.0, min_p=0.05, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={0: 2}),
)


def drawn_tokens(model: Model, count: int) -> NDArray[np.uint32]:
    """Tokens that depend on the size of the vocabulary alone, and are the same on every machine."""
    noise = hashlib.shake_128(b"hdcc").digest(4 * min(count, model.context))
    return np.asarray(np.frombuffer(noise, "<u4") % model.vocabulary, np.uint32)


def known_logits(model: Model) -> str:
    logits = model(drawn_tokens(model, KNOWN_ANSWER_TOKENS))
    return hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest()


class LiteralRun:
    """What the literal engine makes of one sequence."""

    def __init__(self, literal: Model, tokens: ArrayLike) -> None:
        self._ids, stream = as_tokens(tokens, literal.vocabulary), literal.stream()
        self._logits, self._saved = stream(self._ids), stream.save()
        self._sampled, self._guessed = self._sample(literal), self._guess(literal)

    def _guess(self, model: Model) -> list[bytes]:
        """The draft mesh's steps along the first tokens, from the first one's hidden state."""
        if not model.file.draft:
            return []
        logits, hidden = (np.empty((1, n), np.float32) for n in (model.vocabulary, model.width))
        model.engine.advance([Feed(model.stream().cache, self._ids[:1], logits, hidden)])
        state, found = hidden[0], [hidden.tobytes()]
        for previous, token in pairwise(self._ids[:SAMPLED_TOKENS].tolist()):
            state, guesses = model.engine.draft_step(state, previous, token)
            found += [state.tobytes(), guesses.tobytes()]
        return found

    def _sample(self, model: Model) -> list[tuple[int, LogProbabilities]]:
        sampled = []
        for at, row in enumerate(self._logits[:SAMPLED_TOKENS], 1):
            for sampling in SAMPLINGS:
                token = model.engine.sample(row, sampling, at, self._ids[:at])
                sampled.append((token, model.engine.log_probabilities(row, token, 3)))
        return sampled

    def differs(self, model: Model) -> str | None:
        """Where a model first does: in a logit, its saved stream, a sampled token or a guess."""
        stream, where = model.stream(), f"{model.isa}: the logits' bits"
        found = stream(self._ids).view(np.uint32)
        if difference := first_difference(where, self._logits.view(np.uint32), found):
            return str(difference)
        if stream.save() != self._saved:
            return f"{model.isa}: the saved stream is not the literal engine's"
        if self._sample(model) != self._sampled:
            return f"{model.isa}: the sampled tokens are not the literal engine's"
        if self._guess(model) != self._guessed:
            return f"{model.isa}: the draft mesh's results are not the literal engine's"
        return None


def compare_logits(model: Model, tokens: Rows, theirs: Rows, source: str) -> str | None:
    """Where someone's logits first differ from the literal engine's."""
    shape = [*tokens.shape, model.vocabulary]
    if theirs.dtype.name != "float32" or theirs.size != math.prod(shape):
        raise InputError(
            f"{source} holds {theirs.dtype.name} {list(theirs.shape)}; expected float32 {shape}"
        )
    expected = load(model.data, "literal")(tokens)
    return describe_difference(expected, theirs.astype(np.float32).reshape(shape), source)
