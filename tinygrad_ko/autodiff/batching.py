"""How each structural primitive runs on a whole batch, whose axis always comes first.

A rule takes the batch's size, which operands have that axis, the operands and the parameters.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Shape, Value
from tinygrad_ko.ops.contraction import contract, matmul, matmul_spec, parse
from tinygrad_ko.ops.decompositions import STACKED
from tinygrad_ko.ops.elementwise import where
from tinygrad_ko.ops.indexing import gather, last_writer, scatter, scatter_add
from tinygrad_ko.ops.shapes import (
    Key,
    broadcast,
    concatenated,
    embed,
    reshaped,
    sliced,
    transposed,
    with_slice,
)
from tinygrad_ko.ops.windows import windows

Mapped = Sequence[bool]
_ALL = slice(None)


def batching_rule(op: Op, count: int, params: dict[str, Any]) -> Callable[..., Value] | None:
    """The rule for `op` on `count` operands, if its family or this file gives one."""
    if op.batching_rule is not None:
        return op.batching_rule
    if op in _RULES:
        return _RULES[op]
    if op in STACKED:
        return lambda size, mapped, /, *xs, **params: op(*_all_mapped(size, mapped, xs), **params)
    if op.family is Family.ELEMENTWISE:
        return lambda size, mapped, /, *xs, **params: op(*_aligned(mapped, xs), **params)
    along_one_axis = type(op) is Op and op.body is None and count == 1 and list(params) == ["axis"]
    if op.family is Family.REDUCTION or along_one_axis:
        return lambda size, mapped, x, axis, **params: op(x, axis=_shifted(axis), **params)
    return None


def repeated(x: Value, size: int) -> Value:
    """The batch in which every example is `x`."""
    x = as_array(x)
    return broadcast(x, shape=(size, *x.shape))


def batch_spec(spec: str, mapped: Mapped, summed: bool = False) -> str:
    """The contraction `spec` for each example, or else its sum over the examples."""
    label = next(c for c in map(chr, itertools.count(ord("A"))) if c.isalpha() and c not in spec)
    left, right, out = parse(spec)
    return f"{label * mapped[0]}{left},{label * mapped[1]}{right}->{label * (not summed)}{out}"


def _shifted(axis: Any) -> Any:
    return tuple(map(_shifted, axis)) if isinstance(axis, tuple) else axis + (axis >= 0)


def _all_mapped(size: int, mapped: Mapped, operands: Sequence[Value]) -> list[Value]:
    return [x if has else repeated(x, size) for has, x in zip(mapped, operands, strict=True)]


def _with_rank(batch: Value, rank: int) -> Value:
    """`batch` with examples of `rank` axes, so that broadcasting leaves its first axis alone."""
    added = (1,) * (rank + 1 - batch.ndim)
    return reshaped(batch, shape=(batch.shape[0], *added, *batch.shape[1:])) if added else batch


def _rank(mapped: Mapped, operands: Sequence[Value]) -> int:
    return max(getattr(x, "ndim", 0) - has for has, x in zip(mapped, operands, strict=True))


def _aligned(mapped: Mapped, operands: Sequence[Value]) -> list[Value]:
    rank = _rank(mapped, operands)
    return [_with_rank(x, rank) if has else x for has, x in zip(mapped, operands, strict=True)]


def _own_rows(size: int, mapped: Mapped, indices: Sequence[Value]) -> list[Value]:
    """`indices`, after one more that sends each example to its own row."""
    return [_with_rank(np.arange(size), _rank(mapped, indices)), *_aligned(mapped, indices)]


def _gather(size: int, mapped: Mapped, x: Value, *indices: Value) -> Value:
    if mapped[0]:
        return gather(x, *_own_rows(size, mapped[1:], indices))
    return gather(x, *_aligned(mapped[1:], indices))


def _scatter_add(size: int, mapped: Mapped, values: Value, *indices: Value, shape: Shape) -> Value:
    values = values if mapped[0] else repeated(values, size)
    return scatter_add(values, *_own_rows(size, mapped[1:], indices), shape=(size, *shape))


def _scatter(size: int, mapped: Mapped, x: Value, values: Value, *indices: Value) -> Value:
    return scatter(
        *_all_mapped(size, mapped[:2], (x, values)), *_own_rows(size, mapped[2:], indices)
    )


def _last_writer(size: int, mapped: Mapped, *indices: Value, shape: Shape) -> Value:
    rows = _own_rows(size, mapped, indices)
    per_example = math.prod(np.broadcast_shapes(*(index.shape for index in rows))[1:])
    writer = last_writer(*rows, shape=(size, *shape))
    return where(writer < 0, writer, writer % max(per_example, 1))


def _with_slice(size: int, mapped: Mapped, x: Value, value: Value, key: Key) -> Value:
    x = x if mapped[0] else repeated(x, size)
    if mapped[1]:
        value = _with_rank(value, np.broadcast_to(0, x.shape[1:])[key].ndim)
    return with_slice(x, value, key=(_ALL, *key))


def _embed(size: int, mapped: Mapped, *pieces: Value, keys: Sequence[Key], shape: Shape) -> Value:
    keys = tuple((_ALL, *key) for key in keys)
    return embed(*_all_mapped(size, mapped, pieces), keys=keys, shape=(size, *shape))


def _matmul(size: int, mapped: Mapped, a: Value, b: Value) -> Value:
    spec, a_shape, b_shape = matmul_spec(a.shape[mapped[0] :], b.shape[mapped[1] :])
    a = reshaped(a, shape=(size,) * mapped[0] + a_shape)
    return contract(
        a, reshaped(b, shape=(size,) * mapped[1] + b_shape), spec=batch_spec(spec, mapped)
    )


def _reshape(size: int, mapped: Mapped, x: Value, shape: Shape) -> Value:
    return reshaped(x, shape=(size, *shape))


_RULES: dict[Op, Callable[..., Value]] = {
    reshaped: _reshape,
    transposed: lambda size, mapped, x, axes: transposed(x, axes=(0, *_shifted(axes))),
    broadcast: lambda size, mapped, x, shape: broadcast(
        _with_rank(x, len(shape)), shape=(size, *shape)
    ),
    sliced: lambda size, mapped, x, key: sliced(x, key=(_ALL, *key)),
    concatenated: lambda size, mapped, *parts, axis: concatenated(
        *_all_mapped(size, mapped, parts), axis=axis + 1
    ),
    contract: lambda size, mapped, a, b, spec, **params: contract(
        a, b, spec=batch_spec(spec, mapped), **params
    ),
    windows: lambda size, mapped, x, /, **params: windows(x, **params),
    matmul: _matmul,
    embed: _embed,
    with_slice: _with_slice,
    gather: _gather,
    scatter: _scatter,
    scatter_add: _scatter_add,
    last_writer: _last_writer,
}
