"""Gradient checks and the search for the first NaN."""

from tinygrad_ko.checking.numerical import gradient_descent, numerical_gradient

__all__ = ["gradient_descent", "numerical_gradient"]
