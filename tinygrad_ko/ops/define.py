"""Decorators that turn a reverse rule, or a function of other ops, into an `Op`."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tinygrad_ko.core.op import Family, Op, register
from tinygrad_ko.core.types import Rule, Value
from tinygrad_ko.trees import map_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

_HALF = np.dtype(np.float16)


def primitive(
    name: str,
    kernel: Callable[..., Any],
    family: Family,
    rules: tuple[Rule | None, ...] = (),
    **fields: Any,
) -> Op:
    """A registered op that is not written from others. `fields` are those of `Op`."""
    return register(Op(name, kernel, family, rules, **fields))


def elementwise(
    kernel: Callable[..., Any], *rules: Rule | None, name: str | None = None, **fields: Any
) -> Op:
    """An elementwise primitive, with one rule per input and none if it is not differentiable."""
    fields.setdefault("is_holomorphic", True)
    return primitive(name or kernel.__name__, kernel, Family.ELEMENTWISE, rules, **fields)


def composite(
    *rules: Rule | None,
    family: Family = Family.GENERAL,
    joint_rule: Callable[..., Any] | None = None,
    kernel: Callable[..., Any] | None = None,
    name: str | None = None,
    has_several_results: bool = False,
) -> Callable[[Callable[..., Value]], Op]:
    """Make the decorated function of other ops a single node, with rules of its own.

    Eager mode runs the function on ndarrays, or `kernel` where NumPy has the same thing ready.
    The compiler inlines the function. Keyword parameters are static, and never arrays.
    """

    def decorate(body: Callable[..., Value]) -> Op:
        own_name = name or body.__name__.strip("_")
        op = Op(
            own_name, kernel or body, family, rules, joint_rule, body, None, has_several_results
        )
        op.is_holomorphic = True
        return register(op)

    return decorate


def in_single_precision(function: Function) -> Function:
    """Has `function` compute in float32 if its first argument is float16, and round at the end.

    Sums, squares and counts overflow float16 long before their means do.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not args:
            first = next(iter(inspect.signature(function).parameters))
            return call(kwargs.pop(first), **kwargs) if first in kwargs else function(**kwargs)
        if getattr(args[0], "dtype", None) != _HALF:  # an unpickled dtype is another object
            return function(*args, **kwargs)
        result = function(args[0].astype(np.float32), *args[1:], **kwargs)
        return map_leaves(lambda y: y.astype(_HALF) if y.dtype == np.float32 else y, result)

    return cast(Function, call)


def call_scipy(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call the pure function `scipy.<module>.<name>`, which needs no watching by `jit`."""
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return getattr(importlib.import_module(f"scipy.{module}"), name)(*args, **kwargs)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} needs SciPy: pip install scipy") from error
    finally:
        sys.settrace(tracer)


def batched_as_is(op: Op) -> Op:
    """`op`, whose one operand may have more leading axes, so that a batch needs nothing more."""
    op.batching_rule = lambda size, mapped, x, /, **params: op(x, **params)
    return op
