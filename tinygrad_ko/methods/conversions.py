"""Methods that give the same values in another dtype, shape or library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_ko import ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.ops.spellings import check_device
from tinygrad_ko.torch_ops.arguments import TENSOR_TYPES, Device
from tinygrad_ko.torch_ops.integers import marked
from tinygrad_ko.torch_ops.shapes import expand

_DEVICES = ("cpu", "cuda", "mps", "xpu", "meta")


def to(
    self: Tensor,
    *targets: Any,
    dtype: DTypeLike | None = None,
    device: object = None,
    copy: bool = False,
    non_blocking: bool = False,
    memory_format: object = None,
) -> Tensor:
    """This Tensor in a dtype, in that of another Tensor, or on the device "cpu".

    Unless `copy` is true, a Tensor that has the dtype already is returned as it is.

    >>> tk.tensor([1, 2]).to("cpu", np.float32)
    Tensor([1., 2.], dtype=float32)
    """
    for target in targets:
        if isinstance(target, Device) or (isinstance(target, str) and target.startswith(_DEVICES)):
            device = target
        elif target is not None and not isinstance(target, bool):
            dtype = target.dtype if isinstance(target, Tensor) else target
    check_device(device)
    return ops.astype(self, self.dtype if dtype is None else dtype, copy=copy)


def cast_to(dtype: str) -> Callable[[Tensor], Tensor]:
    """The method that gives the Tensor as `dtype`."""

    def method(self: Tensor, memory_format: object = None) -> Tensor:
        return marked(ops.astype(self, dtype, copy=False), (self,))

    method.__doc__ = f"This Tensor as {dtype}."
    return method


def bfloat16(self: Tensor, memory_format: object = None) -> Tensor:
    """This Tensor as bfloat16.

    >>> tk.tensor([1.0, 257.0]).bfloat16().float().tolist()
    [1.0, 256.0]
    """
    import ml_dtypes

    return ops.astype(self, ml_dtypes.bfloat16, copy=False)


def type_(self: Tensor, dtype: DTypeLike | None = None, non_blocking: bool = False) -> Any:
    """This Tensor as `dtype`; without one, the name of its type, such as "torch.FloatTensor"."""
    if dtype is None:
        return next(f"torch.{name}" for name, own in TENSOR_TYPES.items() if own == self.dtype.name)
    if isinstance(dtype, str):
        dtype = TENSOR_TYPES.get(dtype.removeprefix("torch."), dtype)
    return to(self, dtype=dtype)


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This Tensor in the dtype of `other`."""
    return to(self, dtype=other.dtype)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape(other.shape)`."""
    return ops.reshape(self, other.shape)


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand(other.shape)`."""
    return expand(self, other.shape)


def contiguous(self: Tensor, memory_format: object = None) -> Tensor:
    """The Tensor itself if it is laid out in C order, else a copy that is."""
    return ops.shapes.contiguous(self)


def is_contiguous(self: Tensor, memory_format: object = None) -> bool:
    """Whether the Tensor is laid out in C order."""
    return self._array.flags.c_contiguous


def cpu(self: Tensor) -> Tensor:
    """The Tensor itself: there is no other device."""
    return self


def cuda(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
    """Not available: Tensors live on the CPU."""
    raise RuntimeError("Tensors live on the device 'cpu'. Leave out .cuda().")


def dim(self: Tensor) -> int:
    """The number of axes."""
    return self._array.ndim


def element_size(self: Tensor) -> int:
    """The bytes that one element takes."""
    return self.dtype.itemsize


def to_dlpack(self: Tensor, *, copy: bool | None = None, **options: Any) -> Any:
    """The values for `np.from_dlpack` and its kin: a copy, since the receiver may write to it.

    With `copy=False` they are shared, and marked as read-only.
    """
    return np.array(self, copy=copy is not False).__dlpack__(**options)


def dlpack_device(self: Tensor) -> Any:
    return self._array.__dlpack_device__()
