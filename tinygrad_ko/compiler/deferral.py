"""Decides whether a call that has no code yet is worth compiling, by counts and never by a clock.

A function's first call is compiled at once, and so are later ones while that costs little, or a
small share of what compiled code has saved. Otherwise a kind of call waits until it has run eagerly
for about as long as compiling it would take. So however the shapes vary, compiling never costs much
more than the calls that came before it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from tinygrad_ko.program.ir import Program

#: Estimates, in seconds, of compiling and of running eagerly. Only their ratios matter much.
_COMPILING, _COMPILING_AN_OP = 0.01, 0.0008
_RUNNING_AN_OP, _RUNNING_A_BYTE = 2e-5, 5e-10
#: What may go into compiling before it has saved anything, and the share of the savings after.
_ALLOWANCE, _SHARE_OF_SAVINGS = 0.3, 0.1
#: The allowance covers at most so many kinds of call.
_MOST_KINDS_ON_ALLOWANCE = 8
#: The variants that a kind gets in any case, as for `model.eval()` or for both sides of an `if`.
_FREE_VARIANTS = 4
_LONGEST_WAIT = 64
#: A function that trains more tiny Tensors than this first waits for so many calls.
MOST_TINY_TENSORS, _WAIT_FOR_TINY_TENSORS = 1000, 200
_REMEMBERED_KINDS = 4096
_CHANGING_VALUES = "the Python values that it reads, or the paths that it takes, keep changing"
_CHANGING_SHAPES = "its shapes vary, and these have not come often enough for compiling to pay"


@dataclass
class Kind:
    """The history of the calls whose arguments have the same structure, shapes and dtypes."""

    compilations: int = 0
    #: How many more calls run eagerly, and why.
    wait: int = 0
    reason: str = ""
    waits_begun: int = 0
    has_waited: bool = False  # since it was last compiled
    is_deferred: bool = False  # whether it waits by choice, and not because compiling failed
    #: Whether results are ndarrays, as no Tensor is involved. None until a call has shown it.
    gives_arrays: bool | None = None

    def begin_waiting(self, calls: int, reason: str) -> None:
        """Each wait is twice as long as the one before it, so hopeless tries become rare."""
        self.wait, self.reason = calls << self.waits_begun, reason
        self.waits_begun += 1
        self.has_waited = self.is_deferred = True

    def retry_later(self, reason: str, may_wait: bool) -> None:
        """What kept a call from compiling, such as a message printed once, may not recur."""
        self.begin_waiting(int(may_wait), reason)
        self.is_deferred = False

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
        self._spent = 0.0
        #: The estimates for the Program that was compiled last.
        self._compiling = self._running = 0.0

    def kind(self, signature: Hashable) -> Kind:
        kind = self._kinds.setdefault(signature, Kind())
        self._kinds.move_to_end(signature)
        if len(self._kinds) > _REMEMBERED_KINDS:
            self._kinds.popitem(last=False)
        return kind

    def consider(self, kind: Kind, compiled_calls: int) -> None:
        """Have `kind` wait, unless it has done so already or may be compiled at once."""
        if kind.has_waited or not self._compiled_kinds or 0 < kind.compilations < _FREE_VARIANTS:
            return
        if not kind.compilations and self._compiled_kinds == 1 and compiled_calls > 1:
            return  # the first kind came again, so this is likely a last batch or an evaluation
        budget = _SHARE_OF_SAVINGS * compiled_calls * self._running
        if kind.compilations or self._compiled_kinds < _MOST_KINDS_ON_ALLOWANCE:
            budget += _ALLOWANCE
        if self._spent + self._compiling > budget:
            calls = min(round(self._compiling / self._running), _LONGEST_WAIT)
            kind.begin_waiting(calls, _CHANGING_VALUES if kind.compilations else _CHANGING_SHAPES)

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
