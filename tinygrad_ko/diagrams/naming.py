"""The names that the user's program has for Tensors and arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tinygrad_ko.core.node import Released
from tinygrad_ko.core.tensor import Tensor, wrap
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.diagrams.steps import Call
from tinygrad_ko.program.ir import Var, renamed

Named = tuple[str, Any]
Namespaces = list[dict[str, Any]]

_MAX_ITEMS = 1000  # a longer list is a data set, not a list of weights
_MAX_NESTING = 2


def is_module(candidate: Any) -> bool:
    """Whether `candidate` is a network or a layer. The engine knows them by their methods."""
    return hasattr(type(candidate), "named_parameters")


def title_of(target: Any) -> str:
    """What to call the whole of a drawing."""
    title = type(target).__name__ if is_module(target) else getattr(target, "__name__", "")
    return title if str(title).isidentifier() else "graph"


def name(recorder: Recorder, namespaces: Namespaces) -> list[Named]:
    """Name variables after the models' attributes and after what `namespaces` hold."""
    equations = recorder.equations
    scopes = {var: x.origin and x.origin.scope for x in equations for var in x.results}
    outermost = {scope: scope.chain()[0] for scope in dict.fromkeys(scopes.values()) if scope}
    models = {id(x.module): x.module for x in outermost.values() if type(x) is not Call}
    named = _all_variables([*({"model": model} for model in models.values()), *namespaces])
    for word, value in named:
        if type(value) is not np.ndarray and not isinstance(value, Tensor):
            continue
        var = recorder.find(value if isinstance(value, Tensor) else wrap(value))
        if var is None or recorder.name_of(var):
            continue
        # Inside modules, `x = layer(x)` would call every value x; and `h` is better than `hs[9]`.
        scope = scopes.get(var)
        in_module = scope and type(outermost[scope]) is not Call
        is_vague = word.endswith("]") or (in_module and var not in equations[-1].results)
        if var not in scopes or not is_vague:
            recorder.names[var] = word
    return named


def name_copies(recorder: Recorder, named: list[Named]) -> None:
    """A graph holds copies of the user's ndarrays, and does not say which of them are data."""
    arrays: dict[Any, list[Named]] = {}
    for word, value in named:
        if isinstance(value, np.ndarray):
            arrays.setdefault((value.shape, value.dtype.kind), []).append((word, value))
    first_copies: dict[int, Var] = {}
    same: dict[Var, Var] = {}
    for equation in recorder.equations:
        for position, var in enumerate(equation.variables):
            if var in recorder.nodes and recorder.nodes[var].requires_grad:
                continue
            value = recorder.values[var]
            if not recorder.name_of(var) and not isinstance(value, Released):
                alike = arrays.get((var.shape, var.dtype.kind), ())
                equal = [pair for pair in alike if np.array_equal(pair[1], value)]
                if len(equal) == 1:
                    recorder.names[var] = equal[0][0]
                    same[var] = first_copies.setdefault(id(equal[0][1]), var)
            if var.shape and (recorder.name_of(var) or position == 0 or var.dtype.kind == "i"):
                recorder.data.add(var)
    recorder.equations = renamed(recorder.equations, same) if same else recorder.equations


def _all_variables(namespaces: Iterable[Mapping[str, Any]]) -> list[Named]:
    """The Tensors and arrays that `namespaces` reach. Of two names, the better is first."""
    searched: set[int] = set()
    distinct = {id(namespace): namespace for namespace in namespaces}
    return [pair for namespace in distinct.values() for pair in _variables(namespace, searched)]


def _variables(namespace: Mapping[str, Any], searched: set[int]) -> list[Named]:
    public = [(name, value) for name, value in list(namespace.items()) if name[:1] != "_"]
    direct = [(name, value) for name, value in public if isinstance(value, Tensor | np.ndarray)]
    known = {id(value) for _, value in direct}
    preferred: list[Named] = []
    for name, value in public:
        members = list(_members(name, value, _MAX_NESTING, searched))
        # `params = [W, b]` should not rename W, but `for w in weights` should not name the last w.
        if is_module(value) or any(id(member) not in known for _, member in members):
            preferred += members
    return preferred + direct


def _members(name: str, holder: Any, nesting: int, searched: set[int]) -> Iterator[Named]:
    entries: Iterable[Named]
    if id(holder) in searched:
        return
    if is_module(holder):
        searched.add(id(holder))
        entries = itertools.chain(
            holder.named_parameters(), getattr(holder, "named_buffers", list)()
        )
    elif isinstance(holder, dict) and len(holder) <= _MAX_ITEMS:
        entries = ((key if type(key) is str else f"{name}[{key}]", x) for key, x in holder.items())
    elif isinstance(holder, list | tuple) and len(holder) <= _MAX_ITEMS:
        entries = ((f"{name}[{index}]", item) for index, item in enumerate(holder))
    elif name == "self":
        entries = getattr(holder, "__dict__", {}).items()
    else:
        return
    for key, item in entries:
        if isinstance(item, Tensor | np.ndarray):
            yield key, item
        elif nesting > 1:
            yield from _members(key, item, nesting - 1, searched)
