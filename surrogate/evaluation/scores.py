"""Scoring rows against the native model, position by position.

A row is a set of functions in the place of windows, or any function from tokens to logits.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...compiler.progress import track
from ...runtime.errors import HdccError
from .. import sharding
from ..hosts import Host, Pass, Tokens, Window
from ..text.passages import Passages


class Replacement(NamedTuple):
    window: Window
    apply: Callable[[Array], Array] | None
    """From the window's input to its output, on the host's arrays. None runs the native blocks."""


Rows = Mapping[str, Sequence[Replacement]]
Logits = Callable[[Tokens, int], Iterable[NDArray[np.float32]]]
"""From one passage to the logits of so many of its last positions, as an array or as they come."""


def replacement(host: Host, program: Any, window: Window | None = None) -> Replacement:
    """A compiled or floating program, as a step of a row to score."""
    return Replacement(window or program.blocks, lambda x: host.array(program(host.numpy(x))))


@dataclass(frozen=True)
class RowScores:
    """Every array has one entry for each passage, so shards merge by concatenation."""

    kl: NDArray[np.float32]
    """[passages, scored]"""
    agrees: NDArray[np.bool_]
    """[passages, scored]"""
    nll: NDArray[np.float32]
    """[passages, scored - 1]: minus the log-probability of the next token of the passage."""
    error: NDArray[np.float64]
    """[passages, windows]: squared error of the update, over the scored positions."""
    update: NDArray[np.float64]
    """[passages, windows]: the squared native update there."""
    input_change: NDArray[np.float32]
    """[passages, windows]: the largest difference between the input received and the native."""
    final_change: NDArray[np.float32]
    """[passages]: the same for the final states."""


@dataclass(frozen=True)
class Scores:
    rows: dict[str, RowScores]
    native_nll: NDArray[np.float32]
    groups: NDArray[np.int64]

    @staticmethod
    def merge(shards: Sequence["Scores"]) -> "Scores":
        def merged(parts: list[RowScores]) -> RowScores:
            columns = ([getattr(part, f.name) for part in parts] for f in fields(RowScores))
            return RowScores(*map(np.concatenate, columns))

        return Scores(
            {name: merged([shard.rows[name] for shard in shards]) for name in shards[0].rows},
            np.concatenate([shard.native_nll for shard in shards]),
            np.concatenate([shard.groups for shard in shards]),
        )

    def part(self, passages: Any = slice(None), positions: slice = slice(None)) -> "Scores":
        """Some of the passages, with the KL and agreement of some of the scored positions."""

        def cut(row: RowScores) -> RowScores:
            row = RowScores(*(getattr(row, f.name)[passages] for f in fields(RowScores)))
            return replace(row, kl=row.kl[:, positions], agrees=row.agrees[:, positions])

        rows = {name: cut(row) for name, row in self.rows.items()}
        return Scores(rows, self.native_nll[passages], self.groups[passages])


def score(host: Host, passages: Passages, rows: Rows, scored: int) -> Scores:
    """Score the last `scored` positions. One native pass gives every row its prefix."""
    rows = {name: sorted(row, key=lambda step: step.window) for name, row in rows.items()}
    for name, row in rows.items():
        for step in row:
            host.check_window(step.window)
        if not row or any(b.window[0] <= a.window[1] for a, b in pairwise(row)):
            raise HdccError(f"the row {name!r} needs one or more windows that do not overlap")
    return _in_batches(host, passages, scored, partial(_score_windows, host, rows, scored))


def score_logits(
    host: Host, passages: Passages, rows: Mapping[str, Logits | None], scored: int
) -> Scores:
    """`score`, for rows that are whole models. A row of None is the native model."""

    def score_batch(batch: Passages) -> Scores:
        return _score_logits(host, rows, scored, batch, _reference(host, scored, batch))

    return _in_batches(host, passages, scored, score_batch)


def score_in_turn(
    host: Host, passages: Passages, rows: Mapping[str, Logits | None], scored: int
) -> Scores:
    """`score_logits`, for models that do not fit in memory together.

    Each row reads every passage before the next row begins. The native model still runs once,
    since its final states at the scored positions are kept.
    """
    batches = _own_batches(host, passages, scored)
    references = [_reference(host, scored, batch) for batch in track(batches, "Scoring native")]
    found: dict[str, RowScores] = {}
    for name, row in rows.items():
        pairs = track(list(zip(batches, references, strict=True)), f"Scoring {name}")
        scores = _merged([_score_logits(host, {name: row}, scored, *pair) for pair in pairs])
        found |= scores.rows
    return replace(scores, rows=found)


def _in_batches(
    host: Host, passages: Passages, scored: int, score_batch: Callable[[Passages], Scores]
) -> Scores:
    return _merged(list(map(score_batch, track(_own_batches(host, passages, scored), "Scoring"))))


def _own_batches(host: Host, passages: Passages, scored: int) -> list[Passages]:
    count, tokens = passages.tokens.shape
    if not 1 <= scored <= tokens:
        raise HdccError(f"cannot score {scored} positions of a passage of {tokens} tokens")
    own = passages[sharding.share(count)]
    return [own[batch] for batch in host.batches(len(own), tokens)]


def _merged(own: list[Scores]) -> Scores:
    return Scores.merge(sharding.gathered(own))


class _NativePass:
    """The model's own pass over a batch, kept at the edges of the windows."""

    def __init__(self, host: Host, passages: Passages, rows: Rows) -> None:
        windows = {step.window for row in rows.values() for step in row}
        places = {host.depth} | {place for first, last in windows for place in (first, last + 1)}
        self.states = host.trajectory(passages.tokens, places)
        self.record = {place: host.numpy(states).copy() for place, states in self.states.items()}
        """Copies that no row can reach, against which what each one receives is checked."""


