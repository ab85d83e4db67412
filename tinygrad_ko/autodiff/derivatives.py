"""`grad` and its kin: run a function once, then sweep the part of the graph that it recorded.

They take arrays, Tensors, numbers, Modules, and lists, tuples and dicts of those. They give
ndarrays, unless an argument is a Tensor or the result must stay in a graph or a trace.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.forward import add_up, sweep_forward
from tinygrad_ko.autodiff.mapping import holds_tensors, is_module, run_batch
from tinygrad_ko.autodiff.reverse import seed_for, sweep
from tinygrad_ko.core.modes import is_grad_enabled, is_traced, using
from tinygrad_ko.core.node import Node, ancestors, between, new_leaf, next_serial
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar, needs_grad, raw, to_numpy, wrap
from tinygrad_ko.core.types import INEXACT_KINDS, Value
from tinygrad_ko.ops.elementwise import as_float, identity
from tinygrad_ko.ops.shapes import concatenate, moveaxis

Function = Callable[..., Any]
Argnums = int | Sequence[int]

#: A Jacobian is computed as many rows at a time as keep its sweep within this many elements.
CHUNK_ELEMENTS = 2**23


class Recording:
    """One call of a function, from fresh nodes for its arguments to its results.

    Only nodes made during the call are swept. That is what keeps nested transforms apart.
    """

    def __init__(
        self, function: Function, primals: Any, has_aux: bool = False, others: Any = ()
    ) -> None:
        since = next_serial()
        self._given_tensors = holds_tensors((primals, others))
        arguments = trees.map_leaves(_fresh, primals)
        inputs, self.input_form = trees.flatten(trees.map_leaves(_named, arguments), True)
        self.inputs = [wrap(x._array, x._node) for x in inputs]  # the function may write to them
        self._sources = [x._tracked_node("grad") for x in inputs]
        try:
            with using(records=True, differentiating=True):
                result = function(*arguments)
        finally:
            for node in self._sources:
                if node.op is None and node.serial > since:
                    node.requires_grad = False  # no other sweep has a use for this leaf
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("With has_aux=True, the function must return a pair (value, aux).")
        self.aux: Any = result[1] if has_aux else None
        outputs, self.output_form = trees.flatten(result[0] if has_aux else result, True)
        self.outputs = [wrap(y._array, y._node) for y in map(as_tensor, outputs)]
        self._ends = [y._node for y in self.outputs]
        ends = [node for node in self._ends if node is not None]
        self.path = between(self._sources, ends, since)
        extras = [x._node for x in trees.flatten(self.aux)[0] if needs_grad(x)]
        self._is_tracked = is_grad_enabled() and _reaches_outside(ends + extras, since)

    def value(self) -> Any:
        """What the function returned."""
        return self.output_form.build(map(self._own, self.outputs))

    def auxiliary(self) -> Any:
        """The second of the pair that the function returned."""
        return trees.map_leaves(lambda x: self._own(x) if isinstance(x, Tensor) else x, self.aux)

    def _own(self, tensor: Tensor) -> Value:
        return self.export(wrap(tensor._array, tensor._node if self._is_tracked else None))

    def export(self, tensor: Tensor, given_tensors: bool = False) -> Value:
        """`tensor` in the form that the caller expects."""
        keep = given_tensors or self._given_tensors or self._is_tracked or is_traced()
        if not keep:
            return to_numpy(tensor)
        result = wrap(tensor._array, tensor._node)
        result._is_scalar = result.ndim == 0  # as `to_numpy` would have it
        return result

    def backward(self, seeds: dict[int, Tensor]) -> list[Tensor]:
        """The gradients of all inputs, from those of the outputs with these numbers."""
        records = self._records(seeds)
        pairs = [(node, seed) for i, seed in seeds.items() if (node := self._ends[i]) is not None]
        found = sweep(add_up(pairs), set(self._sources), records, path=self.path)
        return list(map(_or_zeros, map(found.get, self._sources), self.inputs))

    def forward(self, seeds: dict[int, Tensor]) -> list[Tensor]:
        """The tangents of all outputs, from those of the inputs with these numbers."""
        pairs = [(self._sources[index], seed) for index, seed in seeds.items()]
        records = self._records(seeds)
        found: dict[Any, Value] = sweep_forward(add_up(pairs), self.path, records, set(self._ends))
        return list(map(_or_zeros, map(found.get, self._ends), self.outputs))

    def _records(self, seeds: dict[int, Tensor]) -> bool:
        return is_grad_enabled() and (self._is_tracked or any(map(needs_grad, seeds.values())))

    def pullback(self, cotangents: Any) -> Any:
        """The gradients of the arguments, from a tree of gradients shaped as the result."""
        seeds = _seeds(self.output_form.match(cotangents, "the cotangents"), self.outputs)
        given = holds_tensors(cotangents)
        return self.input_form.build(self.export(x, given) for x in self.backward(seeds))


def pull_through(
    function: Function, needed: Sequence[bool], grads: Sequence[Value], inputs: Sequence[Value]
) -> list[Value]:
    """A joint rule for `function`, which runs it again. It gives ndarrays if it gets no Tensor."""
    as_tensors = any(isinstance(x, Tensor) for x in (*grads, *inputs))
    seeds, inputs = (
        [wrap(x) if type(x) is np.ndarray else x for x in xs] for xs in (grads, inputs)
    )
    found = rerun(function, needed, inputs).pullback(seeds)
    return list(found if as_tensors else map(raw, found))


def rerun(function: Function, needed: Sequence[bool], inputs: Sequence[Value]) -> Recording:
    """`function` of `inputs`, recorded for the gradients of those that are `needed`."""

    def run(*varied: Value) -> Any:
        return function(*[x if y is None else y for x, y in zip(inputs, varied, strict=True)])

    return Recording(run, tuple([x if n else None for x, n in zip(inputs, needed, strict=True)]))


def _fresh(value: Any) -> Any:
    """`value` as a Tensor with a node of its own. Integers count as the floats that they equal."""
    if value is None or is_module(value):
        return value
    if not (isinstance(value, numbers.Number) or hasattr(value, "__array__")):
        raise TypeError(
            f"Cannot differentiate with respect to a {type(value).__name__}. Pass arrays, "
            "numbers, Modules, or lists, tuples and dicts of them; choose the argument by argnums."
        )
    tensor = as_float(as_tensor(value))
    tracked = tensor.requires_grad and is_grad_enabled()
    fresh = identity(tensor) if tracked else wrap(tensor._array, new_leaf())
    fresh._is_scalar = is_scalar(value)
    return fresh


def _named(value: Any) -> Any:
    if is_module(value):
        return {name: x for name, x in value.named_parameters() if x.requires_grad}
    return value


def _reaches_outside(ends: list[Node], since: int) -> bool:
    """Whether someone else may want a gradient of `ends`: an outer transform, or a `.grad`."""
    if any(node.requires_grad and node.serial < since for node in ends):
        return True
    for node in ancestors(ends, since):
        if node.op is None and node.requires_grad and node.owner and node.owner() is not None:
            return True
        for parent in node.inputs:
            if parent is not None and parent.serial < since and parent.requires_grad:
                return True
    return False


def _or_zeros(found: Value, like: Tensor) -> Tensor:
    if isinstance(found, Tensor):
        return found
    return wrap(np.zeros(like.shape, like.dtype) if found is None else found)


def _seeds(given: list[Any], tensors: list[Tensor]) -> dict[int, Tensor]:
    pairs = enumerate(zip(given, tensors, strict=True))
    return {
        i: seed_for(x, seed)
        for i, (seed, x) in pairs
        if seed is not None and x.dtype.kind in INEXACT_KINDS
    }


def _record(
    function: Function, argnums: Argnums, has_aux: bool, args: Sequence[Any], kwargs: Any
) -> Recording:
    """Call `function`, with the arguments `argnums` as the inputs."""
    places = [operator.index(n) for n in np.atleast_1d(argnums)]
    if not all(-len(args) <= n < len(args) for n in places):
        raise TypeError(f"argnums is {argnums}, but {len(args)} argument(s) came by position.")
    places = [n % len(args) for n in places]
    if len(set(places)) < len(places):
        raise ValueError(f"argnums is {argnums}, which names an argument twice.")

    def of_chosen(*chosen: Any) -> Any:
        given = dict(zip(places, chosen, strict=True))
        return function(*(given.get(n, arg) for n, arg in enumerate(args)), **kwargs)

    others = [arg for n, arg in enumerate(args) if n not in places], kwargs
    recording = Recording(of_chosen, tuple(args[n] for n in places), has_aux, others)
    if np.ndim(argnums) == 0:
        (recording.input_form,) = recording.input_form.children
    return recording


def value_and_grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but gives `(value, gradient)`, or `((value, aux), gradient)` with `has_aux`.

    >>> value, gradient = tk.value_and_grad(lambda x: np.sum(x**2))(np.array([3.0, 4.0]))
    >>> print(value, gradient)
    25.0 [6. 8.]
    """

    @functools.wraps(function, updated=())
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        recording = _record(function, argnums, has_aux, args, kwargs)
        if recording.output_form != trees.LEAF or recording.outputs[0].size != 1:
            got = recording.output_form.build(f"<shape {y.shape}>" for y in recording.outputs)
            raise TypeError(
                f"grad needs a function that returns one number, but it returned {got}. Reduce it "
                "with .sum() or .mean(), pass has_aux=True for a pair, or use tk.jacobian."
            )
        grads = recording.backward({0: seed_for(recording.outputs[0], None)})
        value = (recording.value(), recording.auxiliary()) if has_aux else recording.value()
        return value, recording.input_form.build(map(recording.export, grads))

    return value_and_gradient


