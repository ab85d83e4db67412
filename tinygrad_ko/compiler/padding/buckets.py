"""A bucket: the shapes that share one padded Program."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinygrad_ko.core.types import Shape
from tinygrad_ko.program.lengths import Fit, Sizes

#: Those of all the arrays of a call.
Shapes = tuple[Shape, ...]
#: The position of an array among those of a call, and one of its axes.
Place = tuple[int, int]
#: Axes whose lengths rise and fall together.
Group = tuple[Place, ...]
#: Each further group doubles the number of traces.
MOST_GROUPS = 3


class Bucket(NamedTuple):
    """Each group has `counts` lengths, `step` apart. `Sizes` count the steps below the longest."""

    shapes: Shapes  # the longest
    groups: tuple[Group, ...]
    counts: Sizes
    step: int = 1

    @classmethod
    def around(
        cls,
        shapes: Sequence[Shape],
        multiples: Mapping[Group, int],
        step: int = 1,
        per_doubling: int = 8,
    ) -> Bucket:
        """Lengths are rounded up to their group's multiple; long ones, to a few in a doubling."""
        bucket, counts = cls(tuple(shapes), tuple(multiples), (), step), []
        spare = []
        for ((array, axis), *_), multiple in multiples.items():
            length = shapes[array][axis]
            blocks = max(length - 1, 0) // multiple
            granule = multiple << max(blocks.bit_length() - per_doubling.bit_length(), 0)
            longest = -(-length // granule) * granule
            shortest = max(longest - granule + 1, 2)  # a length of 1 would broadcast
            spare.append((longest - length) // step if length > 1 else 0)
            counts.append(spare[-1] + max(length - shortest, 0) // step + 1)
        return bucket.part([-n for n in spare], counts)

    def part(self, first: Sequence[int], counts: Sequence[int]) -> Bucket:
        """The bucket of `counts` lengths from `first`. A group that has only one stops varying."""
        groups = [group for group, n in zip(self.groups, counts, strict=True) if n > 1]
        kept = tuple([n for n in counts if n > 1])
        return Bucket(self.shapes_at(first), tuple(groups), kept, self.step)

    def shapes_at(self, sizes: Sequence[int]) -> Shapes:
        shapes = list(map(list, self.shapes))
        for group, size in zip(self.groups, sizes, strict=True):
            for array, axis in group:
                shapes[array][axis] -= size * self.step
        return tuple(map(tuple, shapes))

    def sizes_of(self, shapes: Shapes) -> Sizes:
        """The reverse of `shapes_at`."""
        firsts = [group[0] for group in self.groups]
        return tuple([(self.shapes[i][axis] - shapes[i][axis]) // self.step for i, axis in firsts])

    def holds(self, shapes: Shapes) -> bool:
        sizes = self.sizes_of(shapes)
        is_inside = all(0 <= size < n for size, n in zip(sizes, self.counts, strict=True))
        return is_inside and self.shapes_at(sizes) == shapes

    def fit(self, *checks: Sizes) -> Fit:
        """The corners and `checks`, with a further point if they would miss a bend or a period."""
        ends = tuple([n - 1 for n in self.counts])

        def suffices(group: int) -> bool:
            inner = [x[group] for x in checks if 0 < x[group] < ends[group]]
            return ends[group] == 1 or math.gcd(ends[group], *inner) == 1

        extra = [] if all(map(suffices, range(len(ends)))) else [(1,) * len(ends)]
        return Fit((0,) * len(ends), ends, [*checks, *extra])

    def __str__(self) -> str:
        shortest = self.shapes_at([n - 1 for n in self.counts])
        return " and ".join(
            f"axis {axis} of array {i} from {shortest[i][axis]} to {self.shapes[i][axis]}"
            for (i, axis), *_ in self.groups
        )
