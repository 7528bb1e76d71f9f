"""What each kind of likelihood makes of the latent moments. Tensors here are ``K x ... x n x T``."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gpytorch import likelihoods
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor, nn

from .._checks import check_tensor
from .._data import full_precision
from .._host import GaussianLikelihoodBase, OneDimensionalLikelihood, is_traced
from ..likelihoods import label_log_probs, softmax_logits, task_noise
from .posteriors import Moments

NUM_SOFTMAX_SAMPLES = 512
INPUT_FREE_LIKELIHOODS = (
    likelihoods.GaussianLikelihood,
    likelihoods.FixedNoiseGaussianLikelihood,
    likelihoods.MultitaskGaussianLikelihood,
)
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(128)


class Observations:
    """Each method raises ``self.reason`` unless a subclass can answer it."""

    def __init__(self, latent: Moments, reason: str) -> None:
        self.latent = latent
        self.reason = reason

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of an observation under each draw."""
        raise ValueError(self.reason)

    def log_probs(self) -> Tensor:
        """The log probability of each class under each draw: ``K x ... x n x C``."""
        raise ValueError(self.reason)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density of each row of ``y`` under each draw: ``K x ... x n``."""
        raise ValueError(self.reason)

    def _as_outputs(self, y: Tensor) -> Tensor:
        shape = self.latent.mean.shape[1:]
        _check_shape(y, shape if shape[-1] > 1 else shape[:-1], 2 if shape[-1] > 1 else 1)
        return (y if shape[-1] > 1 else y.unsqueeze(-1)).to(self.latent.mean)


def _check_shape(y: Tensor, shape: torch.Size, num_event_dims: int) -> None:
    if y.shape not in (shape, shape[-num_event_dims:]):
        raise ValueError(f"y must have shape {tuple(shape)}, one target per test point, but got {tuple(y.shape)}.")


class Gaussian(Observations):
    """:param noise: The covariance of the noise, ``... x n x T x T``."""

    def __init__(self, latent: Moments, noise: Tensor) -> None:
        super().__init__(latent, "A Gaussian likelihood has no classes. Use mean, observed_variance or interval.")
        self.noise = noise

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.latent.mean, self.latent.variance + self.noise.diagonal(dim1=-1, dim2=-2)

    def log_prob(self, y: Tensor) -> Tensor:
        mean, variance, covariance = self.latent
        covariance = (variance.diag_embed() if covariance is None else covariance) + self.noise
        factor = psd_safe_cholesky(covariance)
        white = torch.linalg.solve_triangular(factor, (self._as_outputs(y) - mean).unsqueeze(-1), upper=False)
        log_scale = factor.diagonal(dim1=-1, dim2=-2).log()
        return -(0.5 * white.squeeze(-1).square() + log_scale + 0.5 * math.log(2 * math.pi)).sum(-1)


class Classes(Observations):
    def __init__(self, latent: Moments) -> None:
        super().__init__(latent, "Class labels have no variance or interval. Use probs, or observed=False.")
        self._log_probs: Tensor | None = None

    def _integrate(self) -> Tensor:
        raise NotImplementedError

    def log_probs(self) -> Tensor:
        if self._log_probs is None:
            self._log_probs = self._integrate()
        return self._log_probs

    def log_prob(self, y: Tensor) -> Tensor:
        log_probs = self.log_probs()
        _check_shape(y, log_probs.shape[1:-1], 1)
        return label_log_probs(log_probs, y, "y")


class Probit(Classes):
    def _integrate(self) -> Tensor:
        score = self.latent.mean / (1 + self.latent.variance).sqrt()
        return torch.special.log_ndtr(torch.cat([-score, score], -1))

    def moments(self) -> tuple[Tensor, Tensor]:
        zero, one = self.log_probs().exp().split(1, -1)
        return one, zero * one


class OneAgainstRest(Classes):
    """A probit GP for each class, whose probabilities are scaled to sum to 1."""

    def _integrate(self) -> Tensor:
        return torch.special.log_ndtr(self.latent.mean / (1 + self.latent.variance).sqrt()).log_softmax(-1)


class Softmax(Classes):
    """Integrates with one set of quasi-random points for all rows, so that a row does not depend on the others."""

    is_network = False  # whether the variances are known to be 0, where they cannot be read

    def __init__(self, latent: Moments, likelihood: likelihoods.SoftmaxLikelihood) -> None:
        super().__init__(latent)
        self.likelihood = likelihood
        self._logits(latent.mean[:0])

    def _logits(self, f: Tensor) -> Tensor:
        return softmax_logits(self.likelihood, f)

    def _by_row(self) -> Moments:
        return self.latent

    @full_precision()
    def _integrate(self) -> Tensor:
        mean, variance, covariance = self._by_row()
        if self.is_network or not (is_traced(variance) or variance.any()):  # a plain network
            return self._logits(mean).log_softmax(-1)
        engine = torch.quasirandom.SobolEngine(mean.size(-1), scramble=True, seed=0)
        half = torch.special.ndtri(engine.draw(NUM_SOFTMAX_SAMPLES // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
        points = torch.cat([half, -half]).to(mean)
        roots = variance.sqrt() if covariance is None else psd_safe_cholesky(covariance)
        pieces = []
        for centre, root in _row_chunks(mean, roots):
            f = centre.unsqueeze(-2) + (points * root.unsqueeze(-2) if covariance is None else points @ root.mT)
            pieces.append(self._logits(f).log_softmax(-1).logsumexp(-2) - math.log(len(points)))
        return torch.cat(pieces).unflatten(0, mean.shape[:-1])


class Dirichlet(Softmax):
    """A batch of GPs, one for each class, whose latent values are the logits (Milios et al., 2018)."""

    def _logits(self, f: Tensor) -> Tensor:
        return f

    def _by_row(self) -> Moments:
        mean, variance, _ = self.latent
        num_classes = self.likelihood.num_classes
        if mean.dim() < 4 or mean.size(-3) != num_classes:
            raise ValueError(f"A Dirichlet likelihood needs a model with batch shape [{num_classes}], a GP per class.")
        return Moments(mean.squeeze(-1).mT, variance.squeeze(-1).mT)


def _row_chunks(mean: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    last = mean.dim() - 2
    if is_traced(mean):  # a graph cannot loop over the rows, so each draw is a chunk
        return ((mean[k].flatten(0, last - 1), other[k].flatten(0, last - 1)) for k in range(len(mean)))
    return zip(mean.flatten(0, last).split(256), other.flatten(0, last).split(256), strict=True)


class Quadrature(Observations):
    """Any likelihood of one latent value, by quadrature."""

    def __init__(self, latent: Moments, likelihood: OneDimensionalLikelihood) -> None:
        name = type(likelihood).__name__
        super().__init__(latent, f"With a {name} use log_prob, observed_variance, or interval(observed=False).")
        self.likelihood = likelihood

    def _conditionals(self) -> Iterator[tuple[float, torch.distributions.Distribution]]:
        mean, stddev = self.latent.mean.squeeze(-1), self.latent.variance.sqrt().squeeze(-1)
        for node, weight in zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True):
            if weight > 1e-16:
                yield weight, self.likelihood.forward(mean + node * stddev)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean = sum(weight * given.mean for weight, given in self._conditionals())
        variance = sum(weight * (given.variance + (given.mean - mean) ** 2) for weight, given in self._conditionals())
        return torch.as_tensor(mean).unsqueeze(-1), torch.as_tensor(variance).unsqueeze(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        y = self._as_outputs(y).squeeze(-1).double()
        means, stddevs = self.latent.mean.squeeze(-1).double(), self.latent.variance.sqrt().squeeze(-1).double()

        def under_draw(mean: Tensor, stddev: Tensor) -> Tensor:
            return _log_normal_mean(lambda z: self.likelihood.forward(mean + stddev * z).log_prob(y), mean)

        return torch.stack(list(map(under_draw, means, stddevs))).to(self.latent.mean.dtype)


def _log_normal_mean(log_f: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """log E f(z) for a standard Normal z shaped as ``like``, where f has one peak, which may be very narrow.

    The peak is found on ever finer grids. Gauss-Legendre rules then run between the integers, and between knots that
    crowd in on the peak.
    """

    def column(values: Any) -> Tensor:
        return like.new_tensor(np.asarray(values, dtype=float)).view(-1, *[1] * like.dim())

    def safe_log_f(z: Tensor) -> Tensor:
        return log_f(z).nan_to_num(-math.inf, -math.inf, -math.inf)

    peak = torch.zeros_like(like).unsqueeze(0)
    for level in range(8):
        grid = peak + column(np.linspace(-32, 32, 17) / 8**level)
        peak = grid.gather(0, safe_log_f(grid).argmax(0, keepdim=True))
    offsets = column(2.0 ** np.arange(-16, 1))
    knots = torch.cat([column(range(-32, 33)).expand(-1, *like.shape), peak, peak - offsets, peak + offsets]).sort(0)[0]
    half_widths, terms = knots.diff(dim=0) / 2, []
    for node, weight in zip(*np.polynomial.legendre.leggauss(5), strict=True):
        z = knots[:-1] + half_widths * (1 + node)
        terms.append((safe_log_f(z) - z.square() / 2 + (weight * half_widths).log()).logsumexp(0))
    return torch.stack(terms).logsumexp(0) - 0.5 * math.log(2 * math.pi)


def observations_of(
    likelihood: nn.Module | None, latent: Moments, inputs: list[Tensor] | None, noise: Tensor | float | None
) -> Observations:
    """Pair latent moments with a likelihood, checking that the two fit."""
    if noise is not None and not (likelihood is None or isinstance(likelihood, GaussianLikelihoodBase)):
        raise ValueError(f"noise= is for Gaussian likelihoods, not for a {type(likelihood).__name__}. Leave it out.")
    if noise is not None:
        return Gaussian(latent, _known_noise(likelihood, latent, noise))
    if likelihood is None:
        return Observations(latent, "This needs a likelihood. Pass one: predict(model, x, likelihood).")
    if isinstance(likelihood, likelihoods.SoftmaxLikelihood):
        return Softmax(latent, likelihood)
    if isinstance(likelihood, likelihoods.DirichletClassificationLikelihood):
        return Dirichlet(latent, likelihood)
    if isinstance(likelihood, likelihoods.FixedNoiseGaussianLikelihood):
        return Observations(latent, "A fixed-noise likelihood does not know the noise at new points. Pass noise=.")

    num_outputs = latent.mean.size(-1)
    expected = likelihood.num_tasks if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood) else 1
    if not isinstance(likelihood, (GaussianLikelihoodBase, OneDimensionalLikelihood)):
        name = type(likelihood).__name__
        return Observations(latent, f"predict cannot integrate a {name}. Apply it to prediction.sample(n) instead.")
    if num_outputs != expected:
        raise ValueError(
            f"The model has {num_outputs} outputs, but its {type(likelihood).__name__} takes {expected}. For several "
            "outputs use a MultitaskGaussianLikelihood or a SoftmaxLikelihood of that size."
        )
    if isinstance(likelihood, GaussianLikelihoodBase):
        return Gaussian(latent, _learned_noise(likelihood, latent, inputs))
    is_probit = type(likelihood).forward is likelihoods.BernoulliLikelihood.forward
    return Probit(latent) if is_probit else Quadrature(latent, likelihood)


def _known_noise(likelihood: nn.Module | None, latent: Moments, noise: Tensor | float) -> Tensor:
    shape = latent.mean.shape[1:]
    noise = check_tensor("noise", torch.as_tensor(noise, dtype=latent.mean.dtype, device=latent.mean.device))
    if (noise < 0).any():
        raise ValueError("noise is a variance, so it cannot be negative. Square a standard deviation.")
    try:
        noise = noise.expand(shape) if shape[-1] > 1 else noise.expand(shape[:-1]).unsqueeze(-1)
    except RuntimeError as error:
        expected = tuple(shape if shape[-1] > 1 else shape[:-1])
        raise ValueError(f"noise must be a number or have shape {expected}, but got {tuple(noise.shape)}.") from error
    if getattr(likelihood, "second_noise_covar", None) is not None:
        noise = noise + likelihood.second_noise.unsqueeze(-1)  # type: ignore[union-attr, operator]
    return noise.diag_embed()


def _learned_noise(likelihood: GaussianLikelihoodBase, latent: Moments, inputs: list[Tensor] | None) -> Tensor:
    mean = latent.mean[0]
    if isinstance(likelihood, likelihoods.MultitaskGaussianLikelihood):
        return task_noise(likelihood, mean)
    if isinstance(likelihood, likelihoods.GaussianLikelihood):
        return likelihood.noise[..., None, None]
    if inputs is None:
        raise ValueError(f"The noise of a {type(likelihood).__name__} depends on the inputs. Pass them as tensors.")
    zeros = torch.zeros_like(mean.squeeze(-1))
    marginal = likelihood(MultivariateNormal(zeros, DiagLinearOperator(zeros)), inputs)
    return marginal.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)[..., None, None]
