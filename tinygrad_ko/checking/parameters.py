"""Finding the parameters of a hand-written layer, and where it leaves their gradients."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_ko.checking.searching import Slot, slots_of
from tinygrad_ko.core.tensor import Tensor, needs_grad
from tinygrad_ko.core.types import Array

_GRADIENT_NAMES = ("d{}", "d_{}", "grad_{}", "{}_grad")
#: An array with such a name must have a gradient. Any other may be a constant.
_PARAMETER_NAME = re.compile(r"([WwUVb]|W[a-z]{1,2}|gamma|beta|weights?|bias)(_[a-z]{1,2})?\d*")


@dataclass
class Parameter:
    """One parameter. Tied weights have several places for their gradient, which are summed."""

    name: str
    value: Any
    owner: Any
    gradients: list[Callable[[], Slot | None]]
    #: False for a mere attribute, which may turn out to be a constant or a cached value.
    is_declared: bool
    slots: list[Slot]  # every place that holds it
    is_listed: bool = False  # whether it is in `params`

    def __post_init__(self) -> None:
        self.original = self.value.copy() if isinstance(self.value, np.ndarray) else None

    def was_written(self) -> bool:
        """Whether the array has been changed in place since it was found."""
        if self.original is None:
            return False
        return not np.array_equal(self.value, self.original, equal_nan=True)

    def assign(self, value: Array) -> None:
        """Have the layer hold `value` in float64, and have views of the old array see it too."""
        is_array = isinstance(self.value, np.ndarray)
        if is_array and self.value.flags.writeable and self.value.dtype.kind == "f":
            changed = value != self.original  # so that a view does not undo a change of its base
            self.value[changed] = value[changed]
        replacement = value.copy() if is_array else value[()]
        for slot in self.slots:
            slot.assign(replacement)

    def clear_gradients(self) -> None:
        """Zero them, since a backward pass may add to them, or may not touch them at all."""
        for slot in filter(None, (find() for find in self.gradients)):
            if isinstance(slot.value, np.ndarray) and slot.value.flags.writeable:
                slot.value[...] = 0
            elif isinstance(slot.value, Tensor):
                slot.assign(Tensor(np.zeros(slot.value.shape)))
            elif _is_number(slot.value):
                slot.assign(np.zeros(np.shape(slot.value))[()])

    def gradient(self) -> Any:
        """What the backward pass has left, or None."""
        slots = filter(None, (find() for find in self.gradients))
        parts = {id(slot.value): slot.value for slot in slots if slot.value is not None}
        if not parts:
            return self.value.grad if isinstance(self.value, Tensor) else None
        return functools.reduce(operator.add, parts.values())


def parameters_of(layer: Any) -> list[Parameter]:
    """Everything in `layer` and its sublayers that may be a parameter, the outermost first."""
    layers = list(_layers_in(layer, "", set()))
    found = [x for prefix, part in layers for x in _own(part, prefix)]
    slots = [slot for _, part in layers for slot in _all_slots(part)]
    for parameter in found:
        if isinstance(parameter.value, np.ndarray):
            parameter.slots = [slot for slot in slots if slot.value is parameter.value]
    return found


def to_check(candidates: list[Parameter], with_gradient: set[str]) -> list[Parameter]:
    """The candidates that have a gradient or must have one, with one entry for each array."""
    covered = [x.value for x in candidates if x.name in with_gradient]
    distinct: list[Parameter] = []
    for parameter in candidates:
        if parameter.name not in with_gradient:
            is_alias = any(_overlap(parameter.value, value) for value in covered)
            if is_alias or not parameter.is_declared:
                continue
        shared = isinstance(parameter.value, np.ndarray | Tensor)
        first = next((x for x in distinct if shared and x.value is parameter.value), None)
        if first is None:
            distinct.append(replace(parameter, gradients=[*parameter.gradients]))
        elif parameter.owner is first.owner or not _is_part_of(parameter.owner, first.owner):
            first.gradients += parameter.gradients
    return distinct


def constants(candidates: list[Parameter], checked: list[Parameter]) -> list[str]:
    """The names of the float arrays that are neither checked nor called like a gradient."""
    return [
        x.name
        for x in candidates
        if np.ndim(x.value) > 0
        and x.value.dtype.kind == "f"
        and not re.search(r"(^|\.)d[^.]*$|grad", x.name)
        and not any(_overlap(x.value, other.value) for other in checked)
    ]


def _overlap(first: Any, second: Any) -> bool:
    are_arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return np.shares_memory(first, second) if are_arrays else first is second


def _is_part_of(part: Any, layer: Any) -> bool:
    return any(each is part for _, each in _layers_in(layer, "", set()))


def _layers_in(holder: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    is_container = isinstance(holder, list | tuple | dict)
    is_layer = not path or (hasattr(holder, "forward") and not isinstance(holder, type))
    if id(holder) in seen or not (is_container or is_layer):
        return
    seen.add(id(holder))
    prefix = f"{path}." if path and not is_container else path
    if not is_container:
        yield prefix, holder
    for slot in _items(holder):
        yield from _layers_in(slot.value, prefix + slot.name, seen)


def _items(holder: Any) -> list[Slot]:
    return slots_of(list(holder) if isinstance(holder, tuple) else holder)


def _all_slots(layer: Any) -> list[Slot]:
    slots = slots_of(layer)
    containers = [slot.value for slot in slots if isinstance(slot.value, list | dict)]
    return slots + [slot for container in containers for slot in slots_of(container)]


def _own(layer: Any, prefix: str) -> Iterator[Parameter]:
    attributes = slots_of(layer)
    params = getattr(layer, "params", None)
    if isinstance(params, list | tuple | dict):
        keys = params if isinstance(params, dict) else range(len(params))
        for key, slot in zip(keys, _items(params), strict=True):
            if _is_number(slot.value):
                name = key if isinstance(key, str) else f"params{slot.name}"
                finders = [_finder(lambda: getattr(layer, "grads", ()), [slot.name, f"['d{key}']"])]
                is_array = np.ndim(slot.value) > 0  # a number may be a setting
                yield Parameter(prefix + name, slot.value, layer, finders, is_array, [slot], True)
    for slot in attributes:
        if _is_number(slot.value):
            gradient = _finder(lambda: layer, [x.format(slot.name) for x in _GRADIENT_NAMES])
            is_named = np.ndim(slot.value) > 0 and bool(_PARAMETER_NAME.fullmatch(slot.name))
            is_declared = is_named or needs_grad(slot.value)
            yield Parameter(prefix + slot.name, slot.value, layer, [gradient], is_declared, [slot])


def _finder(holder: Callable[[], Any], names: list[str]) -> Callable[[], Slot | None]:
    """Looks up a gradient anew each time, since a backward pass may replace what holds it."""
    return lambda: next((slot for slot in _items(holder()) if slot.name in names), None)


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.dtype.kind in "fic"
    return type(value) is float
