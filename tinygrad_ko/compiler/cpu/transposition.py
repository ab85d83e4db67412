"""Code for a copy that changes the innermost axis: square tiles, turned in registers."""

from __future__ import annotations

from tinygrad_ko.compiler.cpu.loops import LoopNest, next_power_of_two
from tinygrad_ko.compiler.cpu.writer import Code, Vector
from tinygrad_ko.compiler.kernels import Loop
from tinygrad_ko.compiler.target import Target


def is_transposition(loop: Loop) -> bool:
    if [step.op for step in loop.body] != ["load", "store"] or loop.body[0].dtype.itemsize < 4:
        return False
    source, target = loop.strides
    return target[-1] == 1 and source[-1] not in (0, 1) and 1 in source


def turned(rows: list[Vector]) -> list[Vector]:
    """Swap the off-diagonal blocks of each size in turn: short swaps stay within 128 bits."""
    lanes, block = len(rows), 1
    while block < lanes:
        low = [i if not i & block else lanes + i - block for i in range(lanes)]
        high = [i + block if not i & block else lanes + i for i in range(lanes)]
        for first in (i for i in range(lanes) if not i & block):
            a, b = rows[first], rows[first + block]
            rows[first], rows[first + block] = a.shuffled(low, b), a.shuffled(high, b)
        block *= 2
    return rows


def emit_transposition(loop: Loop, target: Target) -> Code:
    nest, dtype = LoopNest(loop._replace(overlaps=True)), loop.body[0].dtype
    writer, (source, destination) = nest.writer, loop.strides
    read_along, written_along = source.index(1), len(loop.shape) - 1
    longest = max(loop.shape[read_along], loop.shape[written_along])
    lanes = min(target.lanes(dtype.itemsize), next_power_of_two(longest))
    nest.blocked = {read_along: lanes, written_along: lanes}

    def strip(pointers: list[str], width: int, _: list[Vector]) -> None:
        def tile(pointers: list[str], height: int, _: list[Vector]) -> None:
            starts = [writer.moved(pointers[0], dtype, i * source[-1]) for i in range(height)]
            rows = [writer.load(start, dtype, lanes, width) for start in starts]
            rows += [Vector(writer, "poison", dtype, lanes)] * (lanes - height)
            for i, column in enumerate(turned(rows)[:width]):
                writer.store(
                    column, writer.moved(pointers[1], dtype, i * destination[read_along]), height
                )

        nest.nest([written_along], pointers, 1, [], tile)

    others = [axis for axis in range(written_along) if axis != read_along]
    nest.nest([*others, read_along], writer.pointers, 1, [], strip)
    return writer.finish()
