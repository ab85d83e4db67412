"""Everything that a diagram says, in no particular format: boxes, their wires, and groups."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tinygrad_ko.core.node import Node
from tinygrad_ko.core.origin import source_of
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.diagrams import palette, wording
from tinygrad_ko.diagrams.steps import LEAF, Frame, Kind, Step, Trace, leaves_of, steps_in
from tinygrad_ko.diagrams.wording import counted, printable, span

_MAX_CELLS = 16
_MAX_NOTE = 300


@dataclass(eq=False)
class Group:
    """An outline around boxes: an open module, or a repeat."""

    title: str
    detail: str = ""
    repeated: bool = False
    parameters: dict[Node | None, str] = field(default_factory=dict)  # as the module names them
    cells: list[str] = field(default_factory=list)  # a colour for the gradient of each round


@dataclass(eq=False)
class Box:
    """A box and the wire that leaves it, with lines of text above and below the wire."""

    kind: Kind
    title: str
    fill: str
    groups: tuple[Group, ...] = ()
    details: list[str] = field(default_factory=list)
    above: list[str] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    tooltip: str = ""
    name: str = ""  # of the value
    inputs: list[Box] = field(default_factory=list)
    loops: list[Box] = field(default_factory=list)
    is_leaf: bool = False
    blamed: bool = False
    backward: bool = False

    @property
    def lines(self) -> list[str]:
        return [*self.title.split("\n"), *self.details]

    @property
    def texts(self) -> list[str]:
        return self.above + self.below

    def operand(self, source: Box) -> str:
        """`a` or `b`, where the title speaks of its inputs by those letters."""
        lettered = self.kind is Kind.OP and self.title[::4] == "ab" and len(self.inputs) == 2
        return "ab"[self.inputs.index(source)] if lettered else ""


@dataclass
class Picture:
    """Boxes, each after those that feed it, and what is written around them."""

    boxes: list[Box]
    notes: list[str]
    scale: list[tuple[str, str]]


def compose(trace: Trace, root: Frame, values: bool, heat: bool) -> Picture:
    """Label what `root` holds: with `values` and gradients, or else with shapes alone."""
    steps = steps_in(root.items)
    ends = [step.shown for _, step in trace.outputs]
    leaves = list(dict.fromkeys(leaves_of(steps) + [s for s in ends if s.index == LEAF]))
    sampled = (x for step in steps + leaves for x in _sample(step) if x.grad is not None)
    scale = palette.Heat(wording.rms(x.grad) for x in sampled) if heat else None
    notes = list(trace.notes)
    if (
        len(root.items) == 1
        and isinstance(whole := root.items[0], Frame)
        and whole.scope
        and not whole.function
    ):
        notes.insert(0, ", ".join(_about_module(whole)) + "." * bool(notes))
        root = Frame(whole.items)
    places = dict(_places(root, (), scale))
    for step in steps:
        for leaf in leaves_of([step]):
            is_state = step.kind is Kind.JOIN and sum(x.kind is Kind.INPUT for x in leaves) > 1
            inside = leaf.kind is not Kind.INPUT or leaf.repeats or is_state
            place = places[step] if inside else ()
            places[leaf] = common(places.get(leaf, place), place)
    boxes = {s: _box(s, places.get(s, ()), values, scale) for s in leaves + steps}
    for step, box in boxes.items():
        box.inputs = [boxes[source] for source in step.sources() if source is not step]
        box.loops = list(dict.fromkeys(boxes[source.shown] for source in step.loops))
        if step.kind is Kind.RESULT and step.grad is not None and scale:
            box.inputs[0].fill = box.fill
    if trace.ops and trace.ops[0].fusion:
        _colour_kernels(boxes)
        notes.append("Ops of one kernel share a colour. (+n): earlier kernels do part of the work.")
    names: dict[Step, list[str]] = {}
    for (name, _), step in zip(trace.outputs, ends, strict=True):
        names.setdefault(step, []).append(name)
    ordered = []
    for step, box in boxes.items():
        ordered.append(box)
        if step in names:
            title = printable(span(names[step]))
            fill = palette.GRADIENT if step.backward else palette.FILLS[Kind.OUTPUT]
            ordered.append(Box(Kind.OUTPUT, title, fill, inputs=[box], backward=step.backward))
        if box.name and box.above and not box.is_leaf and box.name not in names.get(step, ()):
            box.above[0] = (
                box.name + (" = " if values and step.value.shape == () else ": ") + box.above[0]
            )
    notes = [printable(note, _MAX_NOTE) for note in notes]
    return Picture(ordered, notes, scale.ticks() if scale else [])


def common(first: tuple[Group, ...], second: tuple[Group, ...]) -> tuple[Group, ...]:
    """The groups that hold both of two boxes."""
    return tuple(a for a, b in zip(first, second, strict=False) if a is b)


def _sample(step: Step) -> list[Step]:
    """Some of the rounds that `step` stands for, evenly spread from the first to the last."""
    rounds = [step, *step.repeats]
    count = min(len(rounds), _MAX_CELLS)
    return [rounds[i * (len(rounds) - 1) // max(count - 1, 1)] for i in range(count)]


def _places(
    frame: Frame, groups: tuple[Group, ...], scale: palette.Heat | None
) -> Iterator[tuple[Step, tuple[Group, ...]]]:
    for item in frame.items:
        if isinstance(item, Step):
            yield item, groups
            continue
        if item.scope:
            title, *details = map(printable, _about_module(item))
            group = Group(title, ", ".join(details))
            group.parameters = {tensor._node: name for name, tensor in _parameters(item)}
        else:
            group = Group(f"×{item.times:,}", repeated=True)
            grads = [step.grad for step in _sample(steps_in(item.items)[-1])]
            if scale and all(grad is not None for grad in grads):
                group.cells = [scale.colour(wording.rms(grad)) for grad in grads]
        yield from _places(item, (*groups, group), scale)


def _parameters(frame: Frame) -> list[tuple[str, Tensor]]:
    return list(getattr(frame.scope and frame.scope.module, "named_parameters", list)())


def _about_module(frame: Frame) -> list[str]:
    """Its attribute name, its class and its number of parameters."""
    assert frame.scope is not None
    if frame.function:
        return [frame.function]
    module, name = frame.scope.module, span(frame.names)
    count = sum(parameter.size for _, parameter in _parameters(frame))
    kind = type(module).__name__
    if frame.names[0].isdigit():  # a place in a Sequential says less than the class
        name, kind = f"{name}: {kind}", ""
    return [text for text in (name, kind, counted(count, "param") if count else "") if text]


def _box(step: Step, groups: tuple[Group, ...], values: bool, scale: palette.Heat | None) -> Box:
    if step.kind is Kind.JOIN:
        tooltip = "the value from outside in the first round, then that from the round before"
        return Box(step.kind, "", palette.REPEAT, groups, tooltip=tooltip, backward=step.backward)
    rounds = _sample(step)
    title, *details = (printable(line) for line in _lines(step, rounds, groups))
    fill = palette.BACKWARD_FILL if step.backward else palette.FILLS[step.kind]
    kind = Kind.OP if step.closed and step.closed.function else step.kind
    box = Box(kind, title, fill, groups, details, tooltip=_tooltip(step))
    box.is_leaf, box.blamed, box.backward = step.index == LEAF, step.blamed, step.backward
    box.name = title if box.is_leaf else printable(rounds[-1].name or step.name or "")
    last = rounds[-1]
    if step.value is not None:
        numbers = wording.contents(step.value, last.value) if values else []
        whole = numbers and wording.is_tiny(step.value) and (last is step or step.value.size == 1)
        box.above = [] if whole else [span([wording.shape_text(x.value) for x in (step, last)])]
        if box.is_leaf:
            box.details, box.above = box.above, []
        if step.backward:
            box.below = numbers
        else:
            box.above += numbers
            box.below = wording.contents(step.grad, last.grad) if values or scale else []
    if scale and step.grad is not None:
        box.fill = scale.colour(wording.rms(step.grad))
    if step.fusion is not None and step.kind is Kind.OP:
        box.details = [_kernels(rounds)]
    if step.blamed:
        box.fill, box.details = palette.BLAME, [*box.details, "blamed"]
    return box


def _lines(step: Step, rounds: list[Step], groups: tuple[Group, ...]) -> list[str]:
    if step.kind is Kind.RESULT:
        return [""]
    if step.closed is not None and step.kind is Kind.MODULE:
        return _about_module(step.closed)
    if step.closed is not None:
        ops = _hidden_ops(step.closed)
        common_ops = [f"{count:,} {name}" for name, count in ops.most_common(3)]
        return [f"{counted(ops.total(), 'op')} not shown", *common_ops, *["…"] * (len(ops) > 3)]
    if step.index != LEAF:
        formula = span([wording.formula(x.node) for x in rounds if x.node])
        if len(step.inputs) == 2 and len(step.sources()) == 1:  # one wire feeds both sides
            formula = {"×": "x × x", "+": "x + x", "@": "x @ x"}.get(formula, formula)
        return [formula]
    unnamed = "data" if step.kind is Kind.INPUT else step.kind.value
    for group in reversed(groups):  # an outline gives the first part of the path
        if step.node and not step.node.name and step.node in group.parameters:
            return [group.parameters[step.node]]
    return [span([x.name or unnamed for x in rounds])]


def _hidden_ops(frame: Frame) -> Counter[str]:
    ops: Counter[str] = Counter()
    steps = steps_in(frame.items)
    inner = {x for step in steps if step.closed for x in steps_in(step.closed.items)}
    for step in inner.union(steps):
        if step.closed is None and step.node and step.node.op:
            ops[step.node.op.name] += 1 + len(step.repeats)
    return Counter(dict(sorted(ops.items())))


def _kernels(rounds: list[Step]) -> str:
    entry = rounds[0].fusion
    if entry.through_numpy or not entry.kernels:
        return "NumPy" if entry.through_numpy else "free"
    last = span([str(step.fusion.kernels[-1]) for step in rounds if step.fusion.kernels])
    return f"kernel {last}" + (f" (+{len(entry.kernels) - 1})" if entry.kernels[1:] else "")


def _colour_kernels(boxes: dict[Step, Box]) -> None:
    """Colours go round in the order of the picture, so that neighbours differ."""
    colours: dict[int, str] = {}
    for step, box in boxes.items():
        if box.kind is Kind.OP and step.fusion.kernels and not step.fusion.through_numpy:
            spare = palette.KERNELS[len(colours) % len(palette.KERNELS)]
            box.fill = colours.setdefault(step.fusion.kernels[-1], spare)


def _tooltip(step: Step) -> str:
    node, lines = step.node, [step.name] if step.name else []
    if node is not None and node.op is not None and step.index != LEAF:
        if step.closed is None:
            params = ", ".join(f"{key}={value}" for key, value in node.params.items())
            lines.append(printable(f"{node.op.name}({params})" if params else node.op.name))
        if source := source_of(node):  # pictures are passed on, so they do not give folders away
            lines.append(f"{os.path.basename(source.file)}:{source.line}: {source.text}")
        if step.fusion:
            lines.append(f"kernels: {list(step.fusion.kernels)}")
    for word, array in (("value", step.value), ("gradient", step.grad)):
        if array is not None:
            lines.append(f"{word}: {wording.statistics(array)}")
    if step.repeats:
        lines.append(f"the first of {1 + len(step.repeats):,}")
    return "\n".join(printable(line, _MAX_NOTE) for line in lines)
