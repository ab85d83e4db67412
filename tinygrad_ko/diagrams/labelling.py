"""Gives each step of an arranged frame its box, its words and its colour."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tinygrad_ko.diagrams import palette, wording
from tinygrad_ko.diagrams.deadline import seconds_left
from tinygrad_ko.diagrams.picture import Box, Group, Groups, Picture, common
from tinygrad_ko.diagrams.steps import LEAF, Frame, Kind, Record, Step, Trace, leaves_of, steps_in
from tinygrad_ko.diagrams.wording import MAX_NOTE, counted, printable, span
from tinygrad_ko.program.ir import Program

_MAX_CELLS = 16
_CROWDED = 28  # boxes and results


def compose(
    trace: Trace, root: Frame, outputs: list[tuple[str, Step]], values: bool, heat: bool
) -> Picture:
    """Label what `root` holds: with `values` and gradients, or else with shapes alone."""
    steps = steps_in(root.items)
    ends = [step.shown for _, step in outputs]
    leaves = list(dict.fromkeys(leaves_of(steps) + [s for s in ends if s.index == LEAF]))
    sampled = (x.grads for step in steps + leaves for x in step.sample(_MAX_CELLS))
    scale = palette.Heat(grads.magnitude for grads in sampled if grads) if heat else None
    notes, items, around = [], root.items, tuple[Group, ...]()
    if len(items) == 1 and isinstance(whole := items[0], Frame) and whole.scope:
        around = (group := _module_group(whole),)
        notes, items = [", ".join(filter(None, (group.title, group.detail)))], whole.items
    places = dict(_places(items, (), scale))
    for step in steps:
        for leaf in leaves_of([step]):
            is_state = step.kind is Kind.JOIN and sum(x.kind is Kind.INPUT for x in leaves) > 1
            inside = leaf.kind is not Kind.INPUT or leaf.repeats or is_state
            place = places[step] if inside else ()
            places[leaf] = common(places.get(leaf, place), place)
    boxes = {s: _box(trace, s, around + places.get(s, ()), values, scale) for s in leaves + steps}
    for step, box in boxes.items():
        box.groups = box.groups[len(around) :]  # the whole needs no outline
        box.inputs = [boxes[source] for source in step.sources() if source is not step]
        box.loops = list(dict.fromkeys(boxes[source.shown] for source in step.loops))
        if step.kind is Kind.RESULT and step.record and step.record.grads and scale:
            box.inputs[0].fill = box.fill
    if trace.ops and trace.ops[0].fusion:
        _colour_kernels(trace, list(boxes.values()))
        notes.append("Ops of one kernel share a colour. (+n): earlier kernels do part of the work.")
    if not values and len(boxes) > _CROWDED:
        _drop_repeated_shapes(list(boxes.values()))
        _join_parameters(boxes, ends)
    names: dict[Step, list[str]] = {}
    for (name, _), step in zip(outputs, ends, strict=True):
        names.setdefault(step, []).append(name)
    ordered = []
    for step, box in boxes.items():
        ordered.append(box)
        if step in names:
            fill = palette.GRADIENT if step.backward else palette.FILLS[Kind.OUTPUT]
            ordered.append(Box(step, Kind.OUTPUT, printable(span(names[step])), fill, inputs=[box]))
        if box.name and box.above and not box.is_leaf and box.name not in names.get(step, ()):
            is_number = values and step.record and step.record.value.shape == ()
            box.above[0] = box.name + (" = " if is_number else ": ") + box.above[0]
        box.shape = box.above[0] if box.shape else ""
    for number, box in enumerate(ordered):
        box.number = number
    return Picture(ordered, notes, scale.ticks() if scale else [])


def _drop_repeated_shapes(boxes: list[Box]) -> None:
    """In a crowded picture, a wire has its shape written only where that changes."""
    shapes = {box: box.shape for box in boxes}
    uses = Counter(source for box in boxes for source in box.inputs)
    for box in boxes:
        before = {shapes[x] for x in box.maker.inputs if not x.is_leaf}
        if box.shape and not box.name and uses[box] < 2 and before == {box.shape}:
            box.above, box.shape = [], ""


def _join_parameters(boxes: dict[Step, Box], ends: list[Step]) -> None:
    """In a crowded picture, the weight and the bias of one op share a box."""
    uses = Counter(source for box in boxes.values() for source in box.inputs)
    uses.update(boxes[step] for step in ends)
    for box in list(boxes.values()):
        own = [x for x in box.inputs if x.kind is Kind.PARAMETER and uses[x] == 1 and not x.texts]
        if len(own) > 1:
            own[0].title, own[0].details = "", [" ".join(x.lines) for x in own]
            box.inputs = [x for x in box.inputs if x not in own[1:]]
            for other in own[1:]:
                del boxes[other.step]


def _places(
    items: list[Step | Frame], groups: Groups, scale: palette.Heat | None
) -> Iterator[tuple[Step, Groups]]:
    for item in items:
        if isinstance(item, Step):
            yield item, groups
            continue
        if item.scope:
            group = _module_group(item)
        else:
            group = Group(item, f"×{len(item.rounds):,}")
            rounds = steps_in(item.items)[-1].sample(_MAX_CELLS)
            if scale and all(x.grads for x in rounds):
                group.cells = [scale.colour(x.grads.magnitude) for x in rounds if x.grads]
        yield from _places(item.items, (*groups, group), scale)


def _module_group(frame: Frame) -> Group:
    title, *details = map(printable, wording.about(frame))
    parameters: list[Any] = getattr(frame.module, "named_parameters", list)()
    return Group(frame, title, ", ".join(details), {x._node: name for name, x in parameters})


def _box(trace: Trace, step: Step, groups: Groups, values: bool, scale: palette.Heat | None) -> Box:
    seconds_left()
    if step.kind is Kind.JOIN:
        tooltip = "the value from outside in the first round, then that from the round before"
        return Box(step, step.kind, "", palette.REPEAT, groups, tooltip=tooltip)
    rounds = step.sample(_MAX_CELLS)
    title, *details = (printable(line) for line in _lines(trace, step, rounds, groups))
    kind = Kind.OP if step.closed and step.closed.function else step.kind
    box = Box(step, kind, title, plain_fill(step), groups, details, is_leaf=step.index == LEAF)
    box.tooltip = _tooltip(trace, step)
    if rounds:
        first, last = rounds[0], rounds[-1]
        box.name = title if box.is_leaf else printable(last.name or first.name or "")
        numbers = wording.contents(first.values, last.values) if values else []
        whole = numbers and wording.is_tiny(first.values)
        if not (whole and (last is first or first.value.size == 1)):
            shape = span([wording.shape_text(x.value) for x in (first, last)])
            if box.is_leaf:
                box.details = [shape]
            else:
                box.above, box.shape = [shape], shape
        if step.backward:
            box.below = numbers
        else:
            box.above += numbers
            box.below = wording.contents(first.grads, last.grads) if values or scale else []
        if scale and first.grads and not step.blamed:
            box.fill = scale.colour(first.grads.magnitude)
    if step.blamed:
        box.details = [*box.details, "blamed"]
    return box


def plain_fill(step: Step) -> str:
    """The colour of a box where no overlay gives it another."""
    if step.blamed:
        return palette.BLAME
    return palette.BACKWARD_FILL if step.backward else palette.FILLS[step.kind]


def _lines(trace: Trace, step: Step, rounds: list[Record], groups: Groups) -> list[str]:
    if step.kind is Kind.RESULT:
        return [""]
    if step.closed is not None and step.kind is Kind.MODULE:
        return wording.about(step.closed, is_closed=True)
    if step.closed is not None:
        hidden = trace.ops[step.ops.start : step.ops.stop]
        ops = Counter(sorted(map(wording.op_name, hidden)))
        common_ops = [f"{count:,} {name}" for name, count in ops.most_common(3)]
        return [f"{counted(ops.total(), 'op')} not shown", *common_ops, *["…"] * (len(ops) > 3)]
    if step.index != LEAF:
        formula = span(list(map(wording.formula, rounds)))
        if len(step.inputs) == 2 and len(step.sources()) == 1:  # one wire feeds both sides
            formula = {"×": "x × x", "+": "x + x", "@": "x @ x"}.get(formula, formula)
        return [formula, *wording.op_details(rounds[0])]
    node = rounds[0].node
    for group in reversed(groups):  # an outline gives the first part of the path
        if node and not node.name and node in group.parameters:
            return [group.parameters[node]]
    unnamed = "data" if rounds[0].kind is Kind.INPUT else step.kind.value
    return [span([x.name or ("random" if x.is_random else unnamed) for x in rounds])]


def _colour_kernels(trace: Trace, boxes: list[Box]) -> None:
    """Colours go round in the order of the picture, so that neighbours differ."""
    colours: dict[int, str] = {}
    for box in boxes:
        if box.kind is not Kind.OP:
            continue
        entries = [x.fusion for x in box.step.sample(_MAX_CELLS) or [trace.ops[box.step.index]]]
        kernels, through_numpy = entries[0].kernels, entries[0].through_numpy
        if through_numpy or not kernels:
            box.details = ["NumPy" if through_numpy else "free"]
            continue
        last = span([str(entry.kernels[-1]) for entry in entries if entry.kernels])
        box.details = [f"kernel {last}" + (f" (+{len(kernels) - 1})" if kernels[1:] else "")]
        spare = palette.KERNELS[len(colours) % len(palette.KERNELS)]
        box.fill = colours.setdefault(kernels[-1], spare)


def call_text(record: Record) -> str:
    """The op with its parameters, such as `sum(axis=(0,), keepdims=False)`."""
    assert record.equation is not None
    params = [f"{k}={v}" for k, v in record.equation.params.items() if type(v) is not Program]
    text = wording.op_name(record) + (f"({', '.join(params)})" if params else "")
    return ", then ".join([*map(wording.op_name, record.earlier), printable(text)])


def source_text(record: Record) -> str:
    """The user's line. Pictures are passed on, so they do not give folders away."""
    assert record.equation is not None and record.equation.origin is not None
    source = record.equation.origin.source
    return printable(f"{os.path.basename(source.file)}:{source.line}: {source.text}", MAX_NOTE)


def _tooltip(trace: Trace, step: Step) -> str:
    record = step.record
    lines = [record.name] if record and record.name else []
    if step.index != LEAF:
        op = record or trace.ops[step.index]
        lines += [call_text(op)] * (record is not None) + [source_text(op)]
        lines += [f"kernels: {list(op.fusion.kernels)}"] if op.fusion else []
    if record is not None:
        lines.append(f"value: {wording.account(record.values)}")
        lines += [f"gradient: {wording.account(record.grads)}"] if record.grads else []
    if step.repeats:
        lines.append(f"the first of {1 + len(step.repeats):,}")
    return "\n".join(printable(line, MAX_NOTE) for line in lines)