def _score_windows(host: Host, rows: Rows, scored: int, passages: Passages) -> Scores:
    native, run = _NativePass(host, passages, rows), host.start(passages.tokens)
    reference = native.record[host.depth][:, -scored:].reshape(-1, host.width)
    finals, measures = {}, {}
    for name, row in rows.items():
        final, measures[name] = _run_row(run, native, row, scored)
        finals[name] = final[:, -scored:].reshape(-1, host.width)

    def predict(name: str, chunk: slice) -> Array | None:
        same = np.array_equal(finals[name][chunk], reference[chunk])
        return None if same else host.log_probabilities(host.array(finals[name][chunk]))

    return _compare(host, passages, scored, reference, predict, measures)


def _reference(host: Host, scored: int, passages: Passages) -> NDArray[np.float32]:
    """The native model's final states at the scored positions."""
    return host.numpy(host.final_states(passages.tokens))[:, -scored:].reshape(-1, host.width)


def _score_logits(
    host: Host,
    rows: Mapping[str, Logits | None],
    scored: int,
    passages: Passages,
    reference: NDArray[np.float32],
) -> Scores:
    def scored_logits(row: Logits) -> Iterator[NDArray[np.float32]]:
        for tokens in passages.tokens:
            yield from row(tokens, scored)

    coming = {name: scored_logits(row) for name, row in rows.items() if row}

    def predict(name: str, chunk: slice) -> Array | None:
        if name not in coming:
            return None
        logits = np.stack(list(islice(coming[name], chunk.stop - chunk.start)))
        return host.log_softmax(host.array(logits))

    no_windows = dict.fromkeys(("error", "update", "input_change"), np.zeros((len(passages), 0)))
    measures = no_windows | {"final_change": np.zeros(len(passages), np.float32)}
    return _compare(host, passages, scored, reference, predict, dict.fromkeys(rows, measures))


def _compare(
    host: Host,
    passages: Passages,
    scored: int,
    reference: NDArray[np.float32],
    predict: Callable[[str, slice], Array | None],
    measures: Mapping[str, Mapping[str, Any]],
) -> Scores:
    """Each row of `measures` against the native final states of the scored positions.

    `predict` gives a row's log-probabilities for the next chunk of those positions, or None if they
    are the native ones. So only one chunk of logits exists at a time.
    """
    rows, labels = list(measures), np.roll(passages.tokens, -1, axis=1)[:, -scored:].ravel()
    shape = (len(passages), scored)
    native_nll = np.empty(shape, np.float32)
    kl, nll = ({name: np.empty(shape, np.float32) for name in rows} for _ in range(2))
    agrees = {name: np.empty(shape, bool) for name in rows}
    for chunk in host.chunks(len(labels)):
        picked = host.array(np.arange(len(labels[chunk]))), host.array(labels[chunk])
        expected = host.log_probabilities(host.array(reference[chunk]))
        top = expected.argmax(-1)
        native_nll.flat[chunk] = -host.numpy(expected[picked])
        for name in rows:
            got = expected if (own := predict(name, chunk)) is None else own
            kl[name].flat[chunk] = host.numpy(host.divergence(expected, got))
            agrees[name].flat[chunk] = host.numpy(got.argmax(-1) == top)
            nll[name].flat[chunk] = -host.numpy(got[picked])
    scores = {
        name: RowScores(kl[name], agrees[name], nll[name][:, :-1], **measures[name])
        for name in rows
    }
    return Scores(scores, native_nll[:, :-1], passages.groups)


def _run_row(
    run: Pass, native: _NativePass, row: Sequence[Replacement], scored: int
) -> tuple[NDArray[np.float32], dict[str, Any]]:
    """A row's final states, and how its windows' inputs and updates differ from the native ones."""
    host, record = run.host, native.record
    place = row[0].window[0]
    states = native.states[place]
    error, update, input_change = [], [], []
    for (first, last), apply in row:
        states = run.run(states, place, first)
        x, place = host.numpy(states).copy(), last + 1
        states = run.run(states, first, place) if apply is None else apply(states)
        true = record[place] - record[first]
        error.append(_squares((host.numpy(states) - x - true)[:, -scored:]))
        update.append(_squares(true[:, -scored:]))
        input_change.append(_largest(x - record[first]))
    final = host.numpy(run.run(states, place))
    return final, {
        "error": np.stack(error, 1),
        "update": np.stack(update, 1),
        "input_change": np.stack(input_change, 1),
        "final_change": _largest(final - record[host.depth]),
    }


def _squares(values: NDArray[np.float32]) -> Any:
    return np.square(values, dtype=np.float64).sum((1, 2))


def _largest(values: NDArray[np.float32]) -> Any:
    return np.abs(values).max((1, 2))
