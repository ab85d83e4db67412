"""`checkpoint` and `fused`: one node for many ops, which run again in the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tinygrad_ko import trees
from tinygrad_ko.autodiff.derivatives import pull_through
from tinygrad_ko.core import views
from tinygrad_ko.core.modes import current_mode, is_grad_enabled, is_traced, observing
from tinygrad_ko.core.op import Family, Op, attach, register
from tinygrad_ko.core.tensor import Tensor, as_operand, is_scalar, needs_grad, raw
from tinygrad_ko.core.types import Value
from tinygrad_ko.ops.elementwise import passes
from tinygrad_ko.program.ir import Program
from tinygrad_ko.program.replay import replay
from tinygrad_ko.program.trace import Tracer

# `jit` cannot see through an op that is not registered, and moves no work ahead of one.
# Without this, it would find the recomputed values equal to the first ones, and keep those.
_barrier = Op("recompute", lambda x: x, Family.ELEMENTWISE, (passes,))


def checkpoint(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, whose inner values are dropped and recomputed in backward.

    The ops are run again, not the Python: random draws repeat exactly, side effects do not, and
    whatever Tensors the function uses get their gradients, arguments or not.

    >>> block = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4))
    >>> tk.checkpoint(block, tk.ones(8, 4)).sum().backward()
    >>> block[0].weight.grad.shape
    (64, 4)
    """
    if not is_grad_enabled():
        return function(*args, **kwargs)
    tracer = Tracer()
    tracer.traces = False
    with observing(tracer):
        results, structure = trees.flatten(function(*args, **kwargs))
    computed = {var for equation in tracer.equations for var in equation.results}
    places = [  # a view of an input stays one
        index
        for index, result in enumerate(results)
        if needs_grad(result) and tracer.find(views.root_of(result)) in computed
    ]
    if places:
        program = tracer.program([tracer.differentiable_var_of(results[i]) for i in places])
        inputs = [tracer.inputs[var] for var in program.inputs]
        values = tuple([raw(results[i]) for i in places])
        attached = attach(_recomputing(program), inputs, {}, values)
        for index, result in zip(places, attached, strict=True):
            result._is_scalar, results[index] = is_scalar(results[index]), result
    return structure.build(results)


def _recomputing(program: Program) -> Op:
    def body(*inputs: Value) -> tuple[Value, ...]:
        return tuple(replay(program, inputs))

    def joint_rule(needed: Sequence[bool], grads: Value, out: Value, *inputs: Value) -> list[Value]:
        if is_traced():
            inputs = tuple([_barrier(x) if isinstance(x, Tensor) else x for x in inputs])
        return pull_through(body, needed, grads, inputs)

    return Op("checkpoint", body, Family.GENERAL, (), joint_rule, body, has_several_results=True)


def fused(
    name: str | None = None, has_several_results: bool = False
) -> Callable[[Callable[..., Value]], Op]:
    """Make the decorated function of other ops a single node, which needs no rule of its own.

    Its gradient comes from running the function again. `jit` sees the ops inside instead, and so
    computes nothing twice. Arrays go by position; keyword parameters are static.
    """

    def decorate(body: Callable[..., Value]) -> Op:
        op = rerunning(_Fused, body)
        op.name, op.has_several_results = name or op.name, has_several_results
        return register(op)

    return decorate


def rerunning(kind: type[Op], body: Callable[..., Value]) -> Op:
    """`body` as an op of this `kind`, whose gradients come from running it again."""

    def joint_rule(
        needed: Sequence[bool], grad: Value, out: Value, /, *inputs: Value, **params: Any
    ) -> list[Value]:
        def run(*values: Value) -> list[Value]:
            return op.listed(body(*values, **params))

        return pull_through(run, needed, op.listed(grad), inputs)

    op = kind(body.__name__.strip("_"), body, Family.GENERAL, (), joint_rule, body)
    return op


class _Fused(Op):
    __slots__ = ()

    def __call__(self, /, *operands: Value, **params: Any) -> Any:
        if any(observer.is_trial for observer in current_mode.get().observers):
            return self.kernel(*map(as_operand, operands), **params)
        return super().__call__(*operands, **params)
