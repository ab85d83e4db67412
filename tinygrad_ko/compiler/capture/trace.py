"""One trial run of a function on real values: note its ops and its effects, then undo them."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture.numbers import (
    Number,
    gives_number,
    require_exact,
    with_numbers_cast,
)
from tinygrad_ko.core import views
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.op import Op, attach
from tinygrad_ko.core.origin import current_source
from tinygrad_ko.core.tensor import Tensor, is_scalar, needs_grad, wrap
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.core.undo import Journal
from tinygrad_ko.ops.indexing import gather
from tinygrad_ko.program.ir import Equation, Var, is_opaque

_inside_kernel = ContextVar("inside_kernel", default=False)


class JitError(RuntimeError):
    """A function does something that compiled code could not repeat."""


class MustRunEagerly(Exception):
    """The function is part of a graph that reaches outside it."""


class Source(NamedTuple):
    """A value that the function found rather than computed."""

    var: Var
    kind: str  # "argument", "live", "tensor", "grad" or "array"
    holder: Any  # the argument's position, (mapping, key), the Tensor, or None
    array: Array | None
    twin: Var | None = None  # an earlier source that held the very same array


def is_tracing() -> bool:
    """Whether this is one of `jit`'s trial runs, whose results are thrown away."""
    observer = current_mode.get().observer
    while observer is not None and not isinstance(observer, Trace):
        observer = observer.outer
    return observer is not None or _inside_kernel.get()


