"""Shape rules: what a primitive would give, without its arithmetic.

A rule takes the kernel's arguments and gives zeros with the shape, the dtype and the memory order
of the kernel's result. The order matters, since it decides whether a later reshape is a view.
"""

from __future__ import annotations

import functools
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.types import Array, Shape
from tinygrad_ko.ops.contraction import contract, parse
from tinygrad_ko.ops.decompositions import STACKED
from tinygrad_ko.ops.elementwise import requirement
from tinygrad_ko.ops.indexing import gather, last_writer, scatter_add
from tinygrad_ko.ops.shapes import concatenated, embed, with_slice

#: Up to this many elements, a kernel is quicker than working out what it would give.
_SMALL = 4096
_LEAST_MAPPED_BYTES = 1 << 20


def shape_rule(op: Op) -> Callable[..., Any]:
    """The rule of a registered primitive. Where none is known, it is the kernel, run on zeros."""
    if op.shape_rule is not None:
        return op.shape_rule
    if op in _RULES:
        return _RULES[op]
    if op in STACKED:
        return functools.partial(_on_identities, op)
    if op.write_back is None and op.family in _FAMILY_RULES:
        return functools.partial(_FAMILY_RULES[op.family], op)
    return op.kernel


def _corner(x: Any) -> Any:
    """At most two elements along each axis, which is enough to show the order of the axes."""
    return x[(slice(2),) * x.ndim] if getattr(x, "ndim", 0) else x


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Mapped pages cost nothing until they are touched, while the heap's must be cleared."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


def _enlarged(sample: Any, shape: Shape) -> Array:
    """Zeros of `shape`, with the dtype and the memory order of `sample`."""
    if sample.flags.c_contiguous:
        return zeros(shape, sample.dtype)
    order = sorted(range(len(shape)), key=lambda axis: -abs(sample.strides[axis]))
    return zeros([shape[axis] for axis in order], sample.dtype).transpose(np.argsort(order))


def _elementwise(op: Op, /, *args: Any, **params: Any) -> Any:
    if all(getattr(x, "size", 1) <= _SMALL for x in args):
        return op.kernel(*args, **params)
    shape = np.broadcast_shapes(*map(np.shape, args))
    return _enlarged(op.kernel(*map(_corner, args), **params), shape)


def _reduction(op: Op, x: Array, axis: Shape, keepdims: bool) -> Any:
    if x.size <= _SMALL:
        return op.kernel(x, axis=axis, keepdims=keepdims)
    shape = tuple(1 if i in axis else n for i, n in enumerate(x.shape) if keepdims or i not in axis)
    return _enlarged(op.kernel(_corner(x), axis=axis, keepdims=keepdims), shape)


def _contract(a: Array, b: Array, spec: str, **params: Any) -> Array:
    left, right, out = parse(spec)
    lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
    if tuple(map(lengths.get, left)) != a.shape:
        raise ValueError("axes with the same label must match")
    sample = contract.kernel(_corner(a), _corner(b), spec=spec)
    return _enlarged(sample, tuple([lengths[label] for label in out]))


def _concatenate(*parts: Array, axis: int) -> Array:
    others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
    if len(others) > 1:
        raise ValueError("the other axes must match")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return _enlarged(concatenated.kernel(*map(_corner, parts), axis=axis), tuple(shape))


def _embed(*pieces: Array, keys: Any, shape: Shape) -> Array:
    first, dtype = pieces[0], np.result_type(*{piece.dtype for piece in pieces})
    if first.flags.c_contiguous or first.ndim != len(shape):
        return zeros(shape, dtype)
    return _enlarged(np.zeros_like(_corner(first), dtype), shape)


def _assign(x: Array, value: Any, key: Any) -> Array:
    np.broadcast_to(value, np.shape(x[key]))
    return _enlarged(np.array(_corner(x)), x.shape)


def _gather(x: Array, *indices: Any) -> Any:
    """An index that is out of range is found when the program runs."""
    return gather.kernel(x, *[i if type(i) is int else np.zeros_like(i) for i in indices])


def _on_identities(op: Op, /, *matrices: Array, **params: Any) -> Any:
    """Zeros would be singular."""
    identities = [np.zeros_like(x) + np.eye(*x.shape[-2:], dtype=x.dtype) for x in matrices]
    return op.kernel(*identities, **params)


_FAMILY_RULES: dict[Family, Callable[..., Any]] = {
    Family.ELEMENTWISE: _elementwise,
    Family.REDUCTION: _reduction,
}
_RULES: dict[Op, Callable[..., Any]] = {
    contract: _contract,
    concatenated: _concatenate,
    embed: _embed,
    with_slice: _assign,
    gather: _gather,
    scatter_add: lambda values, *indices, shape: zeros(shape, values.dtype),
    last_writer: lambda *indices, shape: np.zeros(shape, np.int64),
    requirement: lambda x, holds, **wording: np.zeros_like(x),
}
