"""`vmap`: run a function on the first example, note its ops, then run those on the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.batching import Mapped, batch_spec, batching_rule, repeated
from tinygrad_ko.autodiff.reverse import run_rules
from tinygrad_ko.core.dtypes import is_numeric
from tinygrad_ko.core.modes import is_grad_enabled, is_traced, observing
from tinygrad_ko.core.node import new_leaf
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, needs_grad, raw, to_numpy, wrap
from tinygrad_ko.core.types import Array, Params, Value
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import moveaxis, sliced
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.replay import replay
from tinygrad_ko.program.trace import Tracer


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what `function` gives for each example of a batch, stacked.

    `in_axes` says which axis of the arguments counts the examples: one int for all, or a tuple
    with an entry for each argument, nested as far as needed. None shares an argument among all
    examples. Arrays passed by keyword are mapped over axis 0. `out_axes` places the batch's axis
    in the results. Each example draws its own random numbers.

    >>> rows, w = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([1.0, 10.0])
    >>> tk.vmap(np.dot, in_axes=(0, None))(rows, w)
    array([21., 43.])
    """

    @functools.wraps(function, updated=())
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        axes = structure.children[0].spread(in_axes, "in_axes")
        axes += [0 if _is_array(leaf) and leaf.ndim else None for leaf in leaves[len(axes) :]]
        operands = _batch_first(leaves, axes, structure)
        form = trees.LEAF

        def one_example(*example: Value) -> list[Value]:
            nonlocal form
            args, kwargs = structure.build(example)
            results, form = trees.flatten(function(*args, **kwargs))
            return results

        results = run_batch(one_example, operands, [axis is not None for axis in axes])
        keep = holds_tensors(leaves) or is_traced() or any(map(needs_grad, results))
        for index, axis in enumerate(form.spread(out_axes, "out_axes")):
            if isinstance(result := results[index], Tensor):
                if axis is None:
                    raise ValueError("Every result of vmap has a batch axis: out_axes holds ints.")
                result = moveaxis(result, 0, axis) if axis else result
                results[index] = wrap(result._array, result._node) if keep else to_numpy(result)
        return form.build(results)

    return mapped_function


def is_module(value: Any) -> bool:
    """Whether `value` is a Module, for which all that counts here is its parameters."""
    return hasattr(value, "named_parameters")


def holds_tensors(tree: Any) -> bool:
    """Whether a transform that is given `tree` gives Tensors, and not ndarrays."""
    return any(isinstance(leaf, Tensor) or is_module(leaf) for leaf in trees.flatten(tree)[0])


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and is_numeric(value)


def _batch_first(leaves: list[Any], axes: list[Any], structure: trees.Structure) -> list[Value]:
    """The arguments, with their arrays as Tensors. Clears `axes` where an argument is None."""

    def name(index: int) -> str:
        args, kwargs = structure.children
        return (args.paths("args") + kwargs.paths("kwargs"))[index]

    operands, sizes = [], {}
    for index, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if leaf is None or axis is None:
            axes[index] = None
            operands.append(as_tensor(leaf) if _is_array(leaf) else leaf)
            continue
        shape = leaf.shape if hasattr(leaf, "shape") else ()
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"vmap cannot map axis {axis} of {name(index)}, a {type(leaf).__name__} of shape "
                f"{shape}. Pass an array, or give it None in in_axes to share it among examples."
            )
        sizes[index] = shape[axis]
        operands.append(moveaxis(as_tensor(leaf), axis, 0) if axis else as_tensor(leaf))
    if len(set(sizes.values())) != 1:
        found = ", ".join(f"{name(index)} has {size}" for index, size in sizes.items())
        raise ValueError(f"vmap needs one number of examples, but {found or 'nothing is mapped'}.")
    return operands


