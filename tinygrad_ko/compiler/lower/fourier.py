"""Fourier transforms with few inputs or few outputs, as products with matrices.

That covers short transforms, a few frequencies that are read from a long one, and a spectrum that
is mostly padding, as in spectral layers and in their gradients. NumPy's FFT does the others.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.core.types import Array, Shape, Value
from tinygrad_ko.ops.complex_numbers import as_pairs, from_pairs
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.ops.fft import Transform, fourier
from tinygrad_ko.ops.shapes import concatenate, embed, sliced, with_slice
from tinygrad_ko.program.ir import Equation, Program, Var
from tinygrad_ko.program.rewrite import Rewriter

#: A matrix pays if one side is at most this long, and if it stays in the cache.
_SHORT_SIDE, _MOST_ELEMENTS = 128, 1 << 18

#: The positions of a block along each axis.
Region = tuple[range, ...]


class _Block(NamedTuple):
    var: Var
    region: Region


def _region(key: tuple[Any, ...], shape: Shape) -> Region | None:
    """None unless `key` is all slices."""
    if ... in key:
        at = key.index(...)
        key = (*key[:at], *[slice(None)] * (len(shape) - len(key) + 1), *key[at + 1 :])
    if not all(type(entry) is slice for entry in key):
        return None
    return tuple([range(n)[key[i] if i < len(key) else slice(None)] for i, n in enumerate(shape)])


def _whole(var: Var) -> Region:
    return tuple(map(range, var.shape))


def _are_apart(a: Region | None, b: Region | None) -> bool:
    return bool(a and b and any(set(x).isdisjoint(y) for x, y in zip(a, b, strict=True)))


class FourierRewriter(Rewriter):
    """Where only slices of a transform are used, the whole is left as dead code."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._makers = {var: each for each in program.primitives() for var in each.results}

    def _maker(self, var: Any) -> Equation | None:
        maker = self._makers.get(var)
        return self._maker(maker.operands[0]) if maker and maker.op is identity else maker

    def rewrite(self, equation: Equation) -> None:
        source: Equation | None = equation
        wanted = _whole(equation.result) if equation.op is fourier else None
        if equation.op is sliced:
            shape = equation.variables[0].shape
            wanted, source = _region(equation.params["key"], shape), self._maker(*equation.operands)
            while source and source.op is with_slice:
                if not _are_apart(wanted, _region(source.params["key"], shape)):
                    break
                source = self._maker(source.operands[0])
        result = None
        if wanted and source and source.op is fourier and math.prod(equation.result.shape):
            result = self._by_matrices(source, wanted)
        if result is None and equation.op is fourier:
            self.emitted.append(equation._replace(operands=(self._padded_in_pairs(equation),)))
        elif result is None:
            self.emitted.append(equation)
        else:
            self.define(equation.result, result)

    def _blocks(self, var: Var) -> list[_Block]:
        """Blocks whose sum is `var`, with zeros around each."""
        maker, whole = self._maker(var), [_Block(var, _whole(var))]
        if var in self.constants and not self.constants[var].any():
            return []
        if maker is None or maker.op not in (embed, with_slice):
            return whole
        if maker.op is embed:
            blocks, pairs = [], zip(maker.operands, maker.params["keys"], strict=True)
        else:
            blocks = self._blocks(maker.variables[0])
            pairs = zip(maker.operands[1:], [maker.params["key"]], strict=True)
        for piece, key in pairs:
            region = _region(key, var.shape)
            if type(piece) is not Var or not region or piece.shape != tuple(map(len, region)):
                return whole
            if maker.op is with_slice and not all(_are_apart(region, x.region) for x in blocks):
                return whole
            blocks.append(_Block(piece, region))
        return blocks

    def _padded_in_pairs(self, equation: Equation) -> Var:
        """The input for NumPy, without interleaving the parts of all its zeros."""
        (x,), blocks = equation.variables, self._blocks(equation.variables[0])
        pieces = [block.var for block in blocks]
        if x.dtype.kind != "c" or x in pieces or {piece.dtype for piece in pieces} != {x.dtype}:
            return x
        keys = tuple([_key(block.region, range(len(x.shape))) for block in blocks])

        def padded(*pieces: Value) -> list[Value]:
            return [from_pairs(embed(*map(as_pairs, pieces), keys=keys, shape=(*x.shape, 2)))]

        return self.emit(padded, pieces)[0]

    def _by_matrices(self, equation: Equation, wanted: Region) -> Var | None:
        (x,), transform = equation.variables, equation.params["transform"]
        axes = [axis % len(x.shape) for axis in transform.axes]
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        blocks = self._blocks(x)
        differing = [axis for axis in axes if len({block.region[axis] for block in blocks}) > 1]
        if (
            not blocks
            or len(differing) > 1
            or not all(math.prod(block.var.shape) for block in blocks)
        ):
            blocks, differing = [_Block(x, _whole(x))], []
        seam = (differing or axes)[0]  # the blocks are joined along this axis
        given = {i: [*blocks[0].region[i]] for i in axes}
        given[seam] = [position for block in blocks for position in block.region[seam]]
        sizes = [(len(given[axis]), len(wanted[axis])) for axis in axes]
        if any(min(size) > _SHORT_SIDE or math.prod(size) > _MOST_ELEMENTS for size in sizes):
            return None
        matrices = {i: _matrix(transform, k, given[i], wanted[i]) for k, i in enumerate(axes)}
        dtype = np.finfo(equation.result.dtype).dtype
        # The axis that shrinks most goes first. The last is the quickest to take on real numbers.
        order = sorted(axes, key=lambda i: (len(wanted[i]) / len(given[i]), -i))
        if transform.real == "output":
            order.sort(key=lambda i: i == axes[-1])

        def filled_out(piece: Value, region: Region) -> Value:
            """With zeros around it, along the axes that are not transformed."""
            if all(region[i] == range(x.shape[i]) for i in others):
                return piece
            shape = tuple([x.shape[i] if i in others else n for i, n in enumerate(piece.shape)])
            return embed(piece, keys=(_key(region, others),), shape=shape)

        def transformed(*pieces: Value) -> list[Value]:
            parts = list(map(filled_out, pieces, [block.region for block in blocks]))
            y = (concatenate(parts, seam) if parts[1:] else parts[0])[_key(wanted, others)]
            for axis in order:
                is_real = transform.real == "output" and axis == order[-1]
                y = _times(y, axis, matrices[axis], is_real, dtype)
            return [y]

        return self.emit(transformed, [block.var for block in blocks])[0]


