"""Half precision is for storage: ops compute in float32, and products read it as it is stored."""

from __future__ import annotations

from typing import Any

import numpy as np

from tinygrad_ko.compiler.ir import SINGLE, Buffer, DType, Statement, View, is_half
from tinygrad_ko.compiler.kernels import Contraction
from tinygrad_ko.compiler.lower.build import Builder
from tinygrad_ko.compiler.routines import Attention, Jobs
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.program.ir import Equation

#: A product that uses each element more often than this is better off with a widened copy.
_MOST_USES = 32


def converts(target: Target, dtype: DType) -> bool:
    """Whether `target` can convert the half-precision `dtype`. For bfloat16, shifts will do."""
    return dtype != np.float16 or target.is_arm or "+f16c" in target.features.split(",")


def in_single_precision(
    builder: Builder, equation: Equation, operands: list[Any]
) -> tuple[Equation, list[Any]]:
    """`equation` and its operands, with float32 in place of half precision."""
    views, result = [x for x in operands if type(x) is View], equation.result
    rounds_numbers = all(x.dtype.kind != "V" for x in views) and (
        np.result_type(*[x.dtype for x in views], 0.0) == np.float16
    )

    def widened(x: Any) -> Any:
        if type(x) is View:
            return builder.cast(x, SINGLE) if is_half(x.dtype) else x
        with np.errstate(over="ignore"):  # NumPy gives a Python number the dtype of the arrays
            return float(np.float16(x)) if rounds_numbers and type(x) is not bool else x

    result = result._replace(dtype=SINGLE) if is_half(result.dtype) else result
    return equation._replace(results=(result,)), list(map(widened, operands))


def read_halves_directly(statements: list[Statement]) -> None:
    """Have products and attention read a half-precision array, and not its copy in float32."""
    stored: dict[Buffer, View] = {
        x.target.buffer: x.sources[0]
        for x in statements
        if x.op == "cast" and x.target.dtype == SINGLE and is_half(x.sources[0].dtype)
        if x.sources[0].strides == (1,)
    }

    def substitute(statement: Statement, index: int) -> DType:
        sources = list(statement.sources)
        if (origin := stored.get(sources[index].buffer)) is not None:
            offset = origin.offset + sources[index].offset
            sources[index] = sources[index]._replace(buffer=origin.buffer, offset=offset)
            statement.sources = tuple(sources)
        return sources[index].dtype

    for statement in statements if stored else ():
        kernel = statement.detail
        if type(kernel) is Contraction:
            a, b = (
                substitute(statement, i)
                if kernel.multiply_adds <= _MOST_USES * x.distinct
                else x.dtype
                for i, x in enumerate(statement.sources[:2])
            )
            statement.detail = kernel._replace(stored=(a, b))
        elif type(kernel) is Jobs and type(kernel.routine) is Attention:
            operands = [
                x._replace(dtype=substitute(statement, x.pointer))
                if x.name in ("key", "value")
                else x
                for x in kernel.routine.operands
            ]
            statement.detail = kernel._replace(
                routine=kernel.routine._replace(operands=tuple(operands))
            )
