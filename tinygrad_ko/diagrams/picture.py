"""Everything that a diagram says, in no particular format: boxes, their wires, and groups."""

from __future__ import annotations

from dataclasses import dataclass, field

from tinygrad_ko.core.node import Node
from tinygrad_ko.diagrams.steps import Frame, Kind, Step


@dataclass(eq=False)
class Group:
    """An outline around boxes: an open module, or a repeat."""

    frame: Frame
    title: str
    detail: str = ""
    parameters: dict[Node | None, str] = field(default_factory=dict)  # as the module names them
    cells: list[str] = field(default_factory=list)  # a colour for the gradient of each round

    @property
    def repeated(self) -> bool:
        return bool(self.frame.rounds)


Groups = tuple[Group, ...]


def common(first: Groups, second: Groups) -> Groups:
    """The groups that hold both of two boxes."""
    return tuple(a for a, b in zip(first, second, strict=False) if a is b)


class Blank(str):
    """A line of text that is not shown yet. It keeps its room, so that nothing moves later."""


@dataclass(eq=False)
class Box:
    """A box and the wire that leaves it, with lines of text above and below the wire."""

    step: Step
    kind: Kind
    title: str
    fill: str
    groups: Groups = ()
    details: list[str] = field(default_factory=list)
    above: list[str] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    shape: str = ""  # the line of `above` that gives the shape, if there is one
    tooltip: str = ""
    name: str = ""  # of the value
    inputs: list[Box] = field(default_factory=list)
    loops: list[Box] = field(default_factory=list)
    #: For each input whose wire branches, the part of its gradient that comes from this box.
    shares: dict[Box, list[str]] = field(default_factory=dict)
    is_leaf: bool = False
    is_current: bool = False  # the backward pass has just gone through it
    number: int = 0  # its place in the picture

    @property
    def lines(self) -> list[str]:
        return [*self.title.split("\n"), *self.details] if self.title else self.details or [""]

    @property
    def texts(self) -> list[str]:
        return self.above + self.below

    @property
    def blamed(self) -> bool:
        return self.step.blamed and self.kind is not Kind.OUTPUT

    @property
    def backward(self) -> bool:
        return self.step.backward

    @property
    def maker(self) -> Box:
        """The box that this one's wire leaves."""
        return self.inputs[0] if self.kind is Kind.RESULT else self

    def operand(self, source: Box) -> str:
        """`a` or `b`, where the title speaks of its inputs by those letters."""
        lettered = self.kind is Kind.OP and self.title[::4] == "ab" and len(self.inputs) == 2
        return "ab"[self.inputs.index(source)] if lettered else ""


@dataclass
class Caption:
    """What happens in one step of a pass: a heading, and a table or sentences below it."""

    heading: str
    rows: list[list[str]] = field(default_factory=list)  # the first has the columns' titles
    remarks: list[str] = field(default_factory=list)


@dataclass
class Picture:
    """Boxes, each after those that feed it, and what is written around them."""

    boxes: list[Box]
    notes: list[str]
    scale: list[tuple[str, str]]  # the key to the colours of gradients
    caption: Caption | None = None
    has_legend: bool = True

    def groups(self) -> list[Group]:
        """Each group once, outer ones first."""
        return list(dict.fromkeys(group for box in self.boxes for group in box.groups))

    def users(self) -> dict[Box, list[Box]]:
        """For each box, those that its wire leads to."""
        users: dict[Box, list[Box]] = {box: [] for box in self.boxes}
        for box in self.boxes:
            for source in dict.fromkeys(box.inputs + box.loops):
                users[source].append(box)
        return users
