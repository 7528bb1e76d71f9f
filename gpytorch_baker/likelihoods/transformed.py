"""Observation models that change the observations of another."""

from typing import Any

import torch
from torch import Tensor

from ..linalg.moments import Moments
from .classes import label_log_probs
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
