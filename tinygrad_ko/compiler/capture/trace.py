"""The observer of a trial: it notes a function's ops and its effects on Tensors, to undo them."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture.errors import JitError, MustRunEagerly, TooManyTensors
from tinygrad_ko.compiler.capture.guards import Guards
from tinygrad_ko.compiler.capture.measuring import MeasuringScript
from tinygrad_ko.compiler.capture.numbers import Number, gives_number, with_numbers_cast
from tinygrad_ko.compiler.capture.places import Place
from tinygrad_ko.compiler.capture.symbols import Script, Symbol
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.op import Op, registry
from tinygrad_ko.core.origin import current_source
from tinygrad_ko.core.tensor import Tensor, is_scalar, raw, wrap
from tinygrad_ko.core.types import Array, Params, Value
from tinygrad_ko.core.undo import Journal
from tinygrad_ko.program.abstract import AbstractTracer
from tinygrad_ko.program.ir import Var

_inside_kernel = ContextVar("inside_kernel", default=False)

#: The most elements that a Tensor has if Python's cost for each op dwarfs the arithmetic.
_TINY = 256


class Source(NamedTuple):
    """A value that the function found rather than computed."""

    var: Var
    kind: str  # "argument", "symbol", "tensor", "grad", "array" or "derived"
    holder: Any  # the argument's position, the symbol's variable, the Tensor, or None
    array: Array | None
    alias: Var | None = None  # an earlier source that held the very same array


class Branch(NamedTuple):
    """Python went on as it did because `convert` of the computed `var` was `outcome`."""

    var: Var
    convert: Callable[[Array], int]
    outcome: int


def is_tracing() -> bool:
    """Whether this is one of `jit`'s trial runs, whose results are thrown away."""
    observers = current_mode.get().observers
    return any(observer.is_trial for observer in observers) or _inside_kernel.get()


def as_instance_of(kind: type[Tensor], tensor: Tensor) -> Tensor:
    """A Tensor of a subclass, such as `Parameter`, that takes the place of the new `tensor`."""
    result = object.__new__(kind)
    for slot in Tensor.__slots__:
        if hasattr(tensor, slot) and not slot.startswith("__"):
            setattr(result, slot, getattr(tensor, slot))
    return result


