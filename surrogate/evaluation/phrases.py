"""How the figures of a report read, in a terminal and on a page alike."""

from collections.abc import Iterator
from typing import Any

Report = dict[str, Any]

FEW_ARTICLES = 10
MEAN_SOURCES = {
    "provenance": "the mesh's provenance",
    "training text": "--train-text",
    "written text": "separate text that the model wrote",
}


def figure(value: float | None, style: str = ".4f") -> str:
    return "-" if value is None else format(value, style)


def interval(ends: list[float] | None, style: str = ".4f") -> str:
    return "-" if ends is None else f"{ends[0]:{style}} to {ends[1]:{style}}"


def reading(pair: Report, measure: str) -> str:
    """What a paired difference in `kl` or `agreement` shows. Nothing, if it has no interval."""
    gain = -pair[measure] if measure == "kl" else pair[measure]
    clear = "better" if gain > 0 else "worse"
    return {None: "", True: "crosses zero", False: clear}[pair[f"{measure}_crosses_zero"]]


def cautions(evaluation: Report) -> Iterator[str]:
    """Whatever makes an evaluation weaker than it looks."""
    text, asked = evaluation["text"], evaluation["protocol"]["passages"]
    if text["reused"]:
        yield f"NOT HELD OUT: {text['reused']} scored articles were fitted on or excluded."
    if text["unchecked"]:
        yield f"Not checked for overlap, having no manifest: {', '.join(text['unchecked'])}"
    if text["passages"] < asked:
        yield f"The text is too short for the {asked} passages asked for."
    if text["groups"] < FEW_ARTICLES:
        yield f"With under {FEW_ARTICLES} articles the intervals are too narrow; with one, absent."


def scored_text(evaluation: Report) -> str:
    protocol, text = evaluation["protocol"], evaluation["text"]
    written = f"written by the model itself, seed {protocol['seed']}"
    return (
        f"{written if text['written_by_model'] else text['path'] or 'given articles'}; "
        f"{text['passages']} passage(s) of {protocol['tokens']} tokens "
        f"from {text['groups']} article(s), last {protocol['scored']} positions scored"
    )


def left_out(evaluation: Report) -> str:
    counts = evaluation["text"]["left_out"]
    return (
        f"{counts['fitted']} fitted or selected on, {counts['excluded']} excluded, "
        f"{counts['training']} in --train-text"
    )


def mean_source(evaluation: Report) -> str:
    return " and ".join(dict.fromkeys(MEAN_SOURCES[s] for s in evaluation["mean"]["sources"]))


def bos(model: Report) -> str:
    return "no BOS" if model["bos"] is None else f"one BOS (token {model['bos']})"


def steadiness(native: Report) -> str:
    """How far the timings of the native model can be trusted."""
    rounds = [native["prefill_rounds"], native["decode_rounds"]]
    prefill, decode = (max(speeds) / min(speeds) - 1 for speeds in rounds)
    return (
        f"Speeds are medians of {len(rounds[0])} rounds. The native rounds spread by "
        f"{prefill:.0%} in prefill and {decode:.0%} in decode."
    )


def fitting_text(report: Report) -> str:
    """The training and validation text of a fit, a scan or a diagnosis."""
    text = report["text"]
    train, validation = text["train"], text["validation"]
    return (
        f"{train['passages']} training and {validation['passages']} validation passages of "
        f"{text['tokens']} tokens, the last {text['scored']} scored, "
        + (
            "written by the model"
            if text["written_by_model"]
            else f"from {len(train['manifest'])} and {len(validation['manifest'])} articles"
        )
        + (f" ({text['left_out']} excluded)" if text["left_out"] else "")
    )
