"""Further rows for a fitted GP, as the Gaussian observations that its frozen model can be conditioned on."""

from typing import NamedTuple

import torch
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from ..likelihoods.propagation import DAMPING, Sites, evidence_of, first_sites, propagate
from ..prediction import Frozen
from .likelihoods import has_batch_of_outputs, outputs_last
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

    def add_to(self, frozen: Frozen) -> None:
        x, y, noise = (part.to(next(frozen.parameters()).device) for part in self)
        if has_batch_of_outputs(frozen, x):
            y, noise = y.mT.unsqueeze(-1), noise.mT.unsqueeze(-1)
        frozen.condition((x,), y, noise.diag_embed())


def as_sites(frozen: Frozen, likelihood: Likelihood, rows: Rows) -> NewRows:
    """Expectation propagation among ``rows``, with the mixture's present moments for their prior."""
    rows = rows.to(next(frozen.parameters()).device)
    mean, covariance = outputs_last(frozen.predict(rows.x)).mean.mean(0).mT.to(rows.x), frozen.covariance(rows.x)
    y = rows.y.flatten().to(rows.x)
    evidence, sites = evidence_of(likelihood, y), first_sites(likelihood, y, rows.weight, rows.num_outputs)[0]
    for _ in range(NUM_SWEEPS):
        better = propagate(covariance, mean, evidence, rows.weight, sites)[1]
        sites = Sites(*map(torch.lerp, sites, better, [DAMPING] * 2))
    noise = 1 / sites.precision.mT.cpu()
    return NewRows(rows.x.cpu(), sites.shift.mT.cpu() * noise, noise.expand(frozen.num_draws, -1, -1))
