"""Distributions beside SciPy's, PyTorch's, central differences and their own draws."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import nn
import tinygrad_ko as tk
from nn import distributions as D
from tests.runners import eager_and_compiled

COVARIANCE = np.array([[2.0, 0.6], [0.6, 0.5]])


@dataclass
class Case:
    name: str
    parameters: dict
    scipys: Any

    def __str__(self):
        return f"{self.name}-{list(self.parameters)[-1]}"

    def arrays(self, dtype=float):
        return {name: np.array(value, dtype) for name, value in self.parameters.items()}

    def build(self, parameters=None, library=D):
        return getattr(library, self.name)(**(parameters or self.arrays()))

    def others(self):
        """Parameters of another distribution of the kind, with a wider support."""
        return {name: x * 1.2 for name, x in self.arrays().items()}


def multivariate(**matrix):
    scipys = stats.multivariate_normal([1, -1], COVARIANCE)
    return Case("MultivariateNormal", {"loc": [1, -1], **matrix}, scipys)


THREE = stats.rv_discrete(values=([0, 1, 2], [0.1, 0.3, 0.6]))
CASES = [
    Case("Normal", {"loc": 1, "scale": 2}, stats.norm(1, 2)),
    Case("Laplace", {"loc": 1, "scale": 2}, stats.laplace(1, 2)),
    Case("Uniform", {"low": -1, "high": 2}, stats.uniform(-1, 3)),
    Case("Exponential", {"rate": 2}, stats.expon(scale=0.5)),
    Case("Gamma", {"concentration": 0.7, "rate": 2}, stats.gamma(0.7, scale=0.5)),
    Case("Beta", {"concentration1": 0.8, "concentration0": 3}, stats.beta(0.8, 3)),
    Case("Dirichlet", {"concentration": [0.9, 2, 3]}, stats.dirichlet([0.9, 2, 3])),
    Case("StudentT", {"df": 9, "loc": 1, "scale": 2}, stats.t(9, 1, 2)),
    Case("Poisson", {"rate": 3.5}, stats.poisson(3.5)),
    Case("Bernoulli", {"probs": 0.3}, stats.bernoulli(0.3)),
    Case("Bernoulli", {"logits": np.log(3 / 7)}, stats.bernoulli(0.3)),
    Case("Categorical", {"probs": [1, 3, 6]}, THREE),
    Case("Categorical", {"logits": np.log([1, 3, 6])}, THREE),
    multivariate(covariance_matrix=COVARIANCE),
    multivariate(precision_matrix=np.linalg.inv(COVARIANCE)),
    multivariate(scale_tril=np.linalg.cholesky(COVARIANCE)),
]
each_case = pytest.mark.parametrize("case", CASES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    tk.manual_seed(0)


@each_case
def test_density_and_entropy_are_scipys(case):
    ours, theirs = case.build(), case.scipys
    x = ours.sample((5,)).numpy()
    density = theirs.logpmf if hasattr(theirs, "logpmf") else theirs.logpdf
    assert_allclose(ours.log_prob(x), density(x.T if case.name == "Dirichlet" else x), 1e-11)
    assert_allclose(ours.entropy(), theirs.entropy(), 1e-9)
    if case.name in ("Normal", "Laplace", "Uniform", "Exponential"):
        assert_allclose(ours.cdf(x), theirs.cdf(x), 1e-11)
        assert_allclose(ours.icdf(ours.cdf(x)), x, 1e-9)


@each_case
def test_draws_follow_the_distribution(case):
    p, q, count = case.build(), case.build(case.others()), 20000
    x = p.sample((count,))

    def assert_mean(terms, expected):
        terms = terms.numpy()
        assert (abs(terms.mean(0) - expected.numpy()) <= 4 * terms.std(0) / count**0.5 + 1e-9).all()

    assert_mean(-p.log_prob(x), p.entropy())
    if case.name != "Categorical":
        assert_mean(x, p.mean)
        assert_mean((x - p.mean) ** 2, p.variance)
    if case.name != "StudentT":
        assert_mean(p.log_prob(x) - q.log_prob(x), D.kl_divergence(p, q))
    if p.has_rsample and not p.event_shape:
        assert stats.kstest(x.numpy(), case.scipys.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("p", "q"),
    [(D.Normal(0.5, 2), D.Laplace(1, 3))] + [(case.build(), D.Normal(1, 3)) for case in CASES[1:6]],
    ids=repr,
)
def test_divergence_between_two_kinds(p, q):
    x = p.sample((20000,))
    gaps = (p.log_prob(x) - q.log_prob(x)).numpy()
    assert abs(gaps.mean() - D.kl_divergence(p, q).item()) < 4 * gaps.std() / len(gaps) ** 0.5


def measures(case, x, library=D, convert=np.asarray, with_entropy=True):
    def function(parameters):
        p = case.build(parameters, library)
        q = case.build({name: convert(y) for name, y in case.others().items()}, library)
        total = p.log_prob(x).sum() + (2 * p.entropy() if with_entropy else 0)
        return total if case.name == "StudentT" else total + 3 * library.kl_divergence(p, q)

    return function


@each_case
def test_gradients_are_central_differences(case, monkeypatch):
    measure = measures(case, case.build().sample((3,)))

    def function(parameters):
        p = case.build(parameters)
        tk.manual_seed(1)
        return measure(parameters) + (tk.sin(p.rsample((3,))).sum() if p.has_rsample else 0)

    grads = tk.grad(function)(case.arrays())
    monkeypatch.setattr(D.Distribution, "_validate_args", False)  # a step may spoil the symmetry
    for name, x in case.arrays().items():
        expected = tk.numerical_gradient(
            lambda y, n=name: function(case.arrays() | {n: y}), x, 1e-6
        )
        assert_allclose(grads[name], expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@each_case
def test_values_and_gradients_are_pytorchs(case):
    torch = pytest.importorskip("torch")
    x = case.build().sample((3,)).numpy()
    has_entropy = case.name != "Poisson"
    value, grads = tk.value_and_grad(measures(case, x, with_entropy=has_entropy))(case.arrays())
    theirs = {name: torch.tensor(y, requires_grad=True) for name, y in case.arrays().items()}
    expected = measures(case, torch.tensor(x), torch.distributions, torch.tensor, has_entropy)(
        theirs
    )
    expected.backward()
    assert_allclose(value, expected.item(), 1e-9)
    for name, grad in grads.items():
        wanted = theirs[name].grad.numpy()
        assert_allclose(grad, np.tril(wanted) if name == "scale_tril" else wanted, 1e-7, 1e-9)
    signatures = (inspect.signature(getattr(lib, case.name)) for lib in (D, torch.distributions))
    assert list(next(signatures).parameters) == list(next(signatures).parameters)


@each_case
def test_compiled_draws_and_gradients_are_eager_modes(case):
    def function(parameters):
        p = case.build(parameters)
        x = p.rsample((4,)) if p.has_rsample else p.sample((4,))
        q = case.build({name: y * 1.2 for name, y in parameters.items()})
        divergence = 0 if case.name == "StudentT" else D.kl_divergence(p, q)
        return p.log_prob(x).sum() + p.entropy() + divergence, x

    step = tk.value_and_grad(function, has_aux=True)
    results = []
    for run in (step, tk.jit(step)):
        tk.manual_seed(2)
        results.append(tk.trees.flatten([run(case.arrays(np.float32)) for _ in range(3)])[0])
    for eager, compiled in zip(*results, strict=True):
        assert eager.dtype == compiled.dtype != np.float64
        assert_allclose(compiled, eager, rtol=1e-4, atol=1e-5)


@each_case
def test_shapes_of_a_batch(case):
    single = case.build()
    batch, event = single.expand((3, 2)), single.event_shape
    x = batch.sample((4, 1))
    assert (batch.batch_shape, x.shape) == ((3, 2), (4, 1, 3, 2, *event))
    assert_allclose(batch.log_prob(x), single.log_prob(x))
    assert batch.entropy().shape == batch.log_prob(x[0, 0, 0, 0]).shape == (3, 2)
    joint = D.Independent(batch, 1)
    assert (joint.batch_shape, joint.event_shape) == ((3,), (2, *event))
    assert_allclose(joint.log_prob(x), batch.log_prob(x).sum(-1))
    assert joint.expand((5, 3)).entropy().shape == (5, 3)
    if case.name != "StudentT":
        other = D.Independent(case.build(case.others()).expand((2,)), 1)
        expected = 2 * D.kl_divergence(single, case.build(case.others())).item()
        assert_allclose(D.kl_divergence(joint, other), [expected] * 3, atol=1e-14)


@eager_and_compiled
@pytest.mark.falls_back  # eager mode words the error
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: D.Normal(0, x), "Normal: scale must be positive, but holds -1"),
        (lambda x: D.Normal(x * np.nan, 1), "loc must be a number"),
        (lambda x: D.Bernoulli(x), "probs must be between 0 and 1"),
        (lambda x: D.Categorical(x * 0), "the sum of probs must be positive"),
        (lambda x: D.Categorical(abs(x)).log_prob(x[0]), "a whole number from 0 to 1"),
        (lambda x: D.Gamma(1, 1).log_prob(x), "a value must be at least 0"),
        (lambda x: D.Dirichlet([1, 1]).log_prob(abs(x)), "sum to 1"),
        (lambda x: D.Normal(x, 1).log_prob(np.ones(3)), r"shape \(3,\) does not fit"),
        (lambda x: D.MultivariateNormal(x, tk.diag(x)).entropy(), "positive definite"),
    ],
)
def test_a_value_out_of_range_is_named(run, call, message):
    with pytest.raises(ValueError, match=message):
        run(lambda x: y if isinstance(y := call(x), tk.Tensor) else x)(np.array([-1.0, 1.0]))


def test_extreme_parameters():
    logits = tk.Tensor([0.0, -np.inf, 1.0], requires_grad=True)
    masked = D.Categorical(logits=logits)
    (masked.entropy() + D.kl_divergence(masked, masked)).backward()
    assert np.isfinite(logits.grad).all()
    assert 1 not in masked.sample((2000,))
    assert D.Bernoulli(logits=200.0).log_prob(0).item() == -200
    assert D.kl_divergence(D.Bernoulli(0.5), D.Bernoulli(1.0)).item() == np.inf
    for sparse in (D.Dirichlet([1e-3] * 3), D.Gamma(1e-3, 1), D.Beta(1e-3, 1e-3)):
        assert np.isfinite(sparse.log_prob(sparse.sample((500,)))).all()
    rates = np.array([1e-3, 49, 51, 400])
    assert_allclose(D.Poisson(rates).entropy(), stats.poisson(rates).entropy(), 1e-9)
    assert_allclose(D.Poisson(1e6).log_prob(1e6), stats.poisson(1e6).logpmf(10**6), 1e-6)


def test_sample_leaves_the_graph_and_each_example_draws_its_own():
    loc = tk.zeros(3, requires_grad=True)
    assert not D.Normal(loc, 1).sample().requires_grad
    for make in (D.Poisson, lambda x: D.Gamma(x, 1)):
        assert (
            len(set(tk.vmap(lambda x, make=make: make(x).sample())(np.full(4, 1e6)).tolist())) == 4
        )


def test_a_divergence_of_ones_own():
    class Wide(D.StudentT):
        pass

    with pytest.raises(NotImplementedError, match="register_kl"):
        D.kl_divergence(Wide(3), D.Normal(0, 1))
    nn.distributions.register_kl(Wide, D.Distribution)(lambda p, q: p.df)
    assert D.kl_divergence(Wide(3), D.Normal(0, 1)).item() == 3


def test_a_gamma_draw_refuses_a_second_derivative():
    with pytest.raises(NotImplementedError, match="second derivative"):
        tk.hessian(lambda a: D.Gamma(a, 1).rsample())(2.0)
