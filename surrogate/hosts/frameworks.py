"""The frameworks that hdcc knows, and what the folder of each one provides."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from ...compiler.mesh.placement import Placement
from ...runtime.errors import HdccError
from ...runtime.extras import missing
from . import interface
from .interface import Sampling
from .manifest import HostManifest
from .runs import BlockProbe, Run
from .structure import CONTEXT_SETTINGS, Stack, Tap, Values

_NEEDS = {"transformers": ("torch", "transformers", "accelerate"), "mlx": ("mlx", "mlx_lm")}


class Framework(Protocol):
    """The names that `hosts/transformers` and `hosts/mlx` each export."""

    SAMPLE_TOKENS: int
    """On how many tokens a saved model is compared with the one in memory."""

    @property
    def Host(self) -> type[interface.Host]: ...

    def find_stack(self, model: Any) -> Stack: ...

    def setting(self, model: Any, *names: str) -> Any:
        """The first of these that the text model's configuration has, or None."""

    def name_of(self, model: Any) -> str | None:
        """The original model's name, if the framework recorded one."""

    def run_of(self, block: Any) -> Run | None:
        """The run of meshes that stands in for this block, if any does."""

    def probe(self, model: Any) -> BlockProbe:
        """Run the first block, and refuse a model whose blocks a mesh cannot stand in for."""

    def swap(self, model: Any, runs: Sequence[Run], extras: int | None, undo: ExitStack) -> None:
        """Put the runs in place of their blocks. Closing `undo` puts the blocks back."""

    def release(self, blocks: list[Any]) -> None:
        """Free the blocks that have left a model for good."""

    def trial(
        self,
        model: Any,
        chunks: Sequence[list[int]],
        taps: Mapping[int, Tap],
        *,
        cached: bool,
        padded: bool,
    ) -> Values:
        """The logits of one sequence, given chunk by chunk, with a tap after some blocks."""

    def source_of(self, model: Any, tokenizer: Any) -> str | None:
        """The folder or Hub name that the model was loaded from."""

    def manifest_of(self, model: Any) -> HostManifest:
        """What `load` will need to know."""

    def save(self, model: Any, folder: Path, tokenizer: Any, checkpoint: Path | None) -> None:
        """Write the framework's own files, and the checkpoint's tensors that the model lacks."""

    def route_saving(self, model: Any, fill_folder: Callable[..., None], undo: ExitStack) -> None:
        """Make the model's own way of saving itself, if it has one, call `fill_folder`."""

    def load(
        self, folder: Path, manifest: HostManifest, runs: Sequence[Run], options: dict[str, Any]
    ) -> Any:
        """Open a saved model, without ever making the weights of its replaced blocks."""

    def reopen(self, folder: Path, manifest: HostManifest, runs: Sequence[Run], model: Any) -> Any:
        """`load` what `model` was just saved as, in little memory."""

    def placed(self, load: Callable[..., Any]) -> Any:
        """Call `load` with the options that put a model on the best devices."""

    def load_tokenizer(self, folder: Path, trust_remote_code: bool) -> Any: ...

    def continue_text(
        self,
        model: Any,
        tokenizer: Any,
        prompt: list[int],
        sampling: Sampling,
        write: Callable[[str], None],
    ) -> list[int]:
        """Run the framework's own generation loop, and hand the text to `write` as it comes."""


def choose_host(host: str | None = None) -> str:
    """`host` if it is installed. With none named: MLX on a Mac, and transformers elsewhere."""
    if host is not None and host not in _NEEDS:
        raise HdccError(f"there is no host {host!r}: choose transformers or mlx")
    wanted = [host] if host else sorted(_NEEDS, reverse=sys.platform != "darwin")
    for name in wanted:
        if _installed(name):
            return name
    raise missing("running a model", *wanted)


def has_host(host: str | None = None) -> bool:
    """Whether that host is installed, or with none named, any."""
    return any(map(_installed, [host] if host else _NEEDS))


def _installed(host: str) -> bool:
    return all(map(importlib.util.find_spec, _NEEDS[host]))


def framework_named(host: str | None) -> Framework:
    """Only the chosen framework is imported."""
    if choose_host(host) == "mlx":
        from . import mlx

        return mlx
    from . import transformers

    return transformers


def framework_of(model: Any) -> Framework:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "mlx" in packages:
        return framework_named("mlx")
    if "torch" in packages and hasattr(model, "config"):
        return framework_named("transformers")
    raise HdccError(f"a {type(model).__name__} is neither a transformers nor an mlx-lm model")


def find_stack(model: Any) -> Stack:
    return framework_of(model).find_stack(model)


def context_of(model: Any) -> int | None:
    """The most tokens that the model was made for, if it says."""
    context: int | None = framework_of(model).setting(model, *CONTEXT_SETTINGS)
    return context


def attached(model: Any) -> list[Placement]:
    """The windows of `model` that are replaced, in order."""
    host = framework_of(model)
    found = dict.fromkeys(map(host.run_of, find_stack(model).blocks))
    return [window for run in found if run for window in run.windows]
