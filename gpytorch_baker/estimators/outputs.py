"""The one layout of a model's outputs, ``K x n x T``: draws, rows and latent functions.

An exact GP has several outputs as its batch, or if some are missing as rows of their own: the *long* layout. Other
models have them last. Only this module knows that.
"""

from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood
from gpytorch.models import ExactGP
from torch import Tensor

from ..likelihoods import ObservationModel, observation_model
from ..likelihoods.classes import OneAgainstRest
from ..likelihoods.gaussian import DrawnNoise, Gaussian
from ..linalg.moments import Moments
from ..prediction import Frozen, Prediction
from .recipes import Parts
from .rows import Rows


class Outputs(NamedTuple):
    """Latent means and variances, and the variances of a Gaussian noise: each ``K x n x T``, in float64 on the CPU."""

    mean: Tensor
    variance: Tensor
    noise: Tensor

    @property
    def latent(self) -> Moments:
        return Moments(self.mean, self.variance)

    @property
    def total_variance(self) -> Tensor:
        """Of an observation under the mixture, ``n x T``."""
        return Moments(self.mean, self.variance + self.noise).pooled()[1]


def outputs_of(prediction: Prediction, parts: Parts) -> Outputs:
    """Its ``noise`` is that of the noise field, and otherwise 0."""
    observations: Any = prediction.observations
    mean, variance, _ = prediction.latent
    noise = torch.zeros_like(mean) if parts.noise_field is None else observations.noise[..., 0].expand_as(mean)
    return Outputs(*(outputs_last(part.squeeze(-1), parts) for part in (mean, variance, noise)))


def outputs_last(values: Tensor, parts: Parts) -> Tensor:
    """``K x n x T``, from ``K`` values in the shape of a ``Prediction``'s ``mean``."""
    values = values.unflatten(1, (-1, parts.recipe["num_outputs"])) if is_long(parts) else values
    return (values.mT if _is_batch(parts) else values if values.dim() > 2 else values.unsqueeze(-1)).double().cpu()


def model_rows(features: Tensor, parts: Parts) -> Tensor:
    """On the model's device. In the long layout each is repeated for each output, whose number is its last column."""
    return (long_rows(features, parts.recipe["num_outputs"]) if is_long(parts) else features).to(parts.like.device)


def long_rows(x: Tensor, count: int) -> Tensor:
    numbers = torch.arange(count, dtype=x.dtype, device=x.device).unsqueeze(-1) + torch.zeros_like(x[:, None, :1])
    return torch.cat([x.unsqueeze(1).expand(-1, count, -1), numbers], -1).flatten(0, 1)


def is_long(parts: Parts) -> bool:
    return bool(parts.recipe.get("is_long"))


def each_output(covariance: Tensor, num_rows: int) -> Tensor:
    """``T x n x n``, from a frozen model's joint covariance."""
    if covariance.dim() > 2:
        return covariance
    return covariance.unflatten(1, (num_rows, -1)).unflatten(0, (num_rows, -1)).diagonal(dim1=1, dim2=3).movedim(-1, 0)


def condition(frozen: Frozen, parts: Parts, x: Tensor, y: Tensor, noise: Tensor) -> None:
    """On the targets ``y``, ``n x T``, with the variances ``noise``, ``K x n x T``."""
    x, y, noise = (part.to(parts.like.device) for part in (x, y, noise))
    if is_long(parts):
        known = ~y.isnan()
        x, y, noise = model_rows(x, parts)[known.flatten()], y[known].unsqueeze(-1), noise[:, known].unsqueeze(-1)
    elif _is_batch(parts):
        y, noise = y.mT.unsqueeze(-1), noise.mT.unsqueeze(-1)
    frozen.condition((x,), y, noise.diag_embed())


def _is_batch(parts: Parts) -> bool:
    return isinstance(parts.model, ExactGP) and parts.model.train_targets.dim() > 1


def observations_of(likelihood: Likelihood, latent: Moments) -> ObservationModel:
    if type(likelihood) is BernoulliLikelihood and latent.mean.size(-1) > 1:  # GPyTorch has no likelihood for this
        return OneAgainstRest(likelihood, latent)
    return observation_model(likelihood, latent)


def with_noise(latent: Moments, noise: Tensor) -> ObservationModel:
    """Gaussian observations with these variances: ``n x T``, or ``K x n x T``."""
    if noise.dim() > 2:
        return DrawnNoise([with_noise(latent, each) for each in noise])
    return Gaussian(None, latent, noise=noise.squeeze(-1))


class WeightedLikelihood(Likelihood):
    """``likelihood`` to the power of each row's weight, for GPyTorch's ELBO. Its targets are a batch of ``Rows``."""

    def __init__(self, likelihood: Likelihood) -> None:
        super().__init__()
        self.likelihood = likelihood

    def expected_log_prob(self, batch: Rows, output: Tensor | MultivariateNormal) -> Tensor:  # type: ignore[override]
        """For the output of a GP, or of a network, which has no variance."""
        is_exact = isinstance(output, Tensor)
        moments = (output, torch.zeros_like(output)) if is_exact else (output.mean, output.variance)  # type: ignore[union-attr]
        latent = Moments(*(part.reshape(1, batch.size, -1) for part in moments))  # type: ignore[union-attr]
        latent = latent if batch.offset is None else latent._replace(mean=latent.mean + batch.offset.unsqueeze(-1))
        model = observations_of(self.likelihood, latent) if batch.noise is None else with_noise(latent, batch.noise)
        y = batch.y if batch.num_classes else batch.y.squeeze(1)
        getattr(output, "safe_readers", []).append(self)  # tells DKLBN that it need not warn of a square batch
        return batch.weight * (model.log_likelihood(latent.mean, y) if is_exact else model.expected_log_prob(y))[0]

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.likelihood.forward(function_samples, *args, **kwargs)
