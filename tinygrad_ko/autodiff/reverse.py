"""Reverse mode: visit the nodes from the newest to the oldest, applying each one's rules."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_ko.autodiff.parts import Parts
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
    as_tensors = create_graph or bool(current_mode.get().observers)
    wanted = None
    if targets is not None:
        wanted = {*targets, *(between(targets, seeds) if path is None else path)}
    pending = _Pending(as_tensors, targets)
    for node, grad in seeds.items():
        if wanted is None or node in wanted:
            pending.add(node, grad if as_tensors else raw(grad))

    with using(records=create_graph), np.errstate(all="ignore"):
        while pending.queue:
            node, grad = pending.pop()
            needed = [x in wanted if wanted else x and x.requires_grad for x in node.inputs]
            if True not in needed:
                continue
            for parent, share in zip(node.inputs, pending.pull(node, grad, needed), strict=True):
                if share is not None:
                    pending.add(parent, share)
            if release:
                pending.release(node, grad)
    return pending.found


class _Pending:
    """The gradients that are still being summed. The newest node has all of its own."""

    def __init__(self, as_tensors: bool, targets: Collection[Node] | None) -> None:
        self.queue: list[tuple[int, Node]] = []
        self.found: dict[Node, Value] = {}
        self._as_tensors, self._targets = as_tensors, targets
        self._observers = current_mode.get().observers
        self._sums: dict[Node, Value] = {}
        self._private: Value = None  # the last gradient, if nothing else refers to it
        self._siblings: dict[ResultNode, Value] = {}  # the results of the last op, if several

    def add(self, node: Any, grad: Value) -> None:
        earlier = self._sums.get(node)
        if earlier is None:
            heappush(self.queue, (-node.serial, node))
        elif type(earlier) is Parts:
            grad = earlier.add(grad)
        else:
            grad = grad.add(earlier) if type(grad) is Parts else earlier + grad
        self._sums[node] = grad

    def pop(self) -> tuple[Node, Value]:
        """The newest node and its gradient; a tuple of them, if its op has several results."""
        node, grad = self._pop_one()
        if type(node) is not ResultNode:
            return node, grad
        grads, self._siblings = [None] * len(node.siblings), {node: grad}
        while self.queue and getattr(self.queue[0][1], "siblings", None) is node.siblings:
            self._siblings.update([self._pop_one()])  # type: ignore[list-item]
        for sibling, grad in self._siblings.items():
            grads[sibling.index] = grad
        return node, tuple(grads)

    def _pop_one(self) -> tuple[Node, Value]:
        node = heappop(self.queue)[1]
        grad = self._sums.pop(node)
        is_found = node.owner is not None if self._targets is None else node in self._targets
        if type(grad) is Parts:
            is_private, grad = grad.is_private, grad.total()
            self._private = grad if is_private and not (is_found or node.hooks) else None
        if self._as_tensors:
            grad = as_tensor(grad)
        if node.hooks:
            grad = _run_hooks(node, grad, self._as_tensors)
        if is_found:
            self.found[node] = grad
        return node, grad

    def pull(self, node: Node, grad: Value, needed: Sequence[Any]) -> Sequence[Value]:
        """The gradients that `node` sends to its inputs."""
        for observer in self._observers:
            observer.pulling(node)
        shares: Sequence[Value]
        if node.op is sliced and not node.released:
            shares = [Parts.of_read(node, grad)]
        elif node.op is with_slice and type(grad) is np.ndarray and not node.released:
            is_private = grad is self._private and grad.size > KEPT_SIZE
            rest, written = Parts.of_write(node, grad, is_private)
            shares = [
                rest if needed[0] else None,
                fitted(written, node.args[1]) if needed[1] else None,
            ]
        else:
            shares = pull(node, grad, needed, self._as_tensors)
        for observer in self._observers:
            for result, own in (self._siblings if type(grad) is tuple else {node: grad}).items():
                observer.pulled(result, own, [grad] if node.op is sliced else shares)
        return shares

    def release(self, node: Node, grad: Value) -> None:
        if type(grad) is not tuple:
            return node.release(raw(grad))
        for sibling, own in self._siblings.items():
            sibling.release(raw(own))
        return None


def pull(node: Node, grad: Value, needed: Sequence[Any], as_tensors: bool) -> list[Value]:
    """`run_rules` for the op that made `node`."""
    assert node.op is not None
    out, args = saved_values(node, as_tensors)
    if type(node) is ResultNode and type(grad) is not tuple:
        grad = tuple([grad if index == node.index else None for index in range(len(out))])
    return run_rules(node.op, needed, grad, out, args, node.params)


def run_rules(
    op: Op, needed: Sequence[Any], grad: Value, out: Value, args: Sequence[Value], params: Params
) -> list[Value]:
    """The gradients of the `needed` inputs of one use of `op`, with their shapes and dtypes."""
    grads: list[Value]
    if op.accelerator and (grads := op.accelerator.backward(needed, grad, out, args, params)):
        return grads
    # The gradient by z is the one by its real part plus i times the one by its imaginary part.
    # So it is multiplied by the conjugate of a derivative, and this is the one place that knows.
    conjugates = op.is_holomorphic and _is_complex(grad)
    if conjugates:
        grad = map_leaves(conjugate_if_complex, grad)
    grads = [None] * len(args)
    if op.joint_rule is not None:
        joint = list(op.joint_rule(list(map(bool, needed)), grad, out, *args, **params))
    for index, need in enumerate(needed):
        if not need:
            continue
        if op.joint_rule is not None:
            share = joint[index]
        else:
            rule = op.rules[index] if index < len(op.rules) else None
            share = rule and rule(grad, out, *args, **params)
        if share is not None:
            arg, share = args[index], conjugate_if_complex(share) if conjugates else share
            fits = share.shape == arg.shape and share.dtype is arg.dtype
            grads[index] = share if fits else fitted(share, arg)
    return grads


def _is_complex(grad: Value) -> bool:
    if type(grad) is tuple:
        return any(each is not None and each.dtype.kind == "c" for each in grad)
    return bool(grad.dtype.kind == "c")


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
        added = grad.ndim - len(shape)
        axes = tuple(range(added))
        if grad.shape[added:] == shape:
            grad = summed(grad, axis=axes, keepdims=False)
        else:
            axes += tuple([i for i, n in enumerate(shape, added) if n != grad.shape[i]])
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
        if output.size != 1:
            raise ValueError(
                f"Only a single number has a gradient, but this Tensor has shape {output.shape}. "
                "Reduce it with .sum() or .mean(), or pass a gradient of that shape."
            )
        if output.dtype.kind == "c":
            raise TypeError(
                f"Only a real number has a gradient, but this Tensor is {output.dtype}. "
                "Take .real or abs() of it, or pass a gradient."
            )
        return wrap(np.ones(output.shape, output.dtype))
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
