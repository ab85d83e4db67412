"""Reverse mode: visit the nodes from the newest to the oldest, applying each one's rules."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from heapq import heapify, heappop, heappush
from typing import Any

import numpy as np

from tinygrad_ko.graph import KEPT_SIZE, Node, Op, Value, between
from tinygrad_ko.modes import current_mode, using
from tinygrad_ko.ops.elementwise import astype
from tinygrad_ko.ops.reductions import summed
from tinygrad_ko.ops.shapes import embed, reshaped, sliced
from tinygrad_ko.tensor import Tensor, as_tensor, wrap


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


def pull(node: Node, grad: Value, needed: Sequence[bool], as_tensors: bool) -> list[Value]:
    """The gradients of the `needed` inputs of `node`, each with its input's shape and dtype."""
    assert node.op is not None
    return run_rules(node.op, needed, grad, *saved_values(node, as_tensors), node.params)


def run_rules(
    op: Op,
    needed: Sequence[bool],
    grad: Value,
    out: Value,
    args: Sequence[Value],
    params: dict[str, Any],
) -> list[Value]:
    """`pull`, for values that come from elsewhere than a node."""
    if op.joint_rule is not None:
        grads = list(op.joint_rule(needed, grad, out, *args, **params))
    else:
        grads = [None] * len(args)
        for index, rule in enumerate(op.rules):
            if rule is not None and index < len(args) and needed[index]:
                grads[index] = rule(grad, out, *args, **params)
    for index, result in enumerate(grads):
        if result is not None:
            arg = args[index]
            if not needed[index]:
                grads[index] = None
            elif result.shape != arg.shape or result.dtype != arg.dtype:
                grads[index] = fitted(result, arg)
    return grads


def fitted(grad: Value, arg: Value) -> Value:
    """Undo broadcasting and promotion."""
    if grad.shape != arg.shape:
        added = grad.ndim - arg.ndim
        stretched = [added + i for i, n in enumerate(arg.shape) if n != grad.shape[added + i]]
        grad = summed(grad, axis=(*range(added), *stretched), keepdims=False)
        if stretched:
            grad = reshaped(grad, shape=arg.shape)
    return astype(grad, arg.dtype, copy=False)


def sweep(
    seeds: dict[Node, Value],
    targets: Collection[Node] | None = None,
    create_graph: bool = False,
    release: bool = False,
    path: Iterable[Node] | None = None,
) -> dict[Node, Value]:
    """Carry the gradients in `seeds` back to `targets`, by default to all that keep a `.grad`.

    Rules get raw arrays, which is fastest, unless their ops must be recorded or observed.
    """
    observer = current_mode.get().observer
    as_tensors = create_graph or observer is not None
    if targets is not None:
        path = {*targets, *(between(targets, seeds) if path is None else path)}
    grads = {node: grad if as_tensors else raw(grad) for node, grad in seeds.items()}
    # The gradients of all slices of an array go into one array of zeros, not one each.
    slices: dict[Node, list[tuple[Value, Node]]] = {}
    queue = [(-node.serial, node) for node in grads if path is None or node in path]
    heapify(queue)
    found: dict[Node, Value] = {}
    with using(records=create_graph), np.errstate(all="ignore"):
        while queue:
            node = heappop(queue)[1]
            grad = grads.pop(node)
            if slices and node in slices:
                grad = _add_slices(grad, slices.pop(node))
            if as_tensors:
                grad = as_tensor(grad)
            if node.hooks:
                grad = _run_hooks(node, grad, as_tensors)
            if node.owner is not None if targets is None else node in targets:
                found[node] = grad
            if node.op is None:
                continue
            if path is None:
                needed = [parent is not None and parent.requires_grad for parent in node.inputs]
            else:
                needed = [parent in path for parent in node.inputs]
                if True not in needed:
                    continue
            deferred = node.op is sliced and not node.released
            results = [grad] if deferred else pull(node, grad, needed, as_tensors)
            if observer is not None:
                observer.pulled(node, grad, results)
            for parent, result in zip(node.inputs, results, strict=True):
                if result is None or parent is None:
                    continue
                if parent not in grads:
                    heappush(queue, (-parent.serial, parent))
                    grads[parent] = None
                if deferred:
                    slices.setdefault(parent, []).append((result, node))
                else:
                    earlier = grads[parent]
                    grads[parent] = result if earlier is None else earlier + result
            if release:
                node.release(raw(grad))
    return found


def raw(value: Value) -> Any:
    """The array in a Tensor; anything else as it is."""
    return value._array if isinstance(value, Tensor) else value


def _add_slices(grad: Value, parts: list[tuple[Value, Node]]) -> Value:
    keys = tuple(node.params["key"] for _, node in parts)
    total = embed(*(piece for piece, _ in parts), keys=keys, shape=parts[0][1].args[0].shape)
    return total if grad is None else grad + total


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
        if tensor is None:
            continue
        if isinstance(grad, Tensor):
            with using(records=create_graph):
                earlier = tensor.grad
                tensor.grad = grad.copy() if earlier is None else earlier + grad
        else:
            tensor._grad = np.asarray(grad if tensor._grad is None else raw(tensor._grad) + grad)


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
