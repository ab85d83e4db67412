"""What `draw` is given, as a `Trace`: ops with their names, values and gradients."""

from __future__ import annotations

import difflib
import math
from types import FrameType
from typing import Any

from tinygrad_ko import trees
from tinygrad_ko.compiler import jit
from tinygrad_ko.compiler.explain import OpReport
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.diagrams import arguments, gradients, naming
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.diagrams.selecting import select
from tinygrad_ko.diagrams.steps import LEAF, Trace
from tinygrad_ko.program.ir import Equation, Var

_SMALL_OPS, _SMALL_ELEMENTS = 40, 10**6


class Capture:
    """The trace of a function, or the graph behind Tensors, a report or an error."""

    def __init__(
        self,
        target: Any,
        args: tuple[Any, ...],
        caller: FrameType,
        fused: bool = False,
        internals: bool = False,
    ) -> None:
        self._internals = internals
        self._notes: list[str] = []
        self._kernels: dict[Var, OpReport] = {}
        self._integers: list[tuple[str, int, Var | None]] = []
        namespaces = [caller.f_locals, caller.f_globals]
        if callable(target):
            results = self._run(target, args, namespaces, fused)
        elif args or fused:
            raise TypeError(
                "Arguments and overlay='fusion' need a function, as in draw(f, *args). "
                "To write a file, pass to='graph.svg'."
            )
        else:
            results = self._read(target, namespaces)
        self._outputs = [(path, self._recorder.var_of(x)) for path, x in results]
        self._tracked = [x for _, x in results if x.requires_grad]
        if fused or not results:
            self._outputs += self._effects()

    def _run(
        self, function: Any, args: tuple[Any, ...], namespaces: naming.Namespaces, fused: bool
    ) -> list[tuple[str, Tensor]]:
        # This comes first because it may leave state behind, which changes the ops of later calls.
        explained = _explained(function, args) if fused else None
        self._recorder, returned, self._integers = arguments.run(function, args, as_given=fused)
        results, equations = _tensors(returned), self._recorder.equations
        if not equations and not results:
            raise ValueError("The function applied no op to a Tensor, so there is nothing to draw.")
        own = [{"self": getattr(function, "__self__", function)}]
        own += [frame.f_locals for frame in self._recorder.frames]
        naming.name(self._recorder, [*own, *namespaces, getattr(function, "__globals__", {})])
        if explained is not None:
            self._kernels = _kernels_of(equations, explained)
        return results

    def _read(self, target: Any, namespaces: naming.Namespaces) -> list[tuple[str, Tensor]]:
        self._recorder = recorder = Recorder()
        if hasattr(target, "node") and hasattr(target, "output"):
            headline = str(target).partition("\n")[0]
            if target.output is None:
                raise ValueError(f"No op is blamed, so there is no graph to draw: {headline}")
            recorder.blamed, self._notes, target = target.node, [headline], target.output
        results = _tensors(target)
        if not results:
            raise TypeError(
                "draw takes a Tensor, a function or Module with its arguments, a failed gradcheck "
                f"report or an AnomalyError, but got {type(target).__name__}."
            )
        nodes = [tensor._node for _, tensor in results if tensor._node is not None]
        if not nodes:
            raise ValueError(
                "This Tensor has no graph: nothing it was computed from requires a gradient, or it "
                "was made under no_grad() or jit. tk.draw(f, *args) draws any function."
            )
        recorder.read_graph(nodes)
        for _, tensor in results:
            recorder.var_of(tensor)
        naming.name_copies(recorder, naming.name(recorder, namespaces))
        return results

    def _effects(self) -> list[tuple[str, Var]]:
        """What a function leaves behind: new values, or else gradients, or else its last result."""
        recorder, effects = self._recorder, []
        latest = {(id(x), is_grad): (x, var) for x, is_grad, var in recorder.effects}
        for (identity, is_grad), (target, var) in latest.items():
            name = recorder.name_of(recorder.find(target))
            if name and not (is_grad and (identity, False) in latest):
                effects.append((f"{name}.grad" if is_grad else f"new {name}", var))
        if not effects and not self._outputs:
            return [("output", recorder.equations[-1].results[0])]
        return effects

    @property
    def is_small(self) -> bool:
        """Whether the ops of a backward pass can be had, and would be few enough to read."""
        recorder = self._recorder
        elements = sum(math.prod(var.shape) for var in recorder.values)
        is_small = len(recorder.equations) <= _SMALL_OPS and elements <= _SMALL_ELEMENTS
        released = any(node.released for node in recorder.nodes.values())
        return is_small and bool(self._tracked) and not released

    def forward(self, with_gradients: bool, required: bool = False) -> Trace:
        """The ops that lead to the outputs."""
        notes = []
        if not with_gradients:
            self._recorder.grads = {}
        elif self._tracked and not self._kernels:
            notes = gradients.add_gradients(self._recorder, self._tracked, required)
        trace = self._trace(self._outputs)
        trace.gradient_notes = notes
        return trace

    def with_backward(self) -> Trace:
        """Those, and the ops of the backward pass."""
        recorder = self._recorder
        if any(is_grad for _, is_grad, _ in recorder.effects):  # the function ran one itself
            recorder.grads = {}
            return self._trace(list(dict.fromkeys(self._outputs + self._effects())))
        forward = self._trace(self._outputs)
        start, results = gradients.record_backward(recorder, forward, self._tracked)
        recorder.grads = {}
        return self._trace(self._outputs + results, start)

    def _trace(self, outputs: list[tuple[str, Var]], seed: Var | None = None) -> Trace:
        trace, records = select(self._recorder, outputs, self._internals)
        for op in trace.ops if seed or self._kernels else ():
            assert op.equation is not None
            op.fusion = self._kernels.get(result := op.equation.results[0])
            op.backward = seed is not None and result.number > seed.number
        if seed is not None:
            records[seed].backward = True
        plain = [
            f"{name} = {value}"
            for name, value, var in self._integers
            if var is None or records[var].last_use == LEAF
        ]
        trace.notes = self._notes + [f"With {', '.join(plain)}."] * bool(plain)
        return trace


