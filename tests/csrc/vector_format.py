"""The text format of the conformance vectors: see docs/guide/porting.md."""

import re
import textwrap
from itertools import chain, islice

import ml_dtypes
import numpy as np
from hdcc.runtime import load
from hdcc.runtime.feeds import Sampling
from hdcc.runtime.rows import BadValue

BYTES_PER_LINE = 64
TYPES = {"float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "q24": "i8"}


def _bytes(heading, data):
    return f"{heading} {len(data)}\n" + data.hex("\n", -BYTES_PER_LINE) + "\n"


def _rows(heading, rows):
    words = rows if rows.dtype == np.int64 else rows.view(f"u{rows.itemsize}")
    lines = (" ".join(f"{word:x}" for word in row) for row in words.tolist())
    return "\n".join([heading, *lines, ""])


def comment(text):
    return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") + "\n"


def _ids(heading, ids):
    return f"{heading}\n" + textwrap.fill(" ".join(map(str, ids)), 100) + "\n"


def refused(name, status, data, entry="refused"):
    return _bytes(f"{entry} {status} {name}", data)


class Case:
    """One program, and the runs that have been asked of it."""

    def __init__(self, name, data):
        self.program = load(data, "literal")
        self.text = _bytes(f"program {name}", data)
        self._saved = None

    def resume(self, saved):
        self._saved = saved
        self.text += _bytes("from", saved)
        return self

    def input(self, x, shift=0):
        kind = "q24" if x.dtype == np.int64 else x.dtype.name
        self._x, self._shift = x, shift
        self.text += _rows(f"input {kind} {shift} {len(x)}", x)

    def output(self, kind):
        x, y = self._x, np.empty(self._x.shape, TYPES[kind])
        self._stream = self.program.stream(self._saved)
        try:
            self.program.engine.run_rows([self._stream.state], x, [len(x)], y, self._shift)
        except BadValue as bad:
            self.text += f"bad {bad.token} {bad.channel}\n"
            return False
        self.text += _rows(f"output {kind}", y)
        return True

    def state(self):
        self.text += _bytes("state", self._stream.save())

    def run(self, x, outputs=("q24",), shift=0):
        self.input(x, shift)
        stateful = any(op.state_rows for op in self.program.artifact.operations)
        if all(map(self.output, outputs)) and stateful:
            self.state()
        return self


class ModelCase:
    """One whole model, and the runs that have been asked of it."""

    def __init__(self, name, data):
        self.model = load(data, "literal", threads=1)
        self.text = _bytes(f"model {name}", data)

    def run(self, ids):
        self._stream = self.model.stream()
        self._logits = self._stream(ids)
        self._adjustments, self._prompt_length, self._mask = (), 0, None
        self.text += _ids(f"tokens {len(ids)}", ids) + _rows("logits", self._logits)
        return self

    def stream(self):
        self.text += _bytes("stream", self._stream.save())
        return self

    def spelled(self):
        """The bytes of the run's tokens, which must read as the tokenizer decodes them."""
        ids, known = self._stream.tokens, self.model.file.tokens.unpack_bytes(self.model.vocabulary)
        text = b"".join(known[token] for token in ids)
        assert text.decode(errors="replace") == self.model.decode(ids)
        self.text += _bytes("text", text)
        return self

    def adjust(
        self, min_p=0, repetition=0, presence=0, frequency=0, prompt_length=0, biases=(), mask=()
    ):
        """For the samples that follow in this run."""
        self._adjustments = min_p, repetition, presence, frequency, tuple(biases)
        self._prompt_length, self._mask = prompt_length, np.array(mask, np.uint32) if mask else None
        numbers = [*self._adjustments[:4], prompt_length, len(biases), *chain(*biases), len(mask)]
        self.text += (
            " ".join(["adjust", *map(str, numbers), *(f"{word:x}" for word in mask)]) + "\n"
        )
        return self

    def sample(self, *settings):
        """The settings are integers, as the engines take them."""
        settings = Sampling(*settings)[:4]
        sampling, ids = Sampling(*settings, *self._adjustments), self._stream.tokens
        picked = [
            self.model.engine.sample(row, sampling, at, ids[:at], self._prompt_length, self._mask)
            for at, row in enumerate(self._logits, 1)
        ]
        self.text += _ids(" ".join(map(str, ["sample", *settings])), picked)
        return self

    def log_probabilities(self, top):
        numbers = []
        for token, row in zip(self._stream.tokens.tolist(), self._logits, strict=True):
            own, likeliest = self.model.engine.log_probabilities(row, token, top)
            numbers += [token, own, *chain(*likeliest)]
        self.text += _ids(f"logprobs {top}", numbers)
        return self

    def write(self, prompt, count, **sampling):
        """Runs a prompt and the text that is sampled after it, so the vectors pin that text."""
        ids = [*prompt, *self.model.generate(prompt, count, stop=(), **sampling)]
        return self.run(ids).sample(*Sampling.of(**sampling)[:4])


def replay(text):
    """The entries of `text` again, with every result worked out afresh and no comments."""
    words, cases = iter(re.sub(r"#.*", "", text).split()), []

    def read_bytes():
        return bytes.fromhex("".join(islice(words, -(-int(next(words)) // BYTES_PER_LINE))))

    def read_rows(kind, tokens):
        dtype = np.dtype(TYPES[kind])
        numbers = [int(word, 16) for word in islice(words, tokens * cases[-1].program.width)]
        return np.array(numbers).astype(f"u{dtype.itemsize}").view(dtype).reshape(tokens, -1)

    def read_numbers(count):
        return [int(word) for word in islice(words, count)]

    for entry in words:
        if entry == "program":
            cases.append(Case(next(words), read_bytes()))
        elif entry == "from":
            cases[-1].resume(read_bytes())
        elif entry == "input":
            kind, shift, tokens = next(words), int(next(words)), int(next(words))
            cases[-1].input(read_rows(kind, tokens), shift)
        elif entry == "output":
            cases[-1].output(next(words))
        elif entry == "bad":
            cases[-1].output("float32")
        elif entry == "state":
            cases[-1].state()
        elif entry == "model":
            cases.append(ModelCase(next(words), read_bytes()))
        elif entry == "tokens":
            cases[-1].run(read_numbers(int(next(words))))
        elif entry == "stream":
            cases[-1].stream()
        elif entry == "sample":
            cases[-1].sample(*read_numbers(4))
        elif entry == "adjust":
            *settings, count = read_numbers(6)
            biases = [read_numbers(2) for _ in range(count)]
            mask = [int(word, 16) for word in islice(words, int(next(words)))]
            cases[-1].adjust(*settings, biases, mask)
        elif entry == "logprobs":
            cases[-1].log_probabilities(int(next(words)))
    return "".join(case.text for case in cases)


def artifacts(path):
    """The artifacts in a file of vectors."""
    found = re.findall(r"^(?:program|model) .*\n((?:[0-9a-f]+\n)+)", path.read_text(), re.MULTILINE)
    return list(map(bytes.fromhex, found))
