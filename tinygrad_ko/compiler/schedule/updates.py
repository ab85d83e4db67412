"""Orders a program so that its state can be updated in place.

The writes to such state, and all that depends on them, form a second segment, which runs only
once the checks of the first have passed. Where a check depends on a write, as in a decoder with
its cache, the few elements written are saved first, and a third segment can put them back.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tinygrad_ko.compiler.cpu.transposition import is_transposition
from tinygrad_ko.compiler.ir import Buffer, Statement, View
from tinygrad_ko.compiler.kernels import Contraction, Launch, Loop
from tinygrad_ko.compiler.lower.simplify import copied_buffer
from tinygrad_ko.compiler.schedule.fuse import fuse
from tinygrad_ko.compiler.target import Target

#: Less state than this stays in the cache twice over, where updates chain with their gradients.
_WORTH_A_SEGMENT_BYTES = 2 << 20


class Update(NamedTuple):
    """An output that may lie in the memory of an input. Both are positions among the externals."""

    before: int
    after: int
    #: Whether only some elements are written, so that the output must start as the input.
    is_partial: bool


class Roles(NamedTuple):
    """What the caller does with some arrays, by their positions among the externals."""

    #: The input that each supersedes.
    replaces: Mapping[int, int] = {}
    #: Those that it inspects before it accepts any.
    inspects: Collection[int] = ()
    #: The inputs that seldom change. An array's identity must stand for its values.
    steady: Collection[int] = ()
    #: Whether the results must have the bits that they would have if none were steady.
    rounds_alike: bool = False


class Segments(NamedTuple):
    early: list[Launch]
    late: list[Launch]
    undo: list[Launch]
    updates: list[Update]


def _homes(views: Iterable[View]) -> set[Buffer]:
    return {view.buffer.home()[0] for view in views}


def _raises_alarm(launch: Launch, alarm: Buffer) -> bool:
    if isinstance(launch.kernel, Contraction):  # it always has the pointer
        return launch.kernel.reports_nan
    return any(pointer.buffer is alarm for pointer in launch.pointers)


def segments(statements: list[Statement], alarm: Buffer, target: Target, roles: Roles) -> Segments:
    """The launches of `statements`."""
    replaces = roles.replaces
    writers: dict[Buffer, list[Statement]] = defaultdict(list)
    for statement in statements if replaces else ():
        for buffer in _homes(statement.targets):
            if buffer.external in replaces:
                writers[buffer].append(statement)
    partial = {y for y, own in writers.items() if _is_partial(own, replaces[y.external or 0])}

    checked, foreign = set[Buffer](), set[Buffer]()
    for statement in reversed(statements if writers else []):
        written = _homes(statement.targets)
        is_inspected = any(buffer.external in roles.inspects for buffer in written)
        may_fail = alarm in written or getattr(statement.detail, "reports_nan", False)
        for buffers, ends in (
            (checked, may_fail),
            (foreign, is_inspected or statement.kind in ("loop", "numpy")),
        ):
            if ends or not buffers.isdisjoint(written):
                buffers |= _homes(statement.sources + statement.targets) - {alarm}
    partial -= foreign  # Python, and so Ctrl-C, would come between the writes
    whole = writers.keys() - partial - checked - foreign
    needs_undo = not checked.isdisjoint(partial)
    if needs_undo or sum(y.nbytes for y in whole) < _WORTH_A_SEGMENT_BYTES:
        whole = set()
    chosen = {y: own for y, own in writers.items() if y in partial or y in whole}
    if not chosen:
        return Segments(fuse(statements, alarm, target), [], [], [])

    saves, undo = _undoing(chosen.values()) if needs_undo else ([], [])
    late, changed = dict[Statement, None](), set(chosen)
    for statement in statements + saves:
        if not changed.isdisjoint(_homes(statement.sources + statement.targets)):
            late[statement] = None
            changed |= _homes(statement.targets) - {alarm}
    early = [statement for statement in statements + saves if statement not in late]
    phases = dict.fromkeys(early, 0) | dict.fromkeys(late, 1) | dict.fromkeys(undo, 2)
    result = Segments([], [], [], [])
    for launch in fuse(list(phases), alarm, target):
        result[:3][phases[launch.statements[-1]]].append(launch)
    if needs_undo or not any(_raises_alarm(launch, alarm) for launch in result.late):
        _keep_safe_updates(result, chosen, partial, replaces)
    return result if result.updates else Segments(result.early + result.late, [], [], [])


def _is_partial(writers: list[Statement], before: int) -> bool:
    source, edits = copied_buffer(writers[0]), writers[1:]
    is_copy = source is not None and source.external == before
    return is_copy and all(x.kind == "scatter" or x.op == "copy" for x in edits)


def _undoing(updates: Iterable[list[Statement]]) -> tuple[list[Statement], list[Statement]]:
    """Statements that save what each edit of a copy overwrites, and others that put it back."""
    saves, undo = [], []
    for copy, *edits in updates:
        for edit in edits:
            place, offsets = edit.target, edit.sources[: edit.kind == "scatter"]
            saved = View.of(Buffer(place.dtype, place.size), place.shape)
            before = place._replace(buffer=copy.sources[0].buffer)
            op = "take" if offsets else "copy"
            saves.append(Statement("map", op, saved, (before, *offsets), edit.call))
            op = "replace" if offsets else "copy"
            undo.append(Statement(edit.kind, op, place, (*offsets, saved), edit.call, "undo"))
    return saves, undo


def _keep_safe_updates(
    result: Segments,
    chosen: dict[Buffer, list[Statement]],
    partial: set[Buffer],
    replaces: Mapping[int, int],
) -> None:
    """An update is safe if its old values are read for the last time just before they are lost."""
    readers: dict[int | None, set[Launch]] = defaultdict(set)
    first_writers: dict[Buffer, Launch] = {}
    for launch in result.late:
        for pointer in launch.pointers:
            readers[pointer.buffer.external].add(launch)
            if pointer.writes:
                first_writers.setdefault(pointer.buffer.home()[0], launch)
    for y in chosen:
        after, writer = y.external or 0, first_writers[y]
        before = replaces[after]
        if readers[before] <= {writer} and _reads_before_writing(writer, before, y):
            result.updates.append(Update(before, after, y in partial))
            if y in partial:
                result.late.remove(writer)
    kept = {update.after for update in result.updates}
    result.undo[:] = [
        x for x in result.undo if x.statements[-1].target.buffer.home()[0].external in kept
    ]


def _reads_before_writing(launch: Launch, before: int, after: Buffer) -> bool:
    """Whether `launch` reads the input `before` only in the places that it is about to write."""
    loop, pointers = launch.kernel, launch.pointers
    reads = [i for i, pointer in enumerate(pointers) if pointer.buffer.external == before]
    if not reads:
        return True
    if not isinstance(loop, Loop) or loop.carried or is_transposition(loop):
        return False
    writes = [i for i, x in enumerate(pointers) if x.writes and x.buffer.home()[0] is after]
    steps = {step.pointer: (number, step.op) for number, step in enumerate(loop.body)}
    return all(
        (steps[read][1], steps[write][1]) == ("load", "store")
        and steps[read] < steps[write]
        and loop.strides[read] == loop.strides[write]
        and pointers[read].offset == pointers[write].offset + pointers[write].buffer.home()[1]
        for read, write in itertools.product(reads, writes)
    )
