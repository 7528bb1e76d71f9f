import math
from collections.abc import Sequence

import numpy as np
import torch
from gpytorch.likelihoods import GaussianLikelihoodWithMissingObs
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.checks import check_count, check_level, check_tensor
from ..likelihoods import ObservationModel
from ..likelihoods.quadrature import normal_mixture_quantile
from ..linalg.moments import Moments


class Prediction:
    r"""At each test point, the equal mixture of :math:`K` Gaussians, one for each draw.

    .. math::

        \mathrm{Var}\, f = \underbrace{\frac{1}{K} \sum_k \sigma_k^2}_\text{conditional\_variance}
        + \underbrace{\frac{1}{K} \sum_k (\mu_k - \bar\mu)^2}_\text{draw\_variance}

    Moments have shape ``n`` for one output and ``n x T`` for several, after the model's batch shape if it has one.
    ``draw_...`` and :meth:`sample` put the draws first. :func:`~gpytorch_baker.predict` makes these.

    >>> import gpytorch_baker
    >>> prediction = gpytorch_baker.predict(torch.nn.Linear(3, 1), torch.randn(5, 3), noise=1.0)
    >>> lower, upper = prediction.interval(0.95)
    >>> round((upper - prediction.mean)[0].item(), 2)
    1.96
    """

    def __init__(self, observations: ObservationModel) -> None:
        self._observations = observations
        self._latent = observations.latent

    @property
    def latent(self) -> Moments:
        """The latent moments under each draw, always with a dimension for the outputs: ``K x ... x n x T``."""
        return self._latent

    @property
    def observations(self) -> ObservationModel:
        """The likelihood, joined with :attr:`latent`."""
        return self._observations

    @property
    def draw_means(self) -> Tensor:
        """The latent mean under each draw."""
        return self._latent.mean.squeeze(-1)

    @property
    def draw_variances(self) -> Tensor:
        """The latent variance under each draw."""
        return self._latent.variance.squeeze(-1)

    @property
    def mean(self) -> Tensor:
        """The mean of the latent mixture."""
        return self.draw_means.mean(0)

    @property
    def conditional_variance(self) -> Tensor:
        """The mean of the draws' variances: what the GP does not know, given the weights."""
        return self.draw_variances.mean(0)

    @property
    def draw_variance(self) -> Tensor:
        """The variance of the draws' means: what is not known of the weights."""
        return _spread(self.draw_means)

    @property
    def variance(self) -> Tensor:
        """The variance of the latent mixture."""
        return self.conditional_variance + self.draw_variance

    @property
    def stddev(self) -> Tensor:
        """The standard deviation of the latent mixture."""
        return self.variance.sqrt()

    @property
    def observed_mean(self) -> Tensor:
        """The expected value of a new observation, such as a count. Needs a likelihood, or ``noise=``."""
        return self._observations.moments()[0].mean(0).squeeze(-1)

    @property
    def observed_variance(self) -> Tensor:
        """The variance of a new observation. Needs a likelihood, or ``noise=``."""
        means, variances = self._observations.moments()
        return (variances.mean(0) + _spread(means)).squeeze(-1)

    @property
    def draw_probs(self) -> Tensor:
        """The class probabilities under each draw, ``K x n x C``; ``C`` is 2 for a Bernoulli likelihood."""
        return self._observations.log_probs().exp()

    @property
    def probs(self) -> Tensor:
        """The class probabilities, ``n x C``."""
        return self.draw_probs.mean(0)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density (or probability) of each row of observations under the mixture. Shape: ``n``.

        Under a ``GaussianLikelihoodWithMissingObs``, a target of NaN gets 0.
        """
        may_miss = isinstance(self._observations.likelihood, GaussianLikelihoodWithMissingObs) and isinstance(y, Tensor)
        log_probs = self._observations.log_prob(check_tensor("y", y.where(~y.isnan(), 0) if may_miss else y))
        mixed = log_probs.logsumexp(0) - math.log(len(log_probs))
        return mixed.where(~y.isnan(), 0) if may_miss else mixed

    def sample(self, num_samples: int = 1, observed: bool = False) -> Tensor:
        """Samples from the global generator, ``num_samples`` first.

        The rows of a sample share a draw, and are independent given it. So these are no smooth sample paths.

        :param observed: Sample new observations; if False, latent values.
        """
        mean, variance, covariance = self._latent
        draws = torch.randint(len(mean), (check_count("num_samples", num_samples),), device=mean.device)
        noise = torch.randn_like(mean[draws])
        if covariance is None:
            f = mean[draws] + variance[draws].sqrt() * noise
        else:
            f = mean[draws] + (psd_safe_cholesky(covariance)[draws] @ noise.unsqueeze(-1)).squeeze(-1)
        return self._observations.under(draws).sample(f) if observed else f.squeeze(-1)

    def quantile(self, probability: float | Sequence[float], observed: bool = True) -> Tensor:
        """The least value below or at which the mixture has this probability. Several probabilities come first.

        :param observed: For a new observation, which needs a likelihood; if False, for the latent function.
        """
        if np.ndim(probability):
            return torch.stack([self.quantile(each, observed) for each in probability])  # type: ignore[union-attr]
        level = float(probability)  # type: ignore[arg-type]
        if not 0 < level < 1:
            raise ValueError(f"probability must lie between 0 and 1, such as 0.9, but got {probability}.")
        found = self._observations.quantile(level) if observed else normal_mixture_quantile(*self._latent[:2], level)
        return found.squeeze(-1)

    def interval(self, level: float = 0.95, observed: bool = True) -> tuple[Tensor, Tensor]:
        """The mixture's central interval, as ``(lower, upper)``. For counts both ends belong to it.

        :param observed: For a new observation, which needs a likelihood; if False, for the latent function.
        """
        check_level(level)
        return self.quantile((1 - level) / 2, observed), self.quantile((1 + level) / 2, observed)

    def __repr__(self) -> str:
        return f"Prediction(shape={tuple(self.draw_means.shape[1:])}, num_draws={len(self.draw_means)})"


def _spread(means: Tensor) -> Tensor:
    return (means - means.mean(0)).square().mean(0)
