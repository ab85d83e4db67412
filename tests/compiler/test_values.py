"""Numbers and ndarrays that vary still behave as such, and arguments and results as eagerly."""

import collections
import copy
import dataclasses
import json
import math
import multiprocessing
import numbers
import pickle
import sys
import threading
import types

import numpy as np
import pytest

import nn
import tinygrad_ko as tk
from tinygrad_ko import torch

X = np.array([1, 2, 3], np.float32)

NUMBERS = [
    lambda x, e: x * 0.1 ** ((e >= 2) + (e >= 4)),
    lambda x, e: x * (-(e > 2) + sum([e > 1, e > 3]) + ((e > 2) is True)),
    lambda x, e: x * (10 ** (e * 9) % 7 + (e + 1) ** -1),
    lambda x, e: x * (min(e, 3) + abs(2 - e) + round(e / 4) + divmod(e, 4)[1]),
    lambda x, e: x * (isinstance(e, int) + 2 * isinstance(e, float) + 4 * isinstance(e, tk.Tensor)),
    lambda x, e: x * (isinstance(e / 2, numbers.Real) + 2 * isinstance(e > 1, bool)),
    lambda x, e: x * ((type(e) is int) + 2 * (type(e * 1.0) is float) + 4 * (e.__class__ is int)),
    lambda x, e: x * (hasattr(e, "shape") + 2 * np.isscalar(e) + 4 * callable(e) + np.ndim(e)),
    lambda x, e: x * np.multiply(e, 2) * tk.exp(e),
    lambda x, e: x * np.sqrt(e) * np.float32(e) * math.floor(e / 2) * math.cos(e),
    lambda x, e: x * len(f"{e:.3f} {e} {json.dumps(e)}" + "-" * int(e)),
    lambda x, e: x * [5, 6, 7][int(e) % 3] * {0: 1, 1: 2}.get(e, 3) * (e in (1, 4)),
    lambda x, e: tk.where(x > e, e, tk.clip(x, 0, e)) + tk.Tensor(e) + tk.stack([e, e, x[0]]),
    lambda x, e: nn.functional.leaky_relu(-x, e) + tk.full((3,), e) + copy.copy(e),
]


def agree(compiled, f, *args):
    np.testing.assert_allclose(compiled(*args).numpy(), f(*args).numpy(), rtol=1e-5, strict=True)


@pytest.mark.parametrize("f", NUMBERS)
@pytest.mark.parametrize("make", [int, float])
def test_a_number_argument_that_varies_acts_as_pythons_does(f, make):
    compiled = tk.jit(f)
    for e in [0, 1, 2, 3, 4, 5, 1]:
        agree(compiled, f, tk.Tensor(X), make(e))


@pytest.mark.parametrize("f", NUMBERS[:1] + NUMBERS[4:10])
@pytest.mark.parametrize("make", [int, float, np.int32, np.float64])
def test_a_number_in_an_attribute_that_varies_acts_as_eagerly(f, make):
    settings = types.SimpleNamespace()
    compiled = tk.jit(reading := lambda x: f(x, settings.e))
    for settings.e in map(make, [0, 1, 2, 3, 4, 5, 1]):
        agree(compiled, reading, tk.Tensor(X))


@pytest.mark.parametrize(
    ("f", "most_compilations"),
    [
        (lambda x, a: x * a * isinstance(a, np.ndarray) + isinstance(a, tk.Tensor), 2),
        (lambda x, a: x * isinstance(a[::-1] * 2, np.ndarray) + isinstance(a.sum(), float), 2),
        (lambda x, a: x * np.linalg.norm(a.reshape(1, -1).T) * a.max(0) * len(a), 2),
        (lambda x, a: x * sum(a) + np.interp(a, [0, 9], [1, 2]) + hasattr(a, "detach"), 2),
        (lambda x, a: x * a[a > 2].size if (a > 3).any() else x, 4),
        (lambda x, a: x * (type(a) is np.ndarray) * np.asarray(a), 6),
        (lambda x, a: x * a.copy().__iadd__(1) * a.tolist()[0], 6),
    ],
)
def test_an_ndarray_that_varies_stays_one(f, most_compilations):
    a = np.zeros(3)
    compiled = tk.jit(reading := lambda x: f(x, a))
    for _ in range(6):
        agree(compiled, reading, tk.Tensor(X))
        a += [1, 0.5, 0]
    assert compiled.compilations <= most_compilations


