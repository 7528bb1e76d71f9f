"""The periodogram of values at uneven times."""

import math

import numpy as np
from scipy import fft, signal

MAX_GRID_SIZE = 2**17
OVERSAMPLING = 8
PEAK_WIDTH = 1.5  # in cycles, to either side


def evenly_spaced(times: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """The values ``y`` (``n x T``) on a grid of the median spacing, and its length. Equal times are averaged."""
    times, place, counts = np.unique(times, return_inverse=True, return_counts=True)
    span = times[-1] - times[0]
    grid = np.linspace(times[0], times[-1], round(min(span / np.median(np.diff(times)) + 1, MAX_GRID_SIZE)))
    values = np.column_stack([np.interp(grid, times, np.bincount(place, column) / counts) for column in y.T])
    return values, span * len(grid) / (len(grid) - 1)


class Periodogram:
    """Of evenly spaced values ``n x T``, in cycles over their length, without a quadratic trend.

    :param lines: Sinusoids of these frequencies are removed too. Their amplitudes may change linearly.
    :ivar power: At each of the ``cycles``. At its peak, a sinusoid has its variance.

    >>> periodogram = Periodogram(np.sin(2 * np.pi * np.arange(100) / 10)[:, None])
    >>> periodogram.cycles[periodogram.power.argmax()].item(), periodogram.power.max().round(2).item()
    (10.0, 0.5)
    """

    def __init__(self, values: np.ndarray, lines: np.ndarray | tuple[()] = ()) -> None:
        times = np.linspace(-0.5, 0.5, len(values), endpoint=False)[:, None]
        taper = signal.windows.tukey(len(values) + 2, 0.3)[1:-1, None]
        waves = np.exp(2j * math.pi * times * np.asarray(lines)).view(float)
        design = taper * np.hstack([times ** np.arange(3), waves, times * waves])
        residual = taper * values - design @ np.linalg.lstsq(design, taper * values, rcond=None)[0]
        transform = fft.rfft(residual, OVERSAMPLING * len(values), 0)
        self.power = 2 * np.square(abs(transform)).mean(1) / taper.sum() ** 2
        self.cycles = np.arange(len(self.power)) / OVERSAMPLING

    def at(self, cycles: np.ndarray) -> np.ndarray:
        """Beyond the Nyquist frequency, the power of the alias."""
        return np.interp(self.cycles[-1] - abs(self.cycles[-1] - cycles), self.cycles, self.power)

    def background(self, octaves: float) -> np.ndarray:
        """The mean power that the median below, or that above, each frequency implies: whichever is more."""
        knots, ratios = np.geomspace(2, self.cycles[-1], 256), 2 ** np.linspace(0, octaves, 64)
        sides = (knots[:, None] - PEAK_WIDTH) / ratios, (knots[:, None] + PEAK_WIDTH) * ratios
        medians = np.maximum(*(np.median(self.at(side.clip(1)), 1) for side in sides))
        return np.interp(self.cycles, knots, medians) / math.log(2)
