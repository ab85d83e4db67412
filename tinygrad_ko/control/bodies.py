"""Tracing the body of a loop or a branch, and what `scan`, `while_loop` and `cond` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.mapping import holds_tensors
from tinygrad_ko.control.closures import Snapshot
from tinygrad_ko.core.dtypes import is_numeric
from tinygrad_ko.core.modes import current_mode, is_grad_enabled, is_traced, no_grad, using
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar, needs_grad, to_numpy, wrap
from tinygrad_ko.core.types import Params, Value
from tinygrad_ko.core.undo import Journal
from tinygrad_ko.core.views import root_of
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Program, Var

#: A function from a flat list of Tensors to another.
Step = Callable[[list[Tensor]], list[Tensor]]


class Bodies(NamedTuple):
    """Each Program takes `state`, the arguments and `captured`, and gives `state` first."""

    programs: list[Program]
    #: The Tensors from outside that a body writes to, such as the state of the random numbers.
    state: list[Tensor]
    captured: list[Tensor]

    def keep_state(self, results: Value) -> list[Tensor]:
        """Write the first of `results` to `state`, and give the others."""
        with no_grad():
            for tensor, value in zip(self.state, results, strict=False):
                if tensor._views:
                    tensor[...] = value
                else:
                    tensor.data = value
        return list(results[len(self.state) :])


class _NeedsPython(BaseException):
    """The body has to run step by step. No `except Exception` inside it may swallow this."""


class _BodyTracer(AbstractTracer, Journal):
    """Stands in for the enclosing observers, which are to see the loop and not the ops inside."""

    def __init__(self) -> None:
        super().__init__()
        self.enclosing = current_mode.get().observers
        self.is_trial = any(observer.is_trial for observer in self.enclosing)
        self.captured: dict[Var, Tensor] = {}
        self.state: dict[Tensor, Var] = {}
        self._own: set[Tensor] = set()

    def var_of(self, tensor: Tensor) -> Var:
        known = self.find(tensor)
        is_shared = known in self.captured and self.captured[known] is not tensor
        if is_shared and tensor not in self._own and tensor not in self.state:
            self.remember(tensor)  # two Tensors that share an array today may not tomorrow
            tensor._array = tensor._array.view()
        is_new = self.find(tensor) is None
        var = super().var_of(tensor)
        if is_new:
            self.captured[var] = wrap(tensor._array) if tensor in self._own else tensor
        return var

    def place_of(self, tensor: Tensor) -> Var:
        raise _NeedsPython

    def prepare(
        self, op: Op, operands: Sequence[Value], params: Params
    ) -> tuple[Sequence[Value], Params]:
        if op.body is None and op not in registry and not op.shape_rule:
            # only its true inputs would show its shape
            raise _NeedsPython
        for observer in self.enclosing:
            operands, params = observer.prepare(op, operands, params)
        return operands, params

    def evaluate(self) -> None:
        raise _NeedsPython

    def converted(self, tensor: Tensor) -> None:
        self._own.add(tensor)
        if tensor.requires_grad:
            raise _NeedsPython
        if self.find(tensor) is None:
            self.known.add(self.var_of(tensor))

    create = converted

    def read(self, tensor: Tensor, how: str) -> None:
        if self.captured.get(self.var_of(tensor)) is tensor and tensor not in self.state:
            for observer in self.enclosing:
                observer.read(tensor, how)
        elif not self.is_known(tensor):
            raise _NeedsPython

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        super().write(tensor, value, in_place)
        if tensor in self._own or tensor in self.state:
            return
        var = self.var_of(tensor)
        if var not in self.captured:
            self._own.add(tensor)
        elif root_of(tensor) is not tensor or tensor.requires_grad or value.requires_grad:
            raise _NeedsPython
        else:
            self.state[tensor] = var

    def read_grad(self, tensor: Tensor, grad: Tensor | None = None) -> None:
        raise _NeedsPython

    write_grad = read_grad

    def live(self, mapping: Mapping[Any, Any], key: Any) -> Any:
        found = (observer.live(mapping, key) for observer in self.enclosing)
        return next((stand_in for stand_in in found if stand_in is not None), None)

    def example_indices(self) -> list[Tensor]:
        with using(observers=self.enclosing):
            return [index for outer in self.enclosing[::-1] for index in outer.example_indices()]


def trace_bodies(
    steps: Sequence[Step], arguments: Sequence[Tensor], user_code: Any
) -> Bodies | None:
    """Trace `steps` on values like `arguments`. Gives None, having changed nothing, if it cannot.

    That is so if a step looks at a value, changes Python state, touches a `.grad` or raises.
    """
    bodies = _trace(steps, arguments, user_code, is_grad_enabled())
    if bodies is None and is_grad_enabled() and not any(map(needs_grad, arguments)):
        return _trace(steps, arguments, user_code, False)  # it may store what has no gradient
    return bodies


def _trace(
    steps: Sequence[Step], arguments: Sequence[Tensor], user_code: Any, differentiable: bool
) -> Bodies | None:
    snapshot, tracer = Snapshot(user_code), _BodyTracer()
    if snapshot.reaches_iterator:
        return None
    tensors = [placeholder(x, differentiable) for x in arguments]
    inputs, outcomes = list(map(tracer.add_input, tensors)), []
    try:
        for step in steps:
            with using(observers=(tracer,)), np.errstate(all="ignore"):
                results = step([_alias(tensor) for tensor in tensors])
            if not differentiable and any(map(needs_grad, results)):
                raise _NeedsPython
            written = {tensor: tracer.var_of(tensor) for tensor in tracer.state}
            outcomes.append(
                ([*map(tracer.differentiable_var_of, results)], written, tracer.equations)
            )
            tracer.equations = []
            tracer.restore()
    except (Exception, _NeedsPython):
        outcomes.clear()
    finally:
        tracer.restore()
        changes_python = snapshot.restore()
    if changes_python or not outcomes:
        return None

    inputs = [*tracer.state.values(), *inputs]
    for var in tracer.known.intersection(tracer.inputs):
        tracer.constants[var] = tracer.inputs.pop(var)._array
    captured = {var: x for var, x in tracer.captured.items() if var in tracer.inputs}
    captured = {var: x for var, x in captured.items() if var not in inputs}
    programs = []
    for outputs, written, tracer.equations in outcomes:
        state = [written.get(tensor, var) for tensor, var in tracer.state.items()]
        programs.append(tracer.program([*state, *outputs], [*inputs, *captured]))
    return Bodies(programs, list(tracer.state), list(captured.values()))


def _alias(tensor: Tensor) -> Tensor:
    alias = wrap(tensor._array, tensor._node)
    alias._is_scalar = not alias.ndim
    return alias


def private(tensor: Tensor) -> Tensor:
    """The same value in a Tensor of its own, so that a write to either does not reach the other."""
    if is_traced():  # `jit` knows state by the Tensor that holds it, so it must see this one used
        tensor = identity(tensor)
    return _alias(tensor)


def flatten_values(tree: Any, what: str, like: Any = None) -> tuple[list[Tensor], trees.Structure]:
    """The leaves as Tensors. A Python float takes the dtype of the floats in `tree` and `like`."""
    leaves, structure = trees.flatten(tree, skip_none=True)
    for leaf, path in zip(leaves, structure.paths(), strict=False):
        if not is_numeric(leaf):
            raise TypeError(f"{what}{path} is a {type(leaf).__name__}, not an array or a number.")
    if not all(map(_has_dtype, leaves)):
        dtypes = [x.dtype for x in trees.flatten((tree, like))[0] if _has_dtype(x)]
        dtype = np.result_type(*[each for each in dtypes if each.kind == "f"], 0.0)
        leaves = [_weakly(x, dtype) if isinstance(x, float) else x for x in leaves]
    return list(map(as_tensor, leaves)), structure


def next_carry(
    returned: Any, form: trees.Structure, before: list[Tensor], loop: str
) -> list[Tensor]:
    """The leaves of the carry that a body returned, which must be shaped like the one it got."""
    leaves = form.match(returned, f"the carry of {loop}")
    pairs = zip(leaves, before, strict=True)
    after = [_weakly(x, old.dtype) for x, old in pairs]
    for index, (old, new) in enumerate(zip(before, after, strict=True)):
        if old.shape != new.shape:
            raise ValueError(
                f"The body of {loop} turns carry{form.paths()[index]} of shape {old.shape} into "
                f"{new.shape}. Start it with the shape that it will keep."
            )
    return after


def _has_dtype(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic)


def _weakly(value: Any, dtype: np.dtype[Any]) -> Tensor:
    """`value` as a Tensor. A Python number takes `dtype`, or whatever wider one it needs."""
    if _has_dtype(value) or not isinstance(value, int | float):
        return as_tensor(value)
    kind = False if isinstance(value, bool) else 0 if isinstance(value, int) else 0.0
    return as_tensor(value).astype(np.result_type(dtype, kind), copy=False)


def same_types(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether the leading items of both have the same shapes and dtypes."""
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(first, second, strict=False)
    )


def exported(results: Sequence[Tensor], given: Any) -> list[Value]:
    """`results` as ndarrays, unless a Tensor was `given` or they are in a graph or a trace."""
    if holds_tensors(given) or is_traced() or any(x.requires_grad for x in results):
        return [x if x.ndim or is_scalar(x) else private(x) for x in results]
    return list(map(to_numpy, results))


def zeros_like(variables: Sequence[Var], stacked: int | None = None) -> tuple[Any, ...]:
    """A shape rule's results: one for each of `variables`, or `stacked` of each."""
    leading = () if stacked is None else (stacked,)
    return tuple([np.zeros(leading + var.shape, var.dtype) for var in variables])
