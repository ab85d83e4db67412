import functools
import io
import sys
import tracemalloc

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from nn import functional as F
from tests.nn.training.problems import blobs, network, weights

X, T = blobs()
both_modes = pytest.mark.parametrize("compile", [False, True])


def fit(model, data=(X, T), **options):
    return nn.fit(model, data, **{"progress": False, "compile": False, "batch_size": 16, **options})


def in_order():
    return [(X[start : start + 16], T[start : start + 16]) for start in range(0, len(X), 16)]


@both_modes
def test_fit_is_the_plain_loop(compile):
    def setup():
        model = network().double()
        optimizer = nn.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        return model, optimizer, nn.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = setup()
    losses, hits = [], []
    for _ in range(2):
        for x, t in in_order():
            optimizer.zero_grad()
            loss = F.cross_entropy(scores := model(x), t)
            loss.backward()
            nn.optim.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
            losses.append(loss.item())
            hits += list(scores.numpy().argmax(1) == t)
        scheduler.step()
    fitted, optimizer, scheduler = setup()
    options = {"optimizer": optimizer, "scheduler": scheduler, "clip_norm": 0.3, "epochs": 2}
    history = fit(fitted, shuffle=False, validation=(X, T), compile=compile, **options)
    np.testing.assert_allclose(weights(fitted), weights(model), rtol=1e-10)
    np.testing.assert_allclose(history.step_loss, losses, rtol=1e-10)
    assert history.last == pytest.approx(
        {
            "loss": np.average(losses[4:], weights=[16, 16, 16, 2]),
            "accuracy": np.mean(hits[50:]),
            "val_loss": F.cross_entropy(model(X), T).item(),
            "val_accuracy": np.mean(model(X).numpy().argmax(1) == T),
        }
    )


def reusing_one_buffer(epoch):
    buffer = np.empty((16, 4))
    for x, t in in_order():
        buffer[: len(x)] = x
        yield buffer[: len(x)], t


@pytest.mark.parametrize(
    "data",
    [
        [X, T],
        (X.tolist(), T.tolist()),
        (list(X), list(T)),
        (tk.Tensor(X), tk.Tensor(T)),
        (np.asfortranarray(X), T.astype(np.uint8)),
        (X, np.eye(3)[T]),
        in_order(),
        tuple(in_order()),
        reusing_one_buffer,
    ],
)
def test_every_form_of_data_trains_alike(data):
    expected, model = network(), network()
    fit(expected, shuffle=False, epochs=2)
    assert list(fit(model, data, shuffle=False, epochs=2)) == ["loss", "accuracy"]
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-6)


def test_a_generator_is_one_epoch_and_none_of_it_is_lost():
    assert len(fit(network(), iter(in_order())).step_loss) == 4
    endless = iter(lambda: (X, T), None)
    assert len(fit(network(), endless, steps=9).step_loss) == 9


def test_each_epoch_sees_every_row_once_in_a_new_order_that_the_seed_decides():
    def orders(**options):
        seen = []

        def loss(output, target):
            assert output.dtype == target.dtype == np.float32
            seen.extend(target.tolist())
            return output.mean()

        fit(network(), (X, np.arange(50.0)), loss=loss, epochs=2, **options)
        return seen

    first = orders(seed=1)
    assert sorted(first[:50]) == sorted(first[50:]) == list(range(50))
    assert first[:50] != first[50:]
    assert first == orders(seed=1) != orders(seed=2)
    assert len(orders(drop_last=True)) == 96


