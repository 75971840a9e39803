"""An evaluation's report, as it reads in a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from ...surrogate import phrases
from ...surrogate.phrases import Report, figure, interval
from .terminal import print_table, say

POSITION_BANDS = 8


def print_evaluation(report: Report) -> None:
    """The verdict leads, and comes again at the end, where a terminal leaves the reader."""
    verdict = list(phrases.verdict_lines(report))
    say(*verdict, "", *_setting(report), "")
    results = report["results"]
    print_table(
        ["row", "KL", "95% interval", "agreement", "95% interval", "perplexity"]
        + ["endpoint error"] * bool(results["joint"]["windows"]),
        map(_quality, results.values()),
    )
    say("")
    _print_slices(report)
    say("")
    percentiles = results["joint"]["kl_percentiles"]
    print_table(
        ["row", *(f"KL p{p}" for p in percentiles), "bytes replaced", "bytes added"]
        + ["prefill tok/s", "decode tok/s"] * report["protocol"]["speed"],
        map(_cost, results.values()),
    )
    if report["protocol"]["speed"]:
        say(phrases.steadiness(results["native"]["speed"]))
    if pairs := [pair for pair in report["differences"] if pair["row"] == "joint"]:
        print_differences(pairs, {key: row["label"] for key, row in results.items()})
    say("", "KL by position:")
    _print_positions(report)
    say("", *_continuations(report), *_checks(results))
    if report["replies"]:
        say(*_replies(report))
    say("", *verdict)


def print_differences(pairs: Sequence[Report], labels: Mapping[str, str]) -> None:
    """One row minus each of some others. A row with no label goes by its key."""
    say("", f"Paired differences, {labels.get(pairs[0]['row'], pairs[0]['row'])} minus:")
    print_table(
        ["row", "KL", "95% interval", "", "agreement", "95% interval", ""],
        (
            [
                labels.get(pair["other"], pair["other"]),
                *phrases.difference(pair, "kl"),
                *phrases.difference(pair, "agreement"),
            ]
            for pair in pairs
        ),
    )


def _setting(report: Report) -> Iterator[str]:
    model = report["model"]
    yield f"Model: {model['name']} on {model['host']}, {model['dtype']}, {phrases.bos(model)}"
    yield f"Text: {phrases.scored_text(report)}"
    if not report["text"]["written_by_model"]:
        yield f"Left out, of {report['text']['articles']} articles: {phrases.left_out(report)}"
    yield from phrases.cautions(report)
    if report["mean"]:
        yield phrases.controls_source(report)


def _quality(row: Report) -> list[str]:
    return [
        row["label"],
        f"{row['kl']:.4f}",
        interval(row["kl_interval"], ".4f"),
        f"{row['agreed']}/{row['positions']} {row['agreement']:.2%}",
        interval(row["agreement_interval"], ".1%"),
        figure(row["perplexity"], ".2f"),
    ] + [figure(row["endpoint_error"], ".3f")] * bool(row["windows"])


def _print_slices(report: Report) -> None:
    others = [key for key in report["slices"]["text"]["rows"] if key != "joint"]
    skipping = "skip" in others

    def cells(key: str, one: Report) -> list[str]:
        own = one["rows"]["joint"]
        found = [one["label"], "written" if one["written_by_model"] else "given", one["passages"]]
        found += [phrases.span(one["positions"]), figure(own["kl"]), interval(own["kl_interval"])]
        found += [f"{own['agreement']:.2%}", *(figure(one["rows"][row]["kl"]) for row in others)]
        if skipping:
            worse = key in report["verdict"]["worse_than_skipping"]
            found += [figure(one["of_skip"], ".2f"), "WORSE" if worse else ""]
        return found

    print_table(
        ["slice", "text", "passages", "positions", "KL", "95% interval", "agreement"]
        + [f"KL of {key}" for key in others]
        + ["times skip's", ""] * skipping,
        (cells(key, one) for key, one in report["slices"].items()),
    )


def _cost(row: Report) -> list[str]:
    cells = [row["label"], *(f"{value:.3f}" for value in row["kl_percentiles"].values())]
    cells += [f"{row['bytes_replaced']:,}", f"{row['bytes_added']:,}"]
    for stage in ("prefill", "decode") if row["speed"] else ():
        cells.append(f"{row['speed'][stage]:.1f}")
        if gain := phrases.speedup(row["speed"], stage):
            cells[-1] += f" ({gain['ratio']:.2f}x, {interval(gain['interval'], '.2f')})"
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
    if (change := results["native"]["final_change"]) is not None:
        yield f"The native control differs from the model by {change:g}."
    for row in results.values():
        if row["meshes"]:
            inputs = (
                "{1} at {0[0]}-{0[1]}".format(w["blocks"], w["input"]) for w in row["windows"]
            )
            chained = "; adjacent meshes ran as one chain" * (
                len(row["windows"]) < len(row["meshes"])
            )
            yield f"Input to {row['label']}: {', '.join(inputs)}{chained}."


def _replies(report: Report) -> Iterator[str]:
    for each in report["replies"]["requests"]:
        yield from ("", f"Request: {each['request']}")
        for key, reply in each["rows"].items():
            label = report["results"][key]["label"]
            yield f"  {label}, which {phrases.reply_outcome(reply)}:"
            yield from (f"  | {line}" for line in reply["text"].split("\n"))