class _ExampleTracer(Tracer):
    """Watches the function run on the first example, and notes what depends on the example."""

    needs_every_path = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.mapped: set[Var] = set()  # the variables whose values have the batch's axis
        self._index: Tensor | None = None
        self._made: WeakValueDictionary[int, Array] = WeakValueDictionary()  # alike for all
        self._written: dict[int, tuple[Tensor, bool]] = {}  # with whether it is the example's own

    def first_of(self, batch: Tensor) -> Tensor:
        """The example that stands for all of `batch`."""
        first = sliced(batch, key=(0,)) if self.size else summed(batch, axis=(0,), keepdims=False)
        example = wrap(first._array, first._node)
        example._is_scalar = example.ndim == 0
        var = self.new_var(example)
        self.inputs[var] = wrap(batch._array, batch._node)
        self.mapped.add(var)
        if first.requires_grad:  # an equation, to carry any hook that the function registers
            var = self.add(identity, (var,), {}, var, first._node)
        self.bind(example, var)
        return example

    def knows(self, value: Value) -> bool:
        """Whether `value` differs from one example to the next."""
        if not isinstance(value, Tensor):
            return False
        place = None if value._node is None else self._by_node.get(value._node)
        return not self.mapped.isdisjoint((self.find(value), place))

    def append(self, equation: Equation) -> None:
        super().append(equation)
        if not self.mapped.isdisjoint(equation.variables):
            self.mapped.update(equation.results)

    def recorded(
        self, op: Op, operands: Sequence[Value], params: Params, results: list[Tensor]
    ) -> None:
        if any(map(self.knows, operands)):
            super().recorded(op, operands, params, results)
        else:
            self._made.update((id(result._array), result._array) for result in results)

    def example_indices(self) -> list[Tensor]:
        if self._index is None:
            self._index = self.first_of(wrap(np.arange(self.size)))
        return [self._index]

    def read(self, tensor: Tensor, how: str) -> None:
        if self.knows(tensor):
            raise RuntimeError(
                f"Inside vmap, this value differs from one example to the next, so {how} cannot "
                "take it. Choose with tk.where, index with tk.getitem, or return the value."
            )

    def create(self, tensor: Tensor) -> None:
        self._made[id(tensor._array)] = tensor._array

    converted = create

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self._check_write(tensor, value)

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self._check_write(tensor, grad)

    def _check_write(self, tensor: Tensor, value: Tensor | None) -> None:
        """A Tensor is shared if it came from outside: its first write finds an older array."""
        if id(tensor) not in self._written:
            node = tensor._node
            fresh_leaf = node and not (node.op or node.owner) and node.serial > self._since
            own = fresh_leaf or self.knows(tensor) or id(tensor._array) in self._made
            self._written[id(tensor)] = tensor, bool(own)
        if self.knows(value) and not self._written[id(tensor)][1]:
            raise RuntimeError(
                "Inside vmap, one example's values cannot be written to a Tensor, or its .grad, "
                "that all examples share. Return them, or write to a .copy(). Use tk.grad in place "
                "of .backward(), and put layers with running statistics in eval() mode."
            )

    def total_of(self, var: Var, makers: dict[Var, Equation]) -> Var:
        """The sum of `var` over the batch, taken inside the product that made it, if any."""
        maker = makers.get(var)
        if maker is not None and self.mapped.issuperset(maker.operands):
            if maker.op is contract:
                spec = batch_spec(maker.params["spec"], (True, True), summed=True)
                return self._unmapped(maker._replace(params={**maker.params, "spec": spec}))
            if maker.op.family is Family.LINEAR and len(maker.operands) == 1:
                total = self.total_of(maker.variables[0], makers)
                return self._unmapped(maker._replace(operands=(total,)))
        params = {"axis": (0,), "keepdims": False}
        return self._unmapped(Equation(summed, (var,), params, (var,), (new_leaf(),)))

    def _unmapped(self, equation: Equation) -> Var:
        result = self.new_var(equation.result)
        self.equations.append(equation._replace(results=(result,)))
        return result


def _run_equation(size: int, batched: set[Var], equation: Equation, operands: list[Value]) -> Value:
    """Run an equation on the whole batch, whose axis the variables `batched` have."""
    op, params = equation.op, equation.params
    if equation.results[0] not in batched:
        return op(*operands, **params)
    mapped = tuple([x in batched for x in equation.operands])
    rule = batching_rule(op, len(operands), params)
    if rule is not None:
        result = rule(size, mapped, *operands, **params)
    elif op.body is None:
        result = _looped(op, mapped)(*operands, **params)
    elif (op.rules or op.joint_rule) and is_grad_enabled() and any(map(needs_grad, operands)):
        body = functools.partial(_run_body, op, mapped)
        result = _with_rules(op, mapped, body, body)(*operands, **params)
    else:
        result = _run_body(op, mapped, *operands, **params)
    for node in equation.nodes:
        if node is not None and node.hooks:
            node.hooks = [vmap(hook) for hook in node.hooks]
    return result