def _explained(function: Any, args: tuple[Any, ...]) -> Any:
    explained = (function if hasattr(function, "explain") else jit(function)).explain(*args)
    if not explained.ops:
        raise ValueError(f"jit has no kernels for this function: {explained}")
    return explained


def _kernels_of(equations: list[Equation], explained: Any) -> dict[Var, OpReport]:
    """What `jit` made of each op. All the ops of a native loop get that loop's kernels."""
    reports: list[OpReport] = explained.ops
    ours, theirs = [x.op.name for x in equations], [report.name for report in reports]
    if ours != theirs:
        compiled = [x for x in explained.program.equations if x.origin is not None]
        eager, native = (
            [(x.op.name, x.origin and x.origin[1:]) for x in each] for each in (equations, compiled)
        )
        matcher, aligned = difflib.SequenceMatcher(None, eager, native, autojunk=False), []
        for relation, start, stop, first, last in matcher.get_opcodes():
            block = reports[first:last]
            kernels = tuple(sorted({kernel for report in block for kernel in report.kernels}))
            whole = OpReport("", kernels, any(report.through_numpy for report in block))
            aligned += block if relation == "equal" else [whole] * (stop - start)
        reports = aligned
    return {var: x for each, x in zip(equations, reports, strict=True) for var in each.results}


def _tensors(tree: Any) -> list[tuple[str, Tensor]]:
    leaves, structure = trees.flatten(tree)
    paths = [path and f"output{path}" for path in structure.paths()]
    if isinstance(tree, dict) and len(tree) == len(leaves):
        paths = [str(key) for key in tree]
    return [(path, x) for path, x in zip(paths, leaves, strict=True) if isinstance(x, Tensor)]
