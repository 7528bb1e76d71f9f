"""Gaussian processes with a BaKer kernel."""

import copy
import math
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from sklearn.base import is_classifier

from .._utils.checks import check_count, check_level
from .._utils.memory import MATRIX_BYTES, require_memory
from .._utils.outliers import ODD_FACTOR
from .._utils.seeds import new_seed, private_generator
from ..draws import stored_draws
from ..models.series import Series
from ..models.structure import curve_columns
from ..posteriors.exact import require_dense_memory
from . import left_out, odd_targets
from .arrays import as_numpy, as_weights, precisions
from .base import Estimator, checked_targets, cpu_by_default
from .classifier import Classifier
from .columns import MAX_LEVELS, NUMBERS
from .components import Component, components
from .continuing import Observed, continued, encoded, with_room_for
from .encoding import Table
from .outputs import is_long
from .predictor import Draws, Predictor
from .recipes import Recipe, has_counts, is_structural, own_copy
from .regressor import Regressor
from .routes import GROUP_ROUTES, ROUTES, GPTraining, choose_route, parts_on, sizes_of
from .rows import Known, Rows, Targets
from .series import best_series_model, suits_structure
from .training import Training


class _GP(Estimator):
    kernel: Kernel | None
    mean: Mean | None
    route: str
    num_inducing: int
    warm_start: bool
    coordinates: Any
    _dtype = torch.float64
    _copy_unit = 1.0  # the weight of a row with its copies that the fit counted as one observation
    _observed: Observed | None = None  # on the routes that hold their training rows anyway

    def _train_on(self, X: Any, y: Any, known: Known) -> Training:
        if self.warm_start and self.__sklearn_is_fitted__():
            return self._continue_on(X, y, known)
        x, y, table = self._read(X, y, known.sample_weight)
        return self._train_anew(x, self._targets(x, y, known), table)

    def _train_anew(self, x: np.ndarray, targets: Targets, table: Table | None) -> Training:
        """On all rows, and again without those whose targets are isolated, unless the first model explains them."""
        training = self._train_once(x, targets, table)
        rows, is_used = training.rows, targets.weight > 0
        may_judge = ROUTES[training.route].leaves_out and not (rows.has_missing_targets or training.was_interrupted)
        if not (may_judge and rows.likelihood == "gaussian" and rows.noise is None):
            return training
        is_odd = odd_targets.isolated(y := targets.y[is_used])
        if not is_odd.any() or odd_targets.explains(self._predictor_of(training), rows):
            return training
        odd_targets.warn_of_left_out(y[is_odd])
        is_used[is_used] = ~is_odd.any(1)
        return self._train_once(x, targets._replace(weight=targets.weight * is_used), table)

    def _train_once(self, x: np.ndarray, targets: Targets, table: Table | None) -> Training:
        rows = self._rows(x, targets, table)
        route, kernel = self._choose(x, targets, rows)
        recipe, options = self._recipe(rows, route, kernel), self._options()

        def train(recipe: Recipe, rows: Rows) -> Training:
            own = options._replace(kl_weight=1.0) if is_structural(recipe) else options  # it has no KL
            return GPTraining(parts_on(recipe, rows), rows, own, route, is_started=False).run()

        if suits_structure(recipe, rows):
            return best_series_model(recipe, rows, options.num_draws, train, self._predictor_of)
        return train(recipe, rows)

    def _continue_on(self, X: Any, y: Any, known: Known) -> Training:
        """Rows that the fitted model has no place for, or targets on another scale altogether, start anew."""
        before, (X, y) = self._task(), self._in_memory(X, y)
        x, self._columns, lacks_features = self._with_new_levels(X)
        targets = self._targets(x, y, known)
        if self._task() != before:
            raise ValueError("The classes or the number of targets differ from the fit's. Set warm_start=False.")
        if is_structural(self._predictor.parts.recipe):  # it has no parameters to go on from
            return self._train_anew(x, targets, self._table(precisions(X)))
        rows = encoded(self._predictor, x, targets, self._repeats())[0]
        has_moved = rows.is_gaussian and rows.y.abs().nanmedian(0).values.max() > ODD_FACTOR
        if self._columns is not None and (
            lacks_features or has_moved or rows.has_missing_targets != is_long(self._predictor.parts)
        ):
            return self._train_anew(x, targets, self._table(precisions(X)))
        route, options = self._choose(x, targets, rows)[0], self._options()._replace(kl_weight=self.kl_weight_)
        parts = continued(self._predictor, self.route_, route, rows)
        return GPTraining(parts, rows, options, route, is_started=True).run()

    def _choose(self, x: np.ndarray, targets: Targets, rows: Rows) -> tuple[str, Kernel | None]:
        """The route, and a copy of the user's kernel. Notes what ``partial_fit`` will need."""
        kernel = own_copy("kernel", self.kernel, Kernel)
        route = choose_route(self.route, rows, kernel and kernel.double())
        self._check_memory(rows, route)
        self._copy_unit = float(targets.weight.sum() / rows.weight.sum())
        self._observed = None if route == "variational" or self._columns is None else Observed.of(x, targets)
        return route, kernel

    def _recipe(self, rows: Rows, route: str, kernel: Kernel | None) -> Recipe:
        series = None
        is_long, codes = rows.has_missing_targets, rows.encoding.is_code.nonzero()[:, 0].tolist()  # type: ignore[union-attr]
        others = [j for j in range(rows.x.size(-1)) if j not in codes]
        if rows.time is not None and kernel is None and not is_long and not rows.num_classes and route != "streaming":
            series = Series.of(rows.x, rows.latent_values().squeeze(0), rows.time.feature, dates=rows.time.dates)
        return {
            "kind": ROUTES[route].kind,
            "likelihood": rows.likelihood,
            "num_outputs": rows.num_outputs,
            "kernel": kernel,
            "mean": own_copy("mean", self.mean, Mean),
            "series": series,
            "groups": [(j, curve_columns(rows.x, j, others)) for j in codes],
            "is_long": is_long,
            "num_rows": rows.size,
            "has_noise_field": rows.is_gaussian and rows.noise is None,
            "num_inducing": min(self.num_inducing, int(rows.group.max()) + 1),
            "sizes": sizes_of(rows, route),
        }

    def _draws(self, training: Training) -> Draws:
        count = (
            training.options.num_draws
            or stored_draws(training.parts)
            or ROUTES[training.route].draws(training.rows, self.kernel is None)
        )
        return Draws(count or None, new_seed(), stratified=training.route == "dense", at_medians=not count)

    def _calibrate(self, predictor: Predictor, training: Training, may_narrow: bool = True) -> None:
        rows = training.rows
        predictor.log_max_rate = (
            rows.log_max_rate() if has_counts(rows.likelihood) or (rows.units and rows.units.takes_log) else None
        )
        if training.needs_calibration(training.best.kl_weight):
            super()._calibrate(predictor, training, may_narrow=training.best.kl_weight >= 1)
        elif ROUTES[training.route].leaves_out:
            left_out.calibrate(predictor, rows)

    def _takes_any_width(self) -> bool:
        return self.kernel is None and self.mean is None

    def _table(self, eps: np.ndarray) -> Table:
        takes_groups = self._takes_any_width() and self.route in GROUP_ROUTES and not is_classifier(self)
        table = super()._table(eps)._replace(takes_groups=takes_groups)
        if self.coordinates is None:
            return table
        numbers = [column.name if column.kind == NUMBERS else None for column in table.columns]
        names = list(self.coordinates) if isinstance(self.coordinates, (list, tuple)) else []
        if len(set(names)) != 2 or len(names) != 2 or not set(names) <= set(numbers) or not table.may_widen:
            raise ValueError(
                "coordinates must name two columns of numbers, the longitude and then the latitude, but got "
                f"{self.coordinates!r}. With kernel= or mean=, leave it out and use a SphereKernel."
            )
        return table._replace(coordinates=(numbers.index(names[0]), numbers.index(names[1])))

    def _with_new_levels(self, X: Any) -> tuple[np.ndarray, Any, bool]:
        """The numbers of further training rows, the columns with their new levels, and whether those need features."""
        new: dict[int, dict[Any, int]] = {}
        x = self._inputs(X, new)
        columns = self._columns and [c._replace(levels=(*c.levels, *new[j])) for j, c in enumerate(self._columns)]
        few = {j for j, column in enumerate(self._columns or ()) if 0 < len(column.levels) <= MAX_LEVELS}
        return x, columns, any(new[j] and j not in self._predictor.inputs.groups for j in few)  # type: ignore[union-attr]

    def _task(self) -> tuple[Any, ...]:
        classes = self.classes_[self._seen].tolist() if hasattr(self, "classes_") else None  # type: ignore[attr-defined]
        return classes, getattr(self, "n_outputs_", None)

    def _check_memory(self, rows: Rows, route: str) -> None:
        device, size = torch.device(self.device), min(check_count("num_inducing", self.num_inducing), rows.size)
        if route == "dense":
            require_dense_memory(rows.modelled_shape, device)
        elif route == "variational":
            work = f"A variational GP with {size:,} inducing points"
            require_memory(MATRIX_BYTES * rows.num_outputs * size**2, device, work, "Lower num_inducing.")

    def _further_targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        raise NotImplementedError

    def _add(self, X: Any, y: Any, known: Known) -> Any:
        """``partial_fit``, after a first fit."""
        (x, columns, lacks_room), predictor, route = self._with_new_levels(X), self._predictor, self.route_
        with cpu_by_default(), torch.inference_mode(False), private_generator(0):
            targets = self._further_targets(x, y, known)
            unit = 1.0 if known.sample_weight is None else self._copy_unit
            rows, numbers = encoded(predictor, x, targets._replace(weight=targets.weight / unit), None)
            predictor = copy.copy(predictor)
            lacks_log = bool(rows.units and rows.units.takes_log and targets.y.min() <= 0)
            if (self.route, route) == ("auto", "dense"):
                predictor, route = with_room_for(predictor, rows, keeps_draws=self.num_draws is not None)
            if lacks_log or (rows.has_missing_targets and not is_long(predictor.parts)):
                if self._observed is None:
                    raise ValueError("y contains NaN, and this fit cannot take that. Fit anew on all rows.")
                surprise = math.inf
            else:
                surprise = predictor.add(rows, numbers) + (math.inf if lacks_room else 0)
        observed = self._observed and self._observed.joined(x, targets, surprise)
        if observed is not None and observed.needs_training:

            def train() -> Training:
                self._columns = columns
                return self._train_anew(observed.x, observed.targets(targets), self._table(precisions(X)))

            return self._fit_by(train)
        self._predictor, self.route_, self._observed, self._columns = predictor, route, observed, columns
        return self


