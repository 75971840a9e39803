"""Which files make up a model: its settings, its weights, its tokenizer and any adapter."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...runtime.errors import HdccError
from ...runtime.files import MANIFEST, PathLike
from .hub import NO_GGUF, Repository, commit_of, is_gguf, open_repository
from .settings import matches

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SETTINGS = (CONFIG,)
VOCABULARIES = (
    "tokenizer.json", "tokenizer.*.json", "tokenizer.model*", "vocab.json", "spiece.model",
    "tekken.json", "tiktoken.model",
)  # fmt: skip
"""A tokenizer needs one of these files."""
TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *VOCABULARIES, *TEMPLATES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json",
)  # fmt: skip
COMPANIONS = (*TOKENIZER_FILES, "generation_config.json", "README.md")
WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
"""In the order in which transformers looks for them."""
MLX_WEIGHTS = "model*.safetensors"
"""mlx-lm reads all of these, whatever an index says."""
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
DERIVED = ("*inv_freq", "*position_ids", "*.attn.bias", "*attention.bias", "*.masked_bias")
"""Tensors that old checkpoints store, and that a model computes from its settings."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine."""

    name: str
    """The name or the path by which `folder` was found."""
    folder: Path
    """Holds the settings and the weights."""
    weights: tuple[Path, ...] = ()
    adapter: Path | None = None
    """The folder of a LoRA adapter, which is merged into the weights."""

    @property
    def revision(self) -> str | None:
        """The commit, for a model from the Hub."""
        return commit_of(self.folder)

    @property
    def text_folder(self) -> Path:
        """The folder with the tokenizer, which is the adapter's if it has one of its own."""
        own = self.adapter and any(any(self.adapter.glob(name)) for name in VOCABULARIES)
        return self.adapter if self.adapter and own else self.folder

    def identity(self) -> list[Any]:
        """JSON data that changes when any of the model's files does, for the key of a cache."""
        paths = set(self.weights)
        for folder in filter(None, (self.folder, self.adapter)):
            for pattern in CONFIG, ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *COMPANIONS:
                paths.update(filter(Path.is_file, folder.glob(pattern)))
        return [[p.name, p.stat().st_size, p.stat().st_mtime_ns] for p in sorted(paths)]


def open_checkpoint(
    model: PathLike,
    revision: str | None = None,
    adapter: PathLike | None = None,
    check: Callable[[Checkpoint], object] = lambda _: None,
) -> Checkpoint:
    """Find a model of any family, and fetch those of its files that are read.

    `model` may be an adapter, alone or beside its base. `check` may refuse the checkpoint before
    the base's weights are fetched.
    """
    base = open_repository(model, revision)
    tuning = base if ADAPTER_CONFIG in base.files else None
    if adapter is not None:
        tuning = open_repository(adapter)
    elif tuning and (tuning.on_hub or not _is_whole(tuning)):
        base = _base_of(tuning)
    if tuning:
        _fetch_adapter(tuning, base)
    if CONFIG not in base.files:
        raise _lacking(base, f"is not a checkpoint: it has no {CONFIG}")

    base.fetch([CONFIG])
    checkpoint = Checkpoint(base.name, base.folder, adapter=tuning.folder if tuning else None)
    check(checkpoint)
    weights = _weight_files(base)
    base.fetch(base.matching(*COMPANIONS, MANIFEST, "meshes/*"))
    return replace(checkpoint, weights=tuple(base.fetch(weights)))


def find_checkpoint(model: PathLike, files: Iterable[str] | None = None) -> Path:
    """The model's folder, with at least the files that match `files`, or with all that count."""
    if files is None:
        return open_checkpoint(model).folder
    repository = open_repository(model)
    repository.fetch(repository.matching(*files))
    return repository.folder


