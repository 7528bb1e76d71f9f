r"""Expectation propagation (Rasmussen and Williams, 2006, section 3.6) for any likelihood, all sites at once.

Each observation is replaced by a site, :math:`\exp(\nu f - \tau f^2 / 2)`: an observation :math:`\nu / \tau` with noise
:math:`1 / \tau`. The posterior is then that of a regression, and so is the gradient of the marginal likelihood. With
several classes, each latent function has a site of its own. Tensors are ``T x n``.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from gpytorch.likelihoods import BernoulliLikelihood, Likelihood
from torch import Tensor

from ..linalg.log_density import log_density
from ..linalg.moments import Moments
from .multinomial_probit import MultinomialProbitLikelihood, log_largest
from .observations import observation_model
from .quadrature import hermite_rule

DAMPING = 0.6
FIRST_VARIANCE, FIRST_UPDATES = 9.0, 8  # the first sites are those of rows that are independent, with this variance
CHUNK_ROWS = 8192
MIN_PRECISION = 1e-6
NUM_NODES = 16
MAX_NARROWING = 16  # of a marginal's variance in one update. The quadrature's nodes could not follow more
CAVITY_WEIGHT = 0.01  # of its density against the marginal's, where their rules share the integrand


class Sites(NamedTuple):
    r""":math:`\tau` and :math:`\nu`."""

    precision: Tensor
    shift: Tensor


class Normal(NamedTuple):
    mean: Tensor
    variance: Tensor

    def log_prob(self, f: Tensor) -> Tensor:
        return -0.5 * ((f - self.mean).square() / self.variance + (2 * math.pi * self.variance).log())

    def log_partition(self) -> Tensor:
        return 0.5 * (self.mean.square() / self.variance + self.variance.log())

    def times(self, precision: Tensor, shift: Tensor) -> "Normal":
        variance = 1 / (1 / self.variance + precision).clamp_min(1e-12)
        return Normal(variance * (self.mean / self.variance + shift), variance)


Evidence = Callable[[Normal, Normal], Tensor]


def evidence_of(likelihood: Likelihood, y: Tensor, offset: Tensor | None = None) -> Evidence:
    r""":math:`\log E \, p(y \mid f)` of each of ``n`` rows, as a function of the cavities and of the marginals.

    Without a closed form, one Gauss-Hermite rule lies on the cavity and one on the marginal, and they share the
    integrand by their densities. So a likelihood may be far narrower than the cavity, or lie far out in its tail.

    :param offset: What is added to each row's latent value before the likelihood sees it.
    """
    if offset is not None:
        plain = evidence_of(likelihood, y)
        return lambda *normals: plain(*(Normal(each.mean + offset, each.variance) for each in normals))  # type: ignore[call-arg]

    def of_probit(cavity: Normal, _: Normal) -> Tensor:
        return torch.special.log_ndtr((2 * y - 1) * cavity.mean / (1 + cavity.variance).sqrt()).squeeze(0)

    def of_classes(cavity: Normal, _: Normal) -> Tensor:
        is_own = y.unsqueeze(-1) == torch.arange(len(cavity.mean), device=y.device)
        return log_largest(cavity.mean.mT, cavity.variance.mT, is_own)

    def by_quadrature(cavity: Normal, marginal: Normal) -> Tensor:
        nodes, weights = (cavity.mean.new_tensor(part).unsqueeze(-1) for part in hermite_rule(NUM_NODES))
        with torch.no_grad():
            f = torch.cat([each.mean + each.variance.sqrt() * nodes for each in (cavity, marginal)])
            mixture = torch.logaddexp(cavity.log_prob(f) + math.log(CAVITY_WEIGHT), marginal.log_prob(f))
            log_weights = torch.cat([CAVITY_WEIGHT * weights, weights]).log() - mixture
        observations = observation_model(likelihood, Moments(*(part.unsqueeze(-1) for part in cavity)))
        return (log_weights + cavity.log_prob(f) + observations.log_likelihood(f.unsqueeze(-1), y)).logsumexp(0)

    if isinstance(likelihood, MultinomialProbitLikelihood):
        return of_classes
    return of_probit if type(likelihood) is BernoulliLikelihood else by_quadrature


@torch.no_grad()
def first_sites(
    likelihood: Likelihood, y: Tensor, weight: Tensor, num_outputs: int, offset: Tensor | None = None
) -> tuple[Sites, Tensor]:
    """Sites to start from for the ``n`` observations ``y``, and the latent values that they imply."""
    distinct, places = y.unique(return_inverse=True)
    parts = []
    for chunk in distinct.split(CHUNK_ROWS):
        zeros = chunk.new_zeros(num_outputs, len(chunk))
        prior, sites = Normal(zeros, zeros + FIRST_VARIANCE), Sites(zeros + 1 / FIRST_VARIANCE, zeros)
        for _ in range(FIRST_UPDATES):
            sites = assimilate(prior, evidence_of(likelihood, chunk), zeros[0] + 1, sites)[1]
        parts.append([*sites, prior.times(*sites).mean])
    precision, shift, values = (torch.cat(part, -1)[:, places] for part in zip(*parts, strict=True))
    if offset is not None:
        shift, values = shift - precision * offset, values - offset
    return Sites(precision * weight, shift * weight), values


def propagate(
    covariance: Tensor, mean: Tensor, evidence: Evidence, weight: Tensor, sites: Sites
) -> tuple[Tensor, Sites]:
    """The log marginal likelihood under ``sites``, and better sites. Move only part of the way to them.

    :param covariance: ``n x n`` or ``T x n x n``. For ``B`` independent blocks of successive rows it is
        ``B x T x k x k``, and the ``mean`` is ``B x T x k``. Either may have 1 for ``T``.
    :param weight: How often each row was observed, ``n``. Each copy has an equal part of the row's site.

    >>> one = torch.ones(1, 1)
    >>> evidence = evidence_of(BernoulliLikelihood(), one[0])
    >>> round(propagate(one, 0 * one, evidence, one[0], Sites(one, one))[0].exp().item(), 4)
    0.5
    """
    count = len(covariance) if covariance.dim() > 3 else 1

    def blocked(rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (count, -1)).movedim(-2, 0)

    precision, shift = map(blocked, sites)
    density, alpha, explained = log_density(covariance, 1 / precision, shift / precision - mean)
    with torch.no_grad():
        moments = mean + (covariance @ alpha.unsqueeze(-1))[..., 0], (explained / precision).clamp_min(1e-12)
        marginal = Normal(*(part.movedim(0, -2).flatten(-2) for part in moments))
    terms, better = _site_terms(marginal, evidence, weight, sites, are_coupled=True)
    return density.sum() + terms.sum(), better


def assimilate(
    prior: Normal, evidence: Evidence, weight: Tensor, sites: Sites, are_coupled: bool = False
) -> tuple[Tensor, Sites]:
    """:func:`propagate` for rows that each have a ``prior`` of their own. The result has a term for each row.

    :param are_coupled: Whether rows are part of each other's priors.
    """
    precision, shift = sites
    density = Normal(prior.mean, prior.variance + 1 / precision).log_prob(shift / precision)
    terms, better = _site_terms(prior.times(*sites), evidence, weight, sites, are_coupled)
    return density.sum(0) + terms, better


def _site_terms(
    marginal: Normal, evidence: Evidence, weight: Tensor, sites: Sites, are_coupled: bool
) -> tuple[Tensor, Sites]:
    """What each row adds to the log density of the sites' observations, and the sites that match the tilted moments.

    Coupled sites of near-zero precision overshoot when they are updated at once. So each precision has a floor, at
    which the mean moves by at most one standard deviation times the root of the row's copies. At a fixed point the
    floor has no effect.
    """
    (precision, shift), copies = sites, weight.clamp_min(1)
    cavity = marginal.times(-precision / copies, -shift / copies)
    with torch.enable_grad():
        cavity = Normal(*(part if part.requires_grad else part.detach().requires_grad_() for part in cavity))
        mean, variance = (part.clone() for part in cavity)  # or the gradient would also flow from one into the other
        log_evidence = evidence(Normal(mean, variance), marginal)
        slope, of_variance = torch.autograd.grad(log_evidence.sum(), (mean, variance), retain_graph=True)
    with torch.no_grad():
        tilted = Normal(mean + variance * slope, variance + variance.square() * (2 * of_variance - slope.square()))
        gain = 1 / tilted.variance.maximum(marginal.variance / MAX_NARROWING) - 1 / variance
        least = (tilted.mean - marginal.mean).abs() / (variance * (copies * marginal.variance).sqrt())
        gain = gain.maximum(are_coupled * least + MIN_PRECISION / weight)
        better = Sites(weight * gain, weight * (slope + gain * tilted.mean))
    of_sites = 0.5 * ((2 * math.pi / precision).log() + shift.square() / precision)
    of_cavities = copies * (cavity.log_partition() - marginal.log_partition())
    return weight * log_evidence + (of_sites + of_cavities).sum(0), better
