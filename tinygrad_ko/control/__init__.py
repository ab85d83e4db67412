"""Loops and branches that `jit` compiles once and that `vmap` can batch.

Eagerly, each is Python's own loop or `if`, so gradients of any order simply follow. Under a
transform that needs it, the body is traced to a Program, and the whole becomes one op.
"""

from tinygrad_ko.control.branches import cond, while_loop
from tinygrad_ko.control.scanning import scan

__all__ = ["cond", "scan", "while_loop"]
