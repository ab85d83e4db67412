"""A compiled function gives the eager result or a clear error, never a stale one."""

import collections
import contextvars
import copy
import dataclasses
import random
import types
import weakref

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

X = np.random.default_rng(0).standard_normal((6, 4)).astype(np.float32)
T = np.array([0, 1, 2, 0, 1, 2])
SCALE = 2.0


class Trainer:
    def __init__(self, compiled, dropout=0.0, kind=nn.optim.SGD, **settings):
        tk.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(dropout), nn.Linear(5, 3))
        self.optimizer = kind(self.model.parameters(), lr=0.1, **settings)
        self.schedule = nn.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.step = tk.jit(self._step) if compiled else self._step
        self.losses = []

    def _step(self, x, t):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(x), t)
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, x=X, t=T):
        self.losses.append(self.step(x, t).item())

    def values(self):
        return [self.losses, *(p.numpy() for p in self.model.parameters())]


def same_in_both_modes(script, **settings):
    trainers = []
    for compiled in (False, True):
        trainers.append(trainer := Trainer(compiled, **settings))
        trainer.train()
        script(trainer)
        trainer.train()
        trainer.train()
    for eager, compiled in zip(*(trainer.values() for trainer in trainers), strict=True):
        np.testing.assert_allclose(compiled, eager, rtol=2e-5, atol=2e-6)
    return trainers[1]


@pytest.mark.parametrize("settings", [{}, {"momentum": 0.9}, {"kind": nn.optim.Adam}])
def test_learning_rate_is_followed_without_recompiling(settings):
    def script(trainer):
        trainer.optimizer.param_groups[0]["lr"] = 0.5 * np.cos(1)
        for _ in range(3):
            trainer.train()
            trainer.schedule.step()

    assert same_in_both_modes(script, **settings).step.compilations == 1


def test_a_learning_rate_that_is_also_read_directly_stays_fresh():
    group = {"lr": 1.0}
    f = tk.jit(lambda x: x * tk.live(group, "lr") + (x if group["lr"] > 2 else 0))
    for group["lr"], factor in [(1.0, 1), (2.0, 2), (3.0, 4)]:
        np.testing.assert_allclose(f(X), X * factor)


CHANGES = {
    "eval": lambda t: t.model.eval(),
    "load": lambda t: t.model.load_state_dict({k: v * 2 for k, v in t.model.state_dict().items()}),
    "freeze": lambda t: t.model[0].weight.requires_grad_(False),
    "replace parameter": lambda t: setattr(t.model[0], "bias", nn.Parameter(np.ones(5, "f"))),
    "replace layer": lambda t: t.model.__setitem__(1, nn.ReLU()),
    "replace method": lambda t: setattr(t.model[1], "forward", tk.sin),
    "dropout rate": lambda t: setattr(t.model[2], "p", 0.1),
    "forward hook": lambda t: t.model[0].register_forward_hook(lambda m, x, y: y * 2),
    "gradient hook": lambda t: t.model[0].weight.register_hook(lambda g: -g),
    "write in place": lambda t: t.model[0].weight.data.__setitem__(0, 5.0),
    "weight decay": lambda t: t.optimizer.param_groups[0].update(weight_decay=0.5),
    "momentum on": lambda t: t.optimizer.param_groups[0].update(momentum=0.5),
    "float64": lambda t: t.model.double(),
    "short batch": lambda t: t.train(X[:5], T[:5]),
    "other dtypes": lambda t: t.train(X.astype(np.float64), T.astype(np.uint8)),
    "strided": lambda t: t.train(np.asfortranarray(X)[::-1], T[::-1]),
    "read-only": lambda t: t.train(np.broadcast_to(X[0], X.shape), T),
    "tensors": lambda t: t.train(tk.Tensor(X), tk.Tensor(T)),
    "lists": lambda t: t.train(X.tolist(), T.tolist()),
    "eager step between": lambda t: t._step(X, T),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_calls_are_followed(change):
    same_in_both_modes(CHANGES[change], dropout=0.3)


def test_unrelated_state_costs_no_recompilation():
    trainer = same_in_both_modes(lambda t: [t.train() for _ in range(5)])
    assert trainer.step.compilations == 1


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def holders(value):
    """Pairs of a function that reads a value from somewhere, and one that changes it there."""
    table, items, space = {"a": {"b": value}}, [0, value], types.SimpleNamespace(value=value)
    slotted, long_list, name = Slotted(value), [value] * 40, "val" + "ue".lower()

    class Settings:
        shared = value

        @property
        def indirect(self):
            return self.shared

    def set_closure(new):
        nonlocal value
        value = new

    def noted():
        return noted.value

    settings, module, noted.value = Settings(), types.ModuleType("settings"), value
    module.value, variable, chained = (
        value,
        contextvars.ContextVar("v"),
        collections.ChainMap({"a": value}),
    )
    variable.set(value)
    reference = weakref.ref(Settings)
    globals()["SCALE"] = value
    return {
        "global": (lambda: SCALE, lambda new: globals().update(SCALE=new)),
        "closure": (lambda: value, set_closure),
        "dict": (lambda: table["a"]["b"], lambda new: table["a"].update(b=new)),
        "list": (lambda: items[1], lambda new: items.__setitem__(1, new)),
        "long list": (lambda: long_list[30], lambda new: long_list.__setitem__(30, new)),
        "attribute": (lambda: space.value, lambda new: setattr(space, "value", new)),
        "getattr": (lambda: getattr(space, name), lambda new: vars(space).update({name: new})),
        "module": (lambda: module.value, lambda new: setattr(module, "value", new)),
        "function": (noted, lambda new: setattr(noted, "value", new)),
        "context": (lambda: variable.get(), variable.set),
        "chain": (lambda: chained["a"], lambda new: chained.update(a=new)),
        "weak": (lambda: reference().shared, lambda new: setattr(Settings, "shared", new)),
        "slot": (lambda: slotted.value, lambda new: setattr(slotted, "value", new)),
        "class": (lambda: settings.indirect, lambda new: setattr(Settings, "shared", new)),
    }


@pytest.mark.parametrize("where", holders(0))
@pytest.mark.parametrize(
    "make",
    [float, int, np.float32, lambda n: np.full(4, n, "f"), lambda n: tk.Tensor(n, dtype="f")],
)
def test_values_read_from_python_are_followed(where, make):
    read, change = holders(make(2))[where]
    f = tk.jit(lambda x: x * (read() + 1))
    for number in (2, 3, 4, 5):
        change(make(number))
        result = np.asarray(f(X))
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, X * (number + 1))


