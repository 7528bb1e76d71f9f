"""A mixture of GPs as one Gaussian."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import MCSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import RootLinearOperator, SumBatchLinearOperator, SumLinearOperator
from torch import Tensor


class MomentMatched(Model):
    r"""What ``moment_matched`` returns. It follows later changes to the mixture.

    .. math:: \bar\mu = \frac{1}{K} \sum_k \mu_k, \qquad
        \Sigma = \frac{1}{K} \sum_k \big( \Sigma_k + (\mu_k - \bar\mu) (\mu_k - \bar\mu)^T \big)
    """

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        if mixture.num_outputs > 1:
            raise ValueError("Moments are matched for one output. Choose it with subset_output([index]).")
        self.mixture = mixture

    @property
    def num_outputs(self) -> int:
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        return self.mixture.batch_shape[:-1]

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> GPyTorchPosterior:
        """Of shape ``... x q x 1``."""
        each = self.mixture.posterior(X, output_indices, observation_noise, posterior_transform)
        if not isinstance(each, GPyTorchPosterior):
            raise TypeError("Only Gaussians can be matched, and the model's transforms give none. Use Standardize.")
        means, count = each.distribution.mean, self.mixture.num_draws
        between = RootLinearOperator((means - means.mean(-2, keepdim=True)).mT / count**0.5)
        within = SumBatchLinearOperator(each.distribution.lazy_covariance_matrix) / count
        return GPyTorchPosterior(MultivariateNormal(means.mean(-2), SumLinearOperator(within, between)))

    def forward(self, X: Tensor) -> MultivariateNormal:
        return self.posterior(X).distribution

    def fantasize(self, X: Tensor, sampler: MCSampler, observation_noise: Tensor | None = None) -> "MomentMatched":
        """All draws are conditioned on the same samples at ``X``."""
        noise = True if observation_noise is None else observation_noise
        Y = sampler(self.posterior(X, observation_noise=noise)).unsqueeze(-3)
        return MomentMatched(self.mixture.given_samples(X, Y, observation_noise))
