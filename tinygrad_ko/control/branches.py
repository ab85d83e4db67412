"""`cond` and `while_loop`: control flow that depends on computed values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.batching import Mapped, repeated
from tinygrad_ko.autodiff.derivatives import pull_through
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
from tinygrad_ko.core.modes import current_mode
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor, as_tensor, raw
from tinygrad_ko.core.types import ArrayLike, Value
from tinygrad_ko.ops.define import primitive
from tinygrad_ko.ops.elementwise import where
from tinygrad_ko.ops.indexing import gather
from tinygrad_ko.ops.reductions import any as any_of
from tinygrad_ko.ops.reductions import argmax
from tinygrad_ko.program.ir import Program
from tinygrad_ko.program.replay import replay

Carry = TypeVar("Carry")
Result = TypeVar("Result")


def cond(
    pred: ArrayLike, if_true: Callable[..., Result], if_false: Callable[..., Result], *operands: Any
) -> Result:
    """`if_true(*operands)` if `pred` holds, else `if_false(*operands)`.

    Only the chosen branch is computed. Under `jit` both are compiled together, and under `vmap`
    each example takes its own.

    Args:
        pred: One boolean or number.
        if_true: A function of `operands`. It may close over Tensors, which get their gradients.
        if_false: Another, whose results have the same form, shapes and dtypes.
        *operands: Arrays or numbers, alone or in lists, tuples and dicts.

    >>> tk.cond(np.array(-2.0) > 0, np.sqrt, np.square, np.array([3.0]))
    array([9.])
    """
    arguments, form = flatten_values(operands, "operands")
    forms: list[trees.Structure] = []

    def step(branch: Callable[..., Any], values: list[Tensor]) -> list[Tensor]:
        results, result_form = flatten_values(branch(*form.build(values)), "The result", operands)
        forms.append(result_form)
        return results

    steps = [functools.partial(step, branch) for branch in (if_true, if_false)]
    results = run_cond(_truth(pred, "cond"), steps, arguments, (if_true, if_false), forms)
    return forms[-1].build(exported(results, (pred, operands)))  # type: ignore[no-any-return]


def while_loop(cond: Callable[[Any], ArrayLike], body: Callable[[Any], Any], init: Carry) -> Carry:
    """Repeat `carry = body(carry)` while `cond(carry)` holds, and return the last carry.

    Under `jit` it is a native loop, and under `vmap` each example stops on its own. Its gradient
    runs the loop again in NumPy; `scan` has a compiled one.

    Args:
        cond: Takes the carry and gives one boolean.
        body: Takes the carry and gives the next, with the same form and shapes.
        init: The first carry: arrays or numbers, alone or in lists, tuples and dicts.

    >>> int(tk.while_loop(lambda n: n < 100, lambda n: 2 * n, 1))
    128
    """
    carry, form = flatten_values(init, "init")

    def test(values: list[Tensor]) -> Tensor:
        return _truth(cond(form.build(map(private, values))), "while_loop")

    def step(values: list[Tensor]) -> list[Tensor]:
        return next_carry(body(form.build(values)), form, values, "while_loop")

    results = run_while(test, step, carry, (cond, body))
    return form.build(exported(results, init))  # type: ignore[no-any-return]


def _truth(pred: Any, name: str) -> Tensor:
    tensor = as_tensor(pred)
    if tensor.size != 1:
        raise ValueError(
            f"The condition of {name} must be one value, but has shape {tensor.shape}. Reduce it "
            "with .any() or .all(), or choose for each element with tk.where."
        )
    return (tensor.reshape(()) if tensor.ndim else tensor).astype(bool, copy=False)


def _may_trace() -> bool:
    return any(observer.needs_every_path for observer in current_mode.get().observers)


def run_cond(
    pred: Tensor,
    steps: Sequence[Step],
    arguments: list[Tensor],
    user_code: Any = None,
    forms: Sequence[trees.Structure] = (),
) -> list[Tensor]:
    """`cond`, for flat lists. `forms` fills with the form of each branch's result."""
    if _may_trace() and (bodies := trace_bodies(steps, arguments, user_code)):
        if_true, if_false = bodies.programs
        shapes = [
            [var.shape for var in body.outputs[len(bodies.state) :]] for body in bodies.programs
        ]
        if len(set(forms)) > 1 or shapes[0] != shapes[1]:
            raise ValueError(
                f"The branches of cond must give results of the same form and shapes, not "
                f"{shapes[0]} and {shapes[1]}."
            )
        if same_types(if_true.outputs, if_false.outputs):
            operands = (pred, *bodies.state, *arguments, *bodies.captured)
            return bodies.keep_state(chosen(*operands, if_true=if_true, if_false=if_false))
    return steps[0 if pred else 1](list(map(private, arguments)))


def run_while(
    test: Callable[[list[Tensor]], Tensor], step: Step, carry: list[Tensor], user_code: Any = None
) -> list[Tensor]:
    """`while_loop`, for flat lists."""

    def step_and_test(values: list[Tensor]) -> list[Tensor]:
        carry = list(map(private, step(values[1:])))
        return [test(carry), *carry]

    values = [test(carry), *map(private, carry)]
    for _ in range(len(values) * _may_trace()):  # until the dtypes of the carry have settled
        if not (bodies := trace_bodies([step_and_test], values, user_code)):
            break
        (body,), count = bodies.programs, len(bodies.state)
        if same_types(body.outputs[count:], values):
            operands = (*bodies.state, *values, *bodies.captured)
            return bodies.keep_state(repeated_while(*operands, body=body, condition=count))[1:]
        pairs = zip(values, body.outputs[count:], strict=True)
        values = [x.astype(var.dtype, copy=False) for x, var in pairs]
    while values[0]:
        values = step_and_test(values)
    return values[1:]