class Trace(Journal):
    """Values are known by the identity of their arrays, so the autograd graph is left as it is."""

    def __init__(self, follows_live: bool, earlier: Trace | None = None) -> None:
        super().__init__()
        self.calls: list[Equation] = []
        self.primitives: list[Equation] = []
        self.number_calls: set[int] = set()  # those that eager mode leaves to Python's arithmetic
        self.sources: list[Source] = []
        self.written: dict[Tensor, Array] = {}  # with the last value
        self.write_counts: Counter[Tensor] = Counter()
        self.grads_touched: dict[Tensor, None] = {}
        self.written_in_place: set[Tensor] = set()
        self.grads_read: dict[Tensor, Tensor | None] = {}
        self.peeked: dict[Tensor, tuple[Array, str]] = {}
        self.tested: set[Var] = set()  # live numbers that must stay zero, or stay nonzero
        self.made_tensors = False
        self.numbers: dict[tuple[int, Any], Tensor] = {}
        self._follows_live = follows_live
        self._variables: dict[int, tuple[Var, Any]] = {}
        self._holders: dict[Var, Tensor] = {}
        self._swapped: list[tuple[Tensor, Array]] = []
        self._views: list[weakref.ReferenceType[Tensor]] = []
        self._constants: set[Var] = set()
        #: `x` and `x[n]` for a Number `n`: a copy here, where a plain number gives a view.
        self._shared_eagerly: set[Var | float] = set()
        self._count = self._depth = 0
        # A second trial only compares structure, so it skips the arithmetic of the first. That also
        # keeps a user's kernel, which may count calls or draw random numbers, from running twice.
        self._layouts: dict[Any, tuple[Shape, Shape, np.dtype[Any]]] = {}
        self._earlier_layouts = earlier._layouts if earlier else {}

    # Vars

    def _bind(self, array: Array) -> Var:
        var, variables, key = Var(self._count, array.shape, array.dtype), self._variables, id(array)
        self._count += 1
        variables[key] = var, weakref.ref(array, lambda _: variables.pop(key, None))
        return var

    def stand_in(self, value: Any, kind: str, holder: Any) -> Tensor:
        """A new Tensor for `value`, which each call will supply."""
        tensor = wrap(np.asarray(value._array if isinstance(value, Tensor) else value).view())
        tensor._is_scalar = kind == "argument" and is_scalar(value)
        if type(value) in (int, float):
            tensor.__class__ = Number
        self.sources.append(Source(self._bind(tensor._array), kind, holder, None))
        return tensor

    def var_of(self, tensor: Tensor) -> Var:
        """The var of the value that `tensor` has now."""
        known = self._variables.get(id(tensor._array))
        twin = None if known is None else known[0]
        if twin is not None:
            if self._holders.get(twin, tensor) is tensor or tensor in self.written:
                return twin
            # Two Tensors that share an array today may not tomorrow.
            self._swapped.append((tensor, tensor._array))
            tensor._array = tensor._array.view()
        elif tensor.requires_grad and not tensor.is_leaf:
            raise MustRunEagerly("it uses a Tensor that was computed, with its graph, outside it")
        var = self._bind(tensor._array)
        self._holders[var] = tensor
        self.sources.append(Source(var, "tensor", tensor, tensor._array, twin))
        return var

    def _operand(self, value: Value) -> Var | float:
        if isinstance(value, Tensor):
            return self.var_of(value)
        if type(value) in (int, float, bool):
            return value  # type: ignore[no-any-return]
        array = np.array(value)
        var = self._bind(array)
        self._constants.add(var)
        self.sources.append(Source(var, "array", None, array))
        return var

    # Events

    def apply(self, op: Op, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        stays_number = gives_number(op, operands)
        passes_numbers_on = op.body is not None and not (op.rules or op.joint_rule)
        start = len(self.calls)
        if stays_number:
            require_exact(op, operands)
        elif not passes_numbers_on and Number in map(type, operands):
            operands = with_numbers_cast(op, operands)
        self.number_calls.update(range(start, len(self.calls) + (stays_number and not self._depth)))
        variables = tuple([self._operand(x) for x in operands])
        is_constant = all(type(x) is not Var or x in self._constants for x in variables)
        if op.body is None:
            result = self._run_primitive(op, operands, params, is_constant)
            var = self._bind(result._array)
        else:
            result, var = self._inline(op, operands, params)
        if is_constant and not (op.body is None and is_opaque(op)):
            self._constants.add(var)
        tracked = tuple([result.requires_grad and needs_grad(x) for x in operands])
        equation = Equation(op, variables, params, var, tracked, len(self.calls))
        if op.body is None:
            self.primitives.append(equation)
        if not self._depth:
            self.calls.append(equation)
        if stays_number:
            result.__class__ = Number
        if op is gather and Number in map(type, operands):
            self._shared_eagerly.update((var, *variables[:1]))
        if op.write_back is not None:
            if op.body is not None:
                views.link(result, result._array, op, operands[0], params)
            self._views.append(weakref.ref(result))
        return result

    def _run_primitive(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], is_constant: bool
    ) -> Tensor:
        opaque = is_opaque(op)
        key = (len(self.primitives), op.name, *[getattr(x, "shape", ()) for x in operands])
        if key in self._earlier_layouts and (opaque or not (is_constant or op.write_back)):
            result = attach(op, operands, params, _zeros(*self._earlier_layouts[key]))
        else:
            result = (self._run_opaque if opaque else super().apply)(op, operands, params)
        if id(result._array) in self._variables:  # the kernel handed its input back
            result = attach(op, operands, params, result._array.view())
        self._layouts[key] = result.shape, result._array.strides, result.dtype
        return result

    def _run_opaque(self, op: Op, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        tracer, token = sys.gettrace(), _inside_kernel.set(True)
        sys.settrace(None)  # what such a kernel reads needs no guard: it runs at every call
        try:
            result = super().apply(op, operands, params)
        finally:
            sys.settrace(tracer)
            _inside_kernel.reset(token)
        return result

    def _inline(self, op: Op, operands: Sequence[Value], params: Any) -> tuple[Tensor, Var]:
        assert op.body is not None
        self._depth += 1
        try:
            with using(records=False):
                count, inner = self._count, op.body(*operands, **params)
                if not isinstance(inner, Tensor):
                    inner = wrap(np.array(inner))
                if self.var_of(inner).number < count or self.var_of(inner) in self._holders:
                    inner = inner.copy()
        except (ValueError, IndexError, TypeError):
            super().apply(op, operands, params)  # eager mode words the error
            raise
        finally:
            self._depth -= 1
        return attach(op, operands, params, inner._array), self.var_of(inner)

    def create(self, tensor: Tensor) -> None:
        super().create(tensor)
        self.made_tensors = True
        if id(tensor._array) not in self._variables:
            self._constants.add(self.var_of(tensor))

    def read(self, tensor: Tensor, how: str) -> None:
        var = self.var_of(tensor)
        if var in self._constants:
            return
        if "bool()" in how and any(tensor is number for number in self.numbers.values()):
            self.tested.add(var)
            return
        message = (
            f"jit cannot compile {how} on a value that changes from call to call, at\n"
            f"  {current_source()}\n"
            "Choose with tk.where(condition, a, b), multiply by a mask, and index Tensors rather "
            "than ndarrays or lists; or return the value and look at it outside the function."
        )
        if self._holders.get(var) is not tensor:
            raise JitError(message)
        self.peeked[tensor] = tensor._array, message

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.var_of(value)
        if in_place and self._shared_eagerly and self.var_of(tensor) in self._shared_eagerly:
            raise JitError("A view that is written to needs a plain number as its index.")
        self.written[tensor] = value._array
        self.write_counts[tensor] += 1
        super().write(tensor, value, in_place)
        if in_place:
            self.written_in_place.add(tensor)

    def read_grad(self, tensor: Tensor) -> None:
        if tensor in self.grads_touched:
            return
        self.write_grad(tensor, None)
        grad = tensor._grad
        if grad is not None:
            grad = tensor._grad = self.stand_in(grad, "grad", tensor)
        self.grads_read[tensor] = grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        super().write_grad(tensor, grad)
        self.grads_touched[tensor] = None

    def live(self, mapping: Mapping[Any, Any], key: Any) -> Value:
        value = mapping[key]
        is_number = isinstance(value, int | float | np.floating | np.integer)
        if not self._follows_live or not is_number or isinstance(mapping, tuple):
            return super().live(mapping, key)
        if (id(mapping), key) not in self.numbers:
            self.numbers[id(mapping), key] = self.stand_in(float(value), "live", (mapping, key))
        return self.numbers[id(mapping), key]

    def restore(self) -> None:
        super().restore()
        for tensor, array in self._swapped:
            tensor._array = array
        for reference in self._views:  # or later writes would go on updating them
            if (view := reference()) is not None:
                view._view_of = None


def _zeros(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Array:
    """In the same memory order, which decides whether a later reshape gives a view."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    if order == sorted(order):
        return np.zeros(shape, dtype)
    return np.zeros([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
