"""Layers written in NumPy: objects with `forward` and `backward`, and pairs of functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.checking.arguments import (
    is_inexact,
    named_leaves,
    number_kind,
    positional_parameters,
)
from tinygrad_ko.checking.arrays import random_weights
from tinygrad_ko.checking.handwritten import Layer, Variable, mark_targets, to_array
from tinygrad_ko.checking.parameters import Parameter, constants, parameters_of, to_check
from tinygrad_ko.checking.report import listed
from tinygrad_ko.checking.searching import generators_of
from tinygrad_ko.checking.snapshot import Snapshot
from tinygrad_ko.core.modes import no_grad
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.core.types import Array
from tinygrad_ko.core.undo import dry_run

_NUMBERS = ("f", "i", "u")


class NumpyLayer(Layer):
    """Learns by trial calls what a layer's variables are, and how its backward pass is called.

    The trials may leave the layer changed, so the caller holds a `Snapshot` of its own.
    """

    def __init__(self, layer: Any, args: Sequence[Any], settings: dict[str, Any]) -> None:
        is_pair = isinstance(layer, tuple | list)
        self._forward, self._backward = layer if is_pair else (layer.forward, layer.backward)
        self._takes = positional_parameters(self._backward)
        self._is_variadic = any(p.kind == p.VAR_POSITIONAL for p in self._takes)
        takes_one = len(self._takes) == 1 and not self._is_variadic
        self._has_cache = (is_pair and not takes_one) or any(p.name == "cache" for p in self._takes)
        self._holder = getattr(self._forward, "__self__", None) if is_pair else layer
        self._names, self._leaves, self._structure = named_leaves(self._forward, args)
        self._settings, self.code = settings, (layer, settings)
        self._generators = generators_of(layer, args, settings)
        self._state = Snapshot([self._holder, args, settings])
        self._first_output_only = False
        self._positions = [i for i, x in enumerate(self._leaves) if is_inexact(x)]
        self._candidates: list[Parameter] = []
        self._parameters: list[Parameter] = []
        self._find_parameters()
        outputs = self.forward(self._values())
        if not outputs:  # then the integers are the point itself, and not indices
            self._positions = [i for i, x in enumerate(self._leaves) if number_kind(x) in _NUMBERS]
            outputs = self.forward(self._values())
        self._shapes = [y.shape for y in outputs]
        with suppress(Exception):  # the check itself reports a backward pass that raises
            self._try_backward()
        pairs = zip(self._positions, self._values(), strict=False)
        inputs = [Variable(self._names[i], x, self._is_setting(i)) for i, x in pairs]
        mark_targets([x for x in inputs if not x.optional], outputs)
        names = [f"self.{p.name}" if p.name in self._names else p.name for p in self._parameters]
        self.variables = inputs + list(map(Variable, names, self._values()[len(inputs) :]))

    def _values(self) -> list[Array]:
        given = [self._leaves[i] for i in self._positions] + [p.value for p in self._parameters]
        return [to_array(x).astype(float) for x in given]

    def _is_setting(self, position: int) -> bool:
        """A Python number beside arrays, or an entry of a dict of options, needs no gradient."""
        start = 0
        for argument in self._structure.children:
            entries = range(start, start := start + len(argument.paths()))
            if position in entries and any(isinstance(self._leaves[i], str) for i in entries):
                return True
        has_arrays = any(hasattr(x, "shape") for x in self._leaves)
        return has_arrays and not hasattr(self._leaves[position], "shape")

    def _find_parameters(self) -> None:
        """Parameters are the arrays that a forward pass leaves alone. It may create them first."""
        if self._holder is None:
            return
        before = parameters_of(self._holder)
        with dry_run(self._generators):
            self._run_forward(self._values())
            once = parameters_of(self._holder)
            warmed = Snapshot([self._holder, self._leaves, self._settings])
            self._run_forward(self._values())
            twice = {(p.name, id(p.value)) for p in parameters_of(self._holder)}
        names, identities = {p.name for p in before}, {id(p.value) for p in before}
        new = [p for p in once if p.name not in names and id(p.value) not in identities]
        if any(p.is_declared and (p.name, id(p.value)) in twice for p in new):
            self._state, before = warmed, once
        kept = [p for p in before if p.is_declared or not p.was_written()]
        self._state.restore()
        self._candidates = [p for p in kept if p.is_listed or (p.name, id(p.value)) in twice]

    def _try_backward(self) -> None:
        """Keep the variables that get a gradient, or that should."""
        self._parameters = to_check(self._candidates, set())
        try:
            gradients, found = self._trial()
        except Exception:
            if not self._gets_tuple():
                raise
            # As with attention weights, the later outputs may be there only to be looked at.
            self._first_output_only, self._shapes = True, self._shapes[:1]
            self.notes += (
                ("outputs", "The backward pass takes only the first output's gradient."),
            )
            gradients, found = self._trial()
        self._parameters = to_check(self._candidates, found)
        if names := listed(constants(self._candidates, self._parameters)):
            self.notes += (("constants", f"No gradient was found for {names}."),)
        for position, leaf in enumerate(self._leaves):
            is_integer = position not in self._positions and number_kind(leaf) in _NUMBERS
            if is_integer and gradients[position] is not None:
                self._positions = sorted([*self._positions, position])
                try:
                    self.forward(self._values())
                except Exception:  # they are indices
                    self._positions.remove(position)
        if self._shapes == [()]:
            self._allow_loss_to_ignore_upstream()

    def _gets_tuple(self) -> bool:
        """Whether there are several outputs, but the backward pass takes only one gradient."""
        takes_one = len(self._takes) == 1 + self._has_cache and not self._is_variadic
        return len(self._shapes) > 1 and takes_one

    def _trial(self) -> tuple[list[Any], set[str]]:
        """The gradients of the arguments, and the names of the attributes that get one."""
        upstream = [random_weights(shape) for shape in self._shapes]
        with self._fresh_state(self._values()):
            before = [[find() for find in p.gradients] for p in self._candidates]
            gradients = self._run_both(self._values(), upstream)
            found = {
                p.name
                for p, slots in zip(self._candidates, before, strict=True)
                for old, find in zip(slots, p.gradients, strict=True)
                if (new := find()) is not None
                # A number that stays as it was, such as `dt` beside `t`, is no gradient.
                and not (old and old.value is new.value and type(new.value) in (int, float))
            }
        pairs = zip(gradients, self._leaves, strict=True)
        has_extra_axis = any(g is not None and np.ndim(g) > np.ndim(x) for g, x in pairs)
        if has_extra_axis and self._gets_tuple():
            raise TypeError("The backward pass took the tuple of gradients for one array.")
        return gradients, found

    def _allow_loss_to_ignore_upstream(self) -> None:
        """The textbook's loss has `backward(dout=1)` and never reads `dout`."""
        takes = self._takes[: len(self._takes) - self._has_cache]
        if takes and takes[0].default is takes[0].empty:
            return
        one, two = (self.backward(self._values(), [np.array(x)]) for x in (1.0, 2.0))
        if all(x is y or np.array_equal(x, y) for x, y in zip(one, two, strict=True)):  # type: ignore[arg-type]
            self.upstream = [np.ones(())]

    @contextmanager
    def _fresh_state(self, values: list[Array]) -> Iterator[None]:
        """Give the parameters their values and clear their gradients; afterwards, undo it all."""
        with dry_run(self._generators) as undo, no_grad():
            try:
                pairs = zip(self._parameters, values[len(self._positions) :], strict=True)
                for parameter, value in pairs:
                    if isinstance(parameter.value, Tensor):
                        undo.remember(parameter.value)
                        parameter.value._array, parameter.value._grad = value, None
                    else:
                        parameter.assign(value)
                checked = {id(p.value) for p in self._parameters}
                for candidate in self._candidates:
                    if id(candidate.value) in checked:
                        candidate.clear_gradients()
                yield
            finally:
                self._state.restore()

    def _run_forward(self, values: list[Array]) -> tuple[Any, Any]:
        """The result, and the cache if there is one."""
        leaves = [x.copy() if isinstance(x, np.ndarray) else x for x in self._leaves]
        for position, value in zip(self._positions, values, strict=False):
            given = self._leaves[position]
            if isinstance(given, Tensor):
                leaves[position] = Tensor(value)
            else:
                leaves[position] = value.copy() if isinstance(given, np.ndarray) else value[()]
        result = self._forward(*self._structure.build(leaves), **self._settings)
        cache = None
        if self._has_cache:
            if not isinstance(result, tuple) or len(result) < 2:
                raise TypeError(f"forward must return (out, cache), not {type(result).__name__}.")
            result, cache = result[0] if len(result) == 2 else result[:-1], result[-1]
        return result[0] if self._first_output_only else result, cache

    def _run_both(self, values: list[Array], upstream: list[Array]) -> list[Any]:
        """The gradient that the backward pass returns for each leaf of the arguments."""
        result, cache = self._run_forward(values)
        outputs, structure = trees.flatten(result)
        pending = iter(upstream)
        douts = structure.build(_like(y, next(pending)) if is_inexact(y) else None for y in outputs)
        room = len(self._takes) - self._has_cache
        spread = [douts] if room or self._is_variadic else []
        if isinstance(douts, tuple | list) and (self._is_variadic or room > 1):
            spread = list(douts)
            if len(spread) > room and not self._is_variadic:
                spread = [dout for dout in spread if dout is not None]
        returned = self._backward(*spread, *[cache] * self._has_cache)
        return _per_leaf(returned, self._structure, self._leaves, self._names)

    def forward(self, values: list[Array]) -> list[Array]:
        with self._fresh_state(values):
            result = self._run_forward(values)[0]
            return [to_array(y) for y in trees.flatten(result)[0] if is_inexact(y)]

    def backward(self, values: list[Array], upstream: list[Array]) -> list[Array | None]:
        with self._fresh_state(values):
            returned = self._run_both(values, upstream)
            gradients = [returned[i] for i in self._positions]
            gradients += [parameter.gradient() for parameter in self._parameters]
            return [None if gradient is None else to_array(gradient) for gradient in gradients]


