"""The computation as diagrams see it: `Step`s, which are nested in `Frame`s."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import Scope


class Kind(Enum):
    """What a box stands for. The value is its word in the legend."""

    INPUT = "input"
    PARAMETER = "parameter"
    CONSTANT = "constant"
    OP = "op"
    MODULE = "module"
    SUMMARY = "summary"
    RESULT = "result"  # a value that leaves a module or a summary: a wire without a box
    JOIN = "join"  # where a repeat takes a value from outside at first, and later its own
    OUTPUT = "output"


#: The `index` of inputs, parameters and constants, which have no place in the order of execution.
LEAF = -1


@dataclass(slots=True, eq=False)
class Step:
    """One value and what made it."""

    kind: Kind
    value: Any  # an array, `Released`, or None if unknown
    node: Node | None = None  # has the op, its parameters and its source line
    index: int = LEAF
    inputs: Sequence[Step] = ()
    name: str | None = None
    scope: Scope | None = None  # of a module, or of a library function, whose name is its `module`
    grad: Any = None
    backward: bool = False  # computed by a gradient rule
    blamed: bool = False
    fusion: Any = None  # its entry in what `jit` explains
    closed: Frame | None = None  # what a module or a summary hides
    repeats: Sequence[Step] = ()  # the later steps that this one stands for
    loops: Sequence[Step] = ()  # what a join takes from earlier rounds
    merged: Step | None = None  # the step that stands for this one

    @property
    def shown(self) -> Step:
        """The step that is drawn in this one's place."""
        step = self
        while step.merged is not None:
            step = step.merged
        return step

    def sources(self) -> list[Step]:
        """The drawn steps that feed this one, each once."""
        return list(dict.fromkeys(source.shown for source in self.inputs))

    def absorb(self, others: Iterable[Step]) -> None:
        """Stand for `others` too."""
        repeats = list(self.repeats)
        for other in others:
            other.merged = self
            repeats.append(other)
            repeats += other.repeats
        self.repeats = repeats


@dataclass(slots=True, eq=False)
class Frame:
    """Consecutive steps: a call of a module or library function, a repeat, or the whole."""

    items: list[Step | Frame]
    scope: Scope | None = None
    names: list[str] = field(default_factory=list)  # of the module, and of those it stands for
    times: int = 1

    @property
    def function(self) -> str | None:
        """The name of the library function, if this is a call of one."""
        return self.scope.module if self.scope and type(self.scope.module) is str else None


def steps_in(items: Iterable[Step | Frame]) -> list[Step]:
    """The steps in `items` at any depth, in order."""
    steps = []
    for item in items:
        if isinstance(item, Step):
            steps.append(item)
        else:
            steps += steps_in(item.items)
    return steps


def frames_in(items: Iterable[Step | Frame]) -> Iterator[Frame]:
    """The frames in `items` at any depth, outer ones first."""
    for item in items:
        if isinstance(item, Frame):
            yield item
            yield from frames_in(item.items)


def leaves_of(steps: Iterable[Step]) -> list[Step]:
    """The drawn inputs, parameters and constants that `steps` use, in order of first use."""
    used = (source.shown for step in steps for source in step.inputs if source.index == LEAF)
    return list(dict.fromkeys(used))


@dataclass(slots=True)
class Trace:
    """A captured computation."""

    ops: list[Step]
    outputs: list[tuple[str, Step]]
    notes: list[str] = field(default_factory=list)
