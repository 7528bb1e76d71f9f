"""Gaussian processes with a BaKer kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.means import Mean
from sklearn.utils import check_consistent_length, column_or_1d
from torch import nn

from .._utils.checks import check_count, check_option
from .._utils.host import replicate
from .._utils.memory import MATRIX_BYTES, require_memory
from ..initialization import initialize_from_data
from ..kernels import BaKerKernel
from ..kernels.monotone import MonotoneInputKernel
from ..likelihoods.multinomial_probit import MultinomialProbitLikelihood
from ..linalg.kernel_matrices import features_of
from ..nn import BaKerField
from ..posteriors.exact import require_dense_memory
from .arrays import as_numpy, as_weights
from .base import Classifier, Regressor
from .fields import FieldModel, default_field, field_model
from .gp_learners import DenseRegression, Neighbors, OnNeighbors, Streaming, Variational
from .incremental import Incremental
from .kernels import default_kernel, own_copy, own_kernel, scaled, start_default
from .learner import Learner
from .likelihoods import batch_of
from .propagation import Sites
from .rows import MIN_NOISE, Rows, Targets
from .series import TimeTerms
from .site_learners import DenseSites, NeighborSites, first_sites

MAX_DENSE_ROWS, MAX_QUANTILE_ROWS = 3000, 4096
CLASS_DRAWS = 4  # the default kernel for classes has no random weights, so its draws differ little
MAX_DENSE_ENTRIES = 25_000_000  # over all outputs: each draw keeps a Cholesky factor of this size


class _GP(Incremental):
    kernel: Kernel | None
    mean: Mean | None
    route: str
    num_inducing: int
    _dtype = torch.float64

    def _takes_any_width(self) -> bool:
        return self.kernel is None and self.mean is None

    def _learner(self, rows: Rows) -> Learner:
        batch_shape, num_inducing = batch_of(rows.num_outputs), check_count("num_inducing", self.num_inducing)
        own = None if self.kernel is None else own_kernel(self.kernel, batch_shape, is_shared=rows.num_classes > 0)
        route = self._route(rows, own and own.double())
        self._check_memory(rows, route, num_inducing)
        likelihood = (rows.likelihood and rows.likelihood.double()) or _class_likelihood(rows.num_classes)
        sites, values = (None, rows.clipped_y) if likelihood is None else first_sites(rows, likelihood)
        if self._continues():
            return self._continued(rows, route, likelihood, sites)
        base = parts = self._default_model(rows, route) if own is None else FieldModel(own, None)
        time = None
        if own is None and rows.time is not None and not rows.num_classes and route != "streaming":
            time = TimeTerms(rows.time, rows.x, values)
            parts = time.added_to(base)
        if self.mean is not None:
            parts = parts._replace(mean=own_copy("mean", self.mean, Mean))

        learner = self._learner_of(rows, route, parts, likelihood, sites)
        y = None if rows.num_classes else learner.model_targets(values)
        stand_in = GaussianLikelihood() if rows.likelihood else learner.likelihood  # the values are latent ones
        initialize_from_data(learner.double().model, rows.x, y, likelihood=stand_in)
        if own is None and route != "streaming":
            start_default(base.kernel, is_regression=not rows.num_classes)
        if time is not None:
            time.start(base.kernel)
        if own is None and isinstance(learner, OnNeighbors):
            learner.start_lengthscale(rows, next(k for k in base.kernel.modules() if isinstance(k, MaternKernel)))
        return learner

    def _kl_weights(self, learner: Learner, rows: Rows) -> Sequence[float]:
        """The default field can shrink an unused output to zero at no cost in KL, so a lower weight gains nothing."""
        weights = super()._kl_weights(learner, rows)
        return weights[:1] if self.kernel is None and learner.route == "dense" else weights

    def _learner_of(self, rows: Rows, route: str, parts: FieldModel, likelihood: Any, sites: Sites | None) -> Learner:
        if route == "variational":
            return Variational(rows, parts.kernel, parts.mean, self.num_inducing)
        if route == "streaming":
            return Streaming(rows, parts.kernel, parts.mean)
        if sites is not None:
            learner = (DenseSites if route == "dense" else NeighborSites)(rows, *parts[:2], likelihood, sites)
            if route == "dense" and rows.num_classes and self.kernel is None:
                learner.num_draws = CLASS_DRAWS
            return learner
        if route == "neighbors" or (self.kernel is None and rows.size > DenseRegression.batch_size):
            return Neighbors(rows, parts, is_dense=route == "dense")
        exact = DenseRegression(rows, *parts)
        if self.kernel is None:
            exact.learning_rate = DenseSites.learning_rate
        return exact

    def _continued(self, rows: Rows, route: str, likelihood: Any, sites: Sites | None) -> Learner:
        """A learner with copies of the fitted parts."""
        predictor = self._predictor
        if (route == "variational") != (self.route_ == "variational") or (
            route == "streaming" and predictor.noise_model
        ):
            raise ValueError(f'A fit on route="{self.route_}" cannot continue on "{route}". Set warm_start=False.')
        fitted: Any = nn.ModuleList([self.model_, predictor.noise_model, predictor.likelihood])  # type: ignore[list-item]
        model, noise_model, own = replicate(fitted).cpu().train()
        parts = FieldModel(model.covar_module, model.mean_module, noise_model and noise_model.field)
        learner = self._learner_of(rows._replace(likelihood=rows.likelihood and own), route, parts, own, sites).double()
        if route == "variational":
            learner.model, model.likelihood = model, getattr(learner.model, "likelihood", None)
        if learner.noise_model is not None:
            learner.likelihood.noise = noise_model.noise
        elif likelihood is None and rows.noise is None and predictor.noise is not None:
            name = "task_noises" if isinstance(learner.likelihood, MultitaskGaussianLikelihood) else "noise"
            noise = predictor.noise.clamp_min(2 * MIN_NOISE)
            setattr(learner.likelihood, name, noise.view_as(getattr(learner.likelihood, name)))
        return learner

    def _check_memory(self, rows: Rows, route: str, num_inducing: int) -> None:
        device = torch.device(self.device)
        if route == "dense":
            require_dense_memory((rows.num_outputs, rows.size), device)
        elif route == "variational":
            size = min(num_inducing, rows.size)
            work = f"A variational GP with {size:,} inducing points"
            require_memory(MATRIX_BYTES * rows.num_outputs * size**2, device, work, "Lower num_inducing.")

    def _default_model(self, rows: Rows, route: str) -> FieldModel:
        num_dims, batch_shape = rows.x.size(-1), batch_of(rows.num_outputs)
        if route == "streaming":
            return FieldModel(scaled(BaKerKernel(num_dims), batch_shape).double(), None)
        if rows.num_classes:  # which share one kernel
            kernel = default_kernel(num_dims, torch.Size(), is_regression=False)
            return FieldModel(MonotoneInputKernel(kernel, rows.sample(MAX_QUANTILE_ROWS).x).double(), None)
        if route == "variational":
            return FieldModel(default_kernel(num_dims, batch_shape, is_regression=True).double(), None)
        return field_model(self._field(rows.size, num_dims, batch_shape))

    def _field(self, num_rows: int, num_dims: int, batch_shape: torch.Size) -> BaKerField:
        return default_field(num_rows, num_dims, batch_shape)

    def _route(self, rows: Rows, kernel: Kernel | None) -> str:
        """:param kernel: The user's."""
        route = check_option("route", self.route, ("auto", "dense", "neighbors", "streaming", "variational"))
        with torch.no_grad():
            has_features = route == "streaming" if kernel is None else features_of(kernel(rows.x[:2])) is not None
        can_stream = has_features and not rows.num_classes and rows.likelihood is None and rows.num_outputs == 1
        if route == "streaming" and not can_stream:
            raise ValueError(
                'route="streaming" is for regression on one target with Gaussian noise, and a kernel that has finitely '
                'many features, such as BaKerKernel. Use route="auto".'
            )
        if route != "auto":
            return route
        if rows.size <= MAX_DENSE_ROWS and rows.size**2 * rows.num_outputs <= MAX_DENSE_ENTRIES:
            return "dense"
        return "streaming" if can_stream else "neighbors"


