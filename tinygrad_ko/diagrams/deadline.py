"""The time limit of a drawing, and the error for a picture that cannot be made."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_LONGEST_WAIT = 1e6  # seconds; more overflows the timers of some systems
#: When the time is up, and how many seconds were allowed.
_limit = ContextVar("limit", default=(math.inf, math.inf))


class RenderError(RuntimeError):
    """Graphviz is missing, has failed, or has run out of time."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Allow the block `seconds`, or what is left of an outer limit."""
    token = _limit.set(min(_limit.get(), (time.monotonic() + seconds, seconds)))
    try:
        yield
    finally:
        _limit.reset(token)


def seconds_left() -> float:
    """The time that remains. It raises if there is none, so every long loop calls it."""
    if (left := _limit.get()[0] - time.monotonic()) <= 0:
        raise RenderError(
            f"The layout took more than {_limit.get()[1]:g} s. "
            "Lower max_nodes or depth, or raise timeout."
        )
    return min(left, _LONGEST_WAIT)
