"""A loaded mesh."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from .errors import ArtifactError, HdccError
from .fast.engine import FastEngine
from .fast.native import ffi, lib, message, text, validate
from .files import PathLike, replacing
from .format import artifact
from .format.ir import Integers
from .rows import Rows
from .stream import Runner, State

ENGINES = ("fast", "literal")
MAX_THREADS = 256


class Engine(Protocol):
    def run_rows(
        self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows, shift: int
    ) -> None:
        """As `Runner.run_rows`. The arrays' types are the formats; Q24 input is times 2^shift."""

    def values(self, state: State, u: Integers) -> list[Integers]:
        """Advance over Q24 rows, and give every value. An operand's row ends in its exponent."""


@dataclass(frozen=True)
class Proof:
    """What the loader proved of one value."""

    bits: int
    low: int
    high: int
    accumulator: int


def proofs_from(describe: Callable[[int, Any], int]) -> list[Proof]:
    """`describe` fills in one operation's `hdcc_value`, or gives an error past the last."""
    value, proofs = ffi.new("hdcc_value *"), list[Proof]()
    while not describe(len(proofs), value):
        proofs.append(Proof(value.bits, value.low, value.high, value.accumulator))
    return proofs


def check_choices(engine: str, threads: int) -> None:
    if engine not in ENGINES:
        raise HdccError(f"the engine is {' or '.join(ENGINES)}, not {engine!r}")
    if not 1 <= threads <= MAX_THREADS:
        raise HdccError(f"threads must be 1 to {MAX_THREADS}, not {threads}")


class Program(Runner):
    """Immutable, and safe to share between threads. Make one with `load`."""

    engine: Engine

    def __init__(self, data: bytes, engine: str, threads: int, isa: str | None) -> None:
        check_choices(engine, threads)
        self._handle = validate(data, isa)
        self._arguments = (data, engine, threads, isa)
        info = lib.hdcc_describe(self._handle)
        self.data = data
        self.digest = data[-artifact.DIGEST_SIZE :].hex()
        self.artifact = artifact.decode(data)
        self.width = info.width
        self.isa = text(info.isa)
        self.scale = 2.0**self.artifact.exponent
        self.model = self.artifact.model
        self.blocks = self.artifact.blocks
        self.provenance = self.artifact.record
        state = ffi.new("char[]", info.state_size)
        lib.hdcc_state_init(self._handle, state)
        self.fresh_state = ffi.buffer(state)[:]
        self.saved_size: int = info.saved_state_size

        if engine == "fast":
            self.engine = fast = FastEngine(self._handle, self.artifact, threads)
            self.shortcut = fast.shortcut  # type: ignore[method-assign]
        else:
            from .literal.engine import LiteralEngine

            self.engine = LiteralEngine(self.artifact)

    def proofs(self) -> list[Proof]:
        return proofs_from(partial(lib.hdcc_describe_value, self._handle))

    def save(self, path: PathLike) -> None:
        with replacing(path, artifact.COMPILED_MESH) as file:
            file.write(self.data)

    def run_rows(self, states: Sequence[State], x: Rows, lengths: Sequence[int], y: Rows) -> None:
        self.engine.run_rows(states, x, lengths, y, 0)

    def save_state(self, state: State) -> bytes:
        saved = ffi.new("char[]", self.saved_size)
        lib.hdcc_state_save(self._handle, state, saved)
        return bytes(ffi.buffer(saved))

    def restore_state(self, saved: bytes, state: State) -> None:
        if status := lib.hdcc_state_restore(self._handle, saved, len(saved), state):
            raise ArtifactError(f"cannot restore the stream: {message(status)}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, self._arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self
