"""Gaussian noise: learned, known, between tasks, or computed by a subclass."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import RootLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.checks import check_noise
from .._utils.host import LAZY_EVALUATION, GaussianLikelihoodBase
from .._utils.protocols import inherits
from ..linalg.moments import Moments, operator_blocks, sample_normal
from ..linalg.weight_space import noise_of
from .observations import ObservationModel, observation_model, register_observation_model
from .quadrature import normal_mixture_quantile

STOCK = (
    likelihoods.GaussianLikelihood,
    likelihoods.FixedNoiseGaussianLikelihood,
    likelihoods.MultitaskGaussianLikelihood,
)
STOCK_NOISE_MODELS = (likelihoods.noise_models.HomoskedasticNoise, likelihoods.noise_models.FixedGaussianNoise)


@register_observation_model(GaussianLikelihoodBase)
class Gaussian(ObservationModel):
    """The option ``noise`` gives known variances. They replace the likelihood's, but for a ``second_noise``."""

    def check(self) -> None:
        if "noise" in self.options:
            self.noise = self._known_noise(self.options["noise"])
        elif not isinstance(self.likelihood, likelihoods.FixedNoiseGaussianLikelihood):
            self.require_outputs(self.likelihood.num_tasks if self._is_multitask else 1)

    @classmethod
    def reads_inputs(cls, likelihood: Any) -> bool:
        methods = ("forward", "marginal", "_shaped_noise_covar", "__call__")
        noise_model = getattr(likelihood, "noise_covar", None)
        has_stock_noise = noise_model is None or any(
            inherits(noise_model, base, "forward") for base in STOCK_NOISE_MODELS
        )
        return not (has_stock_noise and any(inherits(likelihood, base, *methods) for base in STOCK))

    @classmethod
    def checked_values(cls, likelihood: Any, y: Tensor, name: str) -> Tensor:
        return y

    @property
    def takes_options(self) -> bool:
        is_fixed = isinstance(self.likelihood, likelihoods.FixedNoiseGaussianLikelihood)
        return is_fixed or self.reads_inputs(self.likelihood)

    @property
    def export_obstacle(self) -> str | None:
        is_computed = "noise" not in self.options and self.reads_inputs(self.likelihood)
        return f"The noise of a {type(self.likelihood).__name__}" if is_computed else None

    @property
    def _is_multitask(self) -> bool:
        return isinstance(self.likelihood, likelihoods.MultitaskGaussianLikelihood)

    @functools.cached_property
    def noise(self) -> Tensor:
        """The covariance of the noise in each row, ``... x n x T x T``, with 1 for ``n`` if the rows share it."""
        likelihood, mean = self.likelihood, self.latent.mean
        if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
            raise ValueError("A fixed-noise likelihood does not know the noise at new points. Pass noise=.")
        if not self.reads_inputs(likelihood):
            if not self._is_multitask:
                return likelihood.noise_covar.noise[..., None, None]
            zeros = torch.zeros(1, mean.size(-1), dtype=mean.dtype, device=mean.device)
            return noise_covariance(likelihood, zeros, ()).to_dense().unsqueeze(-3)
        noise = noise_covariance(likelihood, mean[0] if self._is_multitask else mean[0].squeeze(-1), self.inputs)
        return operator_blocks(noise, mean.size(-1))

    def _known_noise(self, noise: Tensor | float) -> Tensor:
        mean = self.latent.mean
        shape = mean.shape[1:]
        noise = check_noise(torch.as_tensor(noise, dtype=mean.dtype, device=mean.device))
        try:
            noise = noise.expand(shape) if shape[-1] > 1 else noise.expand(shape[:-1]).unsqueeze(-1)
        except RuntimeError as error:
            expected = tuple(shape if shape[-1] > 1 else shape[:-1])
            raise ValueError(
                f"noise must be a number or have shape {expected}, but got {tuple(noise.shape)}."
            ) from error
        if getattr(self.likelihood, "second_noise_covar", None) is not None:
            noise = noise + self.likelihood.second_noise.unsqueeze(-1)
        return noise.diag_embed()

    def log_likelihood(self, f: Tensor, y: Tensor) -> Tensor:
        if self.likelihood is not None and self.takes_options and not self._is_multitask:  # its forward decides
            return super().log_likelihood(f, y)
        return _log_density(self.as_outputs("target", y) - f, self.noise)

    def expected_log_prob(self, y: Tensor) -> Tensor:
        trace = (torch.linalg.inv(self.noise) * self._latent_covariance()).sum((-1, -2))
        return _log_density(self.as_outputs("target", y) - self.latent.mean, self.noise) - trace / 2

    def log_prob(self, y: Tensor) -> Tensor:
        return _log_density(self.as_outputs("y", y) - self.latent.mean, self._latent_covariance() + self.noise)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.latent.mean, self.latent.variance + self.noise.diagonal(dim1=-1, dim2=-2)

    def log_probs(self) -> Tensor:
        raise ValueError("A Gaussian likelihood has no classes. Use mean, observed_variance or interval.")

    def quantile(self, probability: float) -> Tensor:
        return normal_mixture_quantile(*self.moments(), probability)

    def sample(self, f: Tensor) -> Tensor:
        return sample_normal(f, self.noise).squeeze(-1)

    def _latent_covariance(self) -> Tensor:
        return self.latent.variance.diag_embed() if self.latent.covariance is None else self.latent.covariance


