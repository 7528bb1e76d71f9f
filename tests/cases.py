"""The kernels, strategies and models that the contract suite runs. To cover a new one, add it here."""

from dataclasses import dataclass

import gpytorch
import torch
from gpytorch import kernels as stock
from gpytorch import variational as strategies
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood, VariationalELBO

from gpytorch_baker import initialize_from_data
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics
from gpytorch_baker.variational import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy

from .helpers import SVGP, Exact, train

N, D, BETA = 30, 2, 0.5
CASES = {}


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


def mlp(**options):
    return BatchNormExtractor.mlp(D, num_features=D, widths=[8], num_draws=4, **options)


def used_twice():
    kernel = baker()
    return stock.ScaleKernel(kernel) + stock.ScaleKernel(kernel * stock.RBFKernel())


def multitask(kernel):
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 3)
    return exact(stock.MultitaskKernel(kernel, 3), num_tasks=3, likelihood=MultitaskGaussianLikelihood(3), mean=mean)


def sparse(kernel):
    likelihood = GaussianLikelihood()
    return exact(stock.InducingPointKernel(kernel, torch.randn(5, D), likelihood), likelihood=likelihood)


def wrapped(wrapper, kernel, applies_beta, strategy=CopulaVariationalStrategy, **options):
    model = svgp(kernel, strategy, batch_shape=[3], wrap=lambda base: wrapper(base, **options))
    return variational(model, num_tasks=options["num_tasks"], applies_beta=applies_beta)


def labels(num_classes):
    return torch.arange(N) % num_classes


# Kernels with finitely many features: these also go through the test of invariant 7.
FEATURE_KERNELS = {
    "baker": baker,
    "scaled": lambda: stock.ScaleKernel(baker()),
    "scaled twice": lambda: stock.ScaleKernel(stock.ScaleKernel(baker())),
    "stationary": lambda: baker(stationary=True),
    "independence": lambda: baker(copula="independence"),
    "copula only": lambda: baker(posterior="copula"),
    "point": lambda: baker(posterior="point"),
    "prior": lambda: baker(posterior="prior"),
    "tempered": lambda: baker(kl_weight=0.25),
    "active dims": lambda: stock.ScaleKernel(BaKerKernel(1, num_pairs=6, active_dims=[1])),
}
KERNELS = {
    **FEATURE_KERNELS,
    "rbf + baker": lambda: stock.RBFKernel() + stock.ScaleKernel(baker()),
    "baker + baker": lambda: baker() + baker(),
    "baker * rbf": lambda: baker() * stock.RBFKernel(),
    "used twice": used_twice,
    "no bridge": lambda: stock.ScaleKernel(stock.MaternKernel()),
}
for name, make in KERNELS.items():
    CASES[f"exact, {name}"] = lambda make=make: exact(make())
    CASES[f"svgp, {name}"] = lambda make=make: variational(svgp(make()))

Independent = strategies.IndependentMultitaskVariationalStrategy
CASES |= {
    "leave one out": lambda: exact(baker(), LeaveOneOutPseudoLikelihood),
    "exact, multitask": lambda: multitask(baker()),
    "exact, inducing point kernel": lambda: sparse(baker()),
    "exact, extractor": lambda: exact(stock.ScaleKernel(stock.RBFKernel()), extractor=mlp()),
    "predictive log likelihood": lambda: variational(svgp(baker()), objective=gpytorch.mlls.PredictiveLogLikelihood),
    "stock strategy": lambda: variational(svgp(used_twice(), strategies.VariationalStrategy), applies_beta=False),
    "stock unwhitened": lambda: variational(
        svgp(baker(), strategies.UnwhitenedVariationalStrategy), applies_beta=False
    ),
    "stock independent": lambda: wrapped(Independent, baker(batch_shape=[3]), False, num_tasks=3),
    "stock lmc": lambda: wrapped(strategies.LMCVariationalStrategy, baker(), False, num_tasks=2, num_latents=3),
    "independent, shared": lambda: wrapped(CopulaIndependentMultitaskVariationalStrategy, baker(), True, num_tasks=3),
    "independent, batched": lambda: wrapped(
        CopulaIndependentMultitaskVariationalStrategy,
        baker(batch_shape=[3]),
        True,
        strategies.VariationalStrategy,
        num_tasks=3,
    ),
    "dklbn, regression": lambda: variational(DKLBN(mlp(), 6)),
    "dklbn, binary": lambda: variational(DKLBN(mlp(), 6), BernoulliLikelihood(), labels(2).float()),
    "dklbn, classes": lambda: variational(DKLBN(mlp(), 6, num_outputs=3), SoftmaxLikelihood(3, 3), labels(3)),
    "dklbn, tasks": lambda: variational(DKLBN(mlp(), 6, num_outputs=2), num_tasks=2),
    "dklbn, baker head": lambda: variational(DKLBN(mlp(), 6, num_outputs=2, kernel=baker()), num_tasks=2),
}
