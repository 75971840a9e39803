"""An evaluation's report, as it reads in a terminal."""

from collections.abc import Iterator
from statistics import fmean

from ...surrogate.evaluation import phrases
from ...surrogate.evaluation.phrases import Report, figure, interval
from .terminal import print_table, say

POSITION_BANDS = 8


def print_evaluation(report: Report) -> None:
    say(*_setting(report), "")
    results = report["results"]
    print_table(
        ["row", "KL", "95% interval", "agreement", "95% interval", "perplexity", "endpoint error"],
        map(_quality, results.values()),
    )
    say("")
    percentiles = results["joint"]["kl_percentiles"]
    print_table(
        ["row", *(f"KL p{p}" for p in percentiles), "bytes replaced", "bytes added"]
        + ["prefill tok/s", "decode tok/s"] * report["protocol"]["speed"],
        (_cost(row, results["native"]["speed"]) for row in results.values()),
    )
    if report["protocol"]["speed"]:
        say(phrases.steadiness(results["native"]["speed"]))
    say("", f"Paired differences, {results['joint']['label']} minus:")
    print_table(
        ["row", "KL", "95% interval", "", "agreement", "95% interval", ""],
        (_difference(results, pair) for pair in report["differences"] if pair["row"] == "joint"),
    )
    say("", "KL by position:")
    _print_positions(report)
    say("", *_continuations(report), *_checks(results), "", _verdict(report))


def _setting(report: Report) -> Iterator[str]:
    model = report["model"]
    yield f"Model: {model['name']} on {model['host']}, {model['dtype']}, {phrases.bos(model)}"
    yield f"Text: {phrases.scored_text(report)}"
    yield f"Left out, of {report['text']['articles']} articles: {phrases.left_out(report)}"
    yield from phrases.cautions(report)
    yield f"The mean update is from {phrases.mean_source(report)}."


def _quality(row: Report) -> list[str]:
    return [
        row["label"],
        f"{row['kl']:.4f}",
        interval(row["kl_interval"], ".4f"),
        f"{row['agreed']}/{row['positions']} {row['agreement']:.2%}",
        interval(row["agreement_interval"], ".1%"),
        figure(row["perplexity"], ".2f"),
        figure(row["endpoint_error"], ".3f"),
    ]


def _cost(row: Report, native: Report | None) -> list[str]:
    cells = [row["label"], *(f"{value:.3f}" for value in row["kl_percentiles"].values())]
    cells += [f"{row['bytes_replaced']:,}", f"{row['bytes_added']:,}"]
    if native and (speed := row["speed"]):
        cells += [f"{speed[k]:.1f} ({speed[k] / native[k]:.2f}x)" for k in ("prefill", "decode")]
    return cells


def _difference(results: Report, pair: Report) -> list[str]:
    cells = [results[pair["other"]]["label"]]
    for key, style in (("kl", "+.4f"), ("agreement", "+.2%")):
        cells += [format(pair[key], style), interval(pair[f"{key}_interval"], style)]
        cells.append(phrases.reading(pair, key))
    return cells


def _print_positions(report: Report) -> None:
    scored = report["protocol"]["scored"]
    first, size = report["protocol"]["tokens"] - scored, -(-scored // POSITION_BANDS)
    bands = [(start, min(start + size, scored)) for start in range(0, scored, size)]
    print_table(
        ["row", *(f"{first + start}-{first + stop - 1}" for start, stop in bands)],
        (
            [row["label"], *(f"{fmean(row['kl_by_position'][a:b]):.4f}" for a, b in bands)]
            for key, row in report["results"].items()
            if key != "native"
        ),
    )


def _continuations(report: Report) -> Iterator[str]:
    continuations = report["continuations"]
    for key, row in report["results"].items():
        if continuations and key != "native" and key in continuations[0]["rows"]:
            places = [each["rows"][key]["parts_at"] for each in continuations]
            yield (
                f"Greedy tokens that match the native ones before {row['label']} parts from them, "
                f"of {continuations[0]['tokens']}: "
                + ", ".join("all" if place is None else str(place) for place in places)
            )


def _checks(results: Report) -> Iterator[str]:
    yield f"The native control differs from the model by {results['native']['final_change']:g}."
    for row in results.values():
        if row["meshes"]:
            inputs = (
                "{1} at {0[0]}-{0[1]}".format(w["blocks"], w["input"]) for w in row["windows"]
            )
            chained = "; adjacent meshes ran as one chain" * (
                len(row["windows"]) < len(row["meshes"])
            )
            yield f"Input to {row['label']}: {', '.join(inputs)}{chained}."


def _verdict(report: Report) -> str:
    gate, joint = report["gate"], report["results"]["joint"]
    return (
        f"Gate {'passed' if gate['passed'] else 'missed'}: "
        f"KL {joint['kl']:.4f} is {'within' if gate['kl_met'] else 'above'} {gate['kl']:g}; "
        f"agreement {joint['agreement']:.2%} {'reaches' if gate['agreement_met'] else 'is below'} "
        f"{gate['agreement']:.2%}" + " (not held out)" * bool(report["text"]["reused"])
    )
