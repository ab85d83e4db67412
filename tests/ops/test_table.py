"""Runs the properties over the table of ops."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings

import tinygrad_ko as tk
from tests.ops import properties
from tests.ops.rows import lookup
from tests.ops.table import ROWS

each_row = pytest.mark.parametrize("row", ROWS, ids=repr)


@each_row
@pytest.mark.parametrize("count", [10, pytest.param(30, marks=pytest.mark.slow)])
def test_values_derivatives_and_batching(row, count):
    settings(max_examples=count)(given(row.examples())(properties.check_eager))()


@each_row
def test_unused_results_give_no_gradient(row):
    properties.check_unused_results(row.samples[0])


@each_row
def test_compiled_matches_eager(row):
    properties.check_compiled(row.samples[0], np.float64)


@each_row
@pytest.mark.slow
def test_compiled_matches_eager_in_float32_and_on_small_shapes(row):
    properties.check_compiled(row.samples[len(row.samples) > 1], np.float32)
    properties.check_compiled(row.samples[-1], np.float64)


def test_every_public_op_has_a_row():
    public = {*tk.ops.__all__, *(f"linalg.{name}" for name in tk.linalg.__all__)}
    modules = {"linalg", "random"}
    # These are not functions of their arguments' values alone, and have tests of their own.
    others = {*tk.random.__all__, "nonzero", "stop_gradient", "window_keys"}
    others |= {"apply_in_place", "input_of"}
    covered = [inspect.unwrap(row.function) for row in ROWS]
    missing = {n for n in public - modules - others if inspect.unwrap(lookup(tk, n)) not in covered}
    assert not missing


@each_row
def test_parameters_are_named_and_ordered_as_in_numpy(row):
    theirs, ours = lookup(np, row.name), inspect.unwrap(row.function)
    if (
        inspect.isfunction(ours)
        and inspect.isfunction(inspect.unwrap(theirs))
        and row.name != "require"
    ):
        expected = inspect.signature(theirs).parameters
        for name, numpys in zip(inspect.getfullargspec(ours).args, expected.values(), strict=False):
            assert name == numpys.name or numpys.kind is not numpys.POSITIONAL_OR_KEYWORD
