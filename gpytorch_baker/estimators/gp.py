"""Gaussian processes with a BaKer kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.means import Mean
from sklearn.utils import check_consistent_length, column_or_1d
from torch import nn

from .._utils.checks import check_count, check_option
from .._utils.host import replicate
from .._utils.memory import MATRIX_BYTES, require_memory
from ..initialization import initialize_from_data
from ..kernels import BaKerKernel, ClassifierKernel
from ..kernels.priors import column_units, equalize_lengthscales, matern, scaled, warped
from ..likelihoods import MultinomialProbitLikelihood
from ..likelihoods.propagation import first_sites
from ..linalg.kernel_matrices import features_of
from ..models import FieldGP, NearestNeighborGP
from ..models.field_gp import MAX_DRAWS, MIN_NOISE, SMOOTHNESS, default_draws, default_field, default_sizes
from ..models.series import TimeKernel
from ..nn import BaKerField
from ..posteriors.exact import require_dense_memory
from .arrays import as_numpy, as_weights
from .base import Classifier, Regressor
from .block_training import BlockLearner, as_neighbor_gp, observed
from .gp_learners import Streaming, Variational
from .incremental import Incremental
from .learner import Learner
from .likelihoods import batch_of, likelihood_for
from .own_parts import own_copy, own_kernel
from .predictor import Predictor
from .rows import Rows, Targets

CLASS_DRAWS = 4  # only the frequencies of the warp are random in the kernel for classes, so its draws differ little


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
        if self._continues():
            return self._continued(rows, route)
        likelihood = (rows.likelihood and rows.likelihood.double()) or _class_likelihood(rows.num_classes)
        kernel = ClassifierKernel(rows.x) if own is None and rows.num_classes else own
        mean = own_copy("mean", self.mean, Mean)
        if route in ("streaming", "variational"):
            return self._started(rows, route, kernel, mean)
        if kernel is not None and likelihood is None:
            likelihood = likelihood_for(rows, 0.1, is_batched=True)[0]
        y, noise, weights = observed(rows, likelihood)
        options: Any = self._sizes(rows, route) | {"mean": mean, "weights": weights}
        if kernel is None:
            time, periods = rows.time or (None, ())
            field = self._field(rows.size, rows.x.size(-1), batch_shape)
            model: Any = FieldGP(rows.x, y, noise, time=time, periods=periods, field=field, **options)
        else:
            model = NearestNeighborGP(rows.x, y, noise, kernel, **options)
        return BlockLearner(model, likelihood or model.likelihood, self._draws(rows, route), False).double()

    def _sizes(self, rows: Rows, route: str) -> dict[str, int]:
        return default_sizes(rows.x.size(-1), rows.num_outputs) | {"max_exact_rows": rows.size * (route == "dense")}

    def _draws(self, rows: Rows, route: str) -> int:
        """For a prediction by default. With 0 it takes the medians of the random weights."""
        if route != "dense":
            return 0
        return (
            min(default_draws(rows.size), CLASS_DRAWS if rows.num_classes else MAX_DRAWS)
            if self.kernel is None
            else MAX_DRAWS
        )

    def _started(self, rows: Rows, route: str, kernel: Kernel | None, mean: Mean | None) -> Learner:
        """The learner of the streaming or the variational route."""
        values, batch_shape, is_default = rows.clipped_y, batch_of(rows.num_outputs), kernel is None
        if rows.likelihood is not None:
            values = first_sites(rows.likelihood, rows.y[:, 0], rows.weight, 1)[1].mT
        if route == "streaming":
            learner: Learner = Streaming(rows, kernel or scaled(BaKerKernel(rows.x.size(-1)), batch_shape), mean)
        else:
            kernel = kernel or _variational_kernel(rows, values)
            learner = Variational(rows, kernel, mean, self.num_inducing)
        y = None if rows.num_classes else values.squeeze(-1)
        stand_in = GaussianLikelihood() if rows.likelihood else learner.likelihood  # the values are latent ones
        initialize_from_data(learner.double().model, rows.x, y, likelihood=stand_in)
        if is_default:
            equalize_lengthscales(learner.model.covar_module)
        return learner

    def _kl_weights(self, learner: Learner, rows: Rows) -> Sequence[float]:
        """The default field can shrink an unused output to zero at no cost in KL, so a lower weight gains nothing."""
        weights = super()._kl_weights(learner, rows)
        is_tuned = self.kernel is not None and learner.route == "dense" and not (rows.num_classes or rows.likelihood)
        return weights if is_tuned or not isinstance(learner, BlockLearner) else weights[:1]

    def _continued(self, rows: Rows, route: str) -> Learner:
        """A learner with copies of the fitted parts."""
        predictor = self._predictor
        if (route == "variational") != (self.route_ == "variational") or (
            route == "streaming" and predictor.noise_model
        ):
            raise ValueError(f'A fit on route="{self.route_}" cannot continue on "{route}". Set warm_start=False.')
        fitted: Any = nn.ModuleList([self.model_, predictor.noise_model, predictor.likelihood])  # type: ignore[list-item]
        model, noise_model, own = replicate(fitted).cpu().train()
        if route == "variational":
            rows = rows._replace(likelihood=rows.likelihood and own)
            learner: Learner = Variational(rows, model.covar_module, model.mean_module, self.num_inducing).double()
            learner.model, model.likelihood = model, getattr(learner.model, "likelihood", None)
        elif route == "streaming":
            learner = Streaming(rows, model.covar_module, model.mean_module).double()
        else:
            (model := as_neighbor_gp(model)).__dict__.update(self._sizes(rows, route), uses_all_rows=True)
            likelihood = own or (rows.noise is None and noise_model) or likelihood_for(rows, 0.1, is_batched=True)[0]
            learner = BlockLearner(model, likelihood.double(), self._draws(rows, route), True).on(rows)
        if own is None and learner.noise_model is None and rows.noise is None and predictor.noise is not None:
            name = "task_noises" if isinstance(learner.likelihood, MultitaskGaussianLikelihood) else "noise"
            noise = predictor.noise.clamp_min(2 * MIN_NOISE)
            setattr(learner.likelihood, name, noise.view_as(getattr(learner.likelihood, name)))
        return learner

    def _with_room_for(self, rows: Rows) -> tuple[Predictor, str]:
        """An exact GP that would outgrow the dense route moves to neighbours."""
        old, limit = self._predictor, default_sizes(1, rows.num_outputs)["max_exact_rows"]
        if (self.route, self.route_) != ("auto", "dense"):
            return old, self.route_
        if len(old.model.train_inputs[0]) + sum(len(added.x) for added in old.new_rows) + rows.size <= limit:  # type: ignore[index]
            return old, self.route_
        model, noise_model = replicate(nn.ModuleList([old.model, old.noise_model]))  # type: ignore[list-item]
        (model := as_neighbor_gp(model).eval()).max_exact_rows = 0
        changes: Any = {"model": model, "noise_model": noise_model, "_frozen": None}
        if self.num_draws is None:
            added = tuple(part._replace(noise=part.noise.mean(0, keepdim=True)) for part in old.new_rows)
            changes |= {"num_draws": 1, "uses_medians": True, "new_rows": added}
        return replace(old, **changes), "neighbors"

    def _check_memory(self, rows: Rows, route: str, num_inducing: int) -> None:
        device = torch.device(self.device)
        if route == "dense":
            require_dense_memory((rows.num_outputs, rows.size), device)
        elif route == "variational":
            size = min(num_inducing, rows.size)
            work = f"A variational GP with {size:,} inducing points"
            require_memory(MATRIX_BYTES * rows.num_outputs * size**2, device, work, "Lower num_inducing.")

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
        if rows.size <= default_sizes(1, rows.num_outputs)["max_exact_rows"]:
            return "dense"
        return "streaming" if can_stream else "neighbors"


def _variational_kernel(rows: Rows, values: torch.Tensor) -> Kernel:
    """A smooth and a rough Matern kernel behind one warp, and the terms of time."""
    units, batch_shape = column_units(rows.x), batch_of(rows.num_outputs)
    smooth, rough = (scaled(matern(nu, units, batch_shape), batch_shape) for nu in SMOOTHNESS)
    kernel = warped(smooth + rough, units, is_regression=True)
    return kernel if rows.time is None else TimeKernel(kernel, rows.x, values.mT.squeeze(0), *rows.time)


def _class_likelihood(num_classes: int) -> Likelihood | None:
    if not num_classes:
        return None
    return BernoulliLikelihood() if num_classes == 2 else MultinomialProbitLikelihood()


class BaKerGPRegressor(Regressor, _GP):
    r"""A GP regressor whose kernel is stationary unless the data ask for more.

    It encodes the columns, and fits a :class:`~gpytorch_baker.models.FieldGP`. On the variational route the model has
    only a warp. Where an input is time, a trend and the seasons are added.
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

    The kernel is a :class:`~gpytorch_baker.kernels.ClassifierKernel`. It is fitted by expectation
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
