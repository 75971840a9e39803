"""A LoRA adapter, merged into a checkpoint's tensors as they are read."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...runtime.errors import HdccError
from ..graph.ops import Singles
from ..graph.products import bands
from .adapter_config import read_adapter_config
from .checkpoint import ADAPTER_WEIGHTS
from .packings import Shape
from .tensors import Tensors

ROLES = {
    "lora_A.weight": "A", "lora_B.weight": "B", "lora_B.bias": "B bias",
    "lora_embedding_A": "embedding A", "lora_embedding_B": "embedding B",
    "lora_a": "mlx A", "lora_b": "mlx B",
    "lora_magnitude_vector.weight": "magnitude", "lora_magnitude_vector": "magnitude",
    "m": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "base", "base_layer.weight": "base",
    "original_module.weight": "base",
    "modules_to_save.weight": "weight", "weight": "weight",
    "base_layer.bias": "bias", "modules_to_save.bias": "bias", "bias": "bias",
}  # fmt: skip
"""What an adapter's tensor is to its module, by how its name ends. "weight" and "bias" replace the
module's own. "base" is a copy of the base's weight, which peft saves for a resized vocabulary."""
BAND_ROWS = 8192


@dataclass(frozen=True)
class Layout:
    """What merging needs to know of the base. Modules are named as `Tensors` names them."""

    embedding: str
    head: str
    tied: bool
    """Whether the embedding and the head are one matrix before the adapter is merged."""
    embeddings: Collection[str]
    """The modules that look up a row: the embedding, and any table of positions."""
    transposed: Collection[str] = ()
    """The modules whose weight is stored as [inputs, outputs]."""
    renamed: tuple[str, str] = ("", "")
    """What the blocks' names begin with in mlx-lm, and in the base, where these differ."""


class _Factors(NamedTuple):
    """The tensors whose product is an update, which has a row for each output or each token."""

    left: str
    right: str
    transposed: bool
    """Whether both are stored transposed."""