def is_part_of_checkpoint(path: Path) -> bool:
    """Whether a file is a GGUF model, or has the name of a checkpoint's weights or settings."""
    beside = any(path.with_name(name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
    named = matches(path.name, CONFIG, *WEIGHTS, MLX_WEIGHTS, "pytorch_model*", *ADAPTER_WEIGHTS)
    return is_gguf(path) or (beside and named)


def read_json(path: Path) -> dict[str, Any]:
    """An absent file holds nothing."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise HdccError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise HdccError(f"{path} does not hold a JSON object")
    return found


def _is_whole(repository: Repository) -> bool:
    return CONFIG in repository.files and bool(repository.matching(*WEIGHTS, MLX_WEIGHTS))


def _base_of(adapter: Repository) -> Repository:
    """The model that an adapter's settings name, as peft or as mlx-lm writes them."""
    settings = read_json(*adapter.fetch([ADAPTER_CONFIG]))
    name = settings.get("base_model_name_or_path") or settings.get("model")
    advice = f"give the base model, with --adapter {adapter.name}"
    if not name or not isinstance(name, str):
        raise HdccError(f"{adapter.name} is an adapter that does not name its base: {advice}")
    revision = None if Path(name).is_dir() else settings.get("revision")
    try:
        return open_repository(name, str(revision) if revision else None)
    except HdccError as error:
        raise HdccError(f"{adapter.name} is an adapter, and {error}. Or {advice}") from None


def _fetch_adapter(adapter: Repository, base: Repository) -> None:
    if ADAPTER_CONFIG not in adapter.files:
        raise _lacking(adapter, f"is not an adapter: it has no {ADAPTER_CONFIG}")
    if ADAPTER_CONFIG in base.files and not base.folder.samefile(adapter.folder):
        raise HdccError(
            f"{base.name} has an adapter of its own, and hdcc merges one: give a base model "
            f"with no {ADAPTER_CONFIG}"
        )
    if not (weights := [name for name in ADAPTER_WEIGHTS if name in adapter.files]):
        raise HdccError(
            f"{adapter.name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS[0]}: put the adapter's "
            f"weights there, or if it is merged already, take {ADAPTER_CONFIG} away"
        )
    adapter.fetch([ADAPTER_CONFIG, weights[0], *adapter.matching(*COMPANIONS)])


def _weight_files(repository: Repository) -> list[str]:
    """Those that transformers reads. Where it would find none, those that mlx-lm reads."""
    named = read_json(repository.folder / CONFIG).get("transformers_weights")
    if named is not None and str(named) not in repository.files:
        raise HdccError(f"{repository.name} lacks {named}, which is its transformers_weights")
    unlisted = repository.matching(MLX_WEIGHTS)
    first = next((name for name in (named, *WEIGHTS) if name in repository.files), None)
    if first is None:
        if not unlisted:
            raise _lacking(repository, f"has no weights: hdcc reads {', '.join(WEIGHTS)}")
        return unlisted
    if not first.endswith(".index.json"):
        return [first]

    places = read_json(*repository.fetch([first])).get("weight_map")
    shards = {str(shard) for shard in places.values()} if isinstance(places, dict) else set()
    if unlisted and not shards & repository.files:  # An earlier save left the index behind.
        return unlisted
    if not shards:
        raise HdccError(f"{repository.folder / first} has no weight_map")
    if missing := sorted(shards - repository.files):
        raise _lacking(repository, f"lacks {missing[0]}, which its index lists")
    return sorted(shards)


def _lacking(repository: Repository, what: str) -> HdccError:
    """The error for a file that is not there, with advice that suits the files that are."""
    if repository.matching("*.gguf"):
        return HdccError(f"{repository.name} holds GGUF files: {NO_GGUF}")
    if inner := repository.matching(f"*/{CONFIG}", f"*/{ADAPTER_CONFIG}"):
        folder = Path(repository.name, inner[-1]).parent
        return HdccError(f"{repository.name} {what}. Give one of its folders, such as {folder}")
    if repository.offline:
        what += ". The Hub did not answer, so only its cache was read: go online to fetch the rest"
    return HdccError(f"{repository.name} {what}")
