"""Rewrites of the list of statements, each of which saves a pass over memory."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from tinygrad_ko.compiler.ir import Buffer, Statement, View, dense_strides
from tinygrad_ko.compiler.lower.build import Builder, writers_by_buffer
from tinygrad_ko.compiler.lower.halves import read_halves_directly
from tinygrad_ko.compiler.lower.recompute import recomputed
from tinygrad_ko.compiler.lower.sorting import shorten_sorts


def simplify(builder: Builder) -> list[Statement]:
    read_halves_directly(builder.statements)
    statements = _without_dead(builder.statements, builder.alarm)
    statements = recomputed(statements, builder.state, builder.target)
    statements = _sliced_early(_without_dead(statements, builder.alarm))
    shorten_sorts(statements)
    return _without_spare_copies(_without_concatenation(statements))


def _without_dead(statements: list[Statement], alarm: Buffer) -> list[Statement]:
    read, kept = {alarm}, []
    for statement in reversed(statements):
        is_used = any(x.buffer in read or x.buffer.external is not None for x in statement.targets)
        if is_used or (statement.kind == "numpy" and statement.detail.op.may_fail):
            kept.append(statement)
            read.update(source.buffer for source in statement.sources)
    return kept[::-1]


def _part_of(source: View, part: View) -> View | None:
    """What `source` supplies to the `part` of an elementwise result, if that is a view too."""
    spans = dense_strides(source.shape)
    starts = [part.offset // span % n for span, n in zip(spans, source.shape, strict=True)]
    ends, dims = list(starts), []
    for length, stride in zip(part.shape, part.strides, strict=True):
        while length > 1:
            axis = next((i for i, span in enumerate(spans) if span <= stride), None)
            if axis is None or stride % spans[axis]:
                return None
            step = stride // spans[axis]
            # A run that goes on into the next row is taken row by row.
            run = min(length, max(source.shape[axis] // step, 1))
            ends[axis] += (run - 1) * step
            if run == 1 or length % run or ends[axis] >= source.shape[axis]:
                return None
            dims.append((run, step * source.strides[axis], stride))
            length, stride = length // run, stride * run
    dims.sort(key=lambda dim: -dim[2])
    shift = sum(start * stride for start, stride in zip(starts, source.strides, strict=True))
    return source.with_dims(dims, shift).flattened()


def _sliced_early(statements: list[Statement]) -> list[Statement]:
    """An elementwise result that is only read in slices is computed in them, and so can fuse."""
    writers = Counter(statement.target.buffer for statement in statements)
    reads: dict[Buffer, list[tuple[Statement, int]]] = defaultdict(list)
    inserted: dict[Statement, list[Statement]] = defaultdict(list)
    anchors: dict[Statement, Statement] = {}
    positions = {statement: position for position, statement in enumerate(statements)}
    kept = []
    for statement in reversed(statements):
        uses = reads[statement.target.buffer]
        parts = _parts(statement, uses) if writers[statement.target.buffer] == 1 else None
        if parts is None:
            kept.append(statement)
        else:
            first_users: dict[View, Statement] = {}
            for user, index in sorted(uses, key=lambda use: positions[anchors.get(use[0], use[0])]):
                view = user.sources[index]
                first_users.setdefault(view, anchors.get(user, user))
                before, after = user.sources[:index], user.sources[index + 1 :]
                user.sources = (*before, parts[view].target, *after)
            for view, part in parts.items():
                anchors[part] = first_users[view]
                inserted[first_users[view]].append(part)
        for added in [statement] if parts is None else parts.values():
            for index, source in enumerate(added.sources):
                reads[source.buffer].append((added, index))
    return [x for statement in reversed(kept) for x in (*inserted[statement][::-1], statement)]


def _parts(whole: Statement, uses: list[tuple[Statement, int]]) -> dict[View, Statement] | None:
    buffer = whole.target.buffer
    views = dict.fromkeys(user.sources[index] for user, index in uses)
    if whole.kind != "map" or whole.op == "copy" or buffer.external is not None:
        return None
    if any(user.kind != "map" or (user.op, index) == ("take", 0) for user, index in uses):
        return None
    if len(views) < 2 or sum(view.size for view in views) > buffer.size:
        return None
    parts = {}
    for view in views:
        sources = [_part_of(source, view) for source in whole.sources]
        if None in sources or view.order() != tuple(range(len(view.shape))) or view.size < 2:
            return None
        target = View.of(Buffer(buffer.dtype, view.size), (view.size,))
        parts[view] = replace(whole, target=target, sources=tuple(filter(None, sources)))
    return parts


def _without_concatenation(statements: list[Statement]) -> list[Statement]:
    """A result that is copied whole into a run of a larger buffer is put there at once."""
    overwritten = {x.buffer for s in statements for x in s.targets if s.detail != "disjoint"}
    made = {x.buffer for s in statements for x in s.targets}  # not what a loop finds outside
    kept = []
    for statement in statements:
        target = statement.target
        fills_run = target.buffer not in overwritten and target.strides == (1,)
        if fills_run and statement.sources[0].buffer in made and _can_move(statement.sources[0]):
            inner = statement.sources[0].buffer
            inner.within = target
            target.buffer.contents.append(inner)
        else:
            kept.append(statement)
    return kept


def _can_move(source: View) -> bool:
    return source.is_whole() and not source.buffer.escapes and source.buffer.constant is None


def copied_buffer(statement: Statement) -> Buffer | None:
    """The buffer that `statement` copies, element for element, over all of another."""
    if statement.op != "copy" or not statement.target.is_whole():
        return None
    return statement.sources[0].buffer if statement.sources[0].is_whole() else None


def _without_spare_copies(statements: list[Statement]) -> list[Statement]:
    """A copy that is then edited takes over its original, if nothing reads the edited places there.

    So the layers of a decoder can each write to their own part of one cache, and read that part.
    """
    writers = writers_by_buffer(statements)
    copies = {
        own[0]: original
        for own in writers.values()
        if len(own) > 1 and (original := copied_buffer(own[0])) is not None
    }
    if not copies:
        return statements
    read: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
    for statement in statements:
        for view in () if statement in copies else statement.reads:
            read[view.buffer].append(view.bounds())
    spare, counts = set(), Counter(copies.values())
    for copy, original in copies.items():
        buffer, made = copy.target.buffer, writers.get(original, [])
        # Fusion may delay the sole writer of an elementwise result until after the edits.
        stays_put = len(made) > 1 or any(x.kind == "contract" for x in made)
        if not stays_put or original.escapes or counts[original] > 1:
            continue
        if any(inner.size < buffer.size for inner in original.contents):
            continue  # the pieces of a concatenation are read under their own names
        seen = read[original]
        edits = [
            (x.detail if x.kind == "scatter" else x.target).bounds() for x in writers[buffer][1:]
        ]
        if all(end <= low or high <= start for start, end in edits for low, high in seen):
            original.within = copy.target
            buffer.contents.append(original)
            spare.add(copy)
            read[buffer] += seen
    return [statement for statement in statements if statement not in spare]
