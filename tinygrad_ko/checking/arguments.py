"""The arguments of a user's function: their names, and the kinds of number that they hold."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.core.dtypes import is_numeric


def positional_parameters(function: Any) -> list[inspect.Parameter]:
    """The parameters that `function` takes by position, with `*args` last if it has that."""
    try:
        declared = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    return [p for p in declared if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]


def argument_names(function: Any, count: int) -> list[str]:
    """What `function` calls its first `count` positional arguments."""
    declared = positional_parameters(getattr(function, "forward", function))
    names = [p.name for p in declared if p.kind != p.VAR_POSITIONAL]
    spare = ["x"] if count == 1 else [f"x{index}" for index in range(len(names), count)]
    return (names + spare)[:count]


def named_leaves(
    function: Any, args: Sequence[Any]
) -> tuple[list[str], list[Any], trees.Structure]:
    """The leaves of nested `args`, their names, such as `params['w']`, and the nesting."""
    leaves, structure = trees.flatten(tuple(args))
    branches = zip(argument_names(function, len(args)), structure.children, strict=True)
    return [path for name, tree in branches for path in tree.paths(name)], leaves, structure


def number_kind(value: Any) -> str:
    """NumPy's letter for the kind of number in `value`, or an empty string if it holds none."""
    if not is_numeric(value):
        return ""
    kind = str((value if hasattr(value, "dtype") else np.asarray(value)).dtype.kind)
    return "f" if kind == "V" else kind  # bfloat16


def is_inexact(value: Any) -> bool:
    """Whether `value` holds floats or complex numbers."""
    return number_kind(value) in ("f", "c")


def distinct(names: Iterable[str]) -> list[str]:
    """`names`, with a number added to each repetition."""
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return numbered
