"""Ops, numbers and arrays in a few characters."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_ko.core.node import Node, Released
from tinygrad_ko.core.types import Array

MAX_NAME = 80
_SYMBOLS = {
    "add": "+", "multiply": "×", "chain": "×", "chain_either": "×", "matmul": "@", "contract": "@",
    "subtract": "−", "divide": "/", "power": "^", "less": "<", "less_equal": "≤", "greater": ">",
    "greater_equal": "≥", "equal": "=", "not_equal": "≠",
}  # fmt: skip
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
    hidden = ("Cc", "Cs", "Cn", "Zl", "Zp")
    return "".join(
        ascii(c)[1:-1] if c != "\n" and unicodedata.category(c) in hidden else c for c in text
    )


def number(value: Any, digits: int = 3) -> str:
    """Such as `−0.25`, `1200` or `3e-7`."""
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


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def span(texts: Sequence[str]) -> str:
    """What the first and the last of a repeat are called."""
    return texts[0] if len(set(texts)) == 1 else f"{texts[0]} … {texts[-1]}"


def formula(node: Node) -> str:
    """An op with its plain numbers, such as `+`, `× 2`, `1 − x` or `[:, 0]`."""
    assert node.op is not None
    name, symbol = node.op.name, _SYMBOLS.get(node.op.name)
    terms = ["x" if isinstance(x, np.ndarray | Released) else number(float(x)) for x in node.args]
    if name == "index" and "key" in node.params:
        return f"[{', '.join(map(_subscript, node.params['key']))}]"
    if symbol is None or len(terms) != 2:
        name = _SHORT.get(name, name)
        return name if set(terms) == {"x"} else f"{name}({', '.join(terms)})"
    left, right = terms
    if symbol not in _ORDERED:
        return " ".join([symbol, *(term for term in terms if term != "x")])
    if (symbol, right) == ("^", "2"):
        return "x²"
    return f"a {symbol} b" if left == right else f"{left} {symbol} {right}"


def _subscript(entry: Any) -> str:
    if not isinstance(entry, slice):
        return "..." if entry is ... else str(entry)
    parts = ["" if part is None else str(part) for part in (entry.start, entry.stop, entry.step)]
    return ":".join(parts if parts[2] else parts[:2])


def shape_text(value: Any) -> str:
    if len(value.shape) == 1:
        return f"({value.shape[0]},)"
    return "×".join(map(str, value.shape)) or "scalar"


def is_tiny(value: Any) -> bool:
    """Whether all the numbers of `value` fit on a wire."""
    shape = value.shape
    fits = len(shape) <= 2 and max(shape, default=1) <= (4 if len(shape) == 1 else 3)
    return (fits or math.prod(shape) == 1) and 0 not in shape and not isinstance(value, Released)


def rms(array: Array) -> float:
    """The root mean square, without overflow or underflow of the squares."""
    values = np.abs(np.asarray(array, np.float64))
    peak = float(values.max(initial=0))
    return peak * math.sqrt(np.mean((values / peak) ** 2)) if 0 < peak < math.inf else peak


def contents(first: Any, last: Any) -> list[str]:
    """Lines with the numbers, or the size of the numbers, in an array or in a repeat of arrays."""
    if any(x is None or isinstance(x, Released) or 0 in x.shape for x in (first, last)):
        return []
    if first.size == last.size == 1:
        return [span([number(float(x.item())) for x in (first, last)])]
    if is_tiny(first) and first is last:
        return [f"[{', '.join(map(number, row))}]" for row in np.atleast_2d(first).astype(float)]
    if first.dtype.kind == "b":
        return [span([f"{x.mean():.0%}" for x in (first, last)]) + " true"]
    if first.dtype.kind != "f":
        return [f"{min(first.min(), last.min())} to {max(first.max(), last.max())}"]
    for word, test in (("NaN", np.isnan), ("∞", np.isinf)):
        if count := max(np.count_nonzero(test(x)) for x in (first, last)):
            return [f"{count:,} of them {word}"]
    if first.min() == first.max() == last.min() == last.max():
        return [f"all {number(float(first.flat[0]), 2)}"]
    sizes = rms(first), rms(last)
    return ["rms " + span([number(x, 1 if x < 1e-2 and first is not last else 2) for x in sizes])]


def statistics(value: Any) -> str:
    """A longer account of an array, for a tooltip."""
    text = f"{value.dtype} {shape_text(value)}"
    if isinstance(value, Released) or value.size == 0:
        return text
    array = np.asarray(value, np.float64)
    if array.size == 1:
        return f"{text} {array.item()!r}"
    with np.errstate(all="ignore"):
        facts = {"mean": array.mean(), "std": array.std(), "min": array.min(), "max": array.max()}
    return ", ".join([text, *(f"{word} {number(fact)}" for word, fact in facts.items())])


def is_wide(character: str) -> bool:
    """Whether it fills a square, as Hangul and Chinese characters do."""
    return unicodedata.east_asian_width(character) in ("W", "F")


def width_of(text: str) -> float:
    """In ems, in DejaVu Sans, the widest of the usual fonts. It must not depend on the machine."""
    return sum(
        1.0 if is_wide(c) or c in "…mwMW@%"
        else 0.84 if c in "×−+=<>^"
        else 0.35 if c in " .,:[]()/fijlrt"
        else 0.63
        for c in text
    )  # fmt: skip
