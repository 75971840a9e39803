"""llama.cpp as a peer: its files, their logits and their speeds, each at its best settings.

`folder` holds the source package of llama-cpp-python as `source`, and its `vendor/llama.cpp` as
`llama.cpp`, built for this CPU in `llama.cpp/build`.
"""

import json
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...compiler.model.checkpoint import find_checkpoint
from ...compiler.names import short_name
from ...surrogate.text.reading import read_articles
from .four_kinds import Logits

IMPORTANCE_CHUNKS = 32

Speeds = dict[tuple[str, int], float]
"""Tokens a second, by "prefill" or "decode", and by the number of threads."""


@dataclass(frozen=True)
class LlamaPeer:
    folder: Path
    work: Path
    """Its files are kept here, and made only once."""
    build: str = "build"

    def _run(self, program: str, *arguments: object) -> str:
        path = self.folder / "llama.cpp" / self.build / "bin" / program
        command = [str(word) for word in (path, *arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def converted(self, model: str) -> Path:
        """The converter reads a checkpoint only as today's transformers saves it."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        if not (path := self.work / f"{short_name(model)}-F16.gguf").exists():
            checkpoint = find_checkpoint(model)
            if json.loads((checkpoint / "config.json").read_bytes())["model_type"] == "gpt2":
                checkpoint = self.work / short_name(model)
                for kind in AutoModelForCausalLM, AutoTokenizer:
                    kind.from_pretrained(model).save_pretrained(checkpoint)
            script = self.folder / "llama.cpp" / "convert_hf_to_gguf.py"
            options = "--outtype", "f16", "--outfile", path
            subprocess.run(
                [sys.executable, script, checkpoint, *options], check=True, capture_output=True
            )
        return path

    def importance(self, model: str, corpus: Path) -> Path:
        if not (path := self.work / f"{short_name(model)}-importance.gguf").exists():
            text = self.work / "importance.txt"
            text.write_text("\n\n".join(article.text[:2000] for article in read_articles(corpus)))
            options = "-f", text, "-o", path, "--chunks", IMPORTANCE_CHUNKS, "--no-ppl"
            self._run("llama-imatrix", "-m", self.converted(model), *options)
        return path

    def quantised(
        self, model: str, kind: str, embedding: str | None = None, corpus: Path | None = None
    ) -> Path:
        """`embedding` is the type of the embedding. `corpus` gives it an importance matrix."""
        words = [short_name(model), kind, embedding, "importance" if corpus else None]
        if not (path := self.work / f"{'-'.join(filter(None, words))}.gguf").exists():
            options: list[object] = ["--token-embedding-type", embedding] if embedding else []
            options += ["--imatrix", self.importance(model, corpus)] if corpus else []
            self._run("llama-quantize", *options, self.converted(model), path, kind)
        return path

    def logits(self, file: Path, context: int, threads: int = 1) -> Logits:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.folder / "llama.cpp" / self.build / "bin")
        sys.path.append(str(self.folder / "source"))
        import llama_cpp

        sizes = {"n_ctx": context, "n_threads": threads, "n_threads_batch": threads}
        model = llama_cpp.Llama(str(file), logits_all=True, verbose=False, **sizes)

        def logits_of(ids: NDArray[np.int64]) -> NDArray[np.float32]:
            model.reset()
            model.eval(ids.tolist())
            return np.asarray(model.scores[: len(ids)])

        weakref.finalize(logits_of, model.close)
        return logits_of

    def speeds(
        self,
        file: Path,
        threads: Sequence[int],
        prompt: int,
        written: int,
        depth: int,
        repeats: int,
    ) -> Speeds:
        """Of a prompt and in writing, after `depth` tokens, with flash attention or without."""
        sizes = "-p", prompt, "-n", written, "-d", depth, "-r", repeats
        counts = ",".join(map(str, sorted(threads, reverse=True)))  # The first fills the context.
        rows = self._run(
            "llama-bench", "-m", file, "-t", counts, "-fa", "0,1", *sizes, "-o", "json"
        )
        found: Speeds = {}
        for row in json.loads(rows):
            key = "prefill" if row["n_prompt"] else "decode", row["n_threads"]
            found[key] = max(found.get(key, 0), float(np.median(row["samples_ts"])))
        return found

    def batched_speeds(
        self, file: Path, threads: Sequence[int], streams: int, prompt: int, written: int
    ) -> Speeds:
        sizes = "-npp", prompt, "-ntg", written, "-npl", streams, "-c", 256 * streams

        def speed(count: int, flash: str) -> float:
            options = "-t", count, "-tb", count, "-fa", flash, "--output-format", "jsonl"
            lines = self._run("llama-batched-bench", "-m", file, *sizes, *options).splitlines()
            return float(next(json.loads(line) for line in lines if line[:1] == "{")["speed_tg"])

        return {("decode", n): max(speed(n, "on"), speed(n, "off")) for n in threads}
