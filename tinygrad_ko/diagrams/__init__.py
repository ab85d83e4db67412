"""Pictures of graphs: capture the steps, group and fold them, label them, lay them out."""

from tinygrad_ko.diagrams.deadline import RenderError
from tinygrad_ko.diagrams.drawing import draw

__all__ = ["RenderError", "draw"]
