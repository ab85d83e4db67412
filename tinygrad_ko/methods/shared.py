"""The methods that an ndarray and a PyTorch tensor both have.

A call that only one of the two accepts has that one's meaning. A call that both accept, with
different results, is an error that gives the clear spelling of each.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, overload

import numpy as np

from tinygrad_ko import ops, torch_ops
from tinygrad_ko.core import views
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.ops.shapes import reshaped
from tinygrad_ko.torch_ops.arguments import ValuesAndIndices

#: Keywords that no method of an ndarray takes.
_PYTORCH_KEYWORDS = frozenset(
    {"dim", "keepdim", "dim0", "dim1", "dim2", "unbiased", "correction", "descending", "index",
     "other", "source", "accumulate"}
)  # fmt: skip


def _refuse(call: str, numpy: str, pytorch: str) -> NoReturn:
    raise TypeError(
        f"x.{call} means different things in NumPy and in PyTorch, so say which you mean.\n"
        f"  As in NumPy: {numpy}\n  As in PyTorch: {pytorch}"
    )


def _is_integer(value: object) -> bool:
    """Whether both libraries would take `value` for an axis or a count."""
    if isinstance(value, Tensor):
        return not value.ndim and value.dtype.kind in "iu"
    return isinstance(value, int | np.integer)


def either(name: str, doc: str | None = None) -> Callable[..., Tensor]:
    """The method `name`, for which no call means different things in the two libraries."""
    as_numpy, as_pytorch = inspect.unwrap(getattr(ops, name)), getattr(torch_ops, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        # PyTorch's second argument is a flag, where NumPy has `dtype` or `out`.
        if (kwargs and not _PYTORCH_KEYWORDS.isdisjoint(kwargs)) or (
            len(args) > 1 and type(args[1]) is bool
        ):
            return as_pytorch(self, *args, **kwargs)
        return as_numpy(self, *args, **kwargs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = (
        doc or f"`tk.{name}`; with PyTorch's arguments, such as `dim=`, `torch.{name}`."
    )
    return method


sum = either(
    "sum",
    """The sum over `axis` (or `dim`), by default over all axes.

    With `keepdims=True` (or `keepdim=True`), the summed axes stay, with length 1.

    >>> tk.tensor([[1, 2], [3, 4]]).sum(axis=0)
    Tensor([4, 6])
    """,
)
mean = either(
    "mean",
    """The arithmetic mean over `axis` (or `dim`), by default over all axes.

    With `keepdims=True` (or `keepdim=True`), the averaged axes stay, with length 1.

    >>> tk.tensor([[1.0, 2.0], [3.0, 4.0]]).mean(dim=1)
    Tensor([1.5, 3.5])
    """,
)
argmax = either(
    "argmax",
    """The index of the first largest element along `axis` (or `dim`), by default among all.

    >>> tk.tensor([[0.1, 0.9], [0.8, 0.2]]).argmax(1)
    Tensor([1, 0])
    """,
)


class Extreme(Protocol):
    """The type of the methods `max` and `min`."""

    @overload
    def __call__(self, *, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
    @overload
    def __call__(self, dim: int, /, keepdim: bool) -> ValuesAndIndices: ...
    @overload
    def __call__(self, axis: Any = None, *, keepdims: bool = False) -> Tensor: ...


def extreme(name: str) -> Any:
    """The method `max` or `min`."""
    plain, as_pytorch = either(name), getattr(torch_ops, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs:
            if isinstance(args[0], Tensor):
                return as_pytorch(self, args[0])
            if _is_integer(axis := args[0]):
                _refuse(
                    f"{name}({axis})",
                    f"x.{name}(axis={axis}) gives the values.",
                    f"x.{name}(dim={axis}) gives the values and their indices.",
                )
        return plain(self, *args, **kwargs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"""The {name}imum: with `axis=` the values, with `dim=` also their indices.

    `x.{name}(1)` is an error, because NumPy and PyTorch read it differently.

    >>> x = tk.tensor([[4], [7]])
    >>> x.{name}(axis=1), x.{name}(dim=1).indices
    (Tensor([4, 7]), Tensor([0, 0]))
    """
    return method


def deviation(name: str) -> Callable[..., Tensor]:
    """The method `var` or `std`."""
    plain = either(name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(flag := args[0]) is bool:
            _refuse(
                f"{name}({flag})",
                f"x.{name}(axis={flag:d}) reduces that axis.",
                f"x.{name}(unbiased={flag}) reduces all axes.",
            )
        return plain(self, *args, **kwargs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"""`tk.{name}`, which divides the squared deviations by n - `ddof`.

    With `dim=`, `keepdim=`, `unbiased=` or `correction=`, it is `torch.{name}`, which by default
    divides by n - 1.

    >>> x = tk.tensor([0.0, 2.0])
    >>> x.{name}(), x.{name}(dim=0) == x.{name}(ddof=1)
    (Tensor(1.), Tensor(True))
    """
    return method


def argsort(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The indices that sort along `axis` (or `dim`), ascending unless `descending=True`."""
    if len(args) == 2 and args[1] is True and not kwargs:
        _refuse(
            f"argsort({args[0]}, True)",
            f'x.argsort(axis={args[0]}, kind="stable") ascends.',
            f"x.argsort(dim={args[0]}, descending=True) descends.",
        )
    if not self.ndim and not kwargs:
        _refuse(
            "argsort() without axes",
            "x.argsort(axis=-1) has the shape (1,).",
            "x.argsort(dim=-1) has the shape ().",
        )
    return _argsort(self, *args, **kwargs)


