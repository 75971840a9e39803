"""The host for transformers models, on torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ....compiler.graph.ops import Array
from ....runtime.errors import HdccError
from ..arrays import Tokens, Weights
from ..interface import SMALL_MODEL, STORED, Host
from ..refusals import not_causal
from .calling import Conversation
from .classes import auto_class
from .decoding import HALF_TYPES
from .generation import stop_tokens
from .offloading import placed
from .structure import find_stack, setting

OTHER_HEADS = ("score.", "classifier.", "qa_outputs.")


class TransformersHost(Host):
    kind = "transformers"
    libraries = ("torch", "transformers")
    xp = torch
    _find_stack = staticmethod(find_stack)
    _setting = staticmethod(setting)
    _stop_tokens = staticmethod(stop_tokens)

    def __init__(self, model: Any, tokenizer: Any, name: str | None, fast: bool = False) -> None:
        devices = (p.device for p in model.parameters() if not p.is_meta)
        self.device = next(devices, torch.device("cpu"))
        stored = model.get_input_embeddings().weight.dtype
        self._mixed = stored if fast and stored in HALF_TYPES else None
        """The type of the model's products, if that is narrower than the residual's."""
        super().__init__(model, tokenizer, name or model.name_or_path, fast)

    @classmethod
    def load(cls, name: str, dtype: str | None, fast: bool, trust_remote_code: bool) -> Self:
        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()
        trust: Any = {"trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        auto = auto_class(config, name, trust_remote_code)
        with torch.device("meta"):
            outline = auto.from_config(config, **trust)
        small = outline.num_parameters() <= SMALL_MODEL
        if fast:
            dtype = dtype or ("float32" if small and not _gains_by_bfloat16() else "bfloat16")
        dtype = dtype or ("float32" if small else STORED)

        def whole(**places: Any) -> Any:
            model, report = auto.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **trust, **places
            )
            heads = sorted(key for key in report["unexpected_keys"] if key.startswith(OTHER_HEADS))
            if heads and not config.architectures:
                raise not_causal(name, f"has the tensor {heads[0]}")
            if missing := sorted(report["missing_keys"]):
                raise HdccError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
            return model

        model = placed(whole, 4 * outline.num_parameters() if small else None)
        model.requires_grad_(False)
        if fast:
            _widen_residual(model)
        host = cls(model, transformers.AutoTokenizer.from_pretrained(name, **trust), name, fast)
        host._stored = cls._block_sizes(outline)
        return host

    def array(self, values: Any) -> Array:
        values = np.asarray(values)
        dtype = torch.float32 if values.dtype.kind == "f" else None
        return torch.tensor(values, dtype=dtype, device=self.device)

    def numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray((array.float() if array.is_floating_point() else array).numpy(force=True))

    def constant(self, array: Array) -> Array:
        return array.detach()

    def log_softmax(self, logits: Array) -> Array:
        return torch.log_softmax(logits, -1)

    def for_products(self, array: Array) -> Array:
        return array.bfloat16() if self._mixed == torch.bfloat16 else array

    def product(self, x: Array, y: Array) -> Array:
        return (self.for_products(x) @ self.for_products(y)).float()

    def realise(self, *arrays: Any) -> None:
        pass

    def logits(self, final: Array, vocabulary: Array | None = None) -> Array:
        head = self.model.get_output_embeddings()
        if vocabulary is None or type(head) is not torch.nn.Linear or "forward" in vars(head):
            return super().logits(final, vocabulary)
        bias = None if head.bias is None else head.bias[vocabulary]
        rows = partial(torch.nn.functional.linear, weight=head.weight[vocabulary], bias=bias)
        vars(head)["forward"] = rows
        try:
            return super().logits(final)
        finally:
            del head.forward

    def gradient(self, loss: Callable[[Weights], Array], weights: Weights) -> tuple[float, Weights]:
        leaves = {key: weight.detach().requires_grad_() for key, weight in weights.items()}
        with torch.enable_grad():
            value = loss(leaves)
            gradients = torch.autograd.grad(value, list(leaves.values()), materialize_grads=True)
        return float(value.detach()), dict(zip(leaves, gradients, strict=True))

    def decoder(self) -> Callable[[Tokens], NDArray[np.float32]]:
        conversation = Conversation(self.model)
        attending: Any = (
            _WideAttention if self._mixed and self.device.type == "cpu" else nullcontext
        )

        def step(tokens: Tokens) -> NDArray[np.float32]:
            with self.computing(None), attending():
                return self.numpy(conversation(self.array(tokens), last=True)[:, -1])

        return step

    def run_block(self, block: Any, states: Array, /, *args: Any, **kwargs: Any) -> Any:
        """An offloaded block runs again for its gradient. Otherwise the backward pass would hold
        on to the weights of every block, which is what did not fit.
        """
        if not (states.requires_grad and any(weight.is_meta for weight in block.parameters())):
            return block(states, *args, **kwargs)
        with set_checkpoint_early_stop(False):  # accelerate frees weights after a whole call
            return checkpoint(lambda x: block(x, *args, **kwargs), states, use_reentrant=False)

    @staticmethod
    def _size(block: Any) -> int:
        return sum(weight.nbytes for weight in block.parameters())

    def _forward(self, tokens: Tokens, source: Array | None = None) -> Array:
        ids = self.array(tokens)
        with self.computing(source):
            return self.model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits

    @contextmanager
    def computing(self, source: Array | None) -> Iterator[None]:
        with (
            torch.set_grad_enabled(source is not None and source.requires_grad),
            torch.autocast(self.device.type, self._mixed, enabled=bool(self._mixed)),
        ):
            yield

    def _diversion(self, module: Any, call: Callable[..., Any]) -> Any:
        return _Diversion(module, call)

    def watching(self, block: Any, name: str, outputs: list[Any]) -> AbstractContextManager[Any]:
        child: torch.nn.Module = getattr(block, name)
        return child.register_forward_hook(lambda _, inputs, output: outputs.append(output))

    def as_residual(self, states: Array) -> Array:
        return states.to(self._residual)

    def as_states(self, states: Array) -> Array:
        return states.to(self.device, torch.float32)


class _Diversion(torch.nn.Module):
    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_module=module, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _WideAttention(torch.overrides.TorchFunctionMode):
    """On a CPU, one token's attention takes five times as long in bfloat16 as in float32."""

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is not torch.nn.functional.scaled_dot_product_attention:
            return call(*args, **kwargs or {})
        options = {key: _widened(value) for key, value in (kwargs or {}).items()}
        with torch.autocast("cpu", enabled=False):
            query, *others = map(_widened, args)
            plain = options.get("attn_mask") is None and not options.get("is_causal")
            if len(others) == 2 and query.shape[2] == 1 and plain:
                return _attend_once(query, others[0], others[1], options.get("scale"))
            return call(query, *others, **options)


def _attend_once(query: Any, keys: Any, values: Any, scale: float | None) -> Any:
    """For one token, two plain products beat torch's fused kernel by a third. The heads that share
    keys stand in for tokens, so the keys are read only once.
    """
    size = query.shape[3]
    scores = query.reshape(*keys.shape[:2], -1, size) @ keys.mT
    weights = (scores * (size**-0.5 if scale is None else scale)).softmax(-1)
    return (weights @ values).reshape(*query.shape[:3], -1)


def _widened(value: Any) -> Any:
    return value.float() if getattr(value, "dtype", None) in HALF_TYPES else value


def _gains_by_bfloat16() -> bool:
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()


def _widen_residual(model: Any) -> None:
    """Keep the embeddings' output and the norms in float32; autocast narrows the products."""
    for weight in model.parameters():
        if weight.ndim == 1 and not weight.is_meta:
            weight.data = weight.data.float()
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: output.float())
