"""One call at a time for each stream, in a way that no interruption can leave locked.

Python raises KeyboardInterrupt only after a call or at the end of a loop's round. So a permit is
taken by a statement that calls nothing, and given back by the first call of a `finally`. A lock's
`acquire`, or a context manager written in Python, would each leave a gap.
"""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import TypeVar

from .errors import HdccError

Permit = list[None]
"""It has one item while its stream is free, and none while a call has the stream."""
Result = TypeVar("Result")

IN_USE = "this stream is already in use: give each thread, and each sequence, its own"


def holding(permits: Iterable[Permit], work: Callable[[], Result]) -> Result:
    taken: list[Permit] = []
    give_back = map(list.append, taken, repeat(None))
    try:
        for permit in permits:
            try:
                del permit[0]
            except IndexError:
                raise HdccError(IN_USE) from None
            taken.append(permit)
        return work()
    finally:
        list(give_back)
