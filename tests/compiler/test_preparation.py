"""Weights are folded, transformed and packed once, and again whenever they change."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko.compiler.runtime.pool import shared_pool


def network():
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(64, 40, 3, 2), nn.Flatten(), nn.Linear(9000, 7)).eval()


@pytest.fixture
def images():
    return np.random.default_rng(0).standard_normal((4, 64, 32, 32), np.float32)


@pytest.fixture
def native_runs(monkeypatch):
    pool, runs = shared_pool(), []
    run = pool.run
    monkeypatch.setattr(pool, "run", lambda call: runs.append(0) or run(call))
    return runs


def assert_close(got, model, images):
    with tk.numpy_only(), tk.no_grad():
        wanted = model(images).numpy()
    np.testing.assert_allclose(got.numpy(), wanted, atol=1e-4 * np.abs(wanted).max())


def assign_one_element(model, images, folder):
    with tk.no_grad():
        model[0].weight[3, 2, 1, 1] = 5


def replace_data(model, images, folder):
    model[3].weight.data = model[3].weight.numpy()[::-1] * 1.5


def move_running_statistics(model, images, folder):
    model.train()(images * 3)
    model.eval()


def load_other_weights(model, images, folder):
    nn.save(folder / "other.safetensors", network())
    nn.load(folder / "other.safetensors", model)


def train_compiled(model, images, folder):
    optimizer = nn.optim.SGD(model.parameters(), lr=1e-3)

    @tk.jit
    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    for _ in range(2):  # an even number of steps could bring the first arrays back
        step(images)


@pytest.mark.parametrize(
    "change",
    [assign_one_element, replace_data, move_running_statistics, load_other_weights, train_compiled],
)
def test_each_kind_of_change_is_seen(change, images, tmp_path):
    model = network()
    infer = tk.jit(tk.no_grad()(lambda x: model(x)))
    assert infer.explain(images)._plan.preparation.statements
    before = infer(images)
    assert_close(before, model, images)
    for _ in range(2):
        change(model, images, tmp_path)
        assert_close(infer(images), model, images)
    assert not np.allclose(infer(images), before, atol=1e-3)


def test_unchanged_weights_are_not_prepared_again(images, native_runs):
    model = network().requires_grad_(False)
    infer, counts = tk.jit(model), []
    for call in range(5):
        if call == 3:
            model[0].weight *= 2
        native_runs.clear()
        result = infer(images + call)
        counts.append(len(native_runs))
        assert_close(result, model, images + call)
    assert counts == [2, 1, 1, 2, 1]


def test_a_training_step_prepares_only_frozen_weights(images):
    model = network()
    model[0].requires_grad_(False)
    trained = [x for x in model.parameters() if x.requires_grad]
    plan = tk.jit(lambda x: tk.gradients(model(x).sum(), trained)).explain(images)._plan
    shapes = [plan.program.inputs[position].shape for position in plan.preparation.inputs]
    assert [shape for shape in shapes if len(shape) > 1] == [(64, 64, 3, 3)]


def test_numpy_steps_and_loops_read_prepared_values():
    weight = tk.Tensor(np.random.default_rng(0).standard_normal((150, 150)))

    def function(x):
        squashed = tk.tanh(weight.T)
        last, _ = tk.scan(lambda h, row: (tk.tanh(h @ squashed + row), None), x[:9], x[:3])
        return tk.linalg.solve(squashed + 1, x), last

    x, compiled = np.eye(150), tk.jit(function)
    explanation = compiled.explain(x)
    assert explanation._plan.preparation.statements
    assert explanation.through_numpy
    for _ in range(2):
        weight *= 0.5
        for got, wanted in zip(compiled(x), function(tk.Tensor(x)), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9)
