"""Arrays put together from pieces: concatenations, paddings and the gradients of slices.

A slice of such an array is read from the pieces themselves, so an array that only bundles values,
as a recurrent layer's does, is never made.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.ir import Buffer, DType, View, dense_strides
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.core.types import Shape


class _Piece(NamedTuple):
    """`source`, walked in order, fills a buffer from `start` up to `end`."""

    start: int
    end: int
    source: View


class Assembler:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._pieces: dict[Buffer, list[_Piece]] = {}
        self._gaps: dict[DType, Buffer] = {}
        self._made: dict[Any, View] = {}

    def embed(self, pieces: Sequence[View], keys: Sequence[Any], shape: Shape) -> View:
        """Zeros of `shape`, with each piece added at its key."""
        memo = (*pieces, repr(keys), shape)
        if memo in self._made:
            return self._made[memo]
        largest = max(pieces, key=lambda piece: piece.distinct)
        order = largest.order() if len(largest.shape) == len(shape) else None
        result = self._made[memo] = self._builder.empty(shape, largest.dtype, order)
        pairs = [(result.sliced(key), x) for key, x in zip(keys, pieces, strict=True) if x.size]
        if len(pairs) == 1 and pairs[0][0].strides == result.strides:
            self._builder.pad(result, *pairs[0])
            overlaps = False
        else:
            overlaps = self._fill(result.buffer, pairs)
        runs = [(place.bounds(), place.order(), place, x) for place, x in pairs]
        dense = all(place.permuted(o).flattened().strides in ((), (1,)) for _, o, place, _ in runs)
        if dense and not overlaps:
            found = [_Piece(*bounds, x.permuted(order)) for bounds, order, _, x in runs]
            self._pieces[result.buffer] = sorted(found, key=lambda piece: piece.start)
        return result

    def _fill(self, buffer: Buffer, pairs: Sequence[tuple[View, View]]) -> bool:
        """Write each source to its place, and zeros elsewhere. Returns whether any overlap."""
        covered, overlaps = np.zeros(buffer.size, bool), []
        for place, _ in pairs:
            marks = place._replace(buffer=Buffer(covered.dtype, buffer.size)).over(covered)
            overlaps.append(bool(marks.any()))
            marks[...] = True
        if any(overlaps) or not covered.all():
            whole = View.of(buffer, (buffer.size,))
            self._builder.write(whole, self._builder.constant(0, buffer.dtype))
        for (place, source), overlap in zip(pairs, overlaps, strict=True):
            self._builder.write(place, source, adding=overlap, disjoint=not overlap)
        return any(overlaps)

    def narrowed(self, view: View) -> View:
        """`view`, read from only the pieces that it touches."""
        pieces = self._pieces.get(view.buffer)
        if pieces is None:
            return view
        low, high = view.bounds()
        first = bisect.bisect(pieces, low, key=lambda piece: piece.end)
        touched = pieces[first : bisect.bisect_left(pieces, high, key=lambda piece: piece.start)]
        if not touched:
            zero = np.zeros(1, view.dtype)
            gap = self._gaps.setdefault(view.dtype, Buffer(view.dtype, 1, zero))
            return View.of(gap, ()).broadcast(view.shape)
        start, end = touched[0].start, touched[-1].end
        if low < start or high > end or (len(touched) > 1 and 2 * (end - start) > view.buffer.size):
            return view
        source = self._joined(view.buffer, touched)
        return view._replace(buffer=source.buffer, offset=source.offset + view.offset - start)

    def _joined(self, buffer: Buffer, pieces: Sequence[_Piece]) -> View:
        start, end, only = pieces[0].start, pieces[-1].end, pieces[0].source
        if len(pieces) == 1 and only.flattened().strides in ((), (1,)):
            return only
        if (buffer, start, end) not in self._made:
            part = self._builder.empty((end - start,), buffer.dtype)
            self._made[buffer, start, end] = part
            places = [
                (View(part.buffer, x.shape, dense_strides(x.shape), first - start), x)
                for first, _, x in pieces
            ]
            self._fill(part.buffer, places)
        return self._made[buffer, start, end]

    def is_gap(self, view: View) -> bool:
        """Whether `view` is the zeros between pieces, which stand for "nothing to add"."""
        return view.buffer is self._gaps.get(view.dtype)
