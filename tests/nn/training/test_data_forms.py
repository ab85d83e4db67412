"""What `fit` takes as data, and when it may choose a loss by itself."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F
from nn.data import DataLoader, Subset, TensorDataset
from tests.nn.training.problems import blobs, network, weights

X, T = blobs()
both_modes = pytest.mark.parametrize("compile", [False, True])


def fit(model, data, **options):
    settings = {"progress": False, "batch_size": 16, "epochs": 2, "shuffle": False}
    return nn.fit(model, data, **settings | options)


class Pairs(nn.data.Dataset):
    def __init__(self, make=lambda x, t: (x, t)):
        self.make = make

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.make(X[index], int(T[index]))


class Flow(nn.data.IterableDataset):
    def __iter__(self):
        return zip(X, T, strict=True)


def wrapping(forward):
    model = type("Wrapper", (nn.Module,), {"forward": forward})()
    model.net = network()
    return model


def with_own_loss(self, x, labels):
    return {"loss": F.cross_entropy(self.net(x), labels)}


CASES = {
    "a Dataset": (network, Pairs(), {}),
    "an IterableDataset": (network, Flow(), {}),
    "a TensorDataset": (network, TensorDataset(X, tk.Tensor(T)), {}),
    "a Subset": (network, Subset(TensorDataset(X, T), range(50)), {}),
    "a loader": (network, DataLoader(Pairs(), 16), {}),
    "a loader of a stream": (network, DataLoader(Flow(), 16), {}),
    "dict examples": (network, Pairs(lambda x, t: {"label": t, "image": x}), {}),
    "a dict of arrays": (network, {"kind": T, "image": X}, {"target": "kind"}),
    "keywords": (
        lambda: wrapping(lambda self, a, b: self.net(a - b)),
        {"b": X, "y": T, "a": 2 * X},
        {},
    ),
    "a dict as the input": (lambda: wrapping(lambda self, d: self.net(d["a"])), ({"a": X}, T), {}),
    "the whole batch": (
        lambda: wrapping(lambda self, batch: F.cross_entropy(self.net(batch["x"]), batch["y"])),
        {"x": X, "y": T},
        {},
    ),
    "the model's own loss": (lambda: wrapping(with_own_loss), {"x": X, "labels": T}, {}),
    "all are inputs": (lambda: wrapping(with_own_loss), (X, T), {"target": False}),
    "a dict of targets": (
        network,
        (X, {"kind": T}),
        {"loss": lambda output, target: F.cross_entropy(output, target["kind"])},
    ),
}


@both_modes
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("build", "data", "options"), CASES.values(), ids=CASES)
def test_each_form_trains_and_measures_as_arrays_do(build, data, options, compile):
    expected, model = network(), build()
    plain = fit(expected, (X, T), validation=(X, T))
    history = fit(model, data, validation=data, compile=compile, **options)
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-6)
    assert history["val_loss"] == pytest.approx(plain["val_loss"], rel=1e-5)
    assert nn.evaluate(model, data, **options)["loss"] == pytest.approx(history["val_loss"][-1])


@both_modes
@pytest.mark.parametrize("data", [X, (X,), {"image": X}, Pairs(lambda x, t: x)])
@pytest.mark.parametrize("loss", ["of the input", "of the output", "the model's"])
def test_data_without_targets(data, loss, compile):
    class Scoring(nn.Sequential):
        def forward(self, x):
            return (super().forward(x) ** 2).mean()

    expected, model = network(outputs=4), network(outputs=4)
    fit(expected, (X, X if loss == "of the input" else 0 * X))
    if loss == "the model's":
        fit(Scoring(model), data, compile=compile)
    else:
        measure = nn.MSELoss() if loss == "of the input" else lambda output: (output**2).mean()
        fit(model, data, loss=measure, compile=compile)
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda noisy: noisy,
        lambda noisy: DataLoader(noisy, 16, shuffle=True),
        lambda noisy: DataLoader(noisy, 16, shuffle=True, generator=np.random.default_rng(0)),
    ],
)
def test_a_shuffled_and_augmented_dataset_resumes_with_the_same_bits(make, tmp_path):
    def run(steps, **options):
        model, noisy = network(nn.Dropout(0.2)), Pairs(lambda x, t: (x + tk.randn(4), t))
        options |= {"steps": steps, "epochs": None, "shuffle": True, "validation": noisy}
        return fit(model, make(noisy), **options)["val_loss"], weights(model).tobytes()

    for steps in (2, 6, 11):
        pieces = run(steps, checkpoint=tmp_path / "run", resume=True)
    assert pieces == run(11)


SHARES = np.random.default_rng(0).dirichlet(np.ones(3), 50)
TOKENS, LABELS = np.stack([X] * 3, 1), np.stack([T] * 3, 1)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (network(), (X, SHARES), "sum to 1"),
        (network(), (X, SHARES.round(2)), "sum to 1"),
        (network(), (TOKENS, np.stack([SHARES] * 3, 1)), "sum to 1"),
        (network(outputs=1), (X, 1.0 * (T > 0)), "two classes or a quantity"),
        (network(outputs=1), (X, 1.0 * (T > 0)[:, None]), "0 and 1"),
        (network(outputs=1), (X, (T > 0)[:, None]), "0 and 1"),
        (nn.Sequential(network(outputs=1), nn.Flatten(0)), (X, 1.0 * (T > 0)), "0 and 1"),
        (network(), (TOKENS, LABELS), "classes last"),
        (network(), (TOKENS[:, :2], LABELS[:, :2]), "classes last"),
        (network(), (TOKENS, np.eye(3)[LABELS]), "classes last"),
    ],
)
def test_where_two_losses_are_possible_none_is_guessed(model, data, message):
    for run in (fit, nn.evaluate):
        with pytest.raises(ValueError, match=f"{message}.*loss="):
            run(model, data)


def test_a_rare_label_is_not_taken_for_a_quantity():
    x, t = np.zeros((5000, 4)), np.zeros(5000)
    t[1234] = 1
    with pytest.raises(ValueError, match="two classes or a quantity"):
        fit(network(outputs=1), (x, t))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"x": X, "y": T, "label": T}, {}, "could each be the targets"),
        ({"x": X, "y": T}, {"target": "kind"}, "no key of the batches"),
        ([{"x": X, "y": T}, {"x": X, "y": T, "w": T}], {}, "one form"),
        ((X, T), {"validation": (X, X, T)}, "one form"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(network(), data, **options)


def test_an_attribute_named_like_a_method_works_or_is_named():
    model = wrapping(lambda self, x: self.modules[0](x))
    model.modules = [vars(model).pop("net")]
    fit(expected := network(), (X, T))
    fit(model, (X, T))
    np.testing.assert_array_equal(weights(model), weights(expected))
    assert nn.summary(model, X).parameters == weights(model).size
    model.buffers = []
    with pytest.raises(TypeError, match="Wrapper.buffers hides the method"):
        fit(model, (X, T))


def test_lbfgs_counts_each_batch_once():
    model = nn.Linear(4, 1)
    optimizer = nn.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")
    history = fit(model, (X, X @ [1, 2, 3, 4]), optimizer=optimizer, batch_size=50)
    assert history["loss"] == pytest.approx(history.step_loss)
    np.testing.assert_allclose(model.weight.numpy(), [[1, 2, 3, 4]], atol=1e-3)