@pytest.mark.parametrize("size", [4, 10_000])
def test_an_array_changed_in_place_is_followed_and_soon_costs_nothing(size):
    weights = np.ones(size)
    f = tk.jit(lambda x: x * weights.sum())
    for step in range(6):
        weights[-1] += 1
        assert f(np.ones(())) == size + step + 1
    assert f.compilations == 2


def test_a_changing_number_that_steers_python_is_followed():
    limit = 0.0
    f = tk.jit(lambda x, n: x * n if limit > 1 else x + len(range(n)))
    for n, limit in enumerate([0.0, 0.5, 2.0, 0.7, 3.0]):
        np.testing.assert_allclose(f(X, n), X * n if limit > 1 else X + n)


def test_number_arguments_stop_causing_recompilation():
    f = tk.jit(lambda x, rate, step: x * rate + step)
    for step in range(10):
        np.testing.assert_allclose(f(X, 0.1 * step, step), X * (0.1 * step) + step, strict=True)
    assert f.compilations <= 3


def test_a_counter_that_shares_its_name_with_a_method_is_harmless():
    script = {"trainer": Trainer(compiled=False), "X": X, "T": T, "tk": tk}
    exec("f = tk.jit(lambda: trainer.step(X, T))", script)
    for script["step"] in range(5):
        script["f"]()
    assert script["f"].compilations == 1


@pytest.mark.parametrize("make", [int, np.float64, tk.Tensor])
def test_values_that_keep_changing_stop_causing_recompilation(make):
    space = types.SimpleNamespace()
    f = tk.jit(lambda x: x + space.value)
    for number in range(8):
        space.value = make(number)
        np.testing.assert_allclose(f(X), X + number, atol=1e-6)
    assert f.compilations <= 3


def test_a_custom_rule_that_changes_is_followed():
    factor, double = [1.0], tk.custom_op(lambda x: 2 * x)
    double.vjp(lambda grad, out, x: grad * factor[0])
    slope = tk.jit(tk.grad(double))
    assert slope(np.ones(())) == 1
    factor[0] = 2.0
    assert slope(np.ones(())) == 2
    double.vjp(lambda grad, out, x: grad * 5)
    assert slope(np.ones(())) == 5


def test_a_buffer_that_changes_is_followed():
    data = bytearray([1])
    f = tk.jit(lambda x: x * data[0])
    for data[0] in (1, 2):
        np.testing.assert_array_equal(f(X), X * data[0])


def test_endless_retracing_is_reported():
    name = ""
    f = tk.jit(lambda x: x + len(name))
    with pytest.warns(UserWarning, match="name changes"):
        for _ in range(12):
            name += "x"
            np.testing.assert_allclose(f(X), X + len(name))