def _class_likelihood(num_classes: int) -> Likelihood | None:
    if not num_classes:
        return None
    return BernoulliLikelihood() if num_classes == 2 else MultinomialProbitLikelihood()


class BaKerGPRegressor(Regressor, _GP):
    r"""A GP regressor whose kernel is stationary unless the data ask for more.

    .. math:: k(x, x') = \sum_j e^{a_j(x)} \, k_j(x + u(x), x' + u(x')) \, e^{a_j(x')}

    The :math:`k_j` are a Matern 5/2 and a Matern 1/2 kernel. One :class:`~gpytorch_baker.nn.BaKerField` gives the warp
    :math:`u`, the log amplitudes :math:`a_j`, the log of the noise, and a term of the mean. On the variational route
    there is only the warp. Where an input is time, a trend and the seasons are added.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param kernel: Your own, for standardized columns. It is copied, gets a ``ScaleKernel`` if it has none, and gets
        no field.
    :param mean: Your own, for standardized targets. Default: a constant, plus the field.
    :param route: ``"auto"`` is ``"dense"``, an exact GP, up to 3,000 rows. Beyond, it is ``"streaming"``, also exact,
        for a feature kernel such as ``BaKerKernel`` and one target, and otherwise ``"neighbors"``, a
        :class:`~gpytorch_baker.models.NearestNeighborGP`. ``"variational"`` has inducing points.
    :param likelihood: ``"gaussian"``, ``"student_t"``, ``"lognormal"``, ``"poisson"``, ``"negative_binomial"``, or a
        GPyTorch likelihood of one latent value, of which a copy is trained.
    :param num_inducing: The number of inducing points on the variational route.
    :param warm_start: Let ``fit`` continue from the fitted parameters, on the rows that it is now given. The encoding
        of the columns, the units, the kernel's form and the KL weight stay those of the first fit.

    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = BaKerGPRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> mean, std = model.predict([[1.57]], return_std=True)
    >>> mean.round(1)
    array([1.])
    """

    _knows_seasons = True

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Mean | None = None,
        route: str = "auto",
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

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, noise: Any = None) -> Any:
        """Condition on further rows at once, with no training. Without an earlier fit, this is ``fit``.

        The parameters stay, and so does ``model_``. Once the rows have grown by a good share, fit on all of them.
        """
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight, noise)
        return self._add(X, y, sample_weight, noise)

    def _further_targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        targets = self._read_targets(x, as_numpy("y", y), sample_weight, noise, min_rows=1)
        if targets.y.shape[1] != self.n_outputs_:
            raise ValueError(f"y must have {self.n_outputs_} columns, as in fit, but has {targets.y.shape[1]}.")
        return targets


