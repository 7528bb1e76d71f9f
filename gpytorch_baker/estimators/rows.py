"""The one source of training data for models, validation and calibration: distinct, weighted, standardized rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.utils.data import DataLoader

from .._utils.rows import distinct_indices
from .._utils.seeds import permutation
from .._utils.source import Source
from ..initialization.targets import is_regression
from ..likelihoods.propagation import first_sites
from ..models.field_gp import MIN_NOISE
from .dates import is_regular
from .encoding import Encoding, Table, learn_encoding
from .recipes import GAUSSIAN, has_counts, other_likelihood
from .units import MAX_SIGMAS, Units

MIN_GROUPS = 25  # with fewer distinct inputs, none is held out for validation
VALIDATION_SHARE, MAX_VALIDATION_GROUPS = 0.2, 2000


class Known(NamedTuple):
    """The arguments of ``fit`` that say more of each row, as the user gave them."""

    sample_weight: Any = None
    noise: Any = None
    exposure: Any = None


class Targets(NamedTuple):
    """The checked arguments of ``fit``, but for the inputs.

    :param y: ``n x T``, or class indices, ``n``; or for several labels to a row, 0 or 1 for each, ``n x L``.
    :param likelihood: As in a recipe.
    :param num_classes: 0 for regression.
    :param exposure: Of counts, ``n``.
    """

    y: np.ndarray
    weight: np.ndarray
    likelihood: Any
    noise: np.ndarray | None = None
    num_classes: int = 0
    exposure: np.ndarray | None = None


class Time(NamedTuple):
    """The feature that is time.

    :param dates: For dates, as in a ``Series``.
    :param is_series: Whether no other feature varies, and the times are dates or evenly spaced.
    """

    feature: int
    dates: tuple[float, float] | None
    is_series: bool


class Rows(NamedTuple):
    """Distinct training rows.

    :param x: ``n x ...``
    :param y: Standardized targets, ``n x T``, or class indices, ``n``.
    :param weight: The power of each row's likelihood, ``n``.
    :param group: ``n`` integers, equal where the inputs are.
    :param position: Each row's index among all training rows.
    :param noise: The known noise variances, ``n x T``.
    :param offset: What is added to each row's latent value, ``n``: the logarithm of its exposure, in ``units``.
    :param num_classes: 0 for regression.
    :param likelihood: As in a recipe.
    :param encoding: What has made ``x`` of a table's numbers.
    :param units: Those of a regression's targets.
    :param time: The feature that is time, if there is one.
    :param source: If the inputs stay outside memory, ``x`` is ``n`` indices into this. A batch and a sample have been
        read, and for a backbone their ``x`` may be a tuple or a dict.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    group: Tensor
    position: Tensor
    noise: Tensor | None = None
    offset: Tensor | None = None
    num_classes: int = 0
    likelihood: Any = "gaussian"
    encoding: Encoding | None = None
    units: Units | None = None
    time: Time | None = None
    source: Source | None = None

    @property
    def size(self) -> int:
        return len(self.y)

    @property
    def num_outputs(self) -> int:
        """The number of latent functions: one for each target, one for two classes, or one for each class."""
        return 1 if self.num_classes == 2 else self.num_classes or self.y.size(-1)

    @property
    def clipped_y(self) -> Tensor:
        """The targets to start a model from. With known noise they are clipped, since a very noisy one may be huge."""
        return self.y if self.noise is None else self.y.clamp(-4, 4)

    @property
    def is_gaussian(self) -> bool:
        return self.likelihood in GAUSSIAN

    @property
    def has_missing_targets(self) -> bool:
        return bool(self.y.isnan().any())

    @property
    def modelled_shape(self) -> tuple[int, int]:
        """An exact GP's latent functions and its rows. Where targets are missing, each known one has a row."""
        return (1, int((~self.y.isnan()).sum())) if self.has_missing_targets else (self.num_outputs, self.size)

    def gaussian_observations(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The targets, the known noise and the weights, as an exact GP takes them: with several targets as a batch."""
        noise = None if self.noise is None else self.noise.mT.squeeze(0)
        return self.y.mT.squeeze(0), noise, None if (self.weight == 1).all() else self.weight

    def latent_values(self) -> Tensor:
        """What a regression's latent function starts from: ``T x n``."""
        if self.is_gaussian:
            return self.clipped_y.mT
        return first_sites(other_likelihood(self.likelihood), self.y[:, 0], self.weight, 1, self.offset)[1]

    def log_max_rate(self) -> Tensor:
        """The largest latent value that one of these counts suggests, or the largest of these logarithms."""
        if self.units is not None and self.units.takes_log:
            return self.y.max() * self.units.scale[0] + self.units.center[0]
        logs = self.y[:, 0].log()
        return (logs if self.offset is None else logs - self.offset).max().clamp_min(0)

    def take(self, index: Tensor) -> "Rows":
        return Rows(*(part[index] if isinstance(part, Tensor) else part for part in self))  # type: ignore[arg-type]

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Rows":
        """The rows on ``device``, with their real numbers in ``dtype``."""
        parts = (p.to(device, dtype if p.is_floating_point() else None) if isinstance(p, Tensor) else p for p in self)
        return Rows(*parts)  # type: ignore[arg-type]

    def batches(self, size: int) -> Iterator["Rows"]:
        """Random batches without end. Each pass over the rows is cut into equal parts of at most ``size``."""
        while True:
            parts = min(-(-self.size // size), max(self.size // 2, 1))
            yield from self._read(permutation(self.size).tensor_split(parts))

    def sample(self, size: int) -> "Rows":
        """At most ``size`` random rows, with their inputs read."""
        return next(self._read([permutation(self.size)[:size]]))

    def subset(self, size: int) -> "Rows":
        """At most ``size`` random rows."""
        return self.take(permutation(self.size)[:size])

    def _read(self, batches: Sequence[Tensor]) -> Iterator["Rows"]:
        if self.source is None:
            return map(self.take, batches)
        inputs = self.source.read([self.x[index] for index in batches])
        return (self.take(index)._replace(x=x, source=None) for index, (x, _) in zip(batches, inputs, strict=True))

    def embedded(self, embed: Callable[[Any], Tensor]) -> "Rows":
        """With the embeddings of a backbone in the place of the inputs."""
        return self._replace(x=embed(self.x if self.source is None else self.source.take(self.x)), source=None)

    def inputs(self, device: torch.device) -> Tensor | DataLoader:
        """All inputs in their order, as ``predict`` takes them."""
        return self.x.to(device) if self.source is None else self.source.take(self.x).loader()

    def hold_out(self) -> tuple["Rows", "Rows | None"]:
        """Training rows and validation rows. Equal inputs stay together, and each class stays in training.

        In a regression with two or more rows for each input, the task is to predict new measurements at those inputs,
        so the rows are split one by one.
        """
        has_replicates = not self.num_classes and self.size >= 2 * (int(self.group.max()) + 1)
        group = self.position if has_replicates else self.group
        num_groups = int(group.max()) + 1
        if num_groups < MIN_GROUPS:
            return self, None
        order = permutation(num_groups)
        has_classes = self.num_classes and self.y.dim() == 1
        if has_classes:  # sorted by class, every k-th group makes a stratified sample
            labels = np.zeros(num_groups, dtype=np.int64)
            labels[self.group.numpy()] = self.y.numpy()
            order = order[torch.from_numpy(labels)[order].argsort(stable=True)]
        count = min(int(VALIDATION_SHARE * num_groups), MAX_VALIDATION_GROUPS)
        is_held = torch.isin(group, order[((torch.arange(count) + 0.5) * num_groups / count).long()])
        if has_classes:
            is_held &= ~torch.isin(self.group, self.group[~torch.isin(self.y, self.y[~is_held])])
        return (self.take(~is_held), self.take(is_held)) if is_held.any() else (self, None)


def training_rows(
    x: np.ndarray, targets: Targets, table: Table | None, repeats: str | None, units: Units | None = None
) -> Rows:
    """The rows of checked data.

    :param table: None for inputs that the model takes as they are.
    :param repeats: See :func:`likelihood_powers`. With None, the weights are those powers.
    :param units: Those of an earlier fit's targets, to keep.
    """
    num_classes, likelihood = targets.num_classes, targets.likelihood
    x, y, weight, group, noise, exposure = merge(x, targets.y, targets.weight, targets.noise, targets.exposure)
    if repeats is not None:
        weight = likelihood_powers(weight, group, repeats, bool(num_classes))
    if units is None and not num_classes:
        units = _units(y, weight, noise, likelihood)
        units = units if exposure is None else units._replace(exposure=float(np.exp(np.log(exposure).mean())))
    values, offset = torch.from_numpy(y), None
    if units is not None:
        values = values.log() if units.takes_log else values
        values = (values - torch.from_numpy(units.center)) / torch.from_numpy(units.scale)
        values = values.clamp(-MAX_SIGMAS, MAX_SIGMAS) if likelihood in GAUSSIAN else values
        noise = None if noise is None else (noise / units.scale**2).clip(MIN_NOISE)
        offset = units.offset(exposure, len(y))
    features, encoding, time = torch.from_numpy(x), None, None
    if table is not None:
        table = table._replace(has_log_link=has_counts(likelihood))
        rates = values.nan_to_num() if exposure is None else values / torch.from_numpy(exposure).unsqueeze(-1)
        encoding, features = learn_encoding(x, _plain_targets(rates, num_classes, likelihood), weight, group, table)
        time = _time(encoding, table, features)
    arrays = (weight, group, np.arange(len(y), dtype=np.int64), noise, offset)
    parts: list[Any] = [None if array is None else torch.from_numpy(array) for array in arrays]
    return Rows(features, values, *parts, num_classes, likelihood, encoding, units, time)  # type: ignore[call-arg]


def _units(y: np.ndarray, weight: np.ndarray, noise: np.ndarray | None, likelihood: Any) -> Units:
    if likelihood not in GAUSSIAN:  # only one with a location and a scale can take the targets in other units
        has_scale = is_regression(torch.from_numpy(y), other_likelihood(likelihood))
        return Units.of_outlying_targets(y, weight) if has_scale else Units(np.zeros(1), np.ones(1))
    return Units.of_targets(y, weight, noise)


def _plain_targets(y: Tensor, num_classes: int, likelihood: Any) -> np.ndarray:
    """Targets whose means show the effect of a level or a season: indicators of classes, or ranks if not Normal."""
    if num_classes and y.dim() == 1:
        return np.eye(num_classes)[y.numpy()][:, num_classes == 2 :]
    return y.double().numpy() if num_classes or likelihood in GAUSSIAN else stats.rankdata(y.numpy(), axis=0) / len(y)


def _time(encoding: Encoding, table: Table, features: Tensor) -> Time | None:
    """The first column of dates, or else the only column that varies, if it has numbers."""
    varying = encoding.source[(features != features[0]).any(0)].unique().tolist()
    dates = [j for j in varying if table.columns[j].is_date]
    if not dates and (len(varying) != 1 or varying[0] not in encoding.plain):
        return None
    feature, (center, scale) = encoding.source.tolist().index((dates or varying)[0]), encoding.units[:2]
    is_series = (
        len(varying) == 1 and not encoding.has_gaps and (bool(dates) or is_regular(features[:, feature].numpy()))
    )
    return Time(feature, (float(center[feature]), float(scale[feature])) if dates else None, is_series)


def merge(x: np.ndarray, y: np.ndarray, weight: np.ndarray, *others: np.ndarray | None) -> tuple[Any, ...]:
    """Drop the rows of weight 0, join equal ones, and sort them. So a weight of 2 is exactly a row given twice.

    :param others: Further values of each row, such as its noise.
    :return: ``x``, ``y``, ``weight`` and ``group``, as in :class:`Rows`, and the ``others``.

    >>> merge(np.array([[1.0], [2.0], [1.0]]), np.array([0, 1, 0]), np.array([1.0, 0.0, 2.0]))[:3]
    (array([[1.]]), array([0]), array([3.]))
    """
    kept = np.flatnonzero(weight)
    group = distinct_indices(x[kept])
    row = distinct_indices(np.column_stack([group, y[kept], *(part[kept] for part in others if part is not None)]))
    first = np.unique(row, return_index=True)[1]
    index = kept[first]
    rest = (part if part is None else part[index] for part in others)
    return x[index], y[index], np.bincount(row, weight[kept]), group[first], *rest


def are_counts(weight: np.ndarray, repeats: str) -> bool:
    """Whether a ``sample_weight`` says how often each row was observed, rather than only how much it matters.

    On few rows whole numbers do, since scikit-learn's checks ask that they equal repeated rows there.
    """
    is_few = int(np.count_nonzero(weight)) < MIN_GROUPS
    return repeats == "observations" or (is_few and bool((weight == weight.round()).all()))


def likelihood_powers(weight: np.ndarray, group: np.ndarray, repeats: str, has_classes: bool = False) -> np.ndarray:
    """Weights as counts of observations.

    :param repeats: With ``"observations"`` they stay as they are, or are scaled up to an average of 1. With
        ``"copies"`` they average 1, since counting copies would drive the noise to zero. With ``"auto"``, the
        rows whose input no other row has average 1, if they are the majority and at least ``MIN_GROUPS``.
    :param has_classes: Equal labels are no sign of copies, so ``"auto"`` then leaves the weights as they are.

    >>> likelihood_powers(np.r_[np.full(30, 2.0), 60, 40], np.r_[np.arange(30), 30, 30], "auto")[-3:]
    array([ 1., 30., 20.])
    """
    if repeats == "auto" and has_classes:
        return weight
    is_alone = np.bincount(group)[group] == 1
    if repeats == "auto" and is_alone.sum() >= MIN_GROUPS and is_alone.mean() > 0.5:
        return weight / weight[is_alone].mean()
    return weight / (weight.mean() if repeats == "copies" else min(weight.mean(), 1))
