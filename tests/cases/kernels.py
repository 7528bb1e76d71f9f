"""Kernels and strategies."""

import gpytorch
import torch
from gpytorch import kernels as stock
from gpytorch import variational as strategies
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood

from gpytorch_baker.kernels import (
    BaKerKernel,
    DeepBaKerKernel,
    ExpectedBaKerKernel,
    ModulatedBaKerKernel,
    WarpedBaKerKernel,
)
from gpytorch_baker.variational import (
    CopulaIndependentMultitaskVariationalStrategy,
    CopulaLMCVariationalStrategy,
    CopulaUnwhitenedVariationalStrategy,
    CopulaVariationalStrategy,
    CopulaWeightSpaceVariationalStrategy,
)

from ..helpers import Exact
from .common import Case, D, baker, data, exact, svgp, variational


def deep(**options):
    return DeepBaKerKernel(D, widths=(3, 6), **options)


def expected(**options):
    return ExpectedBaKerKernel(D, num_pairs=2, **options)


def warped(**options):
    return WarpedBaKerKernel(stock.MaternKernel(), D, num_pairs=2, **options)


def modulated(base_kernel=None, **options):
    return ModulatedBaKerKernel(base_kernel or stock.MaternKernel(), D, num_pairs=2, **options)


def weight_space(model, points, distribution, **options):
    """Takes the place of a strategy with inducing points, for a kernel with 12 features."""
    q = strategies.CholeskyVariationalDistribution(12, batch_shape=distribution.batch_shape)
    return CopulaWeightSpaceVariationalStrategy(model, q, **options)


def used_twice():
    kernel = baker()
    return stock.ScaleKernel(kernel) + stock.ScaleKernel(kernel * stock.RBFKernel())


def multitask(kernel):
    mean = gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), 3)
    return exact(stock.MultitaskKernel(kernel, 3), num_tasks=3, likelihood=MultitaskGaussianLikelihood(3), mean=mean)


class BatchOfTasks(Exact):
    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


def batch_of_tasks():
    (x, y), kernel = data(3), baker(batch_shape=[3], lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 3.0))
    model = BatchOfTasks(x, y, kernel, MultitaskGaussianLikelihood(3))
    return Case(model, model.likelihood, ExactMarginalLogLikelihood(model.likelihood, model), x, y, 1 / y.numel())


def decoupled(base):
    mean = strategies.DeltaVariationalDistribution(4)
    return strategies.OrthogonallyDecoupledVariationalStrategy(base, torch.randn(4, D), mean)


def sparse(kernel):
    likelihood = GaussianLikelihood()
    return exact(stock.InducingPointKernel(kernel, torch.randn(5, D), likelihood), likelihood=likelihood)


def wrapped(wrapper, kernel, applies_beta, strategy=CopulaVariationalStrategy, **options):
    model = svgp(kernel, strategy, batch_shape=[3], wrap=lambda base: wrapper(base, **options))
    return variational(model, num_tasks=options["num_tasks"], applies_beta=applies_beta)


# Kernels with finitely many features: these also go through the test of invariant 7.
FEATURE_KERNELS = {
    "baker": baker,
    "scaled": lambda: stock.ScaleKernel(baker()),
    "scaled twice": lambda: stock.ScaleKernel(stock.ScaleKernel(baker())),
    "stationary": lambda: baker(stationary=True),
    "independence": lambda: baker(copula="independence"),
    "copula only": lambda: baker(posterior="copula"),
    "correlated prior": lambda: baker(prior_correlation=0.9),
    "point": lambda: baker(posterior="point"),
    "prior": lambda: baker(posterior="prior"),
    "tempered": lambda: baker(kl_weight=0.25),
    "matern and laplacian": lambda: baker(spectrum=("matern32", "laplacian")),
    **{family: lambda family=family: baker(copula=family) for family in ("clayton", "frank", "gumbel", "amh")},
    "deep": lambda: stock.ScaleKernel(deep()),
    "active dims": lambda: stock.ScaleKernel(BaKerKernel(1, num_pairs=6, active_dims=[1])),
    "modulated baker": lambda: stock.ScaleKernel(modulated(baker())),
}
KERNELS = {
    **FEATURE_KERNELS,
    "rbf + baker": lambda: stock.RBFKernel() + stock.ScaleKernel(baker()),
    "baker + baker": lambda: baker() + baker(),
    "baker * rbf": lambda: baker() * stock.RBFKernel(),
    "used twice": used_twice,
    "expected": lambda: stock.ScaleKernel(expected()),
    "warped": lambda: stock.ScaleKernel(warped()),
    "warped baker": lambda: WarpedBaKerKernel(baker(), D, num_pairs=2),
    "modulated": lambda: stock.ScaleKernel(modulated()),
    "no bridge": lambda: stock.ScaleKernel(stock.MaternKernel()),
}
CASES = {}
for name, make in KERNELS.items():
    CASES[f"exact, {name}"] = lambda make=make: exact(make())
    CASES[f"svgp, {name}"] = lambda make=make: variational(svgp(make()))

Independent = strategies.IndependentMultitaskVariationalStrategy
CASES |= {
    "leave one out": lambda: exact(baker(), LeaveOneOutPseudoLikelihood),
    "exact, multitask": lambda: multitask(baker()),
    "exact, inducing point kernel": lambda: sparse(baker()),
    "predictive log likelihood": lambda: variational(svgp(baker()), objective=gpytorch.mlls.PredictiveLogLikelihood),
    "stock strategy": lambda: variational(svgp(used_twice(), strategies.VariationalStrategy), applies_beta=False),
    "stock unwhitened": lambda: variational(
        svgp(baker(), strategies.UnwhitenedVariationalStrategy), applies_beta=False
    ),
    "stock independent": lambda: wrapped(Independent, baker(batch_shape=[3]), False, num_tasks=3),
    "stock lmc": lambda: wrapped(strategies.LMCVariationalStrategy, baker(), False, num_tasks=2, num_latents=3),
    "decoupled": lambda: variational(svgp(baker(), wrap=decoupled)),
    "exact, batch of tasks": batch_of_tasks,
    "unwhitened": lambda: variational(svgp(baker(), CopulaUnwhitenedVariationalStrategy)),
    "weight space": lambda: variational(svgp(stock.ScaleKernel(baker()), weight_space)),
    "weight space, deep": lambda: variational(svgp(deep(), weight_space)),
    "lmc, shared": lambda: wrapped(CopulaLMCVariationalStrategy, warped(), True, num_tasks=2, num_latents=3),
    "lmc, weight space": lambda: wrapped(
        CopulaLMCVariationalStrategy, baker(batch_shape=[3]), True, weight_space, num_tasks=2, num_latents=3
    ),
    "independent, shared": lambda: wrapped(CopulaIndependentMultitaskVariationalStrategy, baker(), True, num_tasks=3),
    "independent, batched": lambda: wrapped(
        CopulaIndependentMultitaskVariationalStrategy,
        baker(batch_shape=[3]),
        True,
        strategies.VariationalStrategy,
        num_tasks=3,
    ),
}
