"""From a table's numbers to a model's features: levels, seasons, missing values and standard units."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from .._utils.calendar import PERIODS
from .._utils.checks import warn
from .._utils.host import is_traced
from .._utils.outliers import is_usual
from .._utils.rounding import MIN_RESOLUTION, warn_if_rounded
from ..kernels.sphere import on_sphere
from ..linalg.seasons import find_seasons
from .categories import (
    MAX_EFFECTS,
    MIN_COUNT,
    MIN_LARGE,
    Codes,
    Copies,
    Levels,
    effects,
    indicators,
    level_means,
    residuals,
)
from .columns import CATEGORIES, MAX_LEVELS, Column
from .dates import Clock, Months, Phases, is_regular
from .units import EPS, Units

MIN_MISSING = 10  # from this many training rows on, a model can learn what it means that a column is missing
MIN_GROUP_LEVELS = 5  # fewer cannot tell the variance between groups (Gelman and Hill, 2007, section 12.9)
NUM_DONORS, MAX_SAMPLE_ROWS = 16, 512
CHUNK_ROWS = 4096
TIE_BREAK = 1e-7  # so that rounding does not choose among donors that are equally near


class IsMissing(NamedTuple):
    column: int

    def __call__(self, values: Tensor) -> Tensor:
        return values.isnan().unsqueeze(-1).to(values)


class Sphere(NamedTuple):
    """A place as a unit vector, in axes that point east, north and up at the middle of the training rows.

    :param column: That of the longitude. Its features count for the ``latitude`` too.
    """

    column: int
    latitude: int
    axes: Tensor

    @classmethod
    def of(cls, values: Tensor, longitude: int, latitude: int) -> "Sphere":
        x, y, z = on_sphere(values[:, [longitude, latitude]]).nanmean(0).nan_to_num(1)
        middle = torch.stack([y.atan2(x), z.atan2(x.hypot(y))]).rad2deg()
        return cls(
            longitude,
            latitude,
            on_sphere(torch.tensor([[90, 0], [0, 90], [0, 0]]) + middle * torch.tensor([[1, 0], [1, 1], [1, 1]])).mT,
        )

    def __call__(self, values: Tensor) -> Tensor:
        """:param values: All columns."""
        if not is_traced(values) and (values[:, self.latitude].abs() > 90).any():
            raise ValueError(
                "A latitude lies beyond 90 degrees. Name the longitude first in coordinates=, and the latitude second."
            )
        return on_sphere(values[:, [self.column, self.latitude]]) @ self.axes


Part = Levels | Codes | Phases | IsMissing | Sphere


@dataclass(eq=False)
class Encoding:
    """Maps ``n x d`` numbers to ``n x e`` features, in float64 on the CPU. The features follow the columns' order.

    :param plain: The columns that are a feature themselves.
    :param parts: Each makes features of one column.
    :param source: The column of each feature.
    :param rows: The features of some training rows. None in release 0.2.
    :param is_known: For each of those, whether its column's value is known.
    :param has_gaps: The columns that had an unknown value in training.
    :param clocks: The columns of dates with a time zone, each with its own.
    """

    units: Units
    plain: Tensor
    parts: Sequence[Part]
    source: Tensor
    rows: Tensor | None = None
    is_known: Tensor | None = None
    has_gaps: Sequence[int] = ()
    months: Sequence[Months] = ()
    clocks: Sequence[tuple[int, Clock]] = ()

    @property
    def learned_gaps(self) -> list[int]:
        """The columns whose absence is a feature."""
        return [part.column for part in self.parts if isinstance(part, IsMissing)]

    @property
    def groups(self) -> list[int]:
        """The columns whose levels are groups."""
        return [part.column for part in self.parts if isinstance(part, Codes)]

    @property
    def is_plain(self) -> bool:
        """Whether each column is one feature, and had no gap in training."""
        return not (self.parts or self.has_gaps or self.months or self.clocks)

    def on_one_scale(self, x: np.ndarray) -> tuple["Encoding", Tensor]:
        """A plain encoding that divides all columns by one number, and its features of the training rows ``x``."""
        units = Units(np.zeros(len(self.plain)), np.full(len(self.plain), abs(x[:, self.plain]).max() or 1))
        features = units.standardize(torch.from_numpy(x)[:, self.plain])
        rows = features[_spread_sample(np.zeros((len(x), 0), bool))]
        return replace(self, units=units, rows=rows, is_known=torch.ones_like(rows, dtype=torch.bool)), features

    def __call__(self, values: Tensor) -> Tensor:
        """The features. A missing number becomes the mean of its :meth:`donors`."""
        local = _redated(values, [*self.clocks, *((months.column, months) for months in self.months)])
        return self._filled(self.units.standardize(self._joined(local)), values)

    def _joined(self, values: Tensor, made: Sequence[Tensor] | None = None) -> Tensor:
        """:param made: In the place of what the parts make."""
        if made is None:
            known = self.known(values)
            made = [
                p(values if isinstance(p, Sphere) else (values if isinstance(p, Codes) else known)[:, p.column])
                for p in self.parts
            ]
        order = np.argsort(_sources(self.plain.tolist(), zip(self.parts, made, strict=True)), kind="stable")
        return torch.cat([values[:, self.plain], *made], -1)[:, order.tolist()]

    def _filled(self, features: Tensor, values: Tensor) -> Tensor:
        def filled(rows: Tensor | slice) -> Tensor:
            return features[rows].where(~features[rows].isnan(), self.donors(features[rows], values[rows]).mean(0))

        if is_traced(values):
            return filled(slice(None)) if self.has_gaps else features
        for rows in filter(len, features.isnan().any(1).nonzero()[:, 0].split(CHUNK_ROWS)):
            features[rows] = filled(rows)
        return features

    def is_unknown(self, values: Tensor) -> Tensor:
        """For each feature of each row, whether its column's value is missing, or a level that was not seen."""
        return self.known(values).isnan()[:, self.source] & ~self.is_code

    @property
    def is_code(self) -> Tensor:
        """For each feature, whether it is the code of a group. That is the last feature of its column."""
        is_last = torch.cat([self.source.diff() > 0, torch.ones(1, dtype=torch.bool)])
        return is_last & torch.isin(self.source, torch.tensor(self.groups, dtype=torch.long))

    def known(self, values: Tensor) -> Tensor:
        """With NaN for a new level that needs features, and for a longitude without its latitude."""
        limits = torch.full(values.shape[-1:], torch.inf, dtype=torch.float64)
        for part in self.parts:
            if isinstance(part, Levels) and part.table.size(1):
                limits[part.column] = len(part.table) - 1
            elif isinstance(part, Sphere):
                is_own = torch.arange(values.size(-1)) == part.column
                values = values.where(~(is_own & values[:, part.latitude, None].isnan()), torch.nan)
        return values.where(values < limits, torch.nan) if self.parts else values

    def donors(self, features: Tensor, values: Tensor) -> Tensor:
        """``NUM_DONORS x n x e``: for each unknown value, those of the nearest training rows that have one."""
        assert self.rows is not None and self.is_known is not None
        is_unknown, is_there = self.is_unknown(values), self.is_known.double()
        is_known = (~is_unknown & ~self.is_code).double()
        own, theirs = features.where(is_known > 0, 0), self.rows.where(self.is_known, 0)
        squares = (own * own) @ is_there.mT + is_known @ (theirs * theirs).mT - 2 * own @ theirs.mT
        distances = (squares + 2) / (is_known @ is_there.mT + 1)  # a pseudo-feature with squared distance 2
        distances = distances + TIE_BREAK * torch.arange(len(theirs), dtype=torch.float64)
        result = features.unsqueeze(0).repeat(NUM_DONORS, 1, 1)
        for column in self.has_gaps if is_traced(values) else self.source[is_unknown.any(0)].unique().tolist():
            is_own = (self.source == column) & ~self.is_code
            rows = is_there[:, is_own].prod(1).nonzero()[:, 0]
            if is_own.any() and len(rows):
                nearest = distances[:, rows].topk(min(NUM_DONORS, len(rows)), largest=False).indices
                taken = theirs[rows][nearest[:, torch.arange(NUM_DONORS) % nearest.size(-1)].mT]
                result = torch.where(is_own & is_unknown, taken, result)
        return result.where(~result.isnan(), 0)

    def warn_if_coarse(self, eps: np.ndarray, columns: list[Column] | None) -> None:
        """Warn if rows with this relative rounding error cannot tell apart the values of a column, such as times."""
        eps = eps[self.source.numpy()] if len(eps) > 1 else eps
        steps = eps * abs(self.units.center) / 2
        if len(coarse := self.source[(steps > 1) & (steps > MIN_RESOLUTION * self.units.scale) & (eps > EPS)]):
            name = columns[coarse[0]].name if columns else coarse[0].item()
            warn(f"Column {name!r} of X is too large for its type, so its values have merged. Load it as float64.")


