"""The `tinygrad-ko` command."""

from nn.cli.commands import main

__all__ = ["main"]