def test_dropout_is_fresh_and_reproducible():
    f = tk.jit(lambda x: nn.functional.dropout(x, 0.5))
    runs = []
    for function in (f, f, f.__wrapped__):
        tk.manual_seed(3)
        runs.append([np.asarray(function(tk.ones(100))) for _ in range(2)])
    assert (runs[0][0] != runs[0][1]).any()
    np.testing.assert_array_equal(runs[0], runs[1])
    np.testing.assert_array_equal(runs[0], runs[2])


def impure_functions():
    calls, log, rng, space = [0], [], np.random.default_rng(), Slotted(0)

    def count(x):
        calls[0] += 1
        return x

    def remember(x):
        space.value = x * 2
        return x

    return [
        (lambda x: x + np.random.rand(4), "np.random"),
        (lambda x: x if np.random.rand() < 2 else -x, "np.random"),
        (lambda x: x * random.random(), "random module"),
        (lambda x: x * rng.normal(), "rng"),
        (count, r"changes Python state: calls\[0\]"),
        (lambda x: log.append(x), "changes Python state: log"),
        (remember, "space.value"),
    ]


@pytest.mark.parametrize(("function", "cause"), impure_functions())
def test_what_cannot_be_repeated_is_refused(function, cause):
    with pytest.raises(tk.JitError, match=cause):
        tk.jit(function)(X)


@pytest.mark.parametrize(
    "read",
    [
        lambda y: int(y.sum()),
        lambda y: y.sum().item(),
        np.asarray,
        str,
        lambda y: y[y > 0],
    ],
)
def test_reading_a_traced_value_names_the_line(read):
    weight = tk.Tensor(1.0)

    def f(x):
        weight.data = weight + 1
        return read(x * weight)

    with pytest.raises(tk.JitError, match=r"(?s)test_staleness.py:\d+.*tk.where"):
        tk.jit(f)(X)
    assert weight.item() == 1


def test_a_cache_filled_by_the_first_call_is_allowed():
    cache = {}

    @tk.jit
    def f(x):
        if "table" not in cache:
            cache["table"] = tk.zeros(4)
            cache["table"][:] = tk.exp(tk.arange(4.0))
        return x * cache["table"]

    np.testing.assert_allclose(f(X), X * np.exp(np.arange(4.0)))


def test_a_special_first_call_is_refused():
    total, state = tk.Tensor(0.0), {}

    def f(x):
        total.data = total + x.sum() if state else x.sum()
        state["started"] = True

    with pytest.raises(tk.JitError, match="differ"):
        tk.jit(f)(X)


def test_a_tensor_that_python_reads_is_followed():
    mask = tk.Tensor([True, False, True, False])
    f = tk.jit(lambda x: x[:, mask])
    assert f(X).shape == (6, 2)
    mask[1] = True
    np.testing.assert_array_equal(f(X), X[:, :3])


def test_what_was_kept_is_unchanged_by_later_calls():
    tk.manual_seed(0)
    model = nn.Linear(64, 64)
    optimizer = nn.optim.Adam(model.parameters())

    @tk.jit
    def step(x):
        optimizer.zero_grad()
        y = model(x)
        (y * y).sum().backward()
        optimizer.step()
        return y, y.sum()

    kept = []
    for _ in range(5):
        y, total = step(np.ones((64, 64), "f"))
        weight = model.weight
        for value in (
            y,
            total,
            weight.grad,
            weight.numpy()[1:],
            weight.detach(),
            model.bias.numpy(),
        ):
            kept.append((value, np.array(value)))
    for value, expected in kept:
        np.testing.assert_array_equal(value, expected)


@pytest.mark.parametrize("label", [3, -1])
def test_a_bad_label_gives_the_eager_error_and_changes_nothing(label):
    def script(trainer):
        with pytest.raises((IndexError, ValueError), match=str(label)):
            trainer.train(X, np.array([0, 1, label, 0, 1, 2]))

    same_in_both_modes(script, kind=nn.optim.Adam)


def test_a_bad_index_after_an_update_changes_nothing():
    weight = tk.Tensor(np.arange(3.0))

    @tk.jit
    def f(index):
        weight.data += 1
        return weight[index]

    assert f(np.array([-1])).item() == 3
    with pytest.raises(IndexError, match="out of"):
        f(np.array([1 << 40]))
    assert weight.tolist() == [1, 2, 3]


def test_tensors_that_share_an_array_stay_separate():
    a, b = tk.Tensor([1.0]), tk.Tensor([0.0])
    b.data = a
    f = tk.jit(lambda: a * 10 + b)
    assert f().item() == 11
    b.data = [2.0]
    assert f().item() == 12


def test_a_copy_of_a_compiled_model_is_independent():
    compiled = tk.jit(nn.Linear(4, 2))
    before = compiled(X).numpy()
    twin = copy.deepcopy(compiled)
    compiled.__wrapped__.weight.data *= 0
    np.testing.assert_array_equal(twin(X).numpy(), before)