class DrawnNoise(Gaussian):
    """Gaussian noise that is part of the draw, from the observation model of each draw's likelihood."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts, self.latent = parts, parts[0].latent

    @property
    def export_obstacle(self) -> str | None:
        return self.parts[0].export_obstacle

    @functools.cached_property
    def noise(self) -> Tensor:
        """``K x ... x n x T x T``"""
        return torch.stack([part.noise.expand(*self.latent.mean.shape[1:], -1) for part in self.parts])

    def under(self, draws: Tensor) -> ObservationModel:
        chosen = DrawnNoise(self.parts)
        chosen.noise = self.noise[draws]
        return chosen


def noise_covariance(likelihood: Any, like: Tensor, inputs: Sequence[Tensor]) -> LinearOperator:
    """What a Gaussian likelihood adds to the covariance of latent values shaped as ``like``, at ``inputs``."""
    is_multitask = isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood)
    # A zero of this type cannot absorb the noise, which therefore stays a term of its own.
    zero = RootLinearOperator(torch.zeros_like(like.flatten(-1 - is_multitask)).unsqueeze(-1))
    latent = (MultitaskMultivariateNormal if is_multitask else MultivariateNormal)(like, zero)
    if not inputs or not Gaussian.reads_inputs(likelihood):
        return noise_of(likelihood(latent).lazy_covariance_matrix)
    with LAZY_EVALUATION:  # the noise may come from another GP
        try:  # GPyTorch passes the inputs as one list in ExactGP, and one by one from its objectives
            observed = likelihood(latent, list(inputs))
        except (TypeError, AttributeError):
            observed = likelihood(latent, *inputs)
    return noise_of(observed.lazy_covariance_matrix)


def known_noise(likelihood: Any) -> Tensor | None:
    """The variances that a Gaussian likelihood holds for its training rows, ``... x n``."""
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        return likelihood.noise_covar.noise
    return getattr(likelihood, "known_noise", None)


def row_noise(likelihood: Any, inputs: Sequence[Tensor], shape: Sequence[int], known: Tensor | None) -> Tensor:
    """The noise variance of one observation at each of some rows, with several outputs as a batch.

    :param shape: Of the result, ``... x m``.
    :param known: The :func:`known_noise` of these rows.
    """
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
        zeros = inputs[0].new_zeros(1, 1, likelihood.num_tasks)
        shared: Any = observation_model(likelihood, Moments(zeros, zeros))
        return shared.noise[0].diagonal().unsqueeze(-1).expand(shape)
    if isinstance(likelihood, likelihoods.DirichletClassificationLikelihood):  # whose observations are classes
        return (known + likelihood.second_noise).expand(shape)
    zeros, options = inputs[0].new_zeros(1, *shape, 1), {} if known is None else {"noise": known}
    observations: Any = observation_model(likelihood, Moments(zeros, zeros), inputs, **options)
    return observations.noise[..., 0, 0].expand(shape)


def fixed_noise(noise: Tensor) -> likelihoods.FixedNoiseGaussianLikelihood:
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(torch.ones_like(noise))
    likelihood.noise_covar.noise = noise.detach()  # the constructor would round small values up
    return likelihood


def power_term(noise: Tensor, weight: Tensor) -> Tensor:
    r""":math:`\log N(y \mid f, s)^w - \log N(y \mid f, s / w)`, which does not depend on :math:`y - f`."""
    return 0.5 * ((1 - weight) * (2 * math.pi * noise).log() - weight.log())


def _log_density(residual: Tensor, covariance: Tensor) -> Tensor:
    if residual.size(-1) == 1:
        white, log_scale = residual * covariance[..., 0].rsqrt(), covariance[..., 0].log() / 2
    else:
        factor = psd_safe_cholesky(covariance)
        white = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False).squeeze(-1)
        log_scale = factor.diagonal(dim1=-1, dim2=-2).log()
    return -(0.5 * white.square() + log_scale + 0.5 * math.log(2 * math.pi)).sum(-1)
