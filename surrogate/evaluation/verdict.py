"""What an evaluation concludes: the gate, and every slice that fares worse than it suggests."""

from collections.abc import Mapping
from typing import Any

from .protocol import Protocol

KL_NOISE = 1e-6
"""Two KLs that are closer than this differ only by the rounding of float32."""


def judge_gate(protocol: Protocol, joint: Mapping[str, Any]) -> dict[str, Any]:
    met = {
        "kl_met": joint["kl"] <= protocol.gate_kl,
        "agreement_met": joint["agreement"] >= protocol.gate_agreement,
    }
    limits = {"kl": protocol.gate_kl, "agreement": protocol.gate_agreement}
    return limits | met | {"passed": all(met.values())}


def judge_slices(protocol: Protocol, slices: Mapping[str, Any]) -> dict[str, list[str]]:
    """The keys of the slices that are worse than skipping, and of those above the gate's KL.

    The worst come first.
    """
    kl = {key: one["rows"]["joint"]["kl"] for key, one in slices.items()}
    excess = {key: one["minus_skip"]["kl"] for key, one in slices.items() if "minus_skip" in one}

    def above(values: Mapping[str, float], limit: float) -> list[str]:
        return sorted((key for key in values if values[key] > limit), key=lambda key: -values[key])

    return {
        "worse_than_skipping": above(excess, KL_NOISE),
        "above_gate": above(kl, protocol.gate_kl),
    }
