from gpytorch.utils.memoize import cached
from gpytorch.variational import (
    IndependentMultitaskVariationalStrategy,
    LMCVariationalStrategy,
    UnwhitenedVariationalStrategy,
    VariationalStrategy,
)
from linear_operator import LinearOperator
from linear_operator.operators import TriangularLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..linalg.kernel_matrices import dense_float64
from .mixin import CopulaKLMixin


class CopulaVariationalStrategy(CopulaKLMixin, VariationalStrategy):
    """GPyTorch's ``VariationalStrategy``, with the KL of the frequencies under the ELBO's ``beta``.

    It takes the same arguments, and ``extractor=`` (see :class:`~gpytorch_baker.variational.mixin.CopulaKLMixin`). It
    also multiplies the features of the inducing points in float64, so there may be more points than features.

    >>> import gpytorch, torch
    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> class SVGP(gpytorch.models.ApproximateGP):
    ...     def __init__(self, points):
    ...         q = gpytorch.variational.CholeskyVariationalDistribution(len(points))
    ...         super().__init__(CopulaVariationalStrategy(self, points, q))
    ...         self.mean_module, self.covar_module = gpytorch.means.ZeroMean(), BaKerKernel(2)
    ...     def forward(self, x):
    ...         return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))
    >>> model = SVGP(torch.randn(8, 2))
    >>> torch.equal(model.variational_strategy.kl_terms().frequencies, model.covar_module.kl_divergence())
    True
    """

    @cached(name="cholesky_factor", ignore_args=True)
    def _cholesky_factor(self, induc_induc_covar: LinearOperator) -> TriangularLinearOperator:
        return TriangularLinearOperator(psd_safe_cholesky(dense_float64(induc_induc_covar)))


class CopulaIndependentMultitaskVariationalStrategy(CopulaKLMixin, IndependentMultitaskVariationalStrategy):
    """GPyTorch's ``IndependentMultitaskVariationalStrategy``, with the KL of the frequencies under ``beta``.

    A kernel that the tasks share counts once, and a kernel with a member for each task is summed over them. The base
    strategy may be ours or GPyTorch's.
    """

    def _sum_over_outputs(self, kl: Tensor) -> Tensor:
        return kl.sum(-1) if kl.dim() else kl


class CopulaUnwhitenedVariationalStrategy(CopulaKLMixin, UnwhitenedVariationalStrategy):
    """GPyTorch's ``UnwhitenedVariationalStrategy``, with the KL of the frequencies under ``beta``.

    Here q(u) is a distribution over function values, so it means the same under every draw. Use fewer inducing points
    than the kernel has features, or the prior on those values is singular.
    """

    @cached(name="cholesky_factor", ignore_args=True)
    def _cholesky_factor(self, induc_induc_covar: LinearOperator) -> TriangularLinearOperator:
        factor = psd_safe_cholesky(dense_float64(induc_induc_covar))
        return TriangularLinearOperator(factor.to(self.inducing_points.dtype))


class CopulaLMCVariationalStrategy(CopulaKLMixin, LMCVariationalStrategy):
    """GPyTorch's ``LMCVariationalStrategy``, with the KL of the frequencies under ``beta``.

    A kernel that the latent functions share counts once, and a kernel with a member for each is summed over them.
    """

    def _sum_over_outputs(self, kl: Tensor) -> Tensor:
        return kl.sum(self.latent_dim) if kl.dim() >= -self.latent_dim else kl