class Adapted:
    """A checkpoint's tensors with an adapter merged, to be read as `Tensors` are.

    A module's weight becomes W + scale * B @ A. DoRA then gives each output a stored magnitude.
    """

    def __init__(
        self, base: Tensors, folder: Path, layout: Layout, unread: Mapping[str, str]
    ) -> None:
        self._base, self._layout, self._config = base, layout, read_adapter_config(folder)
        self.path = next(folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file())
        self._own = Tensors([self.path], unread)
        self.left_out = base.left_out | self._own.left_out
        self._modules: dict[str, dict[str, str]] = defaultdict(dict)
        """For each module, the names of the adapter's tensors by their roles."""
        for name in self._own.shapes:
            ending = next((end for end in ROLES if name.endswith(f".{end}")), None)
            module = name.removesuffix(f".{ending}") if ending else name
            self._modules[self._in_base(module)][ROLES[ending] if ending else "whole"] = name
        if not self._modules:
            raise HdccError(f"{self.path} holds no tensor of the text model")
        self.shapes = dict(base.shapes)
        if layout.tied:
            self._tie()
        for module, roles in self._modules.items():
            self._check(module, roles)
        self._column_norms: dict[str, Singles] = {}

    @property
    def changed(self) -> list[str]:
        """The names of the tensors that may differ from the base's."""
        return [n for n in self.shapes if self._modules.keys() & {n, n.rpartition(".")[0]}]

    def checksum(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() + repr(self._config)

    def read(self, name: str, rows: slice | None = None) -> Singles:
        module, _, kind = name.rpartition(".")
        if "whole" in self._modules.get(name, {}):
            return self._own.read(self._modules[name]["whole"], rows)
        if module not in self._modules or kind not in ("weight", "bias"):
            return self._base.read(name, rows)
        with np.errstate(all="ignore"):
            merged = self._weight(module, rows) if kind == "weight" else self._bias(module)
            if not np.isfinite(merged.sum()):
                raise HdccError(f"with the adapter merged, {name} has values that are not finite")
        return merged

    def _in_base(self, module: str) -> str:
        theirs, ours = self._layout.renamed
        return ours + module.removeprefix(theirs) if module.startswith(theirs) else module

    def _tie(self) -> None:
        """Give the embedding and the head each an entry, with whatever the two share."""
        embedding, head = self._layout.embedding, self._layout.head
        names = f"{embedding}.weight", f"{head}.weight"
        self._shared = next(name for name in names if name in self.shapes)
        shared = ["base", "tokens"]
        if self._config.by_mlx:  # peft saves the head's factors even where they are tied.
            shared += ["mlx A", "mlx B", "magnitude"]
        elif self._config.tied:
            shared += ["weight"]
        for module, other in (embedding, head), (head, embedding):
            self.shapes[f"{module}.weight"] = self._base.shapes[self._shared]
            roles = {role: name for role, name in self._modules[other].items() if role in shared}
            self._modules[module] = roles | self._modules[module]

    def _check(self, module: str, roles: Mapping[str, str]) -> None:
        """Every tensor of the adapter has a place in the base, and fits it."""
        if "whole" in roles:
            self._require(roles["whole"], self.shapes.get(module))
            return
        weight, bias = f"{module}.weight", f"{module}.bias"
        if weight not in self.shapes:
            self._require(next(iter(roles.values())), None)
        if own := roles.get("weight") or roles.get("base"):
            if module in (self._layout.embedding, self._layout.head):
                self.shapes[weight] = (*self._own.shapes[own][:1], *self.shapes[weight][1:])
            self._require(own, self.shapes[weight])
        for role in roles.keys() & {"bias", "B bias"}:
            self._require(roles[role], self.shapes.get(bias))
        shape = self.shapes[weight]
        if "tokens" in roles:
            indices = self._tokens(roles)
            fitting = max(indices, default=0) < shape[0]
            self._require(roles["tokens"], (len(indices), *shape[1:]) if fitting else None)
        if updating := roles.keys() - {"weight", "base", "bias", "tokens"}:
            self._check_update(module, {role: roles[role] for role in updating}, shape)

    def _check_update(self, module: str, roles: Mapping[str, str], shape: Shape) -> None:
        if len(shape) != 2:
            self._require(next(iter(roles.values())), None)
        rows, columns = shape[::-1] if module in self._layout.transposed else shape
        factors = self._factors(roles)
        if factors is None:
            name = self._own.stored_name(min(roles.values()))
            raise HdccError(f"the adapter has the tensor {name}, but not both factors of its LoRA")
        left, right, transposed = factors
        rank = max((self._own.shapes[left] or (1,))[0 if transposed else -1], 1)
        self._require(left, (rank, rows) if transposed else (rows, rank))
        self._require(right, (columns, rank) if transposed else (rank, columns))
        if "magnitude" in roles:
            self._require(roles["magnitude"], (columns if "embedding A" in roles else rows,))

    def _require(self, name: str, shape: Shape | None) -> None:
        """With no shape, the tensor has no place at all."""
        stored, found = self._own.stored_name(name), self._own.shapes[name]
        if shape is None:
            raise HdccError(f"hdcc cannot merge the adapter's tensor {stored} into this model")
        if found != shape:
            raise HdccError(
                f"the adapter's tensor {stored} has shape {list(found)}, and this model needs "
                f"{list(shape)}: the adapter is for another base"
            )

    def _factors(self, roles: Mapping[str, str]) -> _Factors | None:
        looks_up = roles.get("mlx A", "").rpartition(".")[0] in self._layout.embeddings
        mlx = ("mlx A", "mlx B", False) if looks_up else ("mlx B", "mlx A", True)
        for left, right, transposed in ("B", "A", False), ("embedding A", "embedding B", True), mlx:
            if left in roles and right in roles:
                return _Factors(roles[left], roles[right], transposed)
        return None

    def _scale(self, factor: str, rank: int) -> float:
        stored = self._own.stored_name(factor).removeprefix("base_model.model.")
        return self._config.scale(stored.rpartition(".lora_")[0], rank)

    def _tokens(self, roles: Mapping[str, str]) -> list[int]:
        stored = self._own.stored_name(roles["tokens"])
        return self._config.trainable_tokens(stored.rpartition(".token_adapter.")[0])

    def _weight(self, module: str, rows: slice | None) -> Singles:
        roles, weight = self._modules[module], self._updated(module, rows)
        if "magnitude" in roles and "embedding A" in roles:
            weight *= self._own.read(roles["magnitude"]) / self._norms_of_columns(module)
        elif "magnitude" in roles:
            by_output = weight.T if module in self._layout.transposed else weight
            norms = np.linalg.norm(by_output, axis=1)
            by_output *= (self._own.read(roles["magnitude"], rows) / norms)[:, None]
        if "tokens" in roles:
            at = np.array(self._tokens(roles), np.int64) - (rows.start if rows else 0)
            inside = (at >= 0) & (at < len(weight))
            weight[at[inside]] = self._own.read(roles["tokens"])[inside]
        return weight

    def _updated(self, module: str, rows: slice | None) -> Singles:
        """W + scale * B @ A. Only a weight that is not transposed may be read in part."""
        roles, layout = self._modules[module], self._layout
        if own := roles.get("weight") or roles.get("base"):
            weight = self._own.read(own, rows)
        else:
            shared = layout.tied and module in (layout.embedding, layout.head)
            weight = self._base.read(self._shared if shared else f"{module}.weight", rows)
        if factors := self._factors(roles):
            left, right = self._own.read(factors.left), self._own.read(factors.right)
            if factors.transposed:
                left, right = left.T, right.T
            update = (self._scale(factors.left, len(right)) * left[rows or slice(None)]) @ right
            weight += update.T if module in layout.transposed else update
        return weight

    def _norms_of_columns(self, module: str) -> Singles:
        """peft's DoRA gives an embedding a magnitude for each channel, over all tokens."""
        if module not in self._column_norms:
            parts = bands(self.shapes[f"{module}.weight"][0], BAND_ROWS)
            squares = sum(np.square(self._updated(module, rows)).sum(0) for rows in parts)
            self._column_norms[module] = np.sqrt(squares)
        return self._column_norms[module]

    def _bias(self, module: str) -> Singles:
        roles = self._modules[module]
        own = roles.get("bias")
        bias = self._own.read(own) if own else self._base.read(f"{module}.bias")
        if "B bias" in roles:
            rank = self._own.shapes[roles["B"]][1]
            bias += self._scale(roles["B"], rank) * self._own.read(roles["B bias"])
        return bias
