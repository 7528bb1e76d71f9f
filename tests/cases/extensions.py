"""What a user might add from outside the package."""

import gpytorch
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from linear_operator.operators import DiagLinearOperator

from gpytorch_baker.draws import RandomModule


class Ensemble(RandomModule):
    """One of three learned numbers."""

    def __init__(self):
        super().__init__()
        self.values = torch.nn.Parameter(torch.tensor([0.5, 1.0, 2.0]))
        self.member = 0

    @property
    def max_draws(self):
        return 3

    def redraw(self, seed, index=None):
        self.member = (self.member + 1 if index is None else index) % 3

    def forward(self):
        return self.values[self.member]


class Mask(RandomModule):
    """Gaussian dropout whose ``redraw`` writes into its buffer."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("mask", torch.ones(size))

    def redraw(self, seed, index=None):
        self.mask.normal_(1, 0.5, generator=torch.Generator().manual_seed(seed))

    def forward(self, x):
        return x * self.mask


class EnsembleMean(gpytorch.means.Mean):
    def __init__(self):
        super().__init__()
        self.ensemble = Ensemble()

    def forward(self, x):
        return self.ensemble() * x[..., 0]


class ScaledInputs(gpytorch.kernels.Kernel):
    def __init__(self, base_kernel=None):
        super().__init__()
        self.base_kernel, self.ensemble = base_kernel or RBFKernel(), Ensemble()

    def forward(self, x1, x2, **params):
        return self.base_kernel(self.ensemble() * x1, self.ensemble() * x2, **params)


class GrowingNoise(GaussianLikelihood):
    """Takes the inputs as GPyTorch's objectives pass them, and not as the list that ``ExactGP`` makes."""

    def _shaped_noise_covar(self, shape, *params, **_):
        return DiagLinearOperator(self.noise * (0.1 + params[0][..., 0].square()))
