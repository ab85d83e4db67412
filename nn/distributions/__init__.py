"""Probability distributions, as in `torch.distributions`. `tk.manual_seed` fixes their draws.

>>> from nn.distributions import Normal, kl_divergence
>>> kl_divergence(Normal(1.0, 1.0), Normal(0.0, 1.0))
Tensor(0.5, dtype=float32)
"""

from nn.distributions.base import Distribution, Independent
from nn.distributions.continuous import Exponential, Laplace, Normal, Uniform
from nn.distributions.discrete import Bernoulli, Categorical, Poisson
from nn.distributions.gamma_family import Beta, Dirichlet, Gamma, StudentT
from nn.distributions.kl import kl_divergence, register_kl
from nn.distributions.multivariate import MultivariateNormal

__all__ = [
    "Bernoulli", "Beta", "Categorical", "Dirichlet", "Distribution", "Exponential", "Gamma",
    "Independent", "Laplace", "MultivariateNormal", "Normal", "Poisson", "StudentT", "Uniform",
    "kl_divergence", "register_kl",
]  # fmt: skip
