"""Whether meshes beat their controls inside a whole integer model, as `hdcc eval` scores them.

The model is compiled once, with no meshes. Each row then has other stages in some windows.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from ...compiler import compile_mesh
from ...runtime import load_mesh, load_whole
from ...surrogate.evaluation import Replacement, paired, summarise
from ...surrogate.evaluation.integer_controls import Controls, compile_controls
from ...surrogate.evaluation.scores import score_in_turn
from ...surrogate.evaluation.whole import Variants, last_logits
from ...surrogate.fitting import Recipe, Source, Split, Store, fit, split_text
from ...surrogate.fitting.judging import validate
from ...surrogate.fitting.scanning import check_scan
from ...surrogate.hosts import Host, Window, load_host
from ...surrogate.linear.quick_fit import QuickFit
from ...surrogate.phrases import span
from ...surrogate.text.overlap import Seen
from ...surrogate.text.passages import Passages, draw_passages
from ...surrogate.text.reading import read_articles
from ..cli.commands.compress import QUICK_EFFORT
from .model_files import ModelFiles
from .run import HEADLINE, TINY, Figures, Parts, Run

TOKENS = 64
VALIDATION_PASSAGES = 8
FIGURES = "kl", "kl_interval", "agreement"


def parts(run: Run) -> Parts:
    model = run.choose(HEADLINE, TINY)
    recipe = run.choose(Recipe(budget=1 << 22, effort=QUICK_EFFORT), Recipe(("bias",), effort=0.02))
    study = TwoWindows(ModelFiles(run, model), recipe, length=run.choose(2, 1))
    return {model: partial(study.figures, run.choose(48, 4))}


@dataclass
class TwoWindows:
    """Two windows, each with a mesh that is fitted on WikiText. Every step is kept."""

    files: ModelFiles
    recipe: Recipe
    length: int

    def figures(self, count: int) -> Figures:
        """Each row's figures on so many passages of SQuAD, and the mesh minus each control."""
        meshes = {window: load_mesh(self.mesh(window)) for window in self.windows}
        swaps: Controls = {}
        for name, programs in ({"mesh": meshes} | self._controls()).items():
            for chosen in *([window] for window in meshes), list(meshes):
                blocks = " and ".join(map(span, chosen))
                swaps[f"{blocks}/{name}"] = {window: programs[window] for window in chosen}
        model = load_whole(self.files.path("8-bit"), threads=1)
        variants = Variants(model, swaps)
        rows = {"none/8-bit": partial(last_logits, model)}
        rows |= {key: partial(variants.logits, key) for key in swaps}
        scores = score_in_turn(self.host, self._held_out(count), rows, TOKENS // 2)

        found: Figures = {}
        for key, row in summarise(scores).items():
            blocks, name = key.split("/")
            own = {figure: row[figure] for figure in FIGURES}
            own["bytes"] = sum(len(one.data) for one in swaps.get(key, {}).values() if one)
            if key in swaps and name != "mesh":
                pair = paired(scores, f"{blocks}/mesh", key)
                own["mesh_minus"] = {"kl": pair["kl"], "interval": pair["kl_interval"]}
            found.setdefault(blocks, {})[name] = own
        return found

    @cached_property
    def host(self) -> Host:
        return load_host(self.files.source, fast=True)

    @cached_property
    def store(self) -> Store:
        return Store(self.host, self.files.run.work / self._name("activations"))

    @cached_property
    def split(self) -> Split:
        source = replace(Source.read(self.files.run.corpus("WikiText")), blend=0, keep_text=True)
        count = source.passages_for(self.host, self.recipe.wanted_tokens(), TOKENS)
        return split_text(self.store, source, count, TOKENS, validation=VALIDATION_PASSAGES)

    @cached_property
    def windows(self) -> list[Window]:
        """The two, with a block between them, whose validation KLs of skipping sum least."""

        def ranked() -> list[tuple[float, Window]]:
            windows = check_scan(self.host, self.length, ())
            rows = {str(window): [Replacement(window, lambda x: x)] for window in windows}
            figures = validate(self.host, self.split, rows)
            return sorted((figures[str(window)]["kl"], window) for window in windows)

        kls = {(a, b): kl for kl, (a, b) in self.files.run.kept(self._name("skipping"), ranked)}
        apart = [(one, other) for one in kls for other in kls if one[1] + 1 < other[0]]
        return list(min(apart, key=lambda two: kls[two[0]] + kls[two[1]]))

    def mesh(self, window: Window) -> Path:
        def write(path: Path) -> None:
            fitted = fit(self.store, self.split, window, self.recipe)
            (fitted.compiled or compile_mesh(fitted.mesh)).save(path)

        return self.files.run.kept_file(self._name("mesh-{}-{}.hdc".format(*window)), write)

    def _controls(self) -> Controls:
        """They are fitted on the very activations that the meshes were."""
        fits, samples = {}, {}
        for window in self.windows:
            fits[window] = QuickFit.of(self.store.capture(self.split.train, window).stream())
            samples[window] = self.store.capture(self.split.samples, window).x.chunk(0)
        return compile_controls(fits, samples)

    def _held_out(self, count: int) -> Passages:
        """SQuAD and WikiText are both from Wikipedia, so any article in both is left out."""
        seen = Seen.of(self.split.drawn_articles("train", "validation"))
        articles = read_articles(self.files.run.corpus("SQuAD"))
        return draw_passages(self.host, seen.check(articles).fresh, count, TOKENS)

    def _name(self, name: str) -> str:
        return f"{self.files.model}/pairs/{name}"
