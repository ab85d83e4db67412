"""A function as a list of equations: its form, the tracer that makes it, and its replay."""
