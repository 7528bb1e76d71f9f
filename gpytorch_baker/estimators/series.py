"""What the default regression model gains where an input is time: a trend, and seasons that may grow and drift."""

from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import AdditiveKernel, Kernel, LinearKernel, ScaleKernel
from torch import Tensor

from ..kernels.matern import MaternKernel
from ..kernels.seasonal import GrowingKernel, SeasonalKernel
from ..linalg.seasons import find_seasons
from .fields import FieldModel
from .kernels import scaled
from .likelihoods import batch_of
from .rows import Time

FIRST_DRIFT = 10.0  # a season's lengthscale. All are in standard deviations of the time
FIRST_LEVELS = {2.5: (3.0, 1.0), 0.5: (0.3, 0.02)}  # for each smoothness, the lengthscale and the variance
LEVEL_VARIANCE = 10.0  # wide, since a standardized series may lie far from its own zero


class TimeTerms:
    """A linear trend, and for each season its spectral kernel times a Matern kernel, which lets its shape change.

    :param y: ``n x T``, on the scale of the latent function.
    """

    def __init__(self, time: Time, x: Tensor, y: Tensor) -> None:
        self.seasons = find_seasons(x[:, time.feature].numpy(), y.numpy(), time.usual_periods)
        self.column, self.is_seasonal_series = time.feature, bool(self.seasons) and x.size(-1) == 1
        options: Any = {"active_dims": [time.feature]}
        terms = [LinearKernel(**options).initialize(variance=1.0).requires_grad_(False)]
        for season in self.seasons:
            longer = GreaterThan(season.period, torch.exp, torch.log)  # or the term could fit the noise
            drift = MaternKernel(1.5, lengthscale_constraint=longer, **options)
            terms.append(SeasonalKernel(season, time.feature) * drift)
        self.kernels = [scaled(term, batch_of(y.size(-1))) for term in terms]

    def added_to(self, model: FieldModel) -> FieldModel:
        """Add the terms. The seasons' amplitude may grow with time, and if time is the only column so may the level.

        A seasonal series with no other column gets a constant mean, since a field's would add cycles to a forecast.
        """
        trend, *seasons = self.kernels
        if self.is_seasonal_series:
            whole = GrowingKernel(AdditiveKernel(model.kernel, *seasons), self.column, LEVEL_VARIANCE)
            return FieldModel(AdditiveKernel(whole, trend).double(), None, model.noise)
        grown = (GrowingKernel(season, self.column) for season in seasons)
        return model._replace(kernel=AdditiveKernel(model.kernel, trend, *grown).double())

    def start(self, rest: Kernel) -> None:
        """A season starts with the variance of its peaks, and hardly drifts. In a series the ``rest`` is its level."""
        for term, season in zip(self.kernels[1:], self.seasons, strict=True):
            term.outputscale = max(season.variances.sum(), 1e-6)
            term.base_kernel.kernels[1].lengthscale = FIRST_DRIFT
        for term in rest.modules() if self.is_seasonal_series else ():
            if isinstance(term, ScaleKernel):
                matern = next(part for part in term.modules() if isinstance(part, MaternKernel))
                matern.lengthscale, term.outputscale = FIRST_LEVELS[matern.nu]