def _key(region: Region, axes: Sequence[int]) -> tuple[slice, ...]:
    """The index of `region` along `axes`, which takes all of the others."""
    slices = [slice(x.start, x.stop if x.stop >= 0 else None, x.step) for x in region]
    return tuple([entry if axis in axes else slice(None) for axis, entry in enumerate(slices)])


def _matrix(transform: Transform, index: int, given: list[int], wanted: range) -> Array:
    """The transform along its axis number `index`, from the `given` positions to the `wanted`."""
    n = transform.lengths[index]
    turns = np.outer(given, wanted) % n / n
    matrix: Array = np.exp(transform.sign * 2j * np.pi * turns) / n**transform.power
    if transform.doubles and index == len(transform.axes) - 1:
        counts = transform.multiplicities()
        return matrix * (counts[given, None] if transform.real == "output" else counts[wanted])
    return matrix


def _times(x: Value, axis: int, matrix: Array, is_real: bool, dtype: np.dtype[Any]) -> Value:
    """`x` times a complex matrix along `axis`, or the real part of that, as one real product."""
    labels = string.ascii_uppercase[: x.ndim]
    left, right, out = labels, labels[axis], labels.replace(labels[axis], "k")
    if x.dtype.kind == "c":
        x, matrix = as_pairs(x), np.stack([matrix, 1j * matrix], 1)
        left, right = left + "c", right + "c"
    if is_real:
        return contract(x, matrix.real.astype(dtype), spec=f"{left},{right}k->{out}")
    return from_pairs(contract(x, as_pairs(matrix).astype(dtype), spec=f"{left},{right}kd->{out}d"))
