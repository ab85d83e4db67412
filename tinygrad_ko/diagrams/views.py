"""One picture of a trace, or of a part of it: nest, fold, close, summarise, and label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad_ko.core.origin import Scope
from tinygrad_ko.diagrams import grouping, summarising
from tinygrad_ko.diagrams.chain_rule import add_shares
from tinygrad_ko.diagrams.folding import fold
from tinygrad_ko.diagrams.labelling import compose
from tinygrad_ko.diagrams.picture import Picture
from tinygrad_ko.diagrams.steps import LEAF, Call, Frame, Record, Trace, steps_in

_FOLD_ABOVE = 12  # boxes


@dataclass(frozen=True)
class Options:
    """What a picture shows. Most fields are `draw`'s options."""

    values: bool  # numbers on the wires, and not shapes alone
    layers: bool  # layers with parameters are closed
    heat: bool = False  # boxes have the colour of their gradient
    flat: bool = False  # no module is drawn, only ops
    depth: int | None = None
    open: Sequence[str] | None = None
    fold: bool | None = None
    max_nodes: int = 60


def picture_of(trace: Trace, options: Options, part: range | None = None) -> Picture:
    """The picture of all the ops, or of those in `part`, whose innermost common call is open."""
    ops = range(len(trace.ops)) if part is None else part
    steps = trace.steps(ops)
    outputs = [(name, steps[record]) for name, record in trace.outputs_of(ops)]
    ends = [step for _, step in outputs]
    top = None if part is None or options.flat else common_scope(trace.ops[ops.start : ops.stop])
    root = grouping.nest(
        trace, [x for x in steps.values() if x.index != LEAF], ops, top, options.flat
    )

    depth, opened = options.depth, frozenset[Frame]()
    if top is not None:
        opened = frozenset(x for x in root.items if isinstance(x, Frame))
    elif options.open is not None and not options.flat:
        depth, opened = 1 if depth is None else depth, grouping.frames_to_open(root, options.open)
    closing = grouping.Closing(depth, options.layers and depth is None, depth is None, opened)
    if closing.count(root.items, leaves=False) > _most_unfolded(options):
        fold(root, opened)
    if depth is None:
        closing = grouping.opened_to_fit(root, closing, options.max_nodes)
    closing = summarising.closed_to_fit(root, closing, options.max_nodes - len(ends))
    grouping.close(root, closing, grouping.count_uses(root, ends))
    grouping.stack_leaves(steps_in(root.items))
    summarising.summarise(root, ends, options.max_nodes)

    picture = compose(trace, root, outputs, options.values, options.heat)
    notes = trace.notes + trace.gradient_notes * (options.values or options.heat)
    if part is None and notes:
        picture.notes = [f"{note.removesuffix('.')}." for note in picture.notes] + notes
    if options.values:
        add_shares(trace, picture)
    return picture


def _most_unfolded(options: Options) -> float:
    """The number of boxes above which repeats are folded."""
    if options.fold is not None:
        return 0 if options.fold else math.inf
    return grouping.SLIDE_BOXES if options.heat else _FOLD_ABOVE  # colours are best side by side


def common_scope(ops: list[Record]) -> Scope | None:
    """The innermost call of a module or a library function that holds consecutive `ops`."""
    first, last = (x.scope.chain() if x.scope else [] for x in (ops[0], ops[-1]))
    shared = [a for a, b in zip(first, last, strict=False) if a is b]
    return next((x for x in reversed(shared) if not (type(x) is Call and x.is_op)), None)
