"""Seeded random draws, made of integer ops so that `jit` and `vmap` treat them like any other.

The whole state is one 64-bit counter. Each draw steps it and mixes it into a key, and each element
is a hash of that key and of the element's position.
"""

from __future__ import annotations

import math
import operator
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko.core.modes import current_mode, is_traced
from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import Tensor, as_array, as_operand, as_tensor
from tinygrad_ko.core.types import Array, ArrayLike, Shape, Value
from tinygrad_ko.ops.complex_numbers import from_parts
from tinygrad_ko.ops.define import composite
from tinygrad_ko.ops.elementwise import (
    add,
    astype,
    cos,
    floor,
    log,
    minimum,
    multiply,
    require,
    sqrt,
    where,
)
from tinygrad_ko.ops.indexing import take, take_along_axis
from tinygrad_ko.ops.reductions import cumsum
from tinygrad_ko.ops.shapes import as_shape
from tinygrad_ko.ops.statistics import argsort

__all__ = [
    "get_rng_state", "manual_seed", "multinomial", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm", "set_rng_state",
]  # fmt: skip

_STEP = np.uint64(0x9E3779B97F4A7C15)  # this and the constants of `_mix` are SplitMix64's
_stepping = threading.Lock()


@dataclass(slots=True)
class _Stream:
    counter: Array
    forks: int = 0  # of the process, since the last seed


_shared = _Stream(np.array(int.from_bytes(os.urandom(8)), np.uint64))
_stream = ContextVar("stream", default=_shared)


class _State(Tensor):
    """The counter of the stream in use. It is one Tensor for all, as compiled code holds it."""

    __slots__ = ()

    def __init__(self) -> None:
        self._node = self._grad = self._view_of = self._views = None

    @property
    def _array(self) -> Array:
        return _stream.get().counter

    @_array.setter
    def _array(self, counter: Array) -> None:
        _stream.get().counter = counter


_state = _State()


@contextmanager
def fork_rng() -> Iterator[None]:
    """Draw from a private copy of the stream, which other threads and later code do not see."""
    token = _stream.set(_Stream(_state._array))
    try:
        yield
    finally:
        _stream.reset(token)


def _count_fork() -> None:
    _stream.get().forks += 1


def _branch_off() -> None:
    """Each forked process gets a stream of its own, which follows from the parent's seed."""
    global _stepping
    _stepping, forks = threading.Lock(), np.uint64(_stream.get().forks)
    for stream in (_shared, _stream.get()):
        stream.counter = np.asarray(_mix(~stream.counter, forks))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_off)


def manual_seed(seed: int) -> None:
    """Make every later draw, initializer and shuffle reproducible.

    >>> tk.manual_seed(7)
    >>> first = tk.randn(3).tolist()
    >>> tk.manual_seed(7)
    >>> tk.randn(3).tolist() == first
    True
    """
    _state.data = np.array(operator.index(seed) % 2**64, np.uint64)
    _stream.get().forks = 0


seed = manual_seed


def get_rng_state() -> Tensor:
    """The place in the random stream, as one uint64, for `set_rng_state`."""
    return _state.detach()


def set_rng_state(state: Value) -> None:
    """Go back to a place in the random stream that `get_rng_state` gave."""
    state = as_tensor(state)
    if state.dtype.kind not in "iu" or state.size != 1:
        raise ValueError("A random state is the one integer that tk.get_rng_state() gives.")
    _state.data = state.astype(np.uint64).reshape(())


@composite(family=Family.ELEMENTWISE, name="random_key")
def _mix(key: Value, position: Value) -> Value:
    """64 random bits for each uint64 `position`. Unlike operators, ufuncs wrap in silence."""
    bits = add(multiply(position, _STEP), key)
    bits = multiply(bits ^ (bits >> 30), np.uint64(0xBF58476D1CE4E5B9))
    bits = multiply(bits ^ (bits >> 27), np.uint64(0x94D049BB133111EB))
    return bits ^ (bits >> 31)


def scrambled(position: Value, low: Value, high: Value) -> Value:
    """32 random bits from three uint32s. The compiler calls it on its vectors too."""
    bits = position * 0x9E3779B9 + low
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) ^ high
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits ^ (bits >> 16)) * 0x27D4EB2F


@composite(family=Family.ELEMENTWISE, name="random_bits")
def _mix_narrow(key: Value, position: Value) -> Value:
    """32 random bits for each uint32 `position`, cheaper than `_mix`."""
    with np.errstate(over="ignore"):
        return scrambled(position, astype(key, np.uint32), astype(key >> 32, np.uint32))


