"""How the primitives that only move elements act on padded arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.padding.layouts import Layout, flattened, regrouped, total, varies
from tinygrad_ko.compiler.padding.masking import Derivation, Masker, Padded, either
from tinygrad_ko.core.types import Shape
from tinygrad_ko.ops.elementwise import astype, require, where
from tinygrad_ko.ops.indexing import gather, scatter, scatter_add
from tinygrad_ko.ops.shapes import Key, along, broadcast, embed, reshaped, sliced
from tinygrad_ko.program.ir import Equation, Var
from tinygrad_ko.program.lengths import CannotVary, value_at

_ALL = slice(None)


class Use(NamedTuple):
    """One equation, as each trace has it."""

    traces: Sequence[Equation]
    operands: list[Padded]  # without the Python numbers
    #: Those of the first result, if its padding is at the ends.
    layouts: tuple[Layout, ...]

    @property
    def longest(self) -> Equation:
        return self.traces[0]

    def param(self, name: str) -> list[Any]:
        return [equation.params[name] for equation in self.traces]


class Mover(Masker):
    """Each method that takes a `Use` emits what stands for it, and gives the result."""

    def repeat(self, use: Use, operands: Sequence[Padded], layouts: Sequence[Layout]) -> Padded:
        """The equation of the longest trace, on `operands`."""
        given = iter(operands)
        inputs = [next(given).var if type(x) is Var else x for x in use.longest.operands]
        self.emitted.append(use.longest._replace(operands=tuple(inputs), nodes=()))
        return Padded(use.longest.results[0], tuple(layouts))

    def _reshaped(self, x: Padded, layouts: Sequence[Layout]) -> Padded:
        shape = tuple([total(layout)[0] for layout in layouts])
        return Padded(self.one(lambda x: reshaped(x, shape=shape), x.var), tuple(layouts))

    def reshape(self, use: Use) -> Padded:
        (x,) = use.operands
        if layouts := regrouped(x.layouts, use.layouts):
            return self.repeat(use, [x], layouts)
        flat = self.relaid(self._reshaped(x, [flattened(x.layouts)]), 0, flattened(use.layouts))
        return self.repeat(use, [flat], use.layouts)

    def transpose(self, use: Use) -> Padded:
        (x,) = use.operands
        return self.repeat(use, [x], [x.layouts[axis] for axis in use.longest.params["axes"]])

    def windows(self, use: Use) -> Padded:
        (x,), rank = use.operands, len(use.longest.params["size"])
        leading = len(x.layouts) - rank
        for name, layouts in ("stride", use.layouts[leading:]), ("dilation", use.layouts[-rank:]):
            steps = zip(*use.param(name), strict=True)
            if any(varies(a) and total(b)[0] > 1 for a, b in zip(steps, layouts, strict=False)):
                raise CannotVary("slides a window by a step that follows from a length")
        x = self.compacted(x, range(leading, leading + rank))
        return self.repeat(use, [x], x.layouts[:leading] + use.layouts[leading:])

    # Slices

    def _entries(self, keys: Sequence[Key], rank: int) -> list[Any]:
        """One key for all traces, with an entry for each of `rank` axes and for each new one."""
        key = self.fit.merged(keys)
        spare = rank - sum(entry is not None and entry is not ... for entry in key)
        at = next((i for i, entry in enumerate(key) if entry is ...), len(key))
        return [*key[:at], *[_ALL] * spare, *key[at + 1 :]]

    def _chosen(self, layout: Layout, entry: Any) -> Derivation:
        """The positions that `entry` picks along an axis."""
        positions = self.positions(layout)
        return lambda sizes: positions(sizes)[value_at(entry, sizes)].reshape(-1)

    def _is_whole(self, layout: Layout, entry: Any) -> bool:
        pairs = zip(total(layout), self.fit.sizes, strict=True)
        return all(range(n)[value_at(entry, sizes)] == range(n) for n, sizes in pairs)

    def _stays(self, positions: Derivation) -> bool:
        """Whether the positions in each trace are the first of those in the longest."""
        longest, *others = map(positions, self.fit.sizes)
        return all(np.array_equal(x, longest[: len(x)]) for x in others)

    def index(self, use: Use) -> Padded:
        (x,), key, layouts, axes = use.operands, [], list[Layout](), itertools.count()
        for entry in self._entries(use.param("key"), len(x.layouts)):
            keeps_axis = entry is None or type(entry) is slice
            layout = use.layouts[len(layouts)] if keeps_axis else ((1,) * len(use.traces),)
            if entry is not None:
                own = x.layouts[axis := next(axes)]
                if self._is_whole(own, entry):
                    layout = own
                elif not self._stays(chosen := self._chosen(own, entry)):
                    x, entry = self.moved(x, axis, layout, chosen), _ALL if keeps_axis else 0
            key.append(value_at(entry, self.fit.sizes[0]))
            layouts += [layout] * keeps_axis
        return Padded(self.one(lambda x: sliced(x, key=tuple(key)), x.var), tuple(layouts))

    def _placed(
        self, pieces: Sequence[Padded], keys: Sequence[Sequence[Key]], layouts: list[Layout]
    ) -> list[tuple[Var, Key]]:
        """Each piece with its key in a padded array. An axis of `layouts` may take a piece's."""
        plain, result = [], []
        for piece, own in zip(pieces, keys, strict=True):  # to the axes of the whole
            entries, given = self._entries(own, len(layouts)), iter(piece.layouts)
            axes = [
                next(given) if x is None or type(x) is slice else ((1,) * len(own),)
                for x in entries
            ]
            axes = [axis for axis, entry in zip(axes, entries, strict=True) if entry is not None]
            piece = piece if tuple(axes) == piece.layouts else self._reshaped(piece, axes)
            plain.append((piece, [entry for entry in entries if entry is not None]))
        for axis, layout in enumerate(layouts):
            if len(layout) == 1 and all(self._is_whole(layout, key[axis]) for _, key in plain):
                layouts[axis] = max([piece.layouts[axis] for piece, _ in plain], key=len)
        for piece, entries in plain:
            key = []
            for axis, (layout, entry) in enumerate(zip(layouts, entries, strict=True)):
                if self._is_whole(layout, entry):
                    piece = self.relaid(piece, axis, layout)
                elif self._stays(chosen := self._chosen(layout, entry)):
                    piece = self.masked(self.compacted(piece, [axis]), [axis], 0)
                else:
                    sources = self.positions(piece.layouts[axis])
                    piece, entry = self.moved(piece, axis, layout, sources, chosen), _ALL
                entry = value_at(entry, self.fit.sizes[0])
                key.append(entry if type(entry) is slice else slice(entry, entry + 1 or None))
            result.append((piece.var, tuple(key)))
        return result

    def _embedded(
        self, pieces: Sequence[Padded], keys: Sequence[Sequence[Key]], wanted: Sequence[Layout]
    ) -> Padded:
        layouts, shape = list(wanted), tuple([total(layout)[0] for layout in wanted])
        parts, places = zip(*self._placed(pieces, keys, layouts), strict=True)
        return Padded(
            self.one(lambda *xs: embed(*xs, keys=places, shape=shape), *parts), (*layouts,)
        )

    def embed(self, use: Use) -> Padded:
        return self._embedded(use.operands, [*zip(*use.param("keys"), strict=True)], use.layouts)

    def concatenate(self, use: Use) -> Padded:
        axis, start, keys = use.longest.params["axis"], np.zeros(len(use.traces), int), []
        for piece in use.operands:
            stop = start + total(piece.layouts[axis])
            keys.append(
                [along(axis, slice(int(a), int(b))) for a, b in zip(start, stop, strict=True)]
            )
            start = stop
        return self._embedded(use.operands, keys, use.layouts)

    def assign(self, use: Use) -> Padded:
        """The whole array is chosen anew from the old elements and those written."""
        x, keys, (_, value) = use.operands[0], use.param("key"), use.longest.operands
        shapes = [_shape_at(each.result.shape, each.params["key"]) for each in use.traces]
        layouts = tuple([(factor,) for factor in zip(*shapes, strict=True)])
        if type(value) is Var:
            value = self.compacted(use.operands[1]).var
        else:
            value = self.number([each.operands[1] for each in use.traces], x.var.dtype)
        value = self.one(lambda y: broadcast(astype(y, x.var.dtype), shape=shapes[0]), value)
        written = self.constant(np.ones(shapes[0], bool))
        parts = [self._embedded([Padded(y, layouts)], [keys], x.layouts) for y in (written, value)]
        return Padded(self.one(either, *[y.var for y in parts], x.var), x.layouts)

    # Indexing by arrays

    def _indices(
        self, indices: Sequence[Padded], layouts: Sequence[Layout], *others: Padded
    ) -> tuple[list[Padded], list[Layout]]:
        """Indices into padded axes of `layouts`, and `others`; and the layouts that they share."""
        rank = max(len(x.layouts) for x in indices)
        labels = [range(-len(x.layouts), 0) for x in indices]
        labels += [range(-rank, len(x.layouts) - rank) for x in others]
        arrays, chosen = self.aligned([*indices, *others], labels)
        for i, layout in enumerate(layouts):
            arrays[i] = x = self.masked(arrays[i], range(len(arrays[i].layouts)), 0)
            if varies(*layout):
                arrays[i] = x._replace(var=self._positions_at(x.var, layout))
        longest = [
            max([x.layouts[i] for x in indices if -i <= len(x.layouts)]) for i in range(-rank, 0)
        ]
        return arrays, [chosen.get(i - rank, layout) for i, layout in enumerate(longest)]

    def _positions_at(self, index: Var, layout: Layout) -> Var:
        positions = self.positions(layout)
        length = self.derive(lambda sizes: np.array(len(positions(sizes))))
        table = self.derive(lambda sizes: np.resize(positions(sizes), total(layout)[0]))

        def looked_up(index: Any, length: Any, table: Any) -> Any:
            index = astype(index, np.int64)
            index = require(index, (index >= -length) & (index < length), "", IndexError)
            index = where(index < 0, index + length, index)
            return gather(table, index) if len(layout) > 1 else index

        return self.one(looked_up, index, length, table)

    def gather(self, use: Use) -> Padded:
        x, *indices = _without_numbers(use)
        indices, layouts = self._indices(indices, x.layouts[: len(indices)])
        return self.repeat(use, [x, *indices], [*layouts, *x.layouts[len(indices) :]])

    def scatter_add(self, use: Use) -> Padded:
        values, *indices = _without_numbers(use)
        indexed = use.layouts[: len(indices)]
        (*indices, values), layouts = self._indices(indices, indexed, values)
        values, shape = self.masked(values, range(len(layouts)), 0), use.longest.result.shape
        var = self.one(
            lambda *xs: scatter_add(*xs, shape=shape), *[x.var for x in (values, *indices)]
        )
        return Padded(var, indexed + values.layouts[len(layouts) :])

    def scatter(self, use: Use) -> Padded:
        x, values, *indices = _without_numbers(use)
        if any(varies(*layout) for index in indices for layout in index.layouts):
            raise CannotVary("writes at a varying number of indices")
        x, values = self.compacted(x), self.compacted(values)
        indices, _ = self._indices(indices, x.layouts[: len(indices)])
        return Padded(self.one(scatter, *[y.var for y in (x, values, *indices)]), x.layouts)


def _without_numbers(use: Use) -> list[Padded]:
    if len(use.operands) < len(use.longest.operands):
        raise CannotVary("takes a Python number for an array of indices")
    return use.operands


def _shape_at(shape: Shape, key: Key) -> Shape:
    return np.shape(np.broadcast_to(False, shape)[key])
