import copy

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-3, "weight_decay": 0.1, "foreach": False}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.3, "maximize": True}),
]
every_rule = pytest.mark.parametrize(("name", "settings"), RULES)


def start_values(dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in [(3, 4), (4,), ()]]


def leaves(dtype=np.float64):
    return [tk.Tensor(value, requires_grad=True) for value in start_values(dtype)]


def grouped(optim, name, settings, params):
    groups = [{"params": params[:2]}, {"params": params[2], "lr": 0.02}]
    return getattr(optim, name)(groups, **settings)


def step(optimizer, params, use_last=True):
    w, b, scale = params
    optimizer.zero_grad()
    loss = ((w * w - b).tanh() + w * b).sum()
    (loss + (scale - 1) ** 2 if use_last else loss).backward()
    optimizer.step()


@every_rule
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-5)])
def test_twenty_steps_match_pytorch(name, settings, dtype, tolerance):
    torch = pytest.importorskip("torch")
    ours = leaves(dtype)
    theirs = [torch.tensor(value, requires_grad=True) for value in start_values(dtype)]
    for optim, params in [(nn.optim, ours), (torch.optim, theirs)]:
        optimizer = grouped(optim, name, settings, params)
        for index in range(20):
            step(optimizer, params, use_last=index % 3 != 0)  # a parameter without gradient waits
    for mine, other in zip(ours, theirs, strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(mine.numpy(), other.detach(), rtol=tolerance, atol=tolerance)


@every_rule
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eager_updates_keep_their_bits_when_compiled(name, settings, dtype, monkeypatch):
    results = []
    monkeypatch.setattr(nn.optim.optimizer, "_COMPILED_MEAN_SIZE", 0)
    for size in (np.inf, 0):
        monkeypatch.setattr(nn.optim.optimizer, "_COMPILED_SIZE", size)
        params = leaves(dtype)
        optimizer = grouped(nn.optim, name, settings, params)
        schedule = nn.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.05, 60, cycle_momentum=name not in ("Adagrad", "Adadelta")
        )
        for index in range(60):
            step(optimizer, params, use_last=index % 3 != 0)
            schedule.step()
        results.append([param.numpy().tobytes() for param in params])
    assert 0 < optimizer._compiled_update.compilations < nn.optim.optimizer._MOST_COMPILATIONS
    assert results[0] == results[1]


@every_rule
def test_compiled_steps_match_eager_while_the_schedule_moves(name, settings):
    results = []
    for wrap in (lambda f: f, tk.jit):
        params = leaves()
        optimizer = grouped(nn.optim, name, settings, params)
        schedule = nn.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.05, 20, cycle_momentum=name not in ("Adagrad", "Adadelta")
        )
        run = wrap(lambda optimizer=optimizer, params=params: step(optimizer, params))
        for _ in range(20):
            run()
            schedule.step()
        results.append(params)
    for eager, compiled in zip(*results, strict=True):
        np.testing.assert_allclose(compiled.numpy(), eager.numpy(), rtol=1e-9)


@every_rule
def test_state_dict_is_a_snapshot_that_continues_the_run(name, settings):
    params = leaves()
    optimizer = grouped(nn.optim, name, settings, params)
    for _ in range(3):
        step(optimizer, params)
    twins, state = copy.deepcopy(params), optimizer.state_dict()
    step(optimizer, params)
    other = grouped(nn.optim, name, {}, twins)
    other.load_state_dict(state)
    step(other, twins)
    for param, twin in zip(params, twins, strict=True):
        np.testing.assert_array_equal(param.numpy(), twin.numpy())


def test_state_of_another_optimizer_is_refused():
    params = leaves()
    adam = nn.optim.Adam(params)
    step(adam, params)
    with pytest.raises(ValueError, match="not from SGD"):
        nn.optim.SGD(params).load_state_dict(adam.state_dict())
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0 has shape \(3, 4\), not \(\)"):
        nn.optim.Adam(params[::-1]).load_state_dict(adam.state_dict())


def test_gradients_accumulate_until_zeroed_and_frozen_parameters_stay():
    w, frozen = tk.Tensor([1.0], requires_grad=True), tk.Tensor([2.0])
    optimizer = nn.optim.SGD([w, w, frozen], lr=0.5, weight_decay=1.0)
    for _ in range(2):
        (w * frozen).sum().backward()
    optimizer.step()
    assert (w.item(), frozen.item()) == (1 - 0.5 * (4 + 1), 2.0)
    optimizer.zero_grad(set_to_none=False)
    assert (w.grad.item(), frozen.grad) == (0.0, None)


