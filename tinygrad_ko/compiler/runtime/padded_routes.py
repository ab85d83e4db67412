"""The routes of eager ops whose arrays are padded to the longest shapes of a bucket."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.compiler.padding.buckets import Bucket
from tinygrad_ko.compiler.padding.program import Extents, PaddedProgram, resized
from tinygrad_ko.compiler.padding.rewriting import outline
from tinygrad_ko.compiler.runtime.routes import Route, Storages, whole
from tinygrad_ko.compiler.runtime.single_ops import Kernel, Storage, Traced, Use
from tinygrad_ko.control.scanning import scanned
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.program.ir import Program, Var, needed_for
from tinygrad_ko.program.lengths import CannotVary

#: The dtype and the order of the axes of each array, or None where there is no array.
Kinds = tuple[Any, ...]


class _Padded(NamedTuple):
    """The positions of a kernel's inputs go on, after the arrays, to what a call derives."""

    kernels: list[Kernel]
    padding: PaddedProgram
    storages: Storages

    def launcher(
        self, kernel: Kernel, extents: Extents, cropped: range, is_forward: bool
    ) -> Callable[..., Any]:
        """Runs `kernel`, whose first outputs have the numbers `cropped` among the Program's.

        A result in C order gets no gaps, so that its reshapes are views whatever its size.
        """
        count = len(self.storages)
        filled = [(position, x) for position, x in enumerate(kernel.outputs) if x is not None]
        crops = [
            (position, storage.unstored(extents.crops[number]))
            for number, (position, storage) in zip(cropped, filled, strict=False)
            if number in extents.crops
        ]

        def launch(arrays: Sequence[Any], more: Sequence[Array]) -> list[Value] | None:
            inputs = []
            for position in kernel.inputs:
                if position >= count:
                    inputs.append(more[position - count])
                elif storage := self.storages[position]:
                    stored = resized(arrays[position].transpose(storage.order), storage.stored)
                    inputs.append(np.ascontiguousarray(stored))
            if outputs := kernel.run(inputs):
                for position, key in crops:
                    padded, outputs[position] = outputs[position], outputs[position][key]
                    if is_forward and padded.flags.c_contiguous:
                        outputs[position] = np.asarray(outputs[position], order="C")
            return outputs

        return launch


def _kinds(arrays: Sequence[Any]) -> Kinds:
    return tuple([x if x is None else Storage.like(x)[1:3] for x in arrays])


def by_padding(use: Use, arrays: Sequence[Any], first: int, bucket: Bucket) -> Route:
    """With the kernel of a `bucket` around the shapes of the inputs, which begin at `first`."""
    padded = _compiled(use._replace(keeps_weight=False), _kinds(arrays), first, bucket)
    if padded is None:
        return whole(use, arrays)
    extents = padded.padding.extents(tuple([x.shape for x in arrays[first:]]))
    launch = padded.launcher(
        padded.kernels[0], extents, range(len(padded.kernels[0].outputs)), not first
    )
    return lambda arrays, weight: launch(arrays, extents.derived)


def keeping_loops(use: Use, args: Sequence[Array], bucket: Bucket) -> Route | None:
    """Gives the results, and then a route from their gradients and the inputs to all gradients."""
    padded = _compiled(use, _kinds(args), 0, bucket)
    if padded is None:
        return None
    extents = padded.padding.extents(tuple([x.shape for x in args]))
    count = (len(padded.storages) - len(args)) // 2
    forward = padded.launcher(padded.kernels[0], extents, range(count), True)
    backward = padded.launcher(padded.kernels[1], extents, range(count, count + len(args)), False)

    def route(args: Sequence[Any], weight: Tensor | None) -> list[Value] | None:
        outputs = forward([*[None] * 2 * count, *args], extents.derived)
        if outputs is None:
            return None
        kept = [*extents.derived, *outputs[count:]]

        def gradients(arrays: Sequence[Any], weight: Tensor | None) -> Any:
            pairs = zip(arrays[:count], arrays[count:], strict=False)
            grads = [np.zeros_like(y) if grad is None else grad for grad, y in pairs]
            return backward([*grads, *arrays[count:]], kept)

        return [*outputs[:count], gradients]

    return route


@functools.lru_cache(maxsize=512)
@collection_paused()
def _compiled(use: Use, kinds: Kinds, first: int, bucket: Bucket) -> _Padded | None:
    """None if the op cannot be padded."""

    def storages(shapes: Sequence[Shape]) -> Storages:
        own = [Storage.dense(x, *kind) for x, kind in zip(shapes, kinds[first:], strict=True)]
        if use.needed is None:
            return tuple(own)
        results: list[Any] = use._replace(needed=None).trace(own).outputs
        if use.keeps_loops:
            return *results, *[None] * len(results), *own
        pairs = zip(results * 2, kinds, strict=False)
        return *[kind and Storage.dense(y.shape, *kind) for y, kind in pairs], *own

    fit = bucket.fit()
    try:
        stored = [storages(bucket.shapes_at(sizes)) for sizes in fit.sizes]
        traces = list(map(use.trace, stored))
        if len({(outline(x.program), *[y and y.order for y in x.outputs]) for x in traces}) > 1:
            return None
        padding = PaddedProgram([x.program for x in traces], fit, bucket)
    except (CannotVary, ValueError, IndexError):
        return None
    (_, inputs, outputs), count = traces[0], len(stored[0])
    traced = Traced(
        padding.program, [*inputs, *range(count, count + len(padding.derived))], outputs
    )
    parts = (
        _split(traced, (count - len(kinds)) // 2, count + len(padding.derived))
        if use.keeps_loops
        else [traced]
    )
    return _Padded([Kernel(use, part) for part in parts], padding, stored[0])


def _split(traced: Traced, results: int, first_kept: int) -> list[Traced]:
    """The forward and the backward part, which gets what it needs of the forward part's loops."""
    program, equations = traced.program, traced.program.primitives()
    positions = dict(zip(program.inputs, traced.inputs, strict=True))
    later = {var for var, position in positions.items() if position < results}  # the gradients
    for equation in equations:
        later.update(() if later.isdisjoint(equation.variables) else equation.results)
    loops = [x for x in equations if x.op is scanned and later.isdisjoint(x.results)]
    others = [x for x in equations if x.op is not scanned or not later.isdisjoint(x.results)]

    def used(outputs: Sequence[Var], equations: Any) -> set[Var]:
        return {*outputs, *[x for each in needed_for(outputs, equations) for x in each.variables]}

    def part(outputs: list[Var], equations: Any, storages: Sequence[Storage | None]) -> Traced:
        inputs = list(filter(used(outputs, equations).__contains__, positions))
        own = Program(inputs, needed_for(outputs, equations), outputs, program.constants)
        return Traced(own, [positions[var] for var in inputs], [*storages])

    needed = used(program.outputs[results:], others)
    kept = [var for loop in loops for var in loop.results if var in needed]
    storages = [*traced.outputs[:results], *[Storage.dense(x.shape, x.dtype) for x in kept]]
    forward = part([*program.outputs[:results], *kept], equations, storages)
    positions.update((var, position) for position, var in enumerate(kept, first_kept))
    return [forward, part(program.outputs[results:], others, traced.outputs[results:])]
