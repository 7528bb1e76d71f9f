"""Stock GPyTorch models, as a user would write them."""

import gpytorch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.variational import CholeskyVariationalDistribution, NaturalVariationalDistribution
from torch import Tensor

from gpytorch_baker import initialize_from_data
from gpytorch_baker.variational import CopulaVariationalStrategy

from .training import maximize

MANY_PAIRS = {"num_pairs": 1024, "initial_scale": 1.0, "learn_amplitudes": False}  # a BaKerKernel that is close to RBF
MANY_PAIRS_SCHEDULE = 300, 0.03  # steps and rate. At 0.1, the noise of the draws can carry the lengthscale off


class ExactGP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, points: Tensor, kernel: Kernel, is_natural: bool = False) -> None:
        distribution = (NaturalVariationalDistribution if is_natural else CholeskyVariationalDistribution)(len(points))
        super().__init__(CopulaVariationalStrategy(self, points, distribution))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = kernel
        self.likelihood = GaussianLikelihood()

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


def fit_exact(x: Tensor, y: Tensor, kernel: Kernel, steps: int, lr: float) -> ExactGP:
    model = ExactGP(x, y, kernel)
    initialize_from_data(model, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    maximize(lambda: mll(model(x), y), model, steps, lr)
    return model
