"""What the model's output is sensitive to: a probe of its logits, and the neurons that matter.

Near the floating model, KL is half the squared error under the Fisher information.
"""

import numpy as np
from numpy.typing import NDArray

from ..graph.ops import Array, Singles


def fisher_probe(logits: Singles, random: np.random.Generator) -> tuple[Array, Array]:
    """A random gradient of one token's logits, whose covariance is the Fisher information of their
    distribution; and that information's diagonal.

    Random signs times `sqrt(p)` have the covariance of a sampled label, without its heavy tail.
    """
    roots = np.exp(np.maximum((logits - logits.max()) / 2, -20))
    roots /= np.sqrt(roots @ roots)
    bits = np.unpackbits(
        np.frombuffer(random.bytes(len(roots) // 8 + 1), np.uint8), count=len(roots)
    )
    signed, shares = roots * (2 * bits.astype(np.float32) - 1), roots * roots
    return signed - shares * signed.sum(), np.maximum(shares * (1 - shares), 0)


def by_saliency(curvatures: Array, weights: Array | None = None) -> NDArray[np.intp]:
    """Neurons in the order of what dropping each would cost, the costliest first.

    That cost is the loss's curvature along a neuron, times the squared norm of its row of output
    `weights`, as in Optimal Brain Damage. Leave those out if the curvatures include them.
    """
    costs = curvatures if weights is None else curvatures * np.square(weights).sum(1)
    return np.argsort(costs, kind="stable")[::-1]
