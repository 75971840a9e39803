"""Speculative decoding, as a ratio to plain decoding of the same replies."""

import inspect
import statistics
import textwrap
import time
from functools import partial
from itertools import product

from ...runtime import HdccError, Model, load_whole
from ...runtime.generation import Generation
from .markdown import Results, Rows, Table, rate
from .model_files import ModelFiles
from .run import HEADLINE, TINY, Figures, Parts, Run

SMALL = "SmolLM2-135M-Instruct"
CASES = {
    (HEADLINE, "8-bit"): (SMALL, "70MB"),
    (HEADLINE, "as-IQ4_XS"): (SMALL, "70MB"),
    (SMALL, "8-bit"): None,
}
"""For each model and file, those of its draft."""
TEMPERATURES = 0, 0.7
QUESTIONS = (
    "Why do some birds migrate while others stay for the winter?",
    "I have my first job interview tomorrow. How should I prepare?",
    "Tell me a short story about a lighthouse keeper.",
)
EDITED = statistics.median_low, textwrap.indent, statistics.mode


def parts(run: Run) -> Parts:
    cases = run.choose(CASES, quick={(TINY, "8-bit"): (TINY, "8-bit")})
    return {
        f"{model}/{name}": partial(measure, run, model, name, draft)
        for (model, name), draft in cases.items()
    }


def _requests(run: Run) -> dict[str, list[str]]:
    order = "Rename this function to `renamed`, and give all of it back with no other change."
    edits = [f"{order}\n\n```python\n{inspect.getsource(function)}```" for function in EDITED]
    return run.choose({"chat": [*QUESTIONS], "edit": edits}, quick={"chat": ["Hi"]})


def measure(run: Run, model: str, name: str, draft: tuple[str, str] | None) -> Figures:
    """Each request goes to every source in turn, so that a change in the machine reaches all."""
    path, count = ModelFiles(run, model).path(name), run.choose(96, quick=8)
    models = {"plain": load_whole(path, draft=False), "lookup": load_whole(path)}
    if draft:
        models["draft"] = load_whole(path, draft=ModelFiles(run, draft[0]).path(draft[1]))
    figures = {}
    for (kind, messages), temperature in product(_requests(run).items(), TEMPERATURES):
        tokens, seconds = 0, dict.fromkeys(models, 0.0)
        for message in messages:
            replies = []
            for source, own in models.items():
                reply, taken = _timed(own, message, count, temperature)
                replies.append(reply.tokens)
                seconds[source] += taken
            if any(other != replies[0] for other in replies):
                raise HdccError("guessing ahead changed a reply")
            tokens += len(replies[0]) - 1
        figures[f"{kind}/{temperature}"] = {key: tokens / own for key, own in seconds.items()}
    return figures


def _timed(model: Model, message: str, count: int, temperature: float) -> tuple[Generation, float]:
    """The seconds are from the first token to the last."""
    prompt, times = model.encode_chat([{"role": "user", "content": message}]), list[float]()
    reply = model.complete(
        prompt, count, temperature=temperature, on_step=lambda _: times.append(time.perf_counter())
    )
    return reply, times[-1] - times[0]


def table(results: Results) -> Rows:
    yield "model", "request", "temperature", "plain", "lookup", "with a draft"
    for part, figures in results.of("speculation").items():
        for row, (case, speeds) in enumerate(figures.items()):
            plain = speeds["plain"]
            ratios = (
                f"{speeds[s] / plain:.2f}x" if s in speeds else "" for s in ("lookup", "draft")
            )
            yield "" if row else part.replace("/", ", "), *case.split("/"), rate(plain), *ratios


TABLES: dict[str, Table] = {"speculation": table}
