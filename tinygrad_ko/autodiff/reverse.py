"""Reverse mode: visit the nodes from the newest to the oldest, applying each one's rules."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.parts import Parts, added
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.node import KEPT_SIZE, Node, ResultNode, between
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, raw, wrap
from tinygrad_ko.core.types import Params, Value
from tinygrad_ko.ops.complex_numbers import conjugate_if_complex
from tinygrad_ko.ops.elementwise import astype
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import reshaped, sliced, with_slice
from tinygrad_ko.trees import map_leaves

_accumulating = threading.Lock()  # threads may share a leaf


def sweep(
    seeds: dict[Node, Value],
    targets: Collection[Node] | None = None,
    create_graph: bool = False,
    release: bool = False,
    path: Iterable[Node] | None = None,
) -> dict[Node, Value]:
    """Carry the gradients in `seeds` back to `targets`, by default to all that keep a `.grad`.

    `path` holds the nodes between the two, if the caller knows them already. Rules get raw arrays,
    which is fastest, unless their ops must be recorded or observed.
    """
    observers = current_mode.get().observers
    as_tensors = create_graph or bool(observers)
    wanted = None
    if targets is not None:
        wanted = {*targets, *(between(targets, seeds) if path is None else path)}
    pending, found = _Pending(), dict[Node, Value]()
    for node, grad in seeds.items():
        if wanted is None or node in wanted:
            pending.add(node, grad if as_tensors else raw(grad))

    def take_newest() -> tuple[Node, Value]:
        node = heappop(pending.queue)[1]
        grad = pending.sums.pop(node)
        is_found = node.owner is not None if targets is None else node in targets
        if type(grad) is Parts:
            grad = pending.total(node, grad, is_shared=is_found or bool(node.hooks))
        if as_tensors:
            grad = as_tensor(grad)
        if node.hooks:
            grad = _run_hooks(node, grad, as_tensors)
        if is_found:
            found[node] = grad
        return node, grad

    with using(records=create_graph), np.errstate(all="ignore"):
        while pending.queue:
            node, grad = result = take_newest()
            if node.op is None:
                continue
            results = [result]
            if type(node) is ResultNode:  # the results of one op are pulled together
                while pending.is_next(node.siblings):
                    results.append(take_newest())
                grad = node.by_position(dict(results))
            needed = [
                x in wanted if wanted else x is not None and x.requires_grad for x in node.inputs
            ]
            if True not in needed:
                continue
            for observer in observers:
                observer.pulling(node)
            if node.op is sliced or node.op is with_slice:
                shares = pending.pull_part(node, grad, needed, as_tensors)
            else:
                shares = run_rules(
                    node.op, needed, grad, *saved_values(node, as_tensors), node.params
                )
            for index, share in enumerate(shares):
                if share is not None:
                    pending.add(node.inputs[index], share)
            for node, grad in results:
                for observer in observers:
                    observer.pulled(node, grad, [grad] if node.op is sliced else shares)
                if release:
                    node.release(grad._array if as_tensors else grad)
    return found


class _Pending:
    """The gradients that are still being summed. The newest node has all of its own."""

    def __init__(self) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.sums: dict[Node, Value] = {}
        self._private: Node | None = None  # the last whose gradient nothing else refers to

    def add(self, node: Any, grad: Value) -> None:
        earlier = self.sums.get(node)
        if earlier is None:
            heappush(self.queue, (-node.serial, node))
        elif type(earlier) is Parts:
            grad = earlier.add(grad)
        else:
            grad = grad.add(earlier) if type(grad) is Parts else added(earlier, grad)
        self.sums[node] = grad

    def is_next(self, siblings: list[Any]) -> bool:
        """Whether the newest node is one of `siblings`."""
        return bool(self.queue) and getattr(self.queue[0][1], "siblings", None) is siblings

    def total(self, node: Node, parts: Parts, is_shared: bool) -> Value:
        self._private = node if parts.is_private and not is_shared else None
        return parts.total()

    def pull_part(
        self, node: Node, grad: Value, needed: list[bool], as_tensors: bool
    ) -> list[Value]:
        """`pull`, for a read or a write of a part of an array."""
        if node.released or (node.op is with_slice and type(grad) is not np.ndarray):
            return pull(node, grad, needed, as_tensors)
        if node.op is sliced:
            return [Parts.of_read(node, grad)]
        rest, written = Parts.of_write(node, grad, node is self._private and grad.size > KEPT_SIZE)
        return [rest if needed[0] else None, fitted(written, node.args[1]) if needed[1] else None]


def pull(node: Node, grad: Value, needed: Sequence[bool], as_tensors: bool) -> list[Value]:
    """`run_rules` for the op that made `node`."""
    assert node.op is not None
    out, args = saved_values(node, as_tensors)
    if type(node) is ResultNode and type(grad) is not tuple:
        grad = node.by_position({node: grad})
    return run_rules(node.op, needed, grad, out, args, node.params)


def run_rules(
    op: Op, needed: Sequence[bool], grad: Value, out: Value, args: Sequence[Value], params: Params
) -> list[Value]:
    """The gradients of the `needed` inputs of one use of `op`, with their shapes and dtypes."""
    is_large = op.accelerator and op.accelerator.is_large(args, params)
    grads: list[Value] = is_large and op.accelerator.backward(needed, grad, out, args, params)
    if grads:
        return grads
    # The gradient by z is the one by its real part plus i times the one by its imaginary part.
    # So it is multiplied by the conjugate of a derivative, and this is the one place that knows.
    conjugates = op.is_holomorphic and (
        _is_complex(grad) if type(grad) is tuple else grad.dtype.kind == "c"
    )
    if conjugates:
        grad = map_leaves(conjugate_if_complex, grad)
    if op.joint_rule is not None:
        grads = list(op.joint_rule(needed, grad, out, *args, **params))[: len(args)]
        grads += [None] * (len(args) - len(grads))
    else:
        grads = [None] * len(args)
        for index, rule in enumerate(op.rules):
            if rule is not None and index < len(args) and needed[index]:
                grads[index] = rule(grad, out, *args, **params)
    for index, share in enumerate(grads):
        if share is not None:
            arg, share = args[index], conjugate_if_complex(share) if conjugates else share
            fits = needed[index] and share.shape == arg.shape and share.dtype is arg.dtype
            grads[index] = share if fits else fitted(share, arg) if needed[index] else None
    return grads


def _is_complex(grads: tuple[Value, ...]) -> bool:
    return any(each is not None and each.dtype.kind == "c" for each in grads)


def saved_values(node: Node, as_tensors: bool) -> tuple[Value, list[Value]]:
    """The result and the inputs of `node`; as Tensors, the ops in a rule are recorded."""
    if node.released:
        assert node.op is not None
        raise RuntimeError(
            f"The graph behind this {node.op.name} was released by an earlier backward(). "
            "Pass retain_graph=True to that call, or compute the value again."
        )
    if not as_tensors:
        return node.values if type(node) is ResultNode else node.value, node.args
    pairs = zip(node.args, node.inputs, strict=True)
    args = [wrap(arg, parent) if type(arg) is np.ndarray else arg for arg, parent in pairs]
    if type(node) is ResultNode:
        return tuple([wrap(y, node.sibling(index)) for index, y in enumerate(node.values)]), args
    return wrap(node.value, node), args


def fitted(grad: Value, arg: Value) -> Value:
    """`grad` with the shape and dtype of `arg`: this undoes broadcasting and promotion."""
    shape = arg.shape
    if grad.dtype.kind == "c" and arg.dtype.kind != "c":
        grad = grad.real
    if grad.shape != shape:
        leading = grad.ndim - len(shape)
        axes = tuple(range(leading))
        if grad.shape[leading:] == shape:
            grad = summed(grad, axis=axes, keepdims=False)
        else:
            axes += tuple([i for i, n in enumerate(shape, leading) if n != grad.shape[i]])
            grad = reshaped(summed(grad, axis=axes, keepdims=False), shape=shape)
    return grad if grad.dtype == arg.dtype else astype(grad, arg.dtype)


def _run_hooks(node: Node, grad: Value, as_tensors: bool) -> Value:
    for hook in list(node.hooks or ()):
        given = grad.copy() if isinstance(grad, Tensor) else wrap(grad)
        returned = hook(given)
        result = given if returned is None else as_tensor(returned)
        if result.shape != grad.shape:
            raise ValueError(f"A hook turned a gradient of shape {grad.shape} into {result.shape}.")
        result = result.astype(grad.dtype, copy=False)
        grad = result if as_tensors else result._array
    return grad


def seed_for(output: Tensor, gradient: Value) -> Tensor:
    """The gradient that a sweep starts from: the given one, or 1 for a single number."""
    if gradient is None:
        if output._array.size != 1:
            raise ValueError(
                f"Only a single number has a gradient, but this Tensor has shape {output.shape}. "
                "Reduce it with .sum() or .mean(), or pass a gradient of that shape."
            )
        if output.dtype.kind == "c":
            raise TypeError(
                f"Only a real number has a gradient, but this Tensor is {output.dtype}. "
                "Take .real or abs() of it, or pass a gradient."
            )
        return wrap(np.array(1, output.dtype, ndmin=output.ndim))
    seed = as_tensor(gradient)
    if seed.shape != output.shape:
        raise ValueError(
            f"A gradient of shape {seed.shape} does not fit a Tensor of {output.shape}."
        )
    return seed.astype(output.dtype, copy=False)


def backward(output: Tensor, gradient: Value, retain_graph: bool, create_graph: bool) -> None:
    """`Tensor.backward`."""
    seeds = {output._tracked_node("backward"): seed_for(output, gradient)}
    found = sweep(seeds, None, create_graph, release=not (retain_graph or create_graph))
    for node, grad in found.items():
        tensor = None if node.owner is None else node.owner()
        if node.op is None and grad.size <= KEPT_SIZE:
            node.grad = raw(grad)
        if tensor is None or not tensor.requires_grad:  # gone, or frozen since
            continue
        if isinstance(grad, Tensor):
            with using(records=create_graph):
                earlier = tensor.grad
                tensor.grad = grad.copy() if earlier is None else earlier + grad
        else:
            with _accumulating:
                earlier = raw(tensor._grad)
                tensor._grad = np.asarray(grad if earlier is None else earlier + grad, order="C")


def gradients(
    y: Tensor, inputs: Tensor | Sequence[Tensor], create_graph: bool = False, gradient: Value = None
) -> list[Tensor]:
    """The gradient of `y` for each of `inputs`: zeros for one that `y` does not depend on.

    It leaves `.grad` and the graph as they are. With `create_graph`, the results can be
    differentiated in turn.

    >>> x = tk.Tensor(3.0, requires_grad=True)
    >>> tk.gradients(x * x, [x]), x.grad
    ([Tensor(6.)], None)
    """
    tensors = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    nodes = [as_tensor(tensor)._tracked_node("gradients") for tensor in tensors]
    found = sweep({y._tracked_node("gradients"): seed_for(y, gradient)}, set(nodes), create_graph)
    results = []
    for tensor, node in zip(tensors, nodes, strict=True):
        grad = found[node] if node in found else np.zeros(tensor.shape, tensor.dtype)
        result = wrap(grad._array, grad._node) if isinstance(grad, Tensor) else wrap(grad)
        if create_graph and not result.requires_grad:
            result.requires_grad_()  # a constant, whose own gradients are zeros and not an error
        results.append(result)
    return results
