import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ApproximateGP
from gpytorch.variational import NaturalVariationalDistribution
from torch import Tensor

from ..variational import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy


class SparseGP(ApproximateGP):
    """A variational GP whose outputs share their inducing points, and whose q(u) takes natural-gradient steps.

    :param points: The first inducing points, ``M x d``.
    :param kernel: Unbatched, or with a member for each output; like ``mean``.

    >>> from gpytorch.kernels import RBFKernel
    >>> from gpytorch.means import ZeroMean
    >>> SparseGP(torch.randn(8, 2), 3, RBFKernel(), ZeroMean())(torch.randn(5, 2)).mean.shape
    torch.Size([5, 3])
    """

    def __init__(self, points: Tensor, num_outputs: int, kernel: Kernel, mean: Mean) -> None:
        batch_shape = torch.Size([num_outputs] if num_outputs > 1 else [])
        distribution = NaturalVariationalDistribution(len(points), batch_shape=batch_shape)
        strategy = CopulaVariationalStrategy(self, points, distribution, jitter_val=1e-6)
        if num_outputs > 1:
            strategy = CopulaIndependentMultitaskVariationalStrategy(strategy, num_outputs)
        super().__init__(strategy)
        self.mean_module, self.covar_module = mean, kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))
