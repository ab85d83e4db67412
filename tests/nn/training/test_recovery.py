import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.nn.training.problems import blobs, network, weights

pytestmark = pytest.mark.parametrize("compile", [False, True])


@pytest.fixture(params=["snapshots", "guarded"])
def either_size(request, monkeypatch):
    if request.param == "guarded":
        monkeypatch.setattr(nn.training.stepping, "_SNAPSHOT_BYTES", 0)


@pytest.mark.parametrize("bad_step", [1, 2, 3, 18])
@pytest.mark.parametrize("as_stream", [False, True])
@pytest.mark.usefixtures("either_size")
def test_a_bad_batch_leaves_the_state_from_just_before_it(compile, bad_step, as_stream):
    x, t = blobs(200)
    x[5 * bad_step - 2, 1] = np.nan
    data = list(zip(np.split(x, 40), np.split(t, 40), strict=True)) if as_stream else (x, t)
    options = {"batch_size": 5, "shuffle": False, "compile": compile, "progress": False}
    expected = network(nn.BatchNorm1d(8), nn.Dropout(0.2))
    if bad_step > 1:
        nn.fit(expected, data, steps=bad_step - 1, **options)
    model = network(nn.BatchNorm1d(8), nn.Dropout(0.2))
    with pytest.raises(
        nn.NonFiniteLoss, match=f"at step {bad_step},(.|\n)*NaN among its inputs"
    ) as e:
        nn.fit(model, data, **options)
    np.testing.assert_array_equal(weights(model), weights(expected))
    assert len(e.value.history.step_loss) == bad_step - 1


def test_divergence_keeps_weights_whose_loss_is_finite_and_a_good_checkpoint(compile, tmp_path):
    x, _ = blobs()
    model, path = nn.Linear(4, 4), tmp_path / "run.safetensors"
    optimizer = nn.optim.SGD(model.parameters(), lr=1000)
    options = {"epochs": 100, "checkpoint": path, "compile": compile, "progress": False}
    with pytest.raises(nn.NonFiniteLoss, match="made inf(.|\n)*learning rate"):
        nn.fit(model, (x, x), optimizer=optimizer, **options)
    assert 1e20 < nn.evaluate(model, (x, x))["loss"] < np.inf
    assert np.isfinite(nn.read_checkpoint(path).weights["weight"]).all()


@pytest.mark.usefixtures("either_size")
def test_a_bad_gradient_in_the_very_last_step_is_caught_with_its_line(compile):
    model = nn.Linear(4, 1, weight_init="zeros")

    def loss(output, target):
        return tk.sqrt(output).mean()

    with pytest.raises(nn.NonFiniteLoss, match="at step 1(.|\n)*sqrt") as caught:
        nn.fit(model, blobs(), loss=loss, steps=1, compile=compile, progress=False)
    assert "test_recovery.py" in str(caught.value) and not weights(model).any()


@pytest.mark.parametrize("steps", [1, 3])
def test_a_large_model_whose_update_overflows_says_so_and_is_not_saved(compile, steps, tmp_path):
    model, x = nn.Linear(1000, 1000), np.full((8, 1000), 1e6)
    optimizer = nn.optim.SGD(model.parameters(), lr=1e38)
    options = {"steps": steps, "checkpoint": tmp_path / "run", "batch_size": 2, "progress": False}
    with pytest.raises(nn.NonFiniteLoss, match="too large to keep earlier weights"):
        nn.fit(model, (x, x), optimizer=optimizer, compile=compile, **options)
    assert not list(tmp_path.iterdir())
