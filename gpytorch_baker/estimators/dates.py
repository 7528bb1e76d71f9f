"""How the encoding reads dates: on their local clock, in whole months, and by their place in each season."""

import datetime
import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._utils.calendar import DAY, MONTH, WEEK, YEAR, month_and_day
from .._utils.host import is_traced

MONTH_SLACK = 5 * DAY
CLOCK_YEARS = (1970, 2100)


class Clock(NamedTuple):
    """A time zone as a table: from each of the ``changes`` on, in seconds of UTC, the next of the ``offsets`` holds."""

    changes: tuple[float, ...]
    offsets: tuple[float, ...]

    @classmethod
    def of(cls, zone: datetime.tzinfo) -> "Clock":
        def offset(seconds: int) -> float:
            return datetime.datetime.fromtimestamp(seconds, zone).utcoffset().total_seconds()  # type: ignore[union-attr]

        first, last = (round((year - 1970) * YEAR) for year in CLOCK_YEARS)
        weeks = range(first, last, WEEK)
        changes = [
            start + bisect_left(range(start, start + WEEK), True, key=lambda t, start=start: offset(t) != offset(start))  # type: ignore[misc]
            for start in weeks
            if offset(start) != offset(start + WEEK)
        ]
        return cls(tuple(map(float, changes)), tuple(map(offset, [weeks[0], *changes])))

    def __call__(self, seconds: Tensor) -> Tensor:
        changes, offsets = (torch.tensor(part, dtype=torch.float64) for part in self)
        if is_traced(seconds):  # ONNX has no search in sorted values
            return seconds + offsets[(seconds.unsqueeze(-1) >= changes).sum(-1)]
        return seconds + offsets[torch.searchsorted(changes, seconds.contiguous(), right=True)]


class Months(NamedTuple):
    """Makes dates that are whole months apart evenly spaced. The months' unequal lengths would blur the seasons.

    :param stride: The months in a period of the calendar, such as 3 for quarters. A date counts as the period that it
        lies in. With 0, for dates on both sides of the turn of a month, it counts as the nearest month.
    """

    column: int
    first: float
    stride: int = 0

    @classmethod
    def of(cls, x: np.ndarray, column: int) -> "Months | None":
        seconds = np.unique(x[~np.isnan(x[:, column]), column])
        counts = np.round((seconds - seconds[0]) / MONTH).astype(int)
        if len(seconds) < 3 or np.diff(counts).min() < 1 or np.ptp(seconds - MONTH * counts) >= MONTH_SLACK:
            return None
        is_aligned = not np.ptp(month_and_day(torch.from_numpy(seconds))[0].numpy() - counts)
        return cls(column, float(seconds[0]), math.gcd(12, *counts.tolist()) * is_aligned)

    def __call__(self, seconds: Tensor) -> Tensor:
        first, month = torch.tensor([self.first, MONTH], dtype=torch.float64)
        if not self.stride:
            return first + month * ((seconds - first) / month + 0.5).floor()
        own, start = ((month_and_day(t)[0] / self.stride).floor() for t in (seconds, first))
        return first + month * self.stride * (own - start)


class Phases(NamedTuple):
    """The cosine and the sine of a date's place in each of its periods."""

    column: int
    periods: Tensor

    def __call__(self, seconds: Tensor) -> Tensor:
        cycles = seconds.unsqueeze(-1) / self.periods
        angles = 2 * math.pi * (cycles - cycles.floor())  # ONNX gets the factor in float32
        return torch.cat([angles.cos(), angles.sin()], -1)


def is_regular(values: np.ndarray) -> bool:
    """Whether most distinct values are about one step apart, as the times of a series are."""
    steps = np.diff(np.unique(values[~np.isnan(values)]))
    return len(steps) > 1 and 4 * int(np.count_nonzero(abs(steps / np.median(steps) - 1) < 0.1)) > 3 * len(steps)
