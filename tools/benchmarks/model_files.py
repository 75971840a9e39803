"""The models that are measured, and their files in hdcc and in llama.cpp."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...compiler import compile_model, compile_within
from ...compiler.sizing import Gate
from ...surrogate.drafting import fit_draft, reuse_draft
from ..cli.commands.compress import QUICK_SIZE_EFFORT
from .llama_peer import LlamaCpp
from .random_checkpoint import BYTES, SHAPES, TOKENIZER, write_checkpoint
from .run import EXPERTS, HEADLINE, TINY, Run

HUB_NAMES = {
    HEADLINE: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "SmolLM2-360M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
    "SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "GPT-2": "openai-community/gpt2",
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    EXPERTS: f"ibm-granite/{EXPERTS}",
}
"""The models with real weights. Those of random weights are in `SHAPES`."""


class Build(NamedTuple):
    """How one of hdcc's files is made: as by `hdcc compile`, or with a size, `hdcc compress`."""

    size: int | str | Gate | None = None
    """Bytes, or the name of llama.cpp's file whose size it is."""
    effort: float = QUICK_SIZE_EFFORT
    meshes: bool = True
    weight_bits: int | None = None


BUILDS = {
    "8-bit": Build(),
    "4-bit": Build(weight_bits=4),
    "gate": Build(Gate()),
    "as-IQ4_XS": Build("IQ4_XS"),
    "as-Q4_K_M": Build("Q4_K_M"),
    "as-IQ4_XS+q5_1": Build("IQ4_XS+q5_1"),
    **{
        f"as-{peer}-full-effort": Build(peer, effort=1.0)
        for peer in ("IQ4_XS", "IQ3_XXS", "IQ4_XS+q5_1")
    },
    **{f"{size}MB": Build(size * 10**6) for size in (45, 50, 55, 70, 193)},
    **{f"{size}MB-no-meshes": Build(size * 10**6, meshes=False) for size in (45, 50, 55)},
}
"""Any other name is that of one of llama.cpp's files."""


@dataclass(frozen=True)
class ModelFiles:
    """A model's files lie in a folder of its name in the work folder. Each is made only once."""

    run: Run
    model: str

    @property
    def source(self) -> str:
        if self.model in HUB_NAMES:
            return HUB_NAMES[self.model]
        tokenizer = BYTES if self.model.startswith(TINY) else TOKENIZER
        write = partial(write_checkpoint, SHAPES[self.model], tokenizer=tokenizer)
        return str(self.run.kept_file(f"{self.model}/checkpoint", write))

    def path(self, name: str) -> Path:
        if name in BUILDS:
            return self.run.kept_file(f"{self.model}/{name}.hdc", partial(self._build, name))
        return self.run.kept_file(f"{self.model}/{name}.gguf", partial(self._quantise, name))

    def drafted(self, name: str) -> Path:
        """That file with a draft mesh, which is fitted once, to the model at 8 bits."""

        def write(output: Path) -> None:
            if name == "8-bit":
                fit_draft(self.path(name)).save(output)
            else:
                reuse_draft(self.path(name), self.drafted("8-bit")).save(output)

        return self.run.kept_file(f"{self.model}/{name}-drafted.hdc", write)

    def _build(self, name: str, output: Path) -> None:
        size, effort, meshes, weight_bits = BUILDS[name]
        if isinstance(size, str):
            size = self.path(size).stat().st_size
        if size is None:
            compile_model(self.source, weight_bits=weight_bits).save(output)
        else:
            compile_within(self.source, size, effort=effort, meshes=meshes).save(output)

    def _quantise(self, name: str, output: Path) -> None:
        llama, importance = LlamaCpp(self.run), None
        convert = partial(llama.convert, self.source)
        converted = self.run.kept_file(f"{self.model}/16-bit.gguf", convert)
        # Q8_0 takes no importance matrix, and random weights have no use for one.
        if name != "Q8_0" and self.model in HUB_NAMES:
            measure = partial(llama.measure_importance, converted)
            importance = self.run.kept_file(f"{self.model}/importance.gguf", measure)
        llama.quantise(converted, name, importance, output)
