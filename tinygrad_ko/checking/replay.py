"""What must be known of a user's function to call it many times: its generators and its names."""

from __future__ import annotations

import gc
import inspect
import random
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.core.origin import ENGINE_FOLDER
from tinygrad_ko.core.tensor import Tensor

#: The search for random generators looks at this many objects, the nearest first.
_MAX_VISITS = 5_000


def generators_of(*roots: Any) -> list[Any]:
    """The global random generators, and those in the closures, globals and fields of `roots`."""
    found: list[Any] = [np.random, random]
    queue, seen = list(roots), set(map(id, roots))
    for item in queue:
        numpy = isinstance(item, np.random.BitGenerator | np.random.RandomState)
        if numpy or type(item) is random.Random:
            found.append(item)
        elif len(queue) < _MAX_VISITS:
            for other in _referents(item)[:_MAX_VISITS]:
                if id(other) not in seen and not isinstance(other, _OPAQUE):
                    seen.add(id(other))
                    queue.append(other)
    return found


_OPAQUE = (ModuleType, Tensor, np.ndarray, str, int, float, CodeType)


def _referents(item: Any) -> list[Any]:
    if isinstance(item, type):
        return [x for x in vars(item).values() if isinstance(x, FunctionType)]
    if not isinstance(item, FunctionType):
        return gc.get_referents(item)
    own = not item.__code__.co_filename.startswith(ENGINE_FOLDER)
    named = map(item.__globals__.get, _names_in(item.__code__) if own else ())
    return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]


def _names_in(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def argument_names(function: Any, count: int) -> list[str]:
    """What `function` calls its first `count` positional arguments."""
    try:
        declared = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        declared = inspect.Signature().parameters.values()
    names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    spare = ["x"] if count == 1 else [f"x{index}" for index in range(len(names), count)]
    return (names + spare)[:count]


def named_leaves(
    function: Any, args: Sequence[Any]
) -> tuple[list[str], list[Any], trees.Structure]:
    """The leaves of nested `args`, their names, such as `params['w']`, and the nesting."""
    leaves, structure = trees.flatten(tuple(args))
    branches = zip(argument_names(function, len(args)), structure.children, strict=True)
    return [path for name, tree in branches for path in tree.paths(name)], leaves, structure
