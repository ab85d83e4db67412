"""The HTML page: every view is laid out here, and a small script shows one at a time."""

from tinygrad_ko.diagrams.page.assembly import Start, make

__all__ = ["Start", "make"]
