"""Running the function that is drawn, with its arrays and numbers as the inputs of the graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.arguments import named_leaves
from tinygrad_ko.checking.searching import generators_of
from tinygrad_ko.core.dtypes import is_numeric
from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar, raw, wrap
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.ops.elementwise import identity
from tinygrad_ko.program.ir import Var

_MAX_TRIALS = 8


class Run(NamedTuple):
    """One recorded call."""

    recorder: Recorder
    returned: Any
    #: For each integer argument, its name, its value, and its variable if it became a Tensor.
    integers: list[tuple[str, int, Var | None]]


def run(function: Callable[..., Any], args: tuple[Any, ...], as_given: bool) -> Run:
    """Record a call, and undo its effects. With `as_given`, numbers stay numbers.

    An integer may be a quantity, which belongs in the graph, or a count or an axis, which no Tensor
    can stand for. It becomes a Tensor if the function gives the same result that way.
    """
    leaves = trees.flatten(args)[0]
    integers = [i for i, x in enumerate(leaves) if _is_integer(x)]
    try:
        best = _run_once(function, args, (), as_given)
    except TypeError as error:
        if not _suit_signature(function, args):
            error.add_note("Pass example inputs, and any file by name: draw(model, x, to='g.svg').")
        raise
    if as_given or not integers:
        return best
    expected = best.returned
    chosen: list[int] = []
    singles = [[i] for i in integers] if 1 < len(integers) <= _MAX_TRIALS else []
    for more in (integers, *singles):
        try:
            trial = _run_once(function, args, chosen + more, as_given)
        except Exception:  # whatever the error is, these integers are needed as they are
            continue
        if _agree(trial.returned, expected):
            best, chosen = trial, chosen + more
        if chosen == integers:
            break
    return best


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _suit_signature(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether `args` suit the signature of `function`, as far as that is known."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*args)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # there is no signature
    return True


def _run_once(
    function: Callable[..., Any], args: tuple[Any, ...], converted: Collection[int], as_given: bool
) -> Run:
    recorder, integers, converted = Recorder(), [], set(converted)
    paths, leaves, structure = named_leaves(function, args)
    dtypes = [x.dtype for x in leaves if isinstance(x, np.ndarray | Tensor) and x.dtype.kind == "f"]
    dtype = np.result_type(*dtypes or [float])  # as a Python number would not widen an array
    for position, (path, given) in enumerate(zip(paths, leaves, strict=True)):
        value, var = given, None
        if position in converted or (isinstance(given, float | np.floating) and not as_given):
            value = np.array(given, given.dtype if isinstance(given, np.floating) else dtype)
        if isinstance(value, np.ndarray | Tensor):
            leaves[position] = tensor = _as_input(value, differentiable=not as_given)
            tensor._is_scalar = is_scalar(given)
            recorder.data.add(var := recorder.var_of(tensor))
            recorder.names[var] = getattr(given, "name", None) or path
        if _is_integer(given):
            integers.append((path, int(given), var))
    with dry_run(generators_of(function, args)), observing(recorder):
        returned = recorder.call(function, structure.build(leaves))
        return Run(recorder, trees.map_leaves(_kept, returned), integers)


def _as_input(value: Any, differentiable: bool) -> Tensor:
    tensor = value if isinstance(value, Tensor) else as_tensor(value)
    if differentiable and tensor.dtype.kind in "fc" and not tensor.requires_grad:
        return identity(wrap(tensor._array).requires_grad_())  # not a leaf, so it can be written to
    return tensor


def _kept(value: Any) -> Any:
    """A copy, because undoing the function's writes would reach the Tensor itself."""
    return wrap(value._array, value._node) if isinstance(value, Tensor) else value


def _agree(first: Any, second: Any) -> bool:
    ours, theirs = ([raw(x) for x in trees.flatten(y)[0] if is_numeric(x)] for y in (first, second))
    return len(ours) == len(theirs) and all(
        np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )
