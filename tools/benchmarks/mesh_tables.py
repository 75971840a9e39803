"""The tables of meshes: their quality, their speed, and their speed in a framework."""

import statistics

from ...surrogate.phrases import interval
from .markdown import Results, Rows, Table, with_interval
from .run import HEADLINE

TOKENS = 1, 64, 512
SHAPES = {
    "fitted": "2 shapes that `hdcc fit` makes",
    "tuned": "5 shapes that the kernels were tuned on",
    "other": "5 other shapes",
    "drawn": "12 shapes drawn at random",
    "avx2": "the tuned shapes, held to AVX2",
    "avx2-7-bit": "the same, with 7-bit weights",
}


def kinds_of_text(results: Results) -> Rows:
    yield "text", "KL of skipping", "fitted with no text", "fitted on WikiText"
    no_text, wikitext = (
        results.part("mesh-quality", f"kinds/{n}") for n in ("no-text", "WikiText")
    )
    for kind, own in no_text.items():
        yield kind, f"{own['skip']:.3f}", with_interval(own), with_interval(wikitext[kind])


def first_token(results: Results) -> Rows:
    yield "blocks", "KL of skipping", "the mesh's over that"
    for name, figures in results.of("mesh-quality", "first-token/*").items():
        own = figures["SQuAD"]
        yield name.partition("/")[2], f"{own['skip']:.2f}", with_interval(own, style=".3f")


def ghosted_layers(results: Results) -> Rows:
    yield "replacement", "bytes", "KL, 64 tokens", "agreement", "KL, 1,024 tokens", "agreement"
    lengths = [results.part("mesh-quality", f"ghosted/{tokens}") for tokens in (64, 1024)]
    for name, label in {"skip": "none", "ghosted": "Ghosted Layers", "mesh": "mesh"}.items():
        cells = [label, f"{lengths[0][name]['bytes']:,}"]
        for own in lengths:
            cells += f"{own[name]['kl']:.4f}", f"{own[name]['agreement']:.1%}"
        yield cells


def integer_controls(results: Results) -> Rows:
    yield "blocks", "in their place", "bytes", "KL", "agreement", "the mesh's KL minus that"
    for blocks, rows in results.part("mesh-controls", HEADLINE).items():
        for name, own in rows.items():
            kl = with_interval(own | {"interval": own["kl_interval"]}, "kl", ".4f")
            cells = [f"{own['bytes']:,}" if own["bytes"] else "", kl, f"{own['agreement']:.1%}", ""]
            if pair := own.get("mesh_minus"):
                cells[-1] = f"{pair['kl']:+.4f} ({interval(pair['interval'], '+.4f')})"
            yield blocks, name, *cells


def mesh_speed(results: Results) -> Rows:
    yield "meshes", "1 token", "64", "512", "all", "worst"
    for name, label in SHAPES.items():
        cases = results.part("mesh-speed", name)["cases"]
        groups = [[case["ratio"] for case in cases if case["tokens"] == n] for n in TOKENS]
        every = [case["ratio"] for case in cases]
        ratios = *map(statistics.geometric_mean, [*groups, every]), min(every)
        yield label, *(f"{ratio:.2f}" for ratio in ratios)


def default_mesh(results: Results) -> Rows:
    engines = "hdcc", "ONNX int8", "ONNX fp32", "torch bf16"
    yield "tokens", *engines
    for case in results.part("mesh-speed", "fitted")["cases"]:
        if "default" in case["mesh"]:
            cells = (f"{case['microseconds'][e]:,.4g} ({case['drift'][e]:.2g})" for e in engines)
            yield case["tokens"], *cells


def attached(results: Results) -> Rows:
    yield "framework", "type", "tokens a call", "share kept"
    for name, own in results.of("attached").items():
        framework, dtype, _ = name.split("/")
        yield framework, dtype, own["tokens"], with_interval(own, "kept")


TABLES: dict[str, Table] = {
    "kinds-of-text": kinds_of_text,
    "first-token": first_token,
    "ghosted-layers": ghosted_layers,
    "integer-controls": integer_controls,
    "mesh-speed": mesh_speed,
    "default-mesh": default_mesh,
    "attached": attached,
}
