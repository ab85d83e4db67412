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
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.origin import current_source
from tinygrad_ko.core.tensor import Tensor, is_scalar, wrap
from tinygrad_ko.core.types import Array, Params, Value
from tinygrad_ko.core.undo import Journal
from tinygrad_ko.ops.indexing import gather
from tinygrad_ko.program.abstract import AbstractTracer
from tinygrad_ko.program.ir import Var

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
    observers = current_mode.get().observers
    return any(observer.is_trial for observer in observers) or _inside_kernel.get()


class Trace(AbstractTracer, Journal):
    """The tracer of `jit`, which also notes what the function finds in Tensors and leaves there."""

    is_trial = True

    def __init__(self, follows_live: bool, earlier: Trace | None = None) -> None:
        super().__init__()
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
        self._holders: dict[Var, Tensor] = {}
        self._swapped: list[tuple[Tensor, Array]] = []
        self._views: list[weakref.ReferenceType[Tensor]] = []
        #: `x` and `x[n]` for a Number `n`: a copy here, where a plain number gives a view.
        self._shared_eagerly: set[Var | float] = set()
        self._earlier = earlier
        # A user's kernel may count calls or draw random numbers, so only the first trial runs it.
        self._opaque_results: dict[Any, Any] = {}
        self._is_casting_numbers = False

    # Variables

    def stand_in(self, value: Any, kind: str, holder: Any) -> Tensor:
        """A new Tensor for `value`, which each call will supply."""
        tensor = wrap(np.asarray(value._array if isinstance(value, Tensor) else value).view())
        tensor._is_scalar = kind == "argument" and is_scalar(value)
        if type(value) in (int, float):
            tensor.__class__ = Number
        self.sources.append(Source(self.add_input(tensor), kind, holder, None))
        return tensor

    def var_of(self, tensor: Tensor) -> Var:
        """The var of the value that `tensor` has now."""
        twin = self.find(tensor)
        if twin is not None:
            if self._holders.get(twin, tensor) is tensor or tensor in self.written:
                return twin
            # Two Tensors that share an array today may not tomorrow.
            self._swapped.append((tensor, tensor._array))
            tensor._array = tensor._array.view()
        elif tensor.requires_grad and not tensor.is_leaf:
            raise MustRunEagerly("it uses a Tensor that was computed, with its graph, outside it")
        if self._earlier is not None and self._earlier.lacks_values([tensor]):
            self._earlier.evaluate()
        var = self.add_input(tensor)
        self._holders[var] = tensor
        self.sources.append(Source(var, "tensor", tensor, tensor._array, twin))
        return var

    def place_of(self, tensor: Tensor) -> Var:
        return self.var_of(tensor)  # no gradient is taken through what the function overwrote

    def operand(self, value: Value, differentiable: bool) -> Var | float:
        operand = super().operand(value, differentiable)
        if type(operand) is Var and not isinstance(value, Tensor):
            self.sources.append(Source(operand, "array", None, self.constants[operand]))
        return operand

    # Events

    def prepare(
        self, op: Op, operands: Sequence[Value], params: Params
    ) -> tuple[Sequence[Value], Params]:
        if Number in map(type, operands):
            was_casting, self._is_casting_numbers = self._is_casting_numbers, True
            try:
                if gives_number(op, operands):
                    require_exact(op, operands)
                elif op.body is None or op.rules or op.joint_rule:
                    operands = with_numbers_cast(op, operands) if not was_casting else operands
            finally:
                self._is_casting_numbers = was_casting
        return operands, params

    def run_kernel(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        if op in registry:
            return super().run_kernel(op, operands, params)
        key = (len(self.primitives), op.name, *[getattr(x, "shape", ()) for x in operands])
        if self._earlier is not None and key in self._earlier._opaque_results:
            return self._earlier._opaque_results[key]
        tracer, token = sys.gettrace(), _inside_kernel.set(True)
        sys.settrace(None)  # what such a kernel reads needs no guard: it runs at every call
        try:
            result = self._opaque_results[key] = super().run_kernel(op, operands, params)
        finally:
            sys.settrace(tracer)
            _inside_kernel.reset(token)
        return result

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        super().recorded(op, operands, params, results)
        stays_number = gives_number(op, operands)
        if stays_number:
            results[0].__class__ = Number
        if (stays_number or self._is_casting_numbers) and not self._depth:
            self.equations[-1] = self.equations[-1]._replace(origin=None)  # eagerly, it is no op
        if op is gather and Number in map(type, operands):
            self._shared_eagerly.update(
                map(self.var_of, (x for x in (*results, operands[0]) if isinstance(x, Tensor)))
            )
        if op.write_back is not None:
            self._views.append(weakref.ref(results[0]))

    def create(self, tensor: Tensor) -> None:
        super().create(tensor)
        self.made_tensors = True
        if self.find(tensor) is None:
            self.known.add(self.var_of(tensor))

    def read(self, tensor: Tensor, how: str) -> None:
        var = self.var_of(tensor)
        if var in self.known:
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

    def live(self, mapping: Mapping[Any, Any], key: Any) -> Tensor | None:
        value = mapping[key]
        is_number = isinstance(value, int | float | np.floating | np.integer)
        if not self._follows_live or not is_number or isinstance(mapping, tuple):
            return None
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
