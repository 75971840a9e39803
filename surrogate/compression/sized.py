"""Compiling a whole model to a size. Only the held-out report needs a host, as its control."""

import gc
import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from ...compiler import compile_model
from ...compiler.sizing import Gate, OwnText, Sizer, predicted_size
from ...compiler.sizing.costs import costs, seconds_a_product
from ...runtime.errors import HdccError
from ...runtime.files import WHOLE_MODEL
from .. import sharding
from ..evaluation import evaluate
from ..fitting import Source
from ..fitting.costs import LIBRARY_BYTES
from ..fitting.texts import VALIDATION_SHARE
from ..hosts import CheckpointTokenizer, Host, ModelTokenizer, Tokens
from ..hosts.interface import SMALL_MODEL
from ..patching.manifest import Manifest
from ..phrases import Report
from ..text.corpus import SHORT_HASH, split_articles
from ..text.overlap import Seen
from ..text.passages import check_passage_size, draw_mixed, draw_passages, fills
from .costs import DECODING_COST, TIMED_STEPS
from .job import Job, Size
from .stages import Stages
from .texts import Texts
from .workspace import Workspace

CONTROL = "plain-8-bit.hdc"
MARKS_SHARE = 0.001
"""This share of the smallest possible file records the fitting text, for later evaluations."""
README = """\
# {name}, in {size:,} bytes

`model.hdc` is the whole model in integers, with its tokenizer, at {bits:.2f} bits a weight.
It gives the same logits on every CPU, and runs with the plain install of hdcc.{remarks}

```sh
hdcc generate model.hdc "The tide"
```

```python
from hdcc.runtime import load

model = load("model.hdc")
print(model.decode(model.generate(model.encode("The tide"), 32)))
```
"""


UNSCORED = (
    "On validation text, it has KL {kl:.4f} from hdcc's own floating model, and {agreement:.2%} "
    "agreement. It has not been scored on held-out text or judged by the gate, since no host was "
    "installed. With the transformers or the mlx extra, `hdcc eval` does that."
)


def estimate(job: Job, size: Size) -> dict[str, Any]:
    return _prepare(job, size)[-1]


def make(job: Job, size: Size, work: Workspace, stages: Stages) -> tuple[Report, str]:
    """Fill the draft. Gives the report, and what the README should say of the result."""
    sizer, tokenizer, texts, expected = _prepare(job, size)
    stages.begin(expected, "" if size.most else ", if the second try is close enough", work)
    own, described = _own_text(job, sizer, tokenizer, texts.fitting)
    report: dict[str, Any] = {
        "command": "compress",
        "model": tokenizer.describe(),
        "settings": asdict(size),
        "estimate": expected,
        "selection": {"text": described},
    }
    del tokenizer
    gc.collect()
    with stages.during("compiling", "the model writes any text that is needed"):
        report |= sharding.led(partial(_compile, sizer, own, work, stages))
    if not job.hosted:
        return report, UNSCORED.format(**report["validation"]["rounded"])
    with stages.during("comparing", "the plain 8-bit model is compiled, as a control"):
        sharding.led(partial(_compile_control, job, work))
    with stages.during("evaluating", "on text that decided nothing"):
        report["evaluation"] = evaluate(
            job.load(job.dtype),
            work.draft / WHOLE_MODEL,
            text=texts.held_out,
            against=[[work.cache / CONTROL]],
            protocol=replace(job.protocol, controls=False),
        )
    report["size"]["before"] = report["evaluation"]["results"]["joint"]["bytes_replaced"]
    account = "`hdcc compress` took the model from {before:,} to {after:,} bytes."
    return report, account.format(**report["size"])


def size_for(job: Job, kl: float, passages: Tokens, work: Workspace) -> Report:
    """The size that is predicted to have this KL, or why there is none."""
    work.cache.mkdir(exist_ok=True)
    try:
        size = predicted_size(job.model, kl, passages, work.cache, **job.variant)
    except HdccError:  # Its own words may name a path, which a report never does.
        return {"kl": kl, "bytes": None, "why": "it cannot compile this model"}
    return {"kl": kl, "bytes": size} | ({} if size else {"why": "8 bits would have more KL"})


def _prepare(job: Job, size: Size) -> tuple[Sizer, ModelTokenizer, Texts, dict[str, Any]]:
    protocol, goal = job.protocol, size.most or Gate(**job.gate)
    sizer = Sizer(
        job.model,
        goal,
        effort=size.effort,
        passages=size.passages,
        seed=protocol.seed,
        meshes=size.meshes,
        **job.variant,
    )
    text, held_out = job.read()
    host = job.load(job.dtype, fast=True) if job.hosted else CheckpointTokenizer(sizer.packer)
    check_passage_size(host, protocol.passages, protocol.tokens)
    texts = Texts.apart(host, text, held_out, protocol.tokens, protocol.seed)

    expected, weights = costs(sizer, rate := seconds_a_product()), sizer.overheads.weights
    if not isinstance(host, Host):
        seconds = sum(expected["stages"].values())
        return sizer, host, texts, expected | {"seconds": seconds, "gate": job.gate}
    scored = 3 * protocol.passages * protocol.tokens + protocol.long_tokens * protocol.slices
    decoded = TIMED_STEPS * protocol.speed + protocol.replies * protocol.reply_tokens / 8
    expected["stages"] |= {
        "comparing": 14_000 * weights * rate,
        "evaluating": (2 * scored + DECODING_COST * decoded / 4) * weights * rate,
    }
    compiling = LIBRARY_BYTES + expected["memory_bytes"]
    expected |= {"seconds": sum(expected["stages"].values()), "compiling_memory_bytes": compiling}
    expected["memory_bytes"] = max(compiling, _scoring_memory(job, sizer, host))
    expected["disk_bytes"] += 2 * weights
    return sizer, host, texts, expected | {"gate": job.gate}


