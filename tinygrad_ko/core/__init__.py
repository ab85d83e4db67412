"""Tensors, ops and the graph that they record."""