def test_the_math_module_follows_a_varying_number():
    def f(x, step):
        return x * math.cos(step / 10) / math.sqrt(1 - 0.9 ** (step + 1)) + math.hypot(step, 2)

    compiled, cos = tk.jit(f), math.cos
    for step in range(30):
        agree(compiled, f, tk.Tensor(X), step)
    assert compiled.compilations == 3 and math.cos is cos


def test_a_number_that_steers_python_leaves_the_others_inputs():
    f = tk.jit(lambda x, rate, step: sum(x * rate for _ in range(1 + step // 10)))
    for step in range(20):
        np.testing.assert_allclose(f(X, step / 8, step), X * step / 8 * (1 + step // 10))
    assert f.compilations <= 3


def test_an_error_of_pythons_arithmetic_is_raised_or_caught_as_eagerly():
    def careful(x, n):
        try:
            return x * (1 / n)
        except ZeroDivisionError:
            return -x

    careless, compiled = tk.jit(lambda x, n: (1 / n, x)[1]), tk.jit(careful)
    for n in (1.0, 2.0, 4.0, 0.0, 8.0):
        agree(compiled, careful, tk.Tensor(X), n)
        careless(X, n + 1)
    with pytest.raises(ZeroDivisionError):
        careless(X, 0.0)


def test_a_number_that_the_function_stores_is_a_plain_one():
    cache = {}
    f = tk.jit(lambda x, k: x * cache.setdefault("first", k * 2))
    for k in (1.0, 2.0, 3.0):
        cache.clear()
        np.testing.assert_array_equal(f(X, k), X * k * 2)
        assert type(cache["first"]) is float


def test_a_dry_run_inside_is_traced():
    def f(x):
        with tk.dry_run():
            y = x * 2
        return y + 1

    compiled = tk.jit(f)
    assert [compiled(np.array(x)).item() for x in (1.0, 10.0)] == [3, 21]


def test_the_graph_runs_from_one_result_to_another():
    w = tk.Tensor([2.0], requires_grad=True)

    def f(x):
        h = x * w
        y = h * h
        return y * 3 + h + w, h, y, h

    found = []
    for function in (f, tk.jit(f)):
        total, h, y, again = function(X)
        assert again is h
        found.append([g.tolist() for g in tk.gradients(total.sum(), [h, y, w])])
    assert found[0] == found[1]
    first, second = tk.jit(lambda: (lambda h: (h * 1, h))(w * w))()
    assert tk.gradients(first, [second])[0].item() == 1


@pytest.mark.parametrize("defer", [False, pytest.param(True, marks=pytest.mark.falls_back)])
def test_threads_that_update_one_tensor_lose_no_update(defer):
    w = tk.Tensor(0.0)
    step = tk.jit(lambda x: setattr(w, "data", w + x.mean()), defer=defer)

    def work(start):
        for i in range(200):
            step(np.ones(1 + (start + i) % 12))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    workers = [threading.Thread(target=work, args=(start,)) for start in (0, 6)]
    try:
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, workers))
    finally:
        sys.setswitchinterval(interval)
    assert w.item() == 400


def test_a_compiled_call_does_not_see_the_trial_of_another_function():
    w, inside, results = tk.Tensor(1.0), threading.Event(), []
    read = tk.jit(lambda: w * 1)

    @tk.custom_op
    def pause(x):
        inside.set()
        reader.join(0.1)
        return x

    @tk.jit
    def write_and_take_back():
        w.data = w + 1
        w.data = pause(w) - 1

    read()
    reader = threading.Thread(target=lambda: inside.wait() and results.append(read().item()))
    reader.start()
    write_and_take_back()
    reader.join()
    assert results == [1]


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    second: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value * 2


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda y: Pair(Pair([y], "text"), 1), lambda r: r.first.first[0]),
        (Slotted, lambda r: r.value),
        (Plain, lambda r: r.value / 2),
        (lambda y: types.SimpleNamespace(y=y), lambda r: r.y),
        (lambda y: collections.OrderedDict(y=y), lambda r: r.popitem(last=False)[1]),
    ],
)
def test_a_result_may_be_an_object(make, take):
    f = tk.jit(lambda x: make(x * 2))
    results = [f(X), f(X + 1)]
    assert {type(result) for result in results} == {type(make(X))}
    assert [take(result).tolist() for result in results] == [[2, 4, 6], [4, 6, 8]]
    assert f.compilations == 1


