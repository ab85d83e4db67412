"""Joining, splitting, repeating and padding, composed from the primitives in `shapes`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tinygrad_ko import trees
from tinygrad_ko.core.origin import depend_on
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import ArrayLike, Shape, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.elementwise import astype, copy, rint
from tinygrad_ko.ops.indexing import take
from tinygrad_ko.ops.shapes import (
    along,
    as_shape,
    broadcast,
    concatenate,
    cut,
    embed,
    moveaxis,
    ravel,
    reshaped,
    sliced,
    stack,
    swapaxes,
)

__all__ = [
    "append", "apply_along_axis", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "block",
    "broadcast_arrays", "column_stack", "delete", "dsplit", "dstack", "flip", "fliplr", "flipud",
    "hsplit", "hstack", "insert", "meshgrid", "pad", "repeat", "resize", "roll", "rollaxis",
    "rot90", "split", "tile", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _with_more_axes(arrays: Iterable[Value], *shapes: Callable[[Shape], Shape]) -> list[Value]:
    """Each array of a rank below `len(shapes)`, reshaped by the function for that rank."""
    parts = map(as_array, arrays)
    return [
        reshaped(x, shape=shapes[x.ndim](x.shape)) if x.ndim < len(shapes) else x for x in parts
    ]


def _one_or_all(arrays: list[Value]) -> Value:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def atleast_1d(*arys: Value) -> Value:
    """Each array with at least one axis."""
    return _one_or_all(_with_more_axes(arys, lambda _: (1,)))


def atleast_2d(*arys: Value) -> Value:
    """Each array with at least two axes: a vector becomes a row."""
    return _one_or_all(_with_more_axes(arys, lambda _: (1, 1), lambda n: (1, *n)))


def atleast_3d(*arys: Value) -> Value:
    """Each array with at least three axes: (n,) becomes (1, n, 1), and (m, n) becomes (m, n, 1)."""
    return _one_or_all(_with_more_axes(map(atleast_2d, arys), tuple, tuple, lambda n: (*n, 1)))


def hstack(tup: Sequence[Value]) -> Value:
    """Join along the second axis, or vectors end to end."""
    parts = [atleast_1d(part) for part in tup]
    return concatenate(parts, int(any(part.ndim > 1 for part in parts)))


def vstack(tup: Sequence[Value]) -> Value:
    """Join along the first axis, with vectors as rows."""
    return concatenate([atleast_2d(part) for part in tup])


def dstack(tup: Sequence[Value]) -> Value:
    """Join along the third axis."""
    return concatenate([atleast_3d(part) for part in tup], 2)


def column_stack(tup: Sequence[Value]) -> Value:
    """Join along the second axis, with vectors as columns."""
    return concatenate(_with_more_axes(tup, lambda _: (1, 1), lambda n: (*n, 1)), 1)


def block(arrays: Any) -> Value:
    """Join nested lists of blocks: the innermost along the last axis, and so on outwards."""
    leaves, structure = trees.flatten(arrays)
    depths = {path.count("[") for path in structure.paths()}
    if len(depths) != 1:
        raise ValueError("block needs lists that hold blocks, all nested equally deep.")
    rank = max(*depths, *map(np.ndim, leaves))

    def joined(item: Any, depth: int) -> Value:
        if depth:
            return concatenate([joined(each, depth - 1) for each in item], -depth)
        return _with_leading_axes(as_array(item), rank)

    return copy(joined(arrays, *depths))


def _with_leading_axes(x: Value, rank: int) -> Value:
    return reshaped(x, shape=(1,) * (rank - x.ndim) + x.shape)


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Value:
    """`arr` with `values` put before the positions `obj`."""
    arr = ravel(arr) if axis is None else as_array(arr)
    axis = normalize_axis_index(axis or 0, arr.ndim)
    values, old = (
        _with_leading_axes(astype(values, arr.dtype), arr.ndim),
        np.arange(arr.shape[axis]),
    )
    obj = obj if isinstance(obj, slice | list) else np.asarray(obj)
    if isinstance(obj, np.ndarray) and obj.ndim == 0:
        values = moveaxis(values, 0, axis)
    places = len(np.insert(old, obj, 0)) - len(old)
    count = values.shape[axis] if places == 1 else places
    values = broadcast(values, shape=(*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    sources = np.insert(old, obj, len(old) + np.arange(count))
    return take(concatenate([arr, values], axis), sources, axis)


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Value:
    """`arr` followed by `values`, by default both flattened."""
    return concatenate([arr, values], axis)


def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Value:
    """`arr` without the positions `obj`."""
    arr = as_array(arr)
    length = arr.size if axis is None else arr.shape[normalize_axis_index(axis, arr.ndim)]
    return take(arr, np.delete(np.arange(length), obj), axis)


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """Cut at the given positions, or into that many parts of nearly equal length."""
    ary = as_array(ary)
    axis = normalize_axis_index(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        edges = as_shape(indices_or_sections)
    elif (count := operator.index(indices_or_sections)) > 0:
        length, longer = divmod(ary.shape[axis], count)
        edges = tuple(i * length + min(i, longer) for i in range(1, count))
    else:
        raise ValueError(f"An array cannot be split into {count} parts.")
    return [cut(ary, axis, *ends) for ends in itertools.pairwise((0, *edges, None))]


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """Cut at the given positions, or into that many equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if np.ndim(indices_or_sections) == 0 and parts[0].shape != parts[-1].shape:
        raise ValueError(
            f"Axis {axis} of shape {np.shape(ary)} does not split into {len(parts)} equal parts. "
            "array_split allows unequal ones."
        )
    return parts


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Value]:
    """`split` along the second axis, or along a vector."""
    return split(ary, indices_or_sections, int(np.ndim(ary) > 1))


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Value]:
    """`split` along the first axis."""
    return split(ary, indices_or_sections, 0)


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Value]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Value, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    x = as_array(x)
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(sliced(x, key=along(axis, i)) for i in range(x.shape[axis]))


