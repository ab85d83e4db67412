"""Reverse mode, forward mode and batching, and the function transforms built on them."""
