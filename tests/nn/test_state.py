"""`state_dict()` gives snapshots, and yet a write to one is never lost."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.runners import eager_and_compiled

AVERAGES = {
    "copy_": lambda old, new: old.copy_(0.75 * old + 0.25 * new),
    "a chain": lambda old, new: old.mul_(0.75).add_(0.25 * new),
    "operators": lambda old, new: old.__imul__(0.75).__iadd__(0.25 * new),
    "data": lambda old, new: old.data.mul_(0.75).add_(0.25 * new),
    "detached": lambda old, new: old.detach().mul_(0.75).add_(0.25 * new),
    "items": lambda old, new: old.__setitem__(..., 0.75 * old + 0.25 * new),
    "a view": lambda old, new: old.reshape(-1).mul_(0.75).add_(0.25 * new.reshape(-1)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("blend", AVERAGES.values(), ids=AVERAGES)
def test_a_moving_average_changes_the_model(blend, compiled):
    average, model = nn.Linear(30, 20), nn.Linear(30, 20)
    expected = average.weight.numpy()

    def update():
        for old, new in zip(
            average.state_dict().values(), model.state_dict().values(), strict=True
        ):
            blend(old, new)

    step = tk.jit(update) if compiled else update
    for _ in range(3):
        step()
        expected = 0.75 * expected + 0.25 * model.weight.numpy()
    np.testing.assert_allclose(average.weight.numpy(), expected, atol=1e-7)
    assert average.weight.is_leaf and average.weight.requires_grad


def test_a_snapshot_outlasts_updates_and_then_refuses_writes():
    model = nn.Linear(2, 2)
    state = model.state_dict()
    state["weight"].fill_(3.0)
    model.weight.data -= 1
    assert (state["weight"].numpy() == 3).all() and (model.weight.numpy() == 2).all()
    with pytest.raises(RuntimeError, match=r"state_dict.*\.copy\(\)"):
        state["weight"].zero_()


def test_both_names_of_a_tied_weight_can_be_written():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    for value in model.state_dict().values():
        value.fill_(5.0)
    assert (model[0].weight.numpy() == 5).all()


def test_a_module_can_load_its_own_tensors_under_other_names():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    before = [layer.weight.tolist() for layer in model]
    model.load_state_dict({"0.weight": model[1].weight, "1.weight": model[0].weight})
    assert [layer.weight.tolist() for layer in model] == before[::-1]


@eager_and_compiled
def test_a_write_to_a_detached_gradient_reaches_it(run):
    weight = nn.Parameter([1.0, 2.0])

    @run
    def halved():
        weight.grad = None
        (weight * weight).sum().backward()
        before = weight.grad.detach()
        weight.grad.detach().mul_(0.5)
        return before

    for _ in range(2):
        assert (halved().tolist(), weight.grad.tolist()) == ([2, 4], [1, 2])


@eager_and_compiled
def test_a_target_network_loads_a_blend_of_states(run):
    def tied(value):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        nn.init.constant_(model[0].weight, value)
        return model

    target, online = tied(0.0), tied(8.0)

    @run
    def blend():
        old, new = target.state_dict(), online.state_dict()
        target.load_state_dict({name: (old[name] + new[name]) / 2 for name in old})

    for expected in (4, 6, 7):
        blend()
        assert (target[1].weight == expected).all()
    run(lambda: target.load_state_dict(online.state_dict()))()
    assert (target[1].weight == 8).all()


def test_an_attribute_named_modules_hides_no_parameter():
    model = nn.Module()
    model.gain = nn.Parameter(np.ones(2))
    model.modules = [nn.Linear(2, 2)]
    assert [p.dtype for p in model.parameters()] == [np.float32] * 3
    assert [p.dtype for p in model.double().parameters()] == [np.float64] * 3
