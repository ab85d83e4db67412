"""A bucket: the shapes that share one padded Program."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

from tinygrad_ko.core.types import Shape
from tinygrad_ko.program.lengths import Fit, Sizes

#: Those of all the arrays of a call.
Shapes = tuple[Shape, ...]
#: The position of an array among those of a call, and one of its axes.
Place = tuple[int, int]
#: Axes whose lengths rise and fall together.
Group = tuple[Place, ...]
#: The multiple to round a length up to; or that, and how far apart the lengths of a bucket lie.
Rounding = int | tuple[int, int]
#: Each further group doubles the number of traces.
MOST_GROUPS = 3
#: A bucket with more lengths than this is traced in its middle too.
_WIDE = 256


def grouped(keys: Mapping[Place, Hashable]) -> list[Group]:
    """The places that have equal keys."""
    groups = defaultdict[Hashable, list[Place]](list)
    for place, key in keys.items():
        groups[key].append(place)
    return list(map(tuple, groups.values()))


class Bucket(NamedTuple):
    """Each group has `counts` lengths, `steps` apart. `Sizes` count the steps below the longest."""

    shapes: Shapes  # the longest
    groups: tuple[Group, ...]
    counts: Sizes
    steps: Sizes

    @classmethod
    def around(
        cls, shapes: Shapes, roundings: Mapping[Group, Rounding], coarse: bool = False
    ) -> Bucket:
        """Lengths are rounded up to their group's multiple; long ones, to eight in a doubling.

        If `coarse`, a length that has a multiple above 1 gets four.
        """
        firsts, counts, steps = [], [], []
        for ((array, axis), *_), rounding in roundings.items():
            multiple, step = (rounding, 1) if isinstance(rounding, int) else rounding
            length = shapes[array][axis]
            blocks = max(length - 1, 0) // multiple
            granule = multiple << max(blocks.bit_length() - 4 + (coarse and multiple > 1), 0)
            longest = -(-length // granule) * granule
            shortest = max(longest - granule + 1, 2)  # a length of 1 would broadcast
            spare = (longest - length) // step if length > 1 else 0
            firsts.append(-spare)
            counts.append(spare + max(length - shortest, 0) // step + 1)
            steps.append(step)
        return cls(shapes, tuple(roundings), (), tuple(steps)).part(firsts, counts)

    @classmethod
    def named(cls, shapes: Shapes, pad: Mapping[Place, Rounding], coarse: bool = False) -> Bucket:
        """`around`, where those of the axes in `pad` that have one length go together."""
        groups = grouped({(i, axis): (shapes[i][axis], pad[i, axis]) for i, axis in sorted(pad)})
        return cls.around(shapes, {group: pad[group[0]] for group in groups}, coarse)

    def part(self, first: Sequence[int], counts: Sequence[int]) -> Bucket:
        """The bucket of `counts` lengths from `first`. A group that has only one stops varying."""
        varies = [n > 1 for n in counts]
        fields: list[Any] = [tuple(compress(x, varies)) for x in (self.groups, counts, self.steps)]
        return Bucket(self.shapes_at(first), *fields)

    def shapes_at(self, sizes: Sequence[int]) -> Shapes:
        shapes = list(map(list, self.shapes))
        for group, size, step in zip(self.groups, sizes, self.steps, strict=True):
            for array, axis in group:
                shapes[array][axis] -= size * step
        return tuple(map(tuple, shapes))

    def sizes_of(self, shapes: Shapes) -> Sizes:
        """The reverse of `shapes_at`."""
        firsts = zip([group[0] for group in self.groups], self.steps, strict=True)
        return tuple([(self.shapes[i][axis] - shapes[i][axis]) // n for (i, axis), n in firsts])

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
        if max(ends, default=0) > _WIDE:  # near its corners, the powers of n look alike
            extra.append(tuple([n // 2 for n in ends]))
        return Fit((0,) * len(ends), ends, [*checks, *extra])

    def __str__(self) -> str:
        shortest = self.shapes_at([n - 1 for n in self.counts])
        return " and ".join(
            f"axis {axis} of array {i} from {shortest[i][axis]} to {self.shapes[i][axis]}"
            for (i, axis), *_ in self.groups
        )
