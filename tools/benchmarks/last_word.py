"""A task of lm-evaluation-harness, in the manner of LAMBADA: to give a sentence's last word."""

import json
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...surrogate.text.reading import read_articles
from .llama_peer import LlamaCpp
from .markdown import Results, Rows, Table
from .model_files import BUILDS, ModelFiles
from .model_tables import HEADLINE_FILES
from .run import HEADLINE, TINY, Figures, Parts, Run

FLOATING = "floating"
CONTEXT_WORDS, MOST_TOKENS = 30, 256
TASK = {
    "task": "last_word",
    "dataset_path": "json",
    "test_split": "train",
    "output_type": "loglikelihood",
    "doc_to_text": "{{context}}",
    "doc_to_target": " {{word}}",
    "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
}


def parts(run: Run) -> Parts:
    model, count = run.choose((HEADLINE, 300), quick=(TINY, 4))
    names = run.choose(["as-IQ4_XS-full-effort", "IQ4_XS"], quick=["8-bit"])
    files = ModelFiles(run, model)
    return {f"{model}/{name}": partial(measure, files, name, count) for name in (FLOATING, *names)}


def measure(files: ModelFiles, name: str, count: int) -> Figures:
    def answers(name: str) -> Any:
        key = f"{files.model}/last-word-{count}/{name}"
        return np.array(files.run.kept(key, partial(_answers, files, name, count))).T

    (logs, right), (floating_logs, floating_right) = answers(name), answers(FLOATING)
    return {
        "accuracy": right.mean(),
        "perplexity": np.exp(-logs.mean()),
        "changed": int(np.sum(right != floating_right)),
        "gap": np.abs(logs - floating_logs).mean(),
    }


def _answers(files: ModelFiles, name: str, count: int) -> list[tuple[float, float]]:
    """For each question, the word's log-probability, and whether it is the greedy answer."""
    from lm_eval import evaluate
    from lm_eval.tasks import TaskManager

    questions = files.run.kept_file(f"last-word-{count}.jsonl", partial(_write, files.run, count))
    data = {"data_files": str(questions), "cache_dir": str(files.run.work / "datasets")}
    with _opened(files, name) as model:
        tasks = TaskManager(include_defaults=False).load([TASK | {"dataset_kwargs": data}])
        found = evaluate(model, tasks, bootstrap_iters=0, log_samples=True)
    samples = sorted(found["samples"]["last_word"], key=lambda own: own["doc_id"])
    return [(float(own["perplexity"]), float(own["acc"])) for own in samples]


def _write(run: Run, count: int, path: Path) -> None:
    words = " ".join(own.text for own in read_articles(run.corpus("novel"))).split()
    ends = [at for at, word in enumerate(words) if re.fullmatch(r"[a-z\d]{4,}\.", word)]
    chosen = random.Random(0).sample([at for at in ends if at >= CONTEXT_WORDS], count)
    length = run.choose(CONTEXT_WORDS, quick=2)
    rows = ({"context": " ".join(words[at - length : at]), "word": words[at][:-1]} for at in chosen)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextmanager
def _opened(files: ModelFiles, name: str) -> Iterator[Any]:
    from lm_eval.models.huggingface import HFLM

    from ..harness import HarnessModel

    if name == FLOATING:
        yield HFLM(files.source, device="cpu", dtype="bfloat16", batch_size=16)
    elif name in BUILDS:
        yield HarnessModel(files.path(name))
    else:
        with LlamaCpp(files.run).logits(files.path(name), MOST_TOKENS) as last_logits:

            class WithLlama(HarnessModel):
                """The compiled model serves only as the tokenizer."""

                def _score(self, context: list[int], continuation: list[int]) -> tuple[float, bool]:
                    tokens = np.array(context + continuation[:-1])
                    logits = np.asarray(last_logits(tokens, len(continuation)))
                    logs = logits - np.logaddexp.reduce(logits.astype(float), 1)[:, None]
                    total = logs[range(len(continuation)), continuation].sum()
                    return float(total), logits.argmax(1).tolist() == continuation

            yield WithLlama(files.path("8-bit"))


def table(results: Results) -> Rows:
    yield HEADLINE, "accuracy", "perplexity", "answers changed", "change in log-probability"
    for part, own in results.of("last-word").items():
        label = HEADLINE_FILES.get(part.partition("/")[2])
        changes = (own["changed"], f"{own['gap']:.3f}") if label else ("", "")
        yield label or "bfloat16", f"{own['accuracy']:.1%}", f"{own['perplexity']:.1f}", *changes


TABLES: dict[str, Table] = {"last-word": table}
