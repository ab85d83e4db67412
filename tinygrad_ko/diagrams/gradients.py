"""The backward passes that diagrams run themselves. None of them changes a `.grad`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

import numpy as np

from tinygrad_ko.autodiff.reverse import sweep
from tinygrad_ko.core.modes import observing
from tinygrad_ko.core.node import Node, Released
from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import Tensor, raw, wrap
from tinygrad_ko.core.types import Value
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.diagrams.steps import Kind, Record, Trace
from tinygrad_ko.program.ir import Var

_PROBED_OPS = 16
_CANCELLED = 1e-4  # of the largest gradient


def add_gradients(recorder: Recorder, outputs: list[Tensor], required: bool) -> list[str]:
    """Fill `recorder.grads`, and give the notes that the reader needs about them."""
    nodes = recorder.nodes
    if any(node.released for node in nodes.values()):
        if required and any(isinstance(x, Released) for x in recorder.values.values()):
            raise ValueError(
                "backward() has freed the values that gradients are computed from. Draw before "
                "it, pass retain_graph=True to it, or use tk.draw(f, *args)."
            )
        for var, node in nodes.items():
            owner = node.owner() if node.owner else None
            kept = node.grad if node.grad is not None or owner is None else raw(owner.grad)
            recorder.grads.setdefault(var, kept)
        return []
    recorder.grads = {}
    tracked = [node for node in nodes.values() if node.requires_grad]
    try:
        with dry_run() if any(map(may_run_users_code, tracked)) else nullcontext():
            seeds, notes = _seeds(outputs, tracked)
            found = sweep(seeds, set(tracked))
    except Exception as error:  # a broken rule is a good reason to look at the graph
        return [f"No gradients: {error}".partition("\n")[0]]
    recorder.grads = {var: raw(found[node]) for var, node in nodes.items() if node in found}
    return notes


def may_run_users_code(node: Node) -> bool:
    """Hooks, custom rules and checkpoints may have effects. Other rules are faster unwatched."""
    op = node.op
    general = op is not None and op.family is Family.GENERAL and (op.joint_rule or not op.body)
    return bool(node.hooks or general)


def _ones(outputs: Iterable[Tensor]) -> dict[Node, Value]:
    return {x._node: wrap(np.ones(x.shape, x.dtype)) for x in outputs if x._node is not None}


def _seeds(outputs: list[Tensor], tracked: list[Node]) -> tuple[dict[Node, Value], list[str]]:
    """The gradients to start from: of the first single number, or else of all the outputs."""
    numbers = [x for x in outputs if x.size == 1]
    seeds = _ones(numbers[:1] or outputs)
    if numbers or not seeds:
        return seeds, []
    # The results of a softmax or a normalization have a fixed sum, whose gradient is all zeros.
    last = [node for node in tracked if node.op is not None][-_PROBED_OPS:]
    probed = {*last, *(x for node in last for x in node.inputs[:1] if x and x.requires_grad)}

    def count_cancelled(start: dict[Node, Value]) -> int:
        peaks = [np.abs(raw(grad)).max(initial=0) for grad in sweep(start, probed).values()]
        return sum(peak < _CANCELLED * max(peaks) for peak in peaks)

    if cancelled := count_cancelled(seeds):
        generator = np.random.default_rng(0)
        weights: dict[Node, Value] = {
            node: wrap(np.asarray(generator.standard_normal(x.shape), x.dtype))
            for node, x in seeds.items()
        }
        if count_cancelled(weights) < cancelled:
            return weights, ["Gradients are of a randomly weighted sum of the output."]
    return seeds, ["Gradients are of the sum of the output."]


def record_backward(
    recorder: Recorder, forward: Trace, outputs: list[Tensor]
) -> tuple[Var, list[tuple[str, Var]]]:
    """Record the ops of a backward pass. Gives its first gradient, and its named results."""
    seeds = _ones(([x for x in outputs if x.size == 1] or outputs)[:1])
    if not seeds:
        raise ValueError("The output does not require a gradient, so it has no backward graph.")
    ((node, seed),) = seeds.items()
    output = next((name for name, record in forward.outputs if record.node is node), "output")
    recorder.names[start := recorder.var_of(seed)] = f"∂{output}/∂{output}"
    leaves: dict[Node, Record] = {
        x.node: x
        for op in forward.ops
        for x in op.inputs
        if x.equation is None and x.node is not None and x.node.requires_grad
    }
    wanted = {node: x for node, x in leaves.items() if x.kind is Kind.PARAMETER} or leaves
    with dry_run(), observing(recorder):
        found = sweep(seeds, set(wanted))
    return start, [
        (f"∂{output}/∂{leaf.name or 'parameter'}", recorder.var_of(found[node]))
        for node, leaf in wanted.items()
        if node in found
    ]
