"""Standard units for the inputs and the targets."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from .._utils.outliers import ODD_FACTOR, usual_range
from .._utils.rounding import is_constant

EPS = np.finfo(float).eps
MIN_ROWS_FOR_OUTLIERS = 25
MAX_SIGMAS = 1e6  # standardized values are clipped here, so that their squares cannot overflow


class Units(NamedTuple):
    """``(value - center) / scale`` is standardized. A column of infinite scale becomes 0.

    :param heavy_tailed: Marks the columns whose standardized values z then become 3 asinh(z / 3).
    :param usual: ``3 x d``: for each column the ends of its :func:`usual_range`, or infinity where it has no odd
        values, and half that range. Odd values are first moved close to those ends.
    :param exposure: For counts, the exposure at which the model's latent function is the logarithm of their mean.
    :param takes_log: For a series, whether the values are the logarithms of its targets.
    """

    center: np.ndarray
    scale: np.ndarray
    heavy_tailed: np.ndarray | bool = False
    usual: np.ndarray | None = None
    exposure: float = 1.0
    takes_log: bool = False

    @classmethod
    def of_inputs(cls, x: np.ndarray, weight: np.ndarray, eps: np.ndarray, prefers_logs: bool = False) -> "Units":
        """For a column with outliers, the mean and scale come from values clipped to the 1st and 99th percentiles.

        A column with two values is scaled by half their distance, however rare one of them is.

        :param eps: The relative rounding error of the columns. One that changes by no more is left out.
        :param prefers_logs: Take a column that spans orders of magnitude in logarithms, if those are less skewed.
        """
        ends = np.array([usual_range(column) for column in x.T]).reshape(-1, 2).T
        is_cut = (ends != [x.min(0), x.max(0)]) & (len(x) >= MIN_ROWS_FOR_OUTLIERS) & _varies(ends, eps)
        unit = np.where(is_cut.any(0), ends[1] / 2 - ends[0] / 2, 1)
        usual = np.vstack([np.where(is_cut, ends, [[-np.inf], [np.inf]]), unit]) if is_cut.any() else None
        x = _drawn_in(torch.from_numpy(x), usual).numpy()
        heavy_tailed = has_outliers(x)
        center, scale = _moments(np.where(heavy_tailed, _clipped(x), x), weight)
        low, high = x.min(0), x.max(0)
        scale = np.where(((x == low) | (x == high)).all(0), high / 2 - low / 2, scale)
        for j in np.flatnonzero((low > 0) & (high / ODD_FACTOR > low) & prefers_logs):
            if abs(stats.skew(np.log(x[:, j]))) < stats.skew(x[:, j] / high[j]):
                center[j], scale[j], heavy_tailed[j] = 0, low[j] / 3, True
        return cls(center, np.where(_varies(x, eps) & (scale > 0), scale, np.inf), heavy_tailed, usual)

    @classmethod
    def of_targets(cls, y: np.ndarray, weight: np.ndarray, noise: np.ndarray | None) -> "Units":
        """A row whose known noise is over 100 times the median gets less weight in the mean and the scale."""
        if noise is not None:
            noise, limit = noise.max(1), 100 * np.median(noise.max(1))
            weight = weight * np.divide(limit, noise, out=np.ones_like(noise), where=noise > limit)
        if np.isnan(y).any():
            each = (cls.of_targets(own[~np.isnan(own), None], weight[~np.isnan(own)], None)[:2] for own in y.T)
            center, scale = map(np.concatenate, zip(*each, strict=True))
            return cls(center, scale)
        center, scale = _moments(y, weight)
        return cls(center, np.where(_varies(y) & (scale > 0), scale, 1e-8 * np.maximum(abs(center), 1)))

    @classmethod
    def of_outlying_targets(cls, y: np.ndarray, weight: np.ndarray) -> "Units":
        """For heavy-tailed noise: from targets that are clipped to their 10th and 90th percentiles, if those differ."""
        clipped = y.clip(*np.quantile(y, [0.1, 0.9], 0))
        return cls.of_targets(clipped if _varies(clipped).all() else y, weight, None)

    def fixed(self, columns: np.ndarray, center: Any, scale: Any) -> "Units":
        """With these ``columns``, a mask, only centred and scaled, and by these numbers."""
        units = Units(*(part if part is None else np.copy(part) for part in self[:4]))  # type: ignore[arg-type]
        units.center[columns], units.scale[columns], units.heavy_tailed[columns] = center, scale, False  # type: ignore[index]
        if units.usual is not None:
            units.usual[:2, columns] = [[-np.inf], [np.inf]]
        return units

    def offset(self, exposure: np.ndarray | None, count: int) -> np.ndarray | None:
        """What is added to the latent values of ``count`` rows with these exposures, which are 1 by default."""
        if exposure is None and self.exposure == 1:
            return None
        return np.log((np.ones(count) if exposure is None else exposure) / self.exposure)

    def standardize(self, values: Tensor) -> Tensor:
        values = _drawn_in(values, self.usual)
        z = ((values - torch.tensor(self.center)) / torch.tensor(self.scale)).clamp(-MAX_SIGMAS, MAX_SIGMAS)
        if not np.any(self.heavy_tailed):
            return z
        size = torch.where(z < 0, -z, z) / 3  # onnxruntime has no asinh in float64
        compressed = 3 * (size + (size * size + 1).sqrt()).log()
        return torch.where(torch.tensor(self.heavy_tailed), torch.where(z < 0, -compressed, compressed), z)


def _drawn_in(values: Tensor, usual: np.ndarray | None) -> Tensor:
    """Values beyond the usual ones keep their order, but even a thousand ranges away becomes about one."""
    if usual is None:
        return values
    (low, high), unit = torch.tensor(usual[:2]), torch.tensor(usual[2])
    inside = torch.where(values < low, low, torch.where(values > high, high, values))
    excess = torch.where(values < low, low - values, values - inside) / unit
    return inside + torch.where(values < low, -unit, unit) * (1 + (1 + excess).log()).log()


def has_outliers(values: np.ndarray) -> np.ndarray:
    """For each column, whether clipping to the 1st and 99th percentiles leaves under a third of its deviation."""
    clipped, ones = _clipped(values), np.ones(len(values))
    return (
        (len(values) >= MIN_ROWS_FOR_OUTLIERS)
        & _varies(clipped)
        & (_moments(values, ones)[1] / 3 > _moments(clipped, ones)[1])
    )


def _clipped(values: np.ndarray) -> np.ndarray:
    return values.clip(np.quantile(values, 0.01, 0, method="higher"), np.quantile(values, 0.99, 0, method="lower"))


def _varies(values: np.ndarray, eps: Any = EPS) -> np.ndarray:
    """For each column, whether it changes by more than rounding."""
    return ~is_constant(torch.from_numpy(np.stack([values.min(0), values.max(0)])), torch.as_tensor(eps))[0].numpy()


def _moments(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = np.maximum(abs(values).max(0), np.finfo(float).tiny)  # so that no square overflows
    mean = np.average(values / size, 0, weight)
    return size * mean, size * np.average((values / size - mean) ** 2, 0, weight) ** 0.5
