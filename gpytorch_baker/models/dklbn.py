from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean
from gpytorch.models import ApproximateGP
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from linear_operator import to_dense
from torch import Tensor, nn

from .._utils.checks import check_count, check_option
from .._utils.host import replicate, reset_variational_distribution
from .._utils.parameters import location_and_spread
from .._utils.precision import full_precision
from .._utils.protocols import inherits
from .._utils.rows import embedder_of, run_kernels, takes_indices
from ..draws import random_modules
from ..initialization.inputs import spread_points
from ..kernels.local import local_amplitude
from ..linalg.kernel_matrices import call_kernel
from ..nn import BatchNormExtractor
from ..posteriors import InducingPosterior, ModelPosterior, Posterior
from ..posteriors.prior import JointPrior
from ..posteriors.variational import latent_strategy, prediction_rule
from . import start
from .precision import in_full_precision
from .strategies import HeadStrategy, MultitaskHeadStrategy

MIN_CORRELATION = 0.01


def check_extractor(extractor: Any) -> None:
    if not isinstance(extractor, BatchNormExtractor):
        raise TypeError(
            f"extractor must be a BatchNormExtractor, but got {type(extractor).__name__}. "
            "Wrap the network: BatchNormExtractor(network, num_features=...), or BatchNormExtractor.on(network)."
        )


class DeepKernelPosterior(InducingPosterior):
    """The posterior of a :class:`DKLBN`: that of its GP, at the features."""

    def inducing_points(self) -> Tensor:
        points = super().inducing_points()
        return self.model.extractor(points) if self.model.inducing_space == "input" else points

    def joint_prior(self, x: Tensor) -> JointPrior:
        features = self.model.extractor(x.unsqueeze(-1) if x.dim() == 1 else x)
        is_batch = self.model.num_outputs > 1 and features.dim() > 2
        return super().joint_prior(features.unsqueeze(-3) if is_batch else features)


