"""What `draw` is given, as a `Trace`: steps with their names, values and gradients."""

from __future__ import annotations

from contextlib import nullcontext
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_ko import trees
from tinygrad_ko.autodiff.reverse import sweep
from tinygrad_ko.checking.replay import generators_of, named_leaves
from tinygrad_ko.compiler import jit
from tinygrad_ko.core.modes import observing, using
from tinygrad_ko.core.node import Node, Released
from tinygrad_ko.core.op import Family
from tinygrad_ko.core.tensor import Tensor, as_tensor, is_scalar, raw, wrap
from tinygrad_ko.core.undo import dry_run
from tinygrad_ko.diagrams.naming import Named, variables
from tinygrad_ko.diagrams.recorder import Recorder
from tinygrad_ko.diagrams.steps import LEAF, Kind, Step, Trace, leaves_of
from tinygrad_ko.ops.elementwise import identity

Namespaces = list[dict[str, Any]]


def capture(
    target: Any, args: tuple[Any, ...], caller: FrameType, gradients: bool, overlay: str | None
) -> Trace:
    """Trace a function, or read the graph behind Tensors, a report or an error."""
    recorder, blamed, notes = Recorder(), None, []
    namespaces = [caller.f_locals, caller.f_globals]
    with using(observers=(), records=True, differentiating=False):
        if callable(target):
            results = _run(recorder, target, args, namespaces, overlay == "fusion")
        else:
            if args or overlay == "fusion":
                raise TypeError(
                    "Arguments and overlay='fusion' need a function, as in draw(f, *args). "
                    "To write a file, pass to='graph.svg'."
                )
            if hasattr(target, "node") and hasattr(target, "output"):
                blamed, notes, target = target.node, [str(target).partition("\n")[0]], target.output
                if target is None:
                    raise ValueError(f"No op is blamed, so there is no graph to draw: {notes[0]}")
            results = _read(recorder, target, namespaces)
        if blamed in recorder.by_node:
            recorder.by_node[blamed].blamed = True
        outputs = [(recorder.step_for(x), path) for path, x in results]
        trace = Trace(recorder.ops, [(path or s.name or "output", s) for s, path in outputs], notes)
        tracked = [tensor for _, tensor in results if tensor.requires_grad]
        if overlay == "fusion" or not outputs or (overlay == "backward" and recorder.effects):
            trace.outputs += _effects(recorder)
        elif overlay == "backward":
            _add_backward(recorder, trace, tracked)
        elif gradients:
            _add_gradients(recorder, trace, tracked, any_shape=overlay == "gradients")
    if callable(target):
        trace.ops = _needed(trace)
    return trace


def _tensors(tree: Any) -> list[tuple[str, Tensor]]:
    leaves, structure = trees.flatten(tree)
    paths = [path and f"output{path}" for path in structure.paths()]
    if isinstance(tree, dict) and len(tree) == len(leaves):
        paths = [str(key) for key in tree]
    return [(path, x) for path, x in zip(paths, leaves, strict=True) if isinstance(x, Tensor)]


def _read(recorder: Recorder, target: Any, namespaces: Namespaces) -> list[tuple[str, Tensor]]:
    results = _tensors(target)
    if not results:
        raise TypeError(
            "draw takes a Tensor, a function or Module with its arguments, a failed gradcheck "
            f"report or an AnomalyError, but got {type(target).__name__}."
        )
    nodes = [tensor._node for _, tensor in results if tensor._node is not None]
    if not nodes:
        raise ValueError(
            "This Tensor has no graph: nothing it was computed from requires a gradient, or it was "
            "made under no_grad() or jit. tk.draw(f, *args) draws any function."
        )
    recorder.read_graph(nodes)
    for _, tensor in results:
        recorder.step_for(tensor)
    _name_copies(recorder.ops, _name(recorder, namespaces))
    return results


