"""The plots of the published figures, by the benchmark whose figures each shows."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from .markdown import Results
from .model_tables import COMPARISONS, MODELS, speed_ratio
from .run import HEADLINE

COLOURS = {"llama.cpp": "#b8740f", "hdcc": "#2456d6"}
MODEL_COLOURS = "#2456d6", "#12958a", "#8a93a3", "#b4bac5", "#d8dce3"
OFF_THE_LINE = "no-meshes", "full-context"


def quality(results: Results) -> Figure:
    figure = Figure((9, 4), dpi=110, layout="constrained")
    for axes, model in zip(figure.subplots(1, 2), (HEADLINE, "SmolLM2-135M"), strict=True):
        points: dict[str, list[tuple[float, float]]] = {engine: [] for engine in COLOURS}
        files = results.of("quality", f"{model}/*")
        for part, own in files.items():
            name, point = part.partition("/")[2], (own["megabytes"], own["kl"])
            if name[0].isupper():
                points["llama.cpp"].append(point)
                axes.annotate(name.split("+")[0], point, (5, 4), textcoords="offset points", size=8)
            elif not name.endswith(OFF_THE_LINE) and f"{part}-full-effort" not in files:
                points["hdcc"].append(point)
        for engine, line in points.items():
            if line:
                axes.plot(*np.transpose(sorted(line)), "o-", color=COLOURS[engine], label=engine)
        axes.set(title=model, xlabel="file, MB", ylabel="KL (lower is better)", yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.margins(x=0.12, y=0.08)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    axes.legend(frameon=False, reverse=True)
    return figure


def speed(results: Results) -> Figure:
    figure = Figure((9, 4), dpi=110, layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(MODELS)
    for index, (model, colour) in enumerate(zip(MODELS, MODEL_COLOURS, strict=True)):
        places, ratios = [], []
        for place, (case, phase, file) in enumerate(COMPARISONS.values()):
            if own := results.part("speed", f"{model}/{case}/threads-2"):
                places.append(place + (index - (len(MODELS) - 1) / 2) * width)
                ratios.append(speed_ratio(own, phase, file))
        if places:
            bars = axes.bar(places, ratios, width, color=colour, label=model)
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(COMPARISONS)), COMPARISONS)
    axes.set_title("Times as fast as llama.cpp, on two threads", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


PLOTS = {"quality": quality, "speed": speed}
