"""Calibrates the uncertainty of a model that is no Bayesian posterior, such as a tempered or an early-stopped one.

A correction has a prior that is centred on no change. Its posterior mean is used, given the model's errors:

- errors on validation rows make the likelihood;
- errors on training rows are a lower bound, so they only rule out variances that are too small for them.

Squared errors on n rows to which p quantities were fitted count 1 + p / n times, in the manner of Akaike's final
prediction error. So the fewer the rows, the wider the intervals.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.nn.functional import one_hot

from ..linalg.moments import Moments
from .outputs import Outputs, observations_of
from .rows import MIN_NOISE, Rows

MAX_CALIBRATION_ROWS = 512
PRIOR_STDDEV = 0.5  # of the logarithm of a factor
FITTED_TO_VALIDATION = 4  # the KL weight, the step, the spread and the noise
FITTED_TO_TRAINING = 50  # a rough figure for the degrees of freedom of a network that has stopped early
TOLERANCE = 0.003  # nats per row: less is no progress
LOG_FACTORS = torch.linspace(-2.4, 1.6, 21, dtype=torch.float64, device="cpu")
LOG_SPREADS = torch.linspace(-1, 1, 9, dtype=torch.float64, device="cpu").unsqueeze(-1)
NOISES = torch.logspace(math.log10(MIN_NOISE), 0.3, 127, dtype=torch.float64, device="cpu")  # equally likely


class Correction(NamedTuple):
    """A change to a model's latent moments.

    :param inverse_temperature: For classes, a factor on the means.
    :param spread: For regression, a factor on each target's standard deviation.
    :param noise: For regression, a variance that is added for each target.
    :param smoothing: The share of the variance between the draws that is moved into each draw. The mixture keeps its
        mean and its variance, and has no gaps where the draws are narrow and far apart.
    :param tilt: For counts, the number of its standard deviations by which the latent mean is lowered.
    """

    inverse_temperature: float = 1.0
    spread: Tensor | float = 1.0
    noise: Tensor | float = 0.0
    smoothing: float = 0.0
    tilt: float = 0.0

    def apply(self, latent: Moments) -> Moments:
        centre = latent.mean.mean(0)
        variance = latent.variance + self.smoothing * (latent.mean - centre).square().mean(0)
        mean = centre + self.spread * (1 - self.smoothing) ** 0.5 * (latent.mean - centre)
        mean = mean - self.tilt * (variance + 1e-30).sqrt() if self.tilt else mean
        return Moments(self.inverse_temperature * mean, self.spread**2 * variance + self.noise)


class ValidationResult(NamedTuple):
    """The validation losses of a model, and the posterior of its corrections.

    :param losses: The weighted negative log likelihood of each row, under the most probable correction.
    :param log_posterior: Of the corrections, up to a constant: over ``LOG_FACTORS``, or ``T x LOG_SPREADS x NOISES``.
    """

    losses: Tensor
    log_posterior: Tensor

    @property
    def loss(self) -> float:
        return self.losses.mean().item()

    def beats(self, other: "ValidationResult", price: float = 0.0) -> bool:
        """Whether the mean gain exceeds its standard error plus ``TOLERANCE``, and the total gain ``price`` nats."""
        gains = other.losses - self.losses
        is_clear = len(gains) > 1 and bool(gains.mean() > TOLERANCE + gains.std() / len(gains) ** 0.5)
        return is_clear and bool(gains.sum() > price)


def validate(outputs: Outputs, rows: Rows, likelihood: Likelihood, doubt: float | None = None) -> ValidationResult:
    """Score each correction on validation rows. A regression's mixture is taken as one Normal here.

    :param doubt: For labels that were left out one observation at a time, so that the weights are counts: the chance
        that one would have been that of the likeliest other class.
    """
    latent, rows = outputs.latent, rows.to(torch.device("cpu"), torch.float64)
    weight = rows.weight / rows.weight.mean()
    if rows.num_classes:
        each = (Correction(factor).apply(latent) for factor in LOG_FACTORS.exp().tolist())
        mixed = (observations_of(likelihood, moments).approximate_log_probs().logsumexp(0) for moments in each)
        logs = torch.stack(list(mixed)) - math.log(len(latent.mean))
        is_own = one_hot(rows.y, rows.num_classes if rows.y.dim() == 1 else 2).bool()
        log_probs = torch.lerp(logs[:, is_own], logs.masked_fill(is_own, -math.inf).amax(-1).flatten(1), doubt or 0.0)
        log_probs = log_probs.view(len(logs), rows.size, -1).sum(-1)  # over several labels
        if doubt is not None:
            return _result(log_probs * rows.weight, _log_prior(LOG_FACTORS), torch.ones_like(weight))
        return _result(log_probs * weight, _log_prior(LOG_FACTORS), weight)
    results = [
        _result(-0.5 * (error / variance + (2 * math.pi * variance).log()) * weight, _log_prior(LOG_SPREADS), weight)
        for error, variance in _errors(outputs, rows, FITTED_TO_VALIDATION / rows.size)
    ]
    losses, log_posteriors = map(torch.stack, zip(*results, strict=True))
    return ValidationResult(losses.sum(0), log_posteriors)


def calibrate_classes(validation: ValidationResult | None) -> Correction:
    """The correction of a classifier, from validation rows alone, since it may make no error on its training rows."""
    if validation is None:
        return Correction()
    return Correction(inverse_temperature=(validation.log_posterior.softmax(0) @ LOG_FACTORS).exp().item())


def calibrate_regression(
    validation: ValidationResult | None, outputs: Outputs, rows: Rows, num_rows: int, may_narrow: bool = True
) -> Correction:
    """The correction of a regressor with these outputs at ``rows``, a sample of its ``num_rows`` training rows.

    :param may_narrow: False for a tempered GP, whose spread is less than Bayes' rule gives already.
    """
    spreads, noises, rows = [], [], rows.to(torch.device("cpu"), torch.float64)
    for target, (error, variance) in enumerate(_errors(outputs, rows, FITTED_TO_TRAINING / num_rows)):
        log_posterior = _log_prior(LOG_SPREADS) if validation is None else validation.log_posterior[target]
        excess = (error / variance).mean(-1).where((LOG_SPREADS >= 0) | may_narrow, math.inf)
        is_possible = excess <= excess.min().clamp_min(1)
        posterior = log_posterior.where(is_possible, -math.inf).flatten().softmax(0).view_as(is_possible)
        spreads.append((posterior * (2 * LOG_SPREADS).exp()).sum().sqrt())
        noises.append((posterior * NOISES).sum())
    smoothing = (4 / (3 * len(outputs.mean))) ** 0.4 if len(outputs.mean) > 1 else 0.0  # Silverman's rule for K draws
    return Correction(spread=torch.stack(spreads), noise=torch.stack(noises), smoothing=smoothing)


def _log_prior(log_factors: Tensor) -> Tensor:
    return -0.5 * (log_factors / PRIOR_STDDEV).square()


def _errors(outputs: Outputs, rows: Rows, optimism: float) -> Iterator[tuple[Tensor, Tensor]]:
    """For each target, the ``n`` squared errors, and their ``spreads x noises x n`` corrected variances."""
    mean, variance = outputs.latent.pooled()
    known = outputs.noise.mean(0) if rows.noise is None else rows.noise
    for error, own, given in zip((rows.y - mean).mT, variance.mT, known.mT, strict=True):
        yield (
            (1 + optimism) * error.square(),
            (2 * LOG_SPREADS).exp().unsqueeze(-1) * own + given + NOISES.unsqueeze(-1),
        )


def _result(log_probs: Tensor, log_prior: Tensor, weight: Tensor) -> ValidationResult:
    """Uneven weights count as fewer rows: Kish's effective sample size."""
    log_posterior = log_probs.sum(-1) / weight.square().mean() + log_prior
    losses = -(log_probs + log_prior.unsqueeze(-1) / len(weight)).flatten(0, -2)
    return ValidationResult(losses[log_posterior.argmax()], log_posterior)
