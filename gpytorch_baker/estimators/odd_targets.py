"""Targets that lie far from all others, as a slip of the decimal point does."""

import numpy as np
import torch

from .._utils.checks import warn
from .._utils.outliers import is_usual
from . import left_out
from .predictor import Predictor
from .rows import Rows
from .units import MIN_ROWS_FOR_OUTLIERS, has_outliers

MIN_SCORE = 2.0  # in standard errors. Five equal values reach it


def isolated(y: np.ndarray) -> np.ndarray:
    """Which of the targets ``n x T`` are odd, and too few to show that such values move the mean.

    >>> y = np.append(np.linspace(0, 1, 100), [999.0] * 5)[:, None]
    >>> isolated(y[:101]).nonzero()[0], isolated(y).any().item()
    (array([100]), False)
    """
    is_odd = ~np.apply_along_axis(is_usual, 0, y) & ~np.isnan(y) & (len(y) >= MIN_ROWS_FOR_OUTLIERS)
    distances = np.where(is_odd, y - np.nanmedian(y, 0), 0)
    return is_odd & (abs(distances.sum(0)) <= MIN_SCORE * np.hypot.reduce(distances, 0))


def explains(predictor: Predictor, rows: Rows) -> bool:
    """Whether the other rows predict the isolated targets at least half of the way, as a rare category can."""
    is_odd = torch.from_numpy(isolated(rows.y.numpy()))
    if not is_odd.any():  # as among logarithms
        return True
    odd, outputs = left_out.predictions(predictor, rows.take(is_odd.any(1)))
    errors, distances = (odd.y - outputs.mean[0]).abs(), (odd.y - rows.y.median(0).values).abs()
    return bool((errors < distances / 2)[is_odd[odd.position]].any())


def warn_of_left_out(values: np.ndarray) -> None:
    warn(
        f"The fit leaves out the rows with the extreme targets {values.tolist()}, which the columns do not explain. "
        'If such values are real, take a logarithm of y, or use likelihood="student_t".'
    )


def warn_of_tails(rows: Rows) -> None:
    y = rows.y[rows.weight >= rows.weight.median() / 100].double()
    if rows.is_gaussian and rows.noise is None and has_outliers(y.where(~y.isnan(), y.nanmedian(0)[0]).numpy()).any():
        warn(
            "A few extreme targets hold most of the variance of y, and the fit takes them for real. If they are "
            "mistakes or codes for a missing value, drop those rows."
        )
