"""The estimators' likelihoods, and how they read the latent values of a model."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from torch import Tensor

from ..bridge.bridge import at_medians
from ..draws import held_copy
from ..likelihoods import HeteroskedasticLikelihood, ObservationModel, SoftmaxLikelihood, observation_model
from ..likelihoods.classes import OneAgainstRest
from ..likelihoods.gaussian import DrawnNoise, Gaussian
from ..linalg.moments import Moments
from ..prediction import Frozen, Prediction
from .rows import MIN_NOISE, Rows


def likelihood_for(rows: Rows, noise: float, is_batched: bool = False) -> tuple[Likelihood, int]:
    """The likelihood for these targets, and the number of latent functions that it takes.

    :param noise: Where a regression's noise variance starts. It is learned as a logarithm.
    :param is_batched: Treat several targets as a batch, rather than as tasks.
    """
    if rows.num_classes:
        return SoftmaxLikelihood(num_classes=rows.num_classes, mixing_weights=False), rows.num_classes
    count, constraint = rows.y.size(-1), GreaterThan(MIN_NOISE, torch.exp, torch.log, initial_value=noise)
    if count == 1 or is_batched:
        return GaussianLikelihood(noise_constraint=constraint, batch_shape=batch_of(count)), count
    return MultitaskGaussianLikelihood(count, noise_constraint=constraint, has_global_noise=False), count


def batch_of(count: int) -> torch.Size:
    return torch.Size([count] if count > 1 else [])


def observations_of(likelihood: Likelihood | None, latent: Moments, noise: Tensor | None = None) -> ObservationModel:
    """The observation model of latent values ``K x n x T``.

    :param noise: Variances in the place of the likelihood's: ``n x T``, or ``K x n x T``.
    """
    if noise is not None and noise.dim() > 2:
        return DrawnNoise([observations_of(None, latent, each) for each in noise])
    if noise is not None:
        return Gaussian(None, latent, noise=noise.squeeze(-1))
    if isinstance(likelihood, BernoulliLikelihood) and latent.mean.size(-1) > 1:  # GPyTorch has no likelihood for this
        return OneAgainstRest(likelihood, latent)
    return observation_model(likelihood, latent)


def outputs_last(prediction: Prediction) -> Moments:
    """The latent moments as ``K x n x T``, in float64 on the CPU, also if the model has its outputs as a batch."""
    return Moments(*map(_outputs_last, prediction.latent[:2]))


def has_batch_of_outputs(frozen: Frozen, x: Tensor) -> bool:
    """Whether the model's moments are ``T x n x 1``, and not ``n x T``."""
    return frozen.predict(x[:1]).latent.mean.dim() > 3


def noise_of(prediction: Prediction) -> Tensor:
    """The variances of a Gaussian noise, laid out as by :func:`outputs_last`."""
    observations: Any = prediction.observations
    return _outputs_last(observations.noise[..., 0].expand_as(prediction.latent.mean))


def median_noise(likelihood: HeteroskedasticLikelihood, x: Tensor) -> Tensor:
    """Its variances at the medians of its random weights, ``batch_shape x n``."""
    likelihood = held_copy(likelihood)
    with at_medians(likelihood):
        return likelihood.noise_at(x)


def _outputs_last(values: Tensor) -> Tensor:
    return (values.squeeze(-1).mT if values.dim() > 3 else values).double().cpu()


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
        model, y = (
            observations_of(self.likelihood, latent, batch.noise),
            batch.y if batch.num_classes else batch.y.squeeze(1),
        )
        getattr(output, "safe_readers", []).append(self)  # tells DKLBN that it need not warn of a square batch
        return batch.weight * (model.log_likelihood(latent.mean, y) if is_exact else model.expected_log_prob(y))[0]

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.likelihood.forward(function_samples, *args, **kwargs)
