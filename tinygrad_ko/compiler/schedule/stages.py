"""Chains kernels into stages, and cuts each stage into tasks.

A task runs all the kernels of its stage on its own block of rows. What one kernel leaves for the
next is then still in the cache, and threads meet only between stages. This is how a matmul gets
its epilogue, and how softmax, normalisation and attention run row by row.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

from tinygrad_ko.compiler.ir import Buffer
from tinygrad_ko.compiler.kernels import Contraction, Launch, Loop, Pointer
from tinygrad_ko.compiler.lower.winograd_costs import ROWS_PER_TASK
from tinygrad_ko.compiler.schedule.balance import balanced

#: Handing less work than this to another thread costs more than it saves.
_CYCLES_WORTH_SHARING = 6_000
#: What one kernel should touch in one task, so that the next finds it in the L2 cache.
_TASK_BYTES = 160 << 10
#: A contraction whose shared operand is larger wants the cache to itself.
_CHAINED_OPERAND_BYTES = 600 << 10


@dataclass(eq=False)
class Stage:
    launches: list[Launch]
    units: int
    least_tasks: int
    most_tasks: int
    position: int = 0
    #: Stages that depend only on the inputs, and run just before this, their first user.
    preparations: list[Stage] = field(default_factory=list)
    units_per_task: int = 1
    threads: int = 1
    #: For the two stages around the body of a loop: the positions of both among all stages.
    loop: tuple[int, int] | None = None

    @property
    def tasks(self) -> int:
        return math.ceil(self.units / self.units_per_task)

    @property
    def cycles(self) -> float:
        return sum(launch.cycles for launch in self.launches)

    @property
    def is_even(self) -> bool:
        """Whether the last task is like the others."""
        return all(self.share(x, 0) == self.share(x, self.tasks - 1) for x in self.launches)

    def share(self, launch: Launch, task: int) -> int:
        """The length of the split axis of `launch` in one task."""
        length = launch.units // self.units * self.units_per_task * launch.granule
        return min(length, launch.length - task * length)

    def task_step(self, launch: Launch, pointer: Pointer) -> int:
        """How many elements `pointer` moves from one task to the next."""
        return launch.units // self.units * self.units_per_task * pointer.step


def reach(launch: Launch, pointer: Pointer) -> int | None:
    """Two pointers into a buffer touch the same part in each task if they agree in this."""
    return launch.units * pointer.step if pointer.tidy else None


def schedule(launches: list[Launch], alarm: Buffer, threads: int) -> list[Stage]:
    """Stages, in the order in which they run."""
    scheduler = _Scheduler(alarm, threads)
    for launch in launches:
        scheduler.add(balanced(launch, threads))
    rest = [_stage_for(launch) for launch in scheduler.waiting]
    stages = [part for stage in scheduler.stages for part in (*stage.preparations, stage)] + rest
    for stage in stages:
        _cut(stage, threads)
    return stages


class _Scheduler:
    def __init__(self, alarm: Buffer, threads: int) -> None:
        self.alarm, self.threads = alarm, threads
        self.stages: list[Stage] = []
        self.writes: dict[Buffer, set[tuple[Stage, int | None]]] = defaultdict(set)
        self.fence = 0  # nothing moves ahead of a NumPy step, which must find earlier checks done
        # Work on the inputs alone, such as packing a weight, waits for its first user, so that
        # it does not break a chain. Each launch maps to its place in the order of arrival.
        self.waiting: dict[Launch, int] = {}
        self.awaited: dict[Buffer, list[Launch]] = defaultdict(list)
        self.arrivals = itertools.count()

    def add(self, launch: Launch) -> None:
        needs = self._needs(launch)
        if all(x.waits for x in launch.statements) or (not needs and self._can_wait(launch)):
            self.waiting[launch] = next(self.arrivals)
            for pointer in launch.pointers:
                if pointer.writes:
                    self.awaited[pointer.buffer].append(launch)
            return

        woken = self._wake(launch)
        needs.update((stage, False) for other in woken for stage in self._needs(other))
        latest, new = max((stage.position for stage in needs), default=-1), _stage_for(launch)
        host = self.stages[latest] if latest >= self.fence else new
        may_chain = host is not new and needs.get(host, True)
        if may_chain and _can_join(host, new, self.threads, host is self.stages[-1]):
            _narrow(host, new)
        else:
            host, new.launches, new.position = new, [], len(self.stages)
            self.stages.append(new)
        self._place_before(woken, launch, host)
        self._record(launch, host)
        if launch.kernel is None:
            self.fence = len(self.stages)

    def _needs(self, launch: Launch) -> dict[Stage, bool]:
        """The stages that `launch` depends on, and whether each task needs only its own part."""
        needs: dict[Stage, bool] = {}
        for pointer in launch.pointers:
            for inner in pointer.buffer.with_contents()[1:]:
                needs.update((stage, False) for stage, _ in self.writes[inner])
            for stage, written in self.writes[pointer.buffer]:
                own_part = written is not None and written == reach(launch, pointer)
                needs[stage] = needs.get(stage, True) and own_part
        return needs

    def _can_wait(self, launch: Launch) -> bool:
        read = [b for p in launch.pointers if not p.writes for b in p.buffer.with_contents()]
        builds_on_waiting = any(self.awaited[buffer] for buffer in read)
        return isinstance(launch.kernel, Loop) and (launch.cycles < 500 or not builds_on_waiting)

    def _wake(self, user: Launch) -> list[Launch]:
        """Take all that `user` depends on off the waiting list."""
        woken, pending = [], [user]
        while pending:
            pointers = [p for p in pending.pop().pointers if p.buffer is not self.alarm]
            buffers = [buffer for p in pointers for buffer in p.buffer.with_contents()]
            for buffer in buffers + [self.alarm] * (user.kernel is None):
                for launch in self.awaited.pop(buffer, ()):
                    if launch in self.waiting:
                        woken.append((self.waiting.pop(launch), launch))
                        pending.append(launch)
        return [launch for _, launch in sorted(woken)]

    def _place_before(self, launches: list[Launch], user: Launch, host: Stage) -> None:
        """In `host` if they cover the same rows as `user`, else in stages just before it."""
        reaches: dict[Buffer, set[int | None]] = defaultdict(set)
        for launch in (*launches, user):
            for pointer in launch.pointers:
                reaches[pointer.buffer].add(reach(launch, pointer))
        before: list[Launch] = []
        chained: list[Launch] = []
        for launch in reversed(launches):
            written = {p.buffer for p in launch.pointers if p.writes} - {self.alarm}
            own_part = all(
                len(reaches[b]) == 1 and None not in reaches[b] and b.within is None
                for b in written
            )
            feeds_earlier = any(p.buffer in written for other in before for p in other.pointers)
            new = _stage_for(launch)
            may_chain = own_part and not feeds_earlier and user.kernel is not None
            if may_chain and _can_join(host, new, self.threads, True):
                _narrow(host, new)
                chained.append(launch)
            else:
                before.append(launch)
        for launch in reversed(before):
            stage = _stage_for(launch)
            last = host.preparations[-1] if host.preparations else stage
            if self._needs(launch).get(last) and _can_join(last, stage, self.threads, True):
                _narrow(last, stage)
                stage = last
            else:
                stage.launches, stage.position = [], host.position
                host.preparations.append(stage)
            self._record(launch, stage)
        for launch in reversed(chained):
            self._record(launch, host)

    def _record(self, launch: Launch, stage: Stage) -> None:
        stage.launches.append(launch)
        for pointer in launch.pointers:
            if pointer.writes and pointer.buffer is not self.alarm:
                self.writes[pointer.buffer].add((stage, reach(launch, pointer)))


def _shared_bytes(launch: Launch) -> int:
    return sum(p.buffer.nbytes for p in launch.pointers if not p.step)


def _is_stacked(launch: Launch) -> bool:
    """Whether a task takes its rows of many small products, whose operands stream by in turn."""
    kernel = launch.kernel
    return isinstance(kernel, Contraction) and kernel.split == "rows" and bool(kernel.outer)


def _stage_for(launch: Launch) -> Stage:
    touched = {p.buffer: min(abs(p.step) * launch.units, p.buffer.size) for p in launch.pointers}
    own_bytes = sum(buffer.dtype.itemsize * size for buffer, size in touched.items())
    most, kernel = launch.units, launch.kernel
    if isinstance(kernel, Contraction) and kernel.split == "rows":
        # Each task reads all of the other operand, so it needs enough rows to make that pay.
        rows = 24 if _shared_bytes(launch) < _CHAINED_OPERAND_BYTES else 96
        most = min(most, kernel.height // (ROWS_PER_TASK if _is_stacked(launch) else rows))
    most = max(most, 1)
    return Stage([launch], launch.units, min(math.ceil(own_bytes / _TASK_BYTES), most), most)


def _can_join(host: Stage, new: Stage, threads: int, is_adjacent: bool) -> bool:
    (launch,) = new.launches
    if launch.kernel is None:
        return False
    is_product = isinstance(launch.kernel, Contraction) and not _is_stacked(launch)
    is_large = is_product and _shared_bytes(launch) > _CHAINED_OPERAND_BYTES
    is_light = launch.cycles < 2e6 or _shared_bytes(launch) <= 1 << 16 or _is_stacked(launch)
    if is_large or not (is_adjacent or is_light):
        return False
    units = math.gcd(host.units, new.units)
    least = max(host.least_tasks, new.least_tasks)
    most = min(host.most_tasks, new.most_tasks, units)
    balanced = units % threads == 0 or units >= 4 * threads or units == host.units == new.units
    # Examples that outgrow the L2 cache still gain from a chain, but not at the price of few tasks.
    slack = 32 if most >= 4 * threads else 4
    return least <= slack * max(most, min(threads, units)) and balanced


def _narrow(host: Stage, new: Stage) -> None:
    host.units = math.gcd(host.units, new.units)
    host.least_tasks = max(host.least_tasks, new.least_tasks)
    host.most_tasks = min(host.most_tasks, new.most_tasks)


def _cut(stage: Stage, threads: int) -> None:
    stage.threads = max(min(threads, int(2 * stage.cycles / _CYCLES_WORTH_SHARING), stage.units), 1)
    wanted_rounds = math.ceil(stage.least_tasks / stage.threads)
    rounds = max(min(wanted_rounds, stage.most_tasks // stage.threads), 1)
    size = math.ceil(stage.units / (rounds * stage.threads))
    # Tasks should begin on cache lines, and equal tasks need no second kernel for the last one.
    steps = [
        launch.units // stage.units * p.step
        for launch in stage.launches
        for p in launch.pointers
        if p.writes
    ]
    line = max(16 // math.gcd(16, step) for step in steps)
    line = line if size >= 4 * line else 1
    candidates = range(math.ceil(size / line) * line, size * 2 // 3, -line)
    even = (n for n in candidates if stage.units % (n * stage.threads) == 0)
    size = next(even, candidates[0])

    def longest_share(size: int) -> int:
        whole, rest = divmod(stage.units, size)
        return math.ceil(whole / stage.threads) * size + rest * (whole % stage.threads == 0)

    def cost(other: int) -> float:
        """An odd task needs kernels of its own, a thin one rereads more, a thick one spills."""
        is_odd, is_thin = stage.units % other > 0, stage.units > other * stage.most_tasks * 1.25
        growth = max(other / size - 1, 0)
        return longest_share(other) * (1 + 0.04 * is_odd + 0.15 * is_thin + 0.15 * growth)

    if stage.units % (size * stage.threads) and stage.units < 256 * stage.threads:
        nearby = sorted(range(max(size // 3, 1), 2 * size + 2), key=lambda n: abs(n - size))
        size = min(
            [n for n in nearby if n % line == 0 and n <= stage.units], key=cost, default=size
        )
    stage.units_per_task = min(size, stage.units)
    stage.threads = min(stage.threads, stage.tasks)
