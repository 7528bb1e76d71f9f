"""From a table's numbers to a model's features: levels, seasons, missing values and standard units."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from .._utils.checks import warn
from .._utils.host import is_traced
from .._utils.rounding import MIN_RESOLUTION, warn_if_rounded
from ..linalg.seasons import find_seasons
from .categories import MAX_EFFECTS, Copies, Levels, effects, indicators, residuals
from .columns import CATEGORIES, Column
from .units import EPS, Units

CALENDAR = tuple(86_400 * days for days in (1, 7, 365.2425))  # in seconds
MONTH, MONTH_SLACK = CALENDAR[-1] / 12, 5 * CALENDAR[0]
MIN_MISSING = 10  # from this many training rows on, a model can learn what it means that a column is missing
NUM_DONORS, MAX_SAMPLE_ROWS = 16, 512
CHUNK_ROWS = 4096


class Phases(NamedTuple):
    """The cosine and the sine of a date's place in each of its periods."""

    column: int
    periods: Tensor

    def __call__(self, seconds: Tensor) -> Tensor:
        cycles = seconds.unsqueeze(-1) / self.periods
        angles = 2 * math.pi * (cycles - cycles.floor())  # ONNX gets the factor in float32
        return torch.cat([angles.cos(), angles.sin()], -1)


class Months(NamedTuple):
    """A column of dates that are whole months apart. The unequal lengths of the months would blur its seasons."""

    column: int
    first: float

    @classmethod
    def of(cls, x: np.ndarray, column: int) -> "Months | None":
        seconds = np.unique(x[~np.isnan(x[:, column]), column])
        offsets = seconds - MONTH * np.round((seconds - seconds[0]) / MONTH)
        is_monthly = len(seconds) > 2 and np.diff(seconds).min() > MONTH - MONTH_SLACK and np.ptp(offsets) < MONTH_SLACK
        return cls(column, float(seconds[0])) if is_monthly else None


def _in_whole_months(values: Tensor, months: Sequence[Months]) -> Tensor:
    for column, first in months:
        start, month = torch.tensor([first, MONTH], dtype=torch.float64)
        rounded = start + month * ((values - start) / month + 0.5).floor()
        values = torch.where(torch.arange(values.size(-1)) == column, rounded, values)
    return values


class IsMissing(NamedTuple):
    column: int

    def __call__(self, values: Tensor) -> Tensor:
        return values.isnan().unsqueeze(-1).to(values)


Part = Levels | Phases | IsMissing


