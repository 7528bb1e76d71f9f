"""Gaussian processes with a BaKer kernel."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean

from .._utils.checks import check_count, check_option
from ..initialization import initialize_from_data
from ..kernels import BaKerKernel
from ..linalg.kernel_matrices import features_of
from .base import Classifier, Estimator, Regressor
from .gp_learners import DenseClassification, DenseRegression, Streaming, Variational
from .kernels import default_kernel, own_copy, own_kernel, scaled, start_default
from .learner import Learner
from .likelihoods import batch_of
from .rows import Rows

MAX_DENSE_ROWS = 3000
MAX_DENSE_ENTRIES = 25_000_000  # over all outputs: each draw keeps a Cholesky factor of this size


class _GP(Estimator):
    kernel: Kernel | None
    mean: Mean | None
    route: str
    num_inducing: int
    _dtype = torch.float64

    def _learner(self, rows: Rows) -> Learner:
        kernel, mean = self._kernel(rows).double(), own_copy("mean", self.mean, Mean)
        route, num_inducing = self._route(rows, kernel), check_count("num_inducing", self.num_inducing)
        learner: Learner
        if route == "variational":
            learner = Variational(rows, kernel, mean, num_inducing)
        elif route == "streaming":
            learner = Streaming(rows, kernel, mean)
        else:
            learner = (DenseClassification if rows.num_classes else DenseRegression)(rows, kernel, mean)
        y = None if rows.num_classes else learner.model_targets(rows.clipped_y)
        initialize_from_data(learner.double().model, rows.x, y, likelihood=learner.likelihood)
        if self.kernel is None and route != "streaming":
            start_default(kernel, is_regression=not rows.num_classes)
        return learner

    def _kernel(self, rows: Rows) -> Kernel:
        num_dims, batch_shape = rows.x.size(-1), batch_of(rows.num_outputs)
        if self.kernel is not None:
            return own_kernel(self.kernel, batch_shape, is_shared=rows.num_classes > 0)
        if self.route == "streaming":
            return scaled(BaKerKernel(num_dims), batch_shape)
        return default_kernel(num_dims, torch.Size() if rows.num_classes else batch_shape, not rows.num_classes)

    def _route(self, rows: Rows, kernel: Kernel) -> str:
        route = check_option("route", self.route, ("auto", "dense", "streaming", "variational"))
        with torch.no_grad():
            has_features = features_of(kernel(rows.x[:2])) is not None
        can_stream = has_features and not rows.num_classes and rows.num_outputs == 1
        if route == "streaming" and not can_stream:
            raise ValueError(
                'route="streaming" is for regression on one target, with a kernel that has finitely many features, '
                'such as BaKerKernel. Use route="auto".'
            )
        if route != "auto":
            return route
        if rows.size <= MAX_DENSE_ROWS and rows.size**2 * rows.num_outputs <= MAX_DENSE_ENTRIES:
            return "dense"
        return "streaming" if can_stream else "variational"


class BaKerGPRegressor(Regressor, _GP):
    r"""A GP regressor whose kernel is stationary unless the data ask for more.

    .. math:: k(x, x') = k_0(x + g(x), x' + g(x'))

    Here :math:`k_0` is the sum of a Matern 5/2 and a Matern 1/2 kernel, and :math:`g` is a random BaKer mapping.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param kernel: Your own, for standardized columns. It is copied, and gets a ``ScaleKernel`` if it has none.
    :param mean: Your own, for standardized targets. Default: a constant.
    :param route: ``"auto"`` is ``"dense"``, an exact GP, up to 3,000 rows. Beyond, it is ``"streaming"``, also exact,
        for a feature kernel such as ``BaKerKernel`` and one target, and otherwise ``"variational"``.
    :param num_inducing: The number of inducing points on the variational route.

    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = BaKerGPRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> mean, std = model.predict([[1.57]], return_std=True)
    >>> mean.round(1)
    array([1.])
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Mean | None = None,
        route: str = "auto",
        num_inducing: int = 384,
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
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state


class BaKerGPClassifier(Classifier, _GP):
    r"""A GP classifier with a warped Matern 5/2 kernel and :math:`p(y = 1 \mid f) = \Phi(f)`.

    More than two classes each get a function against the rest. The dense route is expectation propagation, and its
    ``model_`` is the equivalent regression. The parameters are those of :class:`BaKerGPRegressor`, and
    ``class_weight``.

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
