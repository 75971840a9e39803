"""Each plot of the page, drawn on the axes that it is handed. Legends are the page's."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ..phrases import Report
from .canvas import FAINT, INK, Axes, ticker
from .view import ACCENT, CONTROL_COLOURS, OTHER_COLOURS, ReportView, colours

GATE = "#c2362b"
MOST_POINTS = 128
MEASURES = {"kl": "KL, nats", "agreement": "agreement"}
TRIED_COLOURS = {"chosen": ACCENT, "tried": "#aab2c0"}
GROWTH_COLOURS = {"finished meshes": ACCENT, "quick fits": CONTROL_COLOURS["skip"]}
SPLIT_COLOURS = {"outside the decoder": ACCENT, "inside": "#b9cbf5"}
LADDER_COLOURS = {
    "mesh": ACCENT,
    "oracle, this decoder": OTHER_COLOURS[0],
    "oracle": INK,
    "skip": CONTROL_COLOURS["skip"],
}


def size(count: float) -> str:
    """Bytes, to three figures."""
    rounded = float(f"{count:.3g}")
    power = sum(abs(rounded) >= 1000**n for n in range(1, 5))
    return f"{rounded / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def scan_colours(scan: Report) -> dict[str, str]:
    return colours(list(scan["windows"][0]["rows"])[::-1], f"rank-{max(scan['ranks'])}")


def kl_by_window(axes: Axes, scan: Report) -> None:
    windows = sorted(scan["windows"], key=lambda window: window["blocks"])
    firsts, best = [window["blocks"][0] for window in windows], scan["windows"][0]["blocks"][0]
    for name, colour in reversed(scan_colours(scan).items()):
        axes.plot(firsts, [w["rows"][name]["kl"] for w in windows], "o-", color=colour, ms=4)
    _shade(axes, best, best)
    _logarithmic_kl(axes)
    _counted(axes, "first block of the window", 0, firsts[-1])


def windows_tried(axes: Axes, view: ReportView) -> None:
    """Each window is a bar over its blocks. A chosen one may never have been tried alone."""
    tried = [one for one in view.compression["selection"]["windows"] if one["kl"] is not None]
    for window in sorted(tried, key=lambda one: one["blocks"] in view.windows):
        (first, last), chosen = window["blocks"], window["blocks"] in view.windows
        colour, width = (TRIED_COLOURS["chosen"], 5) if chosen else (TRIED_COLOURS["tried"], 3.5)
        ends, kl = [first - 0.2, last + 0.2], [window["kl"]] * 2
        axes.plot(ends, kl, color=colour, linewidth=width, solid_capstyle="round")
    for first, last in view.windows:
        _shade(axes, first, last)
    _logarithmic_kl(axes)
    _counted(axes, "block", 0, view.model["blocks"] - 1)


def selection_growth(axes: Axes, view: ReportView) -> None:
    steps = view.compression["selection"]["steps"]
    counts, kls = ([step[key] for step in steps] for key in ("replaced", "kl"))
    axes.plot(counts, kls, "o-", color=GROWTH_COLOURS["quick fits"])
    for count, kl in view.finished.items():
        _dot(axes, count, kl, GROWTH_COLOURS["finished meshes"], 11)
    axes.set(ylabel="joint KL, nats", ylim=(0, None))
    _counted(axes, "blocks replaced", 1, counts[-1])


def quality_against_bytes(axes: Axes, view: ReportView, measure: str) -> None:
    """The native row stands at the size of the blocks that the patched model replaces."""
    rows = view.compared
    places = {key: row["bytes_added"] for key, row in rows.items()}
    places["native"] = rows["joint"]["bytes_replaced"]
    for key, row in reversed(rows.items()):
        if ends := row[f"{measure}_interval"]:
            axes.plot([places[key]] * 2, ends, color=row["colour"])
        _dot(axes, places[key], row[measure], row["colour"], 11 if key == "joint" else 9)
    _gate(axes, view.evaluation["gate"][measure])
    if view.whole:
        axes.set(xlabel="bytes of the model", xlim=(0, 1.1 * max(places.values())))
        axes.locator_params("x", nbins=4)
        axes.xaxis.set_major_formatter(lambda count, _: size(count))
    else:
        _logarithmic_bytes(axes, places.values())
    axes.set_ylabel(MEASURES[measure])
    if measure == "agreement":
        axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")


def paired_intervals(axes: Axes, view: ReportView, measure: str) -> None:
    scale = 100 if measure == "agreement" else 1
    others = [view.rows[pair["other"]] for pair in view.pairs]
    for place, (pair, other) in enumerate(zip(view.pairs, others, strict=True)):
        if ends := pair[f"{measure}_interval"]:
            axes.plot(np.multiply(ends, scale), [place] * 2, color=other["colour"], linewidth=2.5)
        _dot(axes, pair[measure] * scale, place, other["colour"], 9)
    axes.axvline(0, color=INK, linewidth=1)
    _categories(axes, [other["name"] for other in others])
    axes.locator_params("x", nbins=4)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:+.3g}" if value else "0")
    better = {"kl": "KL: left is better", "agreement": "agreement, points: right is better"}
    axes.set_xlabel(better[measure])


def kl_by_position(axes: Axes, view: ReportView) -> None:
    """Past `MOST_POINTS` positions, each point is the mean of a run of them."""
    protocol = view.evaluation["protocol"]

    def thinned(values: Any) -> list[float]:
        return [run.mean() for run in np.array_split(values, min(len(values), MOST_POINTS))]

    scored = range(protocol["tokens"] - protocol["scored"], protocol["tokens"])
    positions = thinned(scored)
    for key, row in reversed(view.compared.items()):
        if key != "native":
            look = {"linewidth": 2.4 if key == "joint" else 1.4, "color": row["colour"]}
            marker = "o" if len(positions) <= 8 else ""
            axes.plot(positions, thinned(row["kl_by_position"]), marker=marker, **look)
    _gate(axes, view.evaluation["gate"]["kl"])
    _counted(axes, "position in the passage", scored[0], scored[-1])
    axes.set(ylabel=MEASURES["kl"], ylim=(0, None))


def error_split(axes: Axes, view: ReportView) -> None:
    splits = view.splits
    start = np.zeros(len(splits))
    for key, colour in zip(("outside_share", "inside_share"), SPLIT_COLOURS.values(), strict=True):
        shares = np.array([split[key] or 0 for split in splits.values()])
        bars = axes.barh(range(len(splits)), shares, 0.55, start, color=colour)
        labels = [f"{share:.0%}" if share > 0.14 else "" for share in shares]
        axes.bar_label(bars, labels, label_type="center", color=INK if start.any() else "white")
        start = start + shares
    _categories(axes, splits)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.set(xlabel="share of the squared error", xlim=(0, 1))


def capacity_ladder(axes: Axes, diagnosis: Report) -> None:
    ladder, own = diagnosis["ladder"], diagnosis["decoder_rank"]
    ranks = [rung["rank"] for rung in ladder]
    axes.plot(ranks, [rung["kl"] for rung in ladder], "o-", color=INK)
    axes.axhline(diagnosis["skip"]["kl"], color=LADDER_COLOURS["skip"])
    if own:
        _dot(
            axes, own, diagnosis["decoder_oracle"]["kl"], LADDER_COLOURS["oracle, this decoder"], 9
        )
        _dot(axes, own, diagnosis["mesh"]["kl"], ACCENT, 11)
    else:
        axes.axhline(diagnosis["mesh"]["kl"], color=ACCENT)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.set(xlabel="rank of the decoder", ylabel=MEASURES["kl"])


def _dot(axes: Axes, x: float, y: float, colour: str, width: int) -> None:
    axes.plot(x, y, "o", color=colour, markersize=width, markeredgecolor="white", zorder=3)


def _shade(axes: Axes, first: int, last: int) -> None:
    axes.axvspan(first - 0.45, last + 0.45, color=ACCENT, alpha=0.12, linewidth=0)


def _gate(axes: Axes, limit: float) -> None:
    axes.axhline(limit, color=GATE, linewidth=1.2, linestyle=(0, (4, 3)))


def _categories(axes: Axes, names: Iterable[str]) -> None:
    """Rows from the top down."""
    labels = list(names)
    axes.set_yticks(range(len(labels)), labels, color=FAINT)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params("y", length=0, pad=8)
    axes.spines["left"].set_visible(False)
    axes.grid(False, axis="y")


def _counted(axes: Axes, name: str, first: int, last: int) -> None:
    """A horizontal axis of whole numbers."""
    whole = ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    axes.xaxis.set_major_locator(whole)
    axes.set(xlabel=name, xlim=(first - 0.7, last + 0.7))


def _logarithmic_bytes(axes: Axes, sizes: Collection[int]) -> None:
    """A logarithmic axis that also has 0, since skipping adds no bytes."""
    least = 10.0 ** np.floor(np.log10(min(filter(None, sizes), default=1)))
    axes.set_xscale("symlog", linthresh=least, linscale=0.7)
    axes.set(xlabel="bytes in the place of the blocks", xlim=(-0.4 * least, 2.5 * max(sizes)))
    ticks = least * 10.0 ** np.arange(np.log10(2.5 * max(sizes) / least))
    ticks = ticks[:: 1 + len(ticks) // 6]
    axes.set_xticks([0, *ticks], ["0", *map(size, ticks)])
    axes.minorticks_off()


def _logarithmic_kl(axes: Axes) -> None:
    """A window that makes or removes a huge activation is a hundred times worse than the rest."""
    axes.set_ylabel(MEASURES["kl"])
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if high < 1e4 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
