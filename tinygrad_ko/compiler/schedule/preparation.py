"""Sets apart the work that depends on weights alone, to be done again only when they change."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tinygrad_ko.compiler.ir import Buffer, Statement
from tinygrad_ko.compiler.lower.build import writers_by_buffer
from tinygrad_ko.compiler.schedule.memory import aligned_size

#: The `external` of a buffer that a preparation leaves for all later calls.
PREPARED = -2
#: Prepared weights are a second copy, for which a larger model may have no room.
MOST_BYTES = 128 << 20
#: With less to do, it is quicker to do it than to ask whether the weights have changed.
_FEWEST_ELEMENTS = 1 << 14
#: Winograd's filters are four times the weights. What grows more is not worth keeping.
_MOST_GROWTH = 8


class Preparation(NamedTuple):
    statements: list[Statement]
    inputs: list[int]  # the positions of those that it reads
    offsets: dict[Buffer, int]  # of its results, in bytes
    nbytes: int


def set_apart(
    statements: list[Statement], steady: Collection[int]
) -> tuple[Preparation, list[Statement]]:
    """What follows from the `steady` inputs, and the remaining statements."""
    nothing = Preparation([], [], {}, 0)
    if not steady:
        return nothing, statements
    writers, prepared = writers_by_buffer(statements), set[Buffer]()
    for statement in statements:
        buffer = statement.target.buffer
        if statement is writers[buffer][-1] and all(map(_is_pure, writers[buffer])):
            read = {x.buffer for each in writers[buffer] for x in each.sources} - {buffer}
            read = {x for x in read if x.constant is None}
            is_steady = all(x in prepared or x.external in steady for x in read)
            if is_steady and buffer.size <= _MOST_GROWTH * sum(x.size for x in read):
                prepared.add(buffer)
    if sum(buffer.size for buffer in prepared) < _FEWEST_ELEMENTS:
        return nothing, statements

    own = [statement for statement in statements if statement.target.buffer in prepared]
    rest = [statement for statement in statements if statement.target.buffer not in prepared]
    offsets, size = {}, 0
    for buffer in dict.fromkeys(x.buffer for statement in rest for x in statement.sources):
        if buffer in prepared:
            buffer.external, offsets[buffer] = PREPARED, size
            size += aligned_size(buffer.nbytes)
    for statement in own:
        statement.waits = False
    inputs = {x.buffer.external for statement in own for x in statement.sources}
    return Preparation(own, [i for i in steady if i in inputs], offsets, size), rest


def _is_pure(statement: Statement) -> bool:
    """Whether it raises no alarm, and fills a buffer that has its memory to itself."""
    buffer = statement.target.buffer
    if buffer.escapes or buffer.contents or getattr(statement.detail, "reports_nan", False):
        return False
    return statement.kind in ("map", "reduce", "scan", "contract", "transform")
