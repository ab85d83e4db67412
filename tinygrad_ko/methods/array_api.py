"""The namespace of the array API standard, which `Tensor.__array_namespace__()` gives.

Libraries such as einops and SciPy compute through it. Only what the standard spells differently
is defined here. Any other name is the op of that name, or else NumPy's function.
"""

from __future__ import annotations

import functools
import importlib
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_ko import ops, trees
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.spellings import check_device

__array_api_version__ = "2024.12"
VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Tensor:
    check_device(device)
    result = ops.array(obj, dtype) if copy else ops.asarray(obj, dtype)
    if copy is False and result is not obj:
        raise ValueError("Only a Tensor of that dtype becomes a Tensor without a copy.")
    return result


def astype(x: Value, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Value:
    check_device(device)
    return ops.astype(x, dtype, copy=copy)


def reshape(x: Value, /, shape: Any, *, copy: bool | None = None) -> Value:
    result = ops.reshape(x, shape)
    return result.copy() if copy else result


def expand_dims(x: Value, /, axis: Any = 0) -> Value:
    return ops.expand_dims(x, axis)


def var(x: Value, /, *, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Value:
    return ops.var(x, axis, ddof=correction, keepdims=keepdims)


def std(x: Value, /, *, axis: Any = None, correction: float = 0, keepdims: bool = False) -> Value:
    return ops.std(x, axis, ddof=correction, keepdims=keepdims)


def sort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    return ops.flip(ops.sort(x, axis), axis) if descending else ops.sort(x, axis)


def argsort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    if not descending:
        return ops.argsort(x, axis)
    return x.shape[axis] - 1 - ops.flip(ops.argsort(ops.flip(x, axis), axis), axis)


def finfo(type: Any, /) -> Any:
    return np.finfo(type.dtype if isinstance(type, Tensor) else type)


def iinfo(type: Any, /) -> Any:
    return np.iinfo(type.dtype if isinstance(type, Tensor) else type)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    return asarray(x if isinstance(x, Tensor) else np.from_dlpack(x), device=device, copy=copy)


bitwise_invert, bitwise_left_shift = ops.invert, ops.left_shift
bitwise_right_shift = ops.right_shift


def _frequencies(function: Any) -> Any:
    def frequencies(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Tensor:
        return asarray(function(n, d), dtype=dtype, device=device)

    return frequencies


class _Namespace(SimpleNamespace):
    """Our `module`, then NumPy's `fallback`, whose arrays come back as Tensors."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self.module.__all__:
            return getattr(self.module, name)
        found = getattr(importlib.import_module(self.fallback), name)
        if isinstance(found, type) and issubclass(found, np.generic):
            return np.dtype(found)
        if isinstance(found, type) or not callable(found):
            return found

        @functools.wraps(found)
        def call(*args: Any, **kwargs: Any) -> Any:
            return trees.map_leaves(_as_ours, found(*args, **kwargs))

        return call


def _as_ours(value: Any) -> Any:
    return as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value


linalg = _Namespace(module=ops.linalg, fallback="numpy.linalg")
fft = _Namespace(
    module=ops.fft,
    fallback="numpy.fft",
    fftfreq=_frequencies(ops.fft.fftfreq),
    rfftfreq=_frequencies(ops.fft.rfftfreq),
)
__array_namespace_info__ = np.__array_namespace_info__
__getattr__ = _Namespace(module=ops, fallback="numpy").__getattr__
