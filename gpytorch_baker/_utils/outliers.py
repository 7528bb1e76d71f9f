"""Odd values in a column."""

import numpy as np

ODD_FACTOR, FEW_VALUES = 10, 20  # among few values wide gaps are common: with so many, the factor is doubled


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """The least and the largest value that is not odd, as a code for "missing" or a slip of the decimal point is.

    Values are odd beyond a gap that multiplies the distance from their median by ``ODD_FACTOR``, if most distinct
    values and most rows lie within it.

    >>> usual_range(np.array([-999.0, 1, 2, 3, 5, -999]))
    (1.0, 5.0)
    """
    distinct, counts = np.unique(values, return_counts=True)
    distances = abs(distinct - distinct[len(distinct) // 2])
    order = distances.argsort()
    holds_most = (2 * counts[order].cumsum() > len(values)) & (2 * np.arange(1, len(order) + 1) > len(order))
    factors = ODD_FACTOR * (1 + FEW_VALUES / np.arange(1, len(order)))
    is_gap = np.append(distances[order[1:]] / factors > distances[order[:-1]], True)
    kept = distinct[order[: (holds_most & is_gap).argmax() + 1]]
    return float(kept.min()), float(kept.max())


def is_usual(values: np.ndarray) -> np.ndarray:
    """Which values lie in the :func:`usual_range` of those that are not NaN."""
    low, high = usual_range(values[~np.isnan(values)])
    return (low <= values) & (values <= high)