def grad(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Make a function that computes the gradient of `function`.

    Args:
        function: A function of arrays, numbers, Modules, or lists and dicts of them, to one number.
        argnums: The position of the argument to differentiate by. Several give a tuple.
        has_aux: Whether `function` returns `(number, aux)`. The new one then returns
            `(gradient, aux)`.

    Returns:
        A function of the same arguments. Its result is shaped like argument `argnums`, and for a
        Module it is a dict by parameter name.

    >>> tk.grad(lambda w, x: np.sum(w * x) ** 2)(np.array([1.0, 1.0]), np.array([1.0, 2.0]))
    array([ 6., 12.])
    >>> print(tk.grad(tk.grad(lambda x: x**3))(2.0))
    12.0
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(value, pullback)`, then `aux` with `has_aux`.

    `pullback(cotangent)` multiplies by the Jacobian from the left. It gives a tuple with one
    gradient per primal, and may be called many times.

    The cotangent v has the shape of the value, and each gradient, v @ J, that of its primal.

    >>> value, pullback = tk.vjp(np.square, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    recording = Recording(function, primals, has_aux)
    aux = (recording.auxiliary(),) if has_aux else ()
    return recording.value(), recording.pullback, *aux


def jvp(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`(value, derivative along tangents)` by forward mode, then `aux` with `has_aux`.

    `primals` are the arguments, and `tangents` has a direction v of the same shape for each. The
    derivative, J @ v, has the shape of the value.

    >>> tk.jvp(np.square, [np.array([1.0, 2.0])], [np.array([1.0, 0.0])])
    (array([1., 4.]), array([2., 0.]))
    """
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("jvp takes its primals and tangents as tuples: jvp(f, (x,), (v,)).")
    recording = Recording(function, tuple(primals), has_aux, tangents)
    seeds = _seeds(recording.input_form.match(tangents, "the tangents"), recording.inputs)
    results = recording.output_form.build(map(recording.export, recording.forward(seeds)))
    aux = (recording.auxiliary(),) if has_aux else ()
    return recording.value(), results, *aux


def jacobian(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """All first derivatives, with shape `output.shape + input.shape`.

    For nested results and arguments, each leaf of the result holds a tree like the arguments.
    It uses forward mode if that takes far fewer sweeps, else reverse mode.

    The arguments are those of `grad`. For vectors, J[i, j] is d output[i] / d input[j].

    >>> tk.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """

    @functools.wraps(function, updated=())
    def all_derivatives(*args: Any, **kwargs: Any) -> Any:
        recording = _record(function, argnums, has_aux, args, kwargs)
        rows = [recording.input_form.build(map(recording.export, r)) for r in _blocks(recording)]
        result = recording.output_form.build(rows)
        return (result, recording.auxiliary()) if has_aux else result

    return all_derivatives


def hessian(function: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """All second derivatives, with shape `output.shape + input.shape + input.shape`.

    The arguments are those of `grad`.

    >>> tk.hessian(lambda x: x[0] ** 2 * x[1])(np.array([1.0, 3.0]))
    array([[6., 2.],
           [2., 0.]])
    """
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)


def _blocks(recording: Recording) -> list[list[Tensor]]:
    """The Jacobian of each output in each input."""
    inputs, outputs = recording.inputs, recording.outputs
    columns, rows = (sum(x.size for x in side) for side in (inputs, outputs))
    elements = columns + sum(node.value.size for node in recording.path if node.op is not None)
    chunk = max(1, CHUNK_ELEMENTS // max(elements, 1))
    from_complex, to_complex = (any(x.dtype.kind == "c" for x in xs) for xs in (inputs, outputs))
    if from_complex and to_complex:
        raise TypeError(
            "One matrix cannot hold the derivatives of complex results by complex inputs. "
            "Pass or return real and imaginary parts apart, as tk.view_as_real gives them."
        )
    if from_complex or (rows <= 2 * columns and not to_complex):
        blocks = [_unit_sweeps(recording.backward, i, y, chunk) for i, y in enumerate(outputs)]
    else:
        by_input = [_unit_sweeps(recording.forward, i, x, chunk) for i, x in enumerate(inputs)]
        blocks = [[moveaxis(each[i], 0, -1) for each in by_input] for i in range(len(outputs))]
    return [
        [block.reshape(y.shape + x.shape) for block, x in zip(row, inputs, strict=True)]
        for row, y in zip(blocks, outputs, strict=True)
    ]


def _unit_sweeps(run: Function, index: int, like: Tensor, chunk: int) -> list[Tensor]:
    """The results of `run` for each unit vector as seed number `index`, stacked."""
    if like.size == 1:
        return [x[None] for x in run({index: seed_for(like, None)})]
    chunks = []
    for start in range(0, max(like.size, 1), chunk):
        count = min(chunk, like.size - start)
        units = wrap(np.eye(count, like.size, start, like.dtype).reshape(count, *like.shape))
        with np.errstate(all="ignore"):  # as in a sweep, whose ops the batch runs again
            chunks.append(run_batch(lambda unit: run({index: unit}), [units], [True]))
    return chunks[0] if len(chunks) == 1 else list(map(concatenate, zip(*chunks, strict=True)))
