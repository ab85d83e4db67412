"""Tells users what the compiler made of their function."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tinygrad_ko.compiler.cpu.transposition import is_transposition
from tinygrad_ko.compiler.kernels import Contraction, Launch
from tinygrad_ko.compiler.routines import Jobs
from tinygrad_ko.compiler.runtime.executable import Plan


class OpReport(NamedTuple):
    """What became of one op that the function called."""

    name: str
    kernels: tuple[int, ...]  # none for a free view, or for a value that nothing uses
    through_numpy: bool


def _lengths(lengths: list[int]) -> str:
    return "×".join(map(str, lengths)) or "1"


def describe(launch: Launch, plan: Plan) -> str:
    """One line: the kind of kernel, its shape, and the ops that it does."""
    kernel = launch.kernel
    if kernel is None:
        work = "through NumPy"
    elif isinstance(kernel, Jobs):
        work = f"{kernel.length} × {kernel.routine}"
    elif isinstance(kernel, Contraction):
        groups = (kernel.outer + kernel.rows, (kernel.column,), kernel.inner)
        rows, columns, inner = (_lengths([axis.length for axis in group]) for group in groups)
        work = f"{'tiles' if kernel.panel else 'dot products'} ({rows}) × {columns} over {inner}"
    else:
        kind = "transposition" if is_transposition(kernel) else "loop"
        kind = "Winograd transform" if launch.statements[0].kind == "transform" else kind
        work = f"{'reduction' if kernel.carried else kind} {_lengths(list(kernel.shape))}"
    calls = dict.fromkeys(statement.call for statement in launch.statements)
    equations = plan.program.equations
    names = dict.fromkeys(equations[call].op.name for call in calls if call < len(equations))
    return f"{work}: {', '.join(names) or 'copy'}"


class Explanation:
    """`str()` lists the stages and their kernels, and says why calls run eagerly."""

    def __init__(
        self,
        plan: Plan | None,
        reason: str | None,
        fallbacks: Mapping[str, int],
        padding: str | None = None,
    ) -> None:
        #: Why this call runs eagerly, if it does. Kernels are then those that it may get later.
        self.reason = reason
        #: The range of lengths that this call shares its code with, if it is padded.
        self.padding = padding
        #: For each reason, how many of the function's calls so far ran eagerly.
        self.fallbacks = dict(fallbacks)
        #: What was traced, or None if nothing was. Printing it lists its equations.
        self.program = None if plan is None else plan.program
        #: One line for each kernel, in the order in which they run.
        self.kernels: list[str] = []
        #: The names of the ops that have no native code.
        self.through_numpy: list[str] = []
        #: One report for each op that the function called, those of its backward pass included.
        self.ops: list[OpReport] = []
        self._plan = plan
        if plan is not None:
            self._describe(plan)

    def _describe(self, plan: Plan) -> None:
        launches = [launch for stage in plan.stages if not stage.loop for launch in stage.launches]
        self._numbers = {launch: number for number, launch in enumerate(launches)}
        self.kernels = [describe(launch, plan) for launch in launches]
        self.through_numpy = [
            launch.statements[0].op for launch in launches if launch.kernel is None
        ]
        kernels: dict[int, dict[int, None]] = defaultdict(dict)
        numpy_calls = set()
        for number, launch in enumerate(launches):
            for statement in launch.statements:
                if launch.kernel is None:
                    numpy_calls.add(statement.call)
                else:
                    kernels[statement.call][number] = None
        self.ops = [
            OpReport(equation.op.name, tuple(kernels[i]), i in numpy_calls)
            for i, equation in enumerate(plan.program.equations)
            if equation.origin is not None
        ]

    @property
    def statements(self) -> str:
        """What the Program was lowered to, with the buffers numbered in order of appearance."""
        numbers: dict[str, int] = {}
        text = "\n".join(map(repr, self._plan.lowered.statements if self._plan else ()))
        return re.sub(r"\bb\d+", lambda name: f"b{numbers.setdefault(name[0], len(numbers))}", text)

    def __str__(self) -> str:
        lines = [f"This call runs eagerly, since {self.reason}."] if self.reason else []
        lines += [f"It is padded, so that one variant serves {self.padding}."] * bool(self.padding)
        lines += [f"{n} call(s) ran eagerly, since {why}." for why, n in self.fallbacks.items()]
        return "\n".join(lines + (self._stages(self._plan) if self._plan else []))

    def _stages(self, plan: Plan) -> list[str]:
        distinct = len({code.body for code in plan.kernels()})
        lines = [
            f"{len(self.ops)} ops in {len(plan.code)} native kernels ({distinct} distinct), "
            f"{plan.workspace_bytes / 1024:,.0f} KiB of workspace",
            f"through NumPy: {', '.join(dict.fromkeys(self.through_numpy)) or 'nothing'}",
        ]
        for number, stage in enumerate(plan.stages):
            if stage.loop is not None:
                name = stage.launches[0].statements[0].op
                lines.append(f"{'begin' if number == stage.loop[0] else 'end'} {name}")
                continue
            sharing = f", {stage.tasks} tasks on {stage.threads} threads"
            lines.append(f"stage {number}{sharing if stage.threads > 1 else ''}")
            numbers = [self._numbers[launch] for launch in stage.launches]
            lines += [f"  {i:3} {self.kernels[i]}" for i in numbers]
        return lines

    __repr__ = __str__
