"""The scikit-learn side of the estimators: checking input, and giving results in the user's terms."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import check_array, check_random_state, check_X_y
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .. import settings
from .._utils.checks import check_count, check_kl_weight, check_option, check_positive, check_unmasked, warn
from .._utils.precision import full_precision
from .._utils.seeds import generator_for, new_seed, seeded
from .._utils.source import Source, is_dataset
from ..bridge.kl_term import KLMarker
from ..prediction import Prediction
from .arrays import as_arrays, as_inputs, as_numpy, as_weights, precisions
from .block_training import BlockLearner, BlockTraining
from .columns import CATEGORIES, Column, learn_columns, read_columns
from .encoding import Encoding, Table
from .importances import importances
from .learner import Learner
from .predictor import Predictor
from .rows import Rows, Targets, training_rows
from .serving import FrozenEstimator
from .targets import is_lognormal, read_targets
from .training import Training
from .units import Units


class Estimator(BaseEstimator):
    """Fits the learner that a subclass builds. See :mod:`gpytorch_baker.estimators` for the shared parameters."""

    kl_weight: float | str
    learning_rate: float | None
    batch_size: int | None
    max_steps: int | None
    num_draws: int | None
    device: Any
    verbose: bool | int
    random_state: Any
    repeated_rows = "auto"
    _dtype = torch.float32
    _knows_seasons = False
    _columns: list[Column] | None = None  # of a table, since release 0.3

    def _learner(self, rows: Rows) -> Learner:
        """A model for these rows, on the CPU, started from the data."""
        raise NotImplementedError

    def _targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        """The other arguments of ``fit``, checked against the inputs ``x``."""
        raise NotImplementedError

    def _is_table(self, num_dims: int) -> bool:
        """Whether inputs of this many dimensions are columns to encode and standardize."""
        return True

    def _takes_any_width(self) -> bool:
        """Whether the model is built for the features, so that a column may give several."""
        return True

    def _as_model_input(self, x: np.ndarray) -> np.ndarray:
        """Inputs that are no table, as the model takes them."""
        return x

    def _fit(self, X: Any, y: Any, sample_weight: Any, noise: Any = None) -> Any:
        before = dict(vars(self))
        try:
            seed = _seed_of(self.random_state)
            torch.empty((), device=self.device)  # a generator is only seeded once its device is in use
            with (
                cpu_by_default(),
                seeded(seed),
                torch.inference_mode(False),
                torch.enable_grad(),
                full_precision(),
                settings.auto_redraw(True),
            ):
                self._read_and_train(X, y, sample_weight, noise)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def _in_memory(self, X: Any, y: Any) -> tuple[Any, Any]:
        """The arguments of ``fit``, with a dataset read into arrays."""
        if not is_dataset(X):
            return X, y
        X, given = as_arrays(X, bool(self.verbose))
        return X, given if y is None else y

    def _read_and_train(self, X: Any, y: Any, sample_weight: Any, noise: Any) -> None:
        X, y = self._in_memory(X, y)
        X, y = validate_data(self, as_inputs(X), as_numpy("y", y), skip_check_array=True)
        x, table = self._training_inputs(X, sample_weight)
        self._train(x, self._targets(x, y, sample_weight, noise), table)

    def _training_inputs(self, X: Any, sample_weight: Any) -> tuple[np.ndarray, Table | None]:
        if not self._is_table(len(X.shape)):
            x = _as_array(X, self)
            self._input_shape, self._columns = x.shape[1:], None
            return self._as_model_input(x), None
        self._columns, x = learn_columns(X, sample_weight)
        self._input_shape = x.shape[1:]
        return x, Table(self._columns, precisions(X), self._takes_any_width(), self._knows_seasons)

    def _train(self, x: np.ndarray, data: Targets, table: Table | None) -> None:
        rows, inputs, targets = self._rows(x, data, table)
        self._complete(self._training(self._learner(rows), rows), inputs, targets)

    def _rows(self, x: np.ndarray, data: Targets, table: Table | None) -> tuple[Rows, Encoding | None, Units | None]:
        rows, inputs, targets = training_rows(x, data, table, self._repeats())
        return rows.to(torch.device("cpu"), self._dtype), inputs, targets

    def _repeats(self) -> str:
        return check_option("repeated_rows", self.repeated_rows, ("auto", "observations", "copies"))

    def _training(self, learner: Learner, rows: Rows) -> Training:
        learner = self._configured(learner)
        is_auto = isinstance(self.kl_weight, str) and self.kl_weight == "auto"
        kl_weights = self._kl_weights(learner, rows) if is_auto else [check_kl_weight(self.kl_weight)]
        training = (BlockTraining if isinstance(learner, BlockLearner) else Training)(
            learner, rows, kl_weights, bool(self.verbose)
        )
        training.run(can_end_early=not _is_one_of_many_fits())  # or a fit that was cut short would be scored as whole
        return training

    def _kl_weights(self, learner: Learner, rows: Rows) -> Sequence[float]:
        return learner.kl_weights(rows.size)

    def _complete(self, training: Training, inputs: Encoding | None, targets: Units | None) -> None:
        try:
            self._finish(training, inputs, targets)
        except KeyboardInterrupt:
            if _is_one_of_many_fits():
                raise
            warn("Training was interrupted at its very end. Finishing; a second Ctrl-C discards the fit.")
            self._finish(training, inputs, targets)

    def _finish(self, training: Training, inputs: Encoding | None, targets: Units | None) -> None:
        learner, rows = training.result(), training.rows
        self.model_, self.route_ = learner.model, learner.route
        self.kl_weight_, self.kl_weight_scores_ = training.best.kl_weight, training.kl_scores
        self.n_iter_, self.loss_curve_ = training.steps, training.losses
        likelihood = learner.likelihood.cpu() if rows.num_classes or rows.likelihood else None
        self._predictor = Predictor(learner.model, likelihood, learner.num_draws, new_seed(), inputs, targets)
        self._predictor.noise_model, self._predictor.stratified = learner.noise_model, learner.route == "dense"
        self._predictor.uses_medians = learner.uses_medians and self.num_draws is None
        if learner.noise_model is not None:
            self._predictor.noise = self._predictor.mean_noise(rows)
        elif likelihood is None:
            self._predictor.noise = (
                (learner.noise.detach() if rows.noise is None else rows.noise.mean(0)).double().cpu()
            )
        if training.needs_calibration:
            self._predictor.calibrate(training.best.validation, rows, learner.overfits or self.kl_weight_ >= 1)
        elif learner.route == "neighbors" and likelihood is None:
            self._predictor.widen(rows.size)
        if learner.needs_support:
            self._predictor.find_support(rows)
        self._keep_summary(learner, training)

    def _keep_summary(self, learner: Learner, training: Training) -> None:
        """Store what a subclass needs of the training rows, which are dropped after the fit."""

    def _configured(self, learner: Learner) -> Learner:
        for name, minimum in (("batch_size", 2), ("max_steps", 1), ("num_draws", 1)):
            if getattr(self, name) is not None:
                setattr(learner, name, check_count(name, getattr(self, name), minimum))
        if self.learning_rate is not None:
            learner.learning_rate = check_positive("learning_rate", self.learning_rate, "None")
        if not all(isinstance(term, KLMarker) for term in learner.added_loss_terms()):
            raise ValueError("A kernel that adds a term to the loss is not supported. Pass its base kernel.")
        return learner.to(torch.device(self.device))

    def _inputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = as_inputs(as_arrays(X, bool(self.verbose))[0] if is_dataset(X) else X)
        if len(self._input_shape) > 1:  # scikit-learn would speak of features
            self._check_shape(X.shape)
        if len(X.shape) < 2:
            check_array(X, dtype=None, ensure_all_finite=False)  # its error says how to reshape
        validate_data(self, X, reset=False, skip_check_array=True)
        x = _as_array(X, self) if self._columns is None else read_columns(X, self._columns)
        self._check_shape(x.shape)
        if self._predictor.inputs is None:
            return self._as_model_input(x)
        self._predictor.inputs.warn_if_coarse(precisions(X), self._columns)
        return x

    def _input_batches(self, X: Any) -> Iterator[np.ndarray]:
        """The :meth:`_inputs` of a dataset a batch at a time, and those of anything else at once."""
        check_is_fitted(self)
        if not is_dataset(X) or len(self._input_shape) < 2:  # rows are small, and quicker at once
            return iter([self._inputs(X)])
        return (self._inputs(x) for x, _ in Source(X, False).epoch(generator_for(0), bool(self.verbose)))

    def numeric_inputs(self, X: Any) -> Tensor:
        """``X`` as the module of :meth:`freeze` takes it: for a table, a float64 column for each of its own.

        A category is the index of its level in ``categories_``, a date the seconds since 1970 (in UTC if it has a time
        zone), and a duration its seconds. What is missing, or was not seen in training, is NaN.
        """
        x = self._inputs(X)
        return self._predictor.tensor(x)

    def model_inputs(self, X: Any) -> Tensor:
        """``X`` as ``model_`` takes it: encoded, in standard units, and with its dtype and device."""
        return self._model_rows(self.numeric_inputs(X))

    def _model_rows(self, x: Tensor) -> Tensor:
        with cpu_by_default():
            rows, like = self._predictor.features(x), next(self.model_.parameters())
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

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_predictor")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class Regressor(RegressorMixin, Estimator):
    likelihood: Any = "gaussian"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, noise: Any = None) -> Any:
        """Train on ``X`` and ``y`` (``n``, or ``n x T``). If this raises, an earlier fit stays as it was.

        :param y: May be left out if ``X`` is a ``Dataset`` or ``DataLoader`` that gives the targets too.
        :param sample_weight: A weight of 2 is the row given twice, and 0 leaves it out. Whether more than the ratios
            of the weights count is up to ``repeated_rows``.
        :param noise: The known noise variance, in the units of ``y`` squared: a number, or one for each row, or for
            each entry of ``y``. The default is to learn one for each target.
        """
        return self._fit(X, y, sample_weight, noise)

    def _targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        self.n_outputs_ = (targets := self._read_targets(x, y, sample_weight, noise, min_rows=2)).y.shape[1]
        return targets

    def _read_targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any, min_rows: int) -> Targets:
        y = _checked_targets(y, len(x), self, min_rows, multi_output=True)
        if y.dtype.kind in "Mm":
            raise ValueError("y holds dates or durations. Convert it to numbers, in the unit that you want to predict.")
        try:
            y = y.astype(np.float64)
        except ValueError as error:
            raise ValueError(f"y must hold numbers ({error}). Parse it, or use a classifier for labels.") from error
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y").reshape(len(x), -1)
        weight = as_weights(sample_weight, len(x))
        y, likelihood = read_targets(self.likelihood, y, noise is not None)
        return Targets(y, weight, self._known(noise, y.shape), likelihood=likelihood)

    def _known(self, noise: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        if noise is None:
            return None
        noise = np.asarray(as_numpy("noise", noise), dtype=np.float64)
        if noise.shape not in ((), shape[:1], shape):
            raise ValueError(f"noise must be a number, or have shape {shape[:1]} or {shape}, but has {noise.shape}.")
        if not (np.isfinite(noise) & (noise >= 0)).all():
            raise ValueError("noise is a variance, so it must be finite and not negative. Square a standard deviation.")
        return np.broadcast_to(noise[:, None] if noise.ndim == 1 else noise, shape).copy()

    def _finish(self, training: Training, inputs: Encoding | None, targets: Units | None) -> None:
        super()._finish(training, inputs, targets)
        assert targets is not None
        predictor = self._predictor
        predictor.takes_log = is_lognormal(self.likelihood)
        self.y_center_, self.y_scale_ = targets.center.squeeze()[()], targets.scale.squeeze()[()]
        self.noise_ = None if predictor.noise is None else predictor.noise.numpy().squeeze()[()] * self.y_scale_**2
        self.likelihood_ = predictor.likelihood

    def _test_noise(self, noise: Any, num_rows: int) -> Tensor | None:
        if noise is not None and (self._predictor.likelihood is not None or self._predictor.takes_log):
            raise ValueError('noise= is for likelihood="gaussian". Leave it out.')
        return None if noise is None else torch.tensor(self._known(noise, (num_rows, self.n_outputs_)))

    def predict_distribution(self, X: Any, noise: Any = None) -> Prediction:
        """The full :class:`~gpytorch_baker.Prediction`, in the units of ``y``.

        With a count or a log-normal likelihood its latent function, and so its ``mean``, is a logarithm.

        :param noise: The known noise variance of these rows, as for :meth:`fit`. Default: the learned noise, or
            the mean of the known one.
        """
        batches = self._input_batches(X)
        with cpu_by_default():
            return self._predictor.predict(batches, lambda count: self._test_noise(noise, count))

    @torch.no_grad()
    def predict(self, X: Any, return_std: bool = False, noise: Any = None) -> Any:
        """The mean of a new observation (``n``, or ``n x T``), and if asked its standard deviation."""
        with cpu_by_default():
            if not return_std and noise is None:
                return torch.cat([self._predictor.mean(x) for x in self._input_batches(X)]).numpy()
            prediction = self.predict_distribution(X, noise)
            mean = prediction.observed_mean.numpy()
            return (mean, prediction.observed_variance.sqrt().numpy()) if return_std else mean

    def predict_covariance(self, X: Any) -> np.ndarray:
        """The joint covariance of the latent function at the rows of ``X``: ``n x n``, or ``T x n x n``.

        Its diagonal is the ``variance`` of :meth:`predict_distribution`.
        """
        x = self._inputs(X)
        with cpu_by_default():
            return self._predictor.covariance(x).squeeze(0).numpy()

    def predict_quantiles(self, X: Any, quantiles: Any, *, observed: bool = True, noise: Any = None) -> np.ndarray:
        """Quantiles of a new observation, or if not ``observed`` of its mean: ``n x Q``, or ``n x T x Q``.

        :param quantiles: ``Q`` probabilities, such as ``[0.05, 0.95]``. A single number gives no last dimension.
        """
        levels = np.asarray(quantiles, dtype=np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(
                f"quantiles must be probabilities between 0 and 1, such as [0.05, 0.95], but got {quantiles}."
            )
        with cpu_by_default():
            prediction = self.predict_distribution(X, noise)
            found = prediction.quantile(levels.ravel().tolist(), observed)
            if not observed:
                found = self._predictor.expected_values(prediction, found.view(*found.shape[:2], -1)).view_as(found)
        return found.movedim(0, -1).numpy() if levels.ndim else found[0].numpy()

    def predict_interval(
        self, X: Any, level: float = 0.95, *, observed: bool = True, noise: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """``(lower, upper)``: the central interval for a new observation, or if not ``observed`` for its mean."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but got {level}.")
        ends = self.predict_quantiles(X, [(1 - level) / 2, (1 + level) / 2], observed=observed, noise=noise)
        return ends[..., 0], ends[..., 1]

    def sample_y(
        self, X: Any, n_samples: int = 1, random_state: Any = 0, *, observed: bool = True, noise: Any = None
    ) -> np.ndarray:
        """Samples of new observations, ``n x n_samples`` or ``n x T x n_samples``.

        They lie on sample paths. On the neighbour route, and for a kernel without paths, they are joint within blocks
        of 2,048 rows.

        :param observed: If False, leave the noise out, which gives smooth functions.
        """
        x, count, generator = (
            self._inputs(X),
            check_count("n_samples", n_samples),
            generator_for(_seed_of(random_state)),
        )
        with cpu_by_default():
            samples = self._predictor.sample(x, count, observed, self._test_noise(noise, len(x)), generator)
        return samples.squeeze(-1).movedim(0, -1).numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Classifier(ClassifierMixin, Estimator):
    class_weight: Any

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Train on ``X`` and the labels ``y``. If this raises, an earlier fit stays as it was.

        :param y: May be left out if ``X`` is a ``Dataset`` or ``DataLoader`` that gives the labels too.
        :param sample_weight: A weight of 2 is the row given twice, and 0 leaves it out.
        """
        return self._fit(X, y, sample_weight)

    def _targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        y = _checked_targets(y, len(x), self)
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
        return Targets(np.searchsorted(self._seen, labels), weight, num_classes=len(self._seen))

    def predict_distribution(self, X: Any) -> Prediction:
        """The full :class:`~gpytorch_baker.Prediction`. It numbers the classes that had any weight in training."""
        batches = self._input_batches(X)
        with cpu_by_default():
            return self._predictor.predict(batches)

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


def _as_array(X: Any, estimator: Estimator) -> np.ndarray:
    """Inputs that are no table, such as images."""
    return check_array(check_unmasked("X", X), dtype="numeric", allow_nd=True, estimator=estimator, input_name="X")


def _checked_targets(y: Any, num_rows: int, estimator: Estimator, min_rows: int = 2, **options: Any) -> np.ndarray:
    return check_X_y(np.empty((num_rows, 1), bool), y, ensure_min_samples=min_rows, estimator=estimator, **options)[1]


def cpu_by_default() -> AbstractContextManager[Any]:
    """The rows and the calibration stay on the CPU, whatever ``torch.set_default_device`` says."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _is_one_of_many_fits() -> bool:
    """scikit-learn's searches, cross-validations and ensembles all run their fits through joblib."""
    return any(frame.f_globals.get("__name__") == "joblib.parallel" for frame, _ in traceback.walk_stack(None))


def _seed_of(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
