"""`torch.Tensor`, its typed kin such as `torch.LongTensor`, and `torch.device`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_ko import torch_ops
from tinygrad_ko.core import tensor
from tinygrad_ko.torch_ops.arguments import DEFAULT_FLOAT, TENSOR_TYPES, Device
from tinygrad_ko.torch_ops.integers import marked

__all__ = [
    "BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "IntTensor",
    "LongTensor", "Size", "Tensor", "device", "get_default_dtype", "is_tensor",
]  # fmt: skip


class Size(tuple[int, ...]):
    """A shape. Any tuple will do in its place."""

    def __new__(cls, lengths: Any = ()) -> Any:
        return tuple(lengths)


class _TensorType(type):
    """A class that stands for Tensor, in `isinstance` too, but is called as PyTorch's is."""

    dtype: np.dtype[Any]

    def __instancecheck__(cls, value: object) -> bool:
        name = TENSOR_TYPES.get(cls.__name__)
        return isinstance(value, tensor.Tensor) and name in (None, value.dtype.name)

    def __call__(cls, *args: Any) -> tensor.Tensor:
        if all(isinstance(length, int | np.integer) for length in args):
            return marked(torch_ops.zeros(args or 0, dtype=cls.dtype))
        (data,) = args
        return marked(torch_ops.as_tensor(data, cls.dtype), args)


def _typed(name: str) -> Any:
    doc = f"`{name}(data)` holds the data, and `{name}(2, 3)` zeros of that shape."
    dtype = np.dtype(TENSOR_TYPES.get(name, DEFAULT_FLOAT))
    members = {"__doc__": doc, "__module__": __name__, "dtype": dtype}
    return _TensorType(name, (tensor.Tensor,), members)


if TYPE_CHECKING:
    Tensor = tensor.Tensor
else:
    Tensor = _typed("Tensor")
BoolTensor = _typed("BoolTensor")
ByteTensor = _typed("ByteTensor")
DoubleTensor = _typed("DoubleTensor")
FloatTensor = _typed("FloatTensor")
HalfTensor = _typed("HalfTensor")
IntTensor = _typed("IntTensor")
LongTensor = _typed("LongTensor")

device = Device


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a Tensor."""
    return isinstance(obj, tensor.Tensor)


def get_default_dtype() -> np.dtype[Any]:
    """float32."""
    return DEFAULT_FLOAT
