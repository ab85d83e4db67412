"""Programs print, verify and replay, and are traced without arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_ko as tk
from tinygrad_ko.ops.contraction import contract
from tinygrad_ko.program.replay import replay
from tinygrad_ko.program.verify import verify

X = np.arange(6.0).reshape(2, 3)


def traced(function, *args):
    return tk.jit(function).explain(*args).program


def test_an_equation_with_several_results_prints_and_replays():
    program = traced(lambda x: tk.linalg.eigh(x @ x.T).eigenvalues * 2, X)
    assert "v3: f64[2], v4: f64[2, 2] = eigh(v2" in str(program)
    verify(program)
    assert_allclose(replay(program, [X + 1])[0], 2 * np.linalg.eigvalsh((X + 1) @ (X + 1).T))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: p.equations.reverse(), "before it is defined"),
        (lambda p: p.equations.append(p.equations[0]), "defined twice"),
        (lambda p: p.equations[1].params.update(axis=(0,)), r"sum gives \[\(\(3,\)"),
        (lambda p: p.equations.pop(), "an output"),
    ],
)
def test_the_verifier_notices_a_spoilt_program(spoil, words):
    program = traced(lambda x: tk.sum(tk.exp(x), 1), X)
    spoil(program)
    with pytest.raises(TypeError, match=words):
        verify(program)


def test_tracing_computes_no_large_product(monkeypatch):
    sizes, kernel = [], contract.kernel
    monkeypatch.setattr(
        contract, "kernel", lambda a, b, **k: sizes.append(a.size) or kernel(a, b, **k)
    )
    traced(tk.grad(lambda x: tk.tanh(x @ x).sum()), np.ones((300, 300)))
    assert sizes and max(sizes) <= 4


def test_what_a_first_call_keeps_has_its_true_values():
    kept, w = {}, tk.Tensor(X)

    def f(x):
        if not kept:
            kept["table"] = tk.exp(w).T[::-1]
        return x @ kept["table"]

    assert_allclose(tk.jit(f)(tk.Tensor(X)).numpy(), X @ np.exp(X).T[::-1])
    assert_allclose(kept["table"].numpy(), np.exp(X).T[::-1])


def test_no_observer_hides_an_op_from_another():
    class Names(tk.Observer):
        def __init__(self):
            self.seen = []

        def recorded(self, op, operands, params, results):
            self.seen.append(op.name)

    outer = Names()
    with tk.observing(outer), tk.dry_run(), tk.observing(tk.Observer()):
        tk.exp(tk.Tensor(X))
    assert outer.seen == ["exp"]