class BaKerGPRegressor(Regressor, _GP):
    r"""A GP regressor whose kernel is stationary unless the data ask for more.

    It encodes the columns, and fits a :class:`~gpytorch_baker.models.FieldGP`. On the variational route the model has
    only a warp. Where an input is time, a trend and the seasons are added. A series with no other column gets a
    :class:`~gpytorch_baker.models.StructuralGP`, on its logarithms if those have the higher evidence.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param kernel: Your own, for standardized columns. It is copied, gets a ``ScaleKernel`` if it has none, and gets
        no field.
    :param mean: Your own, for standardized targets. Default: a constant, plus the field.
    :param route: ``"auto"`` is ``"dense"``, an exact GP, up to 3,000 rows. Beyond, it is ``"streaming"``, also exact,
        for a feature kernel such as ``BaKerKernel`` and one target, and otherwise ``"neighbors"``, a
        :class:`~gpytorch_baker.models.NearestNeighborGP`. ``"variational"`` has inducing points.
    :param likelihood: ``"gaussian"``, ``"student_t"``, ``"lognormal"``, ``"poisson"``, ``"negative_binomial"``, or a
        GPyTorch likelihood of one latent value, of which a copy is trained.
    :param coordinates: The columns that are degrees on a sphere, by name or by index: ``(longitude, latitude)``.
    :param num_inducing: The number of inducing points on the variational route.
    :param warm_start: Let ``fit`` continue from the fitted parameters, on the rows that it is now given. The encoding
        of the columns, the units, the kernel's form and the KL weight stay those of the first fit.

    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = BaKerGPRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> mean, std = model.predict([[1.57]], return_std=True)
    >>> mean.round(1)
    array([1.])
    """

    _knows_seasons = _takes_missing_targets = True

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Mean | None = None,
        route: str = "auto",
        coordinates: tuple[Any, Any] | None = None,
        likelihood: str | Likelihood = "gaussian",
        num_inducing: int = 384,
        repeated_rows: str = "auto",
        kl_weight: float | str = "auto",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        num_draws: int | None = None,
        device: Any = "cpu",
        verbose: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
    ) -> None:
        self.kernel = kernel
        self.mean = mean
        self.route = route
        self.coordinates = coordinates
        self.likelihood = likelihood
        self.num_inducing = num_inducing
        self.repeated_rows = repeated_rows
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state
        self.warm_start = warm_start

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, noise: Any = None, exposure: Any = None) -> Any:
        """Condition on further rows at once. Without an earlier fit, this is ``fit``.

        The parameters and ``model_`` stay, until the further rows outweigh those of the last training: when they are
        twice as many, or sooner if they were predicted badly. Then it trains anew on all rows, except on the
        variational route, which does not keep them.
        """
        known = Known(sample_weight, noise, exposure)
        return self._add(X, y, known) if self.__sklearn_is_fitted__() else self._fit(X, y, known)

    def predict_components(self, X: Any, level: float = 0.95) -> dict[str, Component]:
        """The parts of a fit over time, by name: ``"trend"``, each season, and ``"other columns"``.

        Each has a ``value``, and a ``lower`` and an ``upper`` end. They add up to the latent mean. Where the model is
        of logarithms or of counts, the trend is in the units of ``y``, and the other parts are factors on it. Beyond
        3,000 training rows the parts are approximate.
        """
        with cpu_by_default():
            x = self._tensor(X)
            return components(self._predictor, x, check_level(level))

    def _further_targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        targets = self._read_targets(x, as_numpy("y", y), known, min_rows=1)
        if targets.y.shape[1] != self.n_outputs_:
            raise ValueError(f"y must have {self.n_outputs_} columns, as in fit, but has {targets.y.shape[1]}.")
        return targets if known.sample_weight is None else targets._replace(weight=targets.weight / self._weight_unit)


