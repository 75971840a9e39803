"""How much of the time saved by deleting blocks outright a model keeps with a mesh in their place.

Three models share one set of weights: native, with the blocks taken out of its list, and attached.
Each round times all three in a random order, so that differences are paired. A whole call is noisy
beside two blocks, so in transformers only the stretch around them is timed: from the end of the
block before them to the end of the block after them.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...compiler import compile_mesh
from ...runtime import load
from ...surrogate.hosts import Host, Tokens, Window, host_of, load_host
from ...surrogate.patching import attach
from .model_files import ModelFiles
from .run import CHECKOUT, TINY, Figures, Parts, Run
from .shapes import random_mesh

CASES = {
    "transformers/float32/decode": (1, 100),
    "transformers/float32/prefill": (256, 12),
    "transformers/bfloat16/decode": (1, 100),
    "transformers/bfloat16/prefill": (256, 12),
    "mlx/float32/decode": (1, 18),
    "mlx/float32/prefill": (16, 8),
}
"""The tokens of a call, and the number of rounds."""
DECODE_PROMPT = 64


def parts(run: Run) -> Parts:
    cases = run.choose(CASES, quick={"transformers/float32/decode": (1, 4)})
    return {name: partial(measure, run, name, *sizes) for name, sizes in cases.items()}


def measure(run: Run, case: str, tokens: int, rounds: int) -> Figures:
    framework, dtype, _ = case.split("/")
    model, window = run.choose(("SmolLM2-135M", (14, 15)), quick=(TINY, (1, 1)))
    native = load_host(ModelFiles(run, model).source, framework, dtype=dtype)
    if run.quick:
        mesh = compile_mesh(random_mesh(native.width, "causal", 8))
    else:
        mesh = compile_mesh(CHECKOUT / "tests/data/causal.npz", CHECKOUT / "tests/data/inputs.npy")

    deleted = _twin(native)
    attached = _twin(native, lambda twin: attach(twin, load(mesh.data), blocks=window))
    timers = [_timer(host, window) for host in (native, deleted, attached)]
    _delete_blocks(deleted, window)

    random = np.random.default_rng(0)
    prompt = random.integers(native.vocabulary, size=(1, tokens))
    seconds = np.zeros((1 + rounds, len(timers)))
    for row in seconds:
        for which in random.permutation(len(timers)):
            row[which] = timers[which](prompt)
    seconds = seconds[1:]  # The first round only warms up.
    resampled = [_share_kept(sample) for sample in random.choice(seconds, (1000, rounds))]
    interval = np.percentile(resampled, [2.5, 97.5]).tolist()
    return {"tokens": tokens, "kept": _share_kept(seconds), "interval": interval}


def _share_kept(seconds: Any) -> float:
    native, deleted, attached = seconds.T
    return float(1 - np.median(attached - deleted) / np.median(native - deleted))


def _twin(native: Host, change: Callable[[Any], Any] = lambda model: model) -> Host:
    weights = native.model.parameters() if native.kind == "transformers" else ()
    model = copy.deepcopy(native.model, {id(weight): weight for weight in weights})
    return host_of(change(model), native.tokenizer, native.name)


def _delete_blocks(host: Host, window: Window) -> None:
    del host.blocks[window[0] : window[1] + 1]
    if host.kind == "transformers":  # Its KV cache has a layer for each block, found by number.
        host.model.config.num_hidden_layers = len(host.blocks)
        for index, block in enumerate(host.blocks):
            block.self_attn.layer_idx = index


def _timer(host: Host, window: Window) -> Callable[[Tokens], float]:
    """A function that gives the seconds of one call. A single token follows a short prompt."""
    if host.kind == "mlx":
        return partial(_seconds_in_mlx, host)
    stamps: list[float] = []
    for block in host.blocks[window[0] - 1], host.blocks[window[1] + 1]:
        block.register_forward_hook(lambda *_: stamps.append(time.perf_counter()))

    def seconds(prompt: Tokens) -> float:
        step = host.decoder()
        if prompt.size == 1:
            step(np.resize(prompt, (1, DECODE_PROMPT)))
        step(prompt)
        return stamps[-1] - stamps[-2]

    return seconds


def _seconds_in_mlx(host: Host, prompt: Tokens) -> float:
    """A single token is timed in mlx-lm's own loop, which builds one graph while another runs."""
    import mlx.core as mx
    from mlx_lm.generate import generate_step

    if prompt.size == 1:
        steps = generate_step(mx.array(prompt[0]), host.model, max_tokens=10)
        return float(np.median(np.diff([time.perf_counter() for _ in steps][1:-1])))
    step, start = host.decoder(), time.perf_counter()
    step(prompt)
    return time.perf_counter() - start
