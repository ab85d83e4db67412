"""einsum and NumPy's other products, as sums, diagonals and two-operand contractions."""

from __future__ import annotations

import functools
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import as_array
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops import reductions
from tinygrad_ko.ops.arranging import atleast_1d, flip, pad, unstack
from tinygrad_ko.ops.complex_numbers import conjugate_if_complex
from tinygrad_ko.ops.contraction import contract, matmul
from tinygrad_ko.ops.define import composite
from tinygrad_ko.ops.elementwise import astype, multiply
from tinygrad_ko.ops.kernels import has_nan
from tinygrad_ko.ops.matrices import diagonal
from tinygrad_ko.ops.shapes import moveaxis, ravel, reshape, squeeze, stack, transpose
from tinygrad_ko.ops.windows import windows

__all__ = [
    "convolve", "correlate", "cross", "dot", "einsum", "inner", "kron", "matvec", "outer",
    "tensordot", "vdot", "vecdot", "vecmat",
]  # fmt: skip

_LABELS = string.ascii_uppercase + string.ascii_lowercase  # in the order of NumPy's integer labels
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


@functools.lru_cache(maxsize=1024)
def _parse(spec: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """The labels of each operand and of the result, with `...` spelled out; each label's length."""
    given, arrow, result = spec.replace(" ", "").partition("->")
    terms = given.split(",")

    def refusal(reason: str) -> ValueError:
        return ValueError(f"einsum {spec!r} of {' and '.join(map(str, shapes))}: {reason}.")

    if len(terms) != len(shapes) or not all(map(_TERM.fullmatch, [*terms, result])):
        raise refusal("it needs one term of letters, and at most one `...`, for each operand")
    unnamed = [len(shape) - len(t.replace(".", "")) for t, shape in zip(terms, shapes, strict=True)]
    if any(n < 0 or (n and "." not in term) for n, term in zip(unnamed, terms, strict=True)):
        raise refusal("each term needs one label for each axis")
    spare = "".join(label for label in _LABELS if label not in spec)[: max(unnamed)]
    if not arrow:
        result = "..." + "".join(label for label in _LABELS if given.count(label) == 1)
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, unnamed, strict=True)]
    lengths: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            known = lengths.get(label, 1)
            if length != shape[term.index(label)] or len({1, known, length}) > 2:
                name = "..." if label in spare else label
                raise refusal(f"`{name}` stands for axes of lengths {known} and {length}")
            lengths[label] = known if length == 1 else length
    result = result.replace("...", spare)
    if len(set(result)) < len(result) or not set(spare) <= set(result) <= set(lengths):
        raise refusal("the result's labels must be distinct, come from operands and keep `...`")
    return terms, result, lengths


@functools.lru_cache(maxsize=1024)
def _order(spec: str, shapes: tuple[Shape, ...]) -> list[tuple[int, ...]]:
    """Which operands to contract at each step, so that the intermediate results stay small."""
    stand_ins = [np.broadcast_to(0.0, shape) for shape in shapes]
    path: list[tuple[int, ...]] = np.einsum_path(spec, *stand_ins, optimize=("greedy", 2**62))[0]
    return path[1:]


def _simplified(x: Value, term: str, needed: str, lengths: dict[str, int]) -> tuple[Value, str]:
    """`x` without repeated labels, broadcast axes, or labels that nothing else needs."""
    for label in dict.fromkeys(term):
        while (first := term.index(label)) != (last := term.rindex(label)):
            x = diagonal(x, 0, first, last)
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    spent = [
        i for i, label in enumerate(term) if label not in needed or x.shape[i] != lengths[label]
    ]
    if spent:
        x = reductions.sum(x, tuple(spent), x.dtype)
    return x, "".join(label for i, label in enumerate(term) if i not in spent)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Value]]:
    def term(labels: Any) -> str:
        return "".join("..." if label is ... else _LABELS[label] for label in labels)

    result = "->" + term(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(term, arguments[1::2])) + result, arguments[:-1:2]


def einsum(*operands: Any, optimize: Any = True) -> Value:
    """Einstein summation: `einsum("bij,jk->bik", a, b)`. It always finds its own order.

    Each letter names an axis. Letters that are missing from the result are summed over.

    >>> tk.einsum("bij,jk->bik", tk.ones(8, 2, 3), tk.ones(3, 5)).shape
    (8, 2, 5)
    """
    spec, arrays = (
        (operands[0], operands[1:]) if isinstance(operands[0], str) else _from_sublists(operands)
    )
    arrays = [as_array(x) for x in arrays]
    shapes = tuple(x.shape for x in arrays)
    terms, result, lengths = _parse(spec, shapes)
    dtype = np.result_type(*(x.dtype for x in arrays))
    pending = [(astype(x, dtype, copy=False), term) for x, term in zip(arrays, terms, strict=True)]

    def take_out(index: int, also_needed: str = "") -> tuple[Value, str]:
        x, term = pending.pop(index)
        needed = result + also_needed + "".join(term for _, term in pending)
        return _simplified(x, term, needed, lengths)

    for _ in terms:
        pending.append(take_out(0))
    for group in _order(spec, shapes) if len(terms) > 2 else [range(len(terms))]:
        last, *others = sorted(group, reverse=True)
        b, right = take_out(last)
        for index in others:
            a, left = take_out(index, right)
            needed = result + "".join(term for _, term in pending)
            b, right = _simplified(b, right, needed + left, lengths)
            kept = "".join(label for label in dict.fromkeys(needed) if label in left + right)
            b, right = contract(a, b, spec=f"{left},{right}->{kept}"), kept
        pending.append((b, right))
    x, term = pending[0]
    if term != result:
        return transpose(x, [term.index(label) for label in result])
    return x[()] if x is arrays[0] else x  # a view or a scalar, as in NumPy


