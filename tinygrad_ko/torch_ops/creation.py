"""Functions that make new Tensors, of float32 unless told otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tinygrad_ko import ops, trees
from tinygrad_ko.core.tensor import Tensor, as_array
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.spellings import check_device
from tinygrad_ko.torch_ops.arguments import DEFAULT_FLOAT, Operand, unpacked

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_dlpack", "from_numpy", "full",
    "full_like", "is_complex", "is_floating_point", "linspace", "logspace", "ones", "ones_like",
    "tensor", "tril_indices", "triu_indices", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords of every function that makes a Tensor. The last three have no effect."""

    dtype: DTypeLike | None
    device: object
    requires_grad: bool
    layout: object
    memory_format: object
    pin_memory: bool


def dtype_in(options: Options, default: DTypeLike = DEFAULT_FLOAT) -> np.dtype[Any]:
    """The dtype that `options` ask for, after checking all of them."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"A new Tensor takes no {' or '.join(f'{name}=' for name in unknown)}.")
    check_device(options.get("device"))
    dtype = options.get("dtype")
    return np.dtype(default if dtype is None else dtype)


def finished(result: Tensor, options: Options) -> Tensor:
    """`result`, as a leaf that requires a gradient if `options` say so."""
    return result.requires_grad_() if options.get("requires_grad") else result


def _natural_dtype(data: Any) -> np.dtype[Any]:
    """Arrays keep their dtype, but Python's floats become float32."""
    if hasattr(data, "dtype") and not isinstance(data, Tensor):
        return np.dtype(data.dtype)
    leaves = trees.flatten(list(data) if isinstance(data, range) else data)[0]
    found = {
        # Under `jit`, a Tensor may stand for a Python number, which takes the dtype that it meets.
        (leaf * np.float32(1)).dtype
        if isinstance(leaf, Tensor) and leaf.dtype == np.float64 and not leaf.ndim
        else getattr(leaf, "dtype", leaf.__class__)
        for leaf in leaves
    }
    narrowed = [
        np.dtype(DEFAULT_FLOAT if kind is float else np.complex64 if kind is complex else kind)
        for kind in found
    ]
    inexact = [dtype for dtype in narrowed if dtype.kind not in "biu"]
    return np.result_type(*inexact or narrowed or [DEFAULT_FLOAT])


def tensor(data: ArrayLike, **options: Unpack[Options]) -> Tensor:
    """A copy of `data`, outside the graph. Python's floats become float32; arrays keep theirs."""
    given = options.get("dtype")
    dtype = dtype_in(options, _natural_dtype(data) if given is None else given)
    values = as_array(data)
    values = ops.stop_gradient(values) if isinstance(values, Tensor) else values
    return finished(Tensor(values, dtype=dtype), options)


def as_tensor(data: ArrayLike, dtype: DTypeLike | None = None, device: object = None) -> Tensor:
    """`tensor`, but a Tensor stays in the graph, and is not copied if it has that dtype."""
    if not isinstance(data, Tensor):
        return tensor(data, dtype=dtype, device=device)
    wanted = dtype_in({"dtype": dtype, "device": device}, _natural_dtype(data))
    return ops.astype(data, wanted, copy=False)


def from_numpy(array: ArrayLike) -> Tensor:
    """A copy of an ndarray, in its dtype."""
    return Tensor(array)


def from_dlpack(source: Any) -> Tensor:
    """A copy of an array of any library that speaks DLPack, such as PyTorch or JAX."""
    return Tensor(np.from_dlpack(source))


def is_floating_point(input: Tensor) -> bool:
    """Whether the elements are real floating-point numbers."""
    return input.dtype.kind not in "biuc"


def is_complex(input: Tensor) -> bool:
    """Whether the elements are complex numbers."""
    return input.dtype.kind == "c"


def full(size: Sequence[int], fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A Tensor of shape `size` that holds `fill_value`."""
    number = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    dtype = dtype_in(options, _natural_dtype(number))
    return finished(ops.full(size, number, dtype), options)


def full_like(input: Tensor, fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape and, by default, the dtype of `input`."""
    return new_full(input, input.shape, fill_value, **options)


def zeros(*sizes: int | Sequence[int], size: Any = None, **options: Unpack[Options]) -> Tensor:
    """A Tensor of zeros: `zeros(2, 3)` or `zeros((2, 3))`."""
    return full(unpacked(sizes) if size is None else size, 0.0, **options)


def ones(*sizes: int | Sequence[int], size: Any = None, **options: Unpack[Options]) -> Tensor:
    """A Tensor of ones: `ones(2, 3)` or `ones((2, 3))`."""
    return full(unpacked(sizes) if size is None else size, 1.0, **options)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Zeros with the shape and, by default, the dtype of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Ones with the shape and, by default, the dtype of `input`."""
    return full_like(input, 1, **options)


empty, empty_like = zeros, zeros_like


def new_tensor(input: Tensor, data: ArrayLike, **options: Unpack[Options]) -> Tensor:
    """A copy of `data`, by default in the dtype of this Tensor."""
    return finished(tensor(data, dtype=dtype_in(options, input.dtype)), options)


def new_full(
    input: Tensor, size: Sequence[int], fill_value: Operand, **options: Unpack[Options]
) -> Tensor:
    """A Tensor of shape `size` that holds `fill_value`, by default in the dtype of this one."""
    return finished(ops.full(size, fill_value, dtype_in(options, input.dtype)), options)


def new_zeros(
    input: Tensor, *sizes: int | Sequence[int], size: Any = None, **options: Unpack[Options]
) -> Tensor:
    """Zeros of the given shape, by default in the dtype of this Tensor."""
    return new_full(input, unpacked(sizes) if size is None else size, 0, **options)


def new_ones(
    input: Tensor, *sizes: int | Sequence[int], size: Any = None, **options: Unpack[Options]
) -> Tensor:
    """Ones of the given shape, by default in the dtype of this Tensor."""
    return new_full(input, unpacked(sizes) if size is None else size, 1, **options)


def _plain(number: Value) -> Any:
    return number.item() if hasattr(number, "item") else number


def arange(
    start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[Options]
) -> Tensor:
    """The numbers from `start` up to but without `end`; with one argument, from 0."""
    bounds = [_plain(x) for x in ((0, start, step) if end is None else (start, end, step))]
    return tensor(np.arange(*bounds), **_with_dtype(options, _natural_dtype(bounds)))


def _with_dtype(options: Options, default: DTypeLike = DEFAULT_FLOAT) -> Options:
    return {**options, "dtype": dtype_in(options, default)}


def linspace(start: Operand, end: Operand, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`."""
    return tensor(ops.linspace(_plain(start), _plain(end), steps), **_with_dtype(options))


def logspace(
    start: Operand, end: Operand, steps: int, base: float = 10.0, **options: Unpack[Options]
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return tensor(
        ops.logspace(_plain(start), _plain(end), steps, base=base), **_with_dtype(options)
    )


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix with ones on its diagonal."""
    return tensor(np.eye(n, m, dtype=bool), **_with_dtype(options))


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows and the columns of the lower triangle of a matrix, in the shape (2, count)."""
    return tensor(np.array(np.tril_indices(row, offset, col)), **options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows and the columns of the upper triangle of a matrix, in the shape (2, count)."""
    return tensor(np.array(np.triu_indices(row, offset, col)), **options)
