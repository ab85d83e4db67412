"""`torch.autograd.Function`: a forward and a backward function of Tensors, made into an op.

What `forward` leaves in its context becomes further results of the op. So `backward` gets the
values that belong to its call, also where `vmap`, `jit` or `gradcheck` runs it for other inputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import ops, trees
from tinygrad_ko.autodiff.reverse import fitted
from tinygrad_ko.core.modes import is_grad_enabled, is_traced, no_grad, observing
from tinygrad_ko.core.observer import Observer
from tinygrad_ko.core.op import Family, Op, attach
from tinygrad_ko.core.tensor import Tensor, as_tensor, needs_grad, raw, wrap
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.inplace import write


class FunctionCtx:
    """What `forward` hands to `backward`: the saved Tensors, and any attributes that it sets."""

    saved_tensors: tuple[Any, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()
    _materializes = True

    def __init__(self) -> None:
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep `tensors`, which `backward` finds in `saved_tensors`."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Let no gradient flow through `outputs`."""
        self._constant = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Say that `forward` has written into `inputs`, and returns them."""
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for an output that was not used."""
        self._materializes = value


class Function:
    """Subclass it with static methods `forward` and `backward`, and call `apply`.

    `backward` takes a gradient for each output, and gives one, or None, for each input. If both
    are written from Tensor functions, they work under `jit` and `vmap`, and to any order.

    >>> from tinygrad_ko import torch
    >>> class Reverse(torch.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x.clone()
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return -grad
    >>> float(tk.grad(Reverse.apply)(2.0))
    -1.0
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    #: If it is defined, `forward` takes no context: `setup_context(ctx, inputs, output)` fills it.
    setup_context: Callable[..., None] | None = None

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """`forward(ctx, *args)`, with `backward` as its gradient rule."""
        return _Call(cls, args).run()


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `backward` that is right to first order only, so that a higher order is an error."""

    @functools.wraps(backward)
    def checked(ctx: FunctionCtx, *grads: Tensor) -> Any:
        if is_grad_enabled():
            raise RuntimeError(f"{backward.__qualname__} is marked as once differentiable.")
        return backward(ctx, *grads)

    return checked


class _Reads(Observer):
    """Notes whether Python sees any values, which no higher derivative can follow."""

    traces = False
    happened = False

    def read(self, tensor: Tensor, how: str) -> None:
        self.happened = True


