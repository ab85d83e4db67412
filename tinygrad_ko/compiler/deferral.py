"""Decides whether a call that has no code yet is worth compiling, by counts and never by a clock.

A function's first call is compiled at once, and so are later ones while that costs little, or a
small share of what compiled code has saved. Otherwise a kind of call waits until it has run eagerly
for about as long as compiling it would take. So however the shapes vary, compiling never costs much
more than the calls that came before it. Where lengths vary, a kind is a whole bucket of them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from tinygrad_ko.compiler.padding.buckets import Bucket, Place, Shapes
from tinygrad_ko.compiler.padding.families import Family
from tinygrad_ko.compiler.runtime.executable import Plan

Item = TypeVar("Item")

#: Estimates, in seconds, of compiling and of running eagerly. Only their ratios matter much.
_COMPILING, _COMPILING_AN_OP = 0.01, 0.0008
_RUNNING_AN_OP, _RUNNING_A_BYTE = 1e-5, 2e-10
_COMPILED_CALL, _COMPILED_CYCLE = 2e-5, 2.5e-10
#: What may go into compiling before it has saved anything, and the share of the savings after.
_ALLOWANCE, _SHARE_OF_SAVINGS = 0.3, 0.1
#: The allowance covers at most so many kinds of call.
_MOST_KINDS_ON_ALLOWANCE = 8
#: The variants that a kind gets in any case, as for `model.eval()` or for both sides of an `if`.
_FREE_VARIANTS = 4
_LONGEST_WAIT = 64
#: So many buckets are compiled at once, if they would otherwise wait for more than so many calls.
_FREE_BUCKETS, _SHORT_WAIT = 6, 16
#: A function that trains more tiny Tensors than this first waits for so many calls.
MOST_TINY_TENSORS, _WAIT_FOR_TINY_TENSORS = 1000, 200
_REMEMBERED_KINDS = 4096
_CHANGING_VALUES = "the Python values that it reads, or the paths that it takes, keep changing"
_CHANGING_SHAPES = "its shapes vary, and these have not come often enough for compiling to pay"


@dataclass
class Kind:
    """The history of the calls whose arguments have the same structure, shapes and dtypes."""

    family: Family
    #: In the place of their shapes, where one padded Program serves many.
    bucket: Bucket | None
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

    def __init__(self, defers: bool, pad: Mapping[Place, int] | None) -> None:
        self._pad = {} if pad is None and not defers else pad
        self._families: OrderedDict[Hashable, Family] = OrderedDict()
        self._kinds: OrderedDict[Hashable, Kind] = OrderedDict()
        self._compiled_kinds = self._compiled_buckets = 0
        self._spent = 0.0
        #: The estimates for the Program that was compiled last.
        self._compiling = self._running = 0.0

    def kind(self, form: Hashable, shapes: Shapes, compiled_calls: int) -> Kind:
        """That of a call. `form` is all that tells kinds apart, but for the shapes."""
        family = _remembered(self._families, form, Family(self._pad))
        exact = self._kinds.get((form, shapes))
        bucket = None if exact and exact.compilations else family.bucket(shapes, compiled_calls > 1)
        kind = _remembered(self._kinds, (form, bucket or shapes), Kind(family, bucket))
        kind.has_waited |= shapes in family.frequent and not kind.compilations
        return kind

    def consider(self, kind: Kind, compiled_calls: int) -> None:
        """Have `kind` wait, unless it has done so already or may be compiled at once."""
        if kind.has_waited or not self._compiled_kinds or 0 < kind.compilations < _FREE_VARIANTS:
            return
        is_quick = self._compiling > _SHORT_WAIT * self._running
        if (
            kind.bucket
            and not kind.compilations
            and is_quick
            and self._compiled_buckets < _FREE_BUCKETS
        ):
            return
        if not kind.compilations and self._compiled_kinds == 1 and compiled_calls > 1:
            return  # the first kind came again, so this is likely a last batch or an evaluation
        budget = _SHARE_OF_SAVINGS * compiled_calls * self._running
        if kind.compilations or self._compiled_kinds < _MOST_KINDS_ON_ALLOWANCE:
            budget += _ALLOWANCE
        if self._spent + self._compiling > budget:
            calls = min(round(self._compiling / self._running), _LONGEST_WAIT)
            reason = _CHANGING_VALUES if kind.compilations else _CHANGING_SHAPES
            if kind.family.refusal and not (kind.compilations or kind.bucket):
                reason += f". They cannot be padded: {kind.family.refusal}"
            kind.begin_waiting(calls, reason)

    def note_compiled(self, kind: Kind, shapes: Shapes, plan: Plan) -> float:
        """Gives how many compiled calls take as long as compiling did."""
        equations, compiled = plan.program.equations, _COMPILED_CALL + _COMPILED_CYCLE * plan.cycles
        computed = [e for e in equations if e.op.write_back is None]  # not the views
        self._running = _RUNNING_AN_OP * len(equations) + compiled
        self._running += _RUNNING_A_BYTE * sum(x.nbytes for e in computed for x in e.results)
        self._compiling = _COMPILING + _COMPILING_AN_OP * len(plan.program.primitives())
        self._spent += self._compiling
        self._compiled_kinds += not kind.compilations
        self._compiled_buckets += kind.bucket is not None
        kind.compilations += 1
        kind.has_waited = False
        arithmetic = _COMPILED_CYCLE * (plan.cycles + 1)
        kind.family.note_compiled(shapes, kind.bucket, self._compiling / arithmetic)
        return self._compiling / compiled


def _remembered(items: OrderedDict[Hashable, Item], key: Hashable, new: Item) -> Item:
    item = items.setdefault(key, new)
    items.move_to_end(key)
    if len(items) > _REMEMBERED_KINDS:
        items.popitem(last=False)
    return item