def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Value:
    """Sum the product over the pairs `axes`, or over the last `axes` of `a` and first of `b`."""
    a, b = as_array(a), as_array(b)
    ours, theirs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[i] for i in ours] != [b.shape[i] for i in theirs]:
        raise ValueError(
            f"Axes {ours} of shape {a.shape} must match axes {theirs} of shape {b.shape}."
        )
    left = _LABELS[: a.ndim]
    shared = {j: left[i] for i, j in zip(ours, theirs, strict=True)}
    right = "".join(shared.get(j, _LABELS[a.ndim + j]) for j in range(b.ndim))
    result = "".join(label for label in left + right if label not in shared.values())
    return contract(a, b, spec=f"{left},{right}->{result}")


def dot(a: ArrayLike, b: ArrayLike) -> Value:
    """Sum the product over the last axis of `a` and the rows of `b`."""
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return multiply(a, b)
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def inner(a: ArrayLike, b: ArrayLike) -> Value:
    """Sum the product over the last axes."""
    a, b = as_array(a), as_array(b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


def outer(a: ArrayLike, b: ArrayLike) -> Value:
    """The matrix of all products of an element of `a` and one of `b`."""
    return tensordot(ravel(a), ravel(b), 0)


def vdot(a: ArrayLike, b: ArrayLike) -> Value:
    """The dot product of the flattened arrays, with `a` conjugated."""
    return matmul(conjugate_if_complex(ravel(a)), ravel(b))


def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Value:
    """Dot products along `axis`, with `x1` conjugated, broadcast over the other axes."""
    x1 = conjugate_if_complex(x1)
    rows, columns = moveaxis(x1, axis, -1)[..., None, :], moveaxis(x2, axis, -1)[..., None]
    return squeeze(matmul(rows, columns), (-2, -1))


def matvec(x1: ArrayLike, x2: ArrayLike) -> Value:
    """Each matrix of a stack times each vector of a stack."""
    return squeeze(matmul(x1, as_array(x2)[..., None]), -1)


def vecmat(x1: ArrayLike, x2: ArrayLike) -> Value:
    """Each vector of a stack, conjugated, times each matrix of a stack."""
    return squeeze(matmul(conjugate_if_complex(x1)[..., None, :], x2), -2)


def kron(a: ArrayLike, b: ArrayLike) -> Value:
    """The Kronecker product: blocks of `b`, each scaled by an element of `a`."""
    a, b = as_array(a), as_array(b)
    ones = (1,) * max(a.ndim, b.ndim)
    pairs = list(zip(ones[a.ndim :] + a.shape, ones[b.ndim :] + b.shape, strict=True))
    left, right = _LABELS[: len(ones)], _LABELS[26 : 26 + len(ones)]
    left_shape, right_shape = [m for m, _ in pairs], [n for _, n in pairs]
    spec = f"{left},{right}->{''.join(map(str.__add__, left, right))}"
    blocks = contract(reshape(a, left_shape), reshape(b, right_shape), spec=spec)
    return reshape(blocks, [m * n for m, n in pairs])


def cross(
    a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    """The cross product of vectors of length 3. `axis` stands for all three of the other axes."""
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = unstack(a, axisa), unstack(b, axisb)
    if len(u) != 3 or len(v) != 3:
        raise ValueError(f"cross needs vectors of length 3, not of {len(u)} and {len(v)}.")
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axisc)


def _shifts(x: Value, length: int) -> Value:
    return windows(x, size=(length,), stride=(1,), dilation=(1,))


def _correlate(a: Array, v: Array) -> Array:
    return np.correlate(a, v.conj())  # NumPy conjugates it back


def _signal_rule(grad: Value, out: Value, a: Value, v: Value) -> Value:
    grad, v = pad(grad, len(v) - 1), flip(v)
    if type(grad) is type(v) is np.ndarray and not has_nan(result := _correlate(grad, v)):
        return result
    return contract(_shifts(grad, len(v)), v, spec="ij,j->i", zero_wins=True)


def _filter_rule(grad: Value, out: Value, a: Value, v: Value) -> Value:
    if type(grad) is type(a) is np.ndarray and not has_nan(result := _correlate(a, grad)):
        return result
    return contract(grad, _shifts(a, len(v)), spec="i,ij->j", zero_wins=True)


@composite(_signal_rule, _filter_rule, family=Family.BILINEAR, kernel=_correlate, name="correlate")
def correlated(a: Value, v: Value) -> Value:
    """The dot product of `v` with each window of `a`. The kernel never stores the windows."""
    return matmul(_shifts(a, len(v)), v)


def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Value:
    """The convolution of two vectors; `mode` is "full", "same" or "valid"."""
    a, v = sorted(atleast_1d(a, v), key=len, reverse=True)
    overhang = len(v) - 1
    widths = {"full": overhang, "same": (len(v) // 2, overhang // 2), "valid": 0}
    if mode not in widths or a.ndim != 1 or v.ndim != 1 or not v.size:
        raise ValueError(
            "convolve takes two vectors that are not empty, and the mode 'full', 'same' or "
            f"'valid'; not shapes {a.shape} and {v.shape} with {mode!r}."
        )
    return correlated(pad(a, widths[mode]), flip(v))


def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Value:
    """The cross-correlation of two vectors."""
    a, v = atleast_1d(a, conjugate_if_complex(v))
    return convolve(a, flip(v), mode) if len(a) >= len(v) else flip(convolve(v, flip(a), mode))