class BaKerGPClassifier(Classifier, _GP):
    r"""A GP classifier with :math:`p(y = 1 \mid f) = \Phi(f)`, or for more classes the multinomial probit.

    The kernel is a :class:`~gpytorch_baker.kernels.ClassifierKernel`. It is fitted by expectation
    propagation, beyond 3,000 rows on nearest neighbours, and ``model_`` is the equivalent regression. On the
    variational route each of several classes is set against the rest. The parameters are those of
    :class:`BaKerGPRegressor`, with ``class_weight`` for ``likelihood``.

    >>> model = BaKerGPClassifier(random_state=0).fit([[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3)
    >>> model.predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Mean | None = None,
        route: str = "auto",
        coordinates: tuple[Any, Any] | None = None,
        num_inducing: int = 256,
        class_weight: Any = None,
        repeated_rows: str = "auto",
        kl_weight: float | str = "auto",
        learning_rate: float | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        num_draws: int | None = None,
        device: Any = "cpu",
        verbose: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
    ) -> None:
        self.kernel = kernel
        self.mean = mean
        self.route = route
        self.coordinates = coordinates
        self.num_inducing = num_inducing
        self.class_weight = class_weight
        self.repeated_rows = repeated_rows
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state
        self.warm_start = warm_start

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Any:
        """As :meth:`BaKerGPRegressor.partial_fit`. The first rows must have every class.

        :param classes: All labels, as scikit-learn passes them. They are only checked.
        """
        is_fitted = self.__sklearn_is_fitted__()
        known = self.classes_ if is_fitted else np.unique(as_numpy("y", y))
        if classes is not None and not np.isin(classes, known).all():
            raise ValueError(f"The first rows must have every class, but have only {known.tolist()}. Pass more rows.")
        if classes is not None and len(others := np.setdiff1d(as_numpy("y", y), classes)):
            raise ValueError(f"y has the label {others.tolist()[0]!r}, which is not in classes. Add it there.")
        return self._add(X, y, Known(sample_weight)) if is_fitted else self.fit(X, y, sample_weight)

    def _further_targets(self, x: np.ndarray, y: Any, known: Known) -> Targets:
        if self.route_ == "variational" and len(self._seen) > 2:
            raise ValueError('With three or more classes, partial_fit needs route="dense" or "neighbors".')
        seen, y = self.classes_[self._seen], checked_targets(as_numpy("y", y), len(x), self, min_rows=1)
        if len(unknown := y[~np.isin(y, seen)]):
            raise ValueError(f"The fit has not seen the class {unknown.tolist()[0]!r}. Fit anew on all rows.")
        labels, weight = np.searchsorted(seen, y), as_weights(known.sample_weight, len(x))
        unit = 1.0 if known.sample_weight is None else np.broadcast_to(self._weight_unit, len(seen))[labels]
        return Targets(labels, weight / unit, "classes", num_classes=len(seen))
