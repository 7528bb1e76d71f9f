"""A classifier's labels, and its predictions."""

from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from ..prediction import Prediction
from .arrays import as_weights
from .base import Estimator, checked_targets, cpu_by_default
from .rows import Known, Targets, are_counts
from .training import Training


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any
    _weight_unit: Any = 1.0  # for each class, the sample_weight that counts as one row

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Train on ``X`` and the labels ``y``. If this raises, an earlier fit stays as it was.

        :param y: May be left out if ``X`` is a ``Dataset`` or ``DataLoader`` that gives the labels too.
        :param sample_weight: How much each row matters; 0 leaves it out. Only the ratios count, unless
            ``repeated_rows="observations"``.
        """
        return self._fit(X, y, Known(sample_weight))

    def _targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        """The model sees each class with the evidence that it has. Its weight only changes the odds afterwards."""
        y = checked_targets(y, len(x), self)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weight = as_weights(known.sample_weight, len(x))
        totals, squares = np.bincount(labels, weight), np.bincount(labels, np.square(weight / weight.max()))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            factors = 1 / np.where(totals > 0, totals, np.inf)
        else:
            factors = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError("class_weight has NaN, infinite or negative values. Use 0 to drop a class.")
        self._seen = seen = np.flatnonzero(factors * totals)
        if len(seen) < 2:
            raise ValueError(
                f"A classifier needs at least two classes, but the rows with a positive weight have only one class: "
                f"{self.classes_[seen].tolist()}."
            )
        kish = weight.max() ** 2 * squares[seen] / totals[seen]  # in these units a class has its effective rows
        self._weight_unit = np.ones(len(seen)) if are_counts(weight, self._repeats()) else kish
        self._class_factors, labels = factors[seen] * self._weight_unit, np.searchsorted(seen, labels) % len(seen)
        weight = weight * np.isin(y, self.classes_[seen]) / self._weight_unit[labels]
        return Targets(labels, weight, "classes", num_classes=len(seen))

    def _wrap(self, training: Training) -> None:
        super()._wrap(training)
        if not np.allclose(factors := self._class_factors / self._class_factors.max(), 1):
            self._predictor.class_factors = torch.from_numpy(factors)

    def predict_distribution(self, X: Any) -> Prediction:
        """The full :class:`~gpytorch_baker.Prediction`. It numbers the classes that had any weight in training."""
        with cpu_by_default():
            outputs = self._outputs(X)
            return Prediction(self._predictor.observations(outputs))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of ``classes_``, ``n x C``."""
        with cpu_by_default():
            seen = self.predict_distribution(X).probs.numpy()
        probs = np.zeros((len(seen), len(self.classes_)))
        probs[:, self._seen] = seen
        return probs

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        labels = self.predict_proba(X).argmax(1)
        return self.classes_[labels]
