"""The features of a column of categories: indicators of its common levels, and the effect of each level."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.preprocessing import TargetEncoder
from torch import Tensor

from .._utils.seeds import new_seed, permutation

MAX_EFFECTS = 4  # features of one column, for several targets or classes
MAX_INDICATORS, MIN_COUNT = 32, 5  # of many levels, and the observations that each of those needs
MIN_LARGE = 20  # rows of a group, from which the other terms of the kernel may tell it from the others too
MAX_COPIES = 200_000  # beyond, the counts are scaled down
NUM_FOLDS = 10
MIN_SCORE = 2.0  # in standard errors: how well the effects must predict rows that they were not computed from
NUM_TREES, MAX_TREE_ROWS = 50, 8192


class Levels(NamedTuple):
    """Looks up a level's features. The last row of ``table`` is for a level that is missing or was not seen."""

    column: int
    table: Tensor

    def __call__(self, indices: Tensor) -> Tensor:
        count = len(self.table) - 1
        return self.table[torch.where((indices >= 0) & (indices < count), indices, count).long()]


class Codes(NamedTuple):
    """A level's index as it is, for a ``GroupKernel``. A missing one is -1."""

    column: int

    def __call__(self, indices: Tensor) -> Tensor:
        return indices.where(~indices.isnan(), -1).unsqueeze(-1)


def level_means(indices: np.ndarray, num_levels: int, y: np.ndarray) -> np.ndarray:
    """The table of ``Levels``: the mean of the targets at each level, which tells a model the level's scale.

    A level of few rows gets 0, since its mean would give away their own targets. If all are such, there is no column.
    """
    y = y if y.shape[1] <= MAX_EFFECTS else y.mean(1, keepdims=True)
    places = np.nan_to_num(indices, nan=num_levels).astype(int)
    counts = np.bincount(places, minlength=num_levels + 1)[:, None]
    is_large = (counts >= MIN_LARGE) & (np.arange(num_levels + 1) < num_levels)[:, None]
    sums = np.column_stack([np.bincount(places, column - column.mean(), num_levels + 1) for column in y.T])
    return np.where(is_large, sums / counts.clip(1), 0)[:, : y.shape[1] * is_large.any()]


def indicators(indices: np.ndarray, num_levels: int, weight: np.ndarray, min_count: int) -> np.ndarray:
    """The table of ``Levels``: for the common levels, which have at least ``min_count`` rows. With 0, for all."""
    counts = np.bincount(np.nan_to_num(indices, nan=num_levels).astype(int), weight, num_levels + 1)[:-1]
    is_common = counts >= max(weight.sum() / MAX_INDICATORS, min_count)
    kept = np.flatnonzero(is_common if min_count else counts)
    if len(kept) == num_levels <= 2:  # one indicator is enough
        return np.append(np.arange(num_levels), (num_levels - 1) / 2)[:, None]
    return (np.arange(num_levels + 1)[:, None] == kept).astype(float)


class Copies(NamedTuple):
    """The training rows, each as often as it was observed, since the effects take no weights.

    A row whose input no other row has counts once: its copies may come from resampling, and would leak its target.

    :param rows: The row of each copy.
    :param pool: For each row, a number that it shares with those that must get the same features.
    """

    rows: np.ndarray
    pool: np.ndarray

    @classmethod
    def of(cls, weight: np.ndarray, group: np.ndarray) -> "Copies":
        counts = np.where(np.bincount(group)[group] > 1, weight, 1)
        counts = np.rint(counts * min(MAX_COPIES / counts.sum(), 1)).clip(1).astype(int)
        each, is_repeated = np.arange(len(group)), np.bincount(group, counts > 1)[group] > 0
        pool = np.unique(np.where(is_repeated, group, len(group) + each), return_inverse=True)[1]
        return cls(each.repeat(counts), pool)

    def means(self, values: np.ndarray) -> np.ndarray:
        """For each row, the mean of the copies' ``values`` in its pool."""
        pools = self.pool[self.rows]
        return np.column_stack([np.bincount(pools, column) / np.bincount(pools) for column in values.T])[self.pool]


def residuals(others: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
    """What the other columns leave unexplained of the targets ``y``, by a forest's out-of-bag predictions.

    :return: At most ``count`` principal components.
    """
    y = np.asarray(PCA(count, svd_solver="full").fit_transform(y)) if y.shape[1] > count else y - y.mean(0)
    if not others.size:
        return y
    options = {"max_samples": min(len(y), MAX_TREE_ROWS), "min_samples_leaf": 5, "random_state": new_seed() % 2**32}
    forest = RandomForestRegressor(NUM_TREES, max_features=0.5, oob_score=True, **options)
    return y - forest.fit(others, y.squeeze(1) if y.shape[1] == 1 else y).oob_prediction_.reshape(y.shape)


def effects(indices: np.ndarray, num_levels: int, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each level's mean ``residual``, shrunk towards zero by empirical Bayes.

    :return: The table of ``Levels``; the effects at the training rows, each without its own fold, so that no row's
        feature holds its target; and whether those predict the residuals at all.
    """
    table, crossed = np.zeros((num_levels + 1, residual.shape[1])), np.zeros_like(residual)
    rows = np.flatnonzero(~np.isnan(indices))
    folds, levels = permutation(len(rows)).numpy() % NUM_FOLDS, np.arange(num_levels, dtype=float)

    def fitted(known: np.ndarray) -> np.ndarray:
        encoder, columns = TargetEncoder([levels], target_type="continuous"), []
        for y in residual[known].T:
            columns.append(encoder.fit(indices[known, None], y).encodings_[0] - encoder.target_mean_)
        return np.nan_to_num(np.column_stack(columns))

    if len(rows) > 1:
        table[:-1] = fitted(rows)
        for fold in np.unique(folds):
            held = rows[folds == fold]
            crossed[held] = fitted(rows[folds != fold])[indices[held].astype(int)]
    products = (crossed * residual).sum(1)
    return table, crossed, bool(products.sum() > MIN_SCORE * np.sqrt(2 * np.square(products).sum()))
