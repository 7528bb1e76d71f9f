"""What a case of the contract suite is, and the parts that cases are built from."""

from dataclasses import dataclass

import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO

from gpytorch_baker import initialize_from_data
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
from gpytorch_baker.variational import CopulaVariationalStrategy

from ..helpers import SVGP, Exact, train

N, D, BETA = 30, 2, 0.5


@dataclass(eq=False)
class Case:
    """A model, its data and its objective.

    ``kl_factor`` is what the objective should subtract per unit of the bridges' total KL.
    """

    model: torch.nn.Module
    likelihood: torch.nn.Module
    mll: torch.nn.Module
    x: torch.Tensor
    y: torch.Tensor
    kl_factor: float

    @property
    def both(self):
        return torch.nn.ModuleList([self.model, self.likelihood])

    def objective(self):
        return self.mll(self.model(self.x), self.y)

    def collect(self):
        if any(isinstance(module, BatchNormExtractor) for module in self.model.modules()):
            collect_statistics(self.model, self.x, batch_size=8)
        return self

    def fit(self, steps=3):
        initialize_from_data(self.model, self.x, self.y, likelihood=self.likelihood)
        train(self.objective, self.both, steps)
        return self.collect()


def data(num_tasks=None, n=N):
    x = torch.randn(n, D, generator=torch.Generator().manual_seed(1))
    return x, torch.sin(2 * x[:, 0]) if num_tasks is None else torch.sin(x[:, :1] * torch.arange(1, num_tasks + 1))


def exact(kernel, objective=ExactMarginalLogLikelihood, num_tasks=None, n=N, **options):
    x, y = data(num_tasks, n)
    model = Exact(x, y, kernel, **options)
    return Case(model, model.likelihood, objective(model.likelihood, model), x, y, 1 / y.numel())


def variational(model, likelihood=None, y=None, num_tasks=None, applies_beta=True, objective=VariationalELBO):
    x, default = data(num_tasks)
    likelihood = likelihood or (GaussianLikelihood() if num_tasks is None else MultitaskGaussianLikelihood(num_tasks))
    mll = objective(likelihood, model, num_data=N, beta=BETA)
    return Case(model, likelihood, mll, x, default if y is None else y, (BETA if applies_beta else 1) / N)


def svgp(kernel, strategy=CopulaVariationalStrategy, **options):
    return SVGP(torch.randn(6, D), kernel, strategy, **options)


def baker(**options):
    return BaKerKernel(D, num_pairs=6, **options)


def labels(num_classes):
    return torch.arange(N) % num_classes
