"""What an estimator needs to go on from its fit: ``partial_fit`` and ``warm_start``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .arrays import as_numpy
from .base import Estimator, cpu_by_default
from .encoding import Encoding, Table
from .learner import Learner
from .predictor import Predictor
from .rows import Rows, Targets, training_rows
from .targets import is_lognormal
from .units import Units


class Incremental(Estimator):
    warm_start = False  # release 0.2 had none
    _weight_unit = 1.0  # the sample_weight that the fit counted as one observation

    def _continues(self) -> bool:
        return bool(self.warm_start) and self.__sklearn_is_fitted__()

    def _read_and_train(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        if not self._continues():
            return super()._read_and_train(X, y, sample_weight, noise)
        X, y = self._in_memory(X, y)
        before, x = self._task(), self._inputs(X)
        data = self._targets(x, as_numpy("y", y), sample_weight, noise)
        if self._task() != before:
            raise ValueError("The classes or the number of targets differ from the fit's. Set warm_start=False.")
        self._train(x, data, None)

    def _task(self) -> tuple[Any, ...]:
        classes = self.classes_[self._seen].tolist() if hasattr(self, "classes_") else None  # type: ignore[attr-defined]
        return classes, getattr(self, "n_outputs_", None)

    def _rows(self, x: np.ndarray, data: Targets, table: Table | None) -> tuple[Rows, Encoding | None, Units | None]:
        if self._continues():
            found = self._encoded(x, data, self._repeats()), self._predictor.inputs, self._predictor.targets
        else:
            found = super()._rows(x, data, table)
        self._weight_unit = float(data.weight.sum() / found[0].weight.sum())
        return found

    def _encoded(self, x: np.ndarray, data: Targets, repeats: str | None) -> Rows:
        """In the encoding and the units of the fit."""
        fitted = self._predictor
        is_same = data.num_classes or type(data.likelihood) is type(fitted.likelihood)
        if not is_same or is_lognormal(getattr(self, "likelihood", None)) != fitted.takes_log:
            raise ValueError("likelihood has changed since the fit. Fit anew, with warm_start=False.")
        rows = training_rows(x, data, None, repeats, fitted.targets)[0]
        return rows._replace(x=fitted.features(rows.x)).to(torch.device("cpu"), self._dtype)

    def _kl_weights(self, learner: Learner, rows: Rows) -> Sequence[float]:
        return [self.kl_weight_] if self._continues() else super()._kl_weights(learner, rows)

    def _further_targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        raise NotImplementedError

    def _with_room_for(self, rows: Rows) -> tuple[Predictor, str]:
        """The predictor that these further rows are added to, and its route."""
        raise NotImplementedError

    def _add(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> Any:
        x = self._inputs(X)
        with cpu_by_default(), torch.inference_mode(False):
            data = self._further_targets(x, y, sample_weight, noise)
            data = data if sample_weight is None else data._replace(weight=data.weight / self._weight_unit)
            predictor, route = self._with_room_for(rows := self._encoded(x, data, None))
            predictor.add(rows)
        self._predictor, self.model_, self.route_ = predictor, predictor.model, route
        return self
