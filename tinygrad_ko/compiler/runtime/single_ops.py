"""The compiled kernels of single eager ops, and running any number of rows on a few of them."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.autodiff.reverse import run_rules
from tinygrad_ko.compiler import threads
from tinygrad_ko.compiler.ir import memory_order
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.workspace import BYTE, Workspace
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.compiler.target import host
from tinygrad_ko.core.modes import using
from tinygrad_ko.core.op import Op
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.core.tensor import Tensor, as_tensor
from tinygrad_ko.core.types import Array, Params, Shape, Value
from tinygrad_ko.ops.shapes import broadcast, transposed
from tinygrad_ko.program.abstract import AbstractTracer, placeholder
from tinygrad_ko.program.ir import Var

#: One more call costs as much as this many elements. With a matrix of weights, it costs this many
#: multiply-adds, and this many rows for the passes over the matrix.
_CALL_ELEMENTS, _CALL_MULTIPLY_ADDS, _CALL_ROWS = 1 << 14, 1 << 20, 48
_scratch = threading.local()  # one op runs at a time, so all of a thread's kernels share memory


class _Layout(NamedTuple):
    """An array without gaps, whose axes lie in `order`. Some may be broadcast."""

    shape: Shape
    dtype: np.dtype[Any]
    order: Shape
    stored: Shape  # the lengths in `order`, with 1 for a broadcast axis

    def restored(self, stored: Value) -> Value:
        """The array itself, from its memory in the shape `self.stored`."""
        return stored.transpose(_inverse(self.order))


@functools.cache
def _inverse(order: Shape) -> Shape:
    return tuple(np.argsort(order).tolist())


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> _Layout | None:
    """None for an array with gaps."""
    lengths = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
    order, step = memory_order(shape, strides), dtype.itemsize
    for axis in reversed(order):
        if lengths[axis] > 1 and strides[axis] != step:
            return None
        step *= lengths[axis]
    return _Layout(shape, dtype, order, tuple([lengths[axis] for axis in order]))


def _dense(array: Array) -> tuple[Array, _Layout]:
    layout = _layout(array.shape, array.strides, array.dtype)
    return _dense(array.copy("K")) if layout is None else (array, layout)


class _Kernel:
    """An op, or its gradients if some are `needed`, for arrays of given layouts.

    For gradients the arrays are those of each result, each result itself, and then the inputs.
    """

    def __init__(
        self,
        op: Op,
        needed: tuple[bool, ...] | None,
        layouts: tuple[_Layout | None, ...],
        params: Params,
        in_rows: bool,
        chosen_threads: int | None,
    ) -> None:
        tracer = AbstractTracer()
        stored = [x and placeholder(Var(0, x.stored, x.dtype), False) for x in layouts]
        inputs = [tracer.add_input(x) for x in stored if x is not None]
        with using(observers=(tracer,), records=False, compiles=False), np.errstate(all="ignore"):
            values = [
                layout and broadcast(layout.restored(x), shape=layout.shape)
                for layout, x in zip(layouts, stored, strict=True)
            ]
            if needed is None:
                results = list(map(as_tensor, op.listed(op(*values, **params))))
                models: list[Any] = [_dense(y._array)[1] for y in results]
            else:
                count = (len(values) - len(needed)) // 2
                grad, out = op.unlisted(values[:count]), op.unlisted(values[count : 2 * count])
                results = run_rules(op, needed, grad, out, values[2 * count :], params)
                models = list(layouts[2 * count :])
            #: None where there is no gradient. A gradient is laid out like its input.
            self.outputs: list[_Layout | None] = []
            outputs = []
            for index, (result, model) in enumerate(zip(results, models, strict=True)):
                self.outputs.append(None)
                if result is not None:
                    y: Tensor = as_tensor(result)
                    order = tuple(range(y.ndim)) if in_rows and not index else model.order
                    y = transposed(y, axes=order)
                    self.outputs[index] = _Layout(result.shape, y.dtype, order, y.shape)
                    outputs.append(tracer.var_of(y))
        self._plan = Plan(
            tracer.closed_program(outputs, inputs),
            host(),
            chosen_threads or threads.get_num_threads(),
        )
        self.is_native = not any(stage.launches[0].is_numpy for stage in self._plan.stages)
        self._executable = Executable(self._plan) if self.is_native else None
        self._workspaces: list[Workspace] = []

    def run(self, arrays: Sequence[Array], first: Array | None = None) -> list[Value] | None:
        """The results, with the first in `first` if that is given. None leaves it to NumPy."""
        if self._executable is None:
            return None
        filled = [x and aligned_empty(x.stored, x.dtype) for x in self.outputs[first is not None :]]
        filled = filled if first is None else [first, *filled]
        memory = getattr(_scratch, "memory", None)
        if memory is None or len(memory) < self._plan.workspace_bytes:
            memory = _scratch.memory = aligned_empty((self._plan.workspace_bytes,), BYTE)
            _scratch.address = memory.ctypes.data
        try:
            workspace = self._workspaces.pop()
        except IndexError:
            workspace = Workspace(self._executable, borrows=True)
        workspace.borrow(_scratch.address)
        failed = workspace.run((workspace.header, *arrays, *[y for y in filled if y is not None]))
        self._workspaces.append(workspace)
        if failed:
            return None
        return [
            layout and layout.restored(y) for layout, y in zip(self.outputs, filled, strict=True)
        ]


@functools.lru_cache(maxsize=1024)
def _kernel(op: Op, needed: Any, layouts: Any, params: Any, *settings: Any) -> _Kernel | None:
    try:
        with collection_paused():
            return _Kernel(op, needed, layouts, dict(params), *settings)
    except (ValueError, IndexError, TypeError):  # the shapes do not fit, and NumPy will say how
        return None


@functools.lru_cache(maxsize=4096)
def _pieces(rows: int, call_cost: int) -> tuple[int, ...]:
    """The powers of two that cover `rows` most cheaply, largest first."""
    bits = (rows - 1).bit_length()

    def in_multiples(smallest: int) -> tuple[int, ...]:
        total = -(-rows // 2**smallest) * 2**smallest
        return tuple([2**bit for bit in range(bits, -1, -1) if total >> bit & 1])

    def cost(pieces: tuple[int, ...]) -> float:
        copied = pieces[-1] * (sum(pieces) > rows)
        return sum(pieces) + call_cost * len(pieces) + copied / 3

    return min(map(in_multiples, range(bits, max(bits - 5, -1), -1)), key=cost)


def _rounded_up(length: int) -> int:
    """The next power of two up to 32; from there, the next of four lengths in each doubling."""
    step = max(32, 1 << max(length.bit_length() - 3, 0))
    return min(-(-length // step) * step, 1 << (length - 1).bit_length())


def _padded(array: Array, *lengths: int, axis: int = 0) -> Array:
    """`array` with zeros added, up to `lengths` along the axes from `axis`."""
    shape = (*array.shape[:axis], *lengths, *array.shape[axis:][len(lengths) :])
    if shape == array.shape:
        return array
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class Call(NamedTuple):
    """One use of an op; or, if some gradients are `needed`, of its rules."""

    op: Op
    needed: tuple[bool, ...] | None
    results: Sequence[Array | None]  # for the rules: the gradient of each result, then each result
    args: Sequence[Array]
    params: Params

    def _prepare(self, arrays: Sequence[Any], in_rows: bool) -> tuple[_Kernel | None, list[Array]]:
        layouts: list[_Layout | None] = []
        given = []
        for array in arrays:
            layout = None
            if array is not None:
                array, layout = _dense(np.asarray(array))
                given.append(array)
            layouts.append(layout)
        key = self.op, self.needed, tuple(layouts), tuple(self.params.items())
        return _kernel(*key, in_rows, threads.chosen), given

    def whole(self) -> list[Value] | None:
        """With a kernel for exactly these shapes."""
        kernel, arrays = self._prepare([*self.results, *self.args], False)
        return None if kernel is None else kernel.run(arrays)

    def by_elements(self) -> list[Value] | None:
        """For an elementwise op: as one long axis, in the order of the first input's memory."""
        first, layout = _dense(self.args[0])
        arrays: list[Any] = [*self.results, first, *self.args[1:]]
        if any(x.shape != first.shape for x in arrays) or True in (self.needed or ())[1:]:
            return None
        stored = [x.transpose(layout.order) for x in arrays]
        results = self._in_pieces([x.reshape(-1) for x in stored], [], _CALL_ELEMENTS)
        return results and [layout.restored(results[0].reshape(stored[0].shape)), *results[1:]]

    def by_rows(self, row_axes: int) -> list[Value] | None:
        """For an op that treats each row of its first input alone, and shares the other inputs."""
        first, *shared = self.args
        leading = first.shape[: first.ndim - row_axes]
        rows = math.prod(leading)
        is_round = len(leading) == 1 and len(str(rows).rstrip("0")) == 1  # as batch sizes are
        if is_round or not leading:
            return self.whole()
        arrays: list[Any] = [*self.results, first]
        flat = (rows, *[1] * (len(leading) - 1))  # as many axes, since parameters may name them
        arrays = [x.reshape(flat + x.shape[len(leading) :]) for x in arrays]
        matrices = [x for x in shared if x.ndim > row_axes]
        call_cost = _CALL_ELEMENTS * rows // first.size
        if matrices:
            call_cost = _CALL_ROWS + _CALL_MULTIPLY_ADDS // matrices[0].size
        results = self._in_pieces(arrays, shared, call_cost)
        if results and results[0] is not None:
            results[0] = results[0].reshape(leading + results[0].shape[len(leading) :])
        return results

    def by_padding(self) -> list[Value] | None:
        """For attention: with queries and keys added up to round numbers, and a mask for them."""
        query, key, value, *extras = self.args
        queries, keys = map(_rounded_up, (query.shape[-2], key.shape[-2]))
        if (queries, keys) == (query.shape[-2], key.shape[-2]):
            return self.whole()
        if self.needed and True in self.needed[3:]:
            return None
        seeds = extras[: bool(self.params["dropout"])]
        masks = [
            _padded(x, queries if x.shape[-2] > 1 else 1, keys if x.shape[-1] > 1 else 1, axis=-2)
            for x in extras[len(seeds) :]
        ]
        masks.append((np.arange(keys) < key.shape[-2]).reshape((1,) * (key.ndim - 1) + (keys,)))
        by_query: list[Any] = [*self.results, query]
        *results, query = [_padded(x, queries, axis=-2) for x in by_query]
        arrays = [query, *[_padded(x, keys, axis=-2) for x in (key, value)], *seeds, *masks]
        found = Call(self.op, self.needed and (*self.needed, False), results, arrays, self.params)
        pairs = zip(found.whole() or (), self.args, strict=False)
        return [y if y is None else y[..., : x.shape[-2], :] for y, x in pairs] or None

    def _in_pieces(
        self, in_rows: list[Array], shared: list[Array], call_cost: int
    ) -> list[Value] | None:
        """The first result has rows too. The others are gradients of `shared`, summed over all."""
        rows, start, totals = len(in_rows[0]), 0, list[Any]()
        pieces, whole = _pieces(rows, call_cost), None
        # Where nothing is summed over the rows, the last piece may overlap the one before.
        overlaps = self.needed is None or not shared
        if overlaps and pieces[0] > rows and all(x.ndim < 2 for x in shared):
            pieces = (pieces[0] // 2,) * 2
        for size in pieces:
            start = min(start, rows - size) if overlaps and size <= rows else start
            parts = [x[start : start + size] for x in in_rows]
            if start + size > rows:
                parts = [_padded(part, size) for part in parts]
            kernel, arrays = self._prepare([*parts, *shared], True)
            if kernel is None:
                return None
            if whole is None and (layout := kernel.outputs[0]):
                whole = aligned_empty((sum(pieces), *layout.shape[1:]), layout.dtype)
            results = kernel.run(arrays, None if whole is None else whole[start : start + size])
            if results is None:
                return None
            for total, more in zip(totals, results[1:], strict=False):
                if total is not None:
                    total += more
            totals, start = totals or results[1:], start + size
        return [None if whole is None else whole[:rows], *totals]
