"""Observation models that change the observations of another."""

import copy
from typing import Any

import torch
from torch import Tensor

from ..linalg.moments import Moments
from .classes import label_log_probs
from .damping import Damping
from .observations import ObservationModel, check_targets


class Rescaled(ObservationModel):
    """``center + scale * y``, for the ``y`` of ``inner``. The latent values are rescaled alike.

    :param center: A number, or one for each of ``T`` outputs; like ``scale``.
    """

    def __init__(self, inner: ObservationModel, center: Tensor | float, scale: Tensor | float) -> None:
        self.inner, self.center, self.scale = inner, center, scale
        self.latent = Moments(center + scale * inner.latent.mean, scale**2 * inner.latent.variance)

    @property
    def export_obstacle(self) -> str | None:
        return self.inner.export_obstacle

    def log_prob(self, y: Tensor) -> Tensor:
        if (shape := self.latent.mean.shape[1:])[-1] > 1:
            check_targets("y", y, shape, 2)
        log_scale = torch.as_tensor(self.scale, dtype=torch.float64).log().sum()
        return self.inner.log_prob((y.double() - self.center) / self.scale) - log_scale

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.inner.moments()
        return self.center + self.scale * mean, self.scale**2 * variance

    def log_probs(self) -> Tensor:
        return self.inner.log_probs()

    def quantile(self, probability: float) -> Tensor:
        return self.center + self.scale * self.inner.quantile(probability)

    def sample(self, f: Tensor) -> Tensor:
        return self.center + self.scale * self.inner.sample((f - self.center) / self.scale)

    def under(self, draws: Tensor) -> ObservationModel:
        return Rescaled(self.inner.under(draws), self.center, self.scale)


class LogNormal(ObservationModel):
    """``exp(y)``, for the ``y`` of ``inner``, whose noise is Gaussian. The latent values stay logarithms.

    >>> from gpytorch_baker.likelihoods.gaussian import Gaussian
    >>> zeros = torch.zeros(1, 1, 1)
    >>> LogNormal(Gaussian(None, Moments(zeros, zeros), noise=2.0)).moments()[0]
    tensor([[[2.7183]]])
    """

    export_obstacle = None

    def __init__(self, inner: Any) -> None:
        self.inner, self.latent = inner, inner.latent

    def log_prob(self, y: Tensor) -> Tensor:
        if not (y > 0).all():
            raise ValueError("y has values outside the support of a log-normal distribution, which is positive.")
        return self.inner.log_prob(logs := y.log()) - (logs.sum(-1) if self.latent.mean.size(-1) > 1 else logs)

    def moments(self) -> tuple[Tensor, Tensor]:
        location, variance = self.inner.moments()
        mean = (location + variance / 2).exp()
        return mean, mean.square() * (variance.exp() - 1)

    def log_probs(self) -> Tensor:
        return self.inner.log_probs()

    def quantile(self, probability: float) -> Tensor:
        return self.inner.quantile(probability).exp()

    def sample(self, f: Tensor) -> Tensor:
        return self.inner.sample(f).exp()

    def under(self, draws: Tensor) -> ObservationModel:
        return LogNormal(self.inner.under(draws))


class Exponentiated(ObservationModel):
    """``exp(y)`` under a ``Damping``, for the ``y`` of ``inner``, which has one output and Gaussian noise.

    Unlike those of :class:`LogNormal`, its latent values are in the units of the observations: they have their mean,
    and the same share of their variance as the latent values of ``inner`` have of its.
    """

    export_obstacle = None

    def __init__(self, inner: ObservationModel, bound: Any) -> None:
        self.inner, self.logs = inner, Moments(*inner.moments())
        self.damping = Damping.of(self.logs, bound)
        mean, square = self.damping.moments(self.logs)
        self.variance = torch.maximum(square - mean * mean, 1e-15 * square)
        self.latent = Moments(mean, self.variance * inner.latent.variance / self.logs.variance)
        self.matched = self.latent[:2], inner.latent[:2]

    def log_prob(self, y: Tensor) -> Tensor:
        logs = self.as_outputs("y", y).double().clamp_min(1e-300).log()
        log_slope = self.damping.slope.log() * (logs > self.damping.bound)
        densities = self.inner.log_prob(self.damping.inverse(logs)[..., 0]) - (logs + log_slope)[..., 0]
        return densities.where(y > 0, -torch.inf)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.latent.mean, self.variance

    def log_probs(self) -> Tensor:
        return self.inner.log_probs()

    def quantile(self, probability: float) -> Tensor:
        return self.damping(self.inner.quantile(probability)).exp()

    def sample(self, f: Tensor) -> Tensor:
        logs = self.inner.sample(_same_score(f, *self.matched))
        return self.damping(logs.unsqueeze(-1)).exp().squeeze(-1)

    def expected(self, f: Tensor) -> Tensor:
        """The mean of an observation whose latent value has the standard score of ``f`` in the mixture."""
        logs = _same_score(f, self.latent.pooled(), self.inner.latent.pooled())
        return self.damping.moments(Moments(logs, (self.logs.variance - self.inner.latent.variance).mean(0)))[0]

    def under(self, draws: Tensor) -> ObservationModel:
        chosen = copy.copy(self)
        chosen.inner, chosen.matched = self.inner.under(draws), [[p[draws] for p in each] for each in self.matched]  # type: ignore[assignment]
        return chosen


def _same_score(values: Tensor, own: Any, other: Any) -> Tensor:
    """:param own: The mean and the variance of the ``values``; ``other`` has those of the result."""
    return other[0] + (other[1] / own[1].clamp_min(1e-300)).sqrt() * (values - own[0])


class Reweighted(ObservationModel):
    """The classes of ``inner`` in a population where each is so many times as common.

    :param factors: One for each class, ``C``.
    """

    def __init__(self, inner: ObservationModel, factors: Tensor) -> None:
        self.inner, self.factors, self.latent = inner, factors, inner.latent

    @property
    def export_obstacle(self) -> str | None:
        return self.inner.export_obstacle

    def log_probs(self) -> Tensor:
        logs = self.inner.log_probs() + self.factors.log()
        return logs - logs.logsumexp(-1, keepdim=True)

    def log_prob(self, y: Tensor) -> Tensor:
        return label_log_probs(self.log_probs(), y, "y")

    def moments(self) -> tuple[Tensor, Tensor]:
        probs, labels = self.log_probs().exp(), torch.arange(len(self.factors)).to(self.factors).unsqueeze(-1)
        return (mean := probs @ labels), probs @ labels.square() - mean.square()

    def sample(self, f: Tensor) -> Tensor:
        return torch.distributions.Categorical(logits=self.inner.log_probs_at(f) + self.factors.log()).sample()  # type: ignore[attr-defined]
