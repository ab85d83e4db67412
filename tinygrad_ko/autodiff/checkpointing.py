"""`checkpoint`: keep the list of a function's ops in place of the arrays that they made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_ko import trees
from tinygrad_ko.autodiff.derivatives import Recording
from tinygrad_ko.autodiff.reverse import raw
from tinygrad_ko.autodiff.tape import Program, Tape, unpack
from tinygrad_ko.core import views
from tinygrad_ko.core.modes import is_grad_enabled, is_traced, observing
from tinygrad_ko.core.op import Family, Op, attach
from tinygrad_ko.core.tensor import Tensor, is_scalar, needs_grad, wrap
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import passes
from tinygrad_ko.ops.shapes import concatenate

# `jit` cannot see through an op that is not registered, and moves no work ahead of one.
# Without this, it would find the recomputed values equal to the first ones, and keep those.
_barrier = Op("recompute", lambda x: x, Family.ELEMENTWISE, (passes,))


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, whose inner values are dropped and recomputed in backward.

    The ops are run again, not the Python: random draws repeat exactly, side effects do not, and
    whatever Tensors the function uses get their gradients, arguments or not.
    """
    if not is_grad_enabled():
        return function(*args, **kwargs)
    tape = Tape()
    tape.traces = False
    with observing(tape):
        results, structure = trees.flatten(function(*args, **kwargs))
    groups: dict[Any, list[int]] = {}
    for index, result in enumerate(results):
        if needs_grad(result) and tape.knows(views.root_of(result)):  # an input's view stays one
            groups.setdefault(result.dtype, []).append(index)
    for group in groups.values():  # packed into one node, the results share one recomputation
        parts = [results[index] for index in group]
        with observing(tape):
            packed = parts[0] if len(parts) == 1 else concatenate(parts, axis=None)
        program = tape.program([tape.slot_of(packed)])
        sources = [tape.sources[slot] for slot in program.inputs]
        packed = attach(_recomputing(program), sources, {}, packed._array)
        parts = [packed] if len(parts) == 1 else unpack(packed, [part.shape for part in parts])
        for index, part in zip(group, parts, strict=True):
            result = wrap(part._array, part._node)
            result._is_scalar, results[index] = is_scalar(results[index]), result
    return structure.build(results)


def _recomputing(program: Program) -> Op:
    def body(*inputs: Value) -> Value:
        return program.run(inputs)[0]

    def joint_rule(needed: Sequence[bool], grad: Value, out: Value, *inputs: Value) -> list[Value]:
        if is_traced():
            inputs = tuple([_barrier(x) if isinstance(x, Tensor) else x for x in inputs])

        def recompute(*varied: Value) -> Value:
            return body(*(x if new is None else new for x, new in zip(inputs, varied, strict=True)))

        varied = [_tensor(x) if need else None for x, need in zip(inputs, needed, strict=True)]
        grads = Recording(recompute, tuple(varied)).pullback(_tensor(grad))
        return list(grads if isinstance(out, Tensor) else map(raw, grads))

    return Op("checkpoint", body, Family.GENERAL, joint_rule=joint_rule, body=body)


def _tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else wrap(value)
