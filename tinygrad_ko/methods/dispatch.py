"""Routes `np.exp(tensor)` and its kin to the op of the same name."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_ko import ops, trees
from tinygrad_ko.core.dtypes import holds_numbers
from tinygrad_ko.core.modes import is_grad_enabled
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_array, needs_grad
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.ops import writing
from tinygrad_ko.ops.elementwise import promoted_for

#: For each library, the modules of ours that have its functions under the same names.
_LIBRARIES = {
    "numpy": (ops, ops.special),
    "numpy.fft": (ops.fft,),
    "numpy.linalg": (ops.linalg,),
    "scipy.special": (ops.special, ops),
}
#: Functions that look only at shapes, and then all that look at no values.
MEASURING = {
    np.shape, np.size, np.diag_indices_from, np.tril_indices_from, np.triu_indices_from,
    np.einsum_path,
}  # fmt: skip
_BLIND = MEASURING | {
    np.ndim, np.result_type, np.can_cast, np.common_type, np.iscomplexobj, np.isrealobj,
}  # fmt: skip
_REDUCTIONS: dict[Any, str] = {
    np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min",
    np.logical_and: "all", np.logical_or: "any", np.logaddexp: "logsumexp",
}  # fmt: skip
_FOLDS = {"reduce": _REDUCTIONS, "accumulate": {np.add: "cumsum", np.multiply: "cumprod"}}
#: Options that say how to store a result, and not what it is.
_LAYOUT = {"order", "subok", "device"}
_TYPING = {"dtype", "casting"}
#: NumPy's marker for an option that was left out, which wrappers pass on.
_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default


@functools.lru_cache(maxsize=1024)
def _op_for(function: Any) -> Callable[..., Any] | None:
    for library, modules in _LIBRARIES.items():
        if _defines(library, function) and function is not np.require:
            for ours in modules:
                if function.__name__ in vars(ours)["__all__"]:
                    op: Callable[..., Any] = getattr(ours, function.__name__)
                    return op
    return None


def _defines(library: str, function: Any) -> bool:
    return library in sys.modules and vars(sys.modules[library]).get(function.__name__) is function


@functools.cache
def _parameters(op: Callable[..., Any]) -> tuple[int, set[str]]:
    """How many positional arguments `op` takes, and which keywords."""
    if isinstance(op, Op):
        return sys.maxsize, set()
    spec = inspect.getfullargspec(inspect.unwrap(op))
    return sys.maxsize if spec.varargs else len(spec.args), {*spec.args, *spec.kwonlyargs}


def defers_to(other: Any) -> bool:
    """Whether an operator is left to `other`: it asks for that, or is no array of numbers."""
    if getattr(other, "__array_ufunc__", True) is None:
        return True
    if isinstance(other, list | tuple) or hasattr(other, "__array__"):
        return False
    return not holds_numbers(np.asarray(other).dtype)


def call_ufunc(ufunc: Any, method: str, inputs: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.__array_ufunc__`."""
    op = _op_for(ufunc)
    if op is not None and method == "__call__" and not kwargs:
        return op(*inputs)
    options = {key: value for key, value in kwargs.items() if key not in _LAYOUT}
    (out, *more), mask = options.pop("out", (None,)), options.pop("where", True)
    if op is None or more or (mask is not True and (out is None or method != "__call__")):
        pass
    elif method in ("__call__", "outer") and _parameters(op)[1] | _TYPING >= set(options):
        if method == "outer":
            first, second = map(as_array, inputs)
            inputs = first.reshape(first.shape + (1,) * second.ndim), second
        dtype, casting = options.pop("dtype", None), options.pop("casting", "same_kind")
        if dtype is not None or "casting" in kwargs:
            results = [None if dtype is None else np.dtype(dtype)] * ufunc.nout
            signature = (*[None] * ufunc.nin, *results)
            inputs = promoted_for(ufunc, inputs, signature=signature, casting=casting)
        with np.errstate(all=None if mask is True else "ignore"):
            return _deliver(op(*inputs, **options), out, mask, casting)
    elif name := _FOLDS.get(method, {}).get(ufunc):
        fold = getattr(ops, name)
        options = {"axis": 0} | {k: v for k, v in options.items() if k == "axis" or v is not None}
        if _parameters(fold)[1] >= set(options):
            return _deliver(fold(*inputs, **options), out)
    elif method == "at" and ufunc in (np.add, np.subtract) and isinstance(inputs[0], Tensor):
        return writing.add_at(inputs[0], inputs[1], ufunc(0, as_array(inputs[2])))
    name = _full_name(ufunc) + ("" if method == "__call__" else f".{method}")
    target = inputs[0] if method == "at" else out
    return _without_rule(getattr(ufunc, method), _spelled(name, op, kwargs), inputs, kwargs, target)


