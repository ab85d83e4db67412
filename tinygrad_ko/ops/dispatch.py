"""Routes `np.exp(tensor)` and its kin to the op of the same name."""

from __future__ import annotations

from typing import Any

from tinygrad_ko import ops, trees, views
from tinygrad_ko.modes import is_grad_enabled
from tinygrad_ko.recording import needs_grad
from tinygrad_ko.tensor import Tensor, as_tensor


def call_ufunc(ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.__array_ufunc__`."""
    op = getattr(ops, ufunc.__name__, None)
    if op is None or method != "__call__" or set(kwargs) - {"out"}:
        return _without_rule(getattr(ufunc, method), ufunc.__name__, inputs, kwargs)
    result = op(*inputs)
    if "out" not in kwargs:
        return result
    (out,) = kwargs["out"]
    if isinstance(out, Tensor):
        views.write(out, as_tensor(result).astype(out.dtype, casting="same_kind", copy=False))
    else:
        out[...] = result
    return out


def call_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.__array_function__`."""
    op = getattr(ops, function.__name__, None) if function.__module__ == "numpy" else None
    if op is None:
        return _without_rule(function, function.__name__, args, kwargs)
    return op(*args, **kwargs)


def _without_rule(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    leaves, structure = trees.flatten((args, kwargs))
    if is_grad_enabled() and any(map(needs_grad, leaves)):
        raise TypeError(
            f"np.{name} has no gradient rule, so it would cut the graph. Write it from other "
            "functions, wrap it in tk.custom_op, or call .detach() first."
        )
    args, kwargs = structure.build([x.numpy() if isinstance(x, Tensor) else x for x in leaves])
    return function(*args, **kwargs)