class Table(NamedTuple):
    """What an encoding needs to know beside the numbers.

    :param eps: The relative rounding error of each column, or of all.
    :param may_widen: If False, each column gives exactly one feature.
    :param knows_seasons: Whether the model finds the seasons of a series by itself, so that it needs no ``Phases``.
    :param has_log_link: Whether the latent function is a logarithm, as that of counts is.
    :param takes_groups: Whether the model gives each level of a column of ``Codes`` a function of its own.
    :param coordinates: The columns of the longitude and the latitude.
    """

    columns: list[Column]
    eps: np.ndarray
    may_widen: bool
    knows_seasons: bool
    has_log_link: bool = False
    takes_groups: bool = False
    coordinates: tuple[int, int] | None = None

    @property
    def groups(self) -> list[int]:
        """The columns whose levels are random effects: all that have many levels, or else the one with the most."""
        counts = [len(column.levels) * self.takes_groups for column in self.columns]
        many = [j for j, count in enumerate(counts) if count > MAX_LEVELS]
        return many or [int(np.argmax(counts))] * (max(counts) >= MIN_GROUP_LEVELS)


def learn_encoding(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, group: np.ndarray, table: Table
) -> tuple[Encoding, Tensor]:
    """The encoding of the training rows ``x``, and their features.

    :param y: Standardized targets, or an indicator for each class: ``n x T``.
    :param group: ``n`` integers, equal where the inputs are.
    """
    columns, eps, may_widen, knows_seasons, has_log_link, _, coordinates = table
    clocks = [(j, column.clock) for j, column in enumerate(columns) if column.clock]
    values, is_missing = _redated(torch.from_numpy(x), clocks), np.isnan(x)
    months = [each for j, c in enumerate(columns) if c.is_date and (each := Months.of(values.numpy(), j))]
    values = _redated(values, [(each.column, each) for each in months])
    x = values.numpy()
    warn_if_rounded(torch.from_numpy(_without_gaps(x)), torch.from_numpy(eps), "X", [c.name for c in columns])
    pairs = _levels(x, y, weight, group, table)
    plain = [j for j, c in enumerate(columns) if c.kind != CATEGORIES and (c.kind or not may_widen)]
    if coordinates is not None:
        pairs.append((sphere := Sphere.of(values, *coordinates), sphere(values)))
        plain = [j for j in plain if j not in coordinates]
        is_missing[:, sphere.column] = is_missing[:, coordinates].any(1)
    used = sorted({*plain, *(part.column for part, made in pairs if made.size(-1))})
    varying = [j for j, column in enumerate(columns) if column.kind and np.nanmin(x[:, j]) < np.nanmax(x[:, j])]
    for j in (j for j in plain if may_widen and columns[j].is_date and (len(varying) > 1 or not knows_seasons)):
        kept = is_usual(x[:, j])
        if periods := [s.period for s in find_seasons(x[kept, j], y[kept], [*PERIODS.values()])]:
            pairs.append((phases := Phases(j, torch.tensor(periods, dtype=torch.float64)), phases(values[:, j])))
    has_gaps = [j for j in used if is_missing[:, j].any()]
    flags = [IsMissing(j) for j in has_gaps if may_widen and is_missing[:, j].sum() >= MIN_MISSING]
    pairs += [(flag, flag(values[:, flag.column])) for flag in flags]
    grouped = table.groups
    own_groups = -2.0 - torch.arange(len(x))  # a training row without a level is a group by itself
    pairs += [(Codes(j), values[:, j].where(~values[:, j].isnan(), own_groups).unsqueeze(-1)) for j in grouped]
    if not used and not grouped:
        warn("X has only identifiers, free text or gaps, so the prediction is a constant. Add other columns.")
        plain = [0]  # a model needs a feature
    source, parts = np.sort(_sources(plain, pairs)), [part for part, _ in pairs]

    encoding = Encoding(Units(eps, eps), torch.tensor(plain).long(), parts, torch.from_numpy(source), has_gaps=has_gaps)
    encoding.months, encoding.clocks = months, clocks
    raw = encoding._joined(values, [made for _, made in pairs])
    of_features, prefers_logs = np.broadcast_to(eps, len(columns))[source], has_log_link and may_widen and len(used) > 1
    encoding.units = Units.of_inputs(_without_gaps(raw.numpy()), weight, of_features, prefers_logs)
    encoding.units = encoding.units.fixed(encoding.is_code.numpy(), 0.0, 1.0)
    for j in (j for j in plain if knows_seasons and may_widen and j in varying):
        if columns[j].is_date or (varying == [j] and is_regular(x[:, j])):  # a time is never compressed
            usual = x[is_usual(x[:, j]), j]
            encoding.units = encoding.units.fixed(
                np.arange(len(source)) == source.searchsorted(j), usual.mean(), usual.std()
            )
    if coordinates is not None:  # one unit for all three axes
        is_axis = (source == coordinates[0]) & (np.arange(len(source)) < source.searchsorted(coordinates[0]) + 3)
        axes = _without_gaps(raw.numpy()[:, is_axis])
        encoding.units = encoding.units.fixed(is_axis, axes.mean(0), axes.std(0).max() or np.inf)
    features = encoding.units.standardize(raw)
    sample = _spread_sample(is_missing[:, has_gaps])
    encoding.rows, encoding.is_known = features[sample], ~encoding.is_unknown(values[sample])
    features = encoding._filled(features, values)
    encoding.rows = features[sample]
    return encoding, features


