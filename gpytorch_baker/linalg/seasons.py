r"""The seasons of a series, from the periodogram.

Without a season, the ratio :math:`r` of the power at a frequency to its background is close to exponential. At a line
of the spectrum it has a heavy tail. A period's Bayes factor multiplies those of its harmonics, of which number
:math:`h` is a line with probability :math:`1 / h`. So a trend, a step or a random walk gives no season.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import signal, stats

from .periodogram import OVERSAMPLING, PEAK_WIDTH, Periodogram, evenly_spaced

MIN_TIMES, MIN_USUAL_TIMES = 16, 8
MIN_CYCLES, MIN_USUAL_CYCLES = 2.75, 1.5  # in the range of the times. Anything slower is trend
MAX_SEASONS = 4
SCANNED_HARMONICS, FIRST_HARMONICS, MAX_HARMONICS = 12, 6, 32  # the first are always kept, later ones if they stand out
MAX_LOG_FACTOR = 16  # of one line, so that a period that explains many lines wins over the strongest of them
MIN_ODDS = 0.2  # low, since a GP can give a false season no variance, but cannot add one that was missed
RECURRENCE_LEVEL = 0.005
MIN_BACKGROUND = 1e-6  # as a share of the targets' variance. Less may be rounding


class Season(NamedTuple):
    """A period, in the units of the times, and for each of its harmonics the frequency and the variance it explains."""

    period: float
    frequencies: np.ndarray
    variances: np.ndarray


def find_seasons(times: np.ndarray, y: np.ndarray, usual_periods: Sequence[float] = ()) -> list[Season]:
    """The seasons of the targets ``y`` (``n x T``), the shortest first. The ``times`` may repeat and have gaps.

    :param usual_periods: Those of the calendar, say. They need no peak, only room in the range of the times. Where
        most times have several rows, as in a panel, their means must also recur.

    >>> t = np.arange(400.0)
    >>> y = np.sin(2 * np.pi * t / 7) + np.sin(2 * np.pi * t / 30) ** 3 + np.random.default_rng(0).normal(0, 0.2, 400)
    >>> [round(season.period) for season in find_seasons(t, y[:, None])]
    [7, 30]
    """
    count = len(np.unique(times))
    if count < MIN_USUAL_TIMES or not np.ptp(y, axis=0).any():
        return []
    (values, length), lines = evenly_spaced(times, y), np.empty(0)
    seasons: list[Season] = []
    rest = whole = Periodogram(values, lines)
    background = whole.background(1).clip(MIN_BACKGROUND * y.var(0).mean())
    usual = [length / p for p in sorted(usual_periods) if MIN_USUAL_CYCLES <= length / p < 0.49 * len(values)]
    if len(times) >= 2 * count:  # rows of one time share their shocks, which a model might take for a season
        usual = [cycles for cycles in usual if _recurs(values, cycles)]
    while len(seasons) < MAX_SEASONS and (usual or count >= MIN_TIMES):
        # Further seasons must be sharp, or the flanks of one broad peak would count as several.
        limit = np.maximum(background, rest.background(0.2)) if seasons and not usual else background
        cycles = usual.pop(0) if usual else _best_fundamental(rest, limit, lines)
        if cycles is None:
            break
        harmonics = _harmonics(rest, background, cycles, lines)
        seasons.append(Season(length / cycles, harmonics / length, whole.at(harmonics)))
        rest = Periodogram(values, lines := np.append(lines, harmonics))
    return sorted(seasons, key=lambda season: season.period)


def _recurs(values: np.ndarray, cycles: float) -> bool:
    """An F test of 1, 2, 4, ... harmonics, beside a linear trend and the previous value, for any of the targets."""
    times = np.linspace(0, 1, len(values), endpoint=False)[1:, None]
    most = min(int(len(values) / cycles / 2), MAX_HARMONICS, (len(values) - 6) // 2)
    for series in values.T if most > 0 else ():

        def squares(count: int, series: np.ndarray = series) -> tuple[float, int]:
            waves = np.exp(2j * math.pi * cycles * times * np.arange(1, count + 1)).view(float)
            design = np.hstack([times**0, times, series[:-1, None], waves])
            weights, _, rank, _ = np.linalg.lstsq(design, series[1:], rcond=1e-9)
            return np.square(series[1:] - design @ weights).sum() + 1e-300, len(times) - rank

        before, most_degrees = squares(0)
        for after, degrees in map(squares, {min(2**power, most) for power in range(6)}):
            if stats.beta.cdf(after / before, degrees / 2, (most_degrees - degrees) / 2) < RECURRENCE_LEVEL:
                return True
    return False


def _best_fundamental(spectrum: Periodogram, background: np.ndarray, lines: np.ndarray) -> float | None:
    """The most probable one, if its odds against none reach ``MIN_ODDS``. All octaves are equally likely."""
    cycles, ratios = spectrum.cycles, spectrum.power / background
    count = np.minimum(2 + cycles / 2, 32)  # a background from few values makes the ratio's tail that of an F
    log_factors = stats.lomax.logpdf(ratios, 0.5, scale=3) - stats.lomax.logpdf(ratios, count, scale=count)
    factors = np.exp(MAX_LOG_FACTOR * log_factors / np.hypot(MAX_LOG_FACTOR, log_factors))
    factors[_is_near(cycles, lines)] = 1
    candidates = np.arange(MIN_CYCLES, cycles[-1] + 1e-9, 0.25 / OVERSAMPLING)
    peaks = cycles[signal.find_peaks(np.append(spectrum.power, 0))[0]]
    candidates = candidates[_is_near(candidates, peaks, 0.25) & (np.interp(candidates, cycles, factors) > 1)]
    orders = np.arange(1, SCANNED_HARMONICS + 1)
    each = np.interp(candidates[:, None] * orders, cycles, factors, right=1)
    each = np.minimum(each, each[:, :1] ** 2)  # or a long period would gain from unrelated lines that it happens to hit
    log_odds = np.log1p((each - 1) / orders).sum(1) - np.log(candidates * math.log(cycles[-1]))
    if not (log_odds > math.log(MIN_ODDS)).any():
        return None
    near = candidates[abs(candidates - candidates[log_odds.argmax()]) < 0.5]
    return float(near[np.interp(near[:, None] * orders, cycles, spectrum.power, right=0).sum(1).argmax()])


def _harmonics(spectrum: Periodogram, background: np.ndarray, cycles: float, lines: np.ndarray) -> np.ndarray:
    """The multiples of a fundamental that are worth a line, and that are not among the ``lines`` already."""
    orders = np.arange(1, min(int((spectrum.cycles[-1] + 0.5) / cycles), MAX_HARMONICS**2) + 1)
    orders = orders[(orders == 1) | ~_is_near(orders * cycles, lines)]
    ratios = np.interp(orders * cycles, spectrum.cycles, spectrum.power / background)
    ratios[orders <= FIRST_HARMONICS] = math.inf
    kept = np.argsort(-ratios, kind="stable")[:MAX_HARMONICS]
    return cycles * np.sort(orders[kept[ratios[kept] > 2 * np.log(orders[kept])]])


def _is_near(cycles: np.ndarray, lines: np.ndarray, width: float = PEAK_WIDTH) -> np.ndarray:
    lines = np.sort(lines)
    return lines.searchsorted(cycles - width) < lines.searchsorted(cycles + width)