class BaKerGPClassifier(Classifier, _GP):
    r"""A GP classifier with :math:`p(y = 1 \mid f) = \Phi(f)`, or for more classes the multinomial probit.

    The kernel is a warped Matern 5/2, on a learned monotone map of each column. It is fitted by expectation
    propagation, beyond 3,000 rows on nearest neighbours, and ``model_`` is the equivalent regression. On the
    variational route each of several classes is set against the rest. The parameters are those of
    :class:`BaKerGPRegressor`, with ``class_weight`` for ``repeated_rows`` and ``likelihood``.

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
        num_inducing: int = 256,
        class_weight: Any = None,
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
        self.num_inducing = num_inducing
        self.class_weight = class_weight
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
        return self._add(X, y, sample_weight, None) if is_fitted else self.fit(X, y, sample_weight)

    def _further_targets(self, x: np.ndarray, y: Any, sample_weight: Any, noise: Any) -> Targets:
        if self.route_ == "variational" and len(self._seen) > 2:
            raise ValueError('With three or more classes, partial_fit needs route="dense" or "neighbors".')
        known, y = self.classes_[self._seen], column_or_1d(as_numpy("y", y), warn=True)
        check_consistent_length(x, y)
        if len(unknown := y[~np.isin(y, known)]):
            raise ValueError(f"The fit has not seen the class {unknown.tolist()[0]!r}. Fit anew on all rows.")
        if isinstance(self.class_weight, str):
            raise ValueError('class_weight="balanced" depends on all rows. For partial_fit, give it as a dictionary.')
        weight = as_weights(sample_weight, len(x)) * [(self.class_weight or {}).get(label, 1) for label in y]
        return Targets(np.searchsorted(known, y), weight, num_classes=len(known))
