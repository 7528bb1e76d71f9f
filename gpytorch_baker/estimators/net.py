"""BaKer-Nets for tables."""

from collections.abc import Sequence
from typing import Any

from ..nn import BaKerNet
from .base import Classifier, Estimator, Regressor
from .learner import Learner
from .likelihoods import likelihood_for
from .net_learners import Network
from .rows import Rows


class _Net(Estimator):
    widths: Sequence[int]
    spectrum: str
    copula: Any
    posterior: str

    def _learner(self, rows: Rows) -> Learner:
        likelihood, count = likelihood_for(rows, 0.5)
        options = {"spectrum": self.spectrum, "copula": self.copula, "posterior": self.posterior}
        net = BaKerNet(rows.x.size(-1), count, widths=self.widths, **options)
        net.standardize.initialized.fill_(True)  # the columns are standardized already
        return Network(net, likelihood).float()


class BaKerNetRegressor(Regressor, _Net):
    r"""A :class:`~gpytorch_baker.nn.BaKerNet` for regression, averaged over draws of its frequencies.

    Held-out rows choose its KL weight, say when to stop, and calibrate its variance.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param widths: The number of units in each layer.
    :param spectrum: As for :class:`~gpytorch_baker.kernels.BaKerKernel`, like ``copula`` and ``posterior``.

    >>> import torch
    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = BaKerNetRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> lower, upper = model.predict_interval([[1.57]])
    >>> (lower < 1) & (1 < upper)
    array([ True])
    """

    def __init__(
        self,
        widths: Sequence[int] = (128, 64, 32),
        *,
        spectrum: str = "rbf",
        copula: Any = "gaussian",
        posterior: str = "full",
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
        self.widths = widths
        self.spectrum = spectrum
        self.copula = copula
        self.posterior = posterior
        self.repeated_rows = repeated_rows
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state


class BaKerNetClassifier(Classifier, _Net):
    r"""A :class:`~gpytorch_baker.nn.BaKerNet` under a softmax, averaged over draws of its frequencies.

    The parameters are those of :class:`BaKerNetRegressor`, with ``class_weight`` for ``repeated_rows``.

    >>> model = BaKerNetClassifier(random_state=0).fit([[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3)
    >>> model.predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        widths: Sequence[int] = (128, 64, 32),
        *,
        spectrum: str = "rbf",
        copula: Any = "gaussian",
        posterior: str = "full",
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
        self.widths = widths
        self.spectrum = spectrum
        self.copula = copula
        self.posterior = posterior
        self.class_weight = class_weight
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state
