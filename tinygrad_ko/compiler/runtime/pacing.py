"""Decides, from the clock, whether a program's tasks are shared among threads or run alone.

Sharing loses when other processes hold the cores, and for small steps when the cores have no cache
in common; both can change while a program runs. The tasks are the same either way,
and so is every bit of the result.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

#: Seconds of work between reviews: for the way that was faster, and for a try of the other.
_STAY, _TRY = 0.1, 0.003
#: Long calls are first tried alone only after this many, which makes the try a small cost.
_CALLS_BEFORE_TRYING = 16


class Pacer:
    __slots__ = ("_calls", "_means", "_run", "_share", "_shared", "_spent", "_window")

    def __init__(self, run: Callable[[Any], int], share: Callable[[bool], None]) -> None:
        self._run, self._share = run, share
        self._means = {True: 0.0, False: 0.0}
        self._begin(True, _STAY)

    def _begin(self, shared: bool, window: float) -> None:
        self._shared, self._window, self._spent = shared, window, 0.0
        self._calls = -1  # the first finds sleeping threads and cold caches, and does not count
        self._share(shared)

    def run(self, call: Any) -> int:
        start = perf_counter()
        alarm = self._run(call)
        self.count(perf_counter() - start)
        return alarm

    def count(self, seconds: float) -> None:
        """Take note of a call that lasted `seconds`."""
        self._calls += 1
        if self._calls:
            self._spent += seconds
            if self._spent > self._window:
                self._review()

    def _review(self) -> None:
        means, shared = self._means, self._shared
        means[shared] = self._spent / self._calls
        if shared and not means[False]:
            if self._calls >= _CALLS_BEFORE_TRYING:
                self._begin(False, _TRY)
        elif shared or self._window == _TRY:
            self._begin(means[True] < means[False], _STAY)
        else:
            self._begin(True, _TRY)