def apply_along_axis(
    func1d: Callable[..., Value], axis: int, arr: Value, *args: Any, **kwargs: Any
) -> Value:
    """`func1d` of each line of `arr` along `axis`, in a Python loop. `tk.vmap` is quicker."""
    lines = moveaxis(arr, axis, -1)
    others, axis = lines.shape[:-1], axis % lines.ndim
    if 0 in others:
        raise ValueError(f"An array of shape {np.shape(arr)} has no lines along axis {axis}.")
    results = stack([func1d(lines[index], *args, **kwargs) for index in np.ndindex(others)])
    rank = results.ndim - 1
    results = reshaped(results, shape=others + results.shape[1:])
    return moveaxis(results, range(-rank, 0), range(axis, axis + rank))


def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Value:
    """`a` with `axis` moved to stand before the axis `start`."""
    axis = normalize_axis_index(axis, np.ndim(a))
    start += np.ndim(a) * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


def resize(a: ArrayLike, new_shape: Any) -> Value:
    """The elements of `a`, repeated as often as it takes to fill `new_shape`."""
    a, shape = ravel(a), as_shape(new_shape)
    return take(a if a.size else pad(a, 1), np.resize(np.arange(a.size), shape))


def broadcast_arrays(*args: Value) -> tuple[Value, ...]:
    """The arrays, broadcast to one shape."""
    arrays = [as_array(x) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else broadcast(x, shape=shape) for x in arrays)


