"""Runs a test's function both eagerly and compiled."""

import pytest

import tinygrad_ko as tk

eager_and_compiled = pytest.mark.parametrize(
    "run", [lambda function: function, tk.jit], ids=["eager", "compiled"]
)
