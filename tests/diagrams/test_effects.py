import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.diagrams.reading import lines


@pytest.mark.parametrize("overlay", [None, "gradients", "backward", "fusion"])
def test_drawing_a_training_step_changes_nothing(overlay):
    def run(draws):
        tk.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
        optimizer = nn.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        def step(x):
            optimizer.zero_grad()
            loss = (model(x) ** 2).mean()
            loss.backward(retain_graph=True)
            optimizer.step()
            return loss

        x = np.random.default_rng(0).standard_normal((8, 3), np.float32)
        for _ in range(2):
            if draws:
                tk.draw(step, x, overlay=overlay)
            step(x)
        if draws:
            tk.draw(step, x, overlay=overlay)
        return [*model.state_dict().values(), *(p.grad for p in model.parameters()), tk.rand(3)]

    for drawn, plain in zip(run(True), run(False), strict=True):
        np.testing.assert_array_equal(np.asarray(drawn), np.asarray(plain))


def test_the_graph_and_the_gradients_stay_as_they_were():
    w = tk.Tensor([1.0, 2.0], requires_grad=True)
    loss = (w * w).sum()
    tk.draw(loss)
    tk.draw(loss, overlay="backward")
    assert w.grad is None
    loss.backward()
    assert w.grad.tolist() == [2, 4]


def test_arguments_and_generators_are_restored_even_after_an_error():
    rng, x = np.random.default_rng(0), tk.Tensor([1, 2])

    def f(x):
        x += int(rng.integers(1, 9))
        raise KeyError

    with pytest.raises(KeyError):
        tk.draw(f, x)
    assert x.tolist() == [1, 2] and rng.random() == np.random.default_rng(0).random()


def test_a_table_built_on_the_first_call_stays_filled():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = tk.zeros(4)
                self.table[::2] = 1
            return x + self.table

    model = Lazy()
    tk.draw(model, np.zeros(4))
    assert model.table.tolist() == [1, 0, 1, 0]


def test_gradients_shown_are_those_after_hooks():
    w = tk.Tensor(2.0, requires_grad=True)
    h = w * 3
    h.register_hook(lambda grad: -grad)
    assert "−3" in lines(tk.draw(h + 1))
