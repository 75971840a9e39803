"""A scan, a fit or a diagnosis from end to end: from a model's name and files to a report."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...compiler import Mesh, read_mesh
from ...compiler.mesh.definition import MESH
from ...runtime.errors import HdccError
from ...runtime.files import Kind, PathLike, check_output, replacing
from .. import sharding, work_folder
from ..hosts import Host, Window, load_host
from ..linear.quick_fit import wanted_tokens
from ..notes import note
from ..text.passages import check_passage_size
from ..text.reading import read_corpora
from . import scanning
from .costs import TextSize, fit_costs, scan_costs
from .diagnosis import diagnose
from .gradient_check import GradientError
from .judging import Fitted
from .recipes import Recipe, fit, refine
from .replay import save_and_replay
from .store import Store, opened_store
from .texts import Source, Split, split_text, validation_passages

GRADIENT_SWEEP = Kind("a gradient check", lambda path: b'"sweep": [' in path.read_bytes())


@dataclass(frozen=True)
class Study:
    """A model and a text, as `hdcc scan`, `fit` and `diagnose` take them."""

    model: str
    """A folder, or a Hugging Face name."""
    text: PathLike | None = None
    column: str | None = None
    exclude: Sequence[PathLike] = ()
    blend: float | None = None
    quote_text: bool = False
    passages: int | None = None
    validation: int | None = None
    tokens: int = 64
    scored: int | None = None
    seed: int = 0
    cache: PathLike | None = None
    host: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    revision: str | None = None
    adapter: PathLike | None = None

    def scan(self, length: int = 2, ranks: Sequence[int] = ()) -> dict[str, Any]:
        source, host = self._source(), self._host()
        scanning.check_scan(host, length, ranks)
        study, count = self._for_scan(host, source)
        with opened_store(host, self.cache) as store:
            return scanning.scan(store, study._split(store, source, count), length, ranks).report

    def estimate_scan(self, length: int = 2, ranks: Sequence[int] = ()) -> dict[str, Any]:
        """The time, memory and disk that `scan` would take on this machine, with nothing cached."""
        source, host = self._source(), self._host()
        windows = scanning.check_scan(host, length, ranks)
        study, count = self._for_scan(host, source)
        text = study._text_size(host, source, count)
        return scan_costs(host, text, windows, ranks or [scanning.default_rank(host.width)])

    def estimate_fit(
        self,
        window: Window | None = None,
        recipe: Recipe | None = None,
        start: PathLike | None = None,
    ) -> dict[str, Any]:
        """The same for `fit`."""
        recipe, mesh = recipe or Recipe(), read_mesh(fitted_mesh_in(start)) if start else None
        window = _window_to_fit(window, mesh)
        source, host, count = self._for_fit(window, recipe, mesh)
        weights = sum(weight.size for weight in mesh.weights.values()) if mesh else None
        return fit_costs(host, self._text_size(host, source, count), window, recipe, weights)

    def diagnose(
        self,
        mesh: Mesh,
        window: Window | None = None,
        ranks: Sequence[int] = (),
        name: str | None = None,
    ) -> dict[str, Any]:
        source, host = self._source(), self._host()
        count = self._passages(host, source, wanted_tokens(host.width))
        with opened_store(host, self.cache) as store:
            split = self._split(store, source, count, mesh)
            return diagnose(store, split, mesh, window, ranks, name)

    def fit(
        self,
        output: PathLike,
        window: Window | None = None,
        recipe: Recipe | None = None,
        start: PathLike | None = None,
        overwrite: bool = False,
    ) -> Fitted | None:
        """Fit a mesh, or train the one at `start`, and save it. The same call resumes a stopped
        run. Under torchrun the other processes help to capture, and then return None.
        """
        recipe, start = recipe or Recipe(), start and fitted_mesh_in(start)
        files = _MeshFiles(Path(output), overwrite, [start, self.text, *self.exclude])
        mesh = read_mesh(start) if start else None
        window = _window_to_fit(window, mesh)
        with ExitStack() as stack:
            sharding.led(partial(files.claim, recipe, stack))
            source, host, count = self._for_fit(window, recipe, mesh)
            store = Store(host, self.cache or work_folder.beside(files.output))
            with self._abandoned_on_error(store, files.output):
                split = self._split(store, source, count, mesh)
                if sharding.processes() > 1:
                    for part in (split.train, split.validation):
                        store.capture(part, window)
                    if not sharding.disband():
                        return None
                fitted = _fitted(store, split, window, recipe, mesh)
            files.save(fitted)
            store.finish(keep_activations=self.cache is not None)
        return fitted

    def _for_scan(self, host: Host, source: Source) -> tuple["Study", int]:
        """This study with a scan's amount of validation text, and how many passages train."""
        count = self._passages(host, source, wanted_tokens(host.width))
        held = self.validation or min(count, max(2, scanning.VALIDATION_TOKENS // self.tokens))
        return replace(self, validation=held), count

    def _for_fit(
        self, window: Window, recipe: Recipe, mesh: Mesh | None
    ) -> tuple[Source, Host, int]:
        source, host = self._source(), self._host()
        if mesh:
            host.check_window(window)
        else:
            recipe.check(host, window)
        return source, host, self._passages(host, source, recipe.wanted_tokens(tuning=bool(mesh)))

    def _text_size(self, host: Host, source: Source, count: int) -> TextSize:
        """The most that a split will hold. A small text of the user's gives less."""
        check_passage_size(host, count, self.tokens)
        held = self.validation or validation_passages(count, self.tokens)
        train, validation = count * self.tokens, held * self.tokens
        written = round(source.blend * train) if source.articles else train + validation
        return TextSize(train, validation, held * (self.scored or self.tokens // 2), written)

    def _source(self) -> Source:
        return sources([self.text], self.column, self.exclude, self.blend, self.quote_text)[0]

    def _host(self) -> Host:
        return load_host(
            self.model,
            self.host,
            dtype=self.dtype,
            fast=True,
            trust_remote_code=self.trust_remote_code,
            revision=self.revision,
            adapter=self.adapter,
        )

    def _passages(self, host: Host, source: Source, wanted: int) -> int:
        return self.passages or source.passages_for(host, wanted, self.tokens)

    def _split(self, store: Store, source: Source, count: int, mesh: Mesh | None = None) -> Split:
        split = split_text(
            store,
            source,
            count,
            self.tokens,
            scored=self.scored,
            validation=self.validation,
            seed=self.seed,
            mesh=mesh,
        )
        note_short_articles(split)
        return split

    @contextmanager
    def _abandoned_on_error(self, store: Store, output: Path) -> Iterator[None]:
        try:
            yield
        except HdccError as error:
            store.abandon(keep_activations=self.cache is not None)
            if isinstance(error, GradientError):
                raise HdccError(f"{error}\n{_save_sweep(error, output)}") from None
            raise


def sources(
    paths: Sequence[PathLike | None],
    column: str | None,
    exclude: Sequence[PathLike],
    blend: float | None,
    quote_text: bool,
) -> list[Source]:
    """A source for each path. The first is the text to fit on."""
    if blend is not None and not paths[0]:
        raise HdccError("--blend needs --text: without it, the model writes all of the text")
    if quote_text and not any(paths):
        raise HdccError("--quote-text needs --text: without it, there is no text of yours to quote")
    first, *others = (Source.of(corpus, exclude) for corpus in read_corpora(paths, column))
    first = replace(first, keep_text=quote_text, blend=first.blend if blend is None else blend)
    return [first, *others]


def note_short_articles(split: Split) -> None:
    if count := split.train.too_short + split.validation.too_short:
        note(f"Passed over {count:,} article(s) too short to fill a passage: see --tokens.")


def fitted_mesh_in(path: PathLike) -> Path:
    """The file at `path`, or the one mesh in `floating/` of the result there."""
    if not Path(path).is_dir():
        return Path(path)
    if len(meshes := sorted(Path(path).glob("floating/*.npz"))) != 1:
        choice = f": choose from {', '.join(map(str, meshes))}" if meshes else ""
        raise HdccError(f"{path} is a folder with {len(meshes)} fitted meshes, not one{choice}")
    return meshes[0]


def _window_to_fit(window: Window | None, mesh: Mesh | None) -> Window:
    if not (window := window or (mesh.blocks if mesh else None)):
        raise HdccError("give the window with --blocks, as in 14-15; hdcc scan ranks them")
    return window


def _fitted(
    store: Store, split: Split, window: Window, recipe: Recipe, mesh: Mesh | None
) -> Fitted:
    if mesh is None:
        return fit(store, split, window, recipe)
    if recipe.budget:
        mesh = replace(mesh, precision=mesh.precision | {"budget": recipe.budget})
    return refine(store, split, mesh, recipe.training_for(True), window)


def _save_sweep(error: GradientError, output: Path) -> str:
    """Returns a sentence that says where it is."""
    path = output.with_suffix(".gradient.json")
    try:
        with replacing(path, GRADIENT_SWEEP) as file:
            file.write(json.dumps(error.record, indent=2).encode())
    except (HdccError, OSError) as cause:
        return f"The sweep was not saved: {cause}"
    return f"The sweep is in {path}"


@dataclass(frozen=True)
class _MeshFiles:
    """What a fit saves: the chosen mesh, and beside it each candidate of a sweep."""

    output: Path
    overwrite: bool
    inputs: Sequence[PathLike | None]

    def claim(self, recipe: Recipe, stack: ExitStack) -> None:
        """Refuse now whatever would stop the saving, and keep other runs from this output."""
        if self.output.suffix != ".npz":
            raise HdccError(f"a mesh is an .npz file: {self.output} needs that suffix")
        self._check(self.output)
        if len(recipe.features) > 1 or len(recipe.ranks) > 1:
            ranks = "|".join(map(str, recipe.ranks)) or "[0-9]+"
            name = (
                rf"{re.escape(self.output.stem)}\.({'|'.join(recipe.features)})(-({ranks}))?\.npz"
            )
            for path in self.output.parent.iterdir():
                if re.fullmatch(name, path.name):
                    self._check(path)
        stack.enter_context(work_folder.claimed(self.output))

    def save(self, fitted: Fitted) -> None:
        report = fitted.report
        swept = fitted.candidates if report["compared"] > 1 else {}
        paths = {name: self.output.with_suffix(f".{name}.npz") for name in swept}
        for path in (self.output, *paths.values()):
            self._check(path)
        for name, path in paths.items():
            report["candidates"][name]["saved"] = save_and_replay(swept[name], path)
        report["saved"] = save_and_replay(fitted.mesh, self.output)

    def _check(self, path: Path) -> None:
        check_output(path, MESH, *self.inputs)
        if path.exists() and path.stat().st_size and not self.overwrite:
            raise HdccError(f"{path} holds an earlier mesh: --overwrite replaces it")