class _Call:
    """One call of `Function.apply`. It keeps no array: those are the op's inputs and results."""

    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        self._function = function
        self._places = [i for i, arg in enumerate(args) if isinstance(arg, Tensor)]
        self._needs = tuple(needs_grad(arg) and is_grad_enabled() for arg in args)
        self._args = list(args)

    def _forward(self, args: Sequence[Any]) -> tuple[Any, FunctionCtx]:
        ctx, function = FunctionCtx(), self._function
        ctx.needs_input_grad = self._needs
        with no_grad():
            if function.setup_context is None:
                return function.forward(ctx, *args), ctx
            output = function.forward(*args)
            function.setup_context(ctx, tuple(args), output)
        return output, ctx

    def _values(self, args: Sequence[Any], output: Any, ctx: FunctionCtx) -> list[Value]:
        """The op's results: the outputs, then the arrays in `ctx` that are no input or output."""
        outputs = [x for x in _listed(output) if isinstance(x, Tensor)]
        known = [*outputs, *(args[i] for i in self._places)]
        state = {k: v for k, v in vars(ctx).items() if k not in ("_dirty", "_constant")}
        leaves, self._structure = trees.flatten(state)
        self._count, residuals = len(outputs), []
        self._sources: list[tuple[int | None, Any]] = []  # a place in `known + residuals`, or data
        for leaf in leaves:
            if not isinstance(leaf, Tensor | np.ndarray):
                self._sources.append((None, leaf))
                continue
            if not any(leaf is x for x in known):
                known.append(leaf)
                residuals.append(leaf)
            place = next(i for i, x in enumerate(known) if x is leaf)
            self._sources.append((place, isinstance(leaf, Tensor)))
        return [*outputs, *residuals]

    def run(self) -> Any:
        args = self._args
        if not any(self._needs):
            return self._forward(args)[0]
        inputs = [wrap(args[i]._array, args[i]._node) for i in self._places]  # before any write
        seed = None if is_traced() else ops.get_rng_state()._array
        output, ctx = self._forward(args)
        values = self._values(args, output, ctx)
        self._args = [None if isinstance(arg, Tensor) else arg for arg in args]
        self._is_output = [isinstance(x, Tensor) for x in _listed(output)]
        if seed is None:  # the tracer has seen how the values came about
            results = self._op(self._passed_on, self._passed_on)(*inputs, *values)
        else:
            op = self._op(functools.partial(self._recomputed, seed), None)
            results = attach(op, inputs, {}, tuple(np.array(raw(x)) for x in values))
        recorded = iter(results)
        parts = [
            _delivered(x, next(recorded), ctx) if isinstance(x, Tensor) else x
            for x in _listed(output)
        ]
        return tuple(parts) if isinstance(output, tuple) else parts[0]

    def _op(self, kernel: Callable[..., Any], body: Callable[..., Any] | None) -> Op:
        name = self._function.__name__
        return Op(name, kernel, Family.GENERAL, (), self._rule, body, has_several_results=True)

    def _passed_on(self, *operands: Value) -> tuple[Value, ...]:
        return tuple(map(ops.copy, operands[len(self._places) :]))

    def _recomputed(self, seed: Value, *arrays: Value) -> tuple[Value, ...]:
        args = list(self._args)
        for place, array in zip(self._places, arrays, strict=True):
            args[place] = Tensor(array)
        with ops.random.fork_rng():
            ops.set_rng_state(seed)
            return tuple(np.array(raw(x)) for x in self._values(args, *self._forward(args)))

    def _context(self, results: Sequence[Value], inputs: Sequence[Value]) -> FunctionCtx:
        residuals = [ops.stop_gradient(x) for x in results[self._count :]]
        known = [_own(x) for x in (*results[: self._count], *inputs, *residuals)]
        leaves = [
            data if place is None else known[place] if data else np.array(known[place])
            for place, data in self._sources
        ]
        ctx = FunctionCtx()
        vars(ctx).update(self._structure.build(leaves))
        return ctx

    def _rule(self, needed: Sequence[bool], grads: Any, out: Any, *operands: Value) -> list[Value]:
        name, ctx = self._function.__name__, self._context(out, operands[: len(self._places)])
        given = iter(
            _own(np.zeros(y.shape, y.dtype) if grad is None and ctx._materializes else grad)
            for grad, y in zip(grads, out, strict=True)
        )
        incoming = [next(given) if is_output else None for is_output in self._is_output]
        with observing(reads := _Reads()):
            returned = _listed(self._function.backward(ctx, *incoming))
        count = len(self._args)
        if len(returned) < count or any(extra is not None for extra in returned[count:]):
            raise ValueError(
                f"{name}.backward must return one gradient, or None, for each of the {count} "
                f"input(s) of forward, but returned {len(returned)}."
            )
        as_tensors = any(isinstance(x, Tensor) for x in (*grads, *out, *operands))
        results: list[Value] = [None] * len(needed)
        for index, place in enumerate(self._places):
            if returned[place] is None or not needed[index]:
                continue
            grad, shape = as_tensor(returned[place]), operands[index].shape
            lengths = zip(shape[::-1], grad.shape[::-1], strict=False)
            if grad.ndim < len(shape) or any(own not in (1, n) for own, n in lengths):
                raise ValueError(
                    f"{name}.backward returned a gradient of shape {grad.shape} for input {place}, "
                    f"which has shape {shape}."
                )
            if reads.happened and any(map(needs_grad, grads)) and not grad.requires_grad:
                raise NotImplementedError(
                    f"{name} cannot be differentiated twice or in forward mode, because its "
                    "backward takes values out of the graph. Write it from Tensor functions."
                )
            results[index] = fitted(grad if as_tensors else raw(grad), operands[index])
        return results


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else [value]


def _own(value: Value) -> Any:
    """`value` as a Tensor that `backward` may write to."""
    return None if value is None else ops.copy(value) if isinstance(value, Tensor) else wrap(value)


def _delivered(output: Tensor, result: Tensor, ctx: FunctionCtx) -> Tensor:
    """What the caller gets for an `output` of `forward`, which the op has recorded as `result`."""
    if output.dtype.kind in "biu" or any(output is x for x in ctx._constant):
        return ops.stop_gradient(result)
    if any(output is x for x in ctx._dirty):
        write(output, result)
        return output
    return result
