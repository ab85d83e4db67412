"""Large eager ops run as compiled kernels, made from the definitions that `jit` uses.

Shapes and dtypes alone decide, so the same call always gives the same bits. Nothing more of the
compiler is loaded until an op is large enough.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from tinygrad_ko.core.modes import current_mode, using
from tinygrad_ko.core.op import Family, Op
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Params, Value
from tinygrad_ko.ops import elementwise, functions
from tinygrad_ko.ops.attention import attend
from tinygrad_ko.ops.contraction import matmul
from tinygrad_ko.ops.softmax import log_softmax_op, softmax_op

if TYPE_CHECKING:
    from tinygrad_ko.compiler.runtime.single_ops import Call

#: The least work, in multiply-adds, for a compiled kernel. From here on a BLAS would start threads
#: of its own, which would compete with ours.
LARGE = 2**19
_NUMPY_ONLY_TYPES = "gFDG"  # the codes of long double and of the complex dtypes
#: Takes an op's arguments, and gives how many trailing axes of the first make one row, or None.
RowAxes = Callable[..., int | None]


def numpy_only() -> using:
    """Run every eager op in NumPy, however large, in a `with` block or a decorated function."""
    return using(compiles=False)


def compiled_when_large(
    work: int | Callable[..., int], row_axes: RowAxes | None = None
) -> Callable[[Op], Op]:
    """Have the decorated composite run as machine code eagerly too, forward and backward.

    Args:
        work: The cost in multiply-adds: for each element of the first input, or as a function of
            the op's arguments.
        row_axes: For an op that treats each row of its first input alone, a function of its
            arguments that says how many trailing axes make a row. Any number of rows then runs on
            a few kernels. An elementwise op needs none.
    """

    def decorate(op: Op) -> Op:
        op.accelerator = _Accelerator(op, work, row_axes)
        return op

    return decorate


class _Accelerator:
    """Each method gives None for a call that is left to NumPy."""

    def __init__(self, op: Op, work: int | Callable[..., int], row_axes: RowAxes | None) -> None:
        self._op, self._work, self._row_axes = op, work, row_axes

    def forward(self, args: Sequence[Value], params: Params) -> Any:
        if not self._is_large(args, params):
            return None
        results = self._run(None, [], args, params)
        return results and self._op.unlisted(results)

    def backward(
        self, needed: Sequence[Any], grad: Value, out: Value, args: Sequence[Value], params: Params
    ) -> list[Value] | None:
        if not self._is_large(args, params) or isinstance(grad, Tensor):
            return None
        wanted = tuple([bool(need) and self._op.has_rule(i) for i, need in enumerate(needed)])
        return self._run(wanted, [*self._op.listed(grad), *self._op.listed(out)], args, params)

    def _is_large(self, args: Sequence[Value], params: Params) -> bool:
        work = self._work
        for arg in args:
            if type(arg) is not ndarray:
                return False
        return (work * args[0].size if isinstance(work, int) else work(*args, **params)) >= LARGE

    def _run(
        self,
        needed: tuple[bool, ...] | None,
        results: list[Value],
        args: Sequence[Array],
        params: Params,
    ) -> list[Value] | None:
        if not current_mode.get().compiles or any(x.dtype.char in _NUMPY_ONLY_TYPES for x in args):
            return None
        call = _call_class()(self._op, needed, results, args, params)
        if self._op is attend:
            return call.by_padding()
        if self._op.family is Family.ELEMENTWISE:
            return call.by_elements()
        row_axes = self._row_axes and self._row_axes(*args, **params)
        return call.whole() if row_axes is None else call.by_rows(row_axes)


@functools.cache
def _call_class() -> type[Call]:
    from tinygrad_ko.compiler.runtime.single_ops import Call

    return Call


def _is_usual(length: int) -> bool:
    """Whether people choose this size for a layer. Any other may never come again."""
    return length <= 16 or length % 16 == 0 or length % 50 == 0


def _product_work(a: Array, b: Array) -> int:
    if a.size * b.size < LARGE:
        return 0
    fixed = b.shape if b.ndim == 2 else a.shape[-2:] + b.shape[-2:]
    if min(a.ndim, b.ndim) < 2 or a.dtype != b.dtype or a.dtype.kind != "f":
        return 0
    return int(max(a.size * b.shape[-1], b.size * a.shape[-2])) * all(map(_is_usual, fixed))


def _softmax_work(x: Array, axis: tuple[int, ...]) -> int:
    """Over a vocabulary, or a usual number of classes; not over a length that keeps changing."""
    lengths = x.shape[-1:] if _last_axis(x, axis) else x.shape[1:]
    work = 32 * x.size
    return work if work >= LARGE and all(n > 4096 or _is_usual(n) for n in lengths) else 0


def _last_axis(x: Array, axis: tuple[int, ...]) -> int | None:
    return 1 if axis == (x.ndim - 1,) else None


def _attention_work(query: Array, key: Array, *others: Array, **settings: Any) -> int:
    return int(query.size * key.shape[-2]) // 2


compiled_when_large(_product_work, lambda a, b: 1 if b.ndim == 2 else None)(matmul)
compiled_when_large(_attention_work)(attend)
for _op in (softmax_op, log_softmax_op):
    compiled_when_large(_softmax_work, _last_axis)(_op)
for _op in (elementwise.relu, elementwise.sigmoid, elementwise.tanh, functions.erf):
    compiled_when_large(16)(_op)
