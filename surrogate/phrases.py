"""How the figures of a report read, in a terminal and on a page alike."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Report = dict[str, Any]

FEW_ARTICLES = 10
MEAN_SOURCES = {
    "provenance": "the mesh's provenance",
    "training text": "--train-text",
    "written text": "separate text that the model wrote",
}
CONTROLS = {
    "skip": "skips the blocks",
    "mean": "only adds their mean update",
    "constant": "only adds a constant update, tuned together with any other meshes",
}
"""What the mesh does that is kept where a fitted one does no better."""


def figure(value: float | None, style: str = ".4f") -> str:
    return "-" if value is None else format(value, style)


def interval(ends: list[float] | None, style: str = ".4f") -> str:
    return "-" if ends is None else f"{ends[0]:{style}} to {ends[1]:{style}}"


def reading(pair: Report, measure: str) -> str:
    """What a paired difference in `kl` or `agreement` shows. Nothing, if it has no interval."""
    gain = -pair[measure] if measure == "kl" else pair[measure]
    clear = "better" if gain > 0 else "worse"
    return {None: "", True: "crosses zero", False: clear}[pair[f"{measure}_crosses_zero"]]


def difference(pair: Report, measure: str) -> list[str]:
    """The cells of a paired difference: its figure, its interval and its reading."""
    style = "+.4f" if measure == "kl" else "+.2%"
    ends = interval(pair[f"{measure}_interval"], style)
    return [format(pair[measure], style), ends, reading(pair, measure)]


def worse_than_skipping(evaluation: Report) -> str:
    """The slices on which deleting the blocks does better. Nothing, if there are none."""
    slices = [evaluation["slices"][key] for key in evaluation["verdict"]["worse_than_skipping"]]
    return listing(
        f"{one['label']} (KL {figure(one['rows']['joint']['kl'])}, "
        f"against {figure(one['rows']['skip']['kl'])})"
        for one in slices
    )


def verdict_lines(evaluation: Report) -> Iterator[str]:
    """The conclusion, with the worst news first."""
    gate, joint = evaluation["gate"], evaluation["results"]["joint"]
    if worse := worse_than_skipping(evaluation):
        yield f"Worse than skipping the blocks on {worse}."
    yield (
        f"Gate {'passed' if gate['passed'] else 'missed'}: "
        f"KL {joint['kl']:.4f} is {'within' if gate['kl_met'] else 'above'} {gate['kl']:g}; "
        f"agreement {joint['agreement']:.2%} {'reaches' if gate['agreement_met'] else 'is below'} "
        f"{gate['agreement']:.2%}{' (not held out)' if evaluation['text']['reused'] else ''}."
    )
    if "artifact" in joint:
        own, native = joint["bytes_added"], joint["bytes_replaced"]
        yield f"It has {own:,} bytes, {own / native:.0%} of the native model's {native:,}."
    yield from findings(evaluation)


def findings(evaluation: Report) -> Iterator[str]:
    """What a user would notice, and the gate does not show."""
    gate, slices = evaluation["gate"], evaluation["slices"]
    if gate["kl_met"] and (above := [slices[key] for key in evaluation["verdict"]["above_gate"]]):
        named = (f"{one['label']} ({figure(one['rows']['joint']['kl'])})" for one in above)
        yield f"KL is above {gate['kl']:g} on {listing(named)}."
    if replies := evaluation["replies"]:
        own, native = replies["rows"]["joint"], replies["rows"]["native"]
        yield (
            f"The reply ends within {replies['most_tokens']} tokens for {own['ended']} of "
            f"{len(replies['requests'])} requests (native: {native['ended']}). Replies average "
            f"{own['tokens']:.0f} tokens (native: {native['tokens']:.0f}), and repeat "
            f"{own['repetition']:.0%} of their phrases (native: {native['repetition']:.0%})."
        )


def cautions(evaluation: Report) -> Iterator[str]:
    """Whatever makes an evaluation weaker than it looks."""
    text, asked = evaluation["text"], evaluation["protocol"]["passages"]
    if text["reused"]:
        yield f"NOT HELD OUT: {text['reused']} scored articles were fitted on or excluded."
    if text["unchecked"]:
        yield (
            f"Not checked for overlap: {listing(text['unchecked'])} may have been fitted to "
            "this text, and the record does not say."
        )
    elif text.get("doubt"):
        yield f"Not known to be held out, because {text['doubt']}."
    if text["passages"] < asked:
        yield f"The text holds only {text['passages']} of the {asked} passages asked for."
    if text["groups"] == 1:
        yield "There are no intervals, because all the passages come from one article."
    elif text["groups"] < FEW_ARTICLES:
        yield f"The intervals are too narrow, because they rest on only {text['groups']} articles."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(parts: Iterable[str]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    names = list(parts)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def span(ends: Sequence[int]) -> str:
    """A run of blocks or of positions."""
    first, last = ends
    return str(first) if first == last else f"{first}-{last}"


def reply_outcome(reply: Report) -> str:
    ending = "ends after" if reply["ended"] else "has not ended after"
    return f"{ending} {counted(reply['tokens'], 'token')}, {reply['repetition']:.0%} repeated"


def speedup(speed: Report, stage: str) -> Report | None:
    """A row's speed over the native model's in `prefill` or `decode`, if that has an interval."""
    found = speed.get(f"{stage}_speedup")
    return found if found and found["interval"] else None


def scored_text(evaluation: Report) -> str:
    protocol, text = evaluation["protocol"], evaluation["text"]
    source = f"from {counted(text['groups'], 'article')} of {text['path'] or 'the given text'}"
    if text["written_by_model"]:
        source = f"that the model wrote from seed {protocol['seed']}"
    return (
        f"{counted(text['passages'], 'passage')} of {protocol['tokens']} tokens {source}, "
        f"scored at the last {counted(protocol['scored'], 'position')}"
    )


def left_out(evaluation: Report) -> str:
    text = evaluation["text"]
    counts, unread = text["left_out"], text.get("unread", {})
    return (
        f"{counts['fitted']} fitted or selected on, {counts['excluded']} excluded, "
        f"{counts['training']} in --train-text, {text.get('too_short', 0)} passed over as too short"
        + "".join(f"; not read: {count} {reason}" for reason, count in unread.items())
    )


def controls_source(evaluation: Report) -> str:
    account = evaluation["mean"]
    source = " and ".join(dict.fromkeys(MEAN_SOURCES[s] for s in account["sources"]))
    if "linear" not in evaluation["results"]:
        return f"The mean update is from {source}."
    return (
        "The controls take the meshes' places in the same integer model. The mean update and the "
        f"linear map, of full rank, are from {account['tokens']:,} tokens of {source}."
    )


def bos(model: Report) -> str:
    if len(starts := model.get("opening", ())) > 1:
        return f"every text opened by the tokens {listing(map(str, starts))}"
    return "no BOS" if model["bos"] is None else f"one BOS (token {model['bos']})"


def steadiness(native: Report) -> str:
    """How far the timings of the native model can be trusted."""
    rounds = [native["prefill_rounds"], native["decode_rounds"]]
    prefill, decode = (max(speeds) / min(speeds) - 1 for speeds in rounds)
    return (
        f"Speeds are medians of {len(rounds[0])} rounds. The native rounds spread by "
        f"{prefill:.0%} in prefill and {decode:.0%} in decode. A speed-up whose 95% interval "
        "includes 1 shows no difference."
    )


def fitting_text(report: Report) -> str:
    """The training and validation text of a fit, a scan or a diagnosis."""
    text = report["text"]
    train, validation = text["train"], text["validation"]
    lengths = span([text["tokens"], max(map(int, train.get("lengths", [text["tokens"]])))])
    origin = f"from {len(train['manifest'])} and {len(validation['manifest'])} articles"
    if written := train.get("written_tokens"):
        origin += f", with {written:,} training tokens written by the model"
    return (
        f"{train['passages']} training passages of {lengths} tokens and {validation['passages']} "
        f"validation passages of {text['tokens']}, the last {text['scored']} scored, "
        + ("written by the model" if text["written_by_model"] else origin)
        + (f" ({text['left_out']} excluded)" if text["left_out"] else "")
    )


def control_kept(fit: Report) -> list[str]:
    """A sentence if a fit kept skipping or the mean update, and otherwise none."""
    if not (control := fit["control_kept"]):
        return []
    fitted, own = fit["candidates"][fit["best_fit"]]["validation"], fit[control]
    return [
        f"The fitted mesh did not beat its controls on validation text: {fit['best_fit']} has KL "
        f"{fitted['kl']:.4g}, and {control} has {own['kl']:.4g}. "
        f"So the saved mesh {CONTROLS[control]}."
    ]


def controls_kept(compression: Report) -> list[str]:
    """A sentence for each window where a compression kept a control."""
    return [
        f"For blocks {span(window['blocks'])}, the fitted mesh did not beat its controls "
        f"on validation text, so the saved mesh {CONTROLS[window['control_kept']]}."
        for window in compression.get("windows", ())
        if window.get("control_kept")
    ]


def planned_meshes(plan: Report) -> list[str]:
    """A sentence for each kind of mesh that a plan for a size has."""
    kinds = {
        "window": ("A mesh replaces each of these windows", "rank {}"),
        "attention": ("A mesh replaces the attention of each of these blocks", "rank {}"),
        "mlp": ("A mesh replaces the MLP of each of these blocks", "{:,} gates"),
    }
    sentences = []
    for kind, (lead, size) in kinds.items():
        own = [mesh for mesh in plan["meshes"] if mesh["replaces"] == kind]
        places = [f"{span([m['first'], m['last']])} ({size.format(m['size'])})" for m in own]
        sentences += [f"{lead}: {', '.join(places)}."] if places else []
    return sentences or ["The plan has no meshes."]


def instead_of_replacing(report: Report) -> list[str]:
    """What the KL of a compression's replaced blocks would buy with a size."""
    match report:
        case {"with_size": {"bytes": None, "why": why}}:
            return [f"`--size` is no rival here: {why}."]
        case {"with_size": {"bytes": size, "kl": kl}}:
            about = f"{size / 1e6:,.{0 if size >= 1e7 else 2}f} MB"
            return [
                f"For the same KL of {kl:.3g}, `--size` would make the whole model one file of "
                f"about {about}. That is a prediction, from a short measurement of sensitivity."
            ]
    return []
