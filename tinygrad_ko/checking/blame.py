"""Following one NaN or infinity back through the ops that passed it on."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko.checking.report import Details, position, whereabouts
from tinygrad_ko.core.node import Node
from tinygrad_ko.core.op import Family
from tinygrad_ko.core.types import Array

#: Stands in for a bad number, and lies inside the domain of nearly every function.
_HARMLESS = 0.5


def is_finite(array: Any) -> bool:
    """Whether `array` holds neither NaN nor an infinity."""
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


@dataclass(eq=False)
class NonFinite:
    """A result that is not finite everywhere."""

    node: Node
    parents: list[NonFinite | None]  # for each input that is not finite either
    rule_of: Node | None  # the forward node, if this is part of its gradient

    def __post_init__(self) -> None:
        # The backward pass may release the forward node before the error is raised.
        self.args = list((self.rule_of or self.node).args)


class BadElement(NamedTuple):
    """An element that is not finite. `given` is the input and element that already were not."""

    bad_result: NonFinite
    element: int
    given: tuple[int, int] | None = None

    def explain(self) -> tuple[str, Details]:
        """A headline, and the lines under it."""
        made, backward = self.bad_result.node, self.bad_result.rule_of is not None
        node = self.bad_result.rule_of or made
        assert node.op is not None
        number = _spelled(made.value.flat[self.element])
        headline = f"{node.op.name} made {number} in the {'back' if backward else 'for'}ward pass."
        count = int(np.count_nonzero(~np.isfinite(made.value)))
        shape = made.value.shape
        place = f"{number} at {list(position(self.element, shape))}" if shape else number
        details = [("gradient" if backward else "result", f"{place}{_share(count, shape)}")]
        for index, arg in enumerate(map(np.asarray, self.bad_result.args)):
            label = f"input {index}" if len(node.inputs) > 1 else "input"
            name = getattr(node.inputs[index], "name", None)
            text = _summary(arg)
            if self.given and self.given[0] == index and not backward:
                bad = _spelled(arg.flat[self.given[1]])
                text = f"{bad} at {list(position(self.given[1], arg.shape))}, {text}"
                if bad == number:
                    headline = f"{node.op.name} was given {bad} in {name or f'its {label}'}."
            elif arg.shape and _lines_up(node, arg.shape, shape):
                text = f"{np.broadcast_to(arg, shape).flat[self.element]:.6g} there, {text}"
            details.append((label, f"{name}: {text}" if name else text))
        return headline, (*whereabouts(node), *details)


def _lines_up(node: Node, shape: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether an input's elements correspond to those of the bad array."""
    if node.op is not None and node.op.family is Family.ELEMENTWISE:
        return bool(result == node.value.shape)
    return shape == result == node.value.shape and len(node.args) == 1


def _spelled(number: Any) -> str:
    return "NaN" if np.isnan(number) else str(np.asarray(number).item() * 1.0)


def _share(count: int, shape: tuple[int, ...]) -> str:
    return f"; not finite in {count:,} of {math.prod(shape):,} elements" if shape else ""


def _summary(array: Array) -> str:
    if not array.shape:
        return f"{array.item():.6g}"
    known, what = array[~np.isnan(array)], "of size " * (array.dtype.kind == "c")
    known = (abs(known) if what else known).astype(float)
    extent = f", {what}from {known.min():.6g} to {known.max():.6g}" if known.size else ""
    return f"in {array.dtype} of shape {array.shape}{extent}"


def source_of_element(bad_result: NonFinite, element: int, strict: bool) -> BadElement | None:
    """Where a bad element was made. None for an infinity from the user, unless `strict`."""
    start = first_nan = BadElement(bad_result, element)
    while True:
        given = _bad_input(bad_result.node, element)
        here = BadElement(bad_result, element, given)
        if given is None:
            return here
        if np.isnan(bad_result.node.value.flat[element]):
            first_nan = here
        parent = bad_result.parents[given[0]]
        if parent is None:
            break
        bad_result, element = parent, given[1]
    if first_nan is not start:  # it came in as NaN, or as an infinity that some op turned into one
        return first_nan
    if not strict and start.bad_result.rule_of is None:
        return None
    is_mask = np.asarray(bad_result.node.args[given[0]]).flat[given[1]] < 0
    return start if is_mask else here


def _bad_input(node: Node, element: int) -> tuple[int, int] | None:
    """The input, and its element, that spoils an element of `node`; None if the op itself does."""
    args = [np.asarray(arg) for arg in node.args]
    bad = {i: np.flatnonzero(~np.isfinite(x)) for i, x in enumerate(args) if not is_finite(x)}
    if not bad or node.op is None:
        return None
    kernel, clean = node.op.kernel, list(node.args)
    for index in bad:
        clean[index] = np.where(np.isfinite(args[index]), args[index], _HARMLESS)

    def spoils(index: int, elements: Array) -> bool:
        trial = clean[index].copy()
        trial.flat[elements] = args[index].flat[elements]
        try:
            result = kernel(*clean[:index], trial, *clean[index + 1 :], **node.params)
        except Exception:  # an op may refuse the stand-in
            return elements.size > 0
        return not np.isfinite(np.asarray(node.pick(result)).flat[element])

    if spoils(next(iter(bad)), np.arange(0)):
        return None
    for index, elements in bad.items():
        if spoils(index, elements):
            while elements.size > 1:
                left, right = np.array_split(elements, 2)
                elements = left if spoils(index, left) else right
            return index, int(elements[0])
    index = next(iter(bad))  # only together, as in maximum(-inf, -inf)
    return index, int(bad[index][0])
