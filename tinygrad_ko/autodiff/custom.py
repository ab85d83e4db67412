"""`custom_op`: a NumPy function and its reverse rule, made into an op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.reverse import fitted
from tinygrad_ko.core.dtypes import check_dtype, is_numeric
from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_array, needs_grad
from tinygrad_ko.core.types import INEXACT_KINDS, Array, Rule, Shape, Value

#: Forward mode through a rule that only takes ndarrays calls it once per element of the result.
MAX_PROBES = 10_000


class GradientShapeError(ValueError):
    """A rule has returned a gradient whose shape is not that of its input."""

    def __init__(self, op_name: str, index: int, shape: Shape, expected: Shape) -> None:
        super().__init__(op_name, index, shape, expected)
        self.shape, self.expected = shape, expected

    def __str__(self) -> str:
        return (
            f"The rule of {self.args[0]} returned a gradient of shape {self.shape} for input "
            f"{self.args[1]}, which has shape {self.expected}."
        )


def custom_op(function: Callable[..., Any]) -> CustomOp:
    """Make an op of a function that takes ndarrays and gives one; then give it a rule by `.vjp`.

    Arrays go by position. Keyword arguments have no gradient, and reach the rule too.

    The rule is called as `rule(grad, out, *inputs)`, where `grad` has the shape of the result
    `out`. It returns the gradient of each input, in a tuple if there are several.

    >>> @tk.custom_op
    ... def cube(x):
    ...     return x**3
    >>> @cube.vjp
    ... def cube_rule(grad, out, x):
    ...     return grad * 3 * x**2
    >>> print(tk.grad(cube)(2.0))
    12.0
    """
    return CustomOp(function)


class CustomOp(Op):
    """What `custom_op` gives. The function and the rule get copies, to change or keep at will."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        super().__init__(name, self._compute, Family.GENERAL, joint_rule=self._pull)
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._rule: Rule | None = None
        # A rule that cannot take Tensors runs as an op of its own. That is linear in the incoming
        # gradient, and its transpose is the forward rule.
        self._backward = Op(f"{name}.vjp", self._all_gradients, Family.GENERAL, (), self._push)
        self._backward.has_several_results = True
        self._forward = Op(f"{name}.jvp", self._probed_tangent, Family.GENERAL, (), self._pull_back)

    def vjp(self, rule: Rule) -> Rule:
        """Set `rule(grad, out, *inputs, **keywords)`, which gives one gradient per input.

        Several come as a tuple, with None for an input that has no gradient.
        """
        self._rule = rule
        return rule

    def __call__(self, /, *inputs: Value, **params: Any) -> Any:
        arrays = {key: x for key, x in params.items() if isinstance(x, Tensor | np.ndarray)}
        for key, array in arrays.items():
            if needs_grad(array):
                raise TypeError(f"{self.name} gives no gradient to {key}=. Pass it by position.")
            del params[key]
        params = {key: _snapshot(value) for key, value in params.items()}
        if arrays:  # an op's parameters are static, so these travel as its last inputs
            params["_keywords"] = tuple(arrays)
        for index, value in enumerate(inputs):
            if value is None or isinstance(value, str) or callable(value):
                raise TypeError(
                    f"Input {index} of {self.name} is {value!r}. Inputs are arrays or numbers; "
                    "pass anything else by keyword."
                )
        result = super().__call__(*inputs, *arrays.values(), **params)
        return (
            result.detach()
            if needs_grad(result) and result.dtype.kind not in INEXACT_KINDS
            else result
        )

    def __reduce__(self) -> str:
        return str(vars(self)["__qualname__"])  # pickled by name, as the function would be

    def _compute(self, *inputs: Value, **params: Any) -> Array:
        result = _call(self._function, inputs, params)
        if result is None or isinstance(result, tuple | dict):
            raise TypeError(f"{self.name} must return one array, not {type(result).__name__}.")
        array = np.array(result)
        check_dtype(array.dtype)
        return array

    def _pull(self, needed: Sequence[bool], *values: Value, **params: Any) -> list[Value]:
        if not any(isinstance(value, Tensor) for value in values):
            return self._gradients(values, params)
        try:
            with observing(_NoCuts()):
                return self._gradients(values, params)
        except Exception:  # if the Tensors are not to blame, the same error comes again below
            grads = self._backward(*values, **params)
        return [grad if need else None for need, grad in zip(needed, grads, strict=True)]

    def _gradients(self, values: Sequence[Value], params: dict[str, Any]) -> list[Value]:
        """Call the rule on `grad, out, *inputs`, and check what it gives."""
        if self._rule is None:
            raise NotImplementedError(
                f"{self.name} has no gradient rule. Give it one with @{self.name}.vjp."
            )
        keywords = len(params.get("_keywords", ()))
        out, *inputs = map(as_array, values[1 : len(values) - keywords])
        result = _call(self._rule, values, params)
        several = type(result) is tuple or (type(result) is list and len(inputs) > 1)
        grads = list(result) if several else [result]
        if len(grads) != len(inputs) or result is None:
            raise ValueError(
                f"The rule of {self.name} must return one gradient for each of its {len(inputs)} "
                f"input(s), but returned {0 if result is None else len(grads)}. Several go in a "
                "tuple, with None for an input that has no gradient."
            )
        for index, value in enumerate(inputs):
            if grads[index] is None or value.dtype.kind not in INEXACT_KINDS:
                grads[index] = None
                continue
            grad = as_array(grads[index])
            broadcast = grad.shape == out.shape == _common_shape(inputs)
            if grad.shape != value.shape and not broadcast:
                raise GradientShapeError(self.name, index, grad.shape, value.shape)
            grads[index] = fitted(grad.copy(), value)
        return grads + [None] * keywords

    def _all_gradients(self, *values: Value, **params: Any) -> tuple[Array, ...]:
        pairs = zip(self._gradients(values, params), values[2:], strict=True)
        return tuple([np.zeros(np.shape(x), values[0].dtype) if g is None else g for g, x in pairs])

    def _probed_tangent(self, *values: Value, **params: Any) -> Array:
        """`values` are a tangent for each input, the result, and the inputs."""
        tangents, (out, *inputs) = values[: len(values) // 2], values[len(values) // 2 :]
        if out.size > MAX_PROBES:
            raise self._cannot_take_tensors(f"in forward mode beyond {MAX_PROBES} elements")
        result, unit = np.zeros(out.shape, out.dtype), np.zeros(out.shape, out.dtype)
        for place in np.ndindex(out.shape):
            for direction in (1, 1j) if out.dtype.kind == "c" else (1,):
                unit[place] = direction
                rows = self._all_gradients(unit, out, *inputs, **params)
                result[place] += direction * np.real(sum(map(np.vdot, rows, tangents)))
            unit[place] = 0
        return result

    def _push(
        self, needed: Sequence[bool], tangents: Value, grads: Value, *values: Value, **params: Any
    ) -> list[Value]:
        if any(needed[1:]):
            raise self._cannot_take_tensors("twice")
        pairs = zip(tangents, grads, strict=True)
        tangents = [np.zeros(grad.shape, grad.dtype) if x is None else x for x, grad in pairs]
        return [self._forward(*tangents, *values[1:], **params), *[None] * len(needed[1:])]

    def _pull_back(
        self, needed: Sequence[bool], grad: Value, out: Value, *values: Value, **params: Any
    ) -> list[Value]:
        count = len(values) // 2
        if any(needed[count:]):
            raise self._cannot_take_tensors("twice")
        return [*self._backward(grad, *values[count:], **params), *[None] * (count + 1)]

    def _cannot_take_tensors(self, how: str) -> Exception:
        return NotImplementedError(
            f"{self.name} cannot be differentiated {how}, because its rule only takes ndarrays. "
            "Write the rule from operators and tk or NumPy functions, without reading values."
        )


class _NoCuts(Observer):
    """Stops a rule that takes a value out of the graph, where a higher order would miss it."""

    traces = False

    def read(self, tensor: Tensor, how: str) -> None:
        if tensor.requires_grad:
            raise TypeError(f"{how} cuts the graph.")


def _snapshot(keyword: Any) -> Any:
    """A list or dict of numbers as it is now: the caller may change it before the rule runs."""
    leaves, structure = trees.flatten(keyword)
    if type(keyword) in (list, tuple, dict) and leaves and all(map(is_numeric, leaves)):
        return structure.build(x.copy() if isinstance(x, np.ndarray) else x for x in leaves)
    return keyword


def _call(function: Callable[..., Any], values: Sequence[Value], params: dict[str, Any]) -> Any:
    copies = [x.copy() if isinstance(x, Tensor | np.ndarray) else x for x in values]
    params = dict(params)
    for key in reversed(params.pop("_keywords", ())):
        params[key] = copies.pop()
    return function(*copies, **params)


def _common_shape(inputs: Sequence[Value]) -> tuple[int, ...] | None:
    try:
        return np.broadcast_shapes(*(value.shape for value in inputs))
    except ValueError:
        return None