def test_an_argument_may_be_a_dataclass_or_a_config():
    class Config(dict):
        __getattr__ = dict.__getitem__

    f = tk.jit(lambda batch, config: batch.first * batch.second[0] * config.k)
    config = Config(k=2)
    for k in range(5):
        np.testing.assert_array_equal(f(Pair(X + k, [X]), config), (X + k) * X * 2)
    assert f.compilations == 1


@pytest.mark.falls_back
def test_a_change_to_a_container_among_the_arguments_reaches_the_caller():
    @tk.jit
    def f(batch, log):
        log.append(batch["x"] * batch.pop("k"))

    log = []
    for k in (1, 2):
        f(batch := {"x": X, "k": k}, log)
        assert list(batch) == ["x"] and batch["x"] is X
    assert [y.tolist() for y in log] == [[1, 2, 3], [2, 4, 6]]


@pytest.mark.falls_back
def test_a_test_of_identity_is_right_for_arguments():
    f = tk.jit(lambda a, b: a * 2 if a is b else a * 3)
    a, b = tk.Tensor(1.0), tk.Tensor(1.0)
    assert [f(a, b).item(), f(a, a).item()] == [3, 2]
    x = np.ones(())
    assert f(x, x) == 2


@pytest.mark.falls_back
def test_a_tensor_argument_keeps_its_class_its_attributes_and_its_identity():
    plain, noted, known = nn.Parameter([1.0]), nn.Parameter([1.0]), nn.Parameter([1.0])
    noted.scale, scales = 3, {known: 5}
    f = tk.jit(
        lambda p: p * getattr(p, "scale", 1 + isinstance(p, nn.Parameter)) * scales.get(p, 1)
    )
    arguments = [tk.Tensor([1.0], True, np.float32), plain, noted, known]
    assert [f(p).item() for p in arguments] == [1, 2, 3, 10]
    assert f.fallbacks == 2


def test_pytorchs_integers_stay_so():
    f = tk.jit(lambda x: x + 1)
    for make, dtype in [(torch.arange, np.float32), (tk.arange, np.float64)] * 2:
        assert (f(make(3)) / 2).dtype == dtype


@tk.jit
def doubled(x):
    return x * 2


@pytest.mark.skipif(sys.platform != "linux", reason="the workers find this module by forking")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_decorated_function_can_be_sent_to_other_processes():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert [y.tolist() for y in pool.map(doubled, [X, X + 1])] == [[2, 4, 6], [4, 6, 8]]


def test_a_compiled_module_keeps_its_methods_and_attributes():
    model = nn.Sequential(nn.Linear(3, 50), nn.Dropout(0.5))
    compiled = tk.jit(model)
    assert compiled.eval() is compiled and not model.training
    np.testing.assert_allclose(compiled(X).numpy(), model(X).numpy(), atol=1e-6)
    compiled.training = True
    assert model.training and list(compiled.state_dict()) == list(model.state_dict())
    assert compiled[0] is model[0] and len(compiled) == len(list(compiled)) == 2
    assert list(pickle.loads(pickle.dumps(compiled)).state_dict()) == ["0.weight", "0.bias"]
