"""`scan`: a loop with a fixed number of steps."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.batching import Mapped, repeated
from tinygrad_ko.autodiff.mapping import on_batch
from tinygrad_ko.control.bodies import (
    Step,
    exported,
    flatten_values,
    next_carry,
    private,
    same_types,
    trace_bodies,
    zeros_like,
)
from tinygrad_ko.control.scan_gradient import Loop, pull_through_scan
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.shapes import concatenate, moveaxis, sliced, stack
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Var
from tinygrad_ko.program.replay import replay

Carry = TypeVar("Carry")


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Under `jit` the body is compiled once, however many steps there are. Tensors that `f` closes
    over get their gradients.

    Args:
        f: Takes the carry and one item of `xs`, and returns the next carry and an output.
        init: The first carry: arrays or numbers, alone or in lists, tuples and dicts.
        xs: Arrays of one length, nested in the same way. With None, `x` is None.
        length: The number of steps. It is needed only if `xs` holds no array.
        reverse: Start from the last item. The outputs keep the order of `xs`.

    Returns:
        The last carry, and the outputs stacked along a new first axis.

    >>> total, sums = tk.scan(lambda total, x: (total + x, total + x), 0.0, np.arange(4.0))
    >>> sums
    array([0., 1., 3., 6.])
    """
    carry, carry_form = flatten_values(init, "init", like=xs)
    sequences, x_form = flatten_values(xs, "xs")
    count, y_forms = len(carry), list[trees.Structure]()

    def step(values: list[Tensor]) -> list[Tensor]:
        returned = f(carry_form.build(values[:count]), x_form.build(values[count:]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("The body of scan must return a pair (carry, y); y may be None.")
        outputs, y_form = flatten_values(returned[1], "y")
        y_forms[1:] = [y_form]
        if y_form != y_forms[0]:
            raise ValueError("The body of scan must return a y of the same form at each step.")
        return next_carry(returned[0], carry_form, values[:count], "scan") + outputs

    results = run_scan(step, carry, sequences, _length(sequences, length), bool(reverse), f)
    results = exported(results, (init, xs))
    return carry_form.build(results[:count]), y_forms[0].build(results[count:])


def _length(sequences: Sequence[Tensor], length: int | None) -> int:
    lengths = {x.shape[:1] for x in sequences}
    lengths |= set() if length is None else {(operator.index(length),)}
    if len(lengths) != 1 or min(lengths) < (0,):
        found = f"shapes {[x.shape for x in sequences]} and length={length}"
        raise ValueError(f"scan needs one number of steps, but got xs of {found}.")
    return lengths.pop()[0]


def run_scan(
    step: Step, carry: list[Tensor], xs: list[Tensor], length: int, reverse: bool, user_code: Any
) -> list[Tensor]:
    """The last carry, then the stacked outputs."""
    count, carry = len(carry), list(map(private, carry))
    may_trace = any(isinstance(x, AbstractTracer) for x in current_mode.get().observers)
    rows: list[list[Tensor]] = []
    if not length:  # one step on zeros, to learn the shapes of the outputs
        with using(records=False), np.errstate(all="ignore"):
            items = [as_tensor(np.zeros(x.shape[1:], x.dtype)) for x in xs]
            outputs = step([*map(private, carry), *items])[count:]
        return carry + [as_tensor(np.zeros((0, *y.shape), y.dtype)) for y in outputs]
    for done in range(length):
        left = length - done
        if may_trace and done < 2 and left > 1:  # the first step may promote the carry's dtype
            rest = [x[:left] if reverse else x[done:] for x in xs] if done else xs
            items = [placeholder(Var(0, x.shape[1:], x.dtype), x.requires_grad) for x in xs]
            bodies = trace_bodies([step], [*carry, *items], user_code)
            may_trace = bodies is not None
            if bodies and same_types(bodies.programs[0].outputs, [*bodies.state, *carry]):
                loop = Loop(bodies.programs[0], len(bodies.state) + count, len(xs), left, reverse)
                operands = [*bodies.state, *carry, *rest, *bodies.captured]
                results = bodies.keep_state(scanned(*operands, **loop._asdict()))
                for index, first in enumerate(rows[0] if rows else (), count):
                    parts = [first[None], results[index]]
                    results[index] = concatenate(parts[::-1] if reverse else parts)
                return results
        items = [private(sliced(x, key=(left - 1 if reverse else done,))) for x in xs]
        results = list(map(private, step([*carry, *items])))
        carry = results[:count]
        rows.append(results[count:])
    return carry + list(map(stack, zip(*(rows[::-1] if reverse else rows), strict=True)))


def _kernel(*operands: Any, **params: Any) -> tuple[Any, ...]:
    _, carries, _, length, reverse, _ = loop = Loop(**params)
    carry, xs, captured = loop.split(operands)
    step = loop.step()
    stacks = _shapes(**params)[carries:]
    for t in reversed(range(length)) if reverse else range(length):
        results = replay(step, [*carry, *[x[t, ...] for x in xs], *captured])
        carry = list(map(np.asarray, results[:carries]))
        for whole, y in zip(stacks, results[carries:], strict=True):
            whole[t] = y
    return *map(np.array, carry), *stacks


def _shapes(*operands: Any, **params: Any) -> tuple[Any, ...]:
    body, carries, _, length, _, kept = Loop(**params)
    return zeros_like(body.outputs[:carries]) + zeros_like([*body.outputs[carries:], *kept], length)


def _batched(size: int, mapped: Mapped, *operands: Value, **params: Any) -> tuple[Value, ...]:
    """One scan, whose steps each run on the whole batch."""
    _, carries, _, length, reverse, _ = loop = Loop(**params)
    whole = loop.step()
    carry, xs, captured = loop.split(list(map(as_tensor, operands)))
    carry = [x if has else repeated(x, size) for has, x in zip(mapped, carry, strict=False)]
    xs = [moveaxis(x, 0, 1) if has else x for has, x in zip(mapped[carries:], xs, strict=False)]

    def step(values: list[Tensor]) -> list[Tensor]:
        has_axis = (True,) * carries + (*mapped[carries:],)
        return on_batch(whole, [*values, *captured], has_axis, size)

    results = run_scan(step, carry, xs, length, reverse, None)
    return *results[:carries], *[moveaxis(y, 0, 1) for y in results[carries:]]


#: A whole loop as one op. Its parameters are the fields of `Loop`.
scanned: Op = primitive(
    "scan",
    _kernel,
    Family.GENERAL,
    joint_rule=lambda *args, **params: pull_through_scan(scanned, *args, loop=Loop(**params)),
    has_several_results=True,
    shape_rule=_shapes,
    batching_rule=_batched,
)