def run_batch(
    function: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    mapped: Mapped,
    totalled: Sequence[bool] = (),
) -> list[Value]:
    """The results of `function`, stacked over the first axis of the `mapped` Tensors.

    The `totalled` results are summed instead. What is not a number passes through.
    """
    size = len(operands[mapped.index(True)])
    tracer = _ExampleTracer(size)
    examples = [tracer.first_of(x) if has else x for has, x in zip(mapped, operands, strict=True)]
    with observing(tracer):
        results = [as_tensor(x) if is_numeric(x) else x for x in function(*examples)]
    makers = {equation.results[0]: equation for equation in tracer.equations}
    outputs = {}
    for index, result in enumerate(results):
        total = index < len(totalled) and totalled[index]
        if size and tracer.knows(result):
            var = tracer.differentiable_var_of(result)
            outputs[index] = tracer.total_of(var, makers) if total else var
        elif isinstance(result, Tensor):
            results[index] = result * size if total else repeated(result, size)
    program = tracer.program(list(outputs.values()))
    inputs = [tracer.inputs[var] for var in program.inputs]
    interpreter = functools.partial(_run_equation, size, tracer.mapped)
    for index, output in zip(outputs, replay(program, inputs, interpreter), strict=True):
        results[index] = output
    return results


def on_batch(program: Program, inputs: Sequence[Tensor], mapped: Mapped, size: int) -> list[Tensor]:
    """The outputs of `program` for each of `size` examples, which the `mapped` inputs hold."""
    batched = {var for var, has in zip(program.inputs, mapped, strict=True) if has}
    for equation in program.equations:
        if not batched.isdisjoint(equation.variables):
            batched.update(equation.results)
    outputs = replay(program, inputs, functools.partial(_run_equation, size, batched))
    pairs = zip(program.outputs, map(as_tensor, outputs), strict=True)
    return [y if var in batched else repeated(y, size) for var, y in pairs]


def _on_any_arrays(
    function: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
    mapped: Mapped,
    totalled: Sequence[bool] = (),
) -> list[Value]:
    """`run_batch` for a kernel or a rule, which gives ndarrays if it is given nothing else."""
    tensors = [wrap(x) if type(x) is np.ndarray else x for x in operands]
    results = run_batch(function, tensors, mapped, totalled)
    return results if any(isinstance(x, Tensor) for x in operands) else list(map(raw, results))


def _run_body(op: Op, mapped: Mapped, /, *operands: Value, **params: Any) -> Value:
    body = op.body
    assert body is not None
    results = _on_any_arrays(lambda *example: op.listed(body(*example, **params)), operands, mapped)
    return op.unlisted(results)


@functools.lru_cache(maxsize=256)
def _looped(op: Op, mapped: Mapped) -> Op:
    """An op whose kernel is all that is known of it runs once for each example."""

    def kernel(*operands: Value, **params: Any) -> Any:
        pairs = list(zip(mapped, operands, strict=True))
        count = len(operands[mapped.index(True)])
        examples = ([x[i, ...] if has else x for has, x in pairs] for i in range(count))
        results = [op.listed(op.kernel(*example, **params)) for example in examples]
        return op.unlisted(list(map(np.stack, zip(*results, strict=True))))

    return _with_rules(op, mapped, kernel, None)


def _with_rules(
    op: Op, mapped: Mapped, kernel: Callable[..., Any], body: Callable[..., Value] | None
) -> Op:
    """The batched `op`, whose gradients come from the batched rules of `op` itself."""

    def joint_rule(
        needed: Sequence[bool], grad: Value, out: Value, /, *operands: Value, **params: Any
    ) -> list[Value]:
        grads, count = op.listed(grad), len(op.listed(out))

        def rules(*values: Value) -> list[Value]:
            grad, out = op.unlisted(values[:count]), op.unlisted(values[count : 2 * count])
            return run_rules(op, needed, grad, out, values[2 * count :], params)

        has_axis = [x is not None for x in grads] + [True] * count + [*mapped]
        values = [*grads, *op.listed(out), *operands]
        return _on_any_arrays(rules, values, has_axis, [not has for has in mapped])

    rule = joint_rule if op.rules or op.joint_rule else None
    return Op(
        op.name, kernel, Family.GENERAL, (), rule, body, has_several_results=op.has_several_results
    )
