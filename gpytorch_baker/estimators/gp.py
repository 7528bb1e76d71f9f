"""Gaussian processes with a BaKer kernel."""

from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood
from gpytorch.means import Mean

from .._utils.checks import check_count, check_option
from .._utils.memory import MATRIX_BYTES, require_memory
from ..initialization import initialize_from_data
from ..kernels import BaKerKernel
from ..kernels.monotone import MonotoneInputKernel
from ..likelihoods.multinomial_probit import MultinomialProbitLikelihood
from ..linalg.kernel_matrices import features_of
from ..nn import BaKerField
from ..posteriors.exact import require_dense_memory
from .base import Classifier, Estimator, Regressor
from .fields import FieldModel, default_field, field_model
from .gp_learners import DenseRegression, Neighbors, OnNeighbors, Streaming, Variational
from .kernels import default_kernel, own_copy, own_kernel, scaled, start_default
from .learner import Learner
from .likelihoods import batch_of
from .rows import Rows
from .series import TimeTerms
from .site_learners import DenseSites, NeighborSites, first_sites

MAX_DENSE_ROWS, MAX_QUANTILE_ROWS = 3000, 4096
MAX_DENSE_ENTRIES = 25_000_000  # over all outputs: each draw keeps a Cholesky factor of this size


class _GP(Estimator):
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
        base = parts = self._default_model(rows, route) if own is None else FieldModel(own, None)
        time = None
        if own is None and rows.time is not None and not rows.num_classes and route != "streaming":
            time = TimeTerms(rows.time, rows.x, values)
            parts = time.added_to(base)
        if self.mean is not None:
            parts = parts._replace(mean=own_copy("mean", self.mean, Mean))

        learner: Learner
        if route == "variational":
            learner = Variational(rows, parts.kernel, parts.mean, num_inducing)
        elif route == "streaming":
            learner = Streaming(rows, parts.kernel, parts.mean)
        elif likelihood is not None and sites is not None:
            learner = (DenseSites if route == "dense" else NeighborSites)(rows, *parts[:2], likelihood, sites)
        elif route == "neighbors" or (own is None and rows.size > DenseRegression.batch_size):
            learner = Neighbors(rows, parts, is_dense=route == "dense")
        else:
            learner = DenseRegression(rows, *parts)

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
