"""What is known of a column of times, and the terms that it adds to a regression on other columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import AdditiveKernel, Kernel
from torch import Tensor

from .._utils.calendar import DAY, PERIODS, YEAR
from .._utils.outliers import is_usual
from .._utils.parameters import location_and_spread, set_constrained
from ..kernels import CalendarKernel, CycleKernel, DampedSlopeKernel, ModulatedBaKerKernel, RandomWalkKernel
from ..kernels.matern import MaternKernel
from ..kernels.priors import scaled
from ..kernels.seasonal import GrowingKernel, SeasonalKernel
from ..linalg.seasons import Season, find_seasons
from ..nn.field import FieldPart

TREND, OTHER_COLUMNS = "trend", "other columns"
CALENDAR_PARTS = {"month": "day of the month", "year": "day of the year"}
MIN_CALENDAR_SPANS = {"month": YEAR / 2, "year": 1.5 * YEAR}
SMOOTH, SHARP = 2.0, 0.2  # the smoothness of a CycleKernel
FIRST_DRIFT = 10.0  # a season's lengthscale, in standard deviations of the time
FIRST_SHARE = 0.02  # of the targets' variance, for each other term of time

Name = str | float  # of a part of a series. A season's is its period


class Series(NamedTuple):
    """What the terms of time are built from. All is in the units of the ``column``.

    :param first: The first time, and ``last`` the last, of those that are not odd, as a mistyped year is.
    :param step: The usual time between rows.
    :param variance: That of the targets, ``batch_shape``.
    :param known_periods: Those that were given, or are the calendar's, and did not come from the periodogram.
    :param dates: For dates, the time 0 in seconds since 1970, and the seconds in a unit of time.
    """

    column: int
    first: float
    last: float
    step: float
    variance: Tensor
    seasons: Sequence[Season]
    known_periods: Sequence[float] = ()
    dates: tuple[float, float] | None = None

    @classmethod
    def of(
        cls, x: Tensor, y: Tensor, column: int, periods: Sequence[float] = (), dates: tuple[float, float] | None = None
    ) -> "Series":
        """For inputs ``n x d``, and targets ``batch_shape x n`` on the scale of the latent function.

        :param periods: Those that are always tried.
        """
        times, values = x[:, column].double().numpy(force=True), y.double().cpu()
        periods = [*periods, *(period / dates[1] for period in PERIODS.values() if dates)]
        spread, kept = location_and_spread(values.unsqueeze(-1))[1][..., 0], is_usual(times)
        times, scaled_values = times[kept], (values / spread).reshape(-1, len(x)).mT.numpy()[kept]
        first, last = float(times.min()), float(times.max())
        step = float(np.median(np.diff(np.unique(times)))) if first < last else 1.0
        seasons = find_seasons(times, scaled_values, periods)
        return cls(column, first, last, step, spread.square()[..., 0], seasons, periods, dates)

    @property
    def span(self) -> float:
        return self.last - self.first + self.step

    def is_known(self, season: Season) -> bool:
        return bool(np.isclose(season.period, self.known_periods).any())

    def calendar_kernels(self) -> dict[str, Kernel]:
        """For rows that are at most a day apart, those whose days have come round often enough."""
        if self.dates is None or self.step * self.dates[1] > 1.5 * DAY:
            return {}
        kinds = [kind for kind, least in MIN_CALENDAR_SPANS.items() if self.span * self.dates[1] >= least]
        return {CALENDAR_PARTS[kind]: CalendarKernel(kind, *self.dates, active_dims=[self.column]) for kind in kinds}


class TimeKernel(AdditiveKernel):
    """A ``base`` kernel on all columns, plus terms of time alone, whose variances are learned.

    Those are a random walk, a damped slope, the days of the month, and for each season its spectral kernel times a
    Matern kernel that lets it drift and grow. A season of the calendar also has a fixed shape with sharp peaks.

    :param amplitude: Scales the terms of time, so that a large series of a panel can swing more than a small one.
    :ivar names: For each of the ``kernels``, the part of the series that it belongs to.
    """

    def __init__(self, base: Kernel, series: Series, amplitude: FieldPart | None = None) -> None:
        column, variance, unit = {"active_dims": [series.column]}, series.variance, series.span / 12**0.5
        center = (series.first + series.last) / 2
        terms: list[tuple[Name, Kernel]] = [
            (TREND, RandomWalkKernel(center, unit, **column)),
            (TREND, DampedSlopeKernel(center, **column).initialize(lengthscale=series.span / 3).requires_grad_(False)),
            *[pair for pair in series.calendar_kernels().items() if pair[0] == CALENDAR_PARTS["month"]],
        ]
        for season in series.seasons:
            longer = GreaterThan(season.period, torch.exp, torch.log)  # or the term could fit the noise
            term = SeasonalKernel(season, series.column) * MaternKernel(1.5, lengthscale_constraint=longer, **column)
            terms.append((season.period, GrowingKernel(term, series.column, 0.0, center, unit)))
            if series.is_known(season):  # for peaks that are too sharp for its harmonics, such as holidays
                terms.append((season.period, CycleKernel(season.period, SHARP, **column)))
        if amplitude is not None:
            terms = [(name, ModulatedBaKerKernel(term, amplitude.num_dims, field=amplitude)) for name, term in terms]
        super().__init__(base, *(scaled(term, variance.shape, variance) for _, term in terms))
        self.names, self.unit = [OTHER_COLUMNS, *(name for name, _ in terms)], unit
        self.register_buffer("variance", variance, persistent=False)

    def finish_start(self) -> None:
        """A season starts with the variance of its peaks, and hardly drifts. The other terms start small."""
        for term in self.kernels[1:]:
            parts: Any = {type(part): part for part in term.modules()}
            share = FIRST_SHARE
            if SeasonalKernel in parts:
                share = max(parts[SeasonalKernel].season.variances.sum(), 1e-6)
                set_constrained(parts[MaternKernel], "lengthscale", torch.tensor(FIRST_DRIFT * self.unit))
            set_constrained(term, "outputscale", share * self.variance)