def _next_key() -> Value:
    with _stepping:
        _state.data = state = _state + _STEP
    key = _mix(state, np.uint64(0))
    for observer in reversed(current_mode.get().observers):
        for example in observer.example_indices():
            key = _mix(key, example.astype(np.uint64))
    return key


def random_bits(shape: Shape, wide: bool) -> Value:
    """A draw of uint64s if `wide`, and else of uint32s."""
    if any(length < 0 for length in shape):
        raise ValueError(f"A random draw cannot have the negative lengths of {shape}.")
    positions = np.arange(math.prod(shape), dtype=np.uint64 if wide else np.uint32).reshape(shape)
    # A tracer is to see the plain positions, whose pattern shows how they follow from the shape.
    operand = as_tensor(positions) if is_traced() else positions
    return (_mix if wide else _mix_narrow)(_next_key(), operand)


def _shape(size: Any, *parameters: Value) -> Shape:
    """`size`, by default the shape of the distribution's parameters."""
    shapes = [getattr(parameter, "shape", ()) for parameter in parameters]
    shape = np.broadcast_shapes(*shapes) if size is None else as_shape(size)
    if any(shapes) and np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(f"Parameters of shapes {shapes} do not fit a draw of size {shape}.")
    return shape


def _float_type(dtype: DTypeLike | None, *parameters: Value) -> DTypeLike:
    """`dtype`, by default that of the distribution's parameters."""
    given = [getattr(parameter, "dtype", 0.0) for parameter in parameters]
    return np.result_type(0.0, *given) if dtype is None else dtype


def _checked(parameter: Value, holds: Value, message: str) -> Value:
    checked = require(parameter, holds, message)
    return checked if isinstance(parameter, Tensor) else parameter  # a number stays weakly typed


def _complex_draw(draw: Callable[..., Tensor], size: Any, dtype: np.dtype[Any]) -> Tensor:
    return from_parts(draw(size, np.finfo(dtype).dtype), draw(size, np.finfo(dtype).dtype))


def random(size: Any = None, dtype: Any = None) -> Tensor:
    """Floats drawn uniformly from [0, 1)."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        return _complex_draw(random, size, dtype)
    if dtype.kind == "V":  # bfloat16 is cut to its eight digits, since rounding could reach 1
        return as_tensor(astype(floor(random(size, np.float32) * 256) / 256, dtype))
    if dtype.kind != "f":
        raise TypeError(f"This draw gives floats, not {dtype}. For integers, use tk.randint.")
    wide = dtype.itemsize > 4
    digits = min(np.finfo(dtype).nmant + 1, 53)
    bits = random_bits(_shape(size), wide) >> ((64 if wide else 32) - digits)
    result: Tensor = astype(bits, dtype) * 2.0**-digits
    return result


def standard_normal(size: Any = None, dtype: DTypeLike | None = None) -> Tensor:
    """Normal draws of mean 0 and variance 1, by the Box-Muller transform."""
    if np.dtype(dtype).kind == "c":
        return _complex_draw(standard_normal, size, np.dtype(dtype)) * math.sqrt(0.5)
    if np.dtype(dtype).kind == "V":  # bfloat16
        return as_tensor(astype(standard_normal(size, np.float32), np.dtype(dtype)))
    radius = sqrt(-2 * log(1 - random(size, dtype)))
    return radius * cos(2 * math.pi * random(size, dtype))


def uniform(
    low: Value = 0.0, high: Value = 1.0, size: Any = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Floats drawn uniformly between `low` and `high`, to which gradients flow."""
    low, high = as_operand(low), as_operand(high)
    dtype = _float_type(dtype, low, high)
    draw = random(_shape(size, low, high), dtype)
    return as_tensor(draw * (high - low) + low).to(dtype)


def normal(
    loc: Value = 0.0, scale: Value = 1.0, size: Any = None, dtype: DTypeLike | None = None
) -> Tensor:
    """Normal draws of mean `loc` and standard deviation `scale`, to which gradients flow."""
    loc, scale = as_operand(loc), as_operand(scale)
    scale = _checked(scale, scale >= 0, "A standard deviation cannot be {}.")
    dtype = _float_type(dtype, loc, scale)
    draw = standard_normal(_shape(size, loc, scale), dtype)
    return as_tensor(draw * scale + loc).to(dtype)


def exponential(scale: Value = 1.0, size: Any = None, dtype: DTypeLike | None = None) -> Tensor:
    """Exponential draws of mean `scale`, to which gradients flow."""
    scale = as_operand(scale)
    scale = _checked(scale, scale >= 0, "The mean of an exponential draw cannot be {}.")
    dtype = _float_type(dtype, scale)
    return as_tensor(-log(1 - random(_shape(size, scale), dtype)) * scale).to(dtype)