def _redated(values: Tensor, changes: Sequence[tuple[int, Clock | Months]]) -> Tensor:
    """With some columns changed in turn."""
    for column, change in changes:
        values = torch.where(torch.arange(values.size(-1)) == column, change(values[:, column, None]), values)
    return values


def _sources(plain: list[int], pairs: Iterable[tuple[Part, Tensor]]) -> list[int]:
    """The column of each feature: first the ``plain`` ones, and then those that each part made."""
    return plain + [part.column for part, made in pairs for _ in range(made.size(-1))]


def _levels(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, group: np.ndarray, table: Table
) -> list[tuple[Part, Tensor]]:
    """For each column of categories, its parts, each with its features of the training rows."""
    pairs: list[tuple[Part, Tensor]] = []
    columns, may_widen = table.columns, table.may_widen
    if table.takes_groups:
        for j, count in ((j, len(column.levels)) for j, column in enumerate(columns) if column.kind == CATEGORIES):
            has_means = j in table.groups and table.coordinates is None  # a new place must be known by its neighbours
            means = [level_means(x[:, j], count, y)] if has_means else []
            own = indicators(x[:, j], count, weight, MIN_LARGE if j in table.groups else 0)
            part = Levels(j, torch.from_numpy(np.hstack([own, *means])))
            pairs.append((part, part(torch.from_numpy(x[:, j]))))
        return pairs
    by_effects = [j for j, column in enumerate(columns) if len(column.levels) > 2]
    if by_effects:
        others = [j for j, column in enumerate(columns) if j not in by_effects and column.kind]
        copies = Copies.of(weight, group)
        residual = residuals(_ranks(x[:, others])[copies.rows], y[copies.rows], MAX_EFFECTS if may_widen else 1)
    for j, column in enumerate(columns):
        if column.kind == CATEGORIES and (may_widen or j not in by_effects):
            count = len(column.levels)
            part = Levels(j, torch.from_numpy(indicators(x[:, j], count, weight, MIN_COUNT * (count > MAX_LEVELS))))
            pairs.append((part, part(torch.from_numpy(x[:, j]))))
        if j in by_effects:
            of_levels, crossed, is_useful = effects(x[copies.rows, j], len(column.levels), residual)
            if is_useful or not may_widen:
                pairs.append((Levels(j, torch.from_numpy(of_levels)), torch.from_numpy(copies.means(crossed))))
    return pairs


def _ranks(x: np.ndarray) -> np.ndarray:
    """A forest reads float32, which would merge dates, or overflow."""
    return stats.rankdata(x, axis=0, nan_policy="omit") if x.size else x


def _without_gaps(x: np.ndarray) -> np.ndarray:
    """With each column's own values in the place of its NaN, so that its statistics stay about the same."""
    is_missing = np.isnan(x)
    x = x.copy() if is_missing.any() else x
    for j in np.flatnonzero(is_missing.any(0)):
        known = np.sort(x[~is_missing[:, j], j])
        places = np.linspace(0, len(known), is_missing[:, j].sum() + 2)[1:-1].astype(int)
        x[is_missing[:, j], j] = known[places] if len(known) else 0
    return x


def _spread_sample(is_missing: np.ndarray) -> Tensor:
    """Random rows, and for each column with gaps enough rows that have it."""
    order = np.random.RandomState(0).permutation(len(is_missing))
    chosen = [order[:MAX_SAMPLE_ROWS], *(order[~gaps[order]][:NUM_DONORS] for gaps in is_missing.T)]
    return torch.tensor(list(dict.fromkeys(np.concatenate(chosen).tolist())))
