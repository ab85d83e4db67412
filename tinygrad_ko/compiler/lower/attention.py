"""The statements of attention: operands laid out for the routine, and the table of its jobs."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tinygrad_ko.compiler.cpu.loops import next_power_of_two
from tinygrad_ko.compiler.ir import INDEX, Buffer, View
from tinygrad_ko.compiler.lower.build import Builder, unbroadcast
from tinygrad_ko.compiler.routines import Attention, Operand, Panels
from tinygrad_ko.core.types import Array

#: Below this many multiply-adds, a head is not worth cutting up among threads.
_WORTH_PARTS = 1 << 19


class AttentionLowering:
    """The operands are those of the primitives in `ops/attention.py`."""

    def __init__(
        self, builder: Builder, operands: Sequence[View], scale: float, causal: bool, dropout: float
    ) -> None:
        self.builder, self.scale, self.causal, self.dropout = builder, scale, causal, dropout
        self.query, self.key, self.value, *self.masks = operands
        self.seeds = self.masks.pop(0) if dropout else None
        self.softmax_key = ("softmax", self.query, self.key, *self.masks, scale, causal)
        batch = self.query.shape[:-2]
        #: A lone query fills no vector, so the queries that share its keys lie along one instead.
        self.axes = list(range(len(batch) + 2))
        if (
            self.query.shape[-2] == 1
            and batch
            and self.key.shape[-3] == 1
            and not (causal or dropout)
        ):
            self.axes[-3:-1] = self.axes[-2], self.axes[-3]
        self.query = self.query.permuted(self.axes)
        self.batch, queries = self.query.shape[:-2], self.query.shape[-2]
        self.shared = [i for i, n in enumerate(self.batch) if n != self.key.shape[i]]

        target = builder.target
        lanes = min(target.lanes(self.query.dtype.itemsize), max(next_power_of_two(queries), 4))
        # Half of each block on the diagonal is wasted, so short causal sequences take narrow ones.
        most = 4 if not causal or queries > 64 * lanes else 2 if queries > 4 * lanes else 1
        self.blocks = Panels.covering(queries, lanes, target.registers, most)
        widest = max(self.key.shape[-1], self.value.shape[-1])
        self.features = Panels.covering(widest, lanes, target.registers)

    def output(self) -> View:
        key = (self.softmax_key, self.value, self.seeds, self.dropout)
        if key not in self.builder.made:
            shape = (*self.query.shape[:-1], self.value.shape[-1])
            order = [axis for axis in self.query.order() if axis != len(shape) - 1]
            # Laid out like the queries, the heads join up again without a copy.
            out = self.builder.empty(shape, self.query.dtype, [*order, len(shape) - 1])
            self._forward({"out": out})
            self.builder.made[key] = out.permuted(self.axes)
        result: View = self.builder.made[key]
        return result

    def gradients(self, grad: View, average: View) -> list[View]:
        builder, dtype = self.builder, self.query.dtype
        if self.softmax_key not in builder.made:  # the forward pass is not part of this program
            self._forward({})
        sources = {
            **self._sources(),
            **builder.made[self.softmax_key],
            "grad": self._by_rows(grad.permuted(self.axes)),
            "average": self._by_query(average),
        }
        parts = self._parts(backward=True)
        targets = {
            "for query": builder.empty(self.query.shape, dtype),
            "for key": builder.empty((parts, *self.key.shape), dtype),
            "for value": builder.empty((parts, *self.value.shape), dtype),
        }
        self._add(sources, targets, parts)
        for_query, *partial = targets.values()
        sums = [builder.reduce("add", view, [0]).sliced((0,)) for view in partial]
        return [for_query.permuted(self.axes), *sums]

    def _forward(self, targets: dict[str, View]) -> None:
        shape, dtype = (*self.batch, 1, self.blocks.length), self.query.dtype
        softmax = {name: self.builder.empty(shape, dtype) for name in ("peak", "total")}
        self.builder.made[self.softmax_key] = softmax
        self._add(self._sources(), targets | softmax, self._parts(backward=False))

    def _sources(self) -> dict[str, View]:
        matrices = map(self._by_rows, (self.query, self.key, self.value))
        sources = dict(zip(("query", "key", "value"), matrices, strict=True))
        sources |= {f"mask {i}": self._by_query(mask) for i, mask in enumerate(self.masks)}
        return sources if self.seeds is None else sources | {"seeds": self.seeds}

    def _by_rows(self, view: View) -> View:
        is_dense = view.strides[-1] in (0, 1) or view.shape[-1] == 1
        return view if is_dense else self.builder.relaid(view)

    def _by_query(self, view: View) -> View:
        """`view` (..., L, S) as (..., S, L), from which whole blocks of queries can be loaded."""
        view = unbroadcast(view.permuted([*self.axes[:-2], self.axes[-1], self.axes[-2]]))
        queries, length = view.shape[-1], self.blocks.length
        if queries == 1 or (queries == length and view.strides[-1] == 1):
            return view
        key, builder = ("by query", view, length), self.builder
        if key not in builder.made:
            padded = builder.made[key] = builder.empty((*view.shape[:-1], length), view.dtype)
            builder.write(padded.sliced((..., slice(queries))), view)
            hidden = builder.constant(-math.inf if view.dtype.kind == "f" else 0, view.dtype)
            builder.write(padded.sliced((..., slice(queries, None))), hidden)
        result: View = builder.made[key]
        return result

    def _parts(self, backward: bool) -> int:
        """Among how many jobs to deal each matrix's blocks of queries, to keep all threads busy."""
        threads, matrices = self.builder.threads, math.prod(self.key.shape[:-2])
        if self.query.size // matrices * self.key.shape[-2] < _WORTH_PARTS:
            return 1
        # The backward pass pays for each part with a partial sum.
        enough = (4 if backward else 8) * threads
        balanced = (n for n in range(1, enough + 1) if n * matrices % threads == 0)
        return min(next(balanced), math.ceil(enough / matrices), self.blocks.number)

    def _add(self, sources: dict[str, View], targets: dict[str, View], parts: int) -> None:
        views, operands = sources | targets, []
        for pointer, (name, view) in enumerate(views.items(), 1):
            row, column = (
                s if n > 1 else 0 for n, s in zip(view.shape[-2:], view.strides[-2:], strict=True)
            )
            operands.append(Operand(name, view.dtype, row, column, pointer))
        routine = Attention(
            self.query.dtype,
            tuple(operands),
            members=math.prod(self.batch[axis] for axis in self.shared),
            parts=parts,
            queries=self.query.shape[-2],
            keys=self.key.shape[-2],
            key_width=self.key.shape[-1],
            value_width=0 if list(targets) == ["peak", "total"] else self.value.shape[-1],
            blocks=self.blocks,
            features=self.features,
            scale=self.scale,
            causal=self.causal,
            dropout=self.dropout,
            is_backward="grad" in sources,
        )
        table = self._table(list(views.values()), parts, list(routine.sizes.values()))
        table = table.reshape(-1, routine.members * table.shape[-1])
        steps = [table.shape[1]] + [0] * len(views)
        rows = View.of(Buffer(INDEX, table.size, table.ravel()), table.shape)
        self.builder.add_jobs(routine, len(table), [rows, *views.values()], steps, 1 + len(sources))

    def _table(self, views: list[View], parts: int, sizes: list[int]) -> Array:
        """Its axes are the keys' batch axes, the parts, the axes that share keys, and the words."""
        shape = (parts, *self.batch)
        positions = np.indices(shape, INDEX, sparse=True)
        columns: list[Array | int] = [positions[0]]
        for view in views:
            strides = view.broadcast(shape + view.shape[-2:]).strides
            columns.append(sum(map(np.multiply, positions, strides)))
        table = np.stack([np.broadcast_to(column, shape) for column in columns + sizes], -1)
        own = [axis + 1 for axis in range(len(self.batch)) if axis not in self.shared]
        return table.transpose(*own, 0, *(axis + 1 for axis in self.shared), -1)