@dataclass(eq=False)
class Encoding:
    """Maps ``n x d`` numbers to ``n x e`` features, in float64 on the CPU. The features follow the columns' order.

    :param plain: The columns that are a feature themselves.
    :param parts: Each makes features of one column.
    :param source: The column of each feature.
    :param rows: The features of some training rows. None in release 0.2.
    :param is_known: For each of those, whether its column's value is known.
    :param has_gaps: The columns that had an unknown value in training.
    """

    units: Units
    plain: Tensor
    parts: Sequence[Part]
    source: Tensor
    rows: Tensor | None = None
    is_known: Tensor | None = None
    has_gaps: Sequence[int] = ()
    months: Sequence[Months] = ()

    @classmethod
    def of_numbers(cls, units: Units) -> "Encoding":
        return cls(units, torch.arange(len(units.center)), [], torch.arange(len(units.center)))

    @property
    def learned_gaps(self) -> list[int]:
        """The columns whose absence is a feature."""
        return [part.column for part in self.parts if isinstance(part, IsMissing)]

    @property
    def is_plain(self) -> bool:
        """Whether each column is one feature, and had no gap in training."""
        return not (self.parts or self.has_gaps or self.months)

    def on_one_scale(self, x: np.ndarray) -> tuple["Encoding", Tensor]:
        """A plain encoding that divides all columns by one number, and its features of the training rows ``x``."""
        units = Units(np.zeros(len(self.plain)), np.full(len(self.plain), abs(x[:, self.plain]).max() or 1))
        features = units.standardize(torch.from_numpy(x)[:, self.plain])
        rows = features[_spread_sample(np.zeros((len(x), 0), bool))]
        return replace(self, units=units, rows=rows, is_known=torch.ones_like(rows, dtype=torch.bool)), features

    def __call__(self, values: Tensor) -> Tensor:
        """The features. A missing number becomes the mean of its :meth:`donors`."""
        return self._filled(self.units.standardize(self._joined(_in_whole_months(values, self.months))), values)

    def _joined(self, values: Tensor, made: Sequence[Tensor] | None = None) -> Tensor:
        """:param made: In the place of what the parts make."""
        made = [part(values[:, part.column]) for part in self.parts] if made is None else made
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
        return values.isnan()[:, self.source]

    def donors(self, features: Tensor, values: Tensor) -> Tensor:
        """``NUM_DONORS x n x e``: for each unknown value, those of the nearest training rows that have one."""
        assert self.rows is not None and self.is_known is not None
        is_known, is_there = (~self.is_unknown(values)).double(), self.is_known.double()
        own, theirs = features.where(is_known > 0, 0), self.rows.where(self.is_known, 0)
        squares = (own * own) @ is_there.mT + is_known @ (theirs * theirs).mT - 2 * own @ theirs.mT
        distances = (squares + 2) / (is_known @ is_there.mT + 1)  # a pseudo-feature with squared distance 2
        result = features.unsqueeze(0).repeat(NUM_DONORS, 1, 1)
        for column in self.has_gaps if is_traced(values) else values.isnan().any(0).nonzero()[:, 0].tolist():
            is_own = self.source == column
            rows = is_there[:, is_own].prod(1).nonzero()[:, 0]
            if is_own.any() and len(rows):
                nearest = distances[:, rows].topk(min(NUM_DONORS, len(rows)), largest=False).indices
                taken = theirs[rows][nearest[:, torch.arange(NUM_DONORS) % nearest.size(-1)].mT]
                result = torch.where(is_own & (is_known == 0), taken, result)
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
    """

    columns: list[Column]
    eps: np.ndarray
    may_widen: bool
    knows_seasons: bool
    has_log_link: bool = False


def learn_encoding(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, group: np.ndarray, table: Table
) -> tuple[Encoding, Tensor]:
    """The encoding of the training rows ``x``, and their features.

    :param y: Standardized targets, or an indicator for each class: ``n x T``.
    :param group: ``n`` integers, equal where the inputs are.
    """
    columns, eps, may_widen, knows_seasons, has_log_link = table
    months = [each for j, c in enumerate(columns) if c.is_date and (each := Months.of(x, j))]
    values, is_missing = _in_whole_months(torch.from_numpy(x), months), np.isnan(x)
    x = values.numpy()
    warn_if_rounded(torch.from_numpy(_without_gaps(x)), torch.from_numpy(eps), "X", [c.name for c in columns])
    pairs = _levels(x, y, weight, group, table)
    plain = [j for j, c in enumerate(columns) if c.kind != CATEGORIES and (c.kind or not may_widen)]
    used = sorted({*plain, *(part.column for part, made in pairs if made.size(-1))})
    for j in (j for j in plain if may_widen and columns[j].is_date and (len(used) > 1 or not knows_seasons)):
        if periods := [s.period for s in find_seasons(x[~is_missing[:, j], j], y[~is_missing[:, j]], CALENDAR)]:
            pairs.append((phases := Phases(j, torch.tensor(periods, dtype=torch.float64)), phases(values[:, j])))
    has_gaps = [j for j in used if is_missing[:, j].any()]
    flags = [IsMissing(j) for j in has_gaps if may_widen and is_missing[:, j].sum() >= MIN_MISSING]
    pairs += [(flag, flag(values[:, flag.column])) for flag in flags]
    if not used:
        warn("X has only identifiers, free text or gaps, so the prediction is a constant. Add other columns.")
        plain = [0]  # a model needs a feature
    source, parts = np.sort(_sources(plain, pairs)), [part for part, _ in pairs]

    encoding = Encoding(Units(eps, eps), torch.tensor(plain).long(), parts, torch.from_numpy(source), has_gaps=has_gaps)
    encoding.months = months
    raw = encoding._joined(values, [made for _, made in pairs])
    of_features, prefers_logs = np.broadcast_to(eps, len(columns))[source], has_log_link and may_widen and len(used) > 1
    encoding.units = Units.of_inputs(_without_gaps(raw.numpy()), weight, of_features, prefers_logs)
    features = encoding.units.standardize(raw)
    sample = _spread_sample(is_missing[:, has_gaps])
    encoding.rows, encoding.is_known = features[sample], ~encoding.is_unknown(values[sample])
    features = encoding._filled(features, values)
    encoding.rows = features[sample]
    return encoding, features


def _sources(plain: list[int], pairs: Iterable[tuple[Part, Tensor]]) -> list[int]:
    """The column of each feature: first the ``plain`` ones, and then those that each part made."""
    return plain + [part.column for part, made in pairs for _ in range(made.size(-1))]


def _levels(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, group: np.ndarray, table: Table
) -> list[tuple[Part, Tensor]]:
    """For each column of categories, its parts, each with its features of the training rows."""
    pairs: list[tuple[Part, Tensor]] = []
    columns, may_widen = table.columns, table.may_widen
    by_effects = [j for j, column in enumerate(columns) if len(column.levels) > 2]
    if by_effects:
        others = [j for j, column in enumerate(columns) if j not in by_effects and column.kind]
        copies = Copies.of(weight, group)
        residual = residuals(_ranks(x[:, others])[copies.rows], y[copies.rows], MAX_EFFECTS if may_widen else 1)
    for j, column in enumerate(columns):
        if column.kind == CATEGORIES and (may_widen or j not in by_effects):
            part = Levels(j, torch.from_numpy(indicators(x[:, j], len(column.levels), weight)))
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
