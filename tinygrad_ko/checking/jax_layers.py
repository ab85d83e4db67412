"""Functions of JAX, with or without `custom_vjp`. The caller has already imported JAX."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from tinygrad_ko.checking.arguments import argument_names
from tinygrad_ko.checking.arrays import random_weights
from tinygrad_ko.checking.handwritten import Layer, Variable, mark_targets, refuse_complex
from tinygrad_ko.checking.searching import generators_of
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run


def is_jax(layer: Any, values: Sequence[Any]) -> bool:
    """Whether `layer`, or any of `values`, belongs to JAX."""
    jax = sys.modules.get("jax")
    if jax is None:
        return False
    if isinstance(layer, jax.custom_vjp | jax.custom_jvp):
        return True
    return any(isinstance(x, jax.Array) for x in jax.tree_util.tree_leaves(values))


class JaxLayer(Layer):
    """Runs in float64 if the code allows that, and otherwise in float32."""

    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], settings: dict[str, Any]
    ) -> None:
        self._jax = jax = sys.modules["jax"]
        self._function, self._settings, self.code = function, settings, (function, settings)
        self._generators = generators_of(function, settings)
        entries, self._structure = jax.tree_util.tree_flatten_with_path(tuple(args))
        self._leaves = [leaf for _, leaf in entries]
        arrays = [i for i, x in enumerate(self._leaves) if self._is_float(x)]
        self._positions = arrays or [i for i, x in enumerate(self._leaves) if type(x) is float]
        names = argument_names(function, len(args))
        paths = [names[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in entries]
        self.variables = [
            Variable(paths[i], np.array(self._leaves[i], dtype=float)) for i in self._positions
        ]
        self._choose_mode()
        mark_targets(self.variables, [])

    def _choose_mode(self) -> None:
        """Prefer float64 for its precision, and `jit` because eager loops compile at each call."""
        values = [x.value for x in self.variables]

        def outputs(*arrays: Any) -> list[Any]:
            return self._outputs(arrays)

        for widens, run in itertools.product((True, False), (self._jax.jit(outputs), outputs)):
            self._widens, self._run = widens, run
            with suppress(Exception):  # if no mode works, the check itself meets the error
                self.backward(values, [random_weights(y.shape) for y in self.forward(values)])
                return

    def _is_float(self, value: Any) -> bool:
        numpy = self._jax.numpy
        refuse_complex(
            hasattr(value, "dtype") and numpy.issubdtype(value.dtype, numpy.complexfloating)
        )
        return hasattr(value, "dtype") and bool(numpy.issubdtype(value.dtype, numpy.floating))

    def _outputs(self, arrays: Sequence[Any]) -> list[Any]:
        changed = dict(zip(self._positions, arrays, strict=True))
        leaves = [changed.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        result = self._function(*self._structure.unflatten(leaves), **self._settings)
        return list(filter(self._is_float, self._jax.tree_util.tree_leaves(result)))

    def _precision(self) -> AbstractContextManager[Any]:
        home = self._jax if hasattr(self._jax, "enable_x64") else self._jax.experimental
        return home.enable_x64(self._widens)  # type: ignore[no-any-return]

    def forward(self, values: list[Array]) -> list[Array]:
        with self._precision(), dry_run(self._generators):
            outputs = self._run(*map(self._jax.numpy.asarray, values))
            return [np.array(y, dtype=float) for y in outputs]

    def backward(self, values: list[Array], upstream: list[Array]) -> list[Array | None]:
        asarray = self._jax.numpy.asarray
        with self._precision(), dry_run(self._generators):
            outputs, pull = self._jax.vjp(self._run, *map(asarray, values))
            seeds = [asarray(dout, y.dtype) for y, dout in zip(outputs, upstream, strict=True)]
            gradients = [np.array(x, dtype=float) for x in pull(seeds)]
        # JAX turns the None that a rule gives for a target into zeros.
        pairs = zip(self.variables, gradients, strict=True)
        return [None if x.optional and not grad.any() else grad for x, grad in pairs]
