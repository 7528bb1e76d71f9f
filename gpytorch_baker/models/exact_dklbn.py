from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel, MultitaskKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean, MultitaskMean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._utils.checks import check_tensor
from .._utils.precision import full_precision, is_autocast_on
from .._utils.protocols import inherits
from .._utils.rows import embedder_of
from ..likelihoods.observations import observation_model_type
from ..nn import BatchNormExtractor
from ..nn.extractor import BackboneExtractor
from ..posteriors import ModelPosterior, Posterior
from ..posteriors.exact import exact_posterior
from .dklbn import check_extractor
from .precision import in_full_precision


class ExactDKLBN(ExactGP):
    r"""An exact GP on the features of a batch-normalized network, for regression on small data.

    .. math:: k(x, x') = k_0(h_B(x), h_B(x'))

    Train it on all rows at once with ``ExactMarginalLogLikelihood``, then call
    :func:`~gpytorch_baker.nn.collect_statistics`. Under each draw :math:`B`, :func:`~gpytorch_baker.predict` sends the
    training and the test inputs through the same statistics, and conditions anew.

    :param train_x: Rows, images or sequences: ``n x ...``. ``train_inputs`` holds them as flat rows, and an extractor
        without an ``input_shape`` is given theirs.
    :param train_y: ``n``, or ``n x T`` with a ``MultitaskGaussianLikelihood``.
    :param kernel: :math:`k_0`, on ``extractor.num_features`` columns. Default: a scaled RBF. For ``T`` outputs it is
        multiplied by a learned covariance between them.
    :param mean: Default: a constant. Each output gets its own copy.

    >>> from gpytorch.likelihoods import GaussianLikelihood
    >>> images, y = torch.rand(20, 1, 8, 8), torch.randn(20)
    >>> model = ExactDKLBN(images, y, GaussianLikelihood(), BatchNormExtractor.conv((1, 8, 8)))
    >>> model(images).mean.shape
    torch.Size([20])
    """

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        likelihood: Likelihood,
        extractor: BatchNormExtractor,
        *,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
    ) -> None:
        check_extractor(extractor)
        if kernel is not None and not (isinstance(kernel, Kernel) and kernel.batch_shape == ()):
            raise ValueError("kernel must be an unbatched GPyTorch kernel.")
        if isinstance(extractor, BackboneExtractor):
            if extractor.backbone.trainable:
                raise ValueError("An ExactDKLBN embeds its rows once, so it cannot fine-tune a backbone. Use a DKLBN.")
            train_x = extractor.embed(train_x)
        num_tasks = getattr(likelihood, "num_tasks", None)
        expected = (len(check_tensor("train_x", train_x)), *([num_tasks] if num_tasks else []))
        if check_tensor("train_y", train_y).shape != expected:
            raise ValueError(
                f"With a {type(likelihood).__name__}, train_y must have shape {expected}, but it has "
                f"{tuple(train_y.shape)}. Give one output as a vector, and several a MultitaskGaussianLikelihood."
            )
        super().__init__(None, None, likelihood)
        if extractor.input_shape is None and not isinstance(extractor, BackboneExtractor):
            extractor.input_shape = train_x.shape[1:] or torch.Size([1])
        self.extractor = extractor
        self.train_inputs, self.train_targets = (self.as_rows(train_x),), train_y
        mean, kernel = ConstantMean() if mean is None else mean, ScaleKernel(RBFKernel()) if kernel is None else kernel
        self.mean_module = (MultitaskMean(mean, num_tasks) if num_tasks else mean).to(extractor.means)
        self.covar_module = (MultitaskKernel(kernel, num_tasks) if num_tasks else kernel).to(extractor.means)

    def as_rows(self, x: Tensor) -> Tensor:
        """Flatten ``... x n x input_shape`` to ``... x n x d``: GPyTorch would join images along their height."""
        if (embed := embedder_of(self.extractor)) is not None:
            return embed(x)
        x = x.unsqueeze(-1) if check_tensor("The model's input", x).dim() == 1 else x
        return x if isinstance(self.extractor, nn.Identity) else x.flatten(len(self.extractor.leading_shape(x)))

    def input_embedder(self) -> Callable[[Any], Tensor] | None:
        return embedder_of(self.extractor) if inherits(self, ExactDKLBN, "__call__") else None

    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        super().set_train_data(self.as_rows(inputs) if isinstance(inputs, Tensor) else inputs, targets, strict)

    def build_posterior(self) -> Posterior:
        """The posterior under the current draw. A subclass with a ``__call__`` of its own is called as it is."""
        return exact_posterior(self) if inherits(self, ExactDKLBN, "__call__") else ModelPosterior(self)

    def can_drop_extractor(self) -> bool:
        reads_inputs = observation_model_type(self.likelihood).reads_inputs(self.likelihood)
        return inherits(self, ExactDKLBN, "__call__", "forward") and self.extractor.has_first_draws and not reads_inputs

    def head_depends_on_extractor(self) -> bool:
        return True

    def drop_extractor(self) -> None:
        """Turn a private copy into a GP that takes features, under the extractor's current draw."""
        self.train_inputs = (torch.cat([self.extractor(rows) for rows in self.train_inputs[0].split(512, -2)], -2),)
        self.extractor = nn.Identity()  # type: ignore[assignment]

    def forward(self, x: Tensor) -> MultivariateNormal:
        features = self.extractor(x)
        mean, covariance = self.mean_module(features), self.covar_module(features)
        if self.training and is_autocast_on():  # or the likelihood might evaluate it, in low precision
            covariance = covariance.evaluate_kernel()
        family = MultitaskMultivariateNormal if isinstance(self.mean_module, MultitaskMean) else MultivariateNormal
        return family(mean, covariance)

    @full_precision()
    def __call__(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        return in_full_precision(super().__call__(self.as_rows(x), **kwargs))
