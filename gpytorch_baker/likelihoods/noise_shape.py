"""A learned shape for the errors of a regression: skewed, heavy-tailed or bimodal."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..linalg.moments import Moments, symmetric_root
from .observations import ObservationModel
from .quadrature import normal_mixture_quantile

MAX_LOCAL = 3  # components in units of the predicted deviation
LOCAL_ROWS, WIDE_ROWS = 0.3, 0.25  # the prior of each such component, and of the last, as a number of rows
WIDE_VARIANCE = 4.0  # the last one's in that prior, over the errors' mean square
FITTED = 30  # errors on n rows that the kernel was fitted to count 1 + FITTED / n times
NUM_ITERATIONS = 60
SCALE_START, LOCATION_START = (0.3, 1.5, 6.0), (0.1, 0.5, 2.0)  # the first variances, at equal and at spread means


class NoiseShape(NamedTuple):
    r"""The distribution of a prediction's error: a mixture of Normals, for each of ``T`` targets.

    .. math:: y - \mu(x) \sim \sum_{j < C} p_j \, N\big(m_j s(x), v_j s(x)^2\big) + p_C \, N(m_C, v_C)

    :math:`s^2` is the predicted variance, of the latent function and the noise together. The last component does not
    depend on it, so a noise that was learned too small in places costs little more than a constant one. Where the
    latent function is more uncertain than at any row that the shape was learned from, the excess stays Gaussian.

    :param weights: :math:`p`, ``T x C``, like the ``means`` :math:`m` and the ``variances`` :math:`v`.
    :param max_ratio: The largest ratio of latent variance to noise at those rows, ``T``.

    >>> from gpytorch_baker import Prediction, predict
    >>> errors, ones = torch.empty(2000, 1).exponential_() - 1, torch.ones(2000, 1)
    >>> shape = NoiseShape.of(errors, 0 * ones, ones)
    >>> plain = predict(torch.nn.Identity(), torch.zeros(1, 1), noise=1.0)
    >>> Prediction(shape.apply(plain.observations)).quantile(0.5).round(decimals=1)
    tensor([-0.3000])
    """

    weights: Tensor
    means: Tensor
    variances: Tensor
    max_ratio: Tensor

    @classmethod
    def of(cls, errors: Tensor, variance: Tensor, noise: Tensor, weights: Tensor | None = None) -> "NoiseShape":
        """Learn it from rows that were each predicted without their own target.

        Up to three components are fitted by EM, and the BIC chooses among those mixtures and the plain Normal. A
        mixture is then tilted, so that its mean over the rows is that of the errors.

        :param errors: The targets minus their predicted means, ``n x T``.
        :param variance: The predicted latent variances, ``n x T``, like the ``noise``.
        :param weights: Of the rows, ``n``. Only their ratios count.
        """
        if errors.dim() != 2 or not errors.shape == variance.shape == noise.shape or not (noise > 0).all():
            raise ValueError("errors, variance and noise must each be n x T, and the noise positive.")
        error, variance, noise = (part.detach().double().cpu() for part in (errors, variance.clamp_min(0), noise))
        weight = np.ones(len(error)) if weights is None else weights.double().numpy(force=True)
        weight = weight * weight.sum() / np.square(weight).sum()  # Kish's effective number of rows
        each = (
            _best(e, s, weight) for e, s in zip(error.mT.numpy(), (variance + noise).sqrt().mT.numpy(), strict=True)
        )
        weights, means, variances = torch.from_numpy(np.stack(list(each), 1))
        return cls(weights, means, variances, (variance / noise).amax(0))

    @property
    def is_centred(self) -> bool:
        """Whether :meth:`shift` is 0."""
        return not self.means.any()

    def components(self, variance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Their means and variances, ``... x T x C``, for latent and noise variances ``... x T``."""
        shaped = torch.minimum(variance, self.max_ratio.to(noise) * noise)
        is_local = torch.arange(self.weights.size(-1), device=noise.device) < MAX_LOCAL
        squares = torch.where(is_local, (shaped + noise).unsqueeze(-1), 1.0)
        excess = (variance - shaped).unsqueeze(-1)
        return self.means.to(noise) * squares.sqrt(), self.variances.to(noise) * squares + excess

    def shift(self, variance: Tensor, noise: Tensor) -> Tensor:
        """The mean of the error."""
        return (self.weights.to(noise) * self.components(variance, noise)[0]).sum(-1)

    def apply(self, gaussian: Any) -> "ShapedNoise":
        """The observations of a prediction with Gaussian noise, in this shape. The latent mean gains the shift."""
        (mean, variance, _), noise = gaussian.latent, gaussian.noise.diagonal(dim1=-1, dim2=-2)
        return ShapedNoise(self, Moments(mean + self.shift(variance, noise), variance), noise)


