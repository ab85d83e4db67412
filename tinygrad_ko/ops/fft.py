"""`np.fft`, differentiated. Every transform is one linear primitive, after padding or cropping."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops.arranging import roll
from tinygrad_ko.ops.define import batched_as_is, primitive
from tinygrad_ko.ops.elementwise import as_float, as_real, astype, divide
from tinygrad_ko.ops.kernels import SMALL
from tinygrad_ko.ops.shapes import as_shape, cut, embed

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

#: For each `norm`, the power of the length by which the forward transform divides.
_POWERS = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
_NORMS = {power: norm for norm, power in _POWERS.items()}


class Transform(NamedTuple):
    """y[k] = sum(x[j] * exp(sign * 2 pi i j k / n)) / n ** power, along each of `axes`."""

    axes: Shape  # distinct and negative
    lengths: Shape
    sign: int
    power: float
    #: "input" or "output": that side is real, and the other has half of the last of `axes`.
    real: str = ""
    #: Whether a frequency of that half counts twice where it stands for its mirror image too.
    doubles: bool = False

    def adjoint(self) -> Transform:
        real = {"input": "output", "output": "input", "": ""}[self.real]
        return self._replace(sign=-self.sign, real=real)

    def shape(self, side: str) -> Shape:
        """The lengths of `axes` in the "input" or in the "output"."""
        if self.real in ("", side):
            return self.lengths
        return (*self.lengths[:-1], self.lengths[-1] // 2 + 1)

    def multiplicities(self) -> Array:
        """For each frequency of the half spectrum, how many of the whole it stands for."""
        n = self.lengths[-1]
        return np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2)


def _fourier(x: Array, transform: Transform) -> Array:
    axes, lengths, sign, power, real, doubles = transform
    if not power and x.dtype.char in "fF" and x.size > SMALL:
        out = _fourier(x, transform._replace(power=1.0))  # unscaled, NumPy computes in float64
        out *= math.prod(lengths)
        return out
    forward, inverse = _NORMS[power], _NORMS[1 - power]
    if not real:
        if sign < 0:
            return np.fft.fftn(x, lengths, axes, forward)  # type: ignore[arg-type]
        return np.fft.ifftn(x, lengths, axes, inverse)  # type: ignore[arg-type]
    counts = transform.multiplicities().astype(x.real.dtype).reshape(-1, *[1] * (-1 - axes[-1]))
    if real == "output":
        x = x.conj() if sign < 0 else x
        return np.fft.irfftn(x if doubles else x * (1 / counts), lengths, axes, inverse)  # type: ignore[arg-type]
    half = np.fft.rfftn(x, lengths, axes, forward)  # type: ignore[arg-type]
    if doubles:
        half *= counts
    return half if sign < 0 else np.conjugate(half, out=half)


def _fourier_shape(x: Array, transform: Transform) -> Array:
    shape = list(x.shape)
    for axis, length in zip(transform.axes, transform.shape("output"), strict=True):
        shape[axis] = length
    dtype = x.real.dtype if transform.real == "output" else np.result_type(x, 1j)
    return np.zeros_like(x, dtype, shape=shape)


fourier: Op = batched_as_is(
    primitive(
        "fft",
        _fourier,
        Family.LINEAR,
        (lambda grad, out, x, transform: fourier(grad, transform=transform.adjoint()),),
        shape_rule=_fourier_shape,
    )
)


def _resized(x: Value, axes: Shape, lengths: Shape) -> Value:
    """`x` cropped, or padded with zeros at the end."""
    shape = list(x.shape)
    for axis, length in zip(axes, lengths, strict=True):
        shape[axis] = length
        if length < x.shape[axis]:
            x = cut(x, x.ndim + axis, 0, length)
    if x.shape == tuple(shape):
        return x
    return embed(x, keys=(tuple(map(slice, x.shape)),), shape=tuple(shape))


def _transformed(
    name: str, x: Value, lengths: Sequence[Any], axes: Sequence[int], norm: Any, real: str
) -> Value:
    """A length of None is the natural one. The names of inverse transforms start with an i."""
    if (norm := "backward" if norm is None else norm) not in _POWERS:
        raise ValueError(f'{name}: norm is "backward", "ortho" or "forward", not {norm!r}.')
    if len(lengths) != len(axes):
        raise ValueError(f"{name} got {len(lengths)} lengths for {len(axes)} axes.")
    x = as_real(x, name) if real == "input" else as_float(x)
    x = astype(x, np.promote_types(x.dtype, np.float32), copy=False)
    axes = [normalize_axis_index(axis, x.ndim) - x.ndim for axis in axes]
    natural = [x.shape[axis] for axis in axes]
    if real and not axes:
        raise ValueError(f"{name} needs at least one axis.")
    if real == "output":
        natural[-1] = 2 * (natural[-1] - 1)
    lengths = [m if n is None else operator.index(n) for n, m in zip(lengths, natural, strict=True)]
    if min(lengths, default=1) < 1:
        raise ValueError(f"{name} of shape {x.shape} cannot have the lengths {tuple(lengths)}.")
    sign, power = (1, 1 - _POWERS[norm]) if name[0] == "i" else (-1, _POWERS[norm])
    steps = [Transform(tuple(axes), tuple(lengths), sign, power, real, real == "output")]
    if not 0 < len(set(axes)) == len(axes):  # as in NumPy, an axis is transformed each time
        steps = [Transform((a,), (n,), sign, power) for a, n in zip(axes, lengths, strict=True)]
        steps[-1:] = [last._replace(real=real, doubles=real == "output") for last in steps[-1:]]
        steps = steps if real == "output" else steps[::-1]
    for step in steps:
        x = fourier(_resized(x, step.axes, step.shape("input")), transform=step)
    return x


def _documented(function: Callable[..., Value], name: str) -> Callable[..., Value]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`np.fft.{name}`. A length pads the input with zeros, or crops it."
    return function


def _along_one_axis(name: str, real: str = "") -> Callable[..., Value]:
    def transform(a: Value, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
        return _transformed(name, a, [n], [axis], norm, real)

    return _documented(transform, name)


def _along_axes(name: str, real: str = "") -> Callable[..., Value]:
    default = (-2, -1) if name.endswith("2") else None

    def transform(a: Value, s: Any = None, axes: Any = default, norm: str | None = None) -> Value:
        a = as_array(a)
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else as_shape(axes)
        if s is None:
            return _transformed(name, a, [None] * len(axes), axes, norm, real)
        lengths = [a.shape[axis] if n == -1 else n for n, axis in zip(s, axes, strict=True)]
        return _transformed(name, a, lengths, axes, norm, real)

    return _documented(transform, name)


fft, ifft = _along_one_axis("fft"), _along_one_axis("ifft")
rfft, irfft = _along_one_axis("rfft", "input"), _along_one_axis("irfft", "output")
hfft, ihfft = _along_one_axis("hfft", "output"), _along_one_axis("ihfft", "input")
fft2, ifft2, fftn, ifftn = map(_along_axes, ("fft2", "ifft2", "fftn", "ifftn"))
rfft2, rfftn = _along_axes("rfft2", "input"), _along_axes("rfftn", "input")
irfft2, irfftn = _along_axes("irfft2", "output"), _along_axes("irfftn", "output")


def _shifted(x: Value, axes: Any, direction: int) -> Value:
    x = as_array(x)
    axes = range(x.ndim) if axes is None else as_shape(axes)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def fftshift(x: ArrayLike, axes: Any = None) -> Value:
    """A spectrum with its zero frequency moved to the middle."""
    return _shifted(x, axes, 1)


def ifftshift(x: ArrayLike, axes: Any = None) -> Value:
    """The reverse of `fftshift`."""
    return _shifted(x, axes, -1)


def fftfreq(n: int, d: Value = 1.0) -> Tensor:
    """The frequencies of `fft` for `n` samples that lie `d` apart."""
    return divide(Tensor(np.fft.fftfreq(n)), d)


def rfftfreq(n: int, d: Value = 1.0) -> Tensor:
    """The frequencies of `rfft` for `n` samples that lie `d` apart."""
    return divide(Tensor(np.fft.rfftfreq(n)), d)
