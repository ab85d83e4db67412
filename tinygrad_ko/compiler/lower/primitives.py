"""From the program's primitives to statements. An op without a lowering runs through NumPy."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.cpu.elementwise import supports
from tinygrad_ko.compiler.ir import BOOL, INDEX, Buffer, DType, Statement, View, is_half
from tinygrad_ko.compiler.lower.assemble import Assembler
from tinygrad_ko.compiler.lower.attention import AttentionLowering
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.lower.complex_split import without_complex
from tinygrad_ko.compiler.lower.contraction import lower_contraction
from tinygrad_ko.compiler.lower.contraction_costs import Problem
from tinygrad_ko.compiler.lower.halves import converts, in_single_precision
from tinygrad_ko.compiler.lower.loops import LOOPS
from tinygrad_ko.compiler.lower.overwriting import Edit, Overwriter
from tinygrad_ko.compiler.lower.simplify import simplify
from tinygrad_ko.compiler.lower.sorting import lower_sort
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.core.op import Family, registry
from tinygrad_ko.core.types import Shape
from tinygrad_ko.ops.attention import attention_gradients
from tinygrad_ko.ops.contraction import contract, parse
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.ops.kernels import scatter_dtype
from tinygrad_ko.program.ir import Equation, Program, Var, needed_for

#: Ops on constants are run once, while compiling, up to this many elements.
_FOLDED_SIZE = 1 << 16
#: More values than this go to NumPy, whose `sort`, unlike its `argsort`, is the faster one.
_MOST_SORTED_VALUES = 1 << 16
_SKIP_EMPTY_OPERANDS = ("embed", "concatenate", "assign")
_COMBINERS = {
    "sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum",
    "cumsum": "add", "cumprod": "multiply",
}  # fmt: skip


class Lowered(NamedTuple):
    statements: list[Statement]
    alarm: Buffer


class _Unsupported(Exception):
    pass


def lower(program: Program, target: Target, threads: int, steady: Collection[int] = ()) -> Lowered:
    """Statements that fill the external buffers: first the inputs, then the outputs."""
    program = without_complex(program)
    views = {
        var: View.of(Buffer(var.dtype, math.prod(var.shape), external=position), var.shape)
        for position, var in enumerate(program.inputs)
    }
    lowering = Lowering(program, views, program.outputs, target, threads)
    lowering.state = {views[var].buffer for var in program.state}
    lowering.steady = {views[program.inputs[position]].buffer for position in steady}
    lowering.run()
    for position, var in enumerate(program.outputs, len(program.inputs)):
        view = lowering.view_of(var)
        buffer = view.buffer
        if not view.is_whole() or buffer.external is not None or buffer.constant is not None:
            buffer = lowering.copy_of(var).buffer
        buffer.external = position
    return Lowered(simplify(lowering), lowering.alarm)


class Lowering(Builder):
    """A method `_lower_<name>` lowers the engine's primitive of that name."""

    def __init__(
        self,
        program: Program,
        views: dict[Var, Any],
        outputs: Sequence[Var],
        target: Target,
        threads: int,
    ) -> None:
        super().__init__(target, threads)
        self.program, self.views = program, dict(views)
        self.equations = equations = needed_for(outputs, program.primitives(), checks=True)
        self.uses = Counter([*[x for each in equations for x in each.operands], *outputs])
        self.edited: set[Var] = set()
        self.assembler, self.overwriter = Assembler(self), Overwriter(self)
        self.origins: dict[Var | float, Var | float] = {}  # of views
        #: How many contractions use each origin.
        self.product_uses: Counter[Var | float] = Counter()
        for equation in equations:
            origins = [self.origins.get(x, x) for x in equation.operands]
            if equation.op.write_back is not None:
                self.origins[equation.result] = origins[0]
            elif equation.op is contract:
                self.product_uses.update(origins)

    def run(self, call: int | None = None) -> None:
        """Lower the equations. Their statements count as made for `call`, or each for its own."""
        calls = {
            part.results[0]: position
            for position, equation in enumerate(self.program.equations)
            for part in equation.expansion or [equation]
        }
        for equation in self.equations:
            self.call = calls[equation.results[0]] if call is None else call
            self.views.update(zip(equation.results, self.lower_all(equation), strict=True))

    def nested(
        self,
        body: Program,
        views: dict[Var, View],
        outputs: Sequence[Var],
        invariant: Sequence[Var],
        trips: int,
    ) -> Lowering:
        """The lowered body of a loop, which uses each `invariant` input `trips` times."""
        inner = Lowering(body, views, outputs, self.target, self.threads)
        inner.alarm, inner.state, inner.call = self.alarm, self.state, self.call
        for var in invariant:
            inner.product_uses[var] *= trips
        inner.run(self.call)
        return inner

    def is_native(self, dtype: DType) -> bool:
        if is_half(dtype):
            return dtype.isnative and converts(self.target, dtype)
        return dtype.isnative and (dtype.kind in "biu" or dtype.itemsize in (4, 8))

    def view_of(self, var: Var) -> View:
        if var not in self.views:
            self.views[var] = self.constant(self.program.constants[var])
        return self.views[var]  # type: ignore[no-any-return]

    def copy_of(self, var: Var) -> View:
        view = self.view_of(var)
        if not self.is_native(view.dtype):
            return self._through_numpy(Equation(identity, (var,), {}, (var,)), [view])[0]
        copy = self.empty(view.shape, view.dtype)
        self.write(copy, view)
        return copy

    def operands(self, equation: Equation) -> list[Any]:
        return [self.view_of(x) if type(x) is Var else x for x in equation.operands]

    def lower_all(self, equation: Equation) -> Sequence[View | None]:
        """A view for each result, or None for one that nothing uses."""
        operands = self.operands(equation)
        if equation.op in LOOPS and all(
            self.is_native(x.dtype) for x in (*equation.variables, *equation.results)
        ):
            return LOOPS[equation.op](self, equation, operands)
        if equation.op is attention_gradients and all(
            x.size and self.is_native(x.dtype) for x in operands
        ):
            attention = AttentionLowering(self, operands[2:], **equation.params)
            return attention.gradients(*operands[:2])
        if equation.op not in registry or equation.op.has_several_results:
            return self._through_numpy(equation, operands)
        return [self.lower(equation)]

    def lower(self, equation: Equation) -> View:
        op, out, operands = equation.op, equation.result, self.operands(equation)
        views = [x for x in operands if type(x) is View]
        if not math.prod(out.shape):
            if op.may_fail and any(x.size for x in views):  # an index may still be out of range
                return self._through_numpy(equation, operands)[0]
            return self.constant(np.empty(out.shape, out.dtype))
        known = all(x.buffer.constant is not None or not x.size for x in views)
        if known and op.write_back is None and math.prod(out.shape) <= _FOLDED_SIZE:
            with np.errstate(all="ignore"):
                return self.constant(op.kernel(*map(_constant_value, operands), **equation.params))
        dtypes = [out.dtype, *(x.dtype for x in views)]
        try:
            if not all(map(self.is_native, dtypes)):
                raise _Unsupported
            if not all(x.size for x in views) and op.name not in _SKIP_EMPTY_OPERANDS:
                raise _Unsupported
            if any(map(is_half, dtypes)) and (op.widens or op.name == "embed"):  # pieces may add up
                wide = self._natively(*in_single_precision(self, equation, operands))
                return self.cast(wide, out.dtype)
            return self._natively(equation, operands)
        except (_Unsupported, OverflowError):
            return self._through_numpy(equation, operands)[0]

    def _natively(self, equation: Equation, operands: list[Any]) -> View:
        op = equation.op
        method: Callable[..., View] | None = getattr(self, f"_lower_{op.name}", None)
        if method is not None:
            return method(equation, *operands, **equation.params)
        if op.name in _COMBINERS:
            return self._combine(equation, *operands, **equation.params)
        if op.family is Family.ELEMENTWISE and isinstance(op.kernel, np.ufunc):
            return self._ufunc(op.kernel, equation.result.dtype, operands)
        raise _Unsupported

    def _through_numpy(self, equation: Equation, operands: list[Any]) -> list[View]:
        results = [self.empty(var.shape, var.dtype) for var in equation.results]
        views = [x for x in operands if type(x) is View]
        self.add("numpy", equation.op.name, results[0], *views, detail=equation)
        self.statements[-1].other_targets = tuple(results[1:])
        return results

    # Elementwise ops

    def _typed(self, operand: Any, dtype: DType) -> View:
        return self.cast(operand, dtype) if type(operand) is View else self.constant(operand, dtype)

    def _ufunc(self, ufunc: Any, out: DType, operands: list[Any]) -> View:
        kinds = [
            x.dtype if type(x) is View else BOOL if type(x) is bool else type(x) for x in operands
        ]
        dtypes = ufunc.resolve_dtypes((*kinds, None))[:-1]
        name = ufunc.__name__
        if len(set(dtypes)) > 1 or is_half(dtypes[0]) or not self.is_native(dtypes[0]):
            raise _Unsupported
        views = [self._typed(x, dtypes[0]) for x in operands]
        simpler = self._simplified(name, out, views)
        if simpler is not None:
            return simpler.broadcast(np.broadcast_shapes(*(x.shape for x in views)))
        if not supports(name, dtypes[0]):
            raise _Unsupported
        return self.overwriter.map(name, out, *views)

    def _simplified(self, name: str, dtype: DType, views: list[View]) -> View | None:
        first, last = views[0], views[-1]
        if name == "positive" or (name in ("multiply", "divide") and last.literal == 1):
            return first
        if name == "multiply" and first.literal == 1:
            return last
        if name == "add" and (self.assembler.is_gap(first) or self.assembler.is_gap(last)):
            return last if self.assembler.is_gap(first) else first
        if name == "power" and last.literal is not None:
            return self._constant_power(first, last.literal, dtype)
        return None

    def _constant_power(self, base: View, exponent: Any, dtype: DType) -> View | None:
        if exponent == 0.5:
            return self.map("sqrt", dtype, base)
        if exponent in (0, 1):
            return base if exponent else self.constant(1, dtype)
        if exponent in (-1, -2) and dtype.kind == "f":
            base, exponent = self.map("divide", dtype, self.constant(1, dtype), base), -exponent
        elif exponent not in (2, 3, 4):
            return None
        result = base
        for _ in range(int(exponent) - 1):
            result = self.map("multiply", dtype, result, base)
        return result

    def _lower_identity(self, equation: Equation, x: View) -> View:
        return x

    _lower_detach = _lower_data = _lower_identity

    def _lower_with_data(self, equation: Equation, data: View, x: View) -> View:
        return self.cast(data, equation.result.dtype).broadcast(equation.result.shape)

    def _lower_astype(self, equation: Equation, x: View, dtype: DType) -> View:
        return self.cast(x, dtype)

    def _lower_where(self, equation: Equation, condition: Any, x: Any, y: Any) -> View:
        dtype = equation.result.dtype
        views = self._typed(condition, BOOL), self._typed(x, dtype), self._typed(y, dtype)
        return self.map("where", dtype, *views)

    def _lower_chain(self, equation: Equation, grad: Any, local: Any) -> View:
        dtype = equation.result.dtype
        if type(grad) is bool or (type(grad) is View and grad.dtype == BOOL):
            return self._lower_where(equation, grad, local, 0)
        a, b = self._typed(grad, dtype), self._typed(local, dtype)
        harmless = any(x.literal is not None and 0 < abs(x.literal) < np.inf for x in (a, b))
        if harmless or dtype.kind != "f":
            return self._ufunc(np.multiply, dtype, [a, b])
        return self.map(equation.op.name, dtype, a, b)

    def _lower_chain_either(self, equation: Equation, a: Any, b: Any) -> View:
        dtype = equation.result.dtype
        return self._lower_chain(equation, self._typed(a, dtype), b)

    def _lower_require(self, equation: Equation, x: View, holds: Any, **wording: Any) -> View:
        self.check(self._typed(holds, BOOL))
        return x

    # Reductions and products

    def _combine(
        self, equation: Equation, x: View, axis: Any, keepdims: bool | None = None
    ) -> View:
        op, x = _COMBINERS[equation.op.name], self.cast(x, equation.result.dtype)
        if keepdims is None:
            return self.scan(op, x, axis)
        return self.reshape(self.reduce(op, x, axis), equation.result.shape)

    def _lower_contract(
        self, equation: Equation, a: View, b: View, spec: str, zero_wins: bool = False
    ) -> View:
        dtype = equation.result.dtype
        uses = [self.product_uses[self.origins.get(x, x)] for x in equation.operands]
        problem = Problem(self.cast(a, dtype), self.cast(b, dtype), *parse(spec), uses[0], uses[1])
        return lower_contraction(self, problem, zero_wins)

    def _lower_argsort(self, equation: Equation, x: View, axis: int) -> View:
        return lower_sort(self, x, axis, gives_values=False)

    def _lower_sort(self, equation: Equation, x: View, axis: int) -> View:
        if x.size > _MOST_SORTED_VALUES:
            raise _Unsupported
        return lower_sort(self, x, axis, gives_values=True)

    def _lower_attention(self, equation: Equation, *operands: View, **settings: Any) -> View:
        return AttentionLowering(self, operands, **settings).output()

    # Shapes

    def _lower_reshape(self, equation: Equation, x: View, shape: Shape) -> View:
        return self.reshape(x, equation.result.shape)

    def _lower_transpose(self, equation: Equation, x: View, axes: Shape) -> View:
        return x.permuted(axes)

    def _lower_broadcast_to(self, equation: Equation, x: View, shape: Shape) -> View:
        return x.broadcast(shape)

    def _lower_index(self, equation: Equation, x: View, key: Any) -> View:
        return self.assembler.narrowed(x.sliced(key))

    def _lower_windows(self, equation: Equation, x: View, **params: Any) -> View:
        return x.through(lambda array: equation.op.kernel(array, **params))

    def _lower_embed(self, equation: Equation, *pieces: View, keys: Any, shape: Shape) -> View:
        typed = [self.cast(piece, equation.result.dtype) for piece in pieces]
        return self.assembler.embed(typed, keys, shape)

    def _lower_concatenate(self, equation: Equation, *parts: View, axis: int) -> View:
        ends = np.cumsum([0] + [part.shape[axis] for part in parts]).tolist()
        keys = [(slice(None),) * axis + (slice(*ends[i : i + 2]),) for i in range(len(parts))]
        return self._lower_embed(equation, *parts, keys=keys, shape=equation.result.shape)

    def _lower_assign(self, equation: Equation, x: View, value: Any, key: Any) -> View:
        return self._edited(
            equation, x, self.overwriter.assignment(x, key, self._typed(value, x.dtype))
        )

    def _edited(self, equation: Equation, x: View, edit: Edit) -> View:
        base = equation.operands[0]
        is_private = base in self.edited and self.uses[base] == 1  # nobody sees the old values
        self.edited.add(equation.result)
        return self.overwriter.edit(x if is_private else self.overwriter.copy(x), edit)

    # Indexing by arrays

    def _indices(self, indices: Sequence[Any]) -> list[View]:
        return [self._typed(index, INDEX) for index in indices]

    def _lower_gather(self, equation: Equation, x: View, *indices: Any) -> View:
        start, offsets = self.overwriter.rows(x, self._indices(indices))
        return self.map("take", x.dtype, start, offsets, order=start.order(), detail=x)

    def _lower_scatter(self, equation: Equation, x: View, values: View, *indices: Any) -> View:
        edit = functools.partial(self.overwriter.scatter, "replace", self._indices(indices), values)
        return self._edited(equation, x, edit)

    def _scattered(self, op: str, values: View, indices: Any, shape: Shape, initial: int) -> View:
        result = self.empty(shape, values.dtype)
        self.write(result, self.constant(initial, values.dtype))
        self.overwriter.scatter(op, self._indices(indices), values, result)
        return result

    def _lower_scatter_add(
        self, equation: Equation, values: View, *indices: Any, shape: Shape
    ) -> View:
        wide = self.cast(values, scatter_dtype(values.dtype, values.size, shape))
        result = self.cast(self._scattered("add", wide, indices, shape, 0), values.dtype)
        self.overwriter.note_rows(result, self._indices(indices), values)
        return result

    def _lower_last_writer(self, equation: Equation, *indices: View, shape: Shape) -> View:
        places = np.broadcast_shapes(*(index.shape for index in indices))
        positions = self.constant(np.arange(math.prod(places)).reshape(places))
        return self._scattered("maximum", positions, indices, shape, -1)


def _constant_value(operand: Any) -> Any:
    if type(operand) is not View:
        return operand
    constant = operand.buffer.constant
    return np.empty(operand.shape, operand.dtype) if constant is None else operand.over(constant)
