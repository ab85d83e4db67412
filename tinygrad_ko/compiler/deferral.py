"""Decides whether a call that has no code yet is worth compiling, by counts and never by a clock.

A function's first kinds of call are compiled at once. After those, a kind waits until it has run
eagerly for about as long as compiling it would take. So compiling never costs much more than the
calls that came before it, however the shapes vary.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from tinygrad_ko.program.ir import Program

#: Estimates, in seconds, of compiling and of running eagerly. Only their ratios matter much.
_COMPILING, _COMPILING_AN_OP = 0.02, 0.002
_RUNNING_AN_OP, _RUNNING_A_BYTE = 2e-5, 1e-9
#: Kinds of call that are compiled at once: always, and while all have cost less than `_ALLOWANCE`.
_ALWAYS_AT_ONCE, _MOST_AT_ONCE, _ALLOWANCE = 2, 8, 1.0
#: The same, for the variants of one kind, which differ in Python's values or in the path taken.
_ALWAYS_RETRACED, _MOST_RETRACED = 8, 32
_LONGEST_WAIT = 64
#: A function that trains more tiny Tensors than this first waits for so many calls.
MOST_TINY_TENSORS, _WAIT_FOR_TINY_TENSORS = 1000, 200
_REMEMBERED_KINDS = 4096


@dataclass
class Kind:
    """The history of the calls whose arguments have the same structure, shapes and dtypes."""

    compilations: int = 0
    #: How many more calls run eagerly, and why.
    wait: int = 0
    reason: str = ""
    waits: int = 0  # how often it has begun to wait
    has_waited: bool = False  # since it was last compiled
    gives_arrays: bool | None = None

    def begin_waiting(self, calls: int, reason: str) -> None:
        """Each wait is twice as long as the one before it, so hopeless tries become rare."""
        self.wait, self.reason, self.has_waited = calls << self.waits, reason, True
        self.waits += 1

    def wait_for_tiny_tensors(self) -> None:
        self.begin_waiting(
            _WAIT_FOR_TINY_TENSORS,
            f"it trains over {MOST_TINY_TENSORS:,} tiny Tensors, which are slow to compile",
        )


class Deferral:
    """What one function has compiled, and what it has put off."""

    def __init__(self) -> None:
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()
        self._compiled_kinds = 0
        self._spent = self._compiling = self._running = 0.0  # the last two for the latest Program

    def kind(self, signature: Hashable) -> Kind:
        kind = self._kinds.setdefault(signature, Kind())
        self._kinds.move_to_end(signature)
        if len(self._kinds) > _REMEMBERED_KINDS:
            self._kinds.popitem(last=False)
        return kind

    def consider(self, kind: Kind) -> None:
        """Have `kind` wait, unless it has done so already or may be compiled at once."""
        if kind.has_waited:
            return
        if kind.compilations:
            count, always, most = kind.compilations, _ALWAYS_RETRACED, _MOST_RETRACED
            reason = "the Python values that it reads, or the paths that it takes, keep changing"
        else:
            count, always, most = self._compiled_kinds, _ALWAYS_AT_ONCE, _MOST_AT_ONCE
            reason = "its shapes vary, and these have not come often enough for compiling to pay"
        if count >= always and (count >= most or self._spent + self._compiling > _ALLOWANCE):
            kind.begin_waiting(min(round(self._compiling / self._running), _LONGEST_WAIT), reason)

    def note_compiled(self, kind: Kind, program: Program) -> None:
        equations = program.primitives()
        computed = [e for e in equations if e.op.write_back is None]  # not the views
        self._running = _RUNNING_AN_OP * (len(program.equations) + 1)
        self._running += _RUNNING_A_BYTE * sum(x.nbytes for e in computed for x in e.results)
        self._compiling = _COMPILING + _COMPILING_AN_OP * len(equations)
        self._spent += self._compiling
        self._compiled_kinds += not kind.compilations
        kind.compilations += 1
        kind.has_waited = False