def test_closure_runs_before_the_update():
    w = tk.Tensor(3.0, requires_grad=True)

    def closure():
        loss = w * w
        loss.backward()
        return loss

    assert nn.optim.SGD([w], lr=0.25).step(closure).item() == 9.0
    assert w.item() == 1.5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: nn.optim.SGD([]), "no parameters"),
        (lambda p: nn.optim.SGD(p[0]), "in a list"),
        (lambda p: nn.optim.SGD([np.ones(2)]), "got a ndarray"),
        (lambda p: nn.optim.SGD([p[0] * 2]), "leaves"),
        (lambda p: nn.optim.SGD(p, lr=-1), "lr must be"),
        (lambda p: nn.optim.SGD(p, lr=float("nan")), "lr must be"),
        (lambda p: nn.optim.SGD(p, momentun=0.9), "no argument 'momentun'"),
        (lambda p: nn.optim.Adam(p, differentiable=True), "tk.grad"),
        (lambda p: nn.optim.LBFGS(p).step(), "closure"),
        (lambda p: nn.optim.LBFGS([{"params": x} for x in p]), "one group"),
        (lambda p: nn.optim.SGD(p, nesterov=True), "needs a momentum"),
        (lambda p: nn.optim.Adam(p, betas=(0.9, 1)), "betas"),
        (lambda p: nn.optim.Adam([{"params": p}, {"params": p[:1]}]), "more than one group"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(leaves())


@pytest.mark.parametrize("norm_type", [1, 2, 3.5, "inf"])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_matches_pytorch(norm_type, limit):
    torch = pytest.importorskip("torch")
    ours, theirs = leaves(), [torch.tensor(x, requires_grad=True) for x in start_values()]
    norms = []
    for utils, params in [(nn.optim, ours), (torch.nn.utils, theirs)]:
        sum((param**3).sum() for param in params).backward()
        norms.append(utils.clip_grad_norm_(params, limit, norm_type).item())
        utils.clip_grad_value_(params[0], 0.1)
    assert norms[0] == pytest.approx(norms[1], rel=1e-12)
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.grad.numpy(), other.grad, rtol=1e-12)


def test_clipping_can_refuse_a_non_finite_norm():
    w = tk.Tensor([1.0], requires_grad=True)
    w.grad = [np.nan]
    with pytest.raises(RuntimeError, match="norm of the gradients is nan"):
        nn.optim.clip_grad_norm_(w, 1.0, error_if_nonfinite=True)


def test_the_state_of_adam_does_not_turn_adamw_into_adam():
    params = [nn.Parameter(1.0)]
    with pytest.raises(ValueError, match="from Adam"):
        nn.optim.AdamW(params).load_state_dict(nn.optim.Adam(params).state_dict())


def test_shapes_alone_decide_whether_eager_updates_are_compiled():
    class Own(nn.optim.SGD):
        pass

    def is_compiled(kind, *sizes):
        return kind([nn.Parameter(np.zeros(n)) for n in sizes])._compiled_update is not None

    assert is_compiled(nn.optim.SGD, 40_000, 10)
    assert not is_compiled(nn.optim.SGD, 1000) and not is_compiled(nn.optim.SGD, *[10] * 5000)
    assert not is_compiled(Own, 40_000)


@every_rule
@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit], ids=["eager", "jit"])
def test_half_precision_is_updated_in_float32(name, settings, wrap):
    results = []
    for dtype in (np.float16, np.float32):
        w = tk.Tensor([1.0, 1.0, 1.0, 1.0], requires_grad=True, dtype=dtype)
        optimizer = getattr(nn.optim, name)([w], **settings)
        w.grad = np.array([0, 1e-5, 1, 300], np.float16)
        (wrap if dtype is np.float16 else lambda f: f)(optimizer.step)()
        optimizer.load_state_dict(optimizer.state_dict())
        assert w.dtype == dtype and all(x.dtype.itemsize > 2 for x in optimizer.state[w].values())
        results.append(w.numpy().astype(np.float16))
    np.testing.assert_array_equal(*results)
    assert np.isfinite(results[0]).all() and (settings.get("weight_decay") or results[0][0] > 0.99)


