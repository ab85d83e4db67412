"""`draw`: the stages, one after another."""

from __future__ import annotations

import math
import os
import sys
from typing import TYPE_CHECKING, Any, Literal

from tinygrad_ko.core.process import collection_paused

if TYPE_CHECKING:
    from tinygrad_ko.diagrams.diagram import Diagram

_CHOICES = {"view": ("textbook", "model"), "overlay": ("gradients", "backward", "fusion")}
_FOLD_ABOVE = 12  # boxes
_MIN_NODES = 8


def draw(
    target: Any,
    /,
    *args: Any,
    to: str | os.PathLike[str] | None = None,
    view: Literal["textbook", "model"] | None = None,
    overlay: Literal["gradients", "backward", "fusion"] | None = None,
    depth: int | None = None,
    fold: bool | None = None,
    max_nodes: int = 60,
    timeout: float = 20.0,
) -> Diagram:
    """Draw a computation, as a `graphviz.Digraph`. No `.grad`, statistic or random state changes.

    Args:
        target: A Tensor or several; a function or Module, which is called with `args`; or a failed
            `gradcheck` report or an `AnomalyError`, whose op is shown in red.
        to: A file to write: .svg, .png, .pdf, .dot or .mmd (Mermaid).
        view: "textbook" writes values above the wires and gradients below. "model", the default
            for a Module, writes shapes, and shows each layer as one box.
        overlay: "gradients" colours boxes by the size of their gradient, "backward" adds the ops
            of the backward pass, and "fusion" colours ops by the `jit` kernel that computes them.
        depth: How many levels of modules are open. By default, as many as fit on a slide.
        fold: Whether repeats are drawn once, marked ×N. By default, they are in a large graph.
        max_nodes: With more boxes than this, the middle of the graph becomes a summary.
        timeout: Seconds that a layout may take.

    Raises:
        RenderError: If a picture is asked for and Graphviz is missing, fails or takes too long.
    """
    # These load only when something is drawn.
    from tinygrad_ko.diagrams import capture, diagram, dot, grouping, mermaid, naming, picture

    for option, choice in (("view", view), ("overlay", overlay)):
        if choice is not None and choice not in _CHOICES[option]:
            raise ValueError(f"{option} must be one of {_CHOICES[option]}, not {choice!r}.")
    if max_nodes < _MIN_NODES or (depth is not None and depth < 0):
        raise ValueError(f"max_nodes must be at least {_MIN_NODES}, and depth at least 0.")
    if view is None:
        shapes_only = naming.is_module(target) or overlay in ("gradients", "fusion")
        view = "model" if shapes_only else "textbook"
    values, heat, of_ops = (
        view == "textbook",
        overlay == "gradients",
        overlay in ("backward", "fusion"),
    )
    limit = grouping.SLIDE_BOXES if heat else _FOLD_ABOVE  # colours are best seen side by side
    fold_above = limit if fold is None else 0 if fold else math.inf
    closing = grouping.Closing(depth, depth is None and not values, depth is None)
    with collection_paused():
        trace = capture.capture(target, args, sys._getframe(1), values or heat, overlay)
        root = grouping.arrange(trace, None if of_ops else closing, fold_above, max_nodes)
        composed = picture.compose(trace, root, values, heat)
    result = diagram.Diagram("diagram", body=dot.statements(composed), format="svg")
    result.mermaid, result.timeout = mermaid.flowchart(composed), timeout
    if to is not None:
        result.write(to)
    return result