def bernoulli(p: Value = 0.5, size: Any = None) -> Tensor:
    """Booleans that are true with probability `p`."""
    p = as_operand(p)
    p = _checked(p, (p >= 0) & (p <= 1), "A probability must lie in [0, 1], but one is {}.")
    return as_tensor(random(_shape(size, p), np.float32) < p)


def randint(low: int, high: Any = None, size: Any = None, dtype: DTypeLike = int) -> Tensor:
    """Integers drawn uniformly from [low, high), or from [0, low)."""
    if isinstance(high, tuple | list) and size is None:  # PyTorch's randint(high, size)
        high, size = None, high
    low, high = (0, operator.index(low)) if high is None else map(operator.index, (low, high))
    limits = np.iinfo(dtype)
    if not limits.min <= low < high <= limits.max + 1 or high - low > 2**63:
        raise ValueError(f"Cannot draw {limits.dtype} from [{low}, {high}).")
    offsets = random_bits(_shape(size), wide=True) % np.uint64(high - low)
    return as_tensor(astype(offsets + np.uint64(low % 2**64), dtype))


def permutation(x: Value) -> Tensor:
    """`x` shuffled along its first axis, or a shuffled `arange(x)`."""
    x = as_array(x)
    order = as_tensor(argsort(random(len(x) if x.ndim else operator.index(x))))
    return as_tensor(take(x, order, 0)) if x.ndim else order


def multinomial(weights: ArrayLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Indices along the last axis, drawn in proportion to `weights`, as in PyTorch."""
    weights = astype(weights, np.float64)
    valid = (weights >= 0) & (weights < math.inf)
    weights = require(weights, valid, "A weight must be finite and not negative, but one is {}.")
    positive = (weights > 0).sum(-1, keepdims=True)
    enough = positive >= (1 if replacement else num_samples)
    weights = require(weights, enough, "Too few weights are positive for this many samples.")
    if not replacement:  # a race of exponential waiting times
        speeds = weights / (exponential(size=weights.shape) + 1e-300)
        return as_tensor(argsort(-speeds)[..., :num_samples].copy())
    edges = cumsum(weights, -1)
    points = random((*weights.shape[:-1], num_samples)) * edges[..., -1:]
    chosen = np.zeros(points.shape, int)
    last = weights.shape[-1] - 1
    for step in reversed(range(last.bit_length())):  # a binary search, one bit at a time
        further = minimum(chosen + 2**step, last)
        chosen = where(points >= take_along_axis(edges, further - 1, -1), further, chosen)
    return as_tensor(chosen)


def choice(a: Value, size: Any = None, replace: bool = True, p: Value = None) -> Tensor:
    """Elements of `a`, or of `arange(a)`, drawn uniformly or with the probabilities `p`."""
    a, shape = as_array(a), _shape(size)
    count = len(a) if a.ndim else operator.index(a)
    weights = np.broadcast_to(1.0, count) if p is None else as_array(p)
    if weights.shape != (count,):
        raise ValueError(f"p needs {count} probabilities, but has the shape {weights.shape}.")
    if p is None and replace:
        indices = randint(count, size=shape)
    else:
        indices = multinomial(weights, math.prod(shape), replace).reshape(shape)
    return as_tensor(take(a, indices, 0)) if a.ndim else indices


def randperm(n: int) -> Tensor:
    """The integers below `n`, shuffled."""
    return permutation(operator.index(n))


def rand(*shape: Any, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Uniform draws from [0, 1): `rand(2, 3)` or `rand((2, 3))`."""
    return random(shape[0] if len(shape) == 1 else shape, dtype).requires_grad_(requires_grad)


def randn(*shape: Any, dtype: DTypeLike | None = None, requires_grad: bool = False) -> Tensor:
    """Standard normal draws: `randn(2, 3)` or `randn((2, 3))`."""
    draw = standard_normal(shape[0] if len(shape) == 1 else shape, dtype)
    return draw.requires_grad_(requires_grad)


def rand_like(a: Value) -> Tensor:
    """`rand` with the shape and dtype of `a`."""
    return random(a.shape, a.dtype)


def randn_like(a: Value) -> Tensor:
    """`randn` with the shape and dtype of `a`."""
    return standard_normal(a.shape, a.dtype)


def generator() -> np.random.Generator:
    """A NumPy generator seeded from the stream, for initializers and shuffling outside `jit`."""
    return np.random.default_rng(int(_next_key()._read("tk.random.generator()")))
