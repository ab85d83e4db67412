"""`draw`: the stages, one after another."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from tinygrad_ko.core.modes import using
from tinygrad_ko.core.process import collection_paused
from tinygrad_ko.diagrams.deadline import time_limit

if TYPE_CHECKING:
    from tinygrad_ko.diagrams.diagram import Diagram

_CHOICES = {
    "view": ("textbook", "model"),
    "overlay": ("gradients", "backward", "fusion"),
    "direction": ("LR", "TB"),
}
_MIN_NODES = 8


def draw(
    target: Any,
    /,
    *args: Any,
    to: str | os.PathLike[str] | None = None,
    view: Literal["textbook", "model"] | None = None,
    overlay: Literal["gradients", "backward", "fusion"] | None = None,
    depth: int | None = None,
    open: str | Sequence[str] | None = None,
    fold: bool | None = None,
    direction: Literal["LR", "TB"] | None = None,
    wrap: bool = True,
    gradients: bool = True,
    step: int | None = None,
    internals: bool = False,
    max_nodes: int = 60,
    timeout: float = 20.0,
) -> Diagram:
    """Draw a computation. Drawing changes no `.grad`, running statistic or random state.

    Args:
        target: A Tensor or several; a function or Module, which is called with `args`; or a failed
            `gradcheck` report or an `AnomalyError`, whose op is shown in red.
        args: Example arguments for a function or Module.
        to: A file to write. One that ends in .html is a page to explore and to step through. The
            other formats are .svg, .png, .pdf, .dot and .mmd (Mermaid).
        view: "textbook" writes values above the wires and gradients below. "model", the default
            for a Module, writes shapes, and shows each layer as one box.
        overlay: "gradients" colours boxes by the size of their gradient, "backward" adds the ops
            of the backward pass, and "fusion" colours ops by the `jit` kernel that computes them.
        depth: How many levels of modules are open. By default, as many as fit on a slide.
        open: The names of modules to open, such as `["encoder.0.self_attn"]`. The others stay
            closed, unless `depth` opens them.
        fold: Whether repeats are drawn once, marked ×N. By default, they are in a large graph.
        direction: "LR" draws from left to right, and "TB" from top to bottom. The default is "LR",
            except that nested skip connections, as in a U-Net, are drawn as a U.
        wrap: Whether a long graph is broken into rows.
        gradients: Whether gradients are shown. Leave them out for an exercise.
        step: Show the backward pass after this many steps, with the chain rule of the last one.
        internals: Whether to show copies, checks and the ops that make random numbers.
        max_nodes: With more boxes than this, the parts that tell least are closed or summarised.
        timeout: The seconds allowed for all the work after the forward and backward pass.

    Returns:
        A `graphviz.Digraph`, which shows itself in Jupyter.

    Raises:
        RenderError: If the time runs out, or a picture is asked for and Graphviz cannot make it.

    Examples:
        >>> def price(apple, count, tax):
        ...     return apple * count * tax
        >>> diagram = tk.draw(price, 100, 2, 1.1)  # add to="price.html" to write a page
        >>> "100<br>∇ 2.2" in diagram.mermaid  # the price of an apple, and its gradient
        True
    """
    # These load only when something is drawn.
    from tinygrad_ko.diagrams import capture, diagram, dot, mermaid, naming, stepping, views

    _check({"view": view, "overlay": overlay, "direction": direction}, depth, step, max_nodes)
    has_gradients = gradients and overlay not in ("backward", "fusion")
    if (step is not None and not has_gradients) or (overlay == "gradients" and not gradients):
        raise ValueError(
            "step and overlay='gradients' need gradients, which gradients=False, "
            "overlay='backward' and overlay='fusion' leave out."
        )
    is_page = to is not None and diagram.format_of(to) == "html"
    if view is None:
        shapes_only = naming.is_module(target) or overlay in ("gradients", "fusion")
        view = "model" if shapes_only else "textbook"
    options = views.Options(
        values=view == "textbook" or step is not None,
        layers=view == "model",
        heat=overlay == "gradients",
        flat=overlay in ("backward", "fusion"),
        depth=depth,
        open=[open] if isinstance(open, str) else open,
        fold=fold,
        max_nodes=max_nodes,
    )
    with (
        collection_paused(),
        using(observers=(), records=True, differentiating=False, compiles=False),
    ):
        captured = capture.Capture(target, args, sys._getframe(1), overlay == "fusion", internals)
        forward = backward = None
        if overlay != "backward" or is_page:
            needed = is_page or options.values or options.heat
            forward = captured.forward(gradients and needed, required=options.heat)
        if overlay == "backward" or (is_page and has_gradients and captured.is_small):
            backward = captured.with_backward()
        trace = backward if overlay == "backward" else forward
        assert trace is not None

        with time_limit(timeout):
            picture = views.picture_of(trace, options)
            if step is not None:
                stepping.Stepper(trace, picture).show(step)
            body = dot.statements(picture, direction, wrap)
            result = diagram.Diagram("diagram", body=body, format="svg")
            result.mermaid, result.timeout = mermaid.flowchart(picture, direction or "LR"), timeout
            if is_page and forward is not None:
                from tinygrad_ko.diagrams import page

                start = page.Start(
                    naming.title_of(target), overlay, step, options.values or options.heat
                )
                result.html = page.make(forward, backward, options, direction, wrap, start)
            if to is not None:
                result.write(to)
    return result


def _check(choices: dict[str, Any], depth: int | None, step: int | None, max_nodes: int) -> None:
    for option, choice in choices.items():
        if choice is not None and choice not in _CHOICES[option]:
            raise ValueError(f"{option} must be one of {_CHOICES[option]}, not {choice!r}.")
    if max_nodes < _MIN_NODES or min(depth or 0, step or 0) < 0:
        raise ValueError(f"max_nodes must be at least {_MIN_NODES}, and depth and step at least 0.")
