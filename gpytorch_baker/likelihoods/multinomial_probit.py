"""One likelihood for several classes whose integral over the latent values has a single dimension."""

from typing import Any

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor, distributions

from ..linalg.moments import Moments
from .classes import Classes
from .observations import register_observation_model
from .quadrature import hermite_rule

NUM_NODES = 20


class MultinomialProbitLikelihood(Likelihood):
    r"""The class is the one with the largest :math:`f_c + \epsilon_c`, for standard Normal :math:`\epsilon`.

    >>> MultinomialProbitLikelihood().forward(torch.zeros(1, 4)).probs
    tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> distributions.Categorical:
        latent = Moments(function_samples, torch.zeros_like(function_samples))
        return distributions.Categorical(logits=MultinomialProbit(self, latent).log_probs())


@register_observation_model(MultinomialProbitLikelihood)
class MultinomialProbit(Classes):
    def check(self) -> None:
        """Any number of latent values will do."""

    def log_probs_at(self, f: Tensor) -> Tensor:
        return self.likelihood.forward(f).logits

    def integrate(self) -> Tensor:
        mean, variance, _ = self.latent
        classes = torch.eye(mean.size(-1), dtype=torch.bool, device=mean.device)
        return torch.stack([log_largest(mean, variance, is_own) for is_own in classes], -1).log_softmax(-1)


def log_largest(mean: Tensor, variance: Tensor, is_own: Tensor) -> Tensor:
    r"""The log probability of the class :math:`c` that ``is_own`` marks, under independent Normals ``... x C``.

    .. math:: E_u \prod_{j \ne c} \Phi\Big(\frac{u - \mu_j}{\sqrt{1 + \sigma_j^2}}\Big), \qquad
        u \sim N(\mu_c, 1 + \sigma_c^2)
    """
    nodes, weights = map(mean.new_tensor, hermite_rule(NUM_NODES))
    stddev = (1 + variance).sqrt()
    own_mean, own_stddev = ((part * is_own).sum(-1, keepdim=True) for part in (mean, stddev))
    scores = ((own_mean + own_stddev * nodes).unsqueeze(-1) - mean.unsqueeze(-2)) / stddev.unsqueeze(-2)
    return ((torch.special.log_ndtr(scores) * ~is_own.unsqueeze(-2)).sum(-1) + weights.log()).logsumexp(-1)