def test_a_memory_map_is_never_read_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (20_000, 1000))
    model = nn.Linear(999, 2)
    tracemalloc.start()
    history = fit(model, (x[:, 1:], np.zeros(20_000, int)), steps=20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(history.step_loss) == 20 and peak < x.nbytes / 50


@pytest.mark.parametrize("targets", [X[:, 0], X[:, :1], X[:, :2]])
def test_float_targets_are_a_regression(targets):
    model = network(outputs=targets[0].size)
    history = fit(model, (X, targets), optimizer=nn.optim.Adam(model.parameters(), 0.05))
    assert list(history) == ["loss"] and history["loss"][-1] < history["loss"][0] / 5


@both_modes
def test_several_inputs_named_sets_and_own_metrics(compile):
    class Sum(nn.Module):
        def __init__(self):
            self.inner = network(nn.Dropout(0.5))

        def forward(self, a, b):
            return self.inner(a + b)

    model, data = Sum(), (X, X / 2, T)
    metrics = {"errors": lambda scores, t: np.mean(np.argmax(scores, 1) != t)}
    history = fit(model, data, validation={"test": data}, metrics=metrics, compile=compile)
    assert list(history) == ["loss", "errors", "test_loss", "test_errors"] and model.training
    measured = nn.evaluate(model, data)
    assert history.last["test_errors"] == pytest.approx(1 - measured["accuracy"])
    assert history.last["test_loss"] == pytest.approx(measured["loss"], rel=1e-5)


def test_accuracy_counts_only_the_labels_that_are_not_ignored():
    model, kept = network(), X[:, 3] > 0.5
    measured = nn.evaluate(model, (X, np.where(kept, T, -100)), batch_size=3)
    assert measured["accuracy"] == pytest.approx(
        np.mean(model(X).numpy().argmax(1) == T, where=kept)
    )


@both_modes
@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (-100, F.cross_entropy),
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (-100, functools.partial(F.cross_entropy, weight=[1, 9, 0.1])),
    ],
)
def test_measures_do_not_depend_on_how_labels_fall_into_batches(ignored, loss, compile):
    model, labels = network(), np.where(X[:, 3] > 0, T, ignored)
    measured = nn.evaluate(model, (X, labels), loss=loss, batch_size=5, compile=compile)
    right = np.mean(model(X).numpy().argmax(1) == labels, where=labels != ignored)
    assert measured == pytest.approx({"loss": loss(model(X), labels).item(), "accuracy": right})


def test_a_weight_that_is_no_parameter_is_not_passed_over_in_silence():
    model = nn.Linear(4, 3)
    model.gains = [tk.Tensor(1.0, requires_grad=True)]
    with pytest.raises(TypeError, match="Linear.gains.0 .* nn.Parameter"):
        fit(model)


