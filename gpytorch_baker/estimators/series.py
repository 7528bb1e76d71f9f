"""What the default regression model gains where an input is time: a trend, and seasons that may grow and drift."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, LinearKernel
from torch import Tensor

from ..kernels.seasonal import SeasonalKernel
from ..linalg.seasons import find_seasons
from .dense import MaternKernel
from .kernels import scaled
from .likelihoods import batch_of
from .rows import Time

FIRST_DRIFT = 10.0  # a season's lengthscale, in standard deviations of the time
DRIFT_NU = 1.5


class TimeTerms:
    """A linear trend, and for each season its spectral kernel times a Matern kernel, which lets its shape change.

    :param y: ``n x T``, on the scale of the latent function.
    """

    def __init__(self, time: Time, x: Tensor, y: Tensor) -> None:
        self.seasons = find_seasons(x[:, time.feature].numpy(), y.numpy(), time.usual_periods)
        options: Any = {"active_dims": [time.feature]}
        terms = [LinearKernel(**options).initialize(variance=1.0).requires_grad_(False)]
        for season in self.seasons:
            drift = MaternKernel(DRIFT_NU, lengthscale_constraint=Positive(torch.exp, torch.log), **options)
            terms.append(SeasonalKernel(season, time.feature) * drift)
        self.kernels = [scaled(term, batch_of(y.size(-1))).double() for term in terms]

    def start(self, rest: Kernel) -> None:
        """Each season starts with the variance that the periodogram gives it, and hardly drifts."""
        for term, season in zip(self.kernels[1:], self.seasons, strict=True):
            term.outputscale = max(season.variances.sum(), 1e-6)
            term.base_kernel.kernels[1].lengthscale = FIRST_DRIFT