def call_function(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`Tensor.__array_function__`."""
    if function in _BLIND:
        return _on_arrays(
            function, args, kwargs, lambda x: np.broadcast_to(x.dtype.type(0), x.shape)
        )
    op = _op_for(function)
    options = {key: value for key, value in kwargs.items() if value is not _NOT_GIVEN}
    target = options.pop("out", None)
    if op is not None:
        positional, keywords = _parameters(op)
        if len(args) > positional or not keywords.issuperset(options):
            theirs = inspect.signature(function).parameters
            options |= zip(list(theirs)[positional:], args[positional:], strict=False)
            target = options.pop("out", target)
            for key in options.keys() - keywords:
                if key in _LAYOUT or (key in theirs and _is_default(options[key], theirs[key])):
                    del options[key]
        if keywords.issuperset(options):
            return _deliver(op(*args[:positional], **options), target)
        options = {key: options[key] for key in options.keys() - keywords}
    name = _full_name(function)
    return _without_rule(function, _spelled(name, op, options), args, kwargs, target)


def _is_default(value: Any, parameter: inspect.Parameter) -> bool:
    return value is parameter.default or (type(value) is str and value == parameter.default)


def _full_name(function: Any) -> str:
    """Such as `np.linalg.det` or `scipy.special.gamma`. A ufunc may not know its own module."""
    name: str = function.__name__
    holders = (library for library in _LIBRARIES if _defines(library, function))
    module = next(holders, None) or getattr(function, "__module__", None)
    return name if module is None else f"{module.replace('numpy', 'np')}.{name}"


def _spelled(name: str, op: Any, options: dict[str, Any]) -> str:
    """The call that has no rule, with the options that are to blame where an op exists."""
    blamed = [f"{key}=" for key in options if op is not None]
    return name + (f" with {' and '.join(blamed)}" if blamed else "")


def _deliver(result: Value, out: Value, mask: Value = True, casting: str = "same_kind") -> Value:
    """Honour `out=`."""
    if out is None:
        return result
    writing.copyto(out, result, casting, mask)
    return out


def _on_arrays(function: Any, args: Any, kwargs: Any, unwrap: Callable[[Tensor], Array]) -> Any:
    args, kwargs = trees.map_leaves(
        lambda x: unwrap(x) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    return function(*args, **kwargs)


def _is_discrete(result: Any) -> bool:
    leaves = trees.flatten(result)[0]
    return all(leaf is None or np.asarray(leaf).dtype.kind in "biuU" for leaf in leaves)


def _without_rule(function: Any, name: str, args: Any, kwargs: Any, target: Value) -> Any:
    """Let NumPy do it on the values, unless that loses a gradient or a write."""

    def values(tensor: Tensor) -> Array:
        return tensor._snapshot(name)

    tracked = is_grad_enabled() and any(map(needs_grad, trees.flatten((args, kwargs))[0]))
    if not tracked and isinstance(target, Tensor):
        scratch = values(target).copy()
        result = _on_arrays(function, args, kwargs, lambda x: scratch if x is target else values(x))
        writing.copyto(target, scratch)
        return target if result is scratch else result
    if not tracked or target is None:
        result = _on_arrays(function, args, kwargs, values)
        if not tracked or _is_discrete(result):
            return result
    raise TypeError(
        f"{name} has no gradient rule, so it would cut the graph. Write it from other "
        "functions, wrap it in tk.custom_op, or call .detach() first."
    )
