"""The Program of a function for inference, which must follow from its inputs' shapes alone."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.core.dtypes import is_numeric
from tinygrad_ko.core.modes import observing, using
from tinygrad_ko.core.origin import Source, current_source
from tinygrad_ko.core.tensor import Tensor, as_tensor, wrap
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.onnx.graph import ExportError
from tinygrad_ko.ops.random import _state as random_state
from tinygrad_ko.program.abstract import AbstractTracer
from tinygrad_ko.program.ir import Equation, Program, Var


class _Refusal(BaseException):
    """An `ExportError` on its way out. No `except` in the function may swallow it."""


class _Tracer(AbstractTracer):
    def __init__(self) -> None:
        super().__init__()
        self.from_inputs: set[Var] = set()
        #: For each value from outside that was overwritten, its Tensor and the user's line.
        self.overwritten: dict[Var, tuple[weakref.ref[Tensor], Source]] = {}

    def append(self, equation: Equation) -> None:
        if not self.from_inputs.isdisjoint(equation.variables):
            self.from_inputs.update(equation.results)
        super().append(equation)

    def read(self, tensor: Tensor, how: str) -> None:
        if self.var_of(tensor) in self.from_inputs:
            raise _Refusal(
                f"Cannot export {how} (at {current_source()}): a file would keep what Python did "
                "with this example's value. Use tk.where, tk.cond or tk.while_loop."
            )
        super().read(tensor, how)

    def write(self, tensor: Tensor, value: Tensor, in_place: bool) -> None:
        if tensor is random_state:
            raise _Refusal(
                f"Cannot export a random draw (at {current_source()}). Pass the random numbers as "
                "an input, and give dropout training=self.training."
            )
        if (var := self.var_of(tensor)) in self.inputs and var not in self.from_inputs:
            self.overwritten.setdefault(var, (weakref.ref(tensor), current_source()))


def trace(
    function: Callable[[list[Tensor]], Any], arrays: Sequence[Any], weights: Mapping[str, Tensor]
) -> tuple[Program, list[str]]:
    """The Program of `function` of `arrays`, and the names of its outputs."""
    tracer, tensors = _Tracer(), [wrap(np.array(x)) for x in arrays]
    inputs = list(map(tracer.add_input, tensors))
    tracer.from_inputs.update(inputs)
    try:
        outputs, names = _run(tracer, function, tensors)
    except _Refusal as refusal:
        raise ExportError(*refusal.args) from None
    program = tracer.closed_program(outputs, inputs)
    # A Tensor that was read, was written to, and outlives the call is state.
    suspects = [pair for var, pair in tracer.overwritten.items() if var in program.constants]
    if any(reference() is not None for reference, _ in suspects):
        gc.collect()
    for reference, source in suspects:
        if (state := reference()) is not None:
            name = next((name for name, x in weights.items() if x is state), "a Tensor")
            raise ExportError(
                f"Cannot export a change to {name} (at {source}): a file keeps no state between "
                "calls. Pass it as an input, and return its new value."
            )
    return program, names


def _run(
    tracer: _Tracer, function: Callable[[list[Tensor]], Any], tensors: list[Tensor]
) -> tuple[list[Var], list[str]]:
    with (
        using(observers=(), records=False),
        dry_run(),
        observing(tracer),
        np.errstate(all="ignore"),
    ):
        returned = function(tensors)
        leaves, structure = trees.flatten(returned, skip_none=True)
        if not leaves or not all(map(is_numeric, leaves)):
            raise ExportError(
                "To be exported, a model must return arrays, alone or in tuples, lists and dicts, "
                f"but it returned a {type(returned).__name__}."
            )
        outputs = [tracer.var_of(as_tensor(x)) for x in leaves]
    if isinstance(returned, dict) and len(returned) == len(leaves):
        return outputs, list(map(str, returned))
    return outputs, [f"output{path}" for path in structure.paths()]
