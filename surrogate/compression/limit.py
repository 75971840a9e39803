"""The most blocks that stay within a KL limit, found with few of the costly builds."""

from collections.abc import Callable

USUAL_GAIN = 0.7
"""A finished set's KL over that of its quick fits, until a build has measured it."""
HOPELESS = 1.2
"""One more block is not built if it is expected to pass the limit by this factor."""


def most_within(
    limit: float, depth: int, quick_kl: Callable[[int], float], built_kl: Callable[[int], float]
) -> int:
    """The largest count whose `built_kl` was within the limit, or 0. KL rises with the count."""
    within, beyond, gain = 0, depth + 1, USUAL_GAIN
    while (count := within + 1) < beyond:
        if within and gain * quick_kl(count) > HOPELESS * limit:
            break
        while count + 1 < beyond and gain * quick_kl(count + 1) <= limit:
            count += 1
        kl = built_kl(count)
        within, beyond = (count, beyond) if kl <= limit else (within, count)
        gain = kl / quick_kl(count) if quick_kl(count) > 0 else gain
    return within
