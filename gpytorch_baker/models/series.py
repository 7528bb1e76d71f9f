"""What a regression model gains where an input is time: a trend, and seasons that may grow and drift."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import AdditiveKernel, Kernel, ScaleKernel
from torch import Tensor

from .._utils.parameters import location_and_spread, set_constrained
from ..kernels.matern import MaternKernel
from ..kernels.priors import scaled
from ..kernels.seasonal import GrowingKernel, SeasonalKernel, TrendKernel
from ..linalg.seasons import Season, find_seasons

FIRST_DRIFT = 10.0  # a season's lengthscale. All are in standard deviations of the time, or of the targets
FIRST_LEVELS = {2.5: (3.0, 1.0), 0.5: (0.3, 0.02)}  # for each smoothness, the lengthscale and the variance
LEVEL_VARIANCE = 10.0  # wide, since a standardized series may lie far from its own zero


class Series(NamedTuple):
    """What the terms of time are built from.

    :param center: The mean of the times in ``column``; ``unit`` is their standard deviation.
    :param variance: That of the targets, ``batch_shape``.
    """

    column: int
    center: float
    unit: float
    variance: Tensor
    seasons: Sequence[Season]

    @classmethod
    def of(cls, x: Tensor, y: Tensor, column: int, periods: Sequence[float] = ()) -> "Series":
        """For inputs ``n x d``, and targets ``batch_shape x n`` on the scale of the latent function.

        :param periods: Those that are always tried, in the units of the ``column``.
        """
        times, values = x[:, column].double().cpu(), y.double().cpu()
        center, unit = (part.item() for part in location_and_spread(times.unsqueeze(-1)))
        spread = location_and_spread(values.unsqueeze(-1))[1][..., 0]
        seasons = find_seasons(times.numpy(), (values / spread).reshape(-1, len(x)).mT.numpy(), periods)
        return cls(column, center, unit, spread.square()[..., 0], seasons)


class TimeKernel(AdditiveKernel):
    """``level`` plus a linear trend, and for each season its spectral kernel times a Matern kernel that lets it drift.

    The seasons' amplitude may grow with time. In a *seasonal series*, which has no other column, so may the level.
    """

    def __init__(self, level: Kernel, series: Series, num_dims: int) -> None:
        (column, center, unit, variance, seasons), terms = series, []
        for season in seasons:
            longer = GreaterThan(season.period, torch.exp, torch.log)  # or the term could fit the noise
            drift = MaternKernel(1.5, lengthscale_constraint=longer, active_dims=[column])
            terms.append(scaled(SeasonalKernel(season, column) * drift, variance.shape, variance))
        trend, options = scaled(TrendKernel(column, center, unit), variance.shape, variance), (center, unit)
        is_series = bool(seasons) and num_dims == 1
        if is_series:
            whole = AdditiveKernel(level, *terms)
            super().__init__(GrowingKernel(whole, column, LEVEL_VARIANCE * variance.mean().item(), *options), trend)
        else:
            super().__init__(level, trend, *(GrowingKernel(term, column, 0.0, *options) for term in terms))
        self.is_seasonal_series, self.unit = is_series, unit
        self.register_buffer("variance", variance, persistent=False)

    def finish_start(self) -> None:
        """A season starts with the variance of its peaks, and hardly drifts. A series starts with a slow level."""
        for term in (part for part in self.modules() if isinstance(part, ScaleKernel)):
            parts: Any = {type(part): part for part in term.modules()}
            if SeasonalKernel in parts:
                lengthscale, share = FIRST_DRIFT, max(parts[SeasonalKernel].season.variances.sum(), 1e-6)
            elif MaternKernel in parts and self.is_seasonal_series:
                lengthscale, share = FIRST_LEVELS[parts[MaternKernel].nu]
            else:
                continue
            set_constrained(parts[MaternKernel], "lengthscale", torch.tensor(lengthscale * self.unit))
            set_constrained(term, "outputscale", share * self.variance)