def meshgrid(*xi: Value, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    """Coordinate arrays for the grid that the vectors span."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is 'xy' or 'ij', not {indexing!r}.")
    axes = range(len(xi))
    places = [1, 0, *axes[2:]] if indexing == "xy" and len(xi) > 1 else axes
    lines = [
        reshaped(as_array(x), shape=tuple(-1 if axis == place else 1 for axis in axes))
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple(map(copy, lines if sparse else broadcast_arrays(*lines)))


def _repeated(x: Value, outer: Shape, inner: Shape) -> Value:
    """Each axis of `x` tiled `outer` times, with each element repeated `inner` times."""
    spread: list[tuple[int, int]] = []
    for tiles, length, repeats in zip(outer, x.shape, inner, strict=True):
        spread += [(1, tiles)] * (tiles != 1) + [(length, length)] + [(1, repeats)] * (repeats != 1)
    x, shape = reshaped(x, shape=tuple(n for n, _ in spread)), np.prod([outer, x.shape, inner], 0)
    x = broadcast(x, shape=tuple(n for _, n in spread))
    return copy(reshaped(x, shape=as_shape(shape.astype(int))))


def tile(A: ArrayLike, reps: Any) -> Value:
    """`A` laid side by side `reps` times along each axis."""
    x, reps = as_array(A), as_shape(reps)
    ones = (1,) * max(x.ndim, len(reps))
    return _repeated(_with_leading_axes(x, len(ones)), ones[len(reps) :] + reps, ones)


def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> Value:
    """Each element `repeats` times over, by default of the flattened array."""
    a = ravel(a) if axis is None else atleast_1d(a)
    axis = normalize_axis_index(axis or 0, a.ndim)
    if np.ndim(repeats):
        return take(a, np.repeat(np.arange(a.shape[axis]), np.asarray(repeats, int)), axis)
    inner = tuple(operator.index(repeats) if i == axis else 1 for i in range(a.ndim))
    return _repeated(a, (1,) * a.ndim, inner)


def flip(m: ArrayLike, axis: Any = None) -> Value:
    """`m` reversed along `axis`, by default along all."""
    m = as_array(m)
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return sliced(m, key=tuple(slice(None, None, -1 if i in axes else None) for i in range(m.ndim)))


def fliplr(m: ArrayLike) -> Value:
    """`flip` along the second axis."""
    return flip(m, 1)


def flipud(m: ArrayLike) -> Value:
    """`flip` along the first axis."""
    return flip(m, 0)


def rot90(m: ArrayLike, k: int = 1, axes: Any = (0, 1)) -> Value:
    """`m` turned `k` quarter turns, from the first of `axes` toward the second."""
    first, second = normalize_axis_tuple(axes, np.ndim(m))
    m = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(m, first, second) if k % 2 else m


def roll(a: ArrayLike, shift: Any, axis: Any = None) -> Value:
    """`a` shifted along `axis`; what leaves at the end comes back at the start."""
    a = as_array(a)
    if axis is None:
        return reshaped(roll(ravel(a), shift, 0), shape=a.shape)
    a = copy(a)
    for steps, each in np.broadcast(as_shape(shift), as_shape(axis)):
        each = normalize_axis_index(each, a.ndim)
        turns, edge = divmod(-int(steps), a.shape[each] or 1)
        depend_on(turns)
        if edge:
            a = concatenate([cut(a, each, edge, None), cut(a, each, 0, edge)], each)
    return a


_PAD_STATISTICS = {"mean": reductions.mean, "maximum": reductions.max, "minimum": reductions.min}
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", *_PAD_STATISTICS)


def _margins(x: Value, axis: int, widths: list[int], mode: Any, fill: Value) -> list[Value]:
    """What `pad` puts before and after `x` along `axis`."""
    if mode == "constant":
        values = [fill[axis, 0], fill[axis, 1]]
    elif mode in _PAD_STATISTICS:
        value = _PAD_STATISTICS[mode](x, axis, keepdims=True)
        values = [astype(rint(value) if x.dtype.kind in "biu" else value, x.dtype)] * 2
    else:
        sources = np.pad(np.arange(x.shape[axis]), widths, mode)
        ends = sources[: widths[0]], sources[len(sources) - widths[1] :]
        return [take(x, end, axis) if end.size else None for end in ends]
    shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
    return [broadcast(value, shape=shape) for value, shape in zip(values, shapes, strict=True)]


def pad(
    array: ArrayLike, pad_width: Any, mode: str = "constant", constant_values: ArrayLike = 0
) -> Value:
    """`array` with margins of `pad_width`, which is `((before, after), ...)` or broadcasts to it.

    `mode` is constant, edge, reflect, symmetric, wrap, mean, maximum or minimum.
    """
    x, widths = as_array(array), np.asarray(pad_width)
    if mode not in _PAD_MODES:
        raise ValueError(f"The mode of pad is one of {', '.join(_PAD_MODES)}; not {mode!r}.")
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers that are not negative, not {pad_width}.")
    pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    if mode == "constant" and isinstance(constant_values, int | float) and constant_values == 0:
        key = tuple(slice(ends[0], ends[0] + n) for ends, n in zip(pairs, x.shape, strict=True))
        shape = tuple(sum(ends) + n for ends, n in zip(pairs, x.shape, strict=True))
        return embed(x, keys=(key,), shape=shape)
    x, fill = copy(x), broadcast(astype(constant_values, x.dtype), shape=(x.ndim, 2))
    for axis, ends in enumerate(pairs):
        if any(ends):
            before, after = _margins(x, axis, ends, mode, fill)
            x = concatenate([before] * (ends[0] > 0) + [x] + [after] * (ends[1] > 0), axis)
    return x
