"""Random draws: their distributions, their independence, and their state."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import tinygrad_ko as tk

N = 100_000
#: Seeds are fixed, so a test below passes or fails for good; a fair stream fails one in 10,000.
LEVEL = 1e-4
CONTINUOUS = {
    "rand": (lambda dtype: tk.rand(N, dtype=dtype), stats.uniform()),
    "rand_like": (lambda dtype: tk.rand_like(tk.zeros(N, dtype)), stats.uniform()),
    "randn": (lambda dtype: tk.randn(N, dtype=dtype), stats.norm()),
    "randn_like": (lambda dtype: tk.randn_like(tk.zeros(N, dtype)), stats.norm()),
    "uniform": (lambda dtype: tk.random.uniform(-1, 3, N, dtype), stats.uniform(-1, 4)),
    "normal": (lambda dtype: tk.random.normal(2, 3, N, dtype), stats.norm(2, 3)),
    "exponential": (lambda dtype: tk.random.exponential(2, N, dtype), stats.expon(scale=2)),
}
WEIGHTS = np.array([0, 1, 0, 3, 4, 2, 0]) / 10
DISCRETE = {
    "randint": (lambda: tk.randint(-2, 3, N) + 2, [0.2] * 5),
    "bernoulli": (lambda: tk.random.bernoulli(0.3, N).astype(int), [0.7, 0.3]),
    "choice": (lambda: tk.random.choice(4, N), [0.25] * 4),
    "weighted choice": (lambda: tk.random.choice(np.arange(7), N, p=WEIGHTS), WEIGHTS),
    "multinomial": (lambda: tk.multinomial(np.tile(WEIGHTS * 5, (5000, 1)), 2)[:, 0], WEIGHTS),
    "randperm": (lambda: tk.vmap(lambda _: tk.randperm(4)[0])(np.zeros(5000)), [0.25] * 4),
}


@pytest.fixture(autouse=True)
def seeded():
    tk.manual_seed(0)


def test_every_public_draw_is_tested():
    state = {"manual_seed", "get_rng_state", "set_rng_state"}
    assert set(tk.random.__all__) <= {*CONTINUOUS, *DISCRETE, *state}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distributions(name, dtype):
    draw, distribution = CONTINUOUS[name]
    sample = draw(dtype).numpy()
    assert sample.dtype == dtype
    assert stats.kstest(sample, distribution.cdf).pvalue > LEVEL


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name):
    draw, shares = DISCRETE[name]
    counts, shares = np.bincount(np.asarray(draw()), minlength=len(shares)), np.array(shares)
    assert not counts[shares == 0].any()
    assert stats.chisquare(counts[shares > 0], counts.sum() * shares[shares > 0]).pvalue > LEVEL


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_neighbours_draws_and_seeds_are_independent(dtype):
    first, second = (tk.rand(N, dtype=dtype).numpy() for _ in range(2))
    tk.manual_seed(1)
    pairs = [(first, second), (first, tk.rand(N, dtype=dtype).numpy())]
    pairs += [(first[:-lag], first[lag:]) for lag in (1, 2, 3, 16, 256, 1024, 2**16)]
    for a, b in pairs:
        assert stats.chisquare(np.histogram2d(a, b, 32)[0].ravel()).pvalue > LEVEL


def test_sampling_without_replacement_repeats_nothing():
    assert sorted(tk.random.choice(9, 9, replace=False).tolist()) == list(range(9))
    assert sorted(tk.multinomial(WEIGHTS, 4).tolist()) == [1, 3, 4, 5]
    assert sorted(tk.random.permutation([[1, 2], [3, 4]]).tolist()) == [[1, 2], [3, 4]]


def test_a_seed_or_a_saved_state_replays_the_stream():
    def draws():
        return tk.randn(3).tolist(), tk.random.generator().random()

    first, state, second = draws(), tk.get_rng_state(), draws()
    assert first != second
    for saved in (state, state.numpy(), state.item(), [state.item()]):
        tk.set_rng_state(saved)
        assert draws() == second
    tk.manual_seed(0)
    assert draws() == first


def test_threads_never_share_a_draw():
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: tk.rand().item(), range(2000)))) == 2000


def test_jit_draws_afresh_and_gives_eagers_bits():
    def draw():
        exact = tk.rand(37, dtype=np.float32), tk.rand(2, 5), tk.randint(-9, 10**12, 4), tk.rand()
        return *exact, tk.random.bernoulli(0.5, 9), tk.multinomial(WEIGHTS, 5, replacement=True)

    expected = [[x.tolist() for x in draw()] for _ in range(3)]
    tk.manual_seed(0)
    compiled = tk.jit(draw)
    assert [[x.tolist() for x in compiled()] for _ in range(3)] == expected


def test_nested_vmap_draws_for_each_example():
    draws = tk.vmap(tk.vmap(lambda x: x + tk.rand(2)))(np.zeros((3, 3)))
    assert np.unique(draws).size == 18


def test_gradients_reach_a_distributions_parameters():
    loc, scale = tk.zeros(3, requires_grad=True), tk.full((), 2.0, requires_grad=True)
    draw = tk.random.normal(loc, scale)
    draw.sum().backward()
    assert loc.grad.tolist() == [1, 1, 1]
    assert scale.grad.item() == pytest.approx(draw.sum().item() / 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.rand(-1), "negative lengths"),
        (lambda: tk.rand(2, dtype=int), "randint"),
        (lambda: tk.randint(3, 3), r"\[3, 3\)"),
        (lambda: tk.randint(0, 300, dtype=np.uint8), "uint8"),
        (lambda: tk.random.normal(0, -1), "cannot be -1"),
        (lambda: tk.random.normal(np.zeros(3), 1, size=(3, 1)), "do not fit"),
        (lambda: tk.random.bernoulli(1.5), "1.5"),
        (lambda: tk.random.choice(3, 4, replace=False), "Too few"),
        (lambda: tk.random.choice(3, p=[0.5, 0.5]), "3 probabilities"),
        (lambda: tk.multinomial([1, np.nan], 1), "nan"),
        (lambda: tk.set_rng_state(0.5), "get_rng_state"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
