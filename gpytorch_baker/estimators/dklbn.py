"""DKL-BN for tables, images and pretrained networks."""

from typing import Any

from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import nn

from .classifier import Classifier
from .dklbn_base import DKLBNEstimator
from .regressor import Regressor


class DKLBNRegressor(Regressor, DKLBNEstimator):
    r"""A :class:`~gpytorch_baker.models.DKLBN` for regression, on rows, images or sequences.

    Images are an array ``n x C x H x W`` or ``n x H x W``. Sequences are a list of ``channels x steps`` arrays.
    Held-out rows say when to stop, and calibrate its variance. ``X`` may be a ``Dataset`` or a ``DataLoader``.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param extractor: It is copied. Any module is taken as a frozen backbone, with a warning if it is untrained, and
        ``BatchNormExtractor.on`` chooses its pooling or trains it. On sequences an untrained one is trained.
        ``X`` may then be a tuple or a dict too. On a frozen backbone the GP has a closed
        form, unless you give ``kernel``, ``mean`` or ``noise``; for a table of embeddings, pass ``nn.Identity()``.
        Any other ``BatchNormExtractor`` is trained. It gets rows standardized, unless it has an ``nn.Embedding``, the
        ``input_shape`` of an image, or units of its own from ``initialize_from_data``. It gets images as they are.
        By default a table of 64 or more numeric columns gets the closed form too, unless the network validates better.
        With it, ``route_`` is ``"dense"``, and the options of training have no effect.
    :param kernel: Your own, on the extractor's features, of which the default has 16. Default: RBF.
    :param mean: Your own, on the features too. Default: a constant.
    :param num_inducing: The number of inducing points.
    :param beta: The factor on the KL of the GP's inducing values. Default: 1, the ELBO.

    >>> import torch
    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = DKLBNRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> lower, upper = model.predict_interval([[1.57]])
    >>> (lower < 1) & (1 < upper)
    array([ True])
    """

    def __init__(
        self,
        extractor: nn.Module | None = None,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        num_inducing: int = 64,
        beta: float | None = None,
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
        self.extractor = extractor
        self.kernel = kernel
        self.mean = mean
        self.num_inducing = num_inducing
        self.beta = beta
        self.repeated_rows = repeated_rows
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state


class DKLBNClassifier(Classifier, DKLBNEstimator):
    r"""A :class:`~gpytorch_baker.models.DKLBN` under a softmax, on rows, images or sequences.

    The parameters are those of :class:`DKLBNRegressor`, and ``class_weight``. For several labels to a row, ``y`` is a
    matrix of 0 and 1, and each label gets a probit.

    >>> model = DKLBNClassifier(random_state=0).fit([[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3)
    >>> model.predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    >>> model.is_novel([[2], [40]], false_alarm_rate=0.2)
    array([False,  True])
    """

    _takes_several_labels = True

    def __init__(
        self,
        extractor: nn.Module | None = None,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        num_inducing: int = 64,
        beta: float | None = None,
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
        self.extractor = extractor
        self.kernel = kernel
        self.mean = mean
        self.num_inducing = num_inducing
        self.beta = beta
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
