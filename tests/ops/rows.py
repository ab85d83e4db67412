"""What a row of the op table is, and strategies for the arguments in it."""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.exceptions import ComplexWarning

import tinygrad_ko as tk
from tinygrad_ko.testing.strategies import REALS, arrays, axes, broadcastable_shapes, shapes


def lookup(module, name):
    return functools.reduce(lambda found, part: getattr(found, part, None), name.split("."), module)


@dataclass(eq=False)
class Row:
    """One way to call the public function `name`."""

    name: str
    #: Draws `(args, kwargs)`. The ndarrays in there become Tensors; all else stays as it is.
    arguments: st.SearchStrategy
    #: The same function in NumPy or SciPy, by default NumPy's of that name.
    reference: Callable | None = None
    #: Whether derivatives jump, so that they must be checked off round numbers and ties.
    kinks: bool = False
    #: `via(function, *args, **kwargs)` makes the call, where it needs more than arguments.
    via: Callable | None = None
    #: Whether integer input means anything.
    integers: bool = True
    #: Whether complex input is checked too. By default it is, wherever the reference takes it.
    complex: bool = True

    def __post_init__(self):
        self.function = lookup(tk, self.name)
        self.reference = self.reference or lookup(np, self.name)

    def __repr__(self):
        return self.name

    def examples(self):
        return self.arguments.map(lambda drawn: Example(self, *drawn))

    @functools.cached_property
    def samples(self):
        """A few valid examples, the largest first, for checks too slow to run on many."""
        found = []

        @settings(max_examples=12, phases=[Phase.generate])
        @given(self.examples())
        def collect(example):
            if example.is_valid():
                found.append(example)

        collect()
        return sorted(found, key=Example.richness, reverse=True)


class Example:
    """A call, as a function of its arrays."""

    def __init__(self, row, args, kwargs):
        self.row, self.args, self.kwargs = row, args, kwargs
        self.leaves, self.structure = tk.trees.flatten((args, kwargs))
        self.arrays = [leaf for leaf in self.leaves if isinstance(leaf, np.ndarray)]
        self.floats = [i for i, array in enumerate(self.arrays) if array.dtype.kind in "fc"]

    def __repr__(self):
        return f"{self.row.name}(*{self.args}, **{self.kwargs})"

    def call(self, function, arrays):
        """The results of `function` with these arrays, as a flat list."""
        given = iter(arrays)
        leaves = [next(given) if isinstance(x, np.ndarray) else x for x in self.leaves]
        args, kwargs = self.structure.build(leaves)
        via = self.row.via or (lambda function, /, *args, **kwargs: function(*args, **kwargs))
        return tk.trees.flatten(via(function, *args, **kwargs))[0]

    def ours(self, *arrays):
        return self.call(self.row.function, arrays)

    def theirs(self, *arrays):
        with warnings.catch_warnings(action="ignore"):
            return [np.asarray(y) for y in self.call(self.row.reference, arrays)]

    def is_valid(self):
        try:
            self.theirs(*self.arrays)
        except (ValueError, IndexError, ZeroDivisionError):
            return False
        return True

    def richness(self):
        sizes = [array.size for array in self.arrays + self.theirs(*self.arrays)]
        return min(sizes, default=0) > 0, sum(np.unique(x).size for x in self.arrays), sum(sizes)

    def with_floats(self, change):
        return [change(x) if i in self.floats else x for i, x in enumerate(self.arrays)]

    def nudged(self, seed=0):
        """The arrays, with every float moved a little, and no two by the same amount."""
        count = sum(self.arrays[i].size for i in self.floats)
        steps = iter(0.0031 + 0.02 * np.random.default_rng(seed).permutation(count) / (count + 1))
        return self.with_floats(
            lambda x: np.asarray(x + np.fromiter(steps, float, x.size).reshape(x.shape))
        )

    def in_complex_numbers(self, only=None):
        """The same call with imaginary parts, in all float arrays or in one. None if invalid."""
        leaves = list(self.leaves)
        places = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) and x.dtype == float]
        for i in places if only is None else places[only:][:1]:
            steps = 0.7 * i + 1.7 * np.arange(leaves[i].size).reshape(leaves[i].shape)
            leaves[i] = np.asarray(
                leaves[i] + 1j * (0.2 + 0.1 * np.cos(steps)) * (-1) ** (steps // 3)
            )
        example = Example(self.row, *self.structure.build(leaves))
        try:
            with warnings.catch_warnings(action="ignore"):
                # Where NumPy only warns that it drops imaginary parts, we refuse.
                warnings.simplefilter("error", ComplexWarning)
                example.call(self.row.reference, example.arrays)
        except (TypeError, ValueError, IndexError, ZeroDivisionError, ComplexWarning):
            return None
        return example if places and self.row.complex else None

    def smooth_point(self):
        return self.nudged() if self.row.kinks else self.arrays


def _resolve(draw, item, first):
    if inspect.isfunction(item):
        item = item(first)
    return draw(item) if isinstance(item, st.SearchStrategy) else item


@st.composite
def calls(draw, first, /, *args, **kwargs):
    """Arguments, each a constant, a strategy, or a function that makes either from the first."""
    first = _resolve(draw, first, None)
    args = [_resolve(draw, arg, first) for arg in args]
    return (first, *args), {key: _resolve(draw, arg, first) for key, arg in kwargs.items()}


def array(min_dims=0, max_dims=3, min_side=0, domain=REALS, max_side=3):
    """Arrays of which some are empty, if `min_side` allows, but most are not."""
    full = shapes(min_dims, max_dims, max(min_side, 1), max_side)
    return arrays(st.one_of(full, full.map(tuple), shapes(min_dims, max_dims, min_side, 3)), domain)


def together(*domains):
    """Arguments that broadcast together: floats from a Domain, or else `make(shape)`."""

    def of_shapes(drawn):
        pairs = zip(drawn, domains, strict=True)
        return st.tuples(*(d(shape) if callable(d) else arrays(shape, d) for shape, d in pairs))

    drawn = st.one_of([broadcastable_shapes(len(domains), 0, 3, side, 3) for side in (1, 0)])
    return drawn.flatmap(of_shapes).map(lambda args: (args, {}))


def integers(shape, low=0, high=5):
    size = int(np.prod(shape))
    drawn = st.lists(st.integers(low, high), min_size=size, max_size=size)
    return drawn.map(lambda items: np.array(items, int).reshape(shape))


def booleans(shape):
    return integers(shape, 0, 1).map(lambda bits: bits.astype(bool))


def one_of(*values):
    return st.sampled_from(values)


def any_axes(x):
    return axes(x.ndim)


def axis_in(x, extra=0):
    return st.integers(-x.ndim - extra, x.ndim + extra - 1)


def axis_or_none(x):
    return axes(x.ndim, tuples=False)
