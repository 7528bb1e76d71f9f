"""DKL-BN for tables and images."""

import copy
import warnings
from typing import Any

import numpy as np
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import nn

from .._utils.checks import check_count, check_kl_weight
from .._utils.host import replicate
from .._utils.rows import takes_indices
from ..initialization import initialize_from_data
from ..models import DKLBN
from ..models.dklbn import check_extractor
from ..nn import BatchNormExtractor
from ..nn.standardize import Standardize
from ..prediction import NoveltyScore
from ..prediction.novelty import MAX_ROWS
from .base import Classifier, Estimator, Regressor
from .extractors import default_extractor
from .kernels import own_copy, own_kernel
from .learner import Learner
from .likelihoods import batch_of, likelihood_for
from .net_learners import DeepKernel
from .rows import Rows

JITTER = 1e-4  # float32's, which must stay when a table is predicted in float64
MAX_CHANNELS = 4  # of an image that has them last


def _set_layers(extractor: nn.Module) -> list[Standardize]:
    """The layers that hold the units in which a network was trained."""
    return [layer for layer in extractor.modules() if isinstance(layer, Standardize) and layer.initialized]


class _DKLBN(Estimator):
    extractor: BatchNormExtractor | None
    kernel: Kernel | None
    mean: Mean | None
    num_inducing: int
    beta: float | None

    def _takes_any_width(self) -> bool:
        return self.extractor is None

    def _is_table(self, num_dims: int) -> bool:
        if self.extractor is None:
            return num_dims == 2
        check_extractor(self.extractor)
        has_units = self._takes_indices() or bool(_set_layers(self.extractor))
        return num_dims == 2 and len(self.extractor.input_shape or ()) < 2 and not has_units

    def _takes_indices(self) -> bool:
        return self.extractor is not None and takes_indices(self.extractor)

    def _as_model_input(self, x: np.ndarray) -> np.ndarray:
        """Images as real numbers, ``n x C x H x W``."""
        if self.extractor is not None:
            is_grey = self.extractor.input_shape == (1, *x.shape[1:])
        elif x.ndim > 4 or (x.ndim == 4 and x.shape[3] <= MAX_CHANNELS < x.shape[1]):
            raise ValueError(
                f"Images must have shape n x channels x height x width, but X has {x.shape}. If the channels come "
                "last, pass X.transpose(0, 3, 1, 2); for other shapes, pass an extractor."
            )
        else:
            is_grey = x.ndim == 3
        if self._takes_indices():
            return x if x.dtype.kind == "f" else x.astype(np.int64)
        return (x[:, None] if is_grey else x).astype(np.float32, copy=False)

    def _learner(self, rows: Rows) -> Learner:
        likelihood, count = likelihood_for(rows, 0.5)
        num_draws = 32 if self.num_draws is None else check_count("num_draws", self.num_draws)
        if self.extractor is None:
            extractor = default_extractor(rows.x.shape[1:], count, max(num_draws, 32))
        elif self.num_draws is not None and num_draws > self.extractor.num_draws:
            raise ValueError(
                f"num_draws is {num_draws}, but the extractor stores {self.extractor.num_draws}. Lower it."
            )
        else:
            extractor = replicate(self.extractor).cpu()
            extractor.training = True  # so that layers in eval mode that cannot learn are noted as frozen
            extractor.train()
        model = DKLBN(
            extractor,
            self.num_inducing,
            num_outputs=count,
            kernel=None if self.kernel is None else own_kernel(self.kernel, batch_of(count)),
            mean=own_copy("mean", self.mean, Mean),
        ).float()
        kept = _set_layers(extractor)
        for layer in kept:
            vars(layer)["initialize_from_inputs"] = lambda *_: None
        # A copy of the likelihood, so that its noise keeps the high start that a network needs.
        initialize_from_data(model, rows.x, rows.clipped_y.squeeze(-1), likelihood=copy.deepcopy(likelihood))
        for layer in kept:
            del layer.initialize_from_inputs
        model.base_strategy.jitter_val = JITTER
        rate = (
            0.001 if self.extractor is not None else 0.01 if rows.x.dim() == 2 else 0.003
        )  # the user's may be pretrained
        learner = DeepKernel(model, likelihood.float(), rows, rate)
        learner.beta = self._beta(learner)
        return learner

    def _beta(self, learner: Learner) -> float:
        if self.beta is not None:
            return check_kl_weight(self.beta, "beta")
        if isinstance(self.kl_weight, str) or self.kl_weight == 1 or learner.has_frequency_kl:
            return 1.0
        beta = check_kl_weight(self.kl_weight)
        warnings.warn(
            "kl_weight is the factor on the KL of BaKer frequencies, and this model has none. So it is taken for beta, "
            "the factor on the KL of the GP. Pass beta instead.",
            FutureWarning,
            stacklevel=2,
        )
        return beta

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"beta": None} | state)  # release 0.2 had none

    def _keep_summary(self, learner: Learner, rows: Rows) -> None:
        sample = rows.sample(MAX_ROWS).x.to(learner.device)
        self._novelty = NoveltyScore(learner.model, sample, learner.likelihood)
        self._novelty.model = learner.model  # so that a pickle holds the weights once

    def novelty_score(self, X: Any) -> np.ndarray:
        """One number for each input, higher for stranger ones. See :class:`~gpytorch_baker.NoveltyScore`."""
        rows = self.model_inputs(X)
        return self._novelty(rows).numpy(force=True)


