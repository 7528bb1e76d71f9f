"""The likelihoods that the estimators offer by name, with their moments in closed form."""

from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.constraints import GreaterThan
from torch import Tensor, distributions, nn

from .._utils.host import OneDimensionalLikelihood
from ..linalg.moments import Moments
from .damping import Damping
from .observations import ObservationModel, register_observation_model

MIN_DEGREES_OF_FREEDOM = 2.1  # so that the variance is finite


class Poisson(OneDimensionalLikelihood):
    """Counts of mean :math:`e^f`.

    >>> Poisson().forward(torch.tensor(0.0)).mean
    tensor(1.)
    """

    @property
    def dispersion(self) -> Any:
        r""":math:`\alpha` in the variance :math:`\mu + \alpha \mu^2`."""
        return 0.0

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> distributions.Distribution:
        return distributions.Poisson(function_samples.exp())


class NegativeBinomial(Poisson):
    r"""Counts of mean :math:`\mu = e^f` and variance :math:`\mu + \alpha \mu^2`, with :math:`\alpha` learned."""

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("raw_dispersion", nn.Parameter(torch.zeros(1)))
        self.register_constraint("raw_dispersion", GreaterThan(1e-8, torch.exp, torch.log, initial_value=0.1))

    @property
    def dispersion(self) -> Tensor:
        return self.raw_dispersion_constraint.transform(self.raw_dispersion)

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> distributions.Distribution:
        return distributions.NegativeBinomial(1 / self.dispersion, logits=function_samples + self.dispersion.log())


class StudentT(likelihoods.StudentTLikelihood):
    """GPyTorch's, with at least ``min_noise`` for the squared scale."""

    def __init__(self, min_noise: float) -> None:
        super().__init__(
            deg_free_constraint=GreaterThan(MIN_DEGREES_OF_FREEDOM, torch.exp, torch.log),
            noise_constraint=GreaterThan(min_noise, torch.exp, torch.log, initial_value=0.1),
        )
        self.deg_free = 4.0


@register_observation_model(Poisson)
class Counts(ObservationModel):
    export_obstacle = None

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = (self.latent.mean + self.latent.variance / 2).exp()
        return mean, mean + mean.square() * ((1 + self.likelihood.dispersion) * self.latent.variance.exp() - 1)


class DampedCounts(Counts):
    """Counts whose log mean is the latent value under a :class:`~gpytorch_baker.likelihoods.damping.Damping`."""

    def __init__(self, likelihood: Poisson, latent: Moments, bound: Tensor) -> None:
        super().__init__(likelihood, latent)
        self.damping = Damping.of(latent, bound)

    def conditional(self, f: Tensor) -> Any:
        return super().conditional(self.damping(f))

    def moments(self) -> tuple[Tensor, Tensor]:
        first, second = self.damping.moments(self.latent)
        return first, first + self.likelihood.dispersion * second + (second - first * first).clamp_min(0)


@register_observation_model(StudentT)
class HeavyTails(ObservationModel):
    export_obstacle = None

    def moments(self) -> tuple[Tensor, Tensor]:
        noise, degrees = self.likelihood.noise, self.likelihood.deg_free
        return self.latent.mean, self.latent.variance + noise * degrees / (degrees - 2)
