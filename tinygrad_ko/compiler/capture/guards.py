"""Conditions on Python's state, which are tested before each compiled call.

Each also knows how to make itself true again, which takes back what a trial run did to Python.
"""

from __future__ import annotations

import functools
import gc
import operator
import pickle
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.compiler.capture.places import CellAsMapping, Place
from tinygrad_ko.compiler.capture.purity import ATOMS
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import set_state_of, state_of
from tinygrad_ko.program.ir import Program, Var

Undo = Callable[[], object]


class Condition(NamedTuple):
    expression: str
    subject: str  # in the user's terms
    undo: Undo | None = None
    place: Place | None = None


def same_atom(a: Any, b: Any) -> bool:
    """Unlike `==`, this tells 0.0 from -0.0 and 1 from True, and takes NaN for NaN."""
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(
            x is y or same_atom(x, y) for x, y in zip(a, b, strict=True)
        )
    if type(a) is slice:
        return same_atom((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if isinstance(a, np.generic):
        return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())
    return isinstance(a, ATOMS) and repr(a) == repr(b) and (a == b or a != a)


def is_atom(value: Any) -> bool:
    """Whether `value` never changes. An instance of a subclass might, by its attributes."""
    return type(value) in ATOMS or issubclass(type(value), np.number | np.bool_ | np.dtype)


def same_array(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.size < 4096 or a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return np.ndarray.tobytes(a) == np.ndarray.tobytes(b)
    bits = f"u{a.itemsize}"
    return bool((np.asarray(a).view(bits) == np.asarray(b).view(bits)).all())


def same_value(a: Any, b: Any) -> bool:
    """Whether two static parameters or results are alike, though perhaps made twice."""
    if a is b:
        return True
    if type(a) is type(b) is Program:
        return a.is_like(b)
    if type(a) is type(b) is Var:
        return a == b
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return same_array(a, b)
    if type(a) is type(b) and isinstance(a, dict):
        return list(a) == list(b) and all(same_value(a[key], b[key]) for key in a)
    if type(a) is type(b) and isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    return not isinstance(a, Tensor) and same_atom(a, b)


def same_items(items: Any, before: tuple[Any, ...]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def role_of(node: Node | None) -> tuple[Any, ...]:
    """All that a trace depends on in a Tensor's node."""
    if node is None or not node.requires_grad:
        return ()
    return (node.op is None, *(node.hooks or ()))


def refill(container: Any, items: Any) -> None:
    """Give a dict, list, set, deque or buffer its earlier `items` back."""
    if isinstance(container, dict):
        trees.set_members(container, items)
    elif hasattr(container, "clear"):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
    else:
        container[:] = items


class Guards:
    """Conditions, as Python source over `namespace`, that held when they were added."""

    def __init__(self) -> None:
        self.conditions: list[Condition] = []
        self.namespace: dict[str, Any] = {
            "same_atom": same_atom, "same_array": same_array, "same_items": same_items,
            "role_of": role_of,
        }  # fmt: skip
        self.tensors: dict[Tensor, None] = {}
        self.arrays: list[Array] = []
        #: Whether the function may ask if two arrays or Tensors are one and the same.
        self.compares_identity = False
        self.has_caches = False
        #: The Tensors that are keys of a dict or members of a set, which go by identity too.
        self.keys: set[Tensor] = set()
        #: By the id of the stand-in that has their place for a while.
        self.originals: dict[int, Any] = {}
        self._generators: list[tuple[Any, Any, str]] = []
        self.note_generator(np.random, "np.random")
        self.note_generator(random, "the random module")

    def name(self, value: Any) -> str:
        """An identifier under which generated source finds `value`."""
        name = f"o{id(value):x}"
        self.namespace[name] = value
        return name

    def original(self, value: Any) -> Any:
        """What `value` stands in for, or else `value`."""
        return self.originals.get(id(value), value)

    def source_of(self, place: Place) -> str:
        """An expression for what `place` holds."""
        if type(place.container) is CellAsMapping:
            return f"{self.name(place.container.cell)}.cell_contents"
        key = repr(place.key) if type(place.key) in (str, int) else self.name(place.key)
        return f"{self.name(place.container)}[{key}]"

    def require(self, expression: str, subject: str, undo: Undo | None = None) -> None:
        self.conditions.append(Condition(expression, subject, undo))

    def keep_value(
        self, source: str, value: Any, subject: str, undo: Undo | None, place: Place | None = None
    ) -> None:
        """Require that the expression `source` stays `value`, or an atom just like it."""
        test = f"{source} is {self.name(value)}"
        if type(value) is tuple or (is_atom(value) and type(value) not in (bool, type(None))):
            test = f"({test} or same_atom({source}, {self.name(value)}))"
        self.conditions.append(Condition(test, subject, undo, place))

    def keep_entry(self, place: Place, value: Any, subject: str) -> None:
        """`keep_value`, for a `value` that could become an input if it keeps changing."""
        undo = functools.partial(operator.setitem, *place, value)
        self.keep_value(self.source_of(place), value, subject, undo, place)

    def keep_absent(self, mapping: Any, key: str, subject: str) -> None:
        undo = functools.partial(mapping.pop, key, None)
        self.require(f"{key!r} not in {self.name(mapping)}", subject, undo)

    def keep_keys(self, mapping: Any, keys: Collection[Any], subject: str, undo: Undo) -> None:
        """Require the same keys, in the same order."""
        name = self.name(mapping)
        if all(type(key) is str for key in keys):
            test = f"[*{name}] == {self.name(list(keys))}" if keys else f"not {name}"
        else:
            test = f"same_items({name}, {self.name(tuple(keys))})"
        self.require(test, subject, undo)

    def keep_array(self, array: Array, subject: str, place: Place | None) -> None:
        self.arrays.append(array)
        copy = np.array(array)
        test = f"same_array({self.name(array)}, {self.name(copy)})"
        undo = functools.partial(np.copyto, np.asarray(array), copy)
        self.conditions.append(Condition(test, subject, undo, place))

    def keep_role(self, tensor: Tensor, subject: str) -> None:
        """Require that `tensor` keeps its `requires_grad` and its hooks."""
        self.tensors[tensor] = None
        before = tensor._node
        node, role = f"{self.name(tensor)}._node", role_of(before)
        test = f"role_of({node}) == {self.name(role)}"
        if len(role) < 2:
            unhooked = f" and not {node}.hooks" if role else ""
            test = f"({node} is {self.name(before)}{unhooked} or {test})"

        def undo() -> None:
            tensor._node = before
            if before is not None and before.hooks:
                before.hooks[:] = role[1:]

        self.require(test, f"{subject}.requires_grad", undo)

    def keep_cached(self, function: Any, subject: str) -> list[Any]:
        """Require that an `lru_cache` keeps the results that it holds, and give them."""
        results, self.has_caches = _cached_results(function), True
        self.name(results)  # alive, so that their ids are not used again
        now = f"map(id, {self.name(_cached_results)}({self.name(function)}))"
        self.require(f"{self.name(set(map(id, results)))}.issubset({now})", subject)
        return results

    def keep_dtypes(self, but: Collection[Tensor]) -> None:
        """Add conditions for the Tensors of which the function saw at most the dtype."""
        for tensor in self.tensors:
            if tensor not in but:
                test = f"{self.name(tensor)}._array.dtype == {self.name(tensor.dtype)}"
                self.require(test, "a Tensor's dtype")

    def note_generator(self, generator: Any, subject: str) -> None:
        """Compiled code needs no condition on a generator, as it is refused if it draws from it."""
        self._generators.append((generator, state_of(generator), subject))

    def generator_used(self) -> str | None:
        """The name of a generator of random numbers that has been drawn from since."""
        for generator, state, subject in self._generators:
            if pickle.dumps(state_of(generator)) != pickle.dumps(state):  # states hold arrays
                return subject
        return None

    def broken(self) -> list[Condition]:
        """The conditions that no longer hold."""
        everything = " and ".join(f"({condition.expression})" for condition in self.conditions)
        if _holds(eval(f"lambda: {everything or True}", self.namespace)):  # quicker to compile
            return []
        source = "".join(f"lambda: {condition.expression},\n" for condition in self.conditions)
        tests = eval(f"[{source}]", self.namespace)
        return [c for c, test in zip(self.conditions, tests, strict=True) if not _holds(test)]

    def undo(self) -> None:
        """Put Python's state back as it was."""
        for condition in reversed(self.broken()):
            if condition.undo is not None:
                with suppress(LookupError, ValueError):  # its container is put back as a whole
                    condition.undo()
        for generator, state, _ in self._generators:
            set_state_of(generator, state)


def _holds(test: Callable[[], object]) -> bool:
    try:
        return bool(test())
    except (LookupError, AttributeError, ValueError):
        return False


def _cached_results(function: Any) -> list[Any]:
    """A cache without a limit keeps its results in a dict; one with a limit refers to each."""
    own = {id(vars(function)), id(type(function)), id(function.__wrapped__)}
    held = [x for x in gc.get_referents(function) if id(x) not in own]
    cache = [x for x in held if type(x) is dict][-1]
    if function.cache_parameters()["maxsize"] is None:
        return list(cache.values())
    return [x for x in held if x is not cache]