@pytest.mark.parametrize("wrap", [lambda f: f, tk.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("dtype", "size"), [("f2", 200), ("f2", 60_000), ("f4", 1e25)])
@pytest.mark.parametrize(("order", "expected"), [(1, 0.25), (2, 0.5), (4, 0.5**0.5), ("inf", 1)])
def test_clipping_does_not_overflow(wrap, dtype, size, order, expected):
    w = tk.Tensor(np.zeros(4, dtype), requires_grad=True)
    w.grad = np.full(4, size, dtype)
    norm = wrap(lambda: nn.utils.clip_grad_norm_(w, 1, order))()
    assert norm.item() == pytest.approx(size / expected, rel=1e-6)
    np.testing.assert_allclose(w.grad.numpy(), np.full(4, expected, dtype), rtol=2e-7, strict=True)


@every_rule
def test_clearing_the_state_starts_afresh(name, settings):
    params = leaves()
    optimizer = grouped(nn.optim, name, settings, params)
    step(optimizer, params)
    twins = copy.deepcopy(params)
    optimizer.state.clear()
    assert optimizer.state_dict()["state"] == {}
    step(optimizer, params)
    step(grouped(nn.optim, name, settings, twins), twins)
    assert [p.tolist() for p in params] == [p.tolist() for p in twins]
    with pytest.raises(ValueError, match="more than one group"):
        optimizer.add_param_group({"params": params[0]})


def test_state_follows_names_where_the_parameters_have_them():
    a, b = nn.Parameter([1.0]), nn.Parameter([1.0])
    first = nn.optim.SGD([("a", a), ("b", b)], momentum=0.9)
    a.grad, b.grad = [1.0], [2.0]
    first.step()
    second = nn.optim.SGD([("b", b), ("a", a)])
    second.load_state_dict(first.state_dict())
    assert [second.state[p]["momentum_buffer"].item() for p in (a, b)] == [1, 2]
    with pytest.raises(ValueError, match="differ .* in b, c"):
        nn.optim.SGD([("a", a), ("c", b)]).load_state_dict(first.state_dict())


def descend_rosenbrock(optimizer, params, steps):
    def closure():
        optimizer.zero_grad()
        x, y = params
        loss = (100 * (y - x * x) ** 2 + (1 - x) ** 2).sum()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


ROSENBROCK_START = [[-1.2, 0.5, 2.0], [1.0, -1.0, 0.3]]


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.1, "max_iter": 5},
        {"lr": 0.3, "max_iter": 4, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 5, "max_eval": 50},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 50, "lr": 0.001},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 50, "lr": 30},
    ],
)
def test_lbfgs_matches_pytorch(settings):
    torch = pytest.importorskip("torch")
    ours = [tk.Tensor(x, requires_grad=True) for x in ROSENBROCK_START]
    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in ROSENBROCK_START]
    np.testing.assert_allclose(
        descend_rosenbrock(nn.optim.LBFGS(ours, **settings), ours, 5),
        descend_rosenbrock(torch.optim.LBFGS(theirs, **settings), theirs, 5),
        rtol=1e-6,
    )


def test_lbfgs_finds_the_minimum_and_goes_on_from_its_state():
    params = [tk.Tensor(x, requires_grad=True) for x in ROSENBROCK_START]
    optimizer = nn.optim.LBFGS(params, line_search_fn="strong_wolfe")
    descend_rosenbrock(optimizer, params, 1)
    other = nn.optim.LBFGS(twins := copy.deepcopy(params))
    other.load_state_dict(optimizer.state_dict())
    assert descend_rosenbrock(optimizer, params, 9) == descend_rosenbrock(other, twins, 9)
    np.testing.assert_allclose([p.numpy() for p in params], 1, atol=1e-4)


@every_rule
@pytest.mark.parametrize(
    ("dtypes", "rests", "is_bundled"),
    [("fff", 0, True), ("ddd", 0, True), ("eee", 0, True), ("fff", 3, None), ("fdf", 0, False)],
)
def test_small_parameters_are_updated_together_with_the_same_bits(
    name, settings, dtypes, rests, is_bundled, monkeypatch
):
    """A parameter that `rests` at some steps has a count of its own from then on."""
    results, spread, spreads = [], tk.Bundle.spread, []
    monkeypatch.setattr(tk.Bundle, "spread", lambda self: spreads.append(spread(self)))
    for together in (True, False):
        if not together:
            monkeypatch.setattr(nn.optim.Optimizer, "_update_together", lambda *_: False)
        params = [
            tk.Tensor(x, True, dtype) for x, dtype in zip(start_values(), dtypes, strict=True)
        ]
        frozen = tk.ones(2)
        optimizer, before = (
            getattr(nn.optim, name)([*params, frozen], **settings),
            params[0].numpy(),
        )
        for index in range(8):
            step(optimizer, params, use_last=not rests or index % rests != 2)
        state = tk.trees.flatten(optimizer.state_dict()["state"])[0]
        results.append([(x.shape, x.dtype, x.numpy().tobytes()) for x in [*params, frozen, *state]])
        assert (before == start_values(dtypes[0])[0]).all() and len(optimizer.state) == 4
    assert results[0] == results[1]
    assert is_bundled in (None, bool(spreads))


def test_an_observer_sees_the_update_of_each_small_parameter():
    params = leaves()
    optimizer = nn.optim.SGD(params, 0.1)
    with tk.dry_run():
        step(optimizer, params)
        assert params[2].item() != start_values()[2]
    for param, value in zip(params, start_values(), strict=True):
        np.testing.assert_array_equal(param.numpy(), value)


@pytest.mark.parametrize("value", [None, 3, "text"])
def test_state_that_is_no_tensor_does_not_disturb_a_step(value):
    params = [tk.ones(2, requires_grad=True) for _ in range(4)]
    optimizer = nn.optim.SGD(params, 0.25)
    for param in params:
        optimizer.state[param]["mine"], param.grad = value, tk.ones(2)
    optimizer.step()
    assert [x.tolist() for x in params] == [[0.75, 0.75]] * 4