def _run(
    recorder: Recorder, function: Any, args: tuple[Any, ...], namespaces: Namespaces, fused: bool
) -> list[tuple[str, Tensor]]:
    paths, leaves, structure = named_leaves(function, args)
    scalars = list(map(is_scalar, leaves))
    if not fused:
        # Integers are counts and axes, unless there is nothing else to compute with.
        numbers = (int,) if all(type(leaf) is int for leaf in leaves) else (float, np.floating)
        leaves = [np.array(x, float) if isinstance(x, numbers) else x for x in leaves]
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, np.ndarray | Tensor):
            leaves[position] = tensor = _as_input(leaf, differentiable=not fused)
            tensor._is_scalar = scalars[position]
            step = recorder.step_for(tensor)
            step.kind, step.name = Kind.INPUT, getattr(leaf, "name", None) or paths[position]
    # This comes first because it may leave state behind, which changes the ops of later calls.
    reports = _explained(function, args) if fused else []
    with dry_run(generators_of(function, args)), observing(recorder):
        returned = _call(function, structure.build(leaves))
        # Copies, because undoing the function's writes would reach the Tensors themselves.
        results = [(path, wrap(x._array, x._node)) for path, x in _tensors(returned)]
    if not recorder.ops and not results:
        raise ValueError("The function applied no op to a Tensor, so there is nothing to draw.")
    own = [
        {"self": getattr(function, "__self__", function)},
        *(f.f_locals for f in recorder.frames),
    ]
    _name(recorder, [*own, *namespaces, getattr(function, "__globals__", {})])
    if fused:
        _add_kernels(recorder.ops, reports)
    return results


