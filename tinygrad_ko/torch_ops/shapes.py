"""Functions that rearrange, join and split."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko import ops
from tinygrad_ko.core.origin import depend_on, shape_watcher
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Shape
from tinygrad_ko.ops.shapes import along, as_shape, cut, sliced
from tinygrad_ko.torch_ops.arguments import (
    Dims,
    accepting_axis,
    axis_of,
    promoted,
    unpacked,
    with_rank_of,
)

__all__ = [
    "broadcast_shapes", "broadcast_tensors", "broadcast_to", "cat", "chunk", "clone", "concat",
    "concatenate", "diag", "diag_embed", "diagflat", "diagonal", "dsplit", "flatten", "flip",
    "hsplit", "meshgrid", "moveaxis", "movedim", "narrow", "numel", "permute",
    "repeat_interleave", "reshape", "roll", "rot90", "select", "split", "split_with_sizes",
    "squeeze", "stack", "swapaxes", "swapdims", "t", "tensor_split", "tile", "transpose", "tril",
    "triu", "unbind", "unflatten", "unsqueeze", "vsplit",
]  # fmt: skip


def numel(input: Tensor) -> int:
    """The number of elements."""
    watcher = shape_watcher.get()
    return watcher.size(input.shape) if watcher else math.prod(input.shape)


def clone(input: Tensor, *, memory_format: object = None) -> Tensor:
    """A copy that stays in the graph."""
    return ops.copy(input)


def reshape(input: Tensor, shape: Sequence[int]) -> Tensor:
    """The same elements in another shape; one length may be -1."""
    return ops.reshape(input, shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`input` with the axes from `start_dim` to `end_dim` merged; a view where it can be."""
    start, end, shape = axis_of(input, start_dim), axis_of(input, end_dim), input.shape
    if start > end:
        raise ValueError(f"flatten cannot start at axis {start} and end at axis {end}.")
    return reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """`input` with the axis `dim` split into axes of `sizes`, one of which may be -1."""
    axis = axis_of(input, dim)
    lengths = np.broadcast_to(0, input.shape[axis]).reshape(as_shape(sizes)).shape
    return reshape(input, (*input.shape[:axis], *lengths, *input.shape[axis + 1 :]))


@accepting_axis
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """`input` without those of the axes `dim` that have length 1, by default without all such."""
    axes = range(input.ndim) if dim is None else [axis_of(input, i) for i in as_shape(dim) + more]
    return reshape(input, [n for i, n in enumerate(input.shape) if n != 1 or i not in axes])


@accepting_axis
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new axis of length 1 at position `dim`.

    >>> tk.zeros(2, 3).unsqueeze(1).shape
    (2, 1, 3)
    """
    return ops.expand_dims(input, dim)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two axes exchanged."""
    first, second = axis_of(input, dim0), axis_of(input, dim1)
    return ops.swapaxes(input, first, second) if input.ndim else ops.transpose(input)


swapaxes = swapdims = transpose


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if input.ndim > 2:
        raise ValueError(f"t() takes a matrix, not the shape {input.shape}. Use .mT or permute.")
    return ops.transpose(input)


def permute(
    input: Tensor, *order: int | Sequence[int], dims: Sequence[int] | None = None
) -> Tensor:
    """A view whose axis i is the axis `order[i]` of `input`.

    >>> tk.zeros(8, 32, 32, 3).permute(0, 3, 1, 2).shape
    (8, 3, 32, 32)
    """
    return ops.transpose(input, unpacked(order) if dims is None else dims)


def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """A view with the axes `source` at `destination`, and the others in their old order."""
    return ops.moveaxis(input, source, destination) if input.ndim else ops.transpose(input)


moveaxis = movedim


def expand(input: Tensor, *sizes: int | Sequence[int]) -> Tensor:
    """A read-only view that repeats new axes and those of length 1; -1 keeps a length.

    >>> tk.zeros(3, 1).expand(2, -1, 4).shape
    (2, 3, 4)
    """
    wanted = unpacked(sizes)
    lengths = [input.shape[i] if n == -1 else n for i, n in enumerate(wanted, -len(wanted))]
    return ops.broadcast_to(input, lengths)


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`input.expand(size)`."""
    return expand(input, size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The Tensors, broadcast to one shape."""
    return ops.broadcast_arrays(*tensors)


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that these broadcast to."""
    shape = np.broadcast_shapes(*shapes)
    depend_on(*shape)
    return shape


def sum_to_size(input: Tensor, *size: int | Sequence[int]) -> Tensor:
    """The sum over the axes that broadcasting from `size` would make."""
    shape = unpacked(size)
    if np.broadcast_shapes(shape, input.shape) != input.shape:
        raise ValueError(f"The shape {shape} does not broadcast to {input.shape}.")
    padded = (1,) * (input.ndim - len(shape)) + shape
    return reshape(ops.sum(input, tuple(i for i, n in enumerate(padded) if n == 1)), shape)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Coordinate Tensors for the grid that the vectors span, by default with matrix indexing."""
    vectors = tensors[0] if isinstance(tensors[0], list | tuple) else tensors
    return ops.meshgrid(*vectors, indexing=indexing or "ij")