def _like(output: Any, gradient: Array) -> Any:
    return Tensor(gradient) if isinstance(output, Tensor) else gradient.copy()[()]


def _per_leaf(
    returned: Any, structure: trees.Structure, leaves: list[Any], names: list[str]
) -> list[Any]:
    """Match what a backward pass returned to the leaves of the arguments.

    It may give a gradient for each argument, or only for the float ones, or a dict by name.
    """
    if isinstance(returned, dict) and structure.children[0].kind is not dict:
        return [returned.get(name, returned.get(f"d{name}")) for name in names]
    gradients = _in_order_of(returned, structure)
    if len(gradients) > len(leaves):
        raise ValueError(f"It returned {len(gradients)} gradients for {len(leaves)} input(s).")
    floats = [i for i, x in enumerate(leaves) if number_kind(x) == "f"]
    arrays = [i for i in floats if hasattr(leaves[i], "shape")]
    choices: list[Sequence[int]] = [range(len(leaves)), *([floats, arrays] if arrays else [])]

    def fit(places: Sequence[int]) -> tuple[bool, bool]:
        pairs = zip(places, gradients, strict=False)
        same = all(g is None or np.shape(g) == np.shape(leaves[i]) for i, g in pairs)
        return len(places) == len(gradients), same

    places = max((x for x in choices if len(x) >= len(gradients)), key=lambda x: fit(x)[::-1])
    found = dict(zip(places, gradients, strict=False))
    return [found.get(i) for i in range(len(leaves))]


def _in_order_of(returned: Any, structure: trees.Structure) -> list[Any]:
    """The returned gradients as a flat list, with those in a dict ordered as its argument is."""
    items = list(returned) if isinstance(returned, tuple | list) else [returned]
    forms = {frozenset(x.keys): x for x in structure.children if x.keys}
    flat = []
    for item in items:
        form = forms.get(frozenset(item)) if isinstance(item, dict) else None
        flat += trees.flatten(item)[0] if form is None else form.match(item, "the gradients")
    return flat
