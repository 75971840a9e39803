"""Sizes as people write them."""

import re
from decimal import Decimal

from ...runtime.errors import HdccError

UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*([a-z]*)\s*", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them, or of kB, MB or GB as powers of ten."""
    found = SIZE.fullmatch(str(size))
    unit = found and UNITS.get(found[2].lower())
    if not found or not unit or (count := int(Decimal(found[1]) * unit)) < 1:
        raise HdccError(
            f"--size is a number of bytes, or of kB, MB or GB as in 70MB, not {size!r:.40}"
        )
    return count


def in_megabytes(size: int) -> str:
    """Rounded up, so that it is itself a size that is enough."""
    return f"{-(-size // 10**5) / 10:,.1f} MB" if size >= 10**6 else f"{size:,} bytes"
