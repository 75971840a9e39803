"""What a host does, and all of it that is the same in every framework.

The model's own forward pass makes the embeddings, masks and rotations: it runs once with stand-ins
for the blocks, which record their arguments. After that any block can be called on any states.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from ...compiler.graph.ops import Array
from ...runtime.errors import HdccError
from .structure import find_stack

Window = tuple[int, int]
"""A first and a last block, from 0, inclusive."""
Tokens = NDArray[np.int64]
Weights = dict[str, Array]

SMALL_MODEL = 2_000_000_000
"""Up to this many parameters, a model runs in float32 by default."""
STORED = "auto"
"""As a dtype: whatever the checkpoint has."""
LOGITS_AT_ONCE = 1 << 22
STATES_AT_ONCE = 1 << 20
MLP_OUTPUTS = ("post_feedforward_layernorm", "mlp", "feed_forward", "block_sparse_moe", "ffn")
NEURON_INPUTS = (
    "gate_proj up_proj",
    "w1 w3",
    "gate_up_proj",
    "up_proj",
    "c_fc",
    "fc1",
    "dense_h_to_4h",
)
"""The layers of an MLP that feed its activation, and what that multiplies."""


class Host(ABC):
    """A loaded model. States are the framework's float32 arrays, [passages, tokens, width]."""

    kind: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]
    _stored: Sequence[int] = ()
    """The checkpoint's bytes: of each block, and then of the whole model."""
    xp: Any
    """`torch` or `mlx.core`, for `ArrayOps`."""

    def __init__(self, model: Any, tokenizer: Any, name: str | None, fast: bool = False) -> None:
        self.model, self.tokenizer, self.fast = model, tokenizer, fast
        self.name = name or type(model).__name__
        self.blocks = find_stack(model).blocks
        self.depth = len(self.blocks)
        self.context: int | None = self._setting("max_position_embeddings", "n_positions")
        opening = tokenizer.encode("a")[0]
        self.bos: int | None = opening if opening == tokenizer.bos_token_id else None
        """The token that starts every passage, where the model's tokenizer asks for one."""
        if self._setting("num_kv_shared_layers"):
            raise HdccError(f"blocks of {self.name} share keys and values, so none can run alone")
        model.eval()
        self._probe()

    @classmethod
    @abstractmethod
    def load(cls, name: str, dtype: str | None, fast: bool) -> Self: ...

    @abstractmethod
    def array(self, values: Any) -> Array:
        """NumPy values on the model's device: floats as float32, integers as they are."""

    @abstractmethod
    def numpy(self, array: Array) -> NDArray[Any]:
        """An array's values, with floats as float32. No gradient passes."""

    @abstractmethod
    def constant(self, array: Array) -> Array:
        """The same array, with no gradient."""

    @abstractmethod
    def log_softmax(self, logits: Array) -> Array: ...

    @abstractmethod
    def narrow(self, array: Array) -> Array:
        """The array in bfloat16 if fast mode takes its products so, and otherwise as it is."""

    @abstractmethod
    def product(self, x: Array, y: Array) -> Array:
        """`narrow(x) @ narrow(y)`, as float32."""

    @abstractmethod
    def realise(self, *arrays: Any) -> None:
        """Compute these arrays, or collections of them, now, if the framework is lazy."""

    @abstractmethod
    def gradient(self, loss: Callable[[Weights], Array], weights: Weights) -> tuple[float, Weights]:
        """The value of a scalar `loss(weights)`, and its gradient for each weight."""

    @abstractmethod
    def decoder(self) -> Callable[[Tokens], NDArray[np.float32]]:
        """A fresh cached conversation: give it the next tokens, and get the last one's logits."""

    def encode(self, text: str) -> list[int]:
        """The tokens of `text`, with no BOS even if the text spells one."""
        tokens = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [token for token in tokens if token != self.bos]

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "revision": _revision(self.name),
            "host": self.kind,
            "dtype": self.dtype,
            "fast": self.fast,
            "blocks": self.depth,
            "width": self.width,
            "context": self.context,
            "bos": self.bos,
            "libraries": {name: version(name) for name in self.libraries},
        }

    def block_bytes(self, index: int) -> int:
        """The size of a block's weights, not counting any widening since the checkpoint."""
        loaded = self._size(self.blocks[index])
        return min(loaded, self._stored[index]) if self._stored else loaded

    def weight_bytes(self) -> int:
        """The same for the whole model."""
        return min([self._size(self.model), *self._stored[-1:]])

    def running(self) -> AbstractContextManager[Any]:
        """The setting in which to call `model` itself, as one loaded with `fast` needs."""
        return self._computing(None)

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

    def start(self, tokens: Tokens) -> "Pass":
        """Prepare unpadded passages, [passages, tokens]. No block runs yet."""
        calls: list[_Call] = []

        def record(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(_Call(args, kwargs))
            if index == self.depth - 1:
                raise _Reached
            return self._as_output(index, args[0])

        with self._intercepting(record), suppress(_Reached):
            self._forward(tokens)
        return Pass(self, calls)

    def trajectory(self, tokens: Tokens, places: Collection[int]) -> dict[int, Array]:
        """The inputs of these blocks in the model's own forward pass.

        At `depth` are the final states: the last block's output, before the final norm.
        """
        found = {}

        def watch(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            if index == 0 and 0 in places:
                found[0] = self._leave(args[0])
            output = block(*args, **kwargs)
            if index + 1 in places:
                found[index + 1] = self._leave(_states(output))
            if index + 1 >= max(places):
                raise _Reached
            return output

        with self._intercepting(watch), suppress(_Reached):
            self._forward(tokens)
        return found

    def final_states(self, tokens: Tokens) -> Array:
        return self.trajectory(tokens, [self.depth])[self.depth]

    @contextmanager
    def watching_mlp(self, index: int) -> Iterator[Callable[[], Array]]:
        """Gives a function that returns what the MLP of block `index` last added: [n, width]."""
        names = (name for name in MLP_OUTPUTS if index >= 0 and hasattr(self.blocks[index], name))
        if (name := next(names, None)) is None:
            raise HdccError(f"{self.name} has no MLP before block {index + 1}")
        outputs: list[Any] = []
        with self._watching(self.blocks[index], name, outputs):
            yield lambda: self._leave(_states(outputs[-1])).reshape(-1, self.width)

    def has_neurons(self, index: int) -> bool:
        return bool(self._neuron_inputs(index)[1])

    @contextmanager
    def watching_neurons(self, index: int) -> Iterator[Callable[[], list[Array]]]:
        """Gives a function that returns what last entered the activation of block `index`'s MLP,
        [n, neurons]; and if the MLP is gated, what that multiplied.
        """
        mlp, names = self._neuron_inputs(index)
        outputs: dict[str, list[Any]] = {name: [] for name in names}

        def taken() -> list[Array]:
            found = [self._leave(each.pop()) for each in outputs.values()]
            if names == ["gate_up_proj"]:
                half = found[0].shape[-1] // 2
                found = [found[0][..., :half], found[0][..., half:]]
            return [rows.reshape(-1, rows.shape[-1]) for rows in found]

        with ExitStack() as stack:
            for name in names:
                stack.enter_context(self._watching(mlp, name, outputs[name]))
            yield taken

    def logits(self, final: Array, vocabulary: Array | None = None) -> Array:
        """The model's own final norm and head, on the last block's output: [n, width] to [n, V].

        `vocabulary`, an array of token ids, asks for those columns alone.
        """
        column = self._enter(final[:, None])

        def supply(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self._as_output(index, column)

        with self._intercepting(supply):
            logits = self._forward(np.zeros((len(final), 1), np.int64), column)[:, 0]
        return self._leave(logits if vocabulary is None else logits[:, vocabulary])

    def log_probabilities(self, final: Array) -> Array:
        return self.log_softmax(self.logits(final))

    def divergence(self, native: Array, candidate: Array) -> Array:
        """KL(native, candidate) at each position, from log-probabilities."""
        return (self.xp.exp(native) * (native - candidate)).sum(-1)

    def kl(self, native: Array, final: Array) -> Array:
        """Mean KL between two sets of final states, for use in a loss.

        Only one chunk of logits exists at a time: each is differentiated on the spot.
        """
        native, final = native.reshape(-1, self.width), final.reshape(-1, self.width)

        def chunk_loss(target: Array, chunk: Weights) -> Array:
            return self.divergence(target, self.log_probabilities(chunk["states"])).sum()

        fixed = self.constant(final)
        total, slopes = 0.0, []
        for rows in self.chunks(len(final)):
            loss = partial(chunk_loss, self.log_probabilities(self.constant(native[rows])))
            value, slope = self.gradient(loss, {"states": fixed[rows]})
            total += value
            slopes.append(self.constant(slope["states"]))
        return (total + ((final - fixed) * self.xp.concatenate(slopes)).sum()) / len(final)

    def _probe(self) -> None:
        """Learn how blocks return their states, and check that they form a plain chain."""
        inputs, outputs = [], []

        def watch(index: int, block: Any, /, *args: Any, **kwargs: Any) -> Any:
            inputs.append(args[0] if args else None)
            outputs.append(block(*args, **kwargs))
            return outputs[-1]

        with self._intercepting(watch):
            self.vocabulary: int = self._forward(np.zeros((1, 2), np.int64)).shape[-1]
        chained = all(x is _states(y) for x, y in zip(inputs[1:], outputs, strict=False))
        if len(outputs) != self.depth or inputs[0] is None or inputs[0].ndim != 3 or not chained:
            raise HdccError(f"the blocks of {self.name} do not pass one residual straight along")
        self._extras = [y[1:] if isinstance(y, tuple) else None for y in outputs]
        self._residual = self.xp.float32 if self.fast else inputs[0].dtype
        self.width: int = inputs[0].shape[-1]
        self.dtype = str(self._residual).rpartition(".")[2]

    def _neuron_inputs(self, index: int) -> tuple[Any, list[str]]:
        block = self.blocks[index]
        for owner in [*(getattr(block, name, None) for name in MLP_OUTPUTS), block]:
            for names in map(str.split, NEURON_INPUTS):
                if all(callable(getattr(owner, name, None)) for name in names):
                    return owner, names
        return block, []

    def _as_output(self, index: int, states: Array) -> Any:
        extras = self._extras[index]
        return states if extras is None else (states, *extras)

    @contextmanager
    def _intercepting(self, call: Callable[..., Any]) -> Iterator[None]:
        """Send every call of a block to `call(index, block, ...)`."""
        originals = list(self.blocks)
        try:
            for index, block in enumerate(originals):
                self.blocks[index] = self._stand_in(block, partial(call, index, block))
            yield
        finally:
            for index, block in enumerate(originals):
                self.blocks[index] = block

    def _run_block(self, block: Any, states: Array, /, *args: Any, **kwargs: Any) -> Any:
        return block(states, *args, **kwargs)

    @classmethod
    def _block_sizes(cls, model: Any) -> list[int]:
        return [cls._size(block) for block in [*find_stack(model).blocks, model]]

    @staticmethod
    @abstractmethod
    def _size(block: Any) -> int: ...

    @abstractmethod
    def _setting(self, *names: str) -> Any:
        """The first of these that the text model's configuration has, or None."""

    @abstractmethod
    def _forward(self, tokens: Tokens, source: Array | None = None) -> Array:
        """The model's logits, with no cache, differentiable if `source` is."""

    @abstractmethod
    def _computing(self, source: Array | None) -> AbstractContextManager[Any]:
        """The setting in which the model's modules run on `source`."""

    @abstractmethod
    def _stand_in(self, module: Any, call: Callable[..., Any]) -> Any:
        """Something with the attributes of `module`, that runs `call`."""

    @abstractmethod
    def _watching(self, block: Any, name: str, outputs: list[Any]) -> AbstractContextManager[Any]:
        """Collect what the block's child `name` returns."""

    @abstractmethod
    def _enter(self, states: Array) -> Array:
        """`states` in the type of the residual."""

    @abstractmethod
    def _leave(self, states: Array) -> Array:
        """`states` as computed float32 values, on the model's first device."""


@dataclass(frozen=True)
class Capture:
    x: Array
    y: Array
    mlp: Array | None
    """What the MLP of the block before the window added to the residual, if asked for."""


class Pass:
    """One batch of passages, ready to go through any blocks from any states."""

    def __init__(self, host: Host, calls: list["_Call"]) -> None:
        self.host, self._calls = host, calls
        self.embedded = host._leave(calls[0].args[0])
        """The input of block 0."""

    def run(self, states: Array, start: int = 0, stop: int | None = None) -> Array:
        """Take the input of block `start` to the input of block `stop`, or to the final states."""
        host = self.host
        with host._computing(states):
            states = host._enter(states)
            for index in range(host.depth)[start:stop]:
                block, call = host.blocks[index], self._calls[index]
                states = _states(host._run_block(block, states, *call.args[1:], **call.kwargs))
            return host._leave(states)

    def run_with_mlp(self, states: Array, start: int, stop: int) -> tuple[Array, Array]:
        """`run`, and what the MLP of block `stop - 1` added."""
        with self.host.watching_mlp(stop - 1) as added:
            states = self.run(states, start, stop)
        return states, added().reshape(states.shape)

    def capture(self, window: Window, mlp: bool = False) -> Capture:
        """The native input and output of a window."""
        self.host.check_window(window)
        first, last = window
        if mlp:
            x, added = self.run_with_mlp(self.embedded, 0, first)
        else:
            x, added = self.run(self.embedded, 0, first), None
        return Capture(x, self.run(x, first, last + 1), added)

    def replaced(
        self, states: Array, start: int, replacements: Mapping[Window, Callable[[Array], Array]]
    ) -> Array:
        """The final states from the input of block `start`, with a function for each window."""
        for first, last in sorted(replacements):
            states = replacements[first, last](self.run(states, start, first))
            start = last + 1
        return self.run(states, start)


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Reached(Exception):
    """Ends a forward pass once it has given what was wanted."""


def _revision(name: str) -> str | None:
    """The commit of a model that came from the Hugging Face Hub."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not the name of a repository
        found = None if Path(name).exists() else try_to_load_from_cache(name, "config.json")
        if isinstance(found, str):
            return Path(found).parent.name
    return None


def _states(output: Any) -> Array:
    return output[0] if isinstance(output, tuple) else output


def _slices(count: int, most: int) -> list[slice]:
    step = max(most, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