@accepting_axis
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join Tensors along an existing axis. Those of shape (0,) are passed over."""
    parts = promoted(*tensors)
    return ops.concatenate([x for x in parts if x.shape != (0,)] or parts[:1], dim)


concat = concatenate = cat


@accepting_axis
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join Tensors of one shape along a new axis."""
    return ops.stack(promoted(*tensors), dim)


@accepting_axis
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Views of the given length along `dim`, the last maybe shorter; or of the given lengths.

    >>> [part.shape for part in tk.zeros(5, 3).split(2)]
    [(2, 3), (2, 3), (1, 3)]
    """
    length, sizes = tensor.shape[dim], as_shape(split_size_or_sections)
    if np.ndim(split_size_or_sections):
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ValueError(f"Axis {dim} of shape {tensor.shape} does not split into {sizes}.")
        edges = list(itertools.accumulate(sizes))[:-1]
    elif sizes[0] > 0 or not length:
        edges = list(range(sizes[0], length, sizes[0] or 1))
    else:
        raise ValueError(f"An axis cannot be split into parts of length {sizes[0]}.")
    return tuple(ops.array_split(tensor, edges, dim))


split_with_sizes = split


@accepting_axis
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of equal length along `dim`, of which the last may be shorter.

    >>> q, k, v = tk.zeros(4, 24).chunk(3, dim=-1)
    >>> q.shape
    (4, 8)
    """
    return ops.chunk(input, chunks, dim)


@accepting_axis
def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut at the given positions, or into that many parts of nearly equal length."""
    return tuple(ops.array_split(input, indices_or_sections, dim))


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tk.hsplit`, as a tuple."""
    return tuple(ops.hsplit(input, indices_or_sections))


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tk.vsplit`, as a tuple."""
    return tuple(ops.vsplit(input, indices_or_sections))


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tk.dsplit`, as a tuple."""
    return tuple(ops.dsplit(input, indices_or_sections))


@accepting_axis
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The slices along `dim`, each without that axis."""
    return ops.unstack(input, dim)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements along `dim`, from `start` on."""
    axis, start = axis_of(input, dim), operator.index(start)
    first = start + input.shape[axis] * (start < 0)
    if not 0 <= first <= first + length <= input.shape[axis]:
        raise IndexError(f"Axis {dim} of shape {input.shape} has no {length} elements at {start}.")
    return cut(input, axis, first, first + length)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of the slice `index` of the axis `dim`."""
    return sliced(input, key=(*along(axis_of(input, dim), operator.index(index)), ...))


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A read-only view of windows of `size`, `step` apart; their elements are the last axis."""
    if step < 1:
        raise ValueError(f"The step between windows is at least 1, not {step}.")
    axis = axis_of(input, dimension)
    lines = ops.moveaxis(ops.atleast_1d(input), axis, -1)
    windows = ops.windows(lines, size=(size,), stride=(step,), dilation=(1,))
    return ops.moveaxis(windows, -2, axis) if input.ndim else windows[0]


def tile(input: Tensor, *counts: int | Sequence[int], dims: Sequence[int] | None = None) -> Tensor:
    """`input`, laid side by side `counts[i]` times along each of its last axes."""
    return ops.tile(input, unpacked(counts) if dims is None else dims)


@accepting_axis
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each element `repeats` times over along `dim`, by default of the flattened Tensor.

    >>> tk.tensor([1, 2]).repeat_interleave(2)
    Tensor([1, 1, 2, 2])
    """
    if repeats is None:
        input, repeats = ops.arange(len(input)), input
    return ops.repeat(input, repeats, dim)


def flip(input: Tensor, *axes: int | Sequence[int], dims: Dims = None, axis: Dims = None) -> Tensor:
    """A copy that is reversed along the given axes, by default along all."""
    chosen = unpacked(axes) if axes else axis if dims is None else dims
    return ops.copy(ops.flip(input, chosen if input.ndim else None))


def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """`input`, shifted along `dims`; what leaves at the end comes back at the start."""
    return with_rank_of(
        input, ops.roll(ops.atleast_1d(input), shifts, None if dims == () else dims)
    )


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy that is turned `k` quarter turns, from the first of `dims` toward the second."""
    return ops.copy(ops.rot90(input, k, dims))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of two axes, which becomes the last axis."""
    return ops.diagonal(input, offset, dim1, dim2)


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy of a diagonal of a matrix, or the matrix that has a vector there."""
    return ops.copy(ops.diag(input, diagonal))


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with the flattened `input` on a diagonal."""
    return ops.diagflat(input, offset)


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over the axes `dim1` and `dim2`, with the last axis of `input` on a diagonal."""
    side = input.shape[-1] + abs(offset)
    matrices = ops.matrices.on_diagonal(input, (*input.shape[:-1], side, side), offset)
    return ops.moveaxis(matrices, (-2, -1), (dim1, dim2))


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """`input` with zeros above a diagonal of its last two axes."""
    return ops.tril(input, diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """`input` with zeros below a diagonal of its last two axes."""
    return ops.triu(input, diagonal)
