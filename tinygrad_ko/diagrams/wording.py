"""Ops, numbers and arrays in a few characters."""

from __future__ import annotations

import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko.diagrams.statistics import Statistics
from tinygrad_ko.diagrams.steps import Frame, Record, steps_in
from tinygrad_ko.program.ir import Var

MAX_NAME, MAX_NOTE = 80, 300
#: Ops that move numbers about, and compute nothing.
REARRANGING = frozenset({"reshape", "transpose", "broadcast_to", "index"})
#: The usual word for an op that the engine knows by a name of its own.
_USUAL = {
    "chain": "multiply", "chain_either": "multiply", "contract": "matmul", "embed": "scatter",
    "identity": "copy",
}  # fmt: skip
_SYMBOLS = {
    "add": "+", "multiply": "×", "matmul": "@", "subtract": "−", "divide": "/", "power": "^",
    "less": "<", "less_equal": "≤", "greater": ">", "greater_equal": "≥", "equal": "=",
    "not_equal": "≠",
}  # fmt: skip
_MAX_WINDOWS = 5
_ORDERED = "−/^<≤>≥=≠"
_SHORT = {
    "bitwise_and": "and",
    "bitwise_or": "or",
    "negative": "−x",
    "absolute": "abs",
    "concatenate": "concat",
    "broadcast_to": "broadcast",
}


def printable(text: str, limit: int = MAX_NAME) -> str:
    """`text`, cut to `limit`, with what no format can hold spelled as Python would."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    if text.isprintable():
        return text
    hidden = ("Cc", "Cs", "Cn", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in hidden else c for c in text
    )


def number(value: Any, digits: int = 3) -> str:
    """Such as `−0.25`, `1200` or `3e-7`."""
    if isinstance(value, complex):
        real, imaginary = number(value.real, digits), number(abs(value.imag), digits)
        return f"{real}{'−' if value.imag < 0 else '+'}{imaginary}j"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "−∞"
    if 10**digits <= abs(value) < 1e5:
        text = f"{abs(value):.0f}"
    elif 0 < abs(value) < 1e-3 or abs(value) >= 1e5:
        mantissa, exponent = f"{abs(value):.{digits - 1}e}".split("e")
        text = f"{float(mantissa):g}e{int(exponent)}"
    else:
        text = f"{float(f'{abs(value):.{digits}g}'):g}"
    return "−" * bool(value < 0) + text


def _constant(value: Any) -> str:
    """With more digits where rounding would give a whole number, as `× 1` for `× 0.9999`."""
    whole = isinstance(value, float) and 0.5 < abs(value) < 1e3 and number(round(value))
    return number(value, 6 if number(value) == whole else 3)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def span(texts: Sequence[str]) -> str:
    """What the first and the last of a repeat are called."""
    return texts[0] if len(set(texts)) == 1 else f"{texts[0]} … {texts[-1]}"


def op_name(record: Record) -> str:
    """The name of the op that computed `record`, in the field's words."""
    assert record.equation is not None
    name = record.equation.op.name
    return _USUAL.get(name, name)


def formula(record: Record) -> str:
    """An op with its plain numbers, such as `+`, `× 2`, `1 − x` or `[:, 0]`."""
    assert record.equation is not None
    if record.earlier:
        return "rearrange"
    name, params = op_name(record), record.equation.params
    symbol = _SYMBOLS.get(name)
    operands = ["x" if type(x) is Var else _constant(_plain(x)) for x in record.equation.operands]
    if name == "index" and "key" in params:
        return f"[{', '.join(map(_subscript, params['key']))}]"
    if symbol is None or len(operands) != 2:
        name = _SHORT.get(name, name)
        return name if set(operands) == {"x"} else f"{name}({', '.join(operands)})"
    left, right = operands
    if symbol not in _ORDERED:
        return " ".join([symbol, *(term for term in operands if term != "x")])
    if (symbol, right) == ("^", "2"):
        return "x²"
    return f"a {symbol} b" if left == right else f"{left} {symbol} {right}"


def terms(record: Record, name_of: Callable[[Record], str]) -> list[str]:
    """The operands of the op that computed `record`."""
    assert record.equation is not None
    inputs, operands = iter(record.inputs), record.equation.operands
    return [name_of(next(inputs)) if type(x) is Var else _constant(_plain(x)) for x in operands]


def expression(record: Record, name_of: Callable[[Record], str]) -> str:
    """An op with its operands, such as `x × w` or `tanh(z)`."""
    name, operands = op_name(record), terms(record, name_of)
    if name in _SYMBOLS and len(operands) == 2:
        return f" {_SYMBOLS[name]} ".join(map(bracketed, operands))
    if name == "index" and not record.earlier:
        return bracketed(operands[0]) + formula(record)
    if name == "negative":
        return f"−{bracketed(operands[0])}"
    return f"{_SHORT.get(name, name)}({', '.join(operands)})"


def bracketed(term: str) -> str:
    """`term`, ready to stand in a formula."""
    depths = itertools.accumulate((c == "(") - (c == ")") for c in term)
    has_parts = any(c == " " and depth == 0 for c, depth in zip(term, depths, strict=True))
    return f"({term})" if has_parts or term[:1] in "(−" else term


def _plain(element: Any) -> complex:
    return complex(element) if np.iscomplexobj(element) else float(element)


