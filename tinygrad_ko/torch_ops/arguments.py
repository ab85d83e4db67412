"""How PyTorch reads its arguments: dtypes, devices, sizes and axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tinygrad_ko import ops
from tinygrad_ko.core.dtypes import NUMBER_TYPES
from tinygrad_ko.core.tensor import Tensor, as_operand
from tinygrad_ko.core.types import Array, Shape, Value

Function = TypeVar("Function", bound=Callable[..., Any])
Operand: TypeAlias = "Tensor | Array | float"
Dims: TypeAlias = "int | Sequence[int] | None"

DEFAULT_FLOAT = np.dtype(np.float32)
#: PyTorch's older names for Tensors of each dtype.
TENSOR_TYPES = {
    "HalfTensor": "float16", "FloatTensor": "float32", "DoubleTensor": "float64",
    "BFloat16Tensor": "bfloat16", "BoolTensor": "bool", "ByteTensor": "uint8", "CharTensor": "int8",
    "ShortTensor": "int16", "IntTensor": "int32", "LongTensor": "int64",
    "UInt16Tensor": "uint16", "UInt32Tensor": "uint32", "UInt64Tensor": "uint64",
    "ComplexFloatTensor": "complex64", "ComplexDoubleTensor": "complex128",
}  # fmt: skip


class ValuesAndIndices(NamedTuple):
    """Elements that were chosen along an axis, and their positions on it."""

    values: Tensor
    indices: Tensor


class Device(str):
    """The name of a device, as `torch.device` gives it. Tensors live on "cpu"."""

    @property
    def type(self) -> str:
        return self.partition(":")[0]


def is_exact(value: Value) -> bool:
    """Whether `value` is an array of integers or booleans."""
    return type(value) not in NUMBER_TYPES and value.dtype.kind in "biu"


def floating(value: Value) -> Value:
    """`value`, with integers and booleans as float32."""
    if isinstance(value, Tensor) and value._array.dtype.kind == "f":
        return value
    return promoted(value, to_float=True)[0]


def promoted(*values: Value, to_float: bool = False) -> Sequence[Value]:
    """The operands, cast so that NumPy's promotion gives PyTorch's dtype.

    Integers take the dtype of the floats, and a float without axes that of the floats with axes.
    """
    dtype = None
    for x in values:  # the usual case: Tensors of one floating-point dtype, and numbers
        if isinstance(x, Tensor) and (dtype is None or x._array.dtype is dtype):
            dtype = x._array.dtype
        elif type(x) not in NUMBER_TYPES:
            break
    else:
        if dtype is not None and dtype.kind == "f":
            return values
    operands = [x.item() if isinstance(x, np.generic) else as_operand(x) for x in values]
    arrays = [x for x in operands if type(x) not in NUMBER_TYPES]
    floats = [x for x in arrays if not is_exact(x)]
    if leading := [x.dtype for x in floats if x.ndim]:
        dtype = np.result_type(*leading)
    elif floats and floats[0].dtype == np.float64:  # under `jit`, it may stand for a Python number
        dtype = ops.multiply(floats[0], np.float32(1)).dtype
    elif floats:
        dtype = floats[0].dtype
    elif to_float or any(type(x) is float for x in operands):
        dtype = DEFAULT_FLOAT
    else:
        return operands

    def follows(x: Value) -> bool:
        if type(x) in NUMBER_TYPES:
            return not arrays
        return is_exact(x) or (bool(leading) and not x.ndim and x.dtype.kind == dtype.kind)

    return [ops.astype(x, dtype, copy=False) if follows(x) else x for x in operands]


def unpacked(lengths: tuple[Any, ...]) -> Shape:
    """Integers that were given as one sequence or as several arguments."""
    return ops.shapes.as_shape(lengths[0] if len(lengths) == 1 else lengths)


def axis_of(input: Tensor, dim: int) -> int:
    """`dim` as a non-negative axis. A Tensor without axes counts as having one."""
    return normalize_axis_index(dim, input.ndim or 1)


def with_rank_of(input: Tensor, result: Tensor) -> Tensor:
    """`result`, without the axis that was added for an `input` that has none."""
    return result if input.ndim else ops.reshape(result, ())


def axes_of(input: Tensor, dim: Dims) -> Shape | None:
    """`dim` as NumPy's `axis`. An empty sequence stands for all axes."""
    if dim is None:
        return None
    axes = tuple(axis_of(input, each) for each in ops.shapes.as_shape(dim))
    return axes if axes and input.ndim else None


def accepting_axis(function: Function) -> Function:
    """`function`, also taking `axis=` for `dim=` and `keepdims=` for `keepdim=`."""

    @functools.wraps(function)
    def respelled(*args: Any, **kwargs: Any) -> Any:
        if "axis" not in kwargs and "keepdims" not in kwargs:
            return function(*args, **kwargs)
        pairs = (("axis", "dim"), ("keepdims", "keepdim"))
        renamed = {theirs: kwargs.pop(ours) for ours, theirs in pairs if ours in kwargs}
        return function(*args, **renamed, **kwargs)

    return cast(Function, respelled)
