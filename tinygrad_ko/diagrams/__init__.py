"""Pictures of graphs: capture the steps, group and fold them, label them, lay them out."""

from tinygrad_ko.diagrams.drawing import draw
from tinygrad_ko.diagrams.rendering import RenderError

__all__ = ["RenderError", "draw"]
