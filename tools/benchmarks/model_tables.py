"""The tables of whole models: their quality, their speed, and what large ones take."""

from .markdown import Results, Rows, Table, rate, with_interval
from .run import EXPERTS, HEADLINE, Figures

HEADLINE_FILES = {
    "8-bit": "`hdcc compile`",
    "Q8_0": "llama.cpp Q8_0",
    "as-IQ4_XS-full-effort": "`hdcc compress --size`",
    "as-IQ4_XS": "the same, `--quick`",
    "IQ4_XS": "llama.cpp IQ4_XS",
    "Q4_0": "llama.cpp Q4_0",
    "as-IQ3_XXS-full-effort": "`hdcc compress --size`, smaller",
    "IQ3_XXS": "llama.cpp IQ3_XXS",
}
MODELS = HEADLINE, "1.5B-random", "SmolLM2-360M-Instruct", "SmolLM2-135M", "GPT-2"
COMPARISONS = {
    "prefill": ("short", "prefill", "8-bit"),
    "decode, 8 bits": ("short", "decode", "8-bit"),
    "decode, small": ("short", "decode", "small"),
    "long prefill": ("long", "prefill", "8-bit"),
    "long decode": ("long", "decode", "8-bit"),
    "16 streams": ("streams", "decode", "8-bit"),
}
"""For each comparison of speed: the case, the phase, and hdcc's file."""


def speed_ratio(figures: Figures, phase: str, file: str) -> float:
    """hdcc's speed over that of the fastest of llama.cpp's files that were timed.

    Decoding is bound by a file's bytes, so there the 8-bit files are compared with each other.
    """
    ours, theirs = figures["hdcc"], figures["llama.cpp"]
    rivals = [theirs["Q8_0"]] if (phase, file) == ("decode", "8-bit") else theirs.values()
    if file == "small":  # Each model's small file has a name of its own.
        (file,) = ours.keys() - {"8-bit"}
    return float(ours[file][phase] / max(rival.get(phase, 0) for rival in rivals))


def headline(results: Results) -> Rows:
    yield HEADLINE, "MB", "KL", "prefill, tokens/s", "decode, tokens/s"
    timed = results.part("speed", f"{HEADLINE}/short/threads-2")
    speeds = timed.get("hdcc", {}) | timed.get("llama.cpp", {})
    for name, label in HEADLINE_FILES.items():
        if own := results.part("quality", f"{HEADLINE}/{name}"):
            rates = (rate(speeds.get(name, {}).get(phase)) for phase in ("prefill", "decode"))
            yield label, f"{own['megabytes']:,.0f}", f"{own['kl']:.4f}", *rates


def ranges(results: Results) -> Rows:
    """The headline model beside the least and the most of the others."""
    kls = {part: own["ratio"] for part, own in results.of("quality", "*/as-*").items()}
    yield "hdcc over llama.cpp", HEADLINE, "other models"
    yield "KL at the same size", *_headline_and_others(kls, ".2f")
    for label in "prefill", "decode, 8 bits", "16 streams":
        case, phase, file = COMPARISONS[label]
        timed = results.of("speed", f"*/{case}/threads-2")
        ratios = {part: speed_ratio(own, phase, file) for part, own in timed.items()}
        yield f"speed on two threads: {label}", *_headline_and_others(ratios, ".1f")


def _headline_and_others(ratios: dict[str, float], style: str) -> tuple[str, str]:
    def span(of_headline: bool) -> str:
        own = sorted(ratios[part] for part in ratios if part.startswith(HEADLINE) == of_headline)
        return " to ".join(dict.fromkeys(f"{ratio:{style}}x" for ratio in own[:1] + own[-1:]))

    return span(True), span(False)


def headline_quality(results: Results) -> Rows:
    yield HEADLINE, "MB", "SQuAD", "novel", "code", "chats", "KL", "agreement"
    for name, label in HEADLINE_FILES.items():
        if own := results.part("quality", f"{HEADLINE}/{name}"):
            kls = (f"{kl:.4f}" for kl in (*own["kl_by_kind"].values(), own["kl"]))
            yield label, f"{own['megabytes']:,.0f}", *kls, _agreement(own)