@pytest.mark.parametrize("habit", ["keeps its output", "reads a value"])
def test_a_model_that_cannot_be_compiled_trains_eagerly_with_a_warning(habit):
    class Habitual(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            if habit == "keeps its output":
                self.y = y
            return y / 2 if habit == "reads a value" and y.max().item() > 1 else y

    expected, model = Habitual(network()), Habitual(network())
    fit(expected, seed=1, epochs=2)
    with pytest.warns(UserWarning, match="without compiling") as caught:
        fit(model, seed=1, epochs=2, compile=True)
    assert len(caught) == 1
    np.testing.assert_array_equal(weights(model), weights(expected))


def test_a_part_left_in_evaluation_mode_stays_so():
    model = network(frozen := nn.BatchNorm1d(8).eval())
    fit(model, validation=(X, T), epochs=2)
    assert not frozen.training and not frozen.running_mean.numpy().any()
    fit(model.eval(), epochs=1)
    assert not model.training and frozen.running_mean.numpy().any()


def test_early_stopping_keeps_the_best_weights_and_a_plateau_lowers_the_rate():
    model, seen = network(), []
    optimizer = nn.optim.Adam(model.parameters(), 0.05)
    history = fit(
        model,
        optimizer=optimizer,
        scheduler=nn.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1),
        validation=(X, np.where(np.arange(50) % 5, T, (T + 1) % 3)),
        epochs=200,
        patience=3,
        on_epoch=lambda history: seen.append(weights(model)),
    )
    assert 0 < history.best_epoch == np.argmin(history["val_loss"]) == len(seen) - 4
    np.testing.assert_array_equal(weights(model), seen[history.best_epoch])
    assert optimizer.param_groups[0]["lr"] == 0.025


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": X}, "no targets, and the model gives no loss"),
        ({"data": (X, T[1:])}, r"\(50, 4\) and \(49,\)"),
        ({"data": (X[:0], T[:0])}, "at least one"),
        ({"data": (X, T.astype(str))}, "must hold numbers"),
        ({"data": (X, T + 1)}, "Label 3"),
        ({"data": (np.ma.masked_greater(X, 1), T)}, "masked values"),
        ({"loss": nn.Sequential(nn.PReLU())}, "parameters of its own"),
        ({"data": []}, "no batch"),
        ({"data": iter(in_order()), "epochs": 2}, "generator"),
        ({"validation": iter(in_order())}, "generator"),
        ({"validation": (np.where(X[20, 0] == X, np.nan, X), T)}, "NaN in batch 2"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 51, "drop_last": True}, "drop_last"),
        ({"loss": "mse"}, "loss is called as"),
        ({"loss": nn.CrossEntropyLoss}, "loss is called as"),
        ({"optimizer": nn.optim.Adam}, "optimizer is an object"),
        ({"scheduler": "cosine"}, "scheduler is an object"),
        ({"epochs": 0}, "epochs"),
        ({"resume": True}, "pass checkpoint="),
        ({"optimizer": nn.optim.SGD(network().parameters())}, "none of this model's"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"patience": 2, "monitor": "val_loss"}, "one of loss, accuracy"),
        ({"patience": 2, "metrics": {"m": nn.accuracy}, "monitor": "m"}, "mode="),
        ({"model": network(outputs=1), "data": (X, T % 2)}, "two classes or a quantity"),
        ({"model": nn.TwoLayerNet(4, 2, 3)}, "must be an nn.Module"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**{"model": network(), **options})


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_goes_to_standard_error(monkeypatch, capsys, terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    history = fit(network(), epochs=3, progress=True)
    assert "12/12" in screen.getvalue() and ("━" in screen.getvalue()) == terminal
    assert f"accuracy {history.last['accuracy']:.4g}" in screen.getvalue()
    assert capsys.readouterr().out == ""


def test_the_plot_has_each_curve(tmp_path):
    history = fit(network(), validation=(X, T), epochs=3)
    loss_axes, accuracy_axes = history.plot(tmp_path / "curves.png").axes
    assert list(loss_axes.lines[1].get_xdata()) == [4, 8, 12]
    drawn = [list(line.get_ydata()) for line in accuracy_axes.lines]
    assert drawn == [history["accuracy"], history["val_accuracy"]]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@both_modes
def test_a_model_that_writes_to_its_input_leaves_the_data_alone(compile):
    class Centring(nn.Linear):
        def forward(self, x):
            x -= 1
            return super().forward(x)

    x = X.astype(np.float32)
    fit(Centring(4, 3), (x, T), shuffle=False, batch_size=50, compile=compile)
    np.testing.assert_array_equal(x, X.astype(np.float32))


def test_the_default_loss_is_not_misled_by_sorted_rows():
    tags = (X[:, :3] > 0).astype(float)
    order = np.argsort(tags.sum(1) != 1, kind="stable")
    with pytest.raises(ValueError, match="Targets of 0 and 1"):
        fit(network(), (X[order], tags[order]), batch_size=8, epochs=1)


def test_patience_may_be_added_or_dropped_on_resuming(tmp_path):
    def run(**options):
        noisy = (X, (T + 1) % 3)  # gets worse from the first epoch on
        options |= {"checkpoint": tmp_path / "run", "resume": True, "validation": noisy, "seed": 0}
        optimizer = nn.optim.Adam((model := network()).parameters(), 0.05)
        history = fit(model, optimizer=optimizer, **options)
        assert nn.evaluate(model, noisy)["loss"] == pytest.approx(
            history["val_loss"][history.best_epoch or -1], rel=1e-5
        )
        return len(history["loss"]), history.best_epoch

    assert run(epochs=4) == (4, None)
    assert run(epochs=20, patience=2) == (6, 3)
    assert run(epochs=8) == (8, None)


def test_resuming_on_another_split_is_refused(tmp_path):
    fit(network(), epochs=1, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match="checksum of targets"):
        fit(network(), blobs(seed=1), checkpoint=tmp_path / "run", resume=True)


def test_large_batches_are_gathered_inside_the_compiled_step_without_a_copy_of_the_data():
    x = np.random.default_rng(0).random((4030, 2000), np.float32)
    t = x[:, :3].argmax(1)

    def train(**options):
        tk.manual_seed(0)
        model = nn.Linear(2000, 3)
        optimizer = nn.optim.SGD(model.parameters(), 0.001)
        return fit(model, (x, t), optimizer=optimizer, batch_size=50, epochs=1, **options)

    expected = train()
    tracemalloc.start()
    history = train(compile=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(history.step_loss, expected.step_loss, rtol=1e-4)
    assert peak < x.nbytes / 2
    x[77, 5] = np.nan
    with pytest.raises(nn.NonFiniteLoss, match="NaN among its inputs"):
        train(compile=True)
