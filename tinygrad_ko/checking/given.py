"""A plain NumPy function, with the gradient that its author passes to `gradcheck`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.arguments import named_leaves
from tinygrad_ko.checking.comparison import Status
from tinygrad_ko.checking.handwritten import Layer, Variable, to_array
from tinygrad_ko.checking.precision import precision_of
from tinygrad_ko.checking.report import GradcheckReport
from tinygrad_ko.checking.searching import generators_of
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run


class GivenGradient(Layer):
    """`f(*args)` and `gradient=`, which holds arrays or is a function of the same arguments."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], gradient: Any, upstream: Any
    ) -> None:
        self._f, self._gradient = f, gradient
        names, self._leaves, self._structure = named_leaves(f, args)
        self.code, self.can_move = (f, gradient), callable(gradient)
        self._generators = generators_of(f, args, gradient)
        self._positions: list[int] = []
        given = self._per_leaf(self._call(gradient, []) if callable(gradient) else gradient)
        self._positions = [i for i, grad in enumerate(given) if grad is not None]
        self._given = given
        values = [to_array(self._leaves[i]) for i in self._positions]
        pairs = zip(self._positions, values, strict=True)
        self.variables = [Variable(names[i], x.astype(float)) for i, x in pairs]
        self.epsilon = precision_of([x for x in values if x.dtype.itemsize < 8])
        pairs_given = zip(names, self._leaves, given, strict=True)
        self._skipped = [
            name for name, x, grad in pairs_given if grad is None and _is_float_array(x)
        ]
        self.notes = (("unchecked", ", ".join(self._skipped)),) if self._skipped else ()
        if self.variables:
            result = self._call(f, [x.value for x in self.variables])
            several = isinstance(result, tuple | dict) and _holds_several(upstream, result)
            self._count = len(upstream) if several else 0
            self._keys = list(upstream) if several and isinstance(upstream, dict) else None
            parts = trees.flatten(upstream)[0] if several else [upstream]
            outputs = self._outputs(result)
            if len(parts) != len(outputs):
                raise ValueError(f"upstream has {len(parts)} arrays for {len(outputs)} outputs.")
            self.upstream = [_fitted(*pair) for pair in zip(parts, outputs, strict=True)]

    def blank_report(self) -> GradcheckReport:
        """The report for a `gradient` that holds nothing but None."""
        inputs: dict[str, Status] = dict.fromkeys(self._skipped, "fail")
        report = GradcheckReport("fail", "gradient= holds no gradient, only None.", inputs=inputs)
        return report.adding(
            "advice", "Finish the backward pass. tk.check_layer can run it for you."
        )

    def _per_leaf(self, gradient: Any) -> list[Array | None]:
        """The gradient of each leaf of the arguments, or None for one that is to be skipped."""
        branches = self._structure.children
        per_argument = len(branches) > 1 and isinstance(gradient, list | tuple)
        given = list(gradient) if per_argument else [gradient]
        found: list[Array | None] = []
        for branch, tree in zip(branches, given, strict=False):
            if branch.kind in (list, tuple) and isinstance(tree, np.ndarray):
                tree = tree.tolist()  # the argument is a list of numbers
            grads = (
                [None] * len(branch.paths()) if tree is None else branch.match(tree, "gradient=")
            )
            found += [None if grad is None else to_array(grad) for grad in grads]
        left_out = self._leaves[len(found) :]
        is_short = any(map(_is_float_array, left_out)) and any(x is not None for x in found)
        if len(given) > len(branches) or is_short:
            raise ValueError(
                f"Got {len(given)} gradient(s) for {len(branches)} argument(s). Give one for each, "
                "with None for any to skip, or let tk.check_layer run the backward pass."
            )
        return found + [None] * len(left_out)

    def _call(self, function: Callable[..., Any], values: list[Array]) -> Any:
        """Call with `values` as arguments. They are also written in place, where `f` may read."""
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
        originals = []
        with dry_run(self._generators) as undo:
            try:
                for position, value in zip(self._positions, values, strict=True):
                    leaf = self._leaves[position]
                    if isinstance(leaf, Tensor):
                        undo.remember(leaf)
                        leaf._array = value
                        continue
                    leaves[position] = value.copy() if hasattr(leaf, "flags") else value[()]
                    if _is_float_array(leaf) and leaf.flags.writeable:
                        originals.append((leaf, leaf.copy()))
                        leaf[...] = value
                return trees.map_leaves(_copied, function(*self._structure.build(leaves)))
            finally:
                for leaf, original in reversed(originals):
                    leaf[...] = original

    def _outputs(self, result: Any) -> list[Array]:
        if self._keys is not None:
            result = tuple(result[key] for key in self._keys)
        if self._count:
            return [to_array(y) for y in trees.flatten(result[: self._count])[0]]
        # As in CS231n, a function may return (out, cache) or (loss, grads).
        return [to_array(result[0] if isinstance(result, tuple) else result)]

    def forward(self, values: list[Array]) -> list[Array]:
        return self._outputs(self._call(self._f, values))

    def backward(self, values: list[Array], upstream: list[Array]) -> list[Array | None]:
        given = self._per_leaf(self._call(self._gradient, values)) if self.can_move else self._given
        return [given[position] for position in self._positions]


def _holds_several(upstream: Any, result: Any) -> bool:
    """Whether `upstream` has a gradient for each of several results, and is not one nested list."""
    if isinstance(upstream, list) and isinstance(result, tuple):
        return any(hasattr(part, "shape") for part in upstream)
    return isinstance(upstream, dict if isinstance(result, dict) else tuple)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Tensor) and value.dtype.kind == "f"


def _copied(value: Any) -> Any:
    """A result may be a view of an array that is about to be restored."""
    return to_array(value) if isinstance(value, np.ndarray | Tensor) else value


def _fitted(upstream: Any, output: Array) -> Array:
    if upstream is None and output.size != 1:
        raise ValueError(
            f"f returns an array of shape {output.shape}. Pass upstream=, the incoming gradient "
            "of that shape from which yours was computed."
        )
    weights = np.ones(output.shape) if upstream is None else to_array(upstream).astype(float)
    if weights.shape != output.shape and not weights.size == output.size == 1:
        raise ValueError(f"upstream has shape {weights.shape}, but f returns {output.shape}.")
    return weights.reshape(output.shape)
