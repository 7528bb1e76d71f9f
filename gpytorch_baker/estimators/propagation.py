r"""Expectation propagation for the probit likelihood (Rasmussen and Williams, 2006, section 3.6), all sites at once.

Each label is replaced by a site, :math:`\exp(\nu f - \tau f^2 / 2)`: an observation :math:`\nu / \tau` with noise
:math:`1 / \tau`. The posterior is then that of a regression, and so is the gradient of the marginal likelihood.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .dense import log_density

MIN_PRECISION = 1e-6


class Sites(NamedTuple):
    r""":math:`\tau` and :math:`\nu`, each ``... x n``."""

    precision: Tensor
    shift: Tensor


def propagate(covariance: Tensor, mean: Tensor, signs: Tensor, weight: Tensor, sites: Sites) -> tuple[Tensor, Sites]:
    """The log marginal likelihood under ``sites``, and better sites. Move only part of the way to them.

    :param signs: The labels as -1 and 1, ``... x n``.
    :param weight: How often each row was observed. Each copy has an equal part of the row's site.

    >>> one = torch.ones(1)
    >>> round(propagate(one.diag(), 0 * one, one, one, Sites(one, one))[0].exp().item(), 4)
    0.5
    """
    precision, shift = sites
    density, alpha, inverse = log_density(covariance, 1 / precision, shift / precision - mean)
    variance = ((1 - inverse / precision) / precision).clamp_min(1e-12)
    centre = (shift - alpha) / precision

    copies = weight.clamp_min(1)
    cavity_variance = 1 / (1 / variance - precision / copies).clamp_min(1e-12)
    cavity_centre = cavity_variance * (centre / variance - shift / copies)
    score = signs * cavity_centre / (1 + cavity_variance).sqrt()
    log_evidence = torch.special.log_ndtr(score)
    ratio = (-0.5 * score.square() - 0.5 * math.log(2 * math.pi) - log_evidence).exp()
    slope, curvature = signs * ratio / (1 + cavity_variance).sqrt(), ratio * (score + ratio) / (1 + cavity_variance)
    gain = weight / (1 - cavity_variance * curvature)
    better = Sites((gain * curvature).clamp_min(MIN_PRECISION), gain * (slope + cavity_centre * curvature))

    of_sites = 0.5 * ((2 * math.pi / precision).log() + shift.square() / precision)
    of_cavities = _log_partition(cavity_centre, cavity_variance) - _log_partition(centre, variance)
    return density + (of_sites + weight * log_evidence + copies * of_cavities).sum(-1), better


def _log_partition(centre: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (centre.square() / variance + variance.log())
