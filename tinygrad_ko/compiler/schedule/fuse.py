"""Gathers statements into kernels, so that values between them stay in registers.

Going backwards, an elementwise statement joins the loop of its earliest reader, if that loop
walks through its result in order. Moving work later in this way cannot create a cycle.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from tinygrad_ko.compiler.cpu.elementwise import cycles_of
from tinygrad_ko.compiler.ir import Buffer, Statement, View
from tinygrad_ko.compiler.kernels import Instruction, Launch, Loop, Pointer
from tinygrad_ko.compiler.lower.build import is_transposed
from tinygrad_ko.compiler.schedule.launches import (
    contraction_launch,
    jobs_launch,
    pointer_into,
    transform_launch,
)
from tinygrad_ko.compiler.target import Target
from tinygrad_ko.core.types import Shape

# Larger loops spill their pointers, overwhelm the prefetchers and compile slowly.
_MOST_STATEMENTS, _MOST_BUFFERS, _MOST_COPIES = 96, 24, 9


@dataclass(eq=False)
class _Group:
    position: int
    statements: list[Statement]  # last first
    #: The loop's axes, as the numbers of elements that they and the axes inside them span.
    spans: set[int]
    open: bool
    reads: set[Buffer] = field(default_factory=set)

    def take(self, statement: Statement) -> bool:
        spans = self.spans | _spans(statement)
        ordered = sorted(spans)
        if any(outer % inner for inner, outer in itertools.pairwise(ordered)):
            return False
        if self.statements[0].kind in ("scan", "scatter") and spans != self.spans:
            return False
        reads = self.reads - {statement.target.buffer} | _buffers_read(statement)
        if len(self.statements) >= _MOST_STATEMENTS or len(reads) > _MOST_BUFFERS:
            return False
        self.statements.append(statement)
        self.spans, self.reads = spans, reads
        return True


def _spans(statement: Statement) -> set[int]:
    views = (statement.target, *statement.sources)
    return {1, *(n for x in views for n in itertools.accumulate(x.shape[::-1], int.__mul__))}


def _buffers_read(statement: Statement) -> set[Buffer]:
    return {x.buffer for x in statement.sources if x.buffer.constant is None or x.distinct > 1}


def _is_plain_copy(statement: Statement) -> bool:
    return statement.op == "copy" and not is_transposed(statement.sources[0])


def fuse(statements: list[Statement], alarm: Buffer, target: Target) -> list[Launch]:
    """The launches that do the work of `statements`, in an order in which they can run."""
    writers = Counter(statement.target.buffer for statement in statements)
    readers: dict[Buffer, list[tuple[_Group, bool]]] = defaultdict(list)
    groups: list[_Group] = []
    for position in reversed(range(len(statements))):
        statement = statements[position]
        buffer = statement.target.buffer
        is_loop = statement.kind not in ("contract", "transform", "jobs", "loop", "numpy")
        is_open = is_loop and (statement.op != "copy" or _is_plain_copy(statement))
        is_open = is_open and statement.detail != "undo"  # what it restores is read much earlier
        group = None
        is_sole_writer = writers[buffer] == 1 and statement.target.is_whole()
        if is_open and statement.kind == "map" and is_sole_writer:
            group = _earliest_reader(statement, readers[buffer])
        elif is_open and groups and groups[-1].position == position + len(groups[-1].statements):
            group = groups[-1] if _is_sibling(statement, groups[-1]) else None
        if group is None or not group.take(statement):
            spans = _spans(statement) if is_loop else set()
            group = _Group(position, [statement], spans, is_open, _buffers_read(statement))
            groups.append(group)
        for index, source in enumerate(statement.sources):
            in_order = source.is_whole() and source.size == statement.target.size
            is_address = statement.op == "take" and index == 0
            readers[source.buffer].append((group, group.open and in_order and not is_address))
            for inner in source.buffer.with_contents()[1:]:
                readers[inner].append((group, False))

    launches = []
    for group in reversed(groups):
        root = group.statements[0]
        if root.kind in ("loop", "numpy"):
            pointers = [Pointer(x.buffer, 0, True, 0, False) for x in root.targets]
            pointers += [Pointer(x.buffer, 0, False, 0, False) for x in root.sources]
            launches.append(Launch(None, pointers, [root]))
        elif root.kind == "jobs":
            launches.append(jobs_launch(root))
        elif root.kind == "transform":
            launches.append(transform_launch(root, alarm, target))
        elif root.kind == "contract":
            launches.append(contraction_launch(root, alarm, target))
        else:
            launches.append(_LoopMaker(group, readers, target).launch())
    return launches


def _earliest_reader(statement: Statement, readers: list[tuple[_Group, bool]]) -> _Group | None:
    if not readers:
        return None
    group = min((group for group, _ in readers), key=lambda group: group.position)
    if not all(in_order for reader, in_order in readers if reader is group):
        return None
    root = group.statements[0]
    # A sum down the columns walks memory in strips, which suits no result that must be stored.
    in_strips = root.kind == "reduce" and root.target.strides[-1] != 0
    shared = statement.target.buffer.escapes or any(g is not group for g, _ in readers)
    return None if in_strips and shared else group


def _is_sibling(statement: Statement, group: _Group) -> bool:
    """Whether `statement` and `group` fill parts of one buffer that have the same shape."""
    root = group.statements[0]
    return (
        statement.detail == root.detail == "disjoint"
        and _is_plain_copy(root)
        and statement.target[:3] == root.target[:3]
        and len(group.statements) < _MOST_COPIES
    )


class _LoopMaker:
    def __init__(
        self, group: _Group, readers: dict[Buffer, list[tuple[_Group, bool]]], target: Target
    ) -> None:
        self.group, self.readers, self.target = group, readers, target
        self.spans = sorted(group.spans, reverse=True)
        lengths = [outer // inner for outer, inner in itertools.pairwise(self.spans)]
        self.shape = tuple(lengths or [1])
        self.body: list[Instruction] = []
        self.views: list[tuple[View, bool, bool]] = []  # with: is written, is indexed
        self.values: dict[View | Buffer, int] = {}

    def _strides(self, view: View) -> Shape:
        """The strides of `view` along the loop's own, finer axes."""
        strides, dims, inside = [], zip(view.shape[::-1], view.strides[::-1], strict=True), 1
        length, stride = 1, 0
        for span in self.spans[:0:-1]:
            while inside * length <= span:
                inside *= length
                length, stride = next(dims)
            strides.append(stride * span // inside)
        return tuple(strides[::-1]) or (0,)

    def _emit(self, instruction: Instruction) -> int:
        self.body.append(instruction)
        return len(self.body) - 1

    def _point(self, view: View, writes: bool = False, indexed: bool = False) -> int:
        self.views.append((view, writes, indexed))
        return len(self.views) - 1

    def _value(self, view: View) -> int:
        if view.buffer in self.values:
            return self.values[view.buffer]
        if view not in self.values:
            if view.literal is not None:
                instruction = Instruction("literal", view.dtype, detail=view.literal.tobytes())
            else:
                instruction = Instruction("load", view.dtype, pointer=self._point(view))
            self.values[view] = self._emit(instruction)
        return self.values[view]

    def _add(self, statement: Statement) -> None:
        target, sources, dtype = statement.target, statement.sources, statement.target.dtype
        inputs = tuple(map(self._value, sources[statement.op == "take" :]))
        if statement.kind != "map":
            pointer = self._point(target, True, statement.kind == "scatter")
            self._emit(Instruction(statement.kind, dtype, inputs, pointer, statement.op))
            return
        if statement.op == "copy":
            value = inputs[0]
        else:
            table = self._point(sources[0], indexed=True) if statement.op == "take" else None
            value = self._emit(Instruction(statement.op, dtype, inputs, table))
        buffer = target.buffer
        is_last = statement is self.group.statements[0] or not target.is_whole()
        if not is_last:
            self.values[buffer] = value
        if is_last or buffer.escapes or any(g is not self.group for g, _ in self.readers[buffer]):
            self._emit(Instruction("store", dtype, (value,), self._point(target, True)))

    def launch(self) -> Launch:
        statements = self.group.statements[::-1]
        for statement in statements:
            self._add(statement)
        strides = tuple([self._strides(view) for view, _, _ in self.views])
        root, carried = statements[-1], []
        if root.kind == "reduce":
            carried = [axis for axis, stride in enumerate(strides[-1]) if not stride]
        elif root.kind == "scan":
            carried = [root.detail]
        repeats = root.kind == "scatter" and root.repeats
        loop = Loop(self.shape, strides, tuple(self.body), tuple(carried), repeats)

        axis, pointers = loop.split_axis, []
        for (view, writes, indexed), own in zip(self.views, strides, strict=True):
            others = [dim for i, dim in enumerate(zip(self.shape, own, strict=True)) if i != axis]
            pointer = pointer_into(view, writes, others, 0 if axis is None else own[axis])
            pointers.append(pointer._replace(tidy=False) if indexed else pointer)
        length = 1 if axis is None else self.shape[axis]
        return Launch(loop, pointers, statements, length, length, cycles=self._cycles(loop))

    def _cycles(self, loop: Loop) -> float:
        lanes = self.target.lanes(max(4, loop.body[-1].dtype.itemsize))
        per_vector = sum(cycles_of(step.op, lanes) for step in loop.body) + 2 * len(self.views)
        per_row = math.ceil(loop.shape[-1] / lanes) * per_vector + 8 * bool(loop.carried)
        return math.prod(loop.shape[:-1]) * per_row
