"""llama.cpp as a peer: its files, their logits and their speeds, each at its best settings.

`--llama` holds the source package of llama-cpp-python as `source`, and its `vendor/llama.cpp` as
`llama.cpp`, built for this CPU in `llama.cpp/build`.
"""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...compiler.model.checkpoint import find_checkpoint
from ...runtime import HdccError
from ...runtime.loading import usable_cores
from ...surrogate.evaluation.scores import Logits
from ...surrogate.text.reading import read_articles
from .run import Run

IMPORTANCE_CHUNKS = 32
ARTICLE_CHARACTERS = 2000
"""Only the start of each article goes into the importance matrix, so that it sees many of them."""
FLASH_ATTENTION = "on", "off"


@dataclass(frozen=True)
class LlamaCpp:
    run: Run
    build: str = "build"

    @property
    def _folder(self) -> Path:
        if self.run.llama is None:
            raise HdccError("this part needs --llama, the folder of llama.cpp's build")
        return self.run.llama

    def program(self, name: str) -> Path:
        return self._folder / "llama.cpp" / self.build / "bin" / name

    def convert(self, model: str, output: Path) -> None:
        """Writes the model in whichever 16-bit type is closest to its checkpoint."""
        from transformers import AutoModelForCausalLM, AutoTokenizer

        checkpoint = find_checkpoint(model)
        with TemporaryDirectory() as scratch:
            # The converter does not know the names that GPT-2's old checkpoint gives its tensors.
            if json.loads((checkpoint / "config.json").read_bytes())["model_type"] == "gpt2":
                checkpoint = Path(scratch)
                AutoModelForCausalLM.from_pretrained(model).save_pretrained(checkpoint)
                AutoTokenizer.from_pretrained(model).save_pretrained(checkpoint)
            script = self._folder / "llama.cpp" / "convert_hf_to_gguf.py"
            _output_of(sys.executable, script, checkpoint, "--outtype", "auto", "--outfile", output)

    def measure_importance(self, converted: Path, output: Path) -> None:
        articles = read_articles(self.run.corpus("WikiText"))
        starts = "\n\n".join(article.text[:ARTICLE_CHARACTERS] for article in articles)
        text = self.run.kept_file("importance.txt", lambda path: path.write_text(starts))
        options = "--chunks", IMPORTANCE_CHUNKS, "--no-ppl", "-t", usable_cores()
        _output_of(
            self.program("llama-imatrix"), "-m", converted, "-f", text, "-o", output, *options
        )

    def quantise(self, converted: Path, name: str, importance: Path | None, output: Path) -> None:
        """`name` is a type, such as `IQ4_XS`, or that and the embedding's type: `IQ4_XS+q5_1`."""
        kind, _, embedding = name.partition("+")
        options: list[object] = ["--token-embedding-type", embedding] if embedding else []
        options += ["--imatrix", importance] if importance else []
        _output_of(
            self.program("llama-quantize"), *options, converted, output, kind, usable_cores()
        )

    @contextmanager
    def logits(self, file: Path, context: int) -> Iterator[Logits]:
        os.environ["LLAMA_CPP_LIB_PATH"] = str(self.program("libllama").parent)
        sys.path.append(str(self._folder / "source"))
        import llama_cpp

        threads = {"n_threads": usable_cores(), "n_threads_batch": usable_cores()}
        model = llama_cpp.Llama(str(file), n_ctx=context, logits_all=True, verbose=False, **threads)

        def last_logits(tokens: Any, scored: int) -> Any:
            model.reset()
            model.eval(tokens.tolist())
            return model.scores[len(tokens) - scored : len(tokens)].copy()

        with closing(model):
            yield last_logits

    def speeds(
        self, file: Path, threads: int, prompt: int, written: int, depth: int, repeats: int
    ) -> dict[str, float]:
        """Tokens a second in prefill and in decoding, after `depth` tokens."""
        sizes = "-p", prompt, "-n", written, "-d", depth, "-r", repeats
        options = "-t", threads, "-fa", "0,1", "-o", "json"
        fastest = {"prefill": 0.0, "decode": 0.0}
        for row in json.loads(
            _output_of(self.program("llama-bench"), "-m", file, *sizes, *options)
        ):
            phase = "prefill" if row["n_prompt"] else "decode"
            fastest[phase] = max(fastest[phase], statistics.median(row["samples_ts"]))
        return fastest

    def batched_speed(
        self, file: Path, threads: int, streams: int, prompt: int, written: int
    ) -> float:
        """Tokens a second in decoding, over all the streams."""
        sizes = "-npp", prompt, "-ntg", written, "-npl", streams, "-c", 256 * streams

        def speed(flash: str) -> float:
            options = "-t", threads, "-tb", threads, "-fa", flash, "--output-format", "jsonl"
            printed = _output_of(self.program("llama-batched-bench"), "-m", file, *sizes, *options)
            row = next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))
            return float(row["speed_tg"])

        return max(map(speed, FLASH_ATTENTION))


def _output_of(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise HdccError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done.stdout
