"""Computes cheap values again where they are needed, instead of keeping them in memory.

A *lineage* is a large array, its root, with all that follows from it by a little elementwise work:
a convolution's result with its normalised, activated and padded forms. Only the root is kept
for the backward pass, or while the statistics of a batch are gathered.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from tinygrad_ko.compiler.cpu.elementwise import cycles_of
from tinygrad_ko.compiler.ir import Buffer, Statement, View
from tinygrad_ko.compiler.lower.build import writers_by_buffer
from tinygrad_ko.compiler.target import Target

#: Smaller arrays cost too little to keep.
_FEWEST_ELEMENTS = 1 << 16
#: For each vector: about what it costs to write it to memory and read it back.
_MOST_CYCLES = 48


def recomputed(
    statements: list[Statement], state: Collection[Buffer], target: Target
) -> list[Statement]:
    """Some of `statements` may be dead afterwards."""
    if sum(x.target.buffer.nbytes for x in statements if x.kind != "map") < target.l3_bytes // 4:
        return statements
    lineages = _Lineages(statements, state, target)
    copies: dict[tuple[Buffer, int], Buffer] = {}
    result: list[Statement] = []

    def again(view: View, episode: int) -> View:
        buffer = view.buffer
        if (buffer, episode) not in copies:
            copies[buffer, episode] = Buffer(buffer.dtype, buffer.size)
            for writer in lineages.writers[buffer]:
                place, *sources = (
                    again(x, episode) if lineages.are_related(x.buffer, buffer) else x
                    for x in (writer.target, *writer.sources)
                )
                result.append(
                    dataclasses.replace(writer, target=place, sources=tuple(sources), waits=True)
                )
        return view._replace(buffer=copies[buffer, episode])

    for statement in statements:
        episodes = [lineages.episode(statement, x.buffer) for x in statement.sources]
        pairs = zip(statement.sources, episodes, strict=True)
        statement.sources = tuple([again(x, episode) if episode else x for x, episode in pairs])
        result.append(statement)
    return result


class _Lineages:
    """Sorts the readers of each lineage into episodes, between which its values leave the cache."""

    def __init__(
        self, statements: Sequence[Statement], state: Collection[Buffer], target: Target
    ) -> None:
        self._state, self._target = state, target
        self.writers = writers_by_buffer(statements)
        self._roots: dict[Buffer, Buffer] = {}
        self._recipes: dict[Buffer, set[Statement]] = defaultdict(set)
        self._episodes: dict[tuple[Statement, Buffer], int] = {}
        for statement in statements:
            if statement is self.writers[statement.target.buffer][-1]:
                self._adopt(statement.target.buffer)
        self._number_episodes(statements)

    def are_related(self, a: Buffer, b: Buffer) -> bool:
        return self._roots.get(a) is self._roots[b]

    def episode(self, reader: Statement, buffer: Buffer) -> int:
        """Zero where the first computation of `buffer` serves."""
        root = self._roots.get(buffer)
        return 0 if root is None else self._episodes.get((reader, root), 0)

    def _adopt(self, buffer: Buffer) -> None:
        writers = self.writers[buffer]
        if buffer.size < _FEWEST_ELEMENTS or buffer.escapes:
            return
        if any(writer.kind != "map" or writer.op == "take" for writer in writers):
            return
        sources = {x.buffer for writer in writers for x in writer.sources} - {buffer}
        parents = [x for x in sources if x.constant is None and 8 * x.size > buffer.size]
        roots = {self._roots.get(parent, parent) for parent in parents}
        if len(roots) != 1:
            return
        (root,), recipe = roots, set(writers).union(*(self._recipes[x] for x in parents))
        cycles = sum(cycles_of(step.op, self._target.lanes(4)) for step in recipe)
        if root not in self._state and root.size <= 2 * buffer.size and cycles <= _MOST_CYCLES:
            self._roots[buffer], self._recipes[buffer] = root, recipe

    def _number_episodes(self, statements: Sequence[Statement]) -> None:
        # Time is counted in the bytes that products write. A level counts the sums over a whole
        # batch that a value waits for, since no chain of kernels reaches across one.
        now, far = 0, self._target.l3_bytes // 4
        levels: dict[Buffer, int] = defaultdict(int)
        born: dict[Buffer, int] = defaultdict(int)
        long_lived: dict[Buffer, set[Buffer]] = defaultdict(set)
        uses: dict[Buffer, list[tuple[Statement, int, int]]] = defaultdict(list)
        for statement in statements:
            level = max((levels[x.buffer] for x in statement.sources), default=0)
            for source in statement.sources:
                root = self._roots.get(source.buffer, source.buffer)
                if now - born[source.buffer] > far or level > levels[source.buffer]:
                    long_lived[root].add(source.buffer)
                is_outsider = self._roots.get(statement.target.buffer) is not root
                if root is not source.buffer and is_outsider and not statement.other_targets:
                    uses[root].append((statement, now, level))
            if statement.kind == "reduce" and not statement.target.strides[0]:
                level += 1
            for view in statement.targets:
                now += view.buffer.nbytes * (statement.kind == "contract")
                levels[view.buffer], born[view.buffer] = max(level, levels[view.buffer]), now

        for root, readers in uses.items():
            if len(long_lived[root]) < 2:
                continue  # keeping the root would take as much memory as keeping what is needed
            numbers: dict[tuple[int, int], int] = {}
            start = last = readers[0][1]
            for reader, time, level in readers:
                start, last = time if time - last > far else start, time
                self._episodes[reader, root] = numbers.setdefault((start, level), len(numbers))
