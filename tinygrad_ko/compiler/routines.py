"""Routines: kernels whose loops depend on their data, and so are laid out by hand.

A routine does one job, such as one head's attention. `Jobs` repeats it, and is cut into tasks
between the jobs. Its pointers are those of the statement's sources, its target, and scratch memory.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tinygrad_ko.compiler.ir import DType

#: How many keys meet a block of queries at a time: their scores then stay in the L1 cache.
KEY_BLOCK = 64
#: The base of the radix sort.
DIGITS = 256


class Operand(NamedTuple):
    """A matrix that a job reads or writes, with its strides."""

    name: str
    dtype: DType
    row: int
    column: int
    pointer: int


class Panels(NamedTuple):
    """An axis, rounded up to a `number` of panels of some `vectors` each."""

    number: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def length(self) -> int:
        return self.number * self.width

    @classmethod
    def covering(cls, length: int, lanes: int, registers: int, most: int = 4) -> Panels:
        """Wide panels need fewer loads, and narrow ones less padding."""
        across = math.ceil(length / lanes)
        widths = range(min(most, 4 if registers > 16 else 3), 0, -1)
        vectors = min(widths, key=lambda n: math.ceil(across / n) * (n + 0.4))
        return cls(math.ceil(across / vectors), vectors, lanes)


class Attention(NamedTuple):
    """Attention, or its gradients, for the `members` query matrices that share keys and values.

    The first source is a table with a row for each member: the job's first block of queries,
    the offset of each operand, and then `sizes`. A job takes every `parts`-th block.
    """

    dtype: DType
    operands: tuple[Operand, ...]
    members: int
    parts: int
    queries: int
    keys: int
    key_width: int
    value_width: int  # 0 where only the softmax's peaks and totals are wanted
    blocks: Panels  # of queries
    features: Panels  # of the wider of keys and values
    scale: float
    causal: bool
    dropout: float
    is_backward: bool

    @property
    def packs(self) -> bool:
        """Whether keys and values have gaps, and are read often enough to be worth a dense copy."""
        widths = {"key": self.key_width, "value": self.value_width}
        found = [x for x in self.operands if x.name in widths]
        is_dense = all((x.row, x.dtype) == (widths[x.name] or x.row, self.dtype) for x in found)
        return self.members * self.blocks.number > self.parts and not is_dense

    @property
    def sizes(self) -> dict[str, int]:
        """All that depends on the lengths. The code reads it, so that one serves any length."""
        sequence = -(-self.keys * self.features.length // 16) * 16
        masks = {x.name: x.row for x in self.operands if x.name.startswith("mask")}
        return {"queries": self.queries, "keys": self.keys, "sequence": sequence, **masks}

    @property
    def scratch(self) -> dict[str, int]:
        """The elements of each part of the scratch memory."""
        block, sequence = self.blocks.width * self.features.length, self.sizes["sequence"]
        scores = KEY_BLOCK * self.blocks.width
        sizes = {"flag": 16, "rows": block, "query": block, "sums": block, "scores": scores}
        if self.packs:
            sizes |= {"key": sequence, "value": sequence}
        if self.is_backward:
            sizes |= {"query rows": block, "grad rows": block, "grad": block, "for scores": scores}
            sizes |= {"for key": sequence, "for value": sequence}
        return {name: -(-size // 16) * 16 for name, size in sizes.items()}

    @property
    def scratch_bytes(self) -> int:
        return sum(self.scratch.values()) * self.dtype.itemsize

    @property
    def multiply_adds(self) -> int:
        depth = (1 + self.is_backward) * (self.key_width + self.value_width)
        depth += self.is_backward * self.key_width
        rows = min(self.queries, self.keys)
        hidden = rows * (2 * self.keys - rows - 1) // 2 if self.causal else 0
        return self.members * (self.queries * self.keys - hidden) * depth // self.parts

    @property
    def cycles(self) -> float:
        return self.multiply_adds * self.blocks.length / self.queries / self.blocks.lanes + 500

    def __str__(self) -> str:
        name = "attention gradients" if self.is_backward else "attention"
        return f"{name} {self.queries}×{self.keys} over {self.key_width}"


class Sorting(NamedTuple):
    """A line's elements, or their positions, in stable order: the first `wanted`, or the last."""

    dtype: DType
    length: int
    stride: int
    gives_values: bool
    wanted: int
    from_end: bool = False

    @property
    def capacity(self) -> int:
        """How many candidates are held at most."""
        return min(self.length, 4 * self.wanted + 16)

    @property
    def scratch_bytes(self) -> int:
        return 8 * (4 * self.capacity + DIGITS)

    @property
    def cycles(self) -> float:
        return 4 * self.length + 8 * self.dtype.itemsize * self.capacity

    def __str__(self) -> str:
        part = f"{'last' if self.from_end else 'first'} {self.wanted} of "
        return f"sorting {part * (self.wanted < self.length)}{self.length}"


class Jobs(NamedTuple):
    """`routine`, run `length` times."""

    routine: Attention | Sorting
    length: int
    #: For each pointer but the scratch memory's, its dtype and how far it moves with each job.
    steps: tuple[tuple[DType, int], ...]

    @property
    def multiply_adds(self) -> int:
        return self.length * getattr(self.routine, "multiply_adds", 0)

    def cut(self, length: int) -> Jobs:
        return self._replace(length=length)
