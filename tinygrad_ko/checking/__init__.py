"""Gradient checks and the search for the first NaN."""
