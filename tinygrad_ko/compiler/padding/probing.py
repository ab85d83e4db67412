"""Traces a function at the ends of a bucket, and makes one Capture for all lengths in between."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_ko.compiler.capture.comparison import Capture, capture
from tinygrad_ko.compiler.capture.errors import Interruption, MustRunEagerly
from tinygrad_ko.compiler.capture.guards import same_value
from tinygrad_ko.compiler.capture.trace import Source, as_instance_of
from tinygrad_ko.compiler.capture.trials import Call
from tinygrad_ko.compiler.padding.buckets import Bucket, Shapes
from tinygrad_ko.compiler.padding.program import PaddedProgram, resized
from tinygrad_ko.compiler.padding.rewriting import outline
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Shape
from tinygrad_ko.program.ir import Var
from tinygrad_ko.program.lengths import CannotVary

#: Traces the function again, on other leaves of its arguments.
Probe = Callable[[list[Any]], Capture]

_OBJECT = re.compile(r"\bo[0-9a-f]+\b")  # as `Guards.name` gives them


def padded_capture(attempts: Sequence[Call], bucket: Bucket) -> Capture:
    """For the part of `bucket` in which the function does what it does for this call."""
    arrays = attempts[0].arrays
    measuring = [call._replace(measures=True) for call in attempts if call.arrays == arrays]
    try:
        return capture(measuring, functools.partial(_padded, bucket))
    except CannotVary:
        raise
    except (Exception, MustRunEagerly) as error:
        reason = f"its lengths cannot be followed: {error}"
    capture(attempts)  # which raises the error too, if it is the function's own
    raise CannotVary(reason)


def _padded(bucket: Bucket, exact: Capture, probe: Probe) -> Capture:
    if exact.differentiable:
        raise CannotVary("a result of it is still to be differentiated")
    if exact.measuring and exact.measuring.has_caught:
        raise CannotVary("it catches an error, which other lengths might not raise")
    traces = _Traces(exact, probe)
    try:
        return traces.merged(bucket)
    except _Unlike:
        pass
    narrower = traces.narrowed(bucket)
    try:
        return traces.merged(narrower)
    except _Unlike:
        raise CannotVary(traces.difference) from None


class _Unlike(Exception):
    pass


class _Traces:
    def __init__(self, exact: Capture, probe: Probe) -> None:
        self._exact, self._probe, self._outline = exact, probe, _outline(exact)
        self._shapes: Shapes = tuple([exact.call.leaves[i].shape for i in exact.call.arrays])
        self._found: dict[Shapes, Capture | None] = {self._shapes: exact}
        #: Why the latest trace that was unlike the exact one was so.
        self.difference, self._raised = "", False

    def _at(self, shapes: Shapes) -> Capture | None:
        """None where the function does something else."""
        if shapes not in self._found:
            call, self._found[shapes] = self._exact.call, None
            leaves = list(call.leaves)
            for index, shape in zip(call.arrays, shapes, strict=True):
                leaves[index] = _resized(leaves[index], shape)
            try:
                other = self._probe(leaves)
            except (Exception, Interruption) as error:
                self.difference = f"at another length, it raises {type(error).__name__}: {error}"
                self._raised = True
            else:
                difference = self._difference(other)
                self._raised &= not difference
                self.difference = difference or self.difference
                self._found[shapes] = None if difference else other
        return self._found[shapes]

    def _difference(self, other: Capture) -> str:
        exact = self._exact
        for ours, theirs in zip(exact.statements, other.statements, strict=False):
            if not same_value(_terms(ours, exact), _terms(theirs, other)):
                where = exact.measuring and exact.measuring.sources.get(ours)
                return (
                    "Python needs a length's value, as `len(x)`, `range(n)` and `np.arange(n)` "
                    f"do, or branches on it ({where})"
                )
        results = [[x.number if type(x) is Var else x for x in y.results] for y in (exact, other)]
        if self._outline != _outline(other) or not same_value(*results):
            return "it runs other ops at other lengths"
        return ""

    def narrowed(self, bucket: Bucket) -> Bucket:
        """Each group goes as far from the exact call, either way, as the traces stay alike."""
        here = bucket.sizes_of(self._shapes)

        def furthest(group: int, end: int) -> int:
            def is_alike(size: int) -> bool:
                return bool(self._at(bucket.shapes_at([*here[:group], size, *here[group + 1 :]])))

            good = here[group]
            if is_alike(end):
                return end
            if not self._raised and not is_alike(good + (1 if end > good else -1)):
                return good  # as where Python needs the length's value
            while abs(end - good) > 1:
                low, high = min(good, end), max(good, end) - 1
                digits = (low ^ high).bit_length() - 1
                middle = high >> digits << digits  # a limit, as a table's size, is a round number
                good, end = (middle, end) if is_alike(middle) else (good, middle)
            return good

        ends = [(furthest(i, 0), furthest(i, n - 1)) for i, n in enumerate(bucket.counts)]
        return bucket.part([first for first, _ in ends], [last - first + 1 for first, last in ends])

    def merged(self, bucket: Bucket) -> Capture:
        if not bucket.groups:
            raise _Unlike
        fit, captures = bucket.fit(bucket.sizes_of(self._shapes)), []
        for sizes in fit.sizes:
            if (found := self._at(bucket.shapes_at(sizes))) is None:
                raise _Unlike
            captures.append(found)
        longest = captures[0]
        measured = [tuple(x.measuring.measured) for x in captures if x.measuring]
        padding = PaddedProgram([x.program for x in captures], fit, bucket, measured)
        if not padding.dependent.isdisjoint(longest.constants_read):
            raise CannotVary("Python reads values that follow from a length")
        for position, effect in longest.effect_outputs().items():
            if position in padding.crops and effect.kind != "grad":
                raise CannotVary("it writes to an argument whose length varies")
        derived = [Source(var, "derived", i, None) for i, var in enumerate(padding.derived)]
        sources = longest.sources + derived
        return dataclasses.replace(
            longest, program=padding.program, sources=sources, padding=padding
        )


def _resized(leaf: Any, shape: Shape) -> Any:
    if leaf.shape == shape:
        return leaf
    if not isinstance(leaf, Tensor):
        return resized(leaf, shape)
    return as_instance_of(type(leaf), wrap(resized(leaf._array, shape), leaf._node))


def _terms(statement: str, capture: Capture) -> list[Any]:
    """A statement of the launcher, with the objects that it names."""
    objects = map(capture.guards.namespace.get, _OBJECT.findall(statement))
    return [_OBJECT.sub("", statement), *objects]


def _outline(capture: Capture) -> Any:
    return (
        outline(capture.program),
        [
            (source.kind, id(source.holder) if source.kind == "tensor" else None)
            for source in capture.sources
        ],
        [
            (kind, holder if isinstance(holder, int) else id(holder))
            for kind, holder, _ in capture.effects
        ],
        [branch.outcome for branch in capture.branches],
        list(capture.grads_read.values()),
        len(capture.statements),
        len(capture.measuring.measured) if capture.measuring else 0,
        capture.structure,
    )
