"""`torch.autograd`: gradients as values, and functions with a gradient rule of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tinygrad_ko import ops
from tinygrad_ko.autodiff.reverse import gradients, seed_for
from tinygrad_ko.core.modes import enable_grad
from tinygrad_ko.core.node import between
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.torch import function as function
from tinygrad_ko.torch.function import Function as Function

Tensors = Tensor | Sequence[Tensor]


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _joined(outputs: Tensors, grads: Any) -> tuple[Tensor, Any]:
    """Several outputs and their gradients as one of each."""
    results = _listed(outputs)
    seeds = [None] * len(results) if grads is None else _listed(grads)
    if len(results) == 1 == len(seeds):
        return results[0], seeds[0]
    seeds = [seed_for(*pair) for pair in zip(results, seeds, strict=True)]
    with enable_grad():
        return ops.concatenate(results, None), ops.concatenate(seeds, None)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of the sum of `outputs` for each of `inputs`. The graph is always kept.

    An input that no output depends on is an error; with `allow_unused` it gets None, and with
    `materialize_grads` zeros.
    """
    output, seed = _joined(outputs, grad_outputs)
    wanted = _listed(inputs)
    grads = gradients(output, wanted, create_graph, seed)
    if materialize_grads:
        return tuple(grads)
    end = output._tracked_node("grad")
    path = between({x._node for x in wanted}, [end])
    reached = {end, *(parent for node in path for parent in node.inputs)}
    unused = [index for index, x in enumerate(wanted) if x._node not in reached]
    if unused and not allow_unused:
        raise RuntimeError(
            f"The outputs do not depend on input {unused[0]}. Pass allow_unused=True to get None "
            "for it, or materialize_grads=True to get zeros."
        )
    return tuple(None if index in unused else each for index, each in enumerate(grads))


def backward(
    tensors: Tensors,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
) -> None:
    """`Tensor.backward`, for the sum of several Tensors."""
    output, seed = _joined(tensors, grad_tensors)
    output.backward(seed, bool(retain_graph), create_graph)


def _checked(func: Callable[..., Any], inputs: Any, order: int, raise_exception: bool) -> bool:
    from tinygrad_ko.checking import gradcheck  # it is loaded on use

    report = gradcheck(func, *_listed(inputs), order=order)
    if raise_exception and not report:
        raise RuntimeError(str(report))
    return bool(report)


def gradcheck(
    func: Callable[..., Any], inputs: Any, *, raise_exception: bool = True, **tolerances: Any
) -> bool:
    """Whether `tk.gradcheck` passes, which chooses its own steps and tolerances."""
    return _checked(func, inputs, 1, raise_exception)


def gradgradcheck(
    func: Callable[..., Any], inputs: Any, *, raise_exception: bool = True, **tolerances: Any
) -> bool:
    """`gradcheck`, of the second derivatives too."""
    return _checked(func, inputs, 2, raise_exception)


_ADVICE = {
    "functional": "Use tk.jacobian, tk.hessian, tk.jvp and tk.vjp.",
    "forward_ad": "Use tk.jvp.",
    "Variable": "Use the Tensor itself, and x.requires_grad_().",
    "detect_anomaly": "Use tk.detect_anomaly.",
    "set_detect_anomaly": "Use tk.detect_anomaly.",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        raise AttributeError(f"tinygrad_ko.torch.autograd has no {name!r}. {_ADVICE.get(name, '')}")
