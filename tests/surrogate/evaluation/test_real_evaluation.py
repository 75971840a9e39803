from pathlib import Path

import numpy as np
from hdcc.compiler import compile_mesh
from hdcc.compiler.prompts import SCORING
from hdcc.runtime import load
from hdcc.surrogate.hosts import load_host
from hdcc.surrogate.text.written import write

DATA = Path(__file__).parents[2] / "data"


def log_probabilities(host, tokens, program):
    """Native and patched, at the last 32 positions."""
    states = host.trajectory(tokens, [14, host.depth])
    patched = host.start(tokens).run(host.array(program(host.numpy(states[14]))), 16)
    scored = (final[:, 32:].reshape(-1, host.width) for final in (states[host.depth], patched))
    return [host.numpy(host.log_probabilities(final)).astype(np.float64) for final in scored]


def test_the_hosts_agree_to_within_the_noise_of_their_native_outputs():
    compiled = compile_mesh(DATA / "causal.npz", inputs=np.load(DATA / "inputs.npy"))
    program = load(compiled.data)
    hosts = [load_host(program.model, name) for name in ("transformers", "mlx")]
    passages = write(hosts[0], SCORING, 4, 64)
    native, patched = np.stack([log_probabilities(h, passages.tokens, program) for h in hosts], 1)
    noise = np.abs(native[0] - native[1]).max()
    kl = (np.exp(native) * (native - patched)).sum(-1).mean(-1)
    agreed = (native.argmax(-1) == patched.argmax(-1)).sum(-1)
    print(
        f"KL {kl}, agreed {agreed}, native noise {noise}, patched {np.ptp(patched, axis=0).max()}"
    )
    assert abs(kl[0] - kl[1]) <= noise < 1e-3
    assert abs(agreed[0] - agreed[1]) <= 1  # a near tie may fall either way
