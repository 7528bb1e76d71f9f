"""Further rows for a fitted GP, as the Gaussian observations that its frozen model can be conditioned on."""

from typing import NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ..likelihoods.propagation import DAMPING, Sites, evidence_of, first_sites, propagate
from .rows import Rows

NUM_SWEEPS = 20


class NewRows(NamedTuple):
    """Gaussian observations.

    :param x: The features, ``n x e``.
    :param y: Standardized targets, or the means of sites: ``n x T``.
    :param noise: Their variances under each draw, ``K x n x T``.
    """

    x: Tensor
    y: Tensor
    noise: Tensor


def as_sites(likelihood: Likelihood, rows: Rows, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The means and the variances of the sites, ``n x T``, by expectation propagation among the ``rows``.

    :param mean: Of their prior, ``T x n``, with the ``covariance`` ``T x n x n``.
    """
    y = rows.y.flatten().to(mean)
    evidence = evidence_of(likelihood, y, rows.offset)
    sites = first_sites(likelihood, y, rows.weight, rows.num_outputs, rows.offset)[0]
    for _ in range(NUM_SWEEPS):
        better = propagate(covariance, mean, evidence, rows.weight, sites)[1]
        sites = Sites(*map(torch.lerp, sites, better, [DAMPING] * 2))
    return (sites.shift / sites.precision).mT, 1 / sites.precision.mT
