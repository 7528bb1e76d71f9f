"""BaKer-Nets for tables."""

from collections.abc import Sequence
from typing import Any

from .._utils.seeds import permutation
from .base import Estimator
from .classifier import Classifier
from .early_stopping import BaKerNetTraining
from .predictor import Predictor
from .recipes import Parts
from .regressor import Regressor
from .rows import Rows
from .support import MAX_ROWS, Support
from .training import Training

LEARNING_RATE, BATCH_SIZE = 0.02, 256


class _Net(Estimator):
    widths: Sequence[int]
    spectrum: str
    copula: Any
    posterior: str

    def _train(self, rows: Rows) -> Training:
        options = {"widths": self.widths, "spectrum": self.spectrum, "copula": self.copula, "posterior": self.posterior}
        recipe = {"kind": "net", "likelihood": rows.likelihood, "num_outputs": rows.num_classes or rows.num_outputs}
        parts = Parts(recipe | {"num_dims": rows.x.size(-1), "options": options}).float()
        return BaKerNetTraining(parts, rows, self._options(), LEARNING_RATE, BATCH_SIZE).run()

    def _calibrate(self, predictor: Predictor, training: Training, may_narrow: bool = True) -> None:
        """The network is periodic, so its own variance stays small far from the training rows."""
        super()._calibrate(predictor, training)
        if len(x := training.rows.x.double().unique(dim=0)) > 1:
            x = x[permutation(len(x))[:MAX_ROWS]]
            predictor.support = Support.of(x.numpy(), predictor.run(x).mean.mean(0).numpy())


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

    The parameters are those of :class:`BaKerNetRegressor`, and ``class_weight``.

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
