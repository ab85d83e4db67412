"""Reverse mode: visit the nodes from the newest to the oldest, applying each one's rules."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.node import KEPT_SIZE, Node, between
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, wrap
from tinygrad_ko.core.types import Shape, Value
from tinygrad_ko.ops.elementwise import astype
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import Key, embed, reshaped, sliced, with_slice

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
    observer = current_mode.get().observer
    as_tensors = create_graph or observer is not None
    wanted = None
    if targets is not None:
        wanted = {*targets, *(between(targets, seeds) if path is None else path)}
    grads = {node: grad if as_tensors else raw(grad) for node, grad in seeds.items()}
    queue = sorted([(-node.serial, node) for node in grads if wanted is None or node in wanted])
    parts = _Parts()
    found: dict[Node, Value] = {}

    def send(parent: Node, grad: Value) -> None:
        earlier = grads.get(parent)
        if earlier is None:
            heappush(queue, (-parent.serial, parent))
            grads[parent] = grad
        elif grad is not _SET_ASIDE:
            grads[parent] = grad if earlier is _SET_ASIDE else earlier + grad

    with using(records=create_graph), np.errstate(all="ignore"):
        while queue:
            node = heappop(queue)[1]
            grad = grads.pop(node)
            if node in parts.reads:
                grad = parts.add_reads(node, grad)
            if as_tensors:
                grad = as_tensor(grad)
            if node.hooks:
                grad = _run_hooks(node, grad, as_tensors)
            if node.owner is not None if targets is None else node in targets:
                found[node] = grad
            op = node.op
            if op is None:
                continue
            if as_tensors or node.released or op.joint_rule or op is sliced or op is with_slice:
                needed = [
                    x in wanted if wanted else x is not None and x.requires_grad
                    for x in node.inputs
                ]
                if True not in needed:
                    continue
                results = parts.pull(node, grad, needed, as_tensors, shared=node in found)
                if observer is not None:
                    observer.pulled(node, grad, [grad] if op is sliced else results)
                for parent, result in zip(node.inputs, results, strict=True):
                    if parent is not None and result is not None:
                        send(parent, result)
            else:  # the usual case: `pull` without its lists, which take a quarter of the time
                out, args, rules, index = node.value, node.args, op.rules, -1
                count = 0 if node.params else len(args)
                for parent in node.inputs:
                    index += 1
                    if parent is None or not (parent in wanted if wanted else parent.requires_grad):
                        continue
                    if index >= len(rules) or (rule := rules[index]) is None:
                        continue
                    if count == 1:  # Python calls quickest without stars
                        result = rule(grad, out, args[0])
                    elif count == 2:
                        result = rule(grad, out, args[0], args[1])
                    else:
                        result = rule(grad, out, *args, **node.params)
                    if result is not None:
                        arg = args[index]
                        fits = result.shape == arg.shape and result.dtype is arg.dtype
                        send(parent, result if fits else fitted(result, arg))
            if release:
                node.release(raw(grad) if as_tensors else grad)
    return found


def run_rules(
    op: Op,
    needed: Sequence[bool],
    grad: Value,
    out: Value,
    args: Sequence[Value],
    params: dict[str, Any],
) -> list[Value]:
    """The gradients of the `needed` inputs of one use of `op`, with their shapes and dtypes."""
    grads: list[Value] = [None] * len(args)
    joint = op.joint_rule and list(op.joint_rule(needed, grad, out, *args, **params))
    for index, arg in enumerate(args):
        if needed[index] and (joint or op.has_rule(index)):
            result = joint[index] if joint else op.rules[index](grad, out, *args, **params)  # type: ignore[misc]
            if result is not None:
                grads[index] = fitted(result, arg)
    return grads


def pull(node: Node, grad: Value, needed: Sequence[bool], as_tensors: bool) -> list[Value]:
    """`run_rules` for the op that made `node`."""
    assert node.op is not None
    return run_rules(node.op, needed, grad, *saved_values(node, as_tensors), node.params)


def saved_values(node: Node, as_tensors: bool) -> tuple[Value, list[Value]]:
    """The result and the inputs of `node`; as Tensors, the ops in a rule are recorded."""
    if node.released:
        assert node.op is not None
        raise RuntimeError(
            f"The graph behind this {node.op.name} was released by an earlier backward(). "
            "Pass retain_graph=True to that call, or compute the value again."
        )
    if not as_tensors:
        return node.value, node.args
    pairs = zip(node.args, node.inputs, strict=True)
    args = [wrap(arg, parent) if type(arg) is np.ndarray else arg for arg, parent in pairs]
    return wrap(node.value, node), args


def fitted(grad: Value, arg: Value) -> Value:
    """`grad` with the shape and dtype of `arg`: this undoes broadcasting and promotion."""
    shape = arg.shape
    if grad.shape != shape:
        added = grad.ndim - len(shape)
        axes = tuple(range(added))
        if grad.shape[added:] == shape:
            grad = summed(grad, axis=axes, keepdims=False)
        else:
            axes += tuple([i for i, n in enumerate(shape, added) if n != grad.shape[i]])
            grad = reshaped(summed(grad, axis=axes, keepdims=False), shape=shape)
    return grad if grad.dtype == arg.dtype else astype(grad, arg.dtype)


def raw(value: Value) -> Any:
    """The array in a Tensor; anything else as it is."""
    return value._array if isinstance(value, Tensor) else value


#: In place of a gradient of which, so far, only `_Parts.reads` holds anything.
_SET_ASIDE: Any = object()


class _Parts:
    """Reads and writes of parts of an array, each at the cost of its part and not of the array."""

    def __init__(self) -> None:
        self.reads: dict[Node, tuple[Shape, list[Value], list[Key]]] = {}
        self._private: set[Node] = set()  # whose gradient is an array that nothing else refers to

    def pull(
        self, node: Node, grad: Value, needed: list[bool], as_tensors: bool, shared: bool
    ) -> list[Value]:
        """`pull`, for any op. `shared` says that `grad` is kept elsewhere too."""
        parent = node.inputs[0]
        if node.op is sliced and parent is not None and not node.released:
            _, pieces, keys = self.reads.setdefault(parent, (node.args[0].shape, [], []))
            pieces.append(grad)
            keys.append(node.params["key"])
            return [_SET_ASIDE]
        if node.op is not with_slice or as_tensors or node.released or grad.size <= KEPT_SIZE:
            return pull(node, grad, needed, as_tensors)
        # One array is handed down a whole series of writes, and loses a part to each.
        key = node.params["key"]
        written = fitted(np.array(grad[key]), node.args[1]) if needed[1] else None
        if parent is None or not needed[0]:
            return [None, written]
        if shared or node.hooks or node not in self._private:
            grad = grad.copy()
        grad[key] = 0
        self._private.add(parent)
        return [grad, written]

    def add_reads(self, node: Node, grad: Value) -> Value:
        """`grad` plus the gradients of the parts of `node`, which were set aside until now."""
        shape, pieces, keys = self.reads.pop(node)
        if node in self._private:
            for piece, key in zip(pieces, keys, strict=True):
                grad[key] += piece
            return grad
        total = embed(*pieces, keys=tuple(keys), shape=shape)
        return total if grad is _SET_ASIDE else grad + total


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