class DKLBN(ApproximateGP):
    r"""A sparse variational GP on the features of a batch-normalized network (Lewandowski, DKL-BN).

    Train it on minibatches with ``VariationalELBO``, call :func:`~gpytorch_baker.nn.collect_statistics`, then
    :func:`~gpytorch_baker.predict`, which averages over the :math:`K` stored sets of statistics:

    .. math:: \mathrm{Var}\, f_* = \frac{1}{K} \sum_k \sigma_k^2 + \frac{1}{K} \sum_k (\mu_k - \bar\mu)^2

    :param num_inducing: The number of inducing points, which the outputs share.
    :param num_outputs: 1 for a Bernoulli or Gaussian likelihood; the number of classes or tasks for a softmax or
        multitask one, in which case the output is ``n x num_outputs``.
    :param kernel: A kernel on ``extractor.num_features`` columns, unbatched or with batch shape ``[num_outputs]``.
        Default: RBF, with a variance for each output.
    :param mean: Default: a constant for each output.
    :param inducing_space: Where the inducing points lie: ``"feature"``, or ``"input"`` as in the paper. There they are
        flat rows that go through the network with each batch, without entering its statistics; the extractor must
        know its ``input_shape``.

    >>> model = DKLBN(BatchNormExtractor.mlp(5, num_features=2), num_inducing=8, num_outputs=3)
    >>> model(torch.randn(20, 5)).mean.shape
    torch.Size([20, 3])
    """

    def __init__(
        self,
        extractor: BatchNormExtractor,
        num_inducing: int = 64,
        *,
        num_outputs: int = 1,
        kernel: Kernel | None = None,
        mean: Mean | None = None,
        inducing_space: str = "feature",
    ) -> None:
        check_extractor(extractor)
        num_inducing, num_outputs = check_count("num_inducing", num_inducing), check_count("num_outputs", num_outputs)
        batch_shape = torch.Size([num_outputs] if num_outputs > 1 else [])
        if kernel is not None and not (isinstance(kernel, Kernel) and kernel.batch_shape in ((), batch_shape)):
            raise ValueError(f"kernel must be a GPyTorch kernel, unbatched or with batch shape {list(batch_shape)}.")

        num_dims = extractor.num_features
        if check_option("inducing_space", inducing_space, ("feature", "input")) == "input":
            if extractor.input_shape is None or takes_indices(extractor):
                raise ValueError(
                    'inducing_space="input" needs real-valued inputs of one known shape. Pass input_shape to the '
                    'extractor, or use inducing_space="feature".'
                )
            num_dims = extractor.input_shape.numel()

        like = extractor.means
        points = torch.randn(num_inducing, num_dims)
        distribution = CholeskyVariationalDistribution(num_inducing, batch_shape=batch_shape)
        strategy = HeadStrategy(self, points, distribution).to(like)
        if num_outputs > 1:
            strategy = MultitaskHeadStrategy(strategy, num_outputs)
        super().__init__(strategy)
        self.extractor = extractor
        self.num_outputs = num_outputs
        self.inducing_space = inducing_space
        self.mean_module = ConstantMean(batch_shape=batch_shape).to(like) if mean is None else mean
        self.covar_module = ScaleKernel(RBFKernel(), batch_shape=batch_shape).to(like) if kernel is None else kernel

    @property
    def base_strategy(self) -> HeadStrategy:
        """The strategy that holds the inducing points and q(u)."""
        strategy = self.variational_strategy
        return strategy.base_variational_strategy if self.num_outputs > 1 else strategy

    def row_dim(self, x: Tensor) -> int:
        return self.extractor.row_dim(x)

    def input_embedder(self) -> Callable[[Any], Tensor] | None:
        return embedder_of(self.extractor) if inherits(self, DKLBN, "__call__") else None

    def start_actions(self) -> dict[nn.Module, Callable[[Tensor], None]]:
        """Inducing points in input space are spread over the inputs, and not over the features."""
        if self.inducing_space != "input":
            return {}
        points, extractor = self.base_strategy.inducing_points, self.extractor
        return {
            extractor: lambda x: spread_points(points, x.flatten(len(extractor.leading_shape(x)))),
            self.base_strategy: lambda features: run_kernels(self.forward(features)),
        }

    def complete_start(self, x: Tensor, y: Tensor, is_regression: bool, likelihood: nn.Module | None) -> None:
        """Fit q(u) to the targets. For labels, first allow confident logits."""
        targets = y.double() if is_regression else start.latent_targets(y, self.num_outputs, likelihood)
        if targets is None or targets.shape[1:] != (self.num_outputs,) or self.row_dim(x) != 0:
            return
        if not is_regression:
            start.widen_for_logits(self.covar_module)
        noise = location_and_spread(y)[1].squeeze().square() if is_regression else targets.new_tensor(start.NOISE)
        strategy = self.base_strategy
        if self.inducing_space == "input":
            features, points = self.extractor(x, strategy.inducing_points)
        else:
            features, points = self.extractor(x), strategy.inducing_points
        reset_variational_distribution(strategy, start.fitted_distribution(strategy, points, features, targets, noise))

    @torch.no_grad()
    def has_collapsed(self, output: Tensor | tuple[Tensor, Tensor]) -> bool:
        """Whether the features in this output of the extractor are uncorrelated with every inducing point.

        The GP then gives its prior everywhere, and the network gets no gradient that could bring them back.
        """
        features, points = output if isinstance(output, tuple) else (output, self.base_strategy.inducing_points)
        kernel, features = replicate(self.covar_module).eval(), features.flatten(0, -2)
        for module in random_modules(kernel):
            module.hold()
        scales = local_amplitude(kernel, features).unsqueeze(-1) * local_amplitude(kernel, points).unsqueeze(-2)
        correlations = to_dense(call_kernel(kernel, features, points)).abs() / scales
        return bool(correlations.amax(-1).mean() < MIN_CORRELATION)

    def build_posterior(self) -> Posterior:
        """The posterior under the current draw. A subclass with a ``__call__`` of its own is called as it is."""
        is_plain = inherits(self, DKLBN, "__call__") and prediction_rule(latent_strategy(self)) is VariationalStrategy
        return DeepKernelPosterior(self) if is_plain else ModelPosterior(self)

    def can_drop_extractor(self) -> bool:
        return inherits(self, DKLBN, "__call__") and self.extractor.has_first_draws

    def head_depends_on_extractor(self) -> bool:
        return self.inducing_space == "input"

    def drop_extractor(self) -> None:
        """Turn a private copy into a GP that takes features, under the extractor's current draw."""
        if self.inducing_space == "input":
            points = self.extractor(self.base_strategy.inducing_points)
            self.base_strategy.inducing_points = nn.Parameter(points, requires_grad=False)
        self.extractor, self.inducing_space = nn.Identity(), "feature"  # type: ignore[assignment]

    def forward(self, features: Tensor) -> MultivariateNormal:
        """The GP's prior at points of the feature space."""
        return MultivariateNormal(self.mean_module(features), self.covar_module(features))

    @full_precision()
    def __call__(self, inputs: Tensor, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        # The network runs once, outside the kernel: two passes with different noise give an indefinite covariance.
        inputs = inputs.unsqueeze(-1) if isinstance(inputs, Tensor) and inputs.dim() == 1 else inputs
        if self.inducing_space == "input" and not prior:
            features, kwargs["inducing_features"] = self.extractor(inputs, self.base_strategy.inducing_points)
        else:
            features = self.extractor(inputs)
        if self.num_outputs > 1 and features.dim() > 2:
            features = features.unsqueeze(-3)
        output = in_full_precision(super().__call__(features, prior=prior, **kwargs))
        if self.training and output.loc.requires_grad and features.size(-2) == self.num_outputs > 1:
            self._guard_square_batch(output)
        return output

    def _guard_square_batch(self, output: MultivariateNormal) -> None:
        """Warn in the backward pass, unless a likelihood that is safe on square batches has read ``output``."""
        readers: list[Any] = []
        output.safe_readers = readers

        def check(_: Tensor) -> None:
            if not readers:
                self.extractor.warn_once(
                    "square batch",
                    f"This batch has as many rows as the model has outputs ({self.num_outputs}). GPyTorch's "
                    "SoftmaxLikelihood transposes such a batch and so trains on the wrong labels: if you use it, "
                    "replace it with gpytorch_baker.likelihoods.SoftmaxLikelihood. Other likelihoods are not affected.",
                )

        output.loc.register_hook(check)
