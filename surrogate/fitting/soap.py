"""One-sided SOAP: AdamW in the eigenbasis of each matrix's recent gradients, on NumPy arrays."""

from typing import Any

import numpy as np

from ...compiler.graph.ops import Singles
from .descent import AdamState, advance

FADING = 0.95
STEPS_BETWEEN_BASES = 20


class _OnNumPy:
    xp: Any = np

    def numpy(self, array: Any) -> Any:
        return array

    def realise(self, *arrays: Any) -> None:
        pass


class Soap:
    """A matrix is kept in its basis, which is for the shorter of its two sides."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self._tall = {key for key, w in weights.items() if len(w) > w.shape[-1]}
        latent = {key: self._lying(key, w) for key, w in weights.items()}
        zeros = {key: np.zeros_like(w) for key, w in latent.items()}
        self._state = AdamState(latent, zeros, dict(zeros), {})
        sides = {key: len(w) for key, w in latent.items() if w.ndim == 2}
        self._bases = {key: np.eye(side, dtype=np.float32) for key, side in sides.items()}
        self._moments = {key: 0 * basis for key, basis in self._bases.items()}

    def advance(self, gradients: dict[str, Singles], rate: float) -> dict[str, Singles]:
        """Takes one step, and gives the new weights."""
        state, turned = self._state, {key: self._lying(key, g) for key, g in gradients.items()}
        for key, moments in self._moments.items():
            moments *= FADING
            moments += turned[key] @ turned[key].T
            if state.step % STEPS_BETWEEN_BASES == 0 or state.step in (1, 4):
                self._change_basis(key, np.linalg.eigh(moments)[1])
            turned[key] = self._bases[key].T @ turned[key]
        advance(_OnNumPy(), state, turned, rate)
        matrices = {key: basis @ state.latent[key] for key, basis in self._bases.items()}
        return state.latent | {key: self._lying(key, w) for key, w in matrices.items()}

    def _change_basis(self, key: str, basis: Singles) -> None:
        change, self._bases[key], state = basis.T @ self._bases[key], basis, self._state
        state.latent[key], state.mean[key] = change @ state.latent[key], change @ state.mean[key]
        state.square[key] = change**2 @ state.square[key]

    def _lying(self, key: str, array: Singles) -> Singles:
        return array.T if key in self._tall else array