_argsort = either("argsort")


def sort(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """With `axis=`, sort in place. With `dim=`, give the sorted values and their indices."""
    if not _PYTORCH_KEYWORDS.isdisjoint(kwargs) or (len(args) > 1 and type(args[1]) is bool):
        return torch_ops.sort(self, *args, **kwargs)
    if len(args) < 2 and kwargs.keys() <= {"stable"}:
        axis = args[0] if args else -1
        _refuse(
            f"sort({', '.join(map(str, args))})",
            f"x.sort(axis={axis}) sorts x in place.",
            f"x.sort(dim={axis}) gives the sorted values and their indices.",
        )
    self[...] = ops.sort(self, *args, **kwargs)
    return None


def nonzero(self: Tensor, *, as_tuple: bool | None = None) -> Any:
    """The indices of the elements that are not zero: a Tensor for each axis, or a row for each."""
    if as_tuple is None:
        _refuse(
            "nonzero()",
            "x.nonzero(as_tuple=True) or np.nonzero(x) gives one Tensor for each axis.",
            "x.nonzero(as_tuple=False) gives one row for each element.",
        )
    return torch_ops.nonzero(self, as_tuple=True) if as_tuple else torch_ops.argwhere(self)


def put(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Write values at flat positions, as `np.put` does. With `accumulate=`, it is `torch.put`."""
    if not _PYTORCH_KEYWORDS.isdisjoint(kwargs) or (len(args) > 2 and type(args[2]) is bool):
        return torch_ops.put(self, *args, **kwargs)
    sizes = [x.size for x in args if isinstance(x, Tensor)]
    if not kwargs and len(args) == len(sizes) == 2 and sizes[0] == sizes[1]:
        _refuse(
            "put(index, values)",
            "np.put(x, index, values) writes into x.",
            "torch.put(x, index, values) gives a changed copy.",
        )
    return ops.put(self, *args, **kwargs)


def repeat(self: Tensor, *counts: Any, **kwargs: Any) -> Tensor:
    """Repeat each element along `axis=`, as NumPy does, or tile the whole, as PyTorch does.

    Counts that both would accept are an error: write `repeat_interleave` or `tile` for those.

    >>> x = tk.tensor([1, 2])
    >>> x.repeat(2, axis=0), x.repeat(3, 1).shape
    (Tensor([1, 1, 2, 2]), (3, 2))
    """
    sizes = counts[0] if len(counts) == 1 and isinstance(counts[0], list | tuple) else counts
    if kwargs or len(sizes) < self.ndim or not all(_is_integer(n) and n >= 0 for n in sizes):
        if len(counts) > 2:
            raise ValueError(f"repeat needs a count for each axis of {self.shape}, not {counts}.")
        return ops.repeat(self, *counts, **kwargs)
    if sizes is not counts:
        suits_numpy = len(sizes) in (1, self.size)
    else:
        suits_numpy = len(counts) == 1 or (len(counts) == 2 and counts[1] < (self.ndim or 1))
    if suits_numpy:
        places = np.arange(self.size).reshape(self.shape)
        if not np.array_equal(ops.repeat(places, *counts), ops.tile(places, sizes)):
            given = ", ".join(map(str, counts))
            _refuse(
                f"repeat({given})",
                f"x.repeat_interleave({given}) or np.repeat(x, {given}) repeats each element.",
                f"x.tile({given}) repeats the whole Tensor.",
            )
    return ops.tile(self, sizes)


def transpose(self: Tensor, *axes: Any, **dims: int) -> Tensor:
    """A view with all axes in the given order, by default reversed; or with two exchanged.

    For a matrix, `transpose(0, 1)` is an error: NumPy leaves it as it is, and PyTorch does not.

    >>> x = tk.zeros(2, 3, 4)
    >>> x.transpose(2, 0, 1).shape, x.transpose(1, 2).shape
    ((4, 2, 3), (2, 4, 3))
    """
    if len(axes) != 2 and not dims:
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)
    if self.ndim == 2 and not dims and axes[0] in (0, -2) and axes[1] in (1, -1):
        given = f"{axes[0]}, {axes[1]}"
        _refuse(
            f"transpose({given}) of a matrix",
            f"x.transpose(({given})) leaves it as it is.",
            f"x.swapaxes({given}) or x.mT exchanges its axes.",
        )
    return torch_ops.transpose(self, *axes, **dims)


def squeeze(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A view without the given axes of length 1, by default without all of them.

    A longer axis stays, as in PyTorch. Named by `axis=`, it is an error, as in NumPy.

    >>> tk.zeros(1, 3, 1).squeeze(0).shape
    (3, 1)
    """
    return (ops if "axis" in kwargs else torch_ops).squeeze(self, *args, **kwargs)


def reshape(self: Tensor, *lengths: Any, order: str = "C", shape: Any = None) -> Tensor:
    """The same elements in another shape, as a view where it can be. One length may be -1.

    >>> tk.arange(6).reshape(2, -1)
    Tensor([[0, 1, 2],
            [3, 4, 5]])
    """
    if shape is None:
        shape = lengths[0] if len(lengths) == 1 else lengths
    return ops.reshape(self, shape, order)


def view(self: Tensor, *shape: Any) -> Tensor:
    """`reshape`, but a view however the elements lie in memory. It takes no dtype."""
    if len(shape) == 1 and isinstance(shape[0], type | str | np.dtype):
        raise TypeError(
            "view takes a shape, and cannot read the bits as another dtype. See astype."
        )
    result = reshape(self, *shape) if shape else self[...]
    if result._view_of is None:
        views.tie(result, reshaped, self, {"shape": result.shape})
    return result


def flatten(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A copy with one axis; or, given `start_dim` and `end_dim`, those axes merged into one.

    >>> x = tk.zeros(8, 3, 5)
    >>> x.flatten().shape, x.flatten(1).shape
    ((120,), (8, 15))
    """
    if (args and not isinstance(args[0], str)) or kwargs.keys() - {"order"}:
        return torch_ops.flatten(self, *args, **kwargs)
    return ops.copy(ops.reshape(self, math.prod(self.shape), *args, **kwargs))
