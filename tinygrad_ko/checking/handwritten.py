"""Checking a plain NumPy function against the gradient that its author computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.comparison import Claim, Subject, examine
from tinygrad_ko.checking.replay import generators_of, named_leaves
from tinygrad_ko.checking.report import GradcheckReport, failure, listed, undecided
from tinygrad_ko.checking.slopes import EPSILON
from tinygrad_ko.core.tensor import Tensor, check_dtype
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run


def _array(value: Any) -> Array:
    array = np.asarray(value.numpy() if isinstance(value, Tensor) else value)
    check_dtype(array.dtype)
    return array


def _precision(value: Any) -> float:
    dtype = _array(value).dtype
    return max(float(np.finfo(dtype).eps), EPSILON) if dtype.kind == "f" else EPSILON


class HandwrittenCheck:
    """One call of `gradcheck` with `gradient=`."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any], gradient: Any) -> None:
        self._f, self._gradient, self._single = f, gradient, len(args) == 1
        self._names, self._leaves, self._structure = named_leaves(f, args)
        self._generators = generators_of(f, args, gradient)
        self._positions: list[int] = []
        self._given = self._per_leaf(self._call(gradient, []) if callable(gradient) else gradient)
        self._positions = [i for i, grad in enumerate(self._given) if grad is not None]

    def _per_leaf(self, gradient: Any) -> list[Array | None]:
        """The gradient of each leaf of the arguments; None for one that is not to be checked."""
        trees_given = [gradient] if self._single else gradient
        branches = self._structure.children
        if not isinstance(trees_given, list | tuple):
            trees_given = [trees_given]
        if len(trees_given) > len(branches):
            raise ValueError(f"Got {len(trees_given)} gradients for {len(branches)} argument(s).")
        found: list[Array | None] = []
        for branch, tree in zip(branches, [*trees_given, *[None] * len(branches)], strict=False):
            if branch.kind in (list, tuple) and isinstance(tree, np.ndarray):
                tree = tree.tolist()  # the argument is a list of numbers
            given = (
                [None] * len(branch.paths()) if tree is None else branch.match(tree, "gradient=")
            )
            found += [None if grad is None else _array(grad).copy() for grad in given]
        return found

    def _call(self, function: Callable[..., Any], arrays: list[Array], passed: bool = True) -> Any:
        """`function` with `arrays` for the checked leaves, also in place: it may read those."""
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
        originals = []
        with dry_run(self._generators) as undo, np.errstate(all="ignore"):
            try:
                for position, array in zip(self._positions, arrays, strict=True):
                    leaf = self._leaves[position]
                    if isinstance(leaf, Tensor):
                        undo.remember(leaf)
                        leaf._array = array
                        continue
                    if passed:
                        leaves[position] = array.copy() if hasattr(leaf, "flags") else array[()]
                    if _is_float_array(leaf):
                        originals.append((leaf, leaf.copy()))
                        leaf[...] = array
                result = function(*self._structure.build(leaves))
                return trees.map_leaves(_detached, result)
            finally:
                for leaf, original in reversed(originals):
                    leaf[...] = original

    def _forward(self, arrays: list[Array], passed: bool = True) -> Array:
        result = self._call(self._f, arrays, passed)
        # As in CS231n, a function may return (out, cache) or (loss, grads).
        return _array(result[0] if isinstance(result, tuple) else result)

    def _backward(self, arrays: list[Array], weights: Array) -> Claim:
        given = self._given
        if callable(self._gradient):
            given = self._per_leaf(self._call(self._gradient, arrays))
        return Claim([np.array(given[position], dtype=float) for position in self._positions])

    def report(self, upstream: Any, rtol: float) -> GradcheckReport:
        """The verdict, for the incoming gradient `upstream`."""
        names = [self._names[position] for position in self._positions]
        inputs = [_array(self._leaves[position]).astype(float) for position in self._positions]
        if not any(x.size for x in inputs):
            return GradcheckReport("inconclusive", "there is no gradient to check.")
        given = [_array(self._given[position]) for position in self._positions]
        for name, x, grad in zip(names, inputs, given, strict=True):
            if grad.shape != x.shape:
                summary = f"the gradient of {name} has shape {grad.shape}, not {x.shape}."
                pattern = "transposed" if grad.shape == x.shape[::-1] else None
                report = GradcheckReport("fail", summary, pattern=pattern)
                return report.adding("pattern", pattern or "")
        output = self._forward(inputs)
        weights = _incoming(upstream, output)
        if not weights.any():
            return GradcheckReport("inconclusive", "upstream is zero, and so is any gradient.")
        if not np.array_equal(output, self._forward(inputs), equal_nan=True):
            return GradcheckReport("inconclusive", "f gives another result at each call.")
        leaves = [self._leaves[position] for position in self._positions]
        epsilon = max(map(_precision, [*leaves, *given]))
        subject = Subject(
            inputs,
            self._forward,
            self._backward,
            rtol=max(rtol, 500 * epsilon),
            weights=weights,
            movable=callable(self._gradient),
            epsilon=epsilon,
            input_epsilon=self._input_precision(inputs),
        )
        findings = examine(subject)
        for finding, name in zip(findings, names, strict=True):
            if finding.status == "fail":
                report = failure(finding, f"the gradient of {name} is wrong.", name)
                others = [names[x.input] for x in findings if x.status == "fail"][1:]
                right = [names[x.input] for x in findings if x.status == "pass"]
                return report.adding("also wrong", listed(others)).adding("right", listed(right))
        if np.isnan(output).any():
            summary = "the result of f holds NaN: the point lies outside its domain."
            return GradcheckReport("inconclusive", summary)
        doubt = undecided(findings, names)
        if doubt is not None:
            return doubt
        return GradcheckReport("pass", f"the gradient of {listed(names)} is right.")

    def _input_precision(self, inputs: list[Array]) -> float:
        """That of the caller's own arrays, if `f` reads those and not the float64 copies."""
        leaves = [self._leaves[position] for position in self._positions]
        precision = max((_precision(x) for x in leaves if _is_float_array(x)), default=EPSILON)
        if precision == EPSILON:
            return EPSILON
        moved = [x * 1.01 + 0.01 * np.random.default_rng(0).random(x.shape) for x in inputs]
        here, there = self._forward(inputs, passed=False), self._forward(moved, passed=False)
        return EPSILON if np.array_equal(here, there, equal_nan=True) else precision


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.flags.writeable


def _detached(value: Any) -> Any:
    """A result may be a view of an array that is about to be restored."""
    return _array(value).copy() if isinstance(value, np.ndarray | Tensor) else value


def _incoming(upstream: Any, output: Array) -> Array:
    if upstream is None and output.size != 1:
        raise ValueError(
            f"f returns an array of shape {output.shape}. Pass upstream=, the incoming gradient "
            "of that shape from which yours was computed."
        )
    weights = np.ones(output.shape) if upstream is None else _array(upstream).astype(float)
    if weights.shape != output.shape and not weights.size == output.size == 1:
        raise ValueError(f"upstream has shape {weights.shape}, but f returns {output.shape}.")
    return weights.reshape(output.shape)
