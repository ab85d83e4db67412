"""A module's backward hooks. Its inputs and its outputs each pass through an op that reports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import tinygrad_ko as tk

Hook = Callable[..., Any]
Gradients = tuple[tk.Tensor | None, ...]


class BackwardHook(tk.torch.autograd.Function):
    """The identity. Its backward pass lets `report` see and replace all the gradients at once."""

    @staticmethod
    def forward(ctx: Any, report: Hook, *tensors: tk.Tensor) -> tuple[tk.Tensor, ...]:
        ctx.report = report
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: tk.Tensor) -> Gradients:
        return None, *ctx.report(grads)


def _watched(values: Sequence[Any], report: Callable[[Gradients], Gradients]) -> tuple[Any, ...]:
    """`values`, with `report` given a gradient or None for each of them in the backward pass."""
    places = [i for i, x in enumerate(values) if isinstance(x, tk.Tensor) and x.requires_grad]

    def spread(parts: Sequence[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        given = dict(zip(places, parts, strict=True))
        return tuple(given.get(i, other) for i, other in enumerate(others))

    def report_all(grads: Gradients) -> list[tk.Tensor | None]:
        changed = report(spread(grads, [None] * len(values)))
        return [changed[i] for i in places]

    return spread(BackwardHook.apply(report_all, *(values[i] for i in places)), values)


def _through(
    hooks: Sequence[Hook], module: object, grads: Gradients, *more: Gradients
) -> Gradients:
    for hook in tuple(hooks):
        if (changed := hook(module, grads, *more)) is not None:
            if len(changed) != len(grads):
                raise ValueError(
                    f"A backward hook must return None or {len(grads)} gradient(s) in a tuple, "
                    f"but returned {len(changed)}."
                )
            grads = tuple(changed)
    return grads


class WatchedCall:
    """One call of a module that has backward hooks."""

    def __init__(self, module: object, pre_hooks: Sequence[Hook], hooks: Sequence[Hook]) -> None:
        self._module, self._pre_hooks, self._hooks = module, pre_hooks, hooks
        self._output_grads: Gradients | None = None

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments for `forward`."""
        self._count = len(args)
        self._inputs_get_grads = any(getattr(x, "requires_grad", False) for x in args)
        return _watched(args, self._at_inputs)

    def outputs(self, output: Any) -> Any:
        """What the call gives for the result of `forward`."""
        if not isinstance(output, tuple):
            return _watched([output], self._at_outputs)[0]
        parts = _watched(output, self._at_outputs)
        return parts if type(output) is tuple else type(output)(*parts)

    def _at_outputs(self, grads: Gradients) -> Gradients:
        self._output_grads = grads = _through(self._pre_hooks, self._module, grads)
        if not self._inputs_get_grads:
            self._at_inputs((None,) * self._count)
        return grads

    def _at_inputs(self, grads: Gradients) -> Gradients:
        outputs, self._output_grads = self._output_grads, None
        return grads if outputs is None else _through(self._hooks, self._module, grads, outputs)
