"""A function of Tensors, run in float64 at any values of its arguments and parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.reverse import sweep
from tinygrad_ko.checking.arguments import distinct, is_inexact, named_leaves, number_kind
from tinygrad_ko.checking.searching import generators_of, name_of, reachable
from tinygrad_ko.core.cuts import Reading
from tinygrad_ko.core.modes import is_grad_enabled, observing, using
from tinygrad_ko.core.node import Node, between, new_leaf, next_serial
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.origin import Source, current_scope, current_source
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar, needs_grad, wrap
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.ops.complex_numbers import as_pairs, from_pairs
from tinygrad_ko.ops.elementwise import cast, stop_gradient, untracked_view
from tinygrad_ko.ops.shapes import concatenate

_AS_IS = nullcontext()


class Cut(NamedTuple):
    """A place where a value left the graph."""

    how: str
    source: Source
    value: Tensor

    def __str__(self) -> str:
        return f"{self.how} at {self.source}"


class _Float64Observer(Observer):
    """Keeps arithmetic in float64, and notes cuts and Tensors from outside that need a gradient."""

    traces = False

    def __init__(self, known: Sequence[Tensor]) -> None:
        self.cuts: list[Cut] = []
        self.captured: dict[Node, tuple[str | None, Tensor]] = {}
        self._known = {tensor._node for tensor in known}
        self._since = next_serial()

    def prepare(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any]
    ) -> tuple[Sequence[Value], dict[str, Any]]:
        for tensor in filter(needs_grad, operands):
            self.note_captured(tensor)
        if op is cast:
            params = {**params, "dtype": _double(params["dtype"])}
        # A view must stay tied to its base, and moving elements rounds nothing.
        return operands if op.write_back else [*map(_widened, operands)], params

    def recorded(
        self, op: Op, operands: Sequence[Value], params: dict[str, Any], results: list[Tensor]
    ) -> None:
        tracked = [x for x in operands if needs_grad(x)]
        if op is stop_gradient or op is untracked_view:
            self._note_cut(tracked, ".data" if op is untracked_view else ".detach()")
        elif any(map(is_inexact, results)) and not is_grad_enabled():
            self._note_cut(tracked, "no_grad()")

    def read(self, tensor: Tensor, how: str) -> None:
        if tensor.requires_grad and not isinstance(how, Reading):
            self.note_captured(tensor)
            self._note_cut([tensor], f"a conversion to NumPy or Python ({how})")

    def _note_cut(self, tensors: list[Tensor], how: str) -> None:
        self.cuts += [Cut(how, current_source(), wrap(x._array, x._node)) for x in tensors]

    def note_captured(self, tensor: Tensor) -> None:
        """Note `tensor` if it is older than the call, and not yet a variable."""
        node = tensor._node
        if node is not None and node.serial < self._since and node not in self._known:
            self._known.add(node)
            self.captured[node] = tensor.name or _name_in_module(tensor), tensor


def _widened(x: Value) -> Value:
    if not hasattr(x, "dtype") or x.dtype.char not in "efF":
        return x
    dtype = _double(x.dtype)
    return wrap(x._array.astype(dtype), x._node) if isinstance(x, Tensor) else x.astype(dtype)


def _double(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(complex if dtype.kind == "c" else float)


def in_reals(x: Value) -> Value:
    """The checks know real numbers alone, so complex ones (...) are pairs (..., 2) to them."""
    return as_pairs(x) if x.dtype.kind == "c" else x


def from_reals(x: Tensor, like: Any) -> Tensor:
    """The reverse of `in_reals`."""
    return from_pairs(x) if like.dtype.kind == "c" else x


def real_copy(x: Any) -> Array:
    """`in_reals` as a new array of float64."""
    return np.array(in_reals(np.asarray(x)), float, order="C")


def _parameters(module: Any) -> list[tuple[str, Tensor]]:
    named: Any = getattr(module, "named_parameters", tuple)()
    return [(name, x) for name, x in named if needs_grad(x)]


def _name_in_module(tensor: Tensor) -> str | None:
    """What the running module, or one around it, calls `tensor`."""
    scope = current_scope.get()
    named = (pair for each in (scope.chain() if scope else ()) for pair in _parameters(each.module))
    return next((name for name, value in named if value is tensor), None)


def leaves_at(arrays: Sequence[Array]) -> list[Tensor]:
    """New Tensors that require a gradient."""
    return [wrap(array, new_leaf()) for array in arrays]


def nodes_of(tensors: Sequence[Tensor]) -> list[Node]:
    """The nodes of those `tensors` that require a gradient."""
    return [x._node for x in tensors if x._node is not None and x.requires_grad]


def gradients_by_node(
    leaves: Sequence[Tensor], output: Tensor, weights: Array
) -> dict[Node, Array]:
    """The gradient at every node from `leaves` to `output`."""
    path = between(nodes_of(leaves), nodes_of([output]))
    seeds = {node: weights.copy() for node in nodes_of([output])}
    return sweep(seeds, set(path), path=path)


class Recorded:
    """`function(*args)` as a map from its variables to one Tensor that holds all its results.

    The variables are the float arguments, or only those that require a gradient if any does, and
    every other Tensor that the function uses and that requires one.
    """

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._function = function
        self._names, self._given, self._structure = named_leaves(function, args)
        self.generators = generators_of(function, args)
        self.cuts: list[Cut] = []  # of the latest call
        self._captured: list[tuple[str | None, Tensor]] = []
        if any(map(needs_grad, self._given)):
            self._choose(needs_grad)
        elif not self._try_python_floats():
            self._choose(lambda x: is_inexact(x) and type(x) not in (float, complex))
        if not self.variables:  # then the numbers are the point itself, not settings or labels
            self._choose(is_inexact)
        if not self.variables:
            self._choose(lambda x: number_kind(x) in ("i", "u"))

    def _try_python_floats(self) -> bool:
        """Make them variables, and say if that works. A setting, such as a dropout rate, fails."""
        if not any(type(x) is float for x in self._given):
            return False
        try:
            with using(differentiating=True):  # so that float() refuses
                self._choose(is_inexact)
            leaves = leaves_at(self.values)
            output = self(leaves)
            reached = gradients_by_node(leaves, output, np.ones(output.shape))
        except Exception:
            return False
        missed = {x for x, y in zip(self.variables, leaves, strict=True) if y._node not in reached}
        pairs = zip(self._given, self._leaves, strict=True)
        return not any(type(given) is float and leaf in missed for given, leaf in pairs)

    def _choose(self, wanted: Callable[[Any], bool]) -> None:
        """Make variables of the `wanted` arguments, and of the other Tensors that a call uses."""
        self._leaves = list(self._given)
        found: dict[Tensor, str] = {}
        for position, (name, leaf) in enumerate(zip(self._names, self._given, strict=True)):
            if wanted(leaf):
                self._leaves[position] = tensor = as_tensor(leaf)
                tensor._is_scalar = is_scalar(leaf)
                found.setdefault(tensor, tensor.name or name)
            for key, parameter in _parameters(leaf):
                found.setdefault(parameter, f"{name}.{key}")
        for key, parameter in _parameters(getattr(self._function, "__self__", self._function)):
            found.setdefault(parameter, key)
        self._take(found)
        try:
            self(leaves_at(self.values))
        except Exception:
            if found or not any(map(number_kind, self._given)):
                raise
            return  # it may yet work once its numbers are Tensors
        holders = reachable([self._function, self._given]) if self._captured else []
        for known, tensor in self._captured:
            found[tensor] = known or name_of(tensor, holders) or f"a Tensor of shape {tensor.shape}"
        self._take(found)

    def _take(self, found: dict[Tensor, str]) -> None:
        self.variables, self.names = list(found), distinct(found.values())
        self.values = [real_copy(tensor._array) for tensor in found]

    def __call__(
        self, tensors: Sequence[Tensor], within: AbstractContextManager[Any] = _AS_IS
    ) -> Tensor:
        """The results when each variable has the numbers and the node of one of `tensors`."""
        with using(observers=()), dry_run(self.generators) as undo:
            for leaf, name in zip(nodes_of(tensors), self.names, strict=True):
                leaf.name = name
            with using(records=True):
                tensors = list(map(from_reals, tensors, self.variables))
            for variable, tensor in zip(self.variables, tensors, strict=True):
                assert tensor._node is not None
                undo.remember(variable)
                tensor._node.owner = getattr(variable._node, "owner", None)
                variable._array, variable._node = tensor._array, tensor._node
                variable._grad = variable._view_of = variable._views = None
            observer = _Float64Observer(tensors)
            with within, observing(observer), using(records=True), np.errstate(all="ignore"):
                returned = self._function(*self._structure.build(self._leaves))
                results = [as_tensor(y) for y in trees.flatten(returned)[0] if number_kind(y)]
                if not results:
                    raise TypeError(f"gradcheck needs f to return numbers, not {returned!r}.")
                floats = [in_reals(y) for y in results if is_inexact(y)] or results
                result = floats[0] if len(floats) == 1 else concatenate(floats, axis=None)
                if result.requires_grad:
                    observer.note_captured(result)
            self.cuts, self._captured = observer.cuts, list(observer.captured.values())
            return wrap(result._array, result._node)
