import math

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._checks import check_count, check_tensor
from .observations import Gaussian, Observations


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

    def __init__(self, observations: Observations) -> None:
        self._observations = observations
        self._latent = observations.latent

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
        """The log density (or probability) of each row of observations under the mixture. Shape: ``n``."""
        log_probs = self._observations.log_prob(check_tensor("y", y))
        return log_probs.logsumexp(0) - math.log(len(log_probs))

    def sample(self, num_samples: int = 1) -> Tensor:
        """Latent values, ``num_samples`` first. The rows of a sample share a draw, and are independent given it.

        These are samples at each point, not smooth sample paths.
        """
        mean, variance, covariance = self._latent
        draws = torch.randint(len(mean), (check_count("num_samples", num_samples),), device=mean.device)
        noise = torch.randn_like(mean[draws])
        if covariance is None:
            return (mean[draws] + variance[draws].sqrt() * noise).squeeze(-1)
        return mean[draws] + (psd_safe_cholesky(covariance)[draws] @ noise.unsqueeze(-1)).squeeze(-1)

    def interval(self, level: float = 0.95, observed: bool = True) -> tuple[Tensor, Tensor]:
        """The mixture's central interval, as ``(lower, upper)``.

        :param observed: For a new observation, which needs Gaussian noise; if False, for the latent function.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
        if observed and not isinstance(self._observations, Gaussian):
            raise ValueError(
                f"An interval for observations needs Gaussian noise; pass observed=False for the latent function. "
                f"{self._observations.reason}"
            )
        means, variances = self._observations.moments() if observed else self._latent[:2]
        tail = (1 - level) / 2
        return _quantile(means, variances, tail).squeeze(-1), -_quantile(-means, variances, tail).squeeze(-1)

    def __repr__(self) -> str:
        return f"Prediction(shape={tuple(self.draw_means.shape[1:])}, num_draws={len(self.draw_means)})"


def _spread(means: Tensor) -> Tensor:
    return (means - means.mean(0)).square().mean(0)


@torch.no_grad()
def _quantile(means: Tensor, variances: Tensor, probability: float) -> Tensor:
    """A quantile of a mixture of Normals, by bisection between the least and the greatest of theirs."""
    centres, stddevs = means.double(), variances.double().sqrt().clamp_min(1e-300)
    own = centres + stddevs * torch.special.ndtri(centres.new_tensor(probability))
    low, high = own.amin(0), own.amax(0)
    for _ in range(50):
        middle = (low + high) / 2
        is_below = torch.special.ndtr((middle - centres) / stddevs).mean(0) < probability
        low, high = torch.where(is_below, middle, low), torch.where(is_below, high, middle)
    return high.to(means.dtype)
