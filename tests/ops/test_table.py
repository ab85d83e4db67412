"""Runs the properties over the table of ops."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


def complex_examples(row, count):
    """With all floats complex, and with only the first or the last."""
    samples = zip(row.samples[:count], (None, 0, -1), strict=False)
    return list(filter(None, (example.in_complex_numbers(only) for example, only in samples)))


@each_row
def test_complex_numbers(row):
    for example in complex_examples(row, 1):
        properties.check_eager(example)
        properties.check_unused_results(example)


@each_row
@pytest.mark.slow
def test_generated_complex_numbers(row):
    @settings(max_examples=3)
    @given(row.examples(), st.sampled_from([None, 0, -1]))
    def check(example, only):
        if example := example.in_complex_numbers(only):
            properties.check_eager(example)

    if complex_examples(row, 1):
        check()


@each_row
@pytest.mark.slow
def test_compiled_matches_eager_on_complex_numbers(row):
    for example, dtype in zip(complex_examples(row, 2), (np.float64, np.float32), strict=False):
        properties.check_compiled(example, dtype)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.complex], ids=repr)
def test_a_function_of_real_numbers_refuses_complex_ones(row):
    example = row.samples[0]
    with pytest.raises(TypeError, match="real|imaginary"):
        example.ours(*properties.tensors(example.with_floats(lambda x: x + 0.1j)))


@each_row
def test_bfloat16_gives_the_values_of_float32(row):
    properties.check_bfloat16(row.samples[0])


def test_every_public_op_has_a_row():
    modules = {"fft", "linalg", "random", "special"}
    inner = {f"{m}.{name}" for m in modules - {"random"} for name in getattr(tk, m).__all__}
    public = {*tk.ops.__all__, *inner}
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
