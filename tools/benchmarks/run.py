"""One run of the benchmarks: what it was given, and the work that it keeps."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cpuinfo

from ...runtime import HdccError, kernel_sets
from ...runtime.fast.native import lib, text

Figures = dict[str, Any]
Parts = dict[str, Callable[[], Figures]]
"""What a benchmark can measure, by name. Each part is measured, kept and published on its own."""

Setting = TypeVar("Setting")

HEADLINE, TINY = "SmolLM2-1.7B-Instruct", "tiny"
"""The model that the results lead with, and the one that a quick run measures."""
EXPERTS, TINY_EXPERTS = "granite-3.1-1b-a400m-instruct", "tiny-experts"
"""The same among mixtures of experts."""
CHECKOUT = Path(__file__).resolve().parents[2]
HDCC = sys.executable, "-m", "hdcc.tools"
"""The start of a command line that runs `hdcc`."""
CORPORA = {
    "WikiText": "wikitext2.jsonl",
    "SQuAD": "squad-dev-v1.1.json",
    "novel": "frankenstein.txt",
    "chats": "chats.jsonl",
}


@dataclass(frozen=True)
class Run:
    work: Path
    quick: bool = False
    corpora: Path | None = None
    llama: Path | None = None

    def choose(self, full: Setting, quick: Setting) -> Setting:
        return quick if self.quick else full

    def corpus(self, name: str) -> Path:
        if self.quick:
            return self.kept_file("counting.jsonl", _write_counting_text)
        if self.corpora is None or not (self.corpora / CORPORA[name]).exists():
            raise HdccError(f"this part needs --corpora, a folder that holds {CORPORA[name]}")
        return self.corpora / CORPORA[name]

    def kept_file(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file in the work folder, written first if it is not there.

        It takes its name only when it is whole, so a run that is stopped can be started again.
        """
        path = self.work / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
            write(draft)
            draft.replace(path)
        return path

    def kept(self, name: str, measure: Callable[[], Any]) -> Any:
        """The same for a value, which is kept as JSON."""
        path = self.kept_file(f"{name}.json", lambda draft: draft.write_text(json.dumps(measure())))
        return json.loads(path.read_text())

    def measured(self, name: str, part: Callable[[], Figures], again: bool = False) -> Figures:
        """A part's figures, with the version and the hardware that they were measured on."""
        if again:
            (self.work / f"{name}.json").unlink(missing_ok=True)
        return dict(self.kept(name, lambda: {"figures": part(), **self._conditions()}))

    def _conditions(self) -> Figures:
        if self.quick:  # Naming the CPU takes seconds, and these figures are never published.
            return {}
        cpu = cpuinfo.get_cpu_info()
        family = f" (family {cpu['family']})" if "family" in cpu else ""
        hardware = f"{cpu['brand_raw']}{family}, {cpu['count']} cores, {kernel_sets()[0]}"
        return {"version": text(lib.hdcc_version()), "hardware": hardware}


def _write_counting_text(path: Path) -> None:
    """A few articles that stand for every corpus in a quick run."""
    sentences = [f"The count came to {number**3}. " for number in range(400)]
    articles = ({"text": "".join(sentences[first::20])} for first in range(20))
    path.write_text("".join(json.dumps(article) + "\n" for article in articles))
