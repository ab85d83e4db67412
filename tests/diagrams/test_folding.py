import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_ko as tk
from tests.diagrams.reading import count_boxes, lines, needs_graphviz, node_places, wires
from tinygrad_ko.diagrams.capture import Capture
from tinygrad_ko.diagrams.folding import fold
from tinygrad_ko.diagrams.steps import LEAF, Frame, Kind, Step

OPS = [lambda a, b: tk.sin(a), lambda a, b: tk.tanh(a), lambda a, b: a + b, lambda a, b: a - b]

# An instruction is an op and how far back its operands are; 0 stands for a new weight.
instructions = st.tuples(st.sampled_from(OPS), st.integers(1, 3), st.integers(0, 5))
bodies = st.recursive(
    st.lists(instructions, min_size=1, max_size=4),
    lambda inner: (
        st.builds(lambda body, times: body * times, inner, st.integers(2, 7))
        | st.builds(lambda first, second: first + second, inner, inner)
    ),
    max_leaves=6,
)


class Part:
    """The least that diagrams take for a module."""


def run(program, module_size=0):
    values = [tk.Tensor(0.1 * i, requires_grad=True) for i in range(5)]

    def execute(part):
        for op, first, second in part:
            other = values[-second] if second else tk.Tensor(0.5, requires_grad=True)
            values.append(op(values[-first], other))

    if not module_size:
        execute(program)
    for start in range(0, len(program) if module_size else 0, module_size or 1):
        tk.call_in_scope(Part(), execute, program[start : start + module_size])
    return values[-1] + values[-2] + values[-3]


def rounds(items, times=1):
    for item in items:
        if isinstance(item, Step):
            yield item, times
        else:
            yield from rounds(item.items, times * len(item.rounds))


def feeders(step):
    """The drawn steps that reach `step`, looking through joins."""
    for source in (*step.inputs, *step.loops):
        yield from feeders(source.shown) if source.shown.kind is Kind.JOIN else [source.shown]


@settings(max_examples=150)
@given(bodies)
def test_folding_loses_no_op_and_no_wire_and_invents_none(program):
    trace = Capture(run(program[:300]), (), sys._getframe()).forward(with_gradients=False)
    ops = range(len(trace.ops))
    steps = [step for step in trace.steps(ops).values() if step.index != LEAF]
    edges = [(source, step) for step in steps for source in step.inputs]
    root = Frame(list(steps), ops)
    fold(root)
    kept = [(step, times) for step, times in rounds(root.items) if step.kind is Kind.OP]
    assert sum(times for _, times in kept) == len(trace.ops)
    assert all(step.shown.record.equation.op is step.record.equation.op for step in steps)
    drawn = {(source, step) for step, _ in kept for source in feeders(step)}
    assert drawn == {(source.shown, step.shown) for source, step in edges}


@settings(max_examples=60)
@given(bodies, st.integers(0, 4), st.integers(8, 30), st.sampled_from([None, False]))
def test_the_budget_holds(program, module_size, budget, folding):
    drawn = tk.draw(run(program[:300], module_size), max_nodes=budget, fold=folding)
    assert count_boxes(drawn) <= budget


@needs_graphviz
@pytest.mark.slow
@settings(max_examples=40)
@given(bodies, st.integers(0, 4), st.sampled_from([None, 1]))
def test_any_graph_lays_out_without_overlaps(program, module_size, depth):
    places = list(node_places(tk.draw(run(program[:300], module_size), depth=depth)).values())
    for index, (left, bottom, right, top) in enumerate(places):
        for other in places[:index]:
            assert min(right, other[2]) - max(left, other[0]) < 1 or (
                min(top, other[3]) - max(bottom, other[1]) < 1
            )


@needs_graphviz
@pytest.mark.slow
@settings(max_examples=12)
@given(bodies, st.integers(0, 4), st.sampled_from([None, "TB"]), st.sampled_from([8, 60]))
def test_any_graph_makes_a_page(tmp_path_factory, program, module_size, direction, budget):
    path = tmp_path_factory.mktemp("page") / "g.html"
    drawn = tk.draw(run(program[:100], module_size), to=path, direction=direction, max_nodes=budget)
    assert path.read_text("utf-8") == drawn.html != ""


def recurrence(steps):
    w = tk.Tensor(0.5, requires_grad=True)
    h = tk.Tensor(1.0, requires_grad=True, name="h0")
    for _ in range(steps):
        h = tk.relu(h * w)
    return h


def test_time_steps_fold_with_their_first_and_last_numbers():
    drawn = tk.draw(recurrence(10))
    assert "×10" in lines(drawn)
    assert ("×", "0.5 … 9.77e-4 | ∇ 0.00195 … 1", "relu") in wires(drawn)


def test_small_graphs_fold_only_on_request_and_large_ones_unless_forbidden():
    assert lines(tk.draw(recurrence(4))).count("relu") == 4
    assert lines(tk.draw(recurrence(4), fold=True)).count("relu") == 1
    assert lines(tk.draw(recurrence(10), fold=False)).count("relu") == 10


def test_repeats_nest_and_own_weights_stack():
    ws = [tk.Tensor(0.9, requires_grad=True) for _ in range(3)]
    h = tk.Tensor(1.0, requires_grad=True)
    for w in ws:
        h = h * w
        for _ in range(400):
            h = tk.sin(h)
    assert {"×3", "×400", "ws[0] … ws[2]"} <= set(lines(tk.draw(h)))


def test_layers_of_different_shapes_do_not_fold():
    h = np.ones((2, 5))
    for n in range(5, 13):
        h = tk.tanh(h @ tk.Tensor(np.ones((n, n + 1)), requires_grad=True))
    assert lines(tk.draw(h)).count("tanh") == 8


def test_what_does_not_repeat_is_summarised_with_its_count():
    y = tk.Tensor(0.5, requires_grad=True)
    for choice in np.random.default_rng(0).integers(3, size=2000):
        y = (tk.sin, tk.cos, tk.tanh)[choice](y)
    shown = lines(tk.draw(y, fold=False))
    (hidden,) = re.findall(r"([\d,]+) ops not shown", "\n".join(shown))
    assert int(hidden.replace(",", "")) + sum(map(shown.count, ("sin", "cos", "tanh"))) == 2000


def test_many_inputs_of_one_op_stack():
    parts = [tk.Tensor([1.0], requires_grad=True) for _ in range(500)]
    drawn = tk.draw(tk.concatenate(parts))
    assert count_boxes(drawn) == 3 and "parts[0] … parts[499]" in lines(drawn)


@pytest.mark.slow
def test_a_million_ops():
    assert "×500,000" in lines(tk.draw(recurrence(500_000), view="model", timeout=600))


def test_a_summary_keeps_the_op_that_is_unlike_the_rest():
    y = tk.Tensor(0.5, requires_grad=True)
    for number, choice in enumerate(np.random.default_rng(0).integers(3, size=400)):
        y = tk.erf(y) if number == 170 else (tk.sin, tk.cos, tk.tanh)[choice](y)
    assert "erf" in lines(tk.draw(y, fold=False))
