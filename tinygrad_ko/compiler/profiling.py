"""Tells users where the time of a compiled call goes."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinygrad_ko.compiler.capture.comparison import Capture
from tinygrad_ko.compiler.capture.trace import Source
from tinygrad_ko.compiler.explain import describe
from tinygrad_ko.compiler.kernels import Launch
from tinygrad_ko.compiler.runtime.executable import Executable, Plan
from tinygrad_ko.compiler.runtime.workspace import Workspace
from tinygrad_ko.compiler.schedule.memory import aligned_empty
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array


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
            f"{self.seconds * 1e6:,.1f} us a call, {busy * 1e6:,.1f} us of work in all threads"
        ]
        lines.append("        us  share  GFLOP/s  runs  kernel")
        for description, runs, seconds, multiply_adds in self.kernels:
            rate = f"{2e-9 * multiply_adds / seconds:.0f}" if multiply_adds and seconds else ""
            lines.append(
                f"{seconds * 1e6:10,.1f} {seconds / busy:6.1%} {rate:>8} {runs:5}  {description}"
            )
        return "\n".join(lines)

    __repr__ = __str__


def _present_value(source: Source, capture: Capture) -> Array:
    value = source.holder
    if isinstance(value, int):
        value = capture.call.inputs()[value]
    if source.kind == "symbol":
        value = source.array
    value = value.grad if source.kind == "grad" else value
    array = aligned_empty(source.var.shape, source.var.dtype)
    array[...] = value.numpy() if isinstance(value, Tensor) else value
    return array


def _repeats(plan: Plan) -> Counter[Launch]:
    """How often a call runs each launch. Where a condition decides, that is not known: 0."""
    found, trips = Counter[Launch](), [1]
    for position, stage in enumerate(plan.stages):
        if stage.loop is None:
            found.update(dict.fromkeys(stage.launches, trips[-1]))
        elif position == stage.loop[0]:
            loop = stage.launches[0].statements[0].detail
            trips.append(trips[-1] * loop.trips * (loop.condition is None))
        else:
            trips.pop()
    return found


def profile(executable: Executable, capture: Capture, seconds: float = 0.3) -> Profile:
    """Run `executable` for about `seconds`, with a clock read after each kernel."""
    plan = executable.plan
    launches = [
        x for stage in plan.stages[: plan.ends[1]] for x in stage.launches if x in plan.code
    ]
    columns: dict[Launch | None, int] = {
        launch: column for column, launch in enumerate(launches, 2)
    }
    ticks = np.zeros((plan.threads, len(launches) + 32), np.int64)  # last reading, idle, kernels

    def tick(launch: Launch | None) -> list[int]:
        places = [0, columns.get(launch, 1)]
        pointers = [
            [executable.absolute_base, ticks.ctypes.data + 8 * i, 0, ticks.strides[0]]
            for i in places
        ]
        return [executable.pool.tick, 0, 2, *pointers[0], *pointers[1]]

    workspace = Workspace(executable, executable.write_tables(tick))
    arrays = [_present_value(source, capture) for source in capture.sources]
    arrays += [aligned_empty(var.shape, var.dtype) for var in plan.program.outputs]
    for update in plan.updates:
        arrays[update.after] = arrays[update.before]

    def run() -> None:
        workspace.run((workspace.header, *arrays))
        if plan.updates:
            executable.pool.run((workspace.late_header, *arrays))

    run()
    ticks[:, 1:], start, calls = 0, time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds or not calls:
        run()
        calls += 1

    per_tick = elapsed / max(ticks[0, 1:].sum(), 1) / calls
    repeats = _repeats(plan)
    totals: dict[str, KernelTime] = {}
    for launch in launches:
        description = describe(launch, plan)
        _, runs, spent, work = totals.get(description, ("", 0, 0.0, 0))
        spent += float(ticks[:, columns[launch]].sum() * per_tick)
        work += getattr(launch.kernel, "multiply_adds", 0) * repeats[launch]
        totals[description] = KernelTime(description, runs + 1, spent, work)
    return Profile(elapsed / calls, sorted(totals.values(), key=lambda kernel: -kernel.seconds))