def _call(function: Any, args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except TypeError as error:
        if "positional argument" in str(error):
            error.add_note("Pass example inputs, and any file by name: draw(model, x, to='g.svg').")
        raise


def _as_input(value: Any, differentiable: bool) -> Tensor:
    tensor = value if isinstance(value, Tensor) else as_tensor(value)
    if differentiable and tensor.dtype.kind == "f" and not tensor.requires_grad:
        return identity(wrap(tensor._array).requires_grad_())  # not a leaf, so it can be written to
    return tensor


def _explained(function: Any, args: tuple[Any, ...]) -> list[Any]:
    compiled = function if hasattr(function, "explain") else jit(function)
    return list(compiled.explain(*args).ops)


def _add_kernels(ops: list[Step], entries: list[Any]) -> None:
    if [entry.name for entry in entries] != [s.node.op.name for s in ops if s.node and s.node.op]:
        raise RuntimeError("The function ran other ops when compiled, so its kernels are unknown.")
    for step, entry in zip(ops, entries, strict=True):
        step.fusion = entry


def _name(recorder: Recorder, namespaces: Namespaces) -> list[Named]:
    scopes = dict.fromkeys(step.node.scope for step in recorder.ops if step.node)
    models = {id(s.module): s.module for scope in scopes if scope for s in scope.chain()[:1]}
    named = variables([*({"model": model} for model in models.values()), *namespaces])
    for op in recorder.ops:
        op.name = op.node.name if op.node else None
    for name, value in named:
        step = recorder.find(value)
        if step is None or step.name:
            continue
        # Inside modules, `x = layer(x)` would call every value x; and `h` is better than `hs[9]`.
        in_module = step.node and step.node.scope and step is not recorder.ops[-1]
        if step.index == LEAF or not (in_module or name.endswith("]")):
            step.name = name
    return named


def _name_copies(ops: list[Step], named: list[Named]) -> None:
    """A graph holds copies of the user's ndarrays, and does not say which of them are data."""
    arrays: dict[Any, list[Named]] = {}
    for name, value in named:
        if isinstance(value, np.ndarray):
            arrays.setdefault((value.shape, value.dtype.kind), []).append((name, value))
    originals: dict[int, Step] = {}
    for step in ops:
        for position, leaf in enumerate(step.inputs):
            if leaf.kind is not Kind.CONSTANT or leaf.merged:
                continue
            value = leaf.value
            if not leaf.name and not isinstance(value, Released):
                alike = arrays.get((value.shape, value.dtype.kind), ())
                equal = [pair for pair in alike if np.array_equal(pair[1], value)]
                if len(equal) == 1:
                    leaf.name = equal[0][0]
                    if originals.setdefault(id(equal[0][1]), leaf) is not leaf:
                        leaf.merged = originals[id(equal[0][1])]
            if value.shape and (leaf.name or position == 0 or value.dtype.kind == "i"):
                leaf.kind = Kind.INPUT


def _effects(recorder: Recorder) -> list[tuple[str, Step]]:
    """What a function leaves behind: new values, or else gradients, or else its last result."""
    latest = {(id(target), is_grad): (target, s) for target, is_grad, s in recorder.effects}
    outputs = []
    for (identity_, is_grad), (target, step) in latest.items():
        holder = recorder.find(target)
        if holder and holder.name and not (is_grad and (identity_, False) in latest):
            outputs.append((f"{holder.name}.grad" if is_grad else f"new {holder.name}", step))
    return outputs


def _seed(tensors: list[Tensor], any_shape: bool) -> dict[Node, Tensor]:
    chosen = [x for x in tensors if x.size == 1] or (tensors if any_shape else [])
    return {x._node: wrap(np.ones(x.shape, x.dtype)) for x in chosen[:1] if x._node is not None}


def _may_run_users_code(node: Node) -> bool:
    """Hooks, custom rules and checkpoints may have effects. Other rules are faster unwatched."""
    op = node.op
    general = op is not None and op.family is Family.GENERAL and (op.joint_rule or not op.body)
    return bool(node.hooks or general)


def _add_gradients(
    recorder: Recorder, trace: Trace, tracked: list[Tensor], any_shape: bool
) -> None:
    if any(node.released for node in recorder.by_node):
        if any_shape and any(isinstance(step.value, Released) for step in trace.ops):
            raise ValueError(
                "backward() has freed the values that gradients are computed from. Draw before "
                "it, pass retain_graph=True to it, or use tk.draw(f, *args)."
            )
        for node, step in recorder.by_node.items():
            owner = node.owner() if node.owner else None
            kept = owner.grad._array if owner is not None and owner.grad is not None else None
            step.grad = next((g for g in (step.grad, node.grad, kept) if g is not None), None)
        return
    seeds = _seed(tracked, any_shape)
    foreign = any(map(_may_run_users_code, recorder.by_node))
    try:
        with dry_run() if foreign else nullcontext():
            found = sweep(seeds, {node for node in recorder.by_node if node.requires_grad})
    except Exception as error:  # a broken rule is a good reason to look at the graph
        trace.notes.append(f"No gradients: {error}".partition("\n")[0])
        found = {}
    for node, step in recorder.by_node.items():
        step.grad = raw(found[node]) if node in found else None
    if any(seed.size != 1 for seed in seeds.values()):
        trace.notes.append("Gradients are of the sum of the output.")


def _add_backward(recorder: Recorder, trace: Trace, tracked: list[Tensor]) -> None:
    seeds = _seed(tracked, any_shape=True)
    if not seeds:
        raise ValueError("The output does not require a gradient, so it has no backward graph.")
    ((node, seed),) = seeds.items()
    output = next((name for name, step in trace.outputs if step.node is node), "output")
    start = recorder.step_for(seed)
    start.name, start.backward = f"∂{output}/∂{output}", True
    leaves = leaves_of(trace.ops)
    wanted = [s for s in leaves if s.kind is Kind.PARAMETER] or leaves
    recorder.backward = True
    with dry_run(), observing(recorder):
        found = sweep(seeds, {s.node for s in wanted if s.node and s.node.requires_grad})
    for leaf in wanted:
        if leaf.node in found:
            name = f"∂{output}/∂{leaf.name or 'parameter'}"
            trace.outputs.append((name, recorder.step_for(found[leaf.node])))
    for step in (*trace.ops, *leaves):
        step.grad = None


def _needed(trace: Trace) -> list[Step]:
    """The ops that lead to an output, numbered anew."""
    if not trace.outputs:
        trace.outputs = [("output", trace.ops[-1])]
    needed = {step for _, step in trace.outputs}
    for step in reversed(trace.ops):
        if step in needed:
            needed.update(step.inputs)
    ops = [step for step in trace.ops if step in needed]
    for index, step in enumerate(ops):
        step.index = index
    return ops