def _scoring_memory(job: Job, sizer: Sizer, host: Host) -> int:
    """The report holds the native model, the result and the 8-bit control at once."""
    weights = sizer.overheads.weights
    widened = job.dtype == "float32" or (job.dtype is None and weights <= SMALL_MODEL)
    native = 4 * weights if widened else host.weight_bytes()
    result = min(sizer.goal, weights) if isinstance(sizer.goal, int) else weights
    return int(LIBRARY_BYTES + native + result + weights)


def _own_text(
    job: Job, sizer: Sizer, host: ModelTokenizer, source: Source
) -> tuple[OwnText | None, Report]:
    """The passages of the user's articles, and the report's account of all the passages."""
    tokens, seed, articles = job.protocol.tokens, job.protocol.seed, source.articles
    own, train, held = None, list[str](), list[str]()
    fitted, written, validated, length = sizer.fitted, sizer.fitted, sizer.validated, sizer.length
    if articles:
        usable = partial(fills, host, tokens)
        for_fitting, apart = split_articles(articles, [VALIDATION_SHARE], seed, usable)
        wanted = max(1, round((1 - source.blend) * sizer.fitted))
        counts = {min(tokens, length): math.ceil(wanted * length / min(tokens, length) / 2)}
        counts[length] = counts.get(length, 0) + wanted // 2
        drawn = draw_mixed(host, for_fitting, counts, seed)
        rows = np.vstack([_joined(part.tokens, length, len(host.start_tokens)) for part in drawn])
        validation = draw_passages(host, apart, max(1, validated * length // tokens), tokens, seed)
        train, held = drawn[0].articles, validation.articles
        used = {*train, *held}
        room = MARKS_SHARE * sizer.overheads.uniform(2)
        record = Seen.of([one for one in articles if one.sha256 in used], room).record()
        hashes = {"train": train, "validation": held}
        record["articles"] = {
            key: [sha[:SHORT_HASH] for sha in each] for key, each in hashes.items()
        }
        own = OwnText(rows[:wanted], validation.tokens, record, alone=not source.blend)
        written = sizer.written_beside(own)
        fitted, (validated, length) = written + len(own.fitted), validation.tokens.shape
    return own, source.describe() | {
        "tokens": length,
        "scored": length,
        "seed": seed,
        "train": {
            "passages": fitted,
            "written_tokens": written * sizer.length,
            "lengths": {str(sizer.length): fitted},
            "manifest": train,
        },
        "validation": {"passages": validated, "manifest": held},
    }


def _joined(passages: Tokens, length: int, shared: int) -> Tokens:
    """Short passages laid end to end in rows of `length`, each of which starts as a text does."""
    each = math.ceil((length - shared) / (passages.shape[1] - shared))
    groups = np.resize(passages, (max(len(passages) // each, 1), each, passages.shape[1]))
    rest = groups[:, :, shared:].reshape(len(groups), -1)
    return np.hstack([groups[:, 0, :shared], rest])[:, :length]


def _compile(sizer: Sizer, own: OwnText | None, work: Workspace, stages: Stages) -> Report:
    work.cache.mkdir(exist_ok=True)
    compiled = sizer.run(work.cache, own, stages.note)
    work.draft.mkdir()
    compiled.save(work.draft / WHOLE_MODEL)
    record = compiled.report
    Manifest("hdcc", record["model"]).write(work.draft)
    remarks = f" The licence of the model is {record['licence']}." if record["licence"] else ""
    remarks += "".join(f" It leaves out {what}." for what in record.get("left_out", ()))
    bits, size = record["precision"]["weight_bits"], record["bytes"]
    readme = README.format(name=record["model"], size=size, bits=bits, remarks=remarks)
    (work.draft / "README.md").write_text(readme, encoding="utf-8")
    return {
        "plan": record["precision"],
        "left_out": record.get("left_out", []),
        "attempts": record["attempts"],
        "validation": {"rounded": {key: record["probes"][key] for key in ("kl", "agreement")}},
        "kept": "rounded",
        "frozen": {"sha256": record["sha256"]},
        "size": {"after": size},
    }


def _compile_control(job: Job, work: Workspace) -> None:
    """No matrix is widened, however far the result is from the native model."""
    compile_model(job.model, weight_bits=8, max_kl=1e30, **job.variant).save(work.cache / CONTROL)
