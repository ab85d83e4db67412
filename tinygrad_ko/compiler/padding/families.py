"""Learns which axes of a function's arguments vary, and so which bucket a call belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from tinygrad_ko.compiler.padding.buckets import MOST_GROUPS, Bucket, Group, Place, Shapes, grouped
from tinygrad_ko.compiler.padding.program import Extents

_REMEMBERED_SHAPES = 16
#: Buckets are so wide that one more would take about this many calls to repay its compiling.
_CALLS_A_BUCKET = 200
#: What padding is taken to waste, as a share of a call's time.
_WASTE = 0.25
#: Shapes get code of their own only if they make up this share of their bucket's calls.
_FREQUENT = 1 / 8


def _places(shapes: Shapes) -> list[Place]:
    return [(array, axis) for array, shape in enumerate(shapes) for axis in range(len(shape))]


class Family:
    """The calls whose arguments differ in nothing but their lengths.

    With `pad`, the caller has named the axes and their multiples, and earlier calls play no part.
    """

    def __init__(self, pad: Mapping[Place, int] | None) -> None:
        self._pad, self._seen = pad, list[Shapes]()
        #: The largest shapes compiled, and how many times their arithmetic compiling takes.
        self._measure: tuple[Shapes, float] | None = None
        self._padded, self._refused = list[Bucket](), set[Bucket]()
        #: Why a bucket was refused, if one was.
        self.refusal = ""
        #: The shapes that come so often that they are worth code without padding.
        self.frequent: set[Shapes] = set()

    def note(self, shapes: Shapes) -> None:
        self._seen = [*[x for x in self._seen if x != shapes][-_REMEMBERED_SHAPES:], shapes]

    def note_compiled(self, shapes: Shapes, bucket: Bucket | None, calls: float) -> None:
        if self._measure is None or calls < self._measure[1]:
            self._measure = bucket.shapes if bucket else shapes, calls
        self._padded += [bucket] if bucket and bucket not in self._padded else []

    def refuse(self, bucket: Bucket, reason: str) -> None:
        self._refused.add(bucket)
        self.refusal = reason

    def bucket(self, shapes: Shapes, has_repeated: bool) -> Bucket | None:
        """None for a call that is to be compiled for its own shapes."""
        if self._pad is not None:
            bucket = self._chosen(shapes, self._pad)
        elif shapes in self.frequent or len(self._refused) > 2 * len(self._padded):
            return None
        else:
            known = next((x for x in self._padded if x.holds(shapes)), None)
            bucket = known or Bucket.around(shapes, self._learnt(shapes, has_repeated))
        is_usable = 0 < len(bucket.groups) <= MOST_GROUPS and bucket not in self._refused
        return bucket if is_usable else None

    def _chosen(self, shapes: Shapes, pad: Mapping[Place, int]) -> Bucket:
        if unknown := pad.keys() - _places(shapes):
            raise ValueError(
                f"pad names axis {min(unknown)[1]} of array {min(unknown)[0]}, but the arrays "
                f"among the arguments have the shapes {list(shapes)}."
            )
        return Bucket.named(shapes, pad)

    def _learnt(self, shapes: Shapes, has_repeated: bool) -> dict[Group, int]:
        """Once a call `has_repeated`, one other length is likely a last batch or an evaluation."""
        if self._measure is None:
            return {}
        changes = {}
        for array, axis in _places(shapes):
            own = tuple([x[array][axis] - shapes[array][axis] for x in self._seen])
            changes.update({(array, axis): own} if len({0, *own}) > 1 + has_repeated else {})
        measured, calls = self._measure
        multiples = {}
        for group in grouped(changes):
            length = measured[group[0][0]][group[0][1]]
            affordable = min(length * calls / _CALLS_A_BUCKET, max(length, 64))
            multiples[group] = 1 << int(max(affordable, 1)).bit_length() - 1
        return multiples

    def counting(
        self, extents: Callable[[Shapes], Extents], calls: float
    ) -> Callable[[Shapes], Extents]:
        """`extents`, which turns away the shapes that have wasted as much time as `calls` take."""
        counts, total = Counter[Shapes](), 0

        def counted(shapes: Shapes) -> Extents:
            nonlocal total
            found = extents(shapes)
            counts[shapes], total = counts[shapes] + 1, total + 1
            if counts[shapes] > max(calls / _WASTE, total * _FREQUENT):
                self.frequent.add(shapes)
            if shapes in self.frequent:
                raise LookupError
            return found

        return counted if self._pad is None else extents
