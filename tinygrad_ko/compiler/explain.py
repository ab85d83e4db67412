"""Tells users what the compiler made of their function, and where its time goes."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture.trace import Source
from tinygrad_ko.compiler.capture.trials import Capture
from tinygrad_ko.compiler.emit.transposition import is_transposition
from tinygrad_ko.compiler.kernels import Contraction, Launch
from tinygrad_ko.compiler.memory import aligned_empty
from tinygrad_ko.compiler.program import Plan, Program, Workspace
from tinygrad_ko.graph import Array
from tinygrad_ko.tensor import Tensor


class OpReport(NamedTuple):
    """What became of one op that the function called."""

    name: str
    kernels: tuple[int, ...]  # none for a free view, or for a value that nothing uses
    through_numpy: bool


def _lengths(lengths: list[int]) -> str:
    return "×".join(map(str, lengths)) or "1"


def _describe(launch: Launch, plan: Plan) -> str:
    kernel = launch.kernel
    if kernel is None:
        work = "through NumPy"
    elif isinstance(kernel, Contraction):
        groups = (kernel.outer + kernel.rows, (kernel.column,), kernel.inner)
        rows, columns, inner = (_lengths([axis.length for axis in group]) for group in groups)
        work = f"{'tiles' if kernel.panel else 'dot products'} ({rows}) × {columns} over {inner}"
    else:
        kind = "transposition" if is_transposition(kernel) else "loop"
        work = f"{'reduction' if kernel.carried else kind} {_lengths(list(kernel.shape))}"
    calls = dict.fromkeys(statement.call for statement in launch.statements)
    names = dict.fromkeys(
        plan.tape.calls[call].op.name for call in calls if call < len(plan.tape.calls)
    )
    return f"{work}: {', '.join(names) or 'copy'}"


class Explanation:
    """`str()` lists the stages and their kernels."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        launches = [launch for stage in plan.stages for launch in stage.launches]
        self._numbers = {launch: number for number, launch in enumerate(launches)}
        #: One line for each kernel, in the order in which they run.
        self.kernels = [_describe(launch, plan) for launch in launches]
        #: The names of the ops that have no native code.
        self.through_numpy = [
            launch.statements[0].op for launch in launches if launch.kernel is None
        ]
        kernels: dict[int, dict[int, None]] = defaultdict(dict)
        fallbacks = set()
        for number, launch in enumerate(launches):
            for statement in launch.statements:
                if launch.kernel is None:
                    fallbacks.add(statement.call)
                else:
                    kernels[statement.call][number] = None
        #: One report for each op that the function called, those of its backward pass included.
        self.ops = [
            OpReport(entry.op.name, tuple(kernels[i]), i in fallbacks)
            for i, entry in enumerate(plan.tape.calls)
            if i not in plan.tape.number_calls
        ]

    def __str__(self) -> str:
        plan = self._plan
        distinct = len({code.body for code in plan.kernels()})
        lines = [
            f"{len(self.ops)} ops in {len(plan.code)} native kernels ({distinct} distinct), "
            f"{plan.workspace_bytes / 1024:,.0f} KiB of workspace",
            f"through NumPy: {', '.join(dict.fromkeys(self.through_numpy)) or 'nothing'}",
        ]
        for number, stage in enumerate(plan.stages):
            lines.append(
                f"stage {number}"
                + f", {stage.tasks} tasks on {stage.threads} threads" * (stage.threads > 1)
            )
            lines += [
                f"  {self._numbers[x]:3} {self.kernels[self._numbers[x]]}" for x in stage.launches
            ]
        return "\n".join(lines)

    __repr__ = __str__


class KernelTime(NamedTuple):
    description: str
    runs: int  # how many kernels of the program are described alike
    seconds: float  # summed over those and over threads
    multiply_adds: int


@dataclass(repr=False)
class Profile:
    """`str()` lists the kernels, slowest first."""

    seconds: float  # of one native call
    kernels: list[KernelTime]

    def __str__(self) -> str:
        busy = sum(kernel.seconds for kernel in self.kernels) or 1
        lines = [
            f"{self.seconds * 1e6:,.1f} µs a call, {busy * 1e6:,.1f} µs of work in all threads"
        ]
        lines.append("        µs  share  GFLOP/s  runs  kernel")
        for description, runs, seconds, multiply_adds in self.kernels:
            rate = f"{2e-9 * multiply_adds / seconds:.0f}" if multiply_adds and seconds else ""
            lines.append(
                f"{seconds * 1e6:10,.1f} {seconds / busy:6.1%} {rate:>8} {runs:5}  {description}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def _present_value(source: Source, capture: Capture) -> Array:
    value = (
        capture.call.inputs()[source.holder] if isinstance(source.holder, int) else source.holder
    )
    if source.kind == "live":
        value = source.holder[0][source.holder[1]]
    value = value.grad if source.kind == "grad" else value
    array = aligned_empty(source.slot.shape, source.slot.dtype)
    array[...] = value.numpy() if isinstance(value, Tensor) else value
    return array


def profile(program: Program, capture: Capture, seconds: float = 0.3) -> Profile:
    """Run `program` for about `seconds`, with a clock read after each kernel."""
    plan = program.plan
    launches = list(plan.code)
    columns = {launch: column for column, launch in enumerate(launches, 2)}
    ticks = np.zeros((plan.threads, len(launches) + 32), np.int64)  # last reading, idle, kernels

    def tick(launch: Launch | None) -> list[int]:
        places = [0, 1 if launch is None else columns[launch]]
        pointers = [
            [program.externals + 1, ticks.ctypes.data + 8 * i, 0, ticks.strides[0]] for i in places
        ]
        return [program.pool.tick, 0, 2, *pointers[0], *pointers[1]]

    workspace = Workspace(program, program.write_tables(tick))
    arrays = [_present_value(source, capture) for source in capture.sources]
    arrays += [aligned_empty(slot.shape, slot.dtype) for slot in plan.tape.outputs]
    call, calls = (workspace.header, *arrays), 0
    workspace.run(call)
    ticks[:, 1:], start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        workspace.run(call)
        calls += 1

    per_tick = elapsed / max(ticks[0, 1:].sum(), 1) / calls
    totals: dict[str, KernelTime] = {}
    for launch in launches:
        description = _describe(launch, plan)
        _, runs, spent, work = totals.get(description, ("", 0, 0.0, 0))
        spent += float(ticks[:, columns[launch]].sum() * per_tick)
        work += launch.kernel.multiply_adds if isinstance(launch.kernel, Contraction) else 0
        totals[description] = KernelTime(description, runs + 1, spent, work)
    return Profile(elapsed / calls, sorted(totals.values(), key=lambda kernel: -kernel.seconds))
