import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tests.optional import import_tables

tables = import_tables()

from sklearn.datasets import load_iris  # noqa: E402
from sklearn.model_selection import GridSearchCV, cross_val_score  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.utils.estimator_checks import check_estimator  # noqa: E402

X, Y = load_iris(return_X_y=True, as_frame=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [tables.NetClassifier, tables.NetRegressor])
def test_scikit_learn_accepts_the_default_estimator(kind):
    results = check_estimator(kind())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_a_module_is_copied_and_cross_validated_in_a_pipeline():
    tk.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    before = module[0].weight.numpy()
    classifier = tables.NetClassifier(module, epochs=30, lr=0.05, random_state=0)
    pipeline = make_pipeline(tables.TablePreparer(), classifier)
    assert cross_val_score(pipeline, X, Y.map("class {}".format), cv=3).mean() > 0.9
    classifier.fit(X, Y)
    np.testing.assert_array_equal(module[0].weight.numpy(), before)


def test_a_grid_search_reaches_the_modules_own_parameters():
    def build(inputs, outputs, depth):
        hidden = [nn.Linear(inputs, 16), nn.Tanh()] * depth
        return nn.Sequential(*hidden, nn.Linear(16 if depth else inputs, outputs))

    x = np.random.default_rng(0).uniform(-2, 2, (120, 1))
    regressor = tables.NetRegressor(build, epochs=60, lr=0.05, random_state=0)
    search = GridSearchCV(regressor, {"module_params": [{"depth": 0}, {"depth": 1}]}, cv=2)
    search.fit(x, 1e6 + 1e3 * x[:, 0] ** 2)
    assert search.best_params_["module_params"] == {"depth": 1} and search.best_score_ > 0.9


def test_the_seed_decides_and_the_callers_random_state_stays():
    state = tk.get_rng_state().item()
    first, again, other = (
        tables.NetClassifier(epochs=3, patience=2, random_state=seed).fit(X, Y).predict_proba(X)
        for seed in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    assert tk.get_rng_state().item() == state


def test_images_keep_their_shape_and_a_wrong_head_is_named():
    images = np.random.default_rng(0).normal(size=(12, 1, 4, 4))
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 2))
    classifier = tables.NetClassifier(module, epochs=1)
    assert classifier.fit(images, np.arange(12) % 2).predict_proba(images).shape == (12, 2)
    with pytest.raises(ValueError, match=r"must give \(rows, 3\)"):
        classifier.fit(images, np.arange(12) % 3)


def test_batch_normalisation_trains_with_a_row_left_over_and_stays_frozen_if_it_was():
    x = np.random.default_rng(0).normal(size=(65, 2))
    module = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2).eval(), nn.Linear(2, 2))
    fitted = nn.NetClassifier(module, epochs=2).fit(x, x[:, 0] > 0).module_
    assert [layer.running_mean.numpy().any() for layer in fitted[:2]] == [True, False]


def test_a_seeded_estimator_repeats_under_threads():
    import joblib

    def predictions():
        return tables.NetRegressor(epochs=10, random_state=0).fit(X, Y).predict(X).tolist()

    in_threads = joblib.Parallel(4, backend="threading")([joblib.delayed(predictions)()] * 4)
    assert in_threads == [predictions()] * 4
