"""A loaded model, as fitting and evaluation see it in every framework.

The model's own forward pass makes the embeddings, masks and RoPE tables: it runs once with
stand-ins that record the blocks' arguments. After that any block can be called on any states.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...compiler.names import cached_folder, public_name
from ...runtime.errors import HdccError
from .arrays import Arrays, Tokens
from .passes import BlockCall, Pass
from .refusals import refusing
from .runs import ProbeDone
from .structure import CONTEXT_SETTINGS, Stack, Window, states_of
from .tokenizing import ModelTokenizer

SMALL_MODEL = 2_000_000_000
"""Up to this many parameters, a model runs in float32 by default."""
STORED = "auto"
"""The dtype that stands for whichever type the checkpoint has."""
LOGITS_AT_ONCE = 1 << 22
STATES_AT_ONCE = 1 << 20


class Sampling(NamedTuple):
    tokens: int
    temperature: float
    seed: int


class Host(Arrays, ModelTokenizer):
    """A loaded model. States are the framework's float32 arrays, [passages, tokens, width]."""

    kind: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]
    _stored: Sequence[int] = ()
    """The checkpoint's bytes: of each block, and then of the whole model."""

    def __init__(self, model: Any, tokenizer: Any, name: str | None, fast: bool = False) -> None:
        self.model, self.fast = model, fast
        source = name or type(model).__name__
        self.name = public_name(source)
        self.revision = cached.name if (cached := cached_folder(source)) else None
        self.adapter: str | None = None
        """The name of the adapter that was merged into the weights."""
        self.blocks = self._find_stack(model).blocks
        self.depth = len(self.blocks)
        if self._setting(model, "num_kv_shared_layers"):
            raise HdccError(f"blocks of {self.name} share keys and values, so none can run alone")
        model.eval()
        self._probe()
        context, stops = (
            self._setting(model, *CONTEXT_SETTINGS),
            self._stop_tokens(model, tokenizer),
        )
        super().__init__(tokenizer, self.name, self.vocabulary, context, stops)
        self.bos = self.start_tokens[0] if self.start_tokens else None

    @classmethod
    @abstractmethod
    def load(cls, name: str, dtype: str | None, fast: bool, trust_remote_code: bool) -> Self: ...

    @abstractmethod
    def decoder(self) -> Callable[[Tokens], NDArray[np.float32]]:
        """A fresh cached conversation: give it the next tokens, and get the last one's logits."""

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "revision": self.revision,
            "adapter": self.adapter,
            "host": self.kind,
            "dtype": self.dtype,
            "fast": self.fast,
            "blocks": self.depth,
            "width": self.width,
            "bos": self.bos,
            "libraries": {name: version(name) for name in self.libraries},
        }

    def block_bytes(self, index: int) -> int:
        """The size of a block's weights, not counting any widening since the checkpoint."""
        loaded = self._size(self.blocks[index])
        return min(loaded, self._stored[index]) if self._stored else loaded

    def weight_bytes(self) -> int:
        """The size of all the model's weights, not counting any widening since the checkpoint."""
        return min([self._size(self.model), *self._stored[-1:]])

    def loaded_bytes(self) -> int:
        """The size of the weights as they are held."""
        return self._size(self.model)

    def running(self) -> AbstractContextManager[Any]:
        """The setting in which to call `model` itself, as one loaded with `fast` needs."""
        return self.computing(None)

    def check_window(self, window: Window) -> None:
        if not 0 <= window[0] <= window[1] < self.depth:
            raise HdccError(
                f"{self.name} has blocks 0-{self.depth - 1}, so no window {window[0]}-{window[1]}"
            )

    def batches(self, passages: int, tokens: int) -> list[slice]:
        """Passages to run together: enough to fill the hardware, however many there are."""
        return _slices(passages, STATES_AT_ONCE // (tokens * self.width))

    def chunks(self, positions: int) -> list[slice]:
        """Positions whose logits fit in bounded memory together."""
        return _slices(positions, LOGITS_AT_ONCE // self.vocabulary)

    def start(self, tokens: Tokens) -> Pass:
        """Prepare unpadded passages, [passages, tokens]. No block runs yet."""
        calls: list[BlockCall] = []

        def record(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(BlockCall(args, kwargs))
            if index == self.depth - 1:
                raise ProbeDone
            return self._as_output(index, args[0])

        with self._intercepting(record), suppress(ProbeDone):
            self._forward(tokens)
        return Pass(self, calls)

    def trajectory(self, tokens: Tokens, places: Collection[int]) -> dict[int, Array]:
        """The inputs of these blocks in the model's own forward pass.

        At `depth` are the final states: the last block's output, before the final norm.
        """
        found = {}

        def watch(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            if index == 0 and 0 in places:
                found[0] = self.as_states(args[0])
            output = block(*args, **kwargs)
            if index + 1 in places:
                found[index + 1] = self.as_states(states_of(output))
            if index + 1 >= max(places):
                raise ProbeDone
            return output

        with self._intercepting(watch), suppress(ProbeDone):
            self._forward(tokens)
        return found

    def final_states(self, tokens: Tokens) -> Array:
        return self.trajectory(tokens, [self.depth])[self.depth]

    def logits(self, final: Array, vocabulary: Array | None = None) -> Array:
        """The model's own final norm and head, on the last block's output: [n, width] to [n, V].

        `vocabulary`, an array of token ids, asks for those columns alone.
        """
        column = self.as_residual(final[:, None])

        def supply(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._as_output(index, column)

        with self._intercepting(supply):
            logits = self._forward(np.zeros((len(final), 1), np.int64), column)[:, 0]
        return self.as_states(logits if vocabulary is None else logits[:, vocabulary])

    def log_probabilities(self, final: Array) -> Array:
        return self.log_softmax(self.logits(final))

    def _probe(self) -> None:
        """Learn how blocks return their states, and check that they form a plain chain."""
        inputs, outputs = [], []

        def watch(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            inputs.append(args[0] if args else None)
            outputs.append(block(*args, **kwargs))
            return outputs[-1]

        with (
            self._intercepting(watch),
            refusing(lambda cause: HdccError(f"{self.name} fails to run ({cause})")),
        ):
            self.vocabulary = self._forward(np.zeros((1, 2), np.int64)).shape[-1]
        chained = all(x is states_of(y) for x, y in zip(inputs[1:], outputs, strict=False))
        if len(outputs) != self.depth or inputs[0] is None or inputs[0].ndim != 3 or not chained:
            raise HdccError(f"the blocks of {self.name} do not pass one residual straight along")
        self._extras = [y[1:] if isinstance(y, tuple) else None for y in outputs]
        self._residual = self.xp.float32 if self.fast else inputs[0].dtype
        self.width: int = inputs[0].shape[-1]
        self.dtype = str(self._residual).rpartition(".")[2]

    def _as_output(self, index: int, states: Array) -> Any:
        extras = self._extras[index]
        return states if extras is None else (states, *extras)

    @contextmanager
    def _intercepting(self, call: Callable[..., Any]) -> Iterator[None]:
        """Send every call of a block to `call(index, block, ...)`."""
        originals = list(self.blocks)
        try:
            for index, block in enumerate(originals):
                self.blocks[index] = self._diversion(block, partial(call, index, block))
            yield
        finally:
            for index, block in enumerate(originals):
                self.blocks[index] = block

    def run_block(self, block: Any, states: Array, /, *args: Any, **kwargs: Any) -> Any:
        return block(states, *args, **kwargs)

    @classmethod
    def _block_sizes(cls, model: Any) -> list[int]:
        return [cls._size(block) for block in [*cls._find_stack(model).blocks, model]]

    @staticmethod
    @abstractmethod
    def _find_stack(model: Any) -> Stack: ...

    @staticmethod
    @abstractmethod
    def _setting(model: Any, *names: str) -> Any: ...

    @staticmethod
    @abstractmethod
    def _stop_tokens(model: Any, tokenizer: Any) -> set[int]: ...

    @staticmethod
    @abstractmethod
    def _size(block: Any) -> int: ...

    @abstractmethod
    def _forward(self, tokens: Tokens, source: Array | None = None) -> Array:
        """The model's logits, with no cache, differentiable if `source` is."""

    @abstractmethod
    def computing(self, source: Array | None) -> AbstractContextManager[Any]:
        """The setting in which the model's modules run on `source`."""

    @abstractmethod
    def _diversion(self, module: Any, call: Callable[..., Any]) -> Any:
        """Something with the attributes of `module`, that runs `call`."""

    @abstractmethod
    def watching(self, block: Any, name: str, outputs: list[Any]) -> AbstractContextManager[Any]:
        """Collect what the block's child `name` returns."""

    @abstractmethod
    def as_residual(self, states: Array) -> Array:
        """`states` in the type of the residual."""

    @abstractmethod
    def as_states(self, states: Array) -> Array:
        """`states` as computed float32 values, on the model's first device."""


def _slices(count: int, most: int) -> list[slice]:
    step = max(most, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
