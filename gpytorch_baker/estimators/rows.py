"""Training data in the one form that the learners take: distinct rows with weights, in standard units."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

MIN_GROUPS = 25  # with fewer distinct inputs, none can be spared
HELD_SHARE, MAX_HELD = 0.2, 2000
MAX_SIGMAS = 1e6  # an input that lies further out is as strange as one that lies here, and would overflow


class Rows(NamedTuple):
    """Distinct training rows.

    :param x: ``n x ...``
    :param y: Standardized targets, ``n x T``, or class indices, ``n``.
    :param weight: The power of each row's likelihood, ``n``.
    :param group: ``n`` integers, equal where the inputs are.
    :param place: Where each row stands among all of them.
    :param noise: The known noise variances, ``n x T``.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    group: Tensor
    place: Tensor
    noise: Tensor | None = None

    @property
    def size(self) -> int:
        return len(self.y)

    @property
    def num_classes(self) -> int:
        """0 for regression."""
        return 0 if self.y.is_floating_point() else int(self.y.max()) + 1

    @property
    def num_outputs(self) -> int:
        """The number of latent functions: one for each target, one for two classes, or one for each class."""
        return self.y.size(-1) if self.y.is_floating_point() else 1 if self.num_classes == 2 else self.num_classes

    @property
    def tame_y(self) -> Tensor:
        """The targets to start a model from. One with a known, huge noise may lie anywhere."""
        return self.y if self.noise is None else self.y.clamp(-4, 4)

    def take(self, index: Tensor) -> "Rows":
        return Rows(*(part if part is None else part[index] for part in self))  # type: ignore[arg-type]

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Rows":
        """The rows on ``device``, with their real numbers in ``dtype``."""
        parts = (p if p is None else p.to(device, dtype if p.is_floating_point() else None) for p in self)
        return Rows(*parts)  # type: ignore[arg-type]

    def batches(self, size: int) -> Iterator["Rows"]:
        """Random batches without end. Each pass over the rows is cut into equal parts of at most ``size``."""
        while True:
            for index in torch.randperm(self.size).tensor_split(min(-(-self.size // size), max(self.size // 2, 1))):
                yield self.take(index)

    def hold_out(self) -> tuple["Rows", "Rows | None"]:
        """Rows to train on and rows to judge by. Equal inputs stay together, and each class stays in training.

        But where a few inputs were each measured several times, new measurements of those are what is to be predicted.
        """
        is_measured_again = not self.num_classes and self.size >= 2 * (int(self.group.max()) + 1)
        group = self.place if is_measured_again else self.group
        num_groups = int(group.max()) + 1
        if num_groups < MIN_GROUPS:
            return self, None
        order = torch.randperm(num_groups)
        if self.num_classes:  # sorted by class, every k-th group makes a stratified sample
            labels = np.zeros(num_groups, dtype=np.int64)
            labels[self.group.numpy()] = self.y.numpy()
            order = order[torch.from_numpy(labels)[order].argsort(stable=True)]
        count = min(int(HELD_SHARE * num_groups), MAX_HELD)
        is_held = torch.isin(group, order[((torch.arange(count) + 0.5) * num_groups / count).long()])
        if self.num_classes:
            is_held &= ~torch.isin(self.group, self.group[~torch.isin(self.y, self.y[~is_held])])
        return (self.take(~is_held), self.take(is_held)) if is_held.any() else (self, None)


class Units(NamedTuple):
    """``(value - center) / scale`` is standardized. An infinite scale hides a column.

    :param is_wild: Marks the columns whose standardized values z then become 3 asinh(z / 3).
    """

    center: np.ndarray
    scale: np.ndarray
    is_wild: np.ndarray | bool = False

    @classmethod
    def of_inputs(cls, x: np.ndarray, weight: np.ndarray) -> "Units":
        """Neither a few extreme values nor the rarer of two set a column's scale."""
        is_wild = has_outliers(x)
        center, scale = _moments(np.where(is_wild, _trimmed(x), x), weight)
        low, high = x.min(0), x.max(0)
        scale = np.where(((x == low) | (x == high)).all(0), high / 2 - low / 2, scale)
        return cls(center, np.where(_varies(x) & (scale > 0), scale, np.inf), is_wild)

    @classmethod
    def of_targets(cls, y: np.ndarray, weight: np.ndarray, noise: np.ndarray | None) -> "Units":
        """Rows that are known to be far noisier than most have little say."""
        if noise is not None:
            noise, limit = noise.max(1), 100 * np.median(noise.max(1))
            weight = weight * np.divide(limit, noise, out=np.ones_like(noise), where=noise > limit)
        center, scale = _moments(y, weight)
        return cls(center, np.where(_varies(y) & (scale > 0), scale, 1e-8 * np.maximum(abs(center), 1)))

    def standardize(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            z = ((values - self.center) / self.scale).clip(-MAX_SIGMAS, MAX_SIGMAS)
        return np.where(self.is_wild, 3 * np.arcsinh(z / 3), z) if np.any(self.is_wild) else z


def has_outliers(values: np.ndarray) -> np.ndarray:
    """For each column, whether the outer hundredth at each end triples its standard deviation."""
    trimmed, ones = _trimmed(values), np.ones(len(values))
    return (len(values) >= MIN_GROUPS) & _varies(trimmed) & (_moments(values, ones)[1] / 3 > _moments(trimmed, ones)[1])


def _trimmed(values: np.ndarray) -> np.ndarray:
    return values.clip(np.quantile(values, 0.01, 0, method="higher"), np.quantile(values, 0.99, 0, method="lower"))


def _varies(values: np.ndarray) -> np.ndarray:
    """For each column, whether it changes by more than rounding."""
    return values.max(0) / 2 - values.min(0) / 2 > 8 * np.finfo(float).eps * abs(values).max(0)


def _moments(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    size = np.maximum(abs(values).max(0), np.finfo(float).tiny)  # so that no square overflows
    mean = np.average(values / size, 0, weight)
    return size * mean, size * np.average((values / size - mean) ** 2, 0, weight) ** 0.5


def merge(x: np.ndarray, y: np.ndarray, weight: np.ndarray, noise: np.ndarray | None) -> tuple[Any, ...]:
    """Drop the rows of weight 0, join equal ones, and sort them. So a weight of 2 is exactly a row given twice.

    :return: ``x``, ``y``, ``weight``, ``group`` and ``noise``, as in :class:`Rows`.

    >>> merge(np.array([[1.0], [2.0], [1.0]]), np.array([0, 1, 0]), np.array([1.0, 0.0, 2.0]), None)[:3]
    (array([[1.]]), array([0]), array([3.]))
    """
    kept = np.flatnonzero(weight)
    group = _ranks(x[kept])
    row = _ranks(np.column_stack([group, y[kept], *([] if noise is None else [noise[kept]])]))
    first = np.unique(row, return_index=True)[1]
    index = kept[first]
    return x[index], y[index], np.bincount(row, weight[kept]), group[first], None if noise is None else noise[index]


def _ranks(values: np.ndarray) -> np.ndarray:
    """For each row, its place among the distinct rows, in the order of their bytes."""
    flat = np.ascontiguousarray(values.reshape(len(values), -1) + 0)  # adding 0 turns -0.0 into 0.0
    return np.unique(flat.view(f"V{flat.shape[1] * flat.itemsize}").ravel(), return_inverse=True)[1]


def likelihood_powers(weight: np.ndarray, group: np.ndarray, is_regression: bool) -> np.ndarray:
    """Weights as counts of observations, at least 1 on average.

    In regression they average exactly 1 if an input hardly ever recurs with another target. Repeated rows are then
    copies rather than measurements, and counting them would prove that there is no noise.
    """
    num_groups = group.max() + 1
    are_copies = is_regression and num_groups >= MIN_GROUPS and len(group) < 1.1 * num_groups
    return weight / (weight.mean() if are_copies else min(weight.mean(), 1))