# The ops that stand for a traced cond and a traced while_loop


def _choose(pred: Any, *operands: Any, if_true: Program, if_false: Program) -> tuple[Any, ...]:
    return tuple(map(np.array, replay(if_true if pred else if_false, operands)))


def _in_place_of(grads: Sequence[Value], values: Sequence[Value]) -> list[Value]:
    """`values`, at the positions where `grads` is not None."""
    remaining = iter(values)
    return [None if grad is None else next(remaining) for grad in grads]


def _cond_rule(
    needed: Sequence[bool],
    grads: Value,
    out: Value,
    pred: Value,
    *operands: Value,
    **bodies: Program,
) -> list[Value]:
    """The gradient of the branch that was taken, which runs that branch again."""
    given = [as_tensor(grad) for grad in grads if grad is not None]

    def pull(body: Program, values: list[Tensor]) -> list[Tensor]:
        filled = _in_place_of(grads, values[len(operands) :])
        found = pull_through(
            lambda *xs: replay(body, xs), needed[1:], filled, values[: len(operands)]
        )
        return [grad for grad in found if grad is not None]

    steps = [functools.partial(pull, bodies[name]) for name in ("if_true", "if_false")]
    results = run_cond(as_tensor(pred), steps, [*map(as_tensor, operands), *given])
    found = iter(results if isinstance(out[0], Tensor) else map(raw, results))
    return [None, *[next(found) if need else None for need in needed[1:]]]


def _only_for(chosen: Tensor, values: Sequence[Tensor], mapped: Mapped) -> list[Tensor]:
    """`values`, with a chosen example in place of each other one, on which a body might fail."""
    rows = where(chosen, np.arange(len(chosen)), argmax(chosen))
    return [gather(x, rows) if has else x for x, has in zip(values, mapped, strict=True)]


def _select(chosen: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(first, second, strict=True)
    return [where(chosen.reshape((-1,) + (1,) * (x.ndim - 1)), x, y) for x, y in pairs]


def _batched_cond(size: int, mapped: Mapped, *operands: Value, **bodies: Program) -> Any:
    pred, *arguments = map(as_tensor, operands)
    branches = [bodies["if_true"], bodies["if_false"]]
    if not mapped[0]:
        steps = [
            functools.partial(on_batch, body, mapped=mapped[1:], size=size) for body in branches
        ]
        return tuple(run_cond(pred, steps, arguments))

    def run_if_taken(body: Program, taken: Tensor) -> list[Tensor]:
        def run(values: list[Tensor]) -> list[Tensor]:
            return on_batch(body, _only_for(values[0], values[1:], mapped[1:]), mapped[1:], size)

        def skip(values: list[Tensor]) -> list[Tensor]:
            return list(map(as_tensor, zeros_like(body.outputs, size)))

        return run_cond(any_of(taken), [run, skip], [taken, *arguments])

    return tuple(_select(pred, *map(run_if_taken, branches, (pred, ~pred))))


def _repeat(*operands: Any, body: Program, condition: int) -> tuple[Any, ...]:
    """The kernel, which also takes Tensors. Item `condition` of the carry says whether to go on."""
    carry, captured = operands[: len(body.outputs)], operands[len(body.outputs) :]
    while carry[condition]:
        carry = tuple(replay(body, [*carry, *captured]))
    return tuple([x if isinstance(x, Tensor) else np.array(x) for x in carry])


def _eager_rule(function: Callable[..., Sequence[Value]], name: str) -> Callable[..., list[Value]]:
    """A joint rule for `function`, as one opaque op whose kernel differentiates it eagerly."""

    def rule(needed: Sequence[bool], grads: Value, out: Value, *inputs: Value) -> list[Value]:
        def pull(*values: Value) -> tuple[Value, ...]:
            filled = _in_place_of(grads, values[len(inputs) :])
            found = pull_through(function, needed, filled, values[: len(inputs)])
            return tuple([grad for grad in found if grad is not None])

        op = Op(name, pull, Family.GENERAL, (), _eager_rule(pull, name), has_several_results=True)
        op.shape_rule = lambda *values: zeros_like([*itertools.compress(values, needed)])
        found = iter(op(*inputs, *[grad for grad in grads if grad is not None]))
        return [next(found) if need else None for need in needed]

    return rule


def _while_rule(*args: Any, **params: Any) -> list[Value]:
    return _eager_rule(functools.partial(_repeat, **params), "while_loop.vjp")(*args)


def _batched_while(
    size: int, mapped: Mapped, *operands: Value, body: Program, condition: int
) -> Any:
    """One loop that goes on while any example does. Those that have stopped keep their carry."""
    count, tensors = len(body.outputs), list(map(as_tensor, operands))
    carry = [
        x if has else repeated(x, size) for has, x in zip(mapped, tensors[:count], strict=False)
    ]
    has_axis = (True,) * count + (*mapped[count:],)

    def step(values: list[Tensor]) -> list[Tensor]:
        inputs = _only_for(values[condition], [*values, *tensors[count:]], has_axis)
        return _select(values[condition], on_batch(body, inputs, has_axis, size), values)

    return tuple(run_while(lambda values: any_of(values[condition]), step, carry))


chosen = primitive(
    "cond",
    _choose,
    Family.GENERAL,
    joint_rule=_cond_rule,
    has_several_results=True,
    shape_rule=lambda *operands, if_true, if_false: zeros_like(if_true.outputs),
    batching_rule=_batched_cond,
)
repeated_while = primitive(
    "while_loop",
    _repeat,
    Family.GENERAL,
    joint_rule=_while_rule,
    has_several_results=True,
    shape_rule=lambda *operands, body, condition: zeros_like(body.outputs),
    batching_rule=_batched_while,
)