class DKLBNRegressor(Regressor, _DKLBN):
    r"""A :class:`~gpytorch_baker.models.DKLBN` for regression, on rows or images (``n x C x H x W`` or ``n x H x W``).

    Held-out rows say when to stop, and calibrate its variance.
    :mod:`gpytorch_baker.estimators` describes the other parameters.

    :param extractor: Your own ``BatchNormExtractor``, which is copied. It gets rows standardized, unless it has an
        ``nn.Embedding``, the ``input_shape`` of an image, or units of its own from ``initialize_from_data``. It gets
        images as they are.
    :param kernel: Your own, on the extractor's features, of which the default has 16. Default: RBF.
    :param mean: Your own, on the features too. Default: a constant.
    :param num_inducing: The number of inducing points.
    :param beta: The factor on the KL of the GP's inducing values. Default: 1, the ELBO.

    >>> import torch
    >>> x = torch.linspace(0, 6, 20).unsqueeze(-1)
    >>> model = DKLBNRegressor(random_state=0).fit(x, x.sin().ravel())
    >>> mean, std = model.predict([[1.57]], return_std=True)
    >>> mean.round(1)
    array([1.])
    """

    def __init__(
        self,
        extractor: BatchNormExtractor | None = None,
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


class DKLBNClassifier(Classifier, _DKLBN):
    r"""A :class:`~gpytorch_baker.models.DKLBN` under a softmax, on rows or on images.

    The parameters are those of :class:`DKLBNRegressor`, with ``class_weight`` for ``repeated_rows``.

    >>> model = DKLBNClassifier(random_state=0).fit([[0], [1], [2], [7], [8], [9]], ["low"] * 3 + ["high"] * 3)
    >>> model.predict([[0.5], [8.5]]).tolist()
    ['low', 'high']
    >>> model.novelty_score([[2], [40]]) > 3
    array([False,  True])
    """

    def __init__(
        self,
        extractor: BatchNormExtractor | None = None,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        num_inducing: int = 64,
        beta: float | None = None,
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
        self.extractor = extractor
        self.kernel = kernel
        self.mean = mean
        self.num_inducing = num_inducing
        self.beta = beta
        self.class_weight = class_weight
        self.kl_weight = kl_weight
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.max_steps = max_steps
        self.num_draws = num_draws
        self.device = device
        self.verbose = verbose
        self.random_state = random_state
