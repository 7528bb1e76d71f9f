"""A classifier's labels, and its predictions."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from ..prediction import Prediction
from .arrays import as_weights
from .base import Estimator, checked_targets, cpu_by_default
from .rows import Targets


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Train on ``X`` and the labels ``y``. If this raises, an earlier fit stays as it was.

        :param y: May be left out if ``X`` is a ``Dataset`` or ``DataLoader`` that gives the labels too.
        :param sample_weight: A weight of 2 is the row given twice, and 0 leaves it out.
        """
        return self._fit(X, y, sample_weight)

    def _targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        y = checked_targets(y, len(x), self)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weight = as_weights(sample_weight, len(x))
        totals = np.bincount(labels, weight)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            weight = weight * totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)[labels]
        elif self.class_weight is not None:
            weight = as_weights(
                weight * compute_class_weight(self.class_weight, classes=self.classes_, y=y)[labels], len(x)
            )
        self._seen = np.unique(labels[weight > 0])
        if len(self._seen) < 2:
            raise ValueError(
                f"A classifier needs at least two classes, but the rows with a positive weight have only one class: "
                f"{self.classes_[self._seen].tolist()[0]!r}."
            )
        return Targets(np.searchsorted(self._seen, labels), weight, "classes", num_classes=len(self._seen))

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
