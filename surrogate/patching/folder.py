"""A patched model as a folder: the remaining weights, the meshes and the tokenizer."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, WHOLE_MODEL, PathLike, check_folder
from .. import work_folder
from ..hosts import attached, choose_host, framework_named, framework_of, public_name
from ..hosts.checkpoints import checkpoint_of, fetch_companions
from ..hosts.refusals import refusing, unopened
from ..hosts.runs import runs
from .carrying import carry_companions
from .checking import difference_from, ordinary_tokens, sample_logits
from .manifest import Manifest, read_manifest, record_files, write_meshes, written_files
from .readme import README, write_readme
from .redaction import redact

OF_COMPRESS = (WHOLE_MODEL, "report.json")
"""Files that saving would leave behind, to describe or to override a model that is gone."""
FULL_DISK = 1 << 20
"""With fewer bytes free after a failed write, the disk was the cause."""


def save_model(
    model: Any,
    folder: PathLike,
    tokenizer: Any = None,
    *,
    leave_out: Iterable[PathLike | None] = (),
) -> None:
    """Save a patched model to a new or empty folder, which appears whole or not at all.

    A transformers model knows where its tokenizer is. With mlx-lm, pass it. The original
    checkpoint's other files are copied along, but for those in `leave_out`.
    """
    if not attached(model):
        raise HdccError("this model has no mesh attached: save it with its own library")
    target = Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise HdccError(f"cannot save to {folder}: it exists, and is not an empty folder")
    check_folder(target)
    framework = framework_of(model)
    source = framework.source_of(model, tokenizer)
    fetch_companions(source)
    checkpoint = checkpoint_of(source)

    def write() -> None:
        framework.save(model, draft, tokenizer, checkpoint)
        if checkpoint:
            carry_companions(checkpoint, draft, leave_out)

    with work_folder.claimed(target) as work, work_folder.emptied(work / "draft") as draft:
        fill_folder(model, draft, write, shown=folder)
        draft.replace(target)


def fill_folder(
    model: Any, folder: Path, write: Callable[[], None], shown: PathLike, check: bool = True
) -> None:
    """Put hdcc's files around those that `write` makes, then open the result and compare."""
    framework, placements = framework_of(model), attached(model)
    if skipped := [placement for placement in placements if placement.program is None]:
        raise HdccError(f"a model cannot be saved while {skipped[0]} are skipped")
    name = framework.name_of(model) or placements[0].program.model
    manifest = Manifest(**vars(framework.manifest_of(model)))
    manifest = replace(manifest, model=name and public_name(name))
    if (folder / MANIFEST).exists() and any((folder / own).exists() for own in OF_COMPRESS):
        raise HdccError(f"cannot save to {shown}: it holds a result of compress")
    folder.mkdir(parents=True, exist_ok=True)
    before = _stamps(folder)
    earlier = written_files(folder) if folder / MANIFEST in before else []

    def unwritten(cause: str) -> HdccError:
        full = "No space left" in cause or shutil.disk_usage(folder).free < FULL_DISK
        return HdccError(f"cannot save to {shown}: {'the disk is full' if full else cause}")

    def changed(cause: str) -> HdccError:
        return HdccError(f"cannot save to {shown}: the saved model would not be this one ({cause})")

    with refusing(unwritten):
        if check:
            tokens = ordinary_tokens(model, framework.SAMPLE_TOKENS)
            manifest = replace(manifest, sample=sample_logits(model, tokens))
        manifest = replace(manifest, meshes=write_meshes(folder, placements))
        manifest.write(folder)
        write()
        current = {folder / mesh.file for mesh in manifest.meshes}
        for path in earlier:
            if path.parent == folder / "meshes" and path not in current:
                path.unlink()
        if not (folder / README).exists() or folder / README in earlier:
            write_readme(folder, manifest)
        own = [path for path, stamp in _stamps(folder).items() if before.get(path) != stamp]
        redact(own)
        for path in own:  # safetensors makes its files private.
            shutil.copymode(folder / MANIFEST, path)
        record_files(folder, {*own, *earlier})
    if manifest.sample is not None:
        with refusing(changed):
            saved = runs(read_manifest(folder).placements(folder, "fast", 1))
            reopened = framework.reopen(folder, manifest, saved, model)
            if gap := difference_from(manifest.sample, reopened):
                lost = "hooks, changed code and adapters are not saved"
                raise changed(f"its logits differ by {gap:.1%}: {lost}")


def load_model(
    folder: PathLike,
    host: str | None = None,
    *,
    engine: str = "fast",
    threads: int = 1,
    **options: Any,
) -> Any:
    """Open a saved, patched model, by default in the host that saved it.

    `options` go to the host's loader: `dtype`, `device_map`, mlx-lm's `lazy`, and
    `trust_remote_code`, which a model with its own code needs.
    """
    path = Path(folder)
    manifest = read_manifest(path)
    host = choose_host(host or manifest.host)
    saved = runs(manifest.placements(path, engine, threads))
    altered = "model_config" in options
    refusal = partial(unopened, folder, f"{host} cannot open")
    with refusing(refusal):
        model = framework_named(host).load(path, manifest, saved, options)
        framework_named(host).route_saving(model, fill_folder, ExitStack())
        if host == manifest.host or manifest.sample is None or altered:
            return model
        if gap := difference_from(manifest.sample, model):
            raise refusal(
                f"its logits differ by {gap:.1%} from those in {manifest.host}, which saved it"
            )
    return model


def load_tokenizer(
    folder: PathLike, host: str | None = None, *, trust_remote_code: bool = False
) -> Any:
    """The tokenizer of a saved, patched model, as that host's `generate` wants it."""
    path = Path(folder)
    host = choose_host(host or read_manifest(path).host)
    if not any(path.glob("tokenizer*")) and not any(path.glob("vocab.*")):
        raise HdccError(
            f"{folder} has no tokenizer: pass one to save_model, or copy its files there"
        )
    with refusing(partial(unopened, f"the tokenizer of {folder}", f"{host} cannot open")):
        return framework_named(host).load_tokenizer(path, trust_remote_code)


def _stamps(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}