def matched_sizes(results: Results) -> Rows:
    yield "model", "llama.cpp's file", "MB", "effort", "hdcc's KL over llama.cpp's"
    for model in MODELS:
        for name, own in results.of("quality", f"{model}/as-*").items():
            effort = "default" if name.endswith("full-effort") else "`--quick`"
            yield model, own["baseline"], _megabytes(own), effort, with_interval(own)


def other_files(results: Results) -> Rows:
    yield "model", "file", "MB", "KL", "agreement"
    for model in *MODELS[1:], "granite-4.0-350m", EXPERTS:
        files = results.of("quality", f"{model}/*")
        shown = [name for name in files if not name.endswith(("no-meshes", "full-context"))]
        for row, name in enumerate(sorted(shown, key=lambda name: -files[name]["megabytes"])):
            own, file = files[name], name.partition("/")[2]
            label = file if file[0].isupper() else f"**{file}**"
            yield "" if row else model, label, _megabytes(own), f"{own['kl']:.4f}", _agreement(own)


def meshes_in_plans(results: Results) -> Rows:
    yield "SmolLM2-135M, MB", "KL with `--no-meshes`", "with meshes, over that"
    for name, meshless in results.of("quality", "SmolLM2-135M/*-no-meshes").items():
        if own := results.part("quality", name.removesuffix("-no-meshes")):
            yield _megabytes(own), f"{meshless['kl']:.3f}", with_interval(own)


def full_context(results: Results) -> Rows:
    yield "model", "tokens", "KL", "agreement"
    for name, own in results.of("quality", "*/full-context").items():
        yield name.partition("/")[0], f"{own['tokens']:,}", f"{own['kl']:.4f}", _agreement(own)


def headline_speed(results: Results) -> Rows:
    yield HEADLINE, "case", "threads", "prefill", "decode"
    for part, figures in results.of("speed", f"{HEADLINE}/*").items():
        _, case, threads = part.split("/")
        speeds = figures["hdcc"] | figures["llama.cpp"]
        for name in filter(speeds.__contains__, HEADLINE_FILES):
            rates = (rate(speeds[name].get(phase)) for phase in ("prefill", "decode"))
            yield HEADLINE_FILES[name], case, threads.removeprefix("threads-"), *rates


def speed_ratios(results: Results) -> Rows:
    def cell(model: str, case: str, phase: str, file: str) -> str:
        parts = results.of("speed", f"{model}/{case}/*")
        found = [parts.get(f"{model}/{case}/threads-{threads}") for threads in (1, 2)]
        ratios = [f"{speed_ratio(own, phase, file):.1f}" if own else "-" for own in found]
        return "/".join(ratios) if any(found) else ""

    yield "model", *COMPARISONS
    for model in *MODELS, "7B-experts-random":
        if results.of("speed", f"{model}/*"):
            yield model, *(cell(model, *each) for each in COMPARISONS.values())
        if results.of("speed", f"{model}/avx2/*"):
            cells = (
                cell(model, "avx2", phase, file) if case == "short" else ""
                for case, phase, file in COMPARISONS.values()
            )
            yield f"{model}, AVX2", *cells


def large_models(results: Results) -> Rows:
    commands = "compile", "inspect", "generate", "export", "generate in C", "verify"
    yield "parameters", "bits", "file, GB", *commands
    for part, own in results.of("large-models").items():
        costs = (own["commands"][command] for command in commands)
        cells = (f"{cost['seconds']:.1f}/{cost['peak_gigabytes']:.2f}" for cost in costs)
        size = f"{own['parameters'] / 1e9:.2f}B" + ", experts" * ("experts" in part)
        yield size, own["bits"], f"{own['gigabytes']:.2f}", *cells


def _megabytes(figures: Figures) -> str:
    return f"{round(figures['megabytes'], 1):,g}"


def _agreement(figures: Figures) -> str:
    return f"{figures['agreement']:.1%}" if "agreement" in figures else ""


TABLES: dict[str, Table] = {
    "headline": headline,
    "ranges": ranges,
    "headline-quality": headline_quality,
    "matched-sizes": matched_sizes,
    "other-files": other_files,
    "meshes-in-plans": meshes_in_plans,
    "full-context": full_context,
    "headline-speed": headline_speed,
    "speed-ratios": speed_ratios,
    "large-models": large_models,
}