class ShapedNoise(ObservationModel):
    """Observations around the latent mean, whose errors have a :class:`NoiseShape` and a mean of zero.

    :param noise: The variances of the Gaussian noise that the shape replaces: ``K x ... x n x T``, or less.
    :param correlation: That of a Gaussian copula between the errors of the targets, ``T x T``. Default: none.
    """

    export_obstacle = None

    def __init__(self, shape: NoiseShape, latent: Moments, noise: Tensor, correlation: Tensor | None = None) -> None:
        self.correlation = correlation
        self.shape, self.latent, self.noise = shape, latent, noise.expand_as(latent.mean)
        (means, self.variances), self.weights = shape.components(latent.variance, self.noise), shape.weights.to(noise)
        self.offsets = means - (self.weights * means).sum(-1, keepdim=True)

    def log_prob(self, y: Tensor) -> Tensor:
        errors = (self.as_outputs("y", y) - self.latent.mean).unsqueeze(-1) - self.offsets
        each = self.weights.log() - (errors.square() / self.variances + (2 * math.pi * self.variances).log()) / 2
        if self.correlation is None:
            return each.logsumexp(-1).sum(-1)
        below, above = (
            (self.weights * torch.special.ndtr(s * errors / self.variances.sqrt())).sum(-1) for s in (1, -1)
        )
        scores = torch.special.ndtri(below.minimum(above).clamp_min(1e-300)) * (above - below).sign()
        coupling = ((scores @ torch.linalg.inv(self.correlation) - scores) * scores).sum(-1) + self.correlation.logdet()
        return each.logsumexp(-1).sum(-1) - coupling / 2

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.latent.mean, (self.weights * (self.variances + self.offsets * self.offsets)).sum(-1)

    def log_probs(self) -> Tensor:
        raise ValueError("A regression has no classes. Use mean, observed_variance or interval.")

    def quantile(self, probability: float) -> Tensor:
        parts = self.latent.mean.unsqueeze(-1) + self.offsets, self.variances, self.weights.expand_as(self.variances)
        means, variances, weights = (part.movedim(-1, 0).flatten(0, 1) for part in parts)
        return normal_mixture_quantile(means, variances, probability, weights / len(self.latent.mean))

    def sample(self, f: Tensor) -> Tensor:
        """A Gaussian error, with that of ``f`` in it, is moved to the same quantile of the shape."""
        (mean, variance, _), white = self.latent, torch.randn_like(f)
        white = white if self.correlation is None else white @ symmetric_root(self.correlation)
        score = (f - mean + self.noise.sqrt() * white) / (variance + self.noise).sqrt()
        sign = -score.sign().unsqueeze(-1)  # the lower tail of the CDF is the accurate one
        parts = torch.broadcast_tensors(sign * self.offsets, self.variances, self.weights)
        means, variances, weights = (part.movedim(-1, 0) for part in parts)
        found = normal_mixture_quantile(means, variances, torch.special.ndtr(-score.abs()), weights)
        return (mean + sign[..., 0] * found).squeeze(-1)

    def under(self, draws: Tensor) -> ObservationModel:
        latent = Moments(self.latent.mean[draws], self.latent.variance[draws])
        return ShapedNoise(self.shape, latent, self.noise[draws], self.correlation)


def _best(error: np.ndarray, stddev: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """One target's weights, means and variances, ``3 x C``. Components that are not used have no weight."""
    count, size = weight.sum(), max(np.average(np.square(error), weights=weight) ** 0.5, stddev.min())

    def scales(mixture: np.ndarray) -> np.ndarray:
        return np.vstack([np.tile(stddev, (mixture.shape[1] - 1, 1)), np.full_like(stddev, size)])

    def score(mixture: np.ndarray) -> float:
        num_parameters = 0 if mixture is plain else mixture.size - 1
        return (
            weight @ _posterior(mixture, error / scales(mixture), scales(mixture))[0]
            - num_parameters * math.log1p(count) / 2
        )

    share = WIDE_ROWS / (count + 1)
    plain = np.array([[1 - share, share], [0, 0], [1, WIDE_VARIANCE]])
    fitted = (_fitted(start, error, scales(start), weight) for start in _starts(error / stddev))
    best = max([plain, *fitted], key=score)
    if best is not plain:
        (weights, means, variances), units = best, scales(best)
        variances *= 1 + FITTED / (count + 1)
        typical, tilts = units @ weight / count, variances * (np.square(units) @ weight)
        means += (error @ weight / count - weights @ (means * typical)) * tilts / (weights @ tilts) / typical
    unused = np.tile([[0.0], [0.0], [1.0]], MAX_LOCAL + 1 - best.shape[1])
    return np.hstack([best[:, :-1], unused, best[:, -1:] * [[1], [size], [size**2]]])


def _starts(scores: np.ndarray) -> Iterator[np.ndarray]:
    yield np.array([[0.95, 0.05], [0, 0], [1, 9]])
    for count in range(2, MAX_LOCAL + 1):
        spread = np.quantile(scores, np.linspace(0.2, 0.93, count))
        for means, variances in ((0 * spread, SCALE_START), (spread, LOCATION_START)):
            yield np.array([[*[0.95 / count] * count, 0.05], [*means, 0], [*variances[:count], 9]])


def _posterior(mixture: np.ndarray, scores: np.ndarray, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log density up to a constant, and each component's share in it."""
    weights, means, variances = mixture[..., None]
    logs = np.log(weights / np.sqrt(variances) / scales) - np.square(scores - means) / (2 * variances)
    shares = np.exp(logs - (top := logs.max(0)))
    return top + np.log(total := shares.sum(0)), shares / total


def _fitted(mixture: np.ndarray, error: np.ndarray, scales: np.ndarray, weight: np.ndarray) -> np.ndarray:
    scores, is_wide = error / scales, np.arange(len(scales)) == len(scales) - 1
    prior_rows, prior_variance = np.where(is_wide, WIDE_ROWS, LOCAL_ROWS), np.where(is_wide, WIDE_VARIANCE, 1)
    for _ in range(NUM_ITERATIONS):
        shares = _posterior(mixture, scores, scales)[1] * weight
        counts = shares.sum(1) + prior_rows
        means = (shares * scores).sum(1) / counts
        squares = (shares * np.square(scores - means[:, None])).sum(1) + prior_rows * (prior_variance + means**2)
        mixture = np.stack([counts / counts.sum(), means, squares / counts])
    return mixture
