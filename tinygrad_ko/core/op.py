"""An op, and what calling it does: run its kernel, and add a node to the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from sys import _getframe, modules
from typing import Any, overload
from weakref import WeakKeyDictionary

import numpy as np
from numpy import ndarray, ufunc

from tinygrad_ko.core import views
from tinygrad_ko.core.dtypes import NUMBER_TYPES, RAW_TYPES, check_dtype
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.node import Node, ResultNode
from tinygrad_ko.core.origin import current_scope, user_frame
from tinygrad_ko.core.tensor import Tensor, TensorLike, as_operand, is_scalar, raw, wrap
from tinygrad_ko.core.types import Params, Rule, Value

#: The ops whose result is a scalar only if their input is one.
_COPIES = frozenset({"identity", "detach", "astype", "assign"})
#: The ops that do no arithmetic, and so keep bfloat16 as it is.
_MOVES = _COPIES | {
    "data", "with_data", "require", "reshape", "transpose", "broadcast_to", "index", "embed",
    "concatenate", "gather", "scatter", "windows", "cond", "while_loop", "scan",
}  # fmt: skip


class Family(Enum):
    """The structure of an op, from which forward mode and batching follow."""

    ELEMENTWISE = "elementwise"
    LINEAR = "linear"  # jointly, in the inputs that have a rule
    BILINEAR = "bilinear"
    REDUCTION = "reduction"  # of one input, with the parameters `axis` and `keepdims`
    GENERAL = "general"


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Op:
    """One operation. Call it with its inputs by position and its static parameters by keyword."""

    name: str
    kernel: Callable[..., Any]
    family: Family
    #: One per input. None, or no entry, where an input has no gradient.
    rules: tuple[Rule | None, ...] = ()
    #: Instead of `rules`: `joint_rule(needed, grad, out, *inputs, **params)` gives all gradients.
    joint_rule: Callable[..., Iterable[Value]] | None = None
    #: For a composite, the same function written from other ops. The compiler inlines it.
    body: Callable[..., Value] | None = None
    #: For an op that gives a view: `write_back(base, new_view, **params)` gives the new base.
    write_back: Callable[..., Value] | None = None
    #: Whether the kernel gives a tuple. The joint rule then gets tuples as `grad` and `out`, with
    #: None for a result that has no gradient.
    has_several_results: bool = False
    #: Zeros in the place of the kernel's result, where `program/shapes.py` knows no rule.
    shape_rule: Callable[..., Any] | None = None
    #: How to run on a whole batch, where `autodiff/batching.py` knows no rule.
    batching_rule: Callable[..., Value] | None = None
    #: Whether some values make the kernel raise, so that it must run even if nothing uses it.
    may_fail: bool = False
    #: Runs large calls as machine code. See `compiler/eager.py`.
    accelerator: Any = None
    #: Whether the rules of a complex result multiply by the plain derivative, as for real numbers.
    #: The sweep then conjugates around them. Other rules give the finished gradient.
    is_holomorphic: bool = False
    #: Whether bfloat16 operands become float32 first. `register` sets it for all that compute.
    widens: bool = False

    @overload
    def __call__(self, first: Tensor, /, *rest: Value, **params: Any) -> Tensor: ...
    @overload
    def __call__(self, first: Value, second: Tensor, /, **params: Any) -> Tensor: ...
    @overload
    def __call__(self, /, *operands: Value, **params: Any) -> Value: ...
    def __call__(self, /, *operands: Value, **params: Any) -> Value:
        """A Tensor if any operand is one, else what NumPy gives."""
        has_tensor = False
        for operand in operands:
            if type(operand) in RAW_TYPES:
                continue
            if not isinstance(operand, Tensor):
                if type(self.kernel) is ufunc and _only_stand_for_raw(operands):
                    return self.kernel(*operands, **params)
                return Op.__call__(self, *map(as_operand, operands), **params)
            has_tensor = True
        if self.widens and "ml_dtypes" in modules:  # without it there is no bfloat16
            operands = tuple(map(widened, operands))
        if not has_tensor:
            value = None
            if self.accelerator and self.accelerator.is_large(operands, params):
                value = self.accelerator.forward(operands, params, operands)
            return self.kernel(*operands, **params) if value is None else value
        if current_mode.get().observers:
            return _record_observed(self, operands, params)
        return record(self, operands, params)

    def listed(self, result: Any) -> list[Any]:
        """What the op gave, as a list of its results."""
        return list(result) if self.has_several_results else [result]

    def unlisted(self, results: Sequence[Any]) -> Any:
        """The reverse of `listed`."""
        return tuple(results) if self.has_several_results else results[0]

    def has_rule(self, index: int) -> bool:
        """Whether a gradient flows to input `index`."""
        if self.joint_rule is not None:
            return True
        return index < len(self.rules) and self.rules[index] is not None

    def __repr__(self) -> str:
        return f"<op {self.name}>"


#: The ops that are pure functions of their inputs, in the order of their definition. A compiler
#: may merge, reorder or drop these. Any other op is opaque: its kernel runs at each call.
registry: WeakKeyDictionary[Op, None] = WeakKeyDictionary()


def register(op: Op) -> Op:
    """Add `op` to the registry."""
    registry[op], op.widens = None, op.name not in _MOVES
    return op


def widened(x: Value) -> Value:
    """`x` in float32 if it is in bfloat16, which is only for storage."""
    return x.astype(np.float32) if type(x) not in NUMBER_TYPES and x.dtype.kind == "V" else x


def _only_stand_for_raw(operands: Sequence[Value]) -> bool:
    return all(type(x) in RAW_TYPES or isinstance(x, TensorLike) for x in operands)


def record(op: Op, operands: Sequence[Value], params: Params, value: Any = None) -> Any:
    """Run the kernel, unless its `value` is given. Add a node if a gradient will be needed."""
    args: list[Any] = []
    inputs: list[Node | None] = []
    tracked = borrows = False
    for operand in operands:
        node = None
        if isinstance(operand, Tensor):
            node, operand = operand._node, operand._array
            tracked = tracked or (node is not None and node.requires_grad)
        elif type(operand) not in NUMBER_TYPES:
            check_dtype(operand.dtype)
            borrows = True
        args.append(operand)
        inputs.append(node)

    if value is None and op.accelerator and op.accelerator.is_large(args, params):
        value = op.accelerator.forward(args, params, operands)
    if value is None:
        try:
            if type(op.kernel) is ufunc and (params or len(args) != op.kernel.nin):
                raise TypeError(f"it takes {op.kernel.nin} input(s), and no `out` or other option")
            value = op.kernel(*args, **params)
        except (ValueError, IndexError, TypeError) as error:
            _name_the_op(error, op, args)
            raise

    node = None
    if tracked and (op.rules or op.joint_rule) and current_mode.get().records:
        if borrows:  # the caller may overwrite its own arrays before the rules run
            args = [x.copy("K") if type(x) is ndarray else raw(x) for x in operands]
        frame = user_frame(_getframe(2))
        node = Node(
            op, inputs, args, params, None, current_scope.get(), frame.f_code, frame.f_lasti
        )
    if op.has_several_results:
        return _several_results(value, node)

    result = wrap(value, node)
    if node is not None:
        node.value = result._array
    if not result._array.ndim:
        result._is_scalar = _gives_scalar(op, operands, value)
    if op.write_back is not None:
        views.link(result, value, op, operands[0], params)
    return result


def _several_results(values: Sequence[Any], node: Node | None) -> tuple[Tensor, ...]:
    results = tuple(map(wrap, values))
    if node is not None:
        pattern = ResultNode(node.op, node.inputs, node.args, node.params, None)
        pattern.describe_as(node)
        pattern.values, pattern.siblings = tuple(map(raw, results)), [None] * len(results)
    for index, result in enumerate(results):
        result._node = node and pattern.sibling(index)
        result._is_scalar = not result.ndim
    return results


def _record_observed(op: Op, operands: Sequence[Value], params: Params) -> Any:
    """`record`, with each observer told in turn. What a kernel does inside is not their concern."""
    observers, value = current_mode.get().observers, None
    for observer in observers:
        operands, params = observer.prepare(op, operands, params)
    for observer in observers:
        value = observer.compute(op, operands, params) if value is None else value
    if value is None:
        with using(observers=()):
            results = op.listed(record(op, operands, params))
    else:
        results = op.listed(record(op, operands, params, value))
    for observer in observers:
        observer.recorded(op, operands, params, results)
    return op.unlisted(results)


def _gives_scalar(op: Op, operands: Sequence[Value], value: Any) -> bool:
    """Whether NumPy would have a number, and not an array without axes, as this result."""
    if op.write_back is not None:
        return type(value) is not ndarray
    return op.name not in _COPIES or is_scalar(operands[0])


def attach(op: Op, operands: Sequence[Value], params: Params, value: Any) -> Any:
    """Record `value`, computed some other way, as what `op` gave."""
    results = op.listed(record(op, operands, params, value))
    for observer in current_mode.get().observers:
        observer.attached(op, operands, params, results)
    return op.unlisted(results)


def _name_the_op(error: Exception, op: Op, args: list[Any]) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        shapes = " and ".join(str(np.shape(arg)) for arg in args)
        error.args = (f"{op.name} of {shapes}: {error.args[0]}",)
