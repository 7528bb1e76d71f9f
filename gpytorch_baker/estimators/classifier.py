"""A classifier's labels, and its predictions."""

from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ..prediction import Prediction
from .arrays import as_weights
from .base import Estimator, checked_targets, cpu_by_default
from .rows import Known, Targets, are_counts
from .training import Training
from .units import EPS


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any
    _takes_several_labels = _has_several_labels = False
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
        self._has_several_labels = self._takes_several_labels and (issparse(y) or np.asarray(y).shape[1:] > (1,))
        if self._has_several_labels:
            return self._labels(x, y.toarray() if issparse(y) else y, known)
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

    def _labels(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        y, weight = checked_targets(y, len(x), self, multi_output=True), as_weights(known.sample_weight, len(x))
        if not np.isin(y, (0, 1)).all() or self.class_weight is not None:
            raise ValueError(
                "Several labels to a row must be a matrix of 0 and 1, as MultiLabelBinarizer gives it, and take no "
                "class_weight. For one label to a row, pass a vector."
            )
        self.classes_ = self._seen = np.arange(y.shape[1])
        self._class_factors, self._label_dtype = np.ones(1), y.dtype
        weight = weight if are_counts(weight, self._repeats()) else weight / weight[weight > 0].mean()
        return Targets(y.astype(np.int64), weight, "labels", num_classes=y.shape[1])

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
        if self._has_several_labels:
            return seen[..., 1].clip(EPS, 1 - EPS)
        probs = np.zeros((len(seen), len(self.classes_)))
        probs[:, self._seen] = seen
        return probs

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row. With several labels to a row, 1 for each that is likelier than not."""
        check_is_fitted(self)
        if self._has_several_labels:
            return (self.predict_proba(X) > 0.5).astype(self._label_dtype)
        labels = self.predict_proba(X).argmax(1)
        return self.classes_[labels]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self._takes_several_labels
        return tags
