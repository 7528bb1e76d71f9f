"""Scores of predicted quantiles, which every method can give."""

import numpy as np

LEVELS = (0.025, 0.05, 0.15, 0.25, 0.35, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95, 0.975)


def quantile_scores(y: np.ndarray, quantiles: np.ndarray) -> dict[str, float]:
    """The CRPS, as twice the mean pinball loss at the ten inner ``LEVELS``, and two scores of the 95% interval.

    :param quantiles: ``n x 12``, at ``LEVELS``.
    """
    errors, levels = y[:, None] - quantiles, np.array(LEVELS)
    pinball = np.maximum(levels * errors, (levels - 1) * errors).mean(0)
    return {
        "crps": float(2 * pinball[1:-1].mean()),
        "interval_score": float((pinball[0] + pinball[-1]) / LEVELS[0]),
        "coverage": float(np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0))),
    }
