"""Central differences as in the textbook. They share no code with autodiff, so they can test it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinygrad_ko.core import views
from tinygrad_ko.core.cuts import cuts_allowed
from tinygrad_ko.core.dtypes import check_dtype
from tinygrad_ko.core.modes import no_grad
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.core.types import Array, ArrayLike, Value
from tinygrad_ko.ops import inplace

#: `value_at(index, number)` is f with that one element of x replaced.
_ValueAt = Callable[[tuple[int, ...], complex], float]


def numerical_gradient(f: Callable[[Any], Value], x: ArrayLike, h: float = 1e-4) -> Array:
    """Estimate a gradient as (f(x + h) - f(x - h)) / 2h, for one element of `x` at a time.

    Args:
        f: A function from an array to one number. It gets float64 values, whatever the dtype of
            `x`. It may also ignore its argument and read `x` itself, since a Tensor or a float
            ndarray is changed in place.
        x: The point. It is restored exactly after each call, even if `f` writes to it.
        h: The step.

    Returns:
        A float64 ndarray of the shape of `x`. For complex `x` it is complex128, and its imaginary
        part holds the slopes along the imaginary parts of `x`.

    Examples:
        >>> tk.numerical_gradient(lambda x: np.sum(x**2), np.array([3.0, 4.0])).round(6)
        array([6., 8.])
    """
    if not 0 < h < math.inf:
        raise ValueError(f"The step h must be a positive number, not {h}.")
    values = np.array(x.numpy() if isinstance(x, Tensor) else x)
    check_dtype(values.dtype)
    in_place = isinstance(x, np.ndarray) and x.dtype.kind in "fc" and x.flags.writeable
    # Steps that x can hold exactly, so that rounding neither tilts nor swallows them.
    size = np.abs(values if in_place else _double(values))
    with np.errstate(invalid="ignore"):
        steps = np.maximum((size + float(h)) - size, np.spacing(size)).astype(float)
    values = _double(values)
    gradient, directions = np.zeros_like(values), (1, 1j) if values.dtype.kind == "c" else (1,)
    perturbing = _tensor_at(f, x) if isinstance(x, Tensor) else _array_at(f, x, in_place)
    with perturbing as value_at, cuts_allowed():
        for index in np.ndindex(values.shape):
            centre, step = values[index].item(), float(steps[index])
            for unit in directions:
                rise = value_at(index, centre + unit * step) - value_at(index, centre - unit * step)
                gradient[index] += unit * rise / (2 * step)
    if isinstance(x, np.ndarray) and x.size and not in_place and not gradient.any():
        _require_use_of_argument(f, x)
    return gradient


@contextmanager
def _array_at(f: Callable[[Any], Value], x: Any, in_place: bool) -> Iterator[_ValueAt]:
    argument = x if in_place and x.dtype.char in "dD" else _double(x)
    arrays = [argument, x] if in_place and argument is not x else [argument]
    originals = [array.copy() for array in arrays]

    def value_at(index: tuple[int, ...], number: complex) -> float:
        try:
            for array in arrays:
                array[index] = number
            return _number(f(argument))
        finally:
            for array, original in zip(arrays, originals, strict=True):
                array[...] = original

    yield value_at


@contextmanager
def _tensor_at(f: Callable[[Any], Value], x: Tensor) -> Iterator[_ValueAt]:
    root = views.root_of(x)  # `x` may be a view, such as `parameter.data`, while `f` reads its base
    original, values = root._array, _double(x._array)

    def hold(array: Array) -> None:
        previous, root._array = root._array, array
        views.refresh(root, previous)

    def value_at(index: tuple[int, ...], number: complex) -> float:
        moved = values.copy()
        moved[index] = number
        hold(_double(original))
        with no_grad():
            inplace.write(x, wrap(moved))
        return _number(f(x.copy()))

    try:
        yield value_at
    finally:
        hold(original)


def _double(x: Any) -> Array:
    return np.array(x, complex if np.iscomplexobj(x) else float)


def _number(result: Value) -> float:
    array = np.asarray(result.numpy() if isinstance(result, Tensor) else result)
    if array.size != 1 or array.dtype.kind not in "fiub":
        got = f"an array of shape {array.shape}" if array.size != 1 else repr(result)
        raise ValueError(f"numerical_gradient needs f to return one real number, not {got}.")
    return float(array.item())


def _require_use_of_argument(f: Callable[[Any], Value], x: Array) -> None:
    """Zeros would be a wrong answer if `f` reads `x` itself, of which only a copy was moved."""
    try:
        f(None)
    except Exception:
        return
    kind = "read-only" if x.dtype.kind in "fc" else f"of dtype {x.dtype}"
    raise ValueError(
        f"f ignores its argument, and x is {kind}, so it cannot be perturbed in place. "
        "Pass the writable float array, or the Tensor, that f reads."
    )


def gradient_descent(
    f: Callable[[Any], Value],
    init_x: ArrayLike,
    lr: float = 0.01,
    step_num: int = 100,
    *,
    return_path: bool = False,
) -> Value:
    """Minimise `f` by repeating x = x - lr * numerical_gradient(f, x).

    Args:
        f: A function from an array to one number.
        init_x: The starting point, which is not changed.
        lr: The learning rate.
        step_num: The number of steps.
        return_path: Whether to return every point on the way as well.

    Returns:
        The end point in float64, as a Tensor if `init_x` is one. With `return_path`, a pair of that
        and an ndarray of shape (step_num + 1, *init_x.shape), whose first row is `init_x`.

    Examples:
        >>> end, path = tk.gradient_descent(np.square, [4.0], 0.25, 2, return_path=True)
        >>> path.round(6).tolist()
        [[4.0], [2.0], [1.0]]
    """
    as_given: Callable[[Array], Value] = Tensor if isinstance(init_x, Tensor) else np.asarray
    x = np.array(init_x.numpy() if isinstance(init_x, Tensor) else init_x)
    check_dtype(x.dtype)
    x = _double(x)
    path = [x.copy()]
    for _ in range(step_num):
        x -= lr * numerical_gradient(f, as_given(x))
        if return_path:
            path.append(x.copy())
    return (as_given(x), np.array(path)) if return_path else as_given(x)
