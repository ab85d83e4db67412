"""`check_layer` on code that is written in PyTorch and in JAX."""

import numpy as np
import pytest

import tinygrad_ko as tk

X = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def scaled_sine(torch, spoil):
    class ScaledSine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return x.sin() * scale

        @staticmethod
        def backward(ctx, grad):
            x, scale = ctx.saved_tensors
            return grad * x.cos() * scale, spoil((grad * x.sin()).sum(0))

    return ScaledSine


@pytest.mark.parametrize("spoil", [lambda g: g * 1.0005, lambda g: None, lambda g: g.flip(0)])
def test_a_torch_function(torch, spoil):
    x, scale = torch.tensor(X), torch.tensor(X[0])
    right, wrong = scaled_sine(torch, lambda g: g), scaled_sine(torch, spoil)
    assert tk.check_layer(right, x, scale) and tk.check_layer(right, X, X[0])
    for layer in (wrong, wrong.apply, lambda x, scale: wrong.apply(x, scale).relu_()):
        assert tk.check_layer(layer, x, scale).inputs == {"x": "pass", "scale": "fail"}
    assert tk.check_layer(wrong, x.requires_grad_(), scale).inputs == {"x": "pass"}
    for f, *args in [(wrong.apply, X, X[0]), (wrong.apply, x, scale), (torch.sin, x)]:
        with pytest.raises(TypeError, match="check_layer"):
            tk.gradcheck(f, *args)


def test_a_torch_module_names_the_innermost_wrong_submodule_and_is_left_alone(torch):
    class Wave(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.scale, self.calls = torch.nn.Parameter(torch.ones(4)), 0
            self.function = scaled_sine(torch, lambda g: g * factor)

        def forward(self, x):
            self.calls += 1
            return self.function.apply(x, self.scale)

    def network(factor):
        layers = torch.nn
        block = layers.Sequential(layers.ReLU(inplace=True), Wave(factor), layers.Dropout(0.2))
        return layers.Sequential(layers.Linear(4, 4), layers.BatchNorm1d(4), block)

    torch.manual_seed(0)
    report = tk.check_layer(network(1), torch.tensor(X))
    assert report and len(report.inputs) == 6, report
    model = network(-1)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    draws = torch.get_rng_state()
    report = tk.check_layer(model, torch.tensor(X))
    assert report.module == "2.1" and "Wave" in report.summary
    assert [name for name, status in report.inputs.items() if status != "pass"] == ["2.1.scale"]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(draws, torch.get_rng_state()) and model[2][1].calls == 0
    assert all(p.grad is None for p in model.parameters()) and not model[0]._forward_hooks


def test_torch_code_that_only_runs_in_float32_or_closes_over_a_model(torch):
    torch.manual_seed(0)
    x, model = torch.tensor(X), torch.nn.LSTM(4, 2)
    report = tk.check_layer(lambda x: x.tanh() @ torch.ones(4, 2), x)
    assert report and "float32" in str(report)
    report = tk.check_layer(lambda x: model(x), x)
    assert report and "model.weight_hh_l0" in report.inputs
    assert tk.check_layer(lambda x: x * x.detach(), x).status == "fail"
    assert tk.check_layer(lambda x: x.detach().exp(), x).status == "fail"


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.0005, "fail")])
def test_a_jax_function(jax, factor, status):
    @jax.custom_vjp
    def scaled(x, scale):
        return jax.numpy.sin(x) * scale

    def backward(saved, grad):
        x, scale = saved
        return grad * jax.numpy.cos(x) * scale, factor * (grad * jax.numpy.sin(x)).sum(0)

    scaled.defvjp(lambda x, scale: (scaled(x, scale), (x, scale)), backward)
    for layer in (scaled, jax.jit(scaled), lambda x, scale: 2 * scaled(x, scale)):
        assert tk.check_layer(layer, X, X[0]).inputs == {"x": "pass", "scale": status}
    with pytest.raises(TypeError, match="check_layer"):
        tk.gradcheck(scaled, X, X[0])
    assert jax.numpy.ones(1).dtype == np.float32 or jax.config.jax_enable_x64


def test_jax_with_nested_inputs_a_key_and_a_float32_loop(jax):
    def rnn(params, xs, key):
        def step(h, x):
            return jax.numpy.tanh(x + h @ params["w"]), None

        xs = xs * jax.random.bernoulli(key, 0.8, xs.shape)
        return jax.lax.scan(step, jax.numpy.zeros(4, "float32"), xs)[0]

    report = tk.check_layer(rnn, {"w": X.T @ X / 4}, X, jax.random.key(0))
    assert report.inputs == {"params['w']": "pass", "xs": "pass"} and "float32" in str(report)
