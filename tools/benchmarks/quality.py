"""The size of each file of a model, and its KL from the float32 model."""

import statistics
from functools import lru_cache, partial

from .held_out import KINDS, HeldOut, paired_ratio
from .model_files import BUILDS, ModelFiles
from .run import EXPERTS, HEADLINE, TINY, Figures, Parts, Run

FILES = {
    HEADLINE: [
        *("Q8_0", "Q4_0", "IQ4_XS", "IQ3_XXS", "8-bit"),
        *("as-IQ4_XS-full-effort", "as-IQ4_XS", "as-IQ3_XXS-full-effort"),
    ],
    "SmolLM2-360M-Instruct": ["Q8_0", "Q4_K_M", "IQ4_XS", "8-bit", "as-Q4_K_M", "193MB"],
    "SmolLM2-135M": [
        *("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS+q5_1", "IQ4_XS+iq4_nl", "Q2_K+iq4_nl"),
        *("8-bit", "gate", "as-IQ4_XS+q5_1", "as-IQ4_XS+q5_1-full-effort", "70MB"),
        *("55MB-no-meshes", "55MB", "50MB-no-meshes", "50MB", "45MB-no-meshes", "45MB"),
    ],
    "GPT-2": ["Q8_0", "IQ4_XS", "8-bit", "as-IQ4_XS", "70MB"],
    "granite-4.0-350m": ["Q8_0", "8-bit"],
    EXPERTS: ["Q8_0", "8-bit"],
}
FULL_CONTEXTS = {"SmolLM2-360M-Instruct": 8192, "SmolLM2-135M": 8192, "GPT-2": 1024}


def parts(run: Run) -> Parts:
    count, tokens = run.choose((12, 256), quick=(2, 32))

    @lru_cache(maxsize=1)  # One floating model is in memory at a time.
    def held_out(model: str, count: int, tokens: int) -> HeldOut:
        return HeldOut(ModelFiles(run, model), count, tokens)

    def measure(model: str, name: str, count: int, tokens: int) -> Figures:
        text = held_out(model, count, tokens)
        scores = text.scores(name)
        by_kind = dict(zip(KINDS, map(statistics.fmean, scores["kl"]), strict=True))
        figures = {
            "megabytes": ModelFiles(run, model).path(name).stat().st_size / 1e6,
            "tokens": tokens,
            "kl": statistics.geometric_mean(by_kind.values()),
            "kl_by_kind": by_kind,
            "agreement": scores["agreement"],
        }
        if baseline := _baseline(model, name):
            figures |= {"baseline": baseline} | paired_ratio(
                scores["kl"], text.scores(baseline)["kl"]
            )
        return figures

    found: Parts = {}
    for model, names in run.choose(FILES, quick={TINY: ["8-bit"]}).items():
        found |= {f"{model}/{name}": partial(measure, model, name, count, tokens) for name in names}
    for model, context in run.choose(FULL_CONTEXTS, quick={}).items():
        found[f"{model}/full-context"] = partial(measure, model, "8-bit", 1, context)
    return found


def _baseline(model: str, name: str) -> str | None:
    """The file of the same size to compare with: llama.cpp's, or hdcc's own with no meshes."""
    if name in BUILDS and isinstance(size := BUILDS[name].size, str):
        return size
    meshless = f"{name}-no-meshes"
    return meshless if meshless in FILES.get(model, ()) else None
