"""`vmap`: run a function on the first example, note its ops, then run those on the whole batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.batching import Mapped, batch_spec, batching_rule, repeated
from tinygrad_ko.autodiff.reverse import raw, run_rules
from tinygrad_ko.autodiff.tape import Step, Tape
from tinygrad_ko.core.modes import is_grad_enabled, is_traced, observing
from tinygrad_ko.core.node import new_leaf
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_numeric, needs_grad, to_numpy, wrap
from tinygrad_ko.core.types import Array, Value
from tinygrad_ko.ops.contraction import contract, matmul
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import moveaxis, sliced


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what `function` gives for each example of a batch, stacked.

    `in_axes` says which axis of the arguments counts the examples: one int for all, or a tuple
    with an entry for each argument, nested as far as needed. None shares an argument among all
    examples. Arrays passed by keyword are mapped over axis 0. `out_axes` places the batch's axis
    in the results. Each example draws its own random numbers.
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
    """The arguments, with their arrays as Tensors. Sets the axis of None to None."""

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


class _Example(Tape):
    """Watches the function run on the first example, and notes what depends on the example."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.mapped: set[int] = set()  # the slots whose values have the batch's axis
        self._index: Tensor | None = None
        self._made: WeakValueDictionary[int, Array] = WeakValueDictionary()  # alike for all
        self._written: dict[int, tuple[Tensor, bool]] = {}  # with whether it is the example's own

    def first_of(self, batch: Tensor) -> Tensor:
        """The example that stands for all of `batch`."""
        first = sliced(batch, key=(0,)) if self.size else summed(batch, axis=(0,), keepdims=False)
        example = wrap(first._array, first._node)
        example._is_scalar = example.ndim == 0
        slot = self.add_source(wrap(batch._array, batch._node))
        self.mapped.add(slot)
        if first.requires_grad:  # a step, to carry any hook that the function registers
            slot = self.add(identity, (slot,), {}, first._node)
        self.mark(example, slot)
        return example

    def mark(self, tensor: Tensor, slot: int) -> None:
        super().mark(tensor, slot)
        self.mapped.add(slot)

    def slot_of(self, value: Value) -> int:
        slot = super().slot_of(value)
        if slot in self.steps:
            self.mapped.add(slot)
        return slot

    def follows(self, operands: Sequence[Value]) -> bool:
        return any(map(self.knows, operands))

    def apply(self, op: Op, operands: Sequence[Value], params: dict[str, Any]) -> Tensor:
        if op is matmul and op.body is not None:  # a contraction batches with no further ado
            return as_tensor(op.body(*operands))
        result = super().apply(op, operands, params)
        if not self.knows(result):
            self._made[id(result._array)] = result._array
        return result

    def example_indices(self) -> list[Tensor]:
        if self._index is None:
            self._index = self.first_of(wrap(np.arange(self.size)))
        return [*super().example_indices(), self._index]

    def read(self, tensor: Tensor, how: str) -> None:
        if self.knows(tensor):
            raise RuntimeError(
                f"Inside vmap, this value differs from one example to the next, so {how} cannot "
                "take it. Choose with tk.where, index with tk.getitem, or return the value."
            )
        super().read(tensor, how)

    def create(self, tensor: Tensor) -> None:
        self._made[id(tensor._array)] = tensor._array
        super().create(tensor)

    def converted(self, tensor: Tensor) -> None:
        self._made[id(tensor._array)] = tensor._array
        super().converted(tensor)

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        self._check_write(tensor, value)
        super().write(tensor, value, in_place)

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self._check_write(tensor, grad)
        super().write_grad(tensor, grad)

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

    def total_of(self, slot: int) -> int:
        """The slot of a sum over the batch, taken inside the product that made it, if any."""
        step = self.steps.get(slot)
        if step is not None and self.mapped.issuperset(step.operands):
            if step.op is contract:
                spec = batch_spec(step.params["spec"], (True, True), summed=True)
                return self.add(contract, step.operands, {**step.params, "spec": spec}, step.node)
            if step.op.family is Family.LINEAR and len(step.operands) == 1:
                return self.add(step.op, (self.total_of(*step.operands),), step.params, step.node)
        return self.add(summed, (slot,), {"axis": (0,), "keepdims": False}, new_leaf())

    def run_step(self, step: Step, operands: list[Value]) -> Value:
        """Run a step on the whole batch."""
        op, params = step.op, step.params
        if step.result not in self.mapped:
            return op(*operands, **params)
        mapped = tuple([slot in self.mapped for slot in step.operands])
        rule = batching_rule(op, len(operands), params)
        if rule is not None:
            result = rule(self.size, mapped, *operands, **params)
        elif op.body is None:
            result = _looped(op, mapped)(*operands, **params)
        elif is_grad_enabled() and any(map(needs_grad, operands)):
            body = functools.partial(_run_body, op, mapped)
            result = _with_rules(op, mapped, body, body)(*operands, **params)
        else:
            result = _run_body(op, mapped, *operands, **params)
        if step.node is not None and step.node.hooks:
            step.node.hooks = [vmap(hook) for hook in step.node.hooks]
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
    tape = _Example(size)
    examples = [tape.first_of(x) if has else x for has, x in zip(mapped, operands, strict=True)]
    with observing(tape):
        results = [as_tensor(x) if is_numeric(x) else x for x in function(*examples)]
    slots = {}
    for index, result in enumerate(results):
        total = index < len(totalled) and totalled[index]
        if size and tape.knows(result):
            slot = tape.slot_of(result)
            slots[index] = tape.total_of(slot) if total else slot
        elif isinstance(result, Tensor):
            results[index] = result * size if total else repeated(result, size)
    program = tape.program(list(slots.values()))
    outputs = program.run([tape.sources[slot] for slot in program.inputs], tape.run_step)
    for index, output in zip(slots, outputs, strict=True):
        results[index] = output
    return results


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
    return _on_any_arrays(lambda *example: [body(*example, **params)], operands, mapped)[0]


@functools.lru_cache(maxsize=256)
def _looped(op: Op, mapped: Mapped) -> Op:
    """An op whose kernel is all that is known of it runs once for each example."""

    def kernel(*operands: Value, **params: Any) -> Array:
        pairs = list(zip(mapped, operands, strict=True))
        count = len(operands[mapped.index(True)])
        examples = ([x[i, ...] if has else x for has, x in pairs] for i in range(count))
        return np.stack([op.kernel(*example, **params) for example in examples])

    return _with_rules(op, mapped, kernel, None)


def _with_rules(
    op: Op, mapped: Mapped, kernel: Callable[..., Any], body: Callable[..., Value] | None
) -> Op:
    """The batched `op`, whose gradients come from the batched rules of `op` itself."""

    def joint_rule(needed: Sequence[bool], /, *values: Value, **params: Any) -> list[Value]:
        def rules(grad: Value, out: Value, *args: Value) -> list[Value]:
            return run_rules(op, needed, grad, out, args, params)

        return _on_any_arrays(rules, values, (True, True, *mapped), [not has for has in mapped])

    differentiable = op.rules or op.joint_rule
    return Op(op.name, kernel, Family.GENERAL, (), joint_rule if differentiable else None, body)
