from typing import Any

import gpytorch
import torch
from gpytorch.distributions import Delta, MultivariateNormal
from gpytorch.models import ApproximateGP
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._utils.host import (
    VariationalDistribution,
    VariationalStrategyBase,
    reset_variational_distribution,
    set_variational_module,
    variational_module,
)
from .._utils.precision import full_precision
from ..linalg.kernel_matrices import features_of
from ..linalg.operators import PosteriorOperator
from .mixin import CopulaKLMixin

POINT_MASS_VARIANCE = 1e-6


class WeightSpaceStrategy(VariationalStrategyBase):
    def __init__(self, model: ApproximateGP, variational_distribution: VariationalDistribution) -> None:
        if not isinstance(variational_distribution, VariationalDistribution):
            raise TypeError(
                "This strategy takes no inducing points. Pass the model and a variational distribution with one entry "
                "per feature, such as CholeskyVariationalDistribution(2 * kernel.num_pairs)."
            )
        gpytorch.Module.__init__(self)
        object.__setattr__(self, "model", model)
        self.jitter_val = 0.0
        set_variational_module(self, variational_distribution)
        self.register_buffer("variational_params_initialized", torch.tensor(0))

    @property
    def inducing_points(self) -> Tensor:
        """None at all. GPyTorch's multitask wrappers read the dtype here."""
        return next(variational_module(self).parameters()).new_empty(0)

    @property
    def prior_distribution(self) -> MultivariateNormal:
        zeros = self.inducing_points.new_zeros(variational_module(self).shape())
        return MultivariateNormal(zeros, DiagLinearOperator(torch.ones_like(zeros)))

    @property
    def variational_distribution(self) -> MultivariateNormal | Delta:
        return variational_module(self)()

    def __call__(self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any) -> MultivariateNormal:
        output = self.model.forward(x, **kwargs)
        if prior:
            return output
        features = self.features(output)
        if not self.variational_params_initialized.item():
            reset_variational_distribution(self)
        q = self.variational_distribution
        with full_precision():
            mean = output.mean + (features @ q.mean.unsqueeze(-1)).squeeze(-1)
            if isinstance(q, Delta):
                return MultivariateNormal(mean, DiagLinearOperator(torch.full_like(mean, POINT_MASS_VARIANCE)))
            root = features @ q.lazy_covariance_matrix.root_decomposition().root.to_dense()
        return MultivariateNormal(mean, PosteriorOperator(root))

    def features(self, prior: MultivariateNormal) -> Tensor:
        """Those of the model's prior, one for each weight."""
        features = features_of(prior.lazy_covariance_matrix)
        if features is None:
            raise TypeError(
                "The weight-space strategy needs a kernel with finitely many features: BaKerKernel, DeepBaKerKernel, "
                "or scaled sums of these. For other kernels use CopulaVariationalStrategy."
            )
        size = variational_module(self).num_inducing_points
        if features.size(-1) != size:
            raise ValueError(
                f"The kernel has {features.size(-1)} features, but the variational distribution has {size} entries. "
                f"Build it with size {features.size(-1)}."
            )
        return features


class CopulaWeightSpaceVariationalStrategy(CopulaKLMixin, WeightSpaceStrategy):
    r"""A variational posterior on the weights of a feature kernel: no inducing points, and no Cholesky factorization.

    .. math:: f(x) = m(x) + \Phi(x) w, \qquad p(w) = N(0, I), \qquad q(w) = N(\mu, S)

    The weights are independent of the frequencies under q, so only frequencies that are sharp can carry a signal, and
    at ``kl_weight=1`` few become so. Give the kernel a weight of about 0.1. In :meth:`kl_terms`, ``inducing`` is the KL
    of the weights.

    :param variational_distribution: One entry per feature (``2 * num_pairs`` for a :class:`BaKerKernel`).

    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> class GP(ApproximateGP):
    ...     def __init__(self):
    ...         q = gpytorch.variational.CholeskyVariationalDistribution(32)
    ...         super().__init__(CopulaWeightSpaceVariationalStrategy(self, q))
    ...         self.kernel = BaKerKernel(2, num_pairs=16, kl_weight=0.1)
    ...     def forward(self, x):
    ...         return MultivariateNormal(0 * x[..., 0], self.kernel(x))
    >>> GP()(torch.randn(5, 2)).variance.shape
    torch.Size([5])
    """
