"""Large eager ops run as compiled kernels, made from the definitions that `jit` uses.

Shapes and dtypes alone decide, so the same call always gives the same bits. Nothing more of the
compiler is loaded until an op is large enough.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from tinygrad_ko.autodiff.checkpointing import rerunning
from tinygrad_ko.compiler import threads
from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.op import Family, Op, record
from tinygrad_ko.core.tensor import Tensor, needs_grad, raw
from tinygrad_ko.core.types import Array, Params, Shape, Value
from tinygrad_ko.ops import elementwise, functions
from tinygrad_ko.ops.attention import attend
from tinygrad_ko.ops.contraction import contract, matmul, parse
from tinygrad_ko.ops.softmax import log_softmax_op, softmax_op

if TYPE_CHECKING:
    from tinygrad_ko.compiler.padding.buckets import Bucket
    from tinygrad_ko.compiler.runtime.routes import Route

#: The least work, in multiply-adds, for a compiled kernel. From here on a BLAS would start threads
#: of its own, which would compete with ours.
LARGE = 2**19
#: A product of so many multiply-adds is compiled whatever its sizes.
_AS_LONG_AS_COMPILING = 2**32
#: Up to here, one odd side of a matrix is taken for a number of classes or features.
_MOST_CLASSES = 128
_NUMPY_ONLY_TYPES = "gFDG"  # the codes of long double and of the complex dtypes
_MOST_ROUTES = 8192
#: Takes an op's arguments, and gives how many trailing axes of the first make one row, or None.
RowAxes = Callable[..., int | None]
#: Takes an op's arguments, and gives a multiple, or that and a stride, for each (input, axis).
PaddedAxes = Callable[..., Mapping[tuple[int, int], int | tuple[int, int]]]

_UNKNOWN: Any = object()
_layout = operator.attrgetter("shape", "strides", "dtype")
_routes: dict[Any, Route | None] = {}
#: By the id of an op's first result, the gradients that it has kept values for, and their route.
_kept: dict[int, tuple[tuple[bool, ...], Route]] = {}


def numpy_only() -> using:
    """Run every eager op in NumPy, however large, in a `with` block or a decorated function."""
    return using(compiles=False)


def compiled_when_large(
    work: int | Callable[..., int],
    row_axes: int | RowAxes | None = None,
    pad: PaddedAxes | None = None,
    row_inputs: int = 1,
    keeps_loops: bool = False,
) -> Callable[[Callable[..., Value]], Op]:
    """Have the decorated op run as machine code eagerly too, forward and backward.

    It is a composite, a fused op, or a plain function that takes arrays by position and static
    parameters by keyword. Such a function is one node where it is compiled, and else its own ops.

    Args:
        work: The cost in multiply-adds: for each element of the first input, or as a function of
            the op's arguments.
        row_axes: For an op that treats each row of its first input alone, how many trailing axes
            make a row, or a function of its arguments that says so. Any number of rows then runs
            on a few kernels. 0 means elementwise, which a composite of that family need not say.
        pad: For another op, a function of its arguments that gives the axes whose lengths may
            vary, as `jit` takes them. Where the op strides, give a pair `(multiple, stride)`.
        row_inputs: How many of the first inputs have rows. All rows share the other inputs.
        keeps_loops: For a fused op with a `scan`, keep what the backward pass needs of its steps.
    """

    def decorate(function: Callable[..., Value]) -> Op:
        op = function if isinstance(function, Op) else rerunning(_Formula, function)
        axes = 0 if op.family is Family.ELEMENTWISE else row_axes
        op.accelerator = _Accelerator(op, work, axes, pad, row_inputs, keeps_loops)
        return op

    return decorate


class _Formula(Op):
    __slots__ = ()

    def __call__(self, /, *operands: Value, **params: Any) -> Any:
        args = list(map(raw, operands))
        is_large = not current_mode.get().observers and self.accelerator.is_large(args, params)
        if is_large and _is_static(tuple(params.values())):
            value = self.accelerator.forward(args, params, operands)
            if value is not None:
                has_tensor = any(isinstance(x, Tensor) for x in operands)
                return record(self, operands, params, value) if has_tensor else value
        return self.kernel(*operands, **params)


def _is_static(value: Any) -> bool:
    """Whether a kernel may be kept for `value`: an array or a list could change."""
    if isinstance(value, tuple):
        return all(map(_is_static, value))
    return isinstance(value, Hashable) and not isinstance(value, Tensor)


@dataclass(slots=True)
class _Accelerator:
    """`forward` and `backward` give None for a call that is left to NumPy after all."""

    op: Op
    work: Any
    row_axes: int | RowAxes | None
    pad: PaddedAxes | None
    row_inputs: int
    keeps_loops: bool

    def is_large(self, args: Sequence[Value], params: Params) -> bool:
        for arg in args:
            if type(arg) is not ndarray:
                return False
        work: int = (
            self.work * args[0].size if type(self.work) is int else self.work(*args, **params)
        )
        return work >= LARGE and current_mode.get().compiles

    def forward(self, args: Sequence[Value], params: Params, operands: Sequence[Value]) -> Any:
        """In inference, what is made of a second operand that is a weight is kept for next time."""
        weight = None
        if not (current_mode.get().records and any(map(needs_grad, operands))):
            second = operands[1] if len(operands) > 1 else None
            if isinstance(second, Tensor) and second._node and second.is_leaf:
                weight = second
        elif self.keeps_loops:
            needed = tuple(map(needs_grad, operands))
            if found := self._run(needed, args, 0, params, None):
                *results, gradients = found
                _kept[id(results[0])] = needed, gradients
                weakref.finalize(results[0], _kept.pop, id(results[0]), None)
                return self.op.unlisted(results)
        found = self._run(None, args, 0, params, weight)
        return found and self.op.unlisted(found)

    def backward(
        self, needed: Sequence[bool], grad: Value, out: Value, args: Sequence[Value], params: Params
    ) -> list[Value] | None:
        arrays = [*grad, *out, *args] if self.op.has_several_results else [grad, out, *args]
        first = len(arrays) - len(args)
        for position in range(first):
            if type(x := arrays[position]) is not ndarray and x is not None:
                if isinstance(x, Tensor):
                    return None
                arrays[position] = x[...]  # of a NumPy scalar
        kept = _kept.pop(id(arrays[first // 2]), None) if self.keeps_loops else None
        if kept and kept[0] == tuple(needed):
            return kept[1](arrays, None)
        return self._run(tuple(needed), arrays, first, params, None)

    def _run(
        self,
        needed: tuple[bool, ...] | None,
        arrays: Sequence[Any],
        first: int,
        params: Params,
        weight: Tensor | None,
    ) -> list[Value] | None:
        settings = tuple(params.items()), threads.chosen, weight is not None
        key = self.op, needed, settings, *[x is None or _layout(x) for x in arrays]
        route = _routes.get(key, _UNKNOWN)
        if route is _UNKNOWN:
            if len(_routes) > _MOST_ROUTES:
                _routes.clear()
            needed = needed and tuple([x and self.op.has_rule(i) for i, x in enumerate(needed)])
            use = self.op, needed, *settings, needed is not None and not first
            route = _routes[key] = self._route(use, arrays, first, params)
        return None if route is None else route(arrays, weight)

    def _route(
        self, fields: Any, arrays: Sequence[Any], first: int, params: Params
    ) -> Route | None:
        from tinygrad_ko.compiler.runtime import padded_routes, routes
        from tinygrad_ko.compiler.runtime.single_ops import Use

        use, args = Use(*fields), arrays[first:]
        if any(x.dtype.char in _NUMPY_ONLY_TYPES for x in args):
            return None
        try:
            row_axes = self.row_axes(*args, **params) if callable(self.row_axes) else self.row_axes
            if row_axes == 0:
                return routes.by_elements(use, arrays, first)
            if row_axes is not None:
                return routes.by_rows(use, arrays, first, row_axes, self.row_inputs)
            bucket = _bucket(
                tuple([x.shape for x in args]), self.pad(*args, **params) if self.pad else {}
            )
            if use.keeps_loops:
                return padded_routes.keeping_loops(use, args, bucket)
            if bucket.groups:
                return padded_routes.by_padding(use, arrays, first, bucket)
            return routes.whole(use, arrays)
        except (ValueError, IndexError, TypeError):  # the shapes do not fit, and NumPy will say how
            return None


def _bucket(shapes: tuple[Shape, ...], pad: Mapping[tuple[int, int], Any]) -> Bucket:
    """It has no groups for the sizes that people choose, which get kernels of their own."""
    from tinygrad_ko.compiler.padding.buckets import Bucket

    def is_chosen(length: int, rounding: Any) -> bool:
        if rounding == 1:  # of a batch
            return length % 50 == 0 or Bucket.named(((length,),), {(0, 0): 1}).shapes == (
                (length,),
            )
        return length == 1 or (length.bit_count() == 1 and length > 8 * np.max(rounding))

    is_exact = all(is_chosen(shapes[i][axis], rounding) for (i, axis), rounding in pad.items())
    return Bucket.named(shapes, {} if is_exact else pad, coarse=True)


def _is_usual(length: int) -> bool:
    """Whether people choose this size for a layer. Any other may never come again."""
    return length <= 16 or length % 16 == 0 or length % 50 == 0


def _product_work(a: Array, b: Array) -> int:
    """Sizes that may never come again are left to the BLAS, unless padding or sheer size pays."""
    if a.size * b.size < LARGE:
        return 0
    if min(a.ndim, b.ndim) < 2 or a.dtype != b.dtype or a.dtype.kind != "f":
        return 0
    work = int(max(a.size * b.shape[-1], b.size * a.shape[-2]))
    sizes = b.shape if b.ndim == 2 else (a.shape[-2], *b.shape[-2:])
    odd = [n for n in sizes if not _is_usual(n)]
    if b.ndim > 2:
        return work if not odd or math.prod(sizes) >= LARGE else 0
    is_weight = len(odd) == 1 and odd[0] <= _MOST_CLASSES and odd[0] != a.shape[-2]
    return work if not odd or is_weight or work >= _AS_LONG_AS_COMPILING else 0


def _contraction_work(a: Array, b: Array, spec: str, **_: bool) -> int:
    """Only for a stack of products, each so large that a BLAS would start threads for it."""
    if a.ndim < 3 or b.ndim < 3 or a.dtype != b.dtype or a.dtype.kind != "f":
        return 0
    left, right, out = parse(spec)
    lengths = dict(zip(left + right, a.shape + b.shape, strict=True))
    matrix = [n for label, n in lengths.items() if not all(label in x for x in (left, right, out))]
    return math.prod(matrix) if len(matrix) == 3 else 0


def _product_lengths(a: Array, b: Array, **_: Any) -> dict[tuple[int, int], int]:
    """The batch, and the axes that are likely the length of a sequence."""
    axes = [(i, axis, n) for i, x in enumerate((a, b)) for axis, n in enumerate(x.shape)]
    odd = {(i, axis): 32 for i, axis, n in axes if n > 64 and not _is_usual(n)}
    return odd | {(i, 0): 1 for i, x in enumerate((a, b)) if x.ndim > 2}


def _softmax_work(x: Array, axis: tuple[int, ...]) -> int:
    """Over a vocabulary, or a usual number of classes; not over a length that keeps changing."""
    lengths = x.shape[-1:] if _last_axis(x, axis) else x.shape[1:]
    work = 32 * x.size
    return work if work >= LARGE and all(n > 4096 or _is_usual(n) for n in lengths) else 0


def _last_axis(x: Array, axis: tuple[int, ...]) -> int | None:
    return 1 if axis == (x.ndim - 1,) else None


def _attention_work(query: Array, key: Array, *others: Array, **settings: Any) -> int:
    return int(query.size * (key.shape[-2] // 2 + 256))  # NumPy takes many passes, however short


def _attention_lengths(*arrays: Array, dropout: float, **_: Any) -> dict[tuple[int, int], int]:
    """Those of the queries and the keys. The routine takes the batch's size at run time."""
    rank, masks = arrays[0].ndim, range(3 + bool(dropout), len(arrays))
    places = [(i, rank - 2) for i in (0, 1, 2, *masks)] + [(i, rank - 1) for i in masks]
    return dict.fromkeys(places, 32)


compiled_when_large(_product_work, lambda a, b: 1 if b.ndim == 2 else None, _product_lengths)(
    matmul
)
compiled_when_large(_contraction_work, pad=_product_lengths)(contract)
compiled_when_large(_attention_work, pad=_attention_lengths)(attend)
for _op in (softmax_op, log_softmax_op):
    compiled_when_large(_softmax_work, _last_axis, lambda x, axis: {(0, 0): 1})(_op)
for _op in (elementwise.relu, elementwise.sigmoid, elementwise.tanh, functions.erf):
    compiled_when_large(16)(_op)