def window(record: Record) -> str:
    """For a convolution or a pooling, a line such as `3×3, stride 2`."""
    assert record.equation is not None
    params, variables = record.equation.params, record.equation.variables
    size = params.get("size") or variables[:2][-1].shape[2:]
    if not (isinstance(stride := params.get("stride"), tuple) and isinstance(size, tuple) and size):
        return ""
    text = "×".join(map(str, size)) if size[1:] else f"size {size[0]}"
    strides = "×".join(map(str, stride if len(set(stride)) > 1 else stride[:1]))
    return text if strides == "1" else f"{text}, stride {strides}"


def op_details(record: Record) -> list[str]:
    """The lines under an op's name."""
    detail = "softmax(q kᵀ / √d) v" if op_name(record) == "attention" else window(record)
    return [detail] if detail else []


def about(frame: Frame, is_closed: bool = False) -> list[str]:
    """A module's attribute name, its class, any window that it hides, and its size."""
    if frame.function:
        return [frame.function]
    module, name = frame.module, span(frame.names)
    count = sum(x.size for _, x in getattr(module, "named_parameters", list)())
    kind = type(module).__name__
    children = list(getattr(module, "children", list)())
    if kind == "Sequential" and len({type(x) for x in children}) == 1 < len(children):
        kind = f"{len(children)} × {type(children[0]).__name__}"
    if frame.names[0].isdigit():  # a place in a Sequential says less than the class
        name, kind = f"{name}: {kind}", ""
    windows = [window(x.record) for x in steps_in(frame.items) if x.record and is_closed]
    windows = [text for text in windows if text]
    # A block goes by its largest window, which a stride makes larger. A whole network has none.
    is_block = 0 < len(windows) <= _MAX_WINDOWS and (frame.depth > 1 or not children)
    size = max(windows, key=_integers_in) if is_block else ""
    return [text for text in (name, kind, size, counted(count, "param") if count else "") if text]


def _integers_in(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _subscript(entry: Any) -> str:
    if not isinstance(entry, slice):
        return "..." if entry is ... else str(entry)
    parts = ["" if part is None else str(part) for part in (entry.start, entry.stop, entry.step)]
    return ":".join(parts if parts[2] else parts[:2])


def shape_text(value: Any) -> str:
    if len(value.shape) == 1:
        return f"({value.shape[0]},)"
    return "×".join(map(str, value.shape)) or "scalar"


def is_tiny(values: Statistics) -> bool:
    """Whether all the numbers of an array fit on a wire."""
    shape = values.shape
    fits = len(shape) <= 2 and max(shape, default=1) <= (4 if len(shape) == 1 else 3)
    return (fits or values.size == 1) and values.array is not None


def rows(values: Statistics, digits: int = 3) -> list[list[str]]:
    """The numbers of an array, with all axes but the last merged."""
    assert values.array is not None
    matrix = values.array.reshape(-1, *values.shape[-1:] or [1])
    return [[number(_plain(x), digits) for x in row] for row in matrix]


def contents(first: Statistics | None, last: Statistics | None) -> list[str]:
    """Lines with the numbers, or the size of the numbers, in an array or in a repeat of arrays."""
    if first is None or last is None or first.array is None or last.array is None:
        return []
    if first.size == last.size == 1:
        return [span([rows(x)[0][0] for x in (first, last)])]
    if is_tiny(first) and first is last:
        return [f"[{', '.join(row)}]" for row in rows(first)]
    if first.dtype.kind == "b":
        return [span([f"{x.mean:.0%}" for x in (first, last)]) + " true"]
    if first.dtype.kind in "iu":
        return [f"{min(first.low, last.low):.0f} to {max(first.high, last.high):.0f}"]
    if count := max(first.nans, last.nans):
        return [f"{count:,} of them NaN"]
    if count := max(first.infinities, last.infinities):
        return [f"{count:,} of them ∞"]
    if first.low == first.high == last.low == last.high and first.dtype.kind != "c":
        return [f"all {number(first.low, 2)}"]
    sizes = first.rms, last.rms
    return ["rms " + span([number(x, 1 if x < 1e-2 and first is not last else 2) for x in sizes])]


def in_one_line(values: Statistics) -> str:
    """Such as `3`, `[1, 2; 3, 4]` or `4×8, rms 0.3`."""
    if is_tiny(values) and values.size > 1:
        return f"[{'; '.join(map(', '.join, rows(values)))}]"
    return ", ".join([shape_text(values)] * (not is_tiny(values)) + contents(values, values))


def account(values: Statistics) -> str:
    """More about an array: its dtype, shape, mean, spread and range."""
    text = f"{values.dtype} {shape_text(values)}"
    if values.array is None:
        return text
    if values.size == 1:
        return f"{text} {values.array.ravel()[0]!s}"
    if values.dtype.kind == "c":
        text += ", in modulus"
    if values.low == values.high and not values.nans + values.infinities:
        return f"{text}, all {number(values.low)}"
    facts = {"mean": values.mean, "std": values.std, "min": values.low, "max": values.high}
    odd = {"NaN": values.nans, "∞": values.infinities}
    parts = [f"{word} {number(fact)}" for word, fact in facts.items()]
    return ", ".join([text, *parts, *(f"{n:,} of them {word}" for word, n in odd.items() if n)])


def is_wide(character: str) -> bool:
    """Whether it fills a square, as Hangul and Chinese characters do."""
    return unicodedata.east_asian_width(character) in ("W", "F")


@functools.lru_cache(maxsize=4096)
def width_of(text: str) -> float:
    """In ems, in DejaVu Sans, the widest of the usual fonts. It must not depend on the machine."""
    return sum(
        1.0 if is_wide(c) or c in "…mwMW@%"
        else 0.84 if c in "×−+=<>^"
        else 0.35 if c in " .,:[]()/fijlrt"
        else 0.63
        for c in text
    )  # fmt: skip