def _weakly_typed(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


class Trace(AbstractTracer, Journal):
    """The tracer of `jit`, which also notes what the function finds in Tensors and leaves there."""

    is_trial = True

    def __init__(
        self, follows_live: bool, measures: bool, most_tiny_tensors: float, earlier: Trace | None
    ) -> None:
        super().__init__()
        self.guards = Guards()
        self.script = (MeasuringScript if measures else Script)(self.guards, self._symbol_input)
        self.sources: list[Source] = []
        self.written: dict[Tensor, Array] = {}  # with the last value
        self.write_counts: Counter[Tensor] = Counter()
        self.grads_touched: dict[Tensor, None] = {}
        self.written_in_place: set[Tensor] = set()
        self.grads_read: dict[Tensor, Tensor | None] = {}
        #: The older Tensors whose values Python saw, with the error for if they are written too.
        self.concretized: dict[Tensor, tuple[Array, str]] = {}
        self.branches: list[Branch] = []
        self.constants_read: set[Var] = set()
        self.made_tensors = False
        self.live_places: dict[tuple[int, Any], Place] = {}
        self._tiny_tensors_left = most_tiny_tensors
        self._follows_live = follows_live
        self._holders: dict[Var, Tensor] = {}
        self._found: set[Tensor] = set()
        self._swapped: list[tuple[Tensor, Array]] = []
        self._views: list[weakref.ReferenceType[Tensor]] = []
        self._earlier = earlier
        self.expansions = earlier.expansions if earlier else {}
        # A user's kernel may count calls or draw random numbers, so only the first trial runs it.
        self._opaque_results: dict[Any, Any] = {}
        self._is_casting_numbers = False

    # Variables

    def stand_in(self, value: Any, kind: str, holder: Any) -> Tensor:
        """A new Tensor for `value`, which each call will supply."""
        tensor = wrap(np.asarray(raw(value)).view())
        tensor._is_scalar = kind != "grad" and is_scalar(value)
        if kind == "argument" and isinstance(value, Tensor):
            if getattr(value, "__dict__", None):
                raise MustRunEagerly("a Tensor among its arguments has attributes of its own")
            tensor = as_instance_of(type(value), tensor)
        self.sources.append(Source(self.add_input(tensor), kind, holder, tensor._array))
        return tensor

    def _symbol_input(self, value: Any, variable: str) -> Tensor:
        if type(value) not in (int, float):
            return self.stand_in(value, "symbol", variable)
        tensor = self.stand_in(np.array(value, type(value))[()], "symbol", variable)
        tensor.__class__ = Number
        return tensor

    def var_of(self, tensor: Tensor) -> Var:
        """The var of the value that `tensor` has now."""
        alias = self.find(tensor)
        if alias is not None:
            if self._holders.get(alias, tensor) is tensor or tensor in self.written:
                return alias
            # Two Tensors that share an array today may not tomorrow.
            self._swapped.append((tensor, tensor._array))
            tensor._array = tensor._array.view()
        elif tensor.requires_grad and not tensor.is_leaf:
            raise MustRunEagerly("it uses a Tensor that was computed, with its graph, outside it")
        earlier = self._earlier
        if earlier and not self.is_state(tensor) and earlier.lacks_values([tensor]):
            earlier.evaluate()
        if tensor.requires_grad and tensor._array.size <= _TINY:
            self._tiny_tensors_left -= 1
            if self._tiny_tensors_left < 0:
                raise TooManyTensors
        var = self.add_input(tensor)
        self._holders[var] = tensor
        self._found.add(tensor)
        self.sources.append(Source(var, "tensor", tensor, tensor._array, alias))
        return var

    def is_state(self, tensor: Tensor) -> bool:
        """Whether the trial before this one found `tensor` too."""
        return self._earlier is not None and tensor in self._earlier._found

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
                passes_numbers_on = op.body is not None and not (op.rules or op.joint_rule)
                if not (was_casting or passes_numbers_on or gives_number(op, operands)):
                    operands = with_numbers_cast(op, operands)
            finally:
                self._is_casting_numbers = was_casting
        return operands, params and self.script.fixed(params)

    def run_kernel(self, op: Op, operands: Sequence[Value], params: Params) -> Any:
        if op in registry:
            return super().run_kernel(op, operands, params)
        key = (len(self.primitives), op.name, *[getattr(x, "shape", ()) for x in operands])
        if self._earlier is not None and key in self._earlier._opaque_results:
            return self._opaque_results.setdefault(key, self._earlier._opaque_results[key])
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
            self.constants_read.add(var)
            return
        message = (
            f"jit cannot compile {how} on a value that changes from call to call, at\n"
            f"  {current_source()}\n"
            "Choose with tk.where(condition, a, b), multiply by a mask, and index Tensors rather "
            "than ndarrays or lists; or return the value and look at it outside the function."
        )
        if self._holders.get(var) is not tensor:
            raise JitError(message)
        self.concretized[tensor] = tensor._array, message

    def decide(self, tensor: Tensor, convert: Callable[[Array], int], how: str) -> None:
        if self.is_known(tensor):
            self.read(tensor, how)
        else:
            super().read(tensor, how)
            branch = Branch(self.var_of(tensor), convert, convert(tensor._array))
            if branch not in self.branches:
                self.branches.append(branch)

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self.var_of(value)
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
        place, value = Place(mapping, key), self.guards.original(mapping[key])
        if isinstance(value, Symbol):  # computed in this call
            return self.script.apply(_weakly_typed, value)
        if not self._follows_live or not isinstance(mapping, dict | list):
            return None
        if type(_weakly_typed(value)) not in (int, float):
            return None
        self.live_places[place.identity] = place
        source, convert = self.guards.source_of(place), self.guards.name(_weakly_typed)
        expression = f"({source} if type({source}) is float else {convert}({source}))"
        return self.script.symbol(expression, _weakly_typed(value), is_checked=True)

    def restore(self) -> None:
        super().restore()
        self.script.close()
        for tensor, array in self._swapped:
            tensor._array = array
        # A view at a computed position is tied to its base without an op that `recorded` sees.
        tied = [view for base in self._found for view in (base._views or {}).values()]
        self._views += [x for x in tied if self._has_made(x())]
        for reference in self._views:  # or later writes would go on updating them
            if (view := reference()) is not None:
                view._view_of = None

    def _has_made(self, tensor: Tensor | None) -> bool:
        return tensor is not None and tensor not in self._found and self.find(tensor) is not None

    def forget_values(self) -> None:
        """A trace is part of a cycle, and would keep the state's old arrays until a collection."""
        for held in (self.inputs, self._before, self.written, self._swapped, self.sources):
            held.clear()
