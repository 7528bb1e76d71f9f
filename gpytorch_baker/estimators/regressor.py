"""A regressor's targets, and its predictions."""

from typing import Any

import numpy as np
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, SoftmaxLikelihood
from sklearn.base import RegressorMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._utils.checks import check_count, check_level, check_option
from .._utils.seeds import private_generator
from ..bridge.bridge import at_medians
from ..draws import held_copy, random_modules
from ..likelihoods import observation_model
from ..linalg.moments import Moments
from ..prediction import Prediction
from . import joint
from .arrays import as_exposure, as_numpy, as_weights, is_gap
from .base import Estimator, checked_targets, cpu_by_default, seed_of
from .odd_targets import warn_of_tails
from .outputs import model_rows, outputs_last
from .recipes import NAMES, NO_EXPOSURE, has_counts, own_copy
from .rows import Known, Targets, are_counts
from .training import Training

MAX_NOISE_ROWS = 4096


class Regressor(RegressorMixin, Estimator):
    likelihood: Any = "gaussian"
    _takes_missing_targets = False
    _weight_unit: Any = 1.0  # the sample_weight that counts as one row

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, noise: Any = None, exposure: Any = None) -> Any:
        """Train on ``X`` and ``y`` (``n``, or ``n x T``). If this raises, an earlier fit stays as it was.

        :param y: May be left out if ``X`` is a ``Dataset`` or ``DataLoader`` that gives the targets too.
        :param sample_weight: How much each row matters; 0 leaves it out. Only the ratios count, unless
            ``repeated_rows="observations"``.
        :param noise: The known noise variance, in the units of ``y`` squared: a number, or one for each row, or for
            each entry of ``y``. The default is to learn one for each target.
        :param exposure: For counts, the time or the population over which each row was counted. The expected count is
            in proportion to it. Every prediction takes one too, and without it gives the counts for an exposure of 1.
        """
        return self._fit(X, y, Known(sample_weight, noise, exposure))

    def _targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        targets = self._read_targets(x, y, known, min_rows=2)
        weight, self.n_outputs_ = targets.weight, targets.y.shape[1]
        self._weight_unit = 1.0 if are_counts(weight, self._repeats()) else float(weight[weight > 0].mean())
        return targets._replace(weight=weight / self._weight_unit)

    def _read_targets(self, x: np.ndarray, y: Any, known: Known, min_rows: int) -> Targets:
        y, is_missing = _without_missing(y) if self._takes_missing_targets else (y, False)
        y = checked_targets(y, len(x), self, min_rows, multi_output=True)
        if y.dtype.kind in "Mm":
            raise ValueError("y holds dates or durations. Convert it to numbers, in the unit that you want to predict.")
        try:
            y = y.astype(np.float64)
        except ValueError as error:
            raise ValueError(f"y must hold numbers ({error}). Parse it, or use a classifier for labels.") from error
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y").reshape(len(x), -1)
        weight, exposure = as_weights(known.sample_weight, len(x)), as_exposure(known.exposure, len(x))
        y, likelihood = _for_likelihood(self.likelihood, y, known.noise is not None)
        if np.any(is_missing):
            y, weight = np.where(is_missing, np.nan, y), weight * ~np.all(is_missing, 1)
            if min_rows > 1 and (unknown := np.flatnonzero(np.isnan(y[weight > 0]).all(0))).size:
                raise ValueError(f"Column {unknown[0]} of y is all NaN. Leave that target out.")
        if exposure is not None and not has_counts(likelihood):
            raise ValueError(NO_EXPOSURE)
        return Targets(y, weight, likelihood, self._known(known.noise, y.shape), exposure=exposure)

    def _known(self, noise: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        if noise is None:
            return None
        noise = np.asarray(as_numpy("noise", noise), dtype=np.float64)
        if noise.shape not in ((), shape[:1], shape):
            raise ValueError(f"noise must be a number, or have shape {shape[:1]} or {shape}, but has {noise.shape}.")
        if not (np.isfinite(noise) & (noise >= 0)).all():
            raise ValueError("noise is a variance, so it must be finite and not negative. Square a standard deviation.")
        return np.broadcast_to(noise[:, None] if noise.ndim == 1 else noise, shape).copy()

    def _wrap(self, training: Training) -> None:
        super()._wrap(training)
        predictor, units = self._predictor, training.rows.units
        assert units is not None
        warn_of_tails(training.rows)
        self.y_center_, self.y_scale_ = units.center.squeeze()[()], units.scale.squeeze()[()]
        noise = torch.as_tensor(predictor.noise)
        if (field := predictor.parts.noise_field) is not None:
            with at_medians(field := held_copy(field)):
                x = model_rows(training.rows.subset(MAX_NOISE_ROWS).x, predictor.parts).to(field.noise)
                noise = noise + outputs_last(field.noise_at(x)[None], predictor.parts)[0].mean(0)
        self.noise_ = noise.numpy().squeeze()[()] * self.y_scale_**2 if predictor.parts.is_gaussian else None
        self.takes_log_ = units.takes_log

    @property
    def likelihood_(self) -> Likelihood | None:
        """The fitted likelihood, if the noise is not Gaussian."""
        check_is_fitted(self)
        return None if self._predictor.parts.is_gaussian else self._predictor.parts.likelihood

    def _test_noise(self, noise: Any, num_rows: int) -> Tensor | None:
        if noise is not None and self._predictor.parts.recipe["likelihood"] != "gaussian":
            raise ValueError('noise= is for likelihood="gaussian". Leave it out.')
        return None if noise is None else torch.tensor(self._known(noise, (num_rows, self.n_outputs_)))

    def predict_distribution(self, X: Any, noise: Any = None, exposure: Any = None) -> Prediction:
        """The full :class:`~gpytorch_baker.Prediction`, in the units of ``y``.

        With a count or a log-normal likelihood its latent function, and so its ``mean``, is a logarithm.

        :param noise: The known noise variance of these rows, as for :meth:`fit`. Default: the learned noise, or
            the mean of the known one.
        :param exposure: That of counts, as for :meth:`fit`. Default: 1.
        """
        with cpu_by_default():
            count = (outputs := self._outputs(X)).mean.size(1)
            known = self._test_noise(noise, count), _as_tensor(as_exposure(exposure, count))
            return Prediction(self._predictor.observations(outputs, *known))

    @torch.no_grad()
    def predict(self, X: Any, return_std: bool = False, noise: Any = None, exposure: Any = None) -> Any:
        """The mean of a new observation (``n``, or ``n x T``), and if asked its standard deviation."""
        with cpu_by_default():
            if not return_std and noise is None and exposure is None:
                return torch.cat([self._predictor.mean(x) for x in self._tensors(X)]).numpy()
            prediction = self.predict_distribution(X, noise, exposure)
            mean = prediction.observed_mean.numpy()
            return (mean, prediction.observed_variance.sqrt().numpy()) if return_std else mean

    def predict_covariance(self, X: Any, *, across_targets: bool = False) -> np.ndarray:
        """The joint covariance of the latent function at the rows of ``X``: ``n x n``, or ``T x n x n``.

        Its diagonal is the ``variance`` of :meth:`predict_distribution`.

        :param across_targets: Give that between all pairs of rows and targets: ``n x T x n x T``.
        """
        with cpu_by_default():
            x = self._tensor(X)
            return joint.covariance(self._predictor, x, across_targets).numpy()

    def predict_quantiles(
        self, X: Any, quantiles: Any, *, observed: bool = True, noise: Any = None, exposure: Any = None
    ) -> np.ndarray:
        """Quantiles of a new observation, or if not ``observed`` of its mean: ``n x Q``, or ``n x T x Q``.

        :param quantiles: ``Q`` probabilities, such as ``[0.05, 0.95]``. A single number gives no last dimension.
        """
        levels = np.asarray(quantiles, dtype=np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise ValueError(
                f"quantiles must be probabilities between 0 and 1, such as [0.05, 0.95], but got {quantiles}."
            )
        with cpu_by_default():
            prediction = self.predict_distribution(X, noise, exposure)
            found = prediction.quantile(levels.ravel().tolist(), observed)
            if not observed:
                f = found.view(*found.shape[:2], -1)
                found = joint.expected_values(self._predictor, prediction.observations, f).view_as(found)
        return found.movedim(0, -1).numpy() if levels.ndim else found[0].numpy()

    def predict_interval(
        self, X: Any, level: float = 0.95, *, observed: bool = True, noise: Any = None, exposure: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """``(lower, upper)``: the central interval for a new observation, or if not ``observed`` for its mean."""
        check_level(level)
        ends = self.predict_quantiles(
            X, [(1 - level) / 2, (1 + level) / 2], observed=observed, noise=noise, exposure=exposure
        )
        return ends[..., 0], ends[..., 1]

    def sample_y(
        self,
        X: Any,
        n_samples: int = 1,
        random_state: Any = 0,
        *,
        observed: bool = True,
        noise: Any = None,
        exposure: Any = None,
    ) -> np.ndarray:
        """Samples of new observations, ``n x n_samples`` or ``n x T x n_samples``.

        They are joint over the rows and the targets, and lie on sample paths. On the neighbour route, and for a kernel
        without paths, they are joint within blocks of 2,048 rows.

        :param observed: If False, leave the noise out, which gives smooth functions.
        """
        with cpu_by_default(), private_generator(seed_of(random_state)):
            x, count = self._tensor(X), check_count("n_samples", n_samples)
            known = self._test_noise(noise, len(x)), _as_tensor(as_exposure(exposure, len(x)))
            samples = joint.sample(self._predictor, x, count, observed, *known)
        return samples.squeeze(-1).movedim(0, -1).numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _without_missing(y: Any) -> tuple[Any, Any]:
    """Several targets with 1 in the place of the missing ones, and where those are."""
    if y is None or np.asarray(y).ndim != 2 or np.asarray(y).shape[1] < 2:
        return y, False
    values = np.asarray(y)
    is_missing = np.frompyfunc(is_gap, 1, 1)(values).astype(bool) if values.dtype == object else values != values
    return (np.where(is_missing, 1, values) if is_missing.any() else y), is_missing


def _as_tensor(values: np.ndarray | None) -> Tensor | None:
    return None if values is None else torch.tensor(values)


def _for_likelihood(option: Any, y: np.ndarray, has_noise: bool) -> tuple[np.ndarray, Any]:
    """The targets ``n x T`` as the model sees them, and the likelihood's name or a copy of the user's."""
    name = None if isinstance(option, Likelihood) else check_option("likelihood", option, NAMES)
    if name == "gaussian":
        return y, name
    if has_noise:
        raise ValueError('noise= is for likelihood="gaussian". Leave it out, or use sample_weight.')
    if name == "lognormal":
        _require(y > 0, y, name, "positive targets", 'For counts with zeros use "negative_binomial".')
        return np.log(y), name
    if y.shape[1] > 1:
        raise ValueError(
            f'Only the likelihoods "gaussian" and "lognormal" take several targets, and y has {y.shape[1]}. Wrap the '
            "estimator in scikit-learn's MultiOutputRegressor."
        )
    if name is None:
        return y, _checked(own_copy("likelihood", option, Likelihood).double(), torch.from_numpy(y[:, 0].copy()))
    if name != "student_t":
        fix = 'For positive amounts use "lognormal".'
        _require((y >= 0) & (y == y.round()), y, name, "counts: 0, 1, 2 and so on", fix)
    return y, name


def _require(is_valid: np.ndarray, y: np.ndarray, name: str, what: str, fix: str) -> None:
    if not is_valid.all():
        raise ValueError(
            f'likelihood="{name}" is for {what}, but y has {np.count_nonzero(~is_valid)} values outside that support, '
            f"such as {y[~is_valid][0]:g}. {fix}"
        )


@torch.no_grad()
def _checked(likelihood: Likelihood, y: torch.Tensor) -> Likelihood:
    if isinstance(likelihood, (FixedNoiseGaussianLikelihood, SoftmaxLikelihood)) or random_modules(likelihood):
        raise TypeError(
            f"A {type(likelihood).__name__} cannot be an estimator's likelihood, which must depend on one latent value "
            'alone. likelihood="gaussian" learns a noise that varies, and takes a known one as fit(X, y, noise=...).'
        )
    zeros = y.new_zeros(1, len(y), 1)
    observation_model(likelihood, Moments(zeros, zeros)).log_likelihood(zeros, y)  # raises outside the support
    return likelihood
