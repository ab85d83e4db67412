"""A Module that `jit` has wrapped is still a Module."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

X, LABELS = np.linspace(-1, 1, 24, dtype="f").reshape(8, 3), np.arange(8) % 2


class Holder(nn.Module):
    def __init__(self, member):
        self.member = member

    def forward(self, x):
        return self.member(x)


PLACES = pytest.mark.parametrize(
    "place", [lambda net: net, Holder, nn.Sequential], ids=["alone", "attribute", "Sequential"]
)


def plain_and_compiled(place):
    for wrap in (lambda net: net, tk.jit):
        tk.manual_seed(0)
        yield place(wrap(nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.Linear(4, 2))))


@PLACES
def test_it_is_trained_switched_and_saved(place, tmp_path):
    outputs = []
    for model in plain_and_compiled(place):
        nn.fit(model, (X, LABELS), epochs=2, seed=0, progress=False)
        nn.save(tmp_path / "model", model)
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        assert len(nn.load(tmp_path / "model", model).weights) == 4
        outputs.append(model.eval()(X).numpy())
    assert outputs[0].all()
    np.testing.assert_allclose(outputs[1], outputs[0], atol=1e-6)


@PLACES
def test_the_tools_see_its_layers(place):
    plain, compiled = (
        (str(nn.summary(model, X)), tk.gradcheck(model.eval(), X).inputs)
        for model in plain_and_compiled(place)
    )
    assert compiled == plain


def test_a_module_may_hold_its_own_compiled_form():
    model = nn.Linear(3, 2)
    model.fast = tk.jit(model)
    assert list(model.eval().state_dict()) == ["weight", "bias"]
    assert repr(model).count("Linear") == 1
    np.testing.assert_allclose(model.fast(X).numpy(), model(X).numpy(), atol=1e-6)
