"""What all estimators share: they read and encode the data, train a model, and wrap it in a ``Predictor``."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import check_array, check_random_state, check_X_y
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .._utils.checks import check_count, check_option, check_positive, check_unmasked, warn
from .._utils.seeds import generator_for, new_seed, private_generator, seeded
from .._utils.source import Source, is_dataset
from ..training.fitting import training_context
from . import storage
from .arrays import Numbers, as_arrays, as_inputs, as_numpy, check_present, precisions
from .calibration import MAX_CALIBRATION_ROWS, calibrate_classes, calibrate_regression
from .columns import CATEGORIES, Column, learn_columns, read_columns
from .encoding import Table
from .importances import importances
from .outputs import Outputs, model_rows
from .predictor import Draws, Predictor
from .rows import Known, Rows, Targets, training_rows
from .serving import FrozenEstimator
from .training import Options, Training


class Estimator(BaseEstimator):
    """See :mod:`gpytorch_baker.estimators` for the shared parameters."""

    kl_weight: float | str
    learning_rate: float | None
    batch_size: int | None
    max_steps: int | None
    num_draws: int | None
    device: Any
    verbose: bool | int
    random_state: Any
    repeated_rows: str
    _dtype = torch.float32
    _knows_seasons = False
    _columns: list[Column] | None = None  # of a table

    def _fit(self, X: Any, y: Any, known: Known) -> Any:
        """If this raises, an earlier fit stays; but after Ctrl-C the estimator has the best model so far."""
        return self._fit_by(lambda: self._train_on(X, y, known), X)

    def _fit_by(self, train: Callable[[], Training], X: Any = None) -> Any:
        before, seed = dict(vars(self)), seed_of(self.random_state)
        try:
            with cpu_by_default(), private_generator(seed), self._seeding_own_code(X, seed), training_context():
                training = train()
                try:
                    self._wrap(training)
                except KeyboardInterrupt:  # a second one discards the fit
                    training.was_interrupted = True
                    self._wrap(training)
        except BaseException:
            self.__dict__ = before
            raise
        if training.was_interrupted:
            warn(f"Training was interrupted after {self.n_iter_} steps. The estimator holds the best model so far.")
            raise KeyboardInterrupt
        return self

    def _train_on(self, X: Any, y: Any, known: Known) -> Training:
        x, y, table = self._read(X, y, known.sample_weight)
        return self._train(self._rows(x, self._targets(x, y, known), table))

    def _wrap(self, training: Training) -> None:
        """Set the fitted attributes."""
        self._predictor = predictor = self._predictor_of(training)
        parts, rows = predictor.parts, training.rows
        if parts.is_gaussian and parts.noise_field is None:
            predictor.noise = (parts.noise.detach() if rows.noise is None else rows.noise.mean(0)).double().cpu()
        self._calibrate(predictor, training)
        self.route_ = training.route
        self.kl_weight_, self.kl_weight_scores_ = training.best.kl_weight, training.kl_scores
        self.n_iter_, self.loss_curve_ = len(training.losses), training.loss_curve

    def _predictor_of(self, training: Training) -> Predictor:
        """Before any calibration."""
        return Predictor(training.result(), self._draws(training), training.rows.encoding, training.rows.units)

    def _targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        """The other arguments of ``fit``, checked against the inputs ``x``."""
        raise NotImplementedError

    def _train(self, rows: Rows) -> Training:
        """Build a model for these rows, and train it."""
        raise NotImplementedError

    def _draws(self, training: Training) -> Draws:
        return Draws(training.options.num_draws, new_seed())

    def _calibrate(self, predictor: Predictor, training: Training, may_narrow: bool = True) -> None:
        """Correct a model that is no posterior. The new noise replaces a constant one, and adds to any other."""
        rows, validation = training.rows, training.best.validation
        if not training.needs_calibration(training.best.kl_weight):
            return
        if rows.num_classes:
            predictor.correction = calibrate_classes(validation)
            return
        sample = rows.sample(MAX_CALIBRATION_ROWS)
        predictor.correction = calibrate_regression(validation, predictor.run(sample.x), sample, rows.size, may_narrow)
        if rows.noise is None:
            predictor.noise, predictor.correction = predictor.correction.noise, predictor.correction._replace(noise=0.0)

    def _seeding_own_code(self, X: Any, seed: int) -> AbstractContextManager[Any]:
        """The user's modules and datasets can only draw from the global generator, so their fits take turns."""
        if not (is_dataset(X) or any(isinstance(value, nn.Module) for value in self.get_params(False).values())):
            return nullcontext()
        torch.empty((), device=self.device)  # a generator is only seeded once its device is in use
        return seeded(seed + 1)

    def _options(self) -> Options:
        batch_size, max_steps, num_draws = (
            None if getattr(self, name) is None else check_count(name, getattr(self, name), minimum)
            for name, minimum in (("batch_size", 2), ("max_steps", 1), ("num_draws", 1))
        )
        rate = None if self.learning_rate is None else check_positive("learning_rate", self.learning_rate, "None")
        device = torch.device(self.device)
        return Options(self.kl_weight, rate, batch_size, max_steps, num_draws, device, bool(self.verbose))

    def _is_table(self, num_dims: int) -> bool:
        """Whether inputs of this many dimensions are columns to encode and standardize."""
        return True

    def _takes_any_width(self) -> bool:
        """Whether the model is built for the features, so that a column may give several."""
        return True

    def _as_model_input(self, x: np.ndarray) -> np.ndarray:
        """Inputs that are no table, as the model takes them."""
        return x

    def _in_memory(self, X: Any, y: Any) -> tuple[Any, Any]:
        """The arguments of ``fit``, with a dataset read into arrays."""
        X, given = as_arrays(X, bool(self.verbose)) if is_dataset(X) else (X, None)
        return X, as_numpy("y", given if y is None else y)

    def _read(self, X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, Any, Table | None]:
        """The training inputs as numbers, the targets as they are, and what is known of a table's columns."""
        X, y = self._in_memory(X, y)
        X, y = validate_data(self, as_inputs(X), y, skip_check_array=True)
        if not self._is_table(len(X.shape)):
            x = _as_array(X, self)
            self._input_shape, self._columns = x.shape[1:], None
            return self._as_model_input(x), y, None
        self._columns, x = learn_columns(X, sample_weight)
        self._input_shape = x.shape[1:]
        return x, y, self._table(precisions(X))

    def _table(self, eps: np.ndarray) -> Table:
        return Table(self._columns or [], eps, self._takes_any_width(), self._knows_seasons)

    def _rows(self, x: np.ndarray, targets: Targets, table: Table | None) -> Rows:
        return training_rows(x, targets, table, self._repeats()).to(torch.device("cpu"), self._dtype)

    def _repeats(self) -> str:
        return check_option("repeated_rows", self.repeated_rows, ("auto", "observations", "copies"))

    def _outputs(self, X: Any) -> Outputs:
        """The model's, corrected, in standard units."""
        with torch.no_grad():
            pieces = [self._predictor.outputs(x) for x in self._tensors(X)]
        return Outputs(*(torch.cat(parts, 1) for parts in zip(*pieces, strict=True)))

    def _tensors(self, X: Any) -> Iterator[Tensor]:
        """The :meth:`_tensor` of a dataset a batch at a time, and that of anything else at once."""
        check_is_fitted(self)
        if not is_dataset(X) or not self._reads_batches():
            return iter([self._tensor(X)])
        return (self._tensor(x) for x, _ in Source(X, False).epoch(generator_for(0), bool(self.verbose)))

    def _tensor(self, X: Any) -> Tensor:
        """As :meth:`numeric_inputs`, but each new level has a number of its own."""
        x = self._inputs(X, {})  # first, since it checks that there is a fit
        return self._predictor.tensor(x)

    def _reads_batches(self) -> bool:
        return len(self._input_shape) > 1  # rows are small, and quicker at once

    def _inputs(self, X: Any, new_levels: dict[int, dict[Any, int]] | None = None) -> np.ndarray:
        check_is_fitted(self)
        if isinstance(X, Numbers):
            return X.values
        X = as_inputs(as_arrays(X, bool(self.verbose))[0] if is_dataset(X) else X)
        if len(self._input_shape) > 1:  # scikit-learn would speak of features
            self._check_shape(X.shape)
        if len(X.shape) < 2:
            check_array(X, dtype=None, ensure_all_finite=False)  # its error says how to reshape
        validate_data(self, X, reset=False, skip_check_array=True)
        x = _as_array(X, self) if self._columns is None else read_columns(X, self._columns, new_levels)
        self._check_shape(x.shape)
        if self._predictor.inputs is None:
            return self._as_model_input(x)
        self._predictor.inputs.warn_if_coarse(precisions(X), self._columns)
        return x

    def numeric_inputs(self, X: Any) -> Tensor:
        """``X`` as the module of :meth:`freeze` takes it: for a table, a float64 column for each of its own.

        A category is the index of its level in ``categories_``, a date the seconds since 1970 (in UTC if it has a time
        zone), and a duration its seconds. What is missing, or was not seen in training, is NaN.
        """
        x = self._inputs(X)
        return self._predictor.tensor(x)

    def model_inputs(self, X: Any) -> Tensor:
        """``X`` as ``model_`` takes it: encoded, in standard units, and with its dtype and device."""
        return self._model_rows(self._tensor(X))

    def _model_rows(self, x: Tensor) -> Tensor:
        with cpu_by_default():
            rows, like = model_rows(self._predictor.features(x), self._predictor.parts), self._predictor.parts.like
        return rows.to(like.device, like.dtype if rows.is_floating_point() else None)

    def freeze(self) -> FrozenEstimator:
        """A torch module from :meth:`numeric_inputs` to the predictions, for ``torch.export`` and ONNX."""
        check_is_fitted(self)
        example = np.zeros((1, *self._input_shape))
        example = self._as_model_input(example) if self._predictor.inputs is None else example
        with cpu_by_default():
            classes = torch.eye(len(self.classes_), dtype=torch.float64)[self._seen] if is_classifier(self) else None
            return FrozenEstimator(self._predictor, example.shape[1:], classes)

    @property
    def model_(self) -> Any:
        """The fitted GPyTorch model or network. It takes :meth:`model_inputs`."""
        check_is_fitted(self)
        return self._predictor.parts.model

    @property
    def categories_(self) -> dict[Any, tuple[Any, ...]]:
        """For each column of categories, by its name or else its index, the levels that the model knows."""
        check_is_fitted(self)
        return {column.name: column.levels for column in self._columns or () if column.kind == CATEGORIES}

    @property
    def feature_importances_(self) -> np.ndarray:
        """For each column of ``X``, how much the prediction changes when it is shuffled. The shares sum to 1."""
        check_is_fitted(self)
        if self._columns is None:
            raise AttributeError(
                "feature_importances_ needs a fit to a table by this release. Use permutation_importance."
            )
        with cpu_by_default():
            return importances(self._predictor, len(self._columns))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != self._input_shape:
            expected = " x ".join(map(str, self._input_shape))
            raise ValueError(f"X must be n x {expected}, as in fit, but has shape {shape}. For one input pass X[None].")

    def __getstate__(self) -> dict[str, Any]:
        return storage.stored(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(storage.restored(state))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _as_array(X: Any, estimator: Estimator) -> np.ndarray:
    """Inputs that are no table, such as images."""
    return check_array(check_unmasked("X", X), dtype="numeric", allow_nd=True, estimator=estimator, input_name="X")


def checked_targets(y: Any, num_rows: int, estimator: Estimator, min_rows: int = 2, **options: Any) -> np.ndarray:
    y = y if y is None else check_present("y", y, "Drop those rows, or fill in their targets.")
    return check_X_y(np.empty((num_rows, 1), bool), y, ensure_min_samples=min_rows, estimator=estimator, **options)[1]


def cpu_by_default() -> AbstractContextManager[Any]:
    """The rows and the calibration stay on the CPU, whatever ``torch.set_default_device`` says."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def seed_of(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
