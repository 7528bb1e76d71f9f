"""The KL in GPyTorch's objectives, against hand computations."""

import math

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from gpytorch.variational import VariationalStrategy
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

import gpytorch_baker
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.variational import CopulaVariationalStrategy

from ..helpers import SVGP, Exact, our_warnings, perturb, toy, train

N = 20


@pytest.mark.parametrize("num_pairs", [3, 30])
def test_the_exact_objective_and_its_gradient_by_hand(num_pairs):
    x, y = toy(N, dtype=torch.float64)
    kernel = BaKerKernel(2, num_pairs=num_pairs, kl_weight=0.7)
    model = perturb(Exact(x, y, ScaleKernel(kernel)).double())
    features = kernel.features(x)
    covariance = model.covar_module.outputscale * features @ features.T + model.likelihood.noise * torch.eye(N)
    expected = (MultivariateNormal(model.mean_module(x), covariance).log_prob(y) - 0.7 * kernel.kl_divergence()) / N
    actual = ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(value, list(model.parameters())) for value in (actual, expected)))


def test_the_elbo_by_hand():
    x, y = toy(N, dtype=torch.float64)
    kernel, likelihood = BaKerKernel(2, num_pairs=8, kl_weight=0.7), GaussianLikelihood().double()
    model = SVGP(x[:4], kernel, jitter_val=1e-14).double()
    model(x)
    strategy = perturb(model).variational_strategy
    q = strategy._variational_distribution
    m, root = q.variational_mean, q.chol_variational_covar.tril()
    fz, fx = kernel.features(strategy.inducing_points), kernel.features(x)
    a = torch.linalg.solve(torch.linalg.cholesky(fz @ fz.T), fz @ fx.T)
    mean, variance = (
        model.mean_module(x) + a.T @ m,
        fx.square().sum(1) - a.square().sum(0) + (root.T @ a).square().sum(0),
    )
    fit = -0.5 * (((y - mean) ** 2 + variance) / likelihood.noise + (2 * math.pi * likelihood.noise).log()).mean()
    inducing = kl_divergence(MultivariateNormal(m, root @ root.T), MultivariateNormal(0 * m, torch.eye(4).double()))
    frequencies = 0.7 * kernel.kl_divergence()

    actual = VariationalELBO(likelihood, model, num_data=500, beta=0.3)(model(x), y)
    assert_close(actual, fit - 0.3 * (inducing + frequencies) / 500)
    assert_close(tuple(strategy.kl_terms()), (inducing, frequencies))


def kl_in(objective, kernel):
    """What the bridge takes off an objective."""
    with_kl = objective()
    kernel.kl_weight = 0
    without = objective()
    kernel.kl_weight = 1
    return without - with_kl


@pytest.mark.parametrize("kernel_batch", [(), (3,)])
@pytest.mark.parametrize("kind", ["exact", "ours", "stock"])
def test_batches(kind, kernel_batch):
    x, y = torch.randn(3, N, 2).double(), torch.randn(3, N).double()
    kernel = BaKerKernel(2, num_pairs=4, batch_shape=kernel_batch).double()
    expected = kernel.kl_divergence() / N
    if kind == "exact":
        model = Exact(x, y, kernel).double()
        mll = ExactMarginalLogLikelihood(model.likelihood, model)
    else:
        model = SVGP(x[:, :4], kernel, CopulaVariationalStrategy if kind == "ours" else VariationalStrategy, [3])
        mll = VariationalELBO(GaussianLikelihood(), model, N, beta=0.5).double()
        expected = 0.5 * expected if kind == "ours" else expected.sum()  # the stock ELBO sums any prior over the batch
    assert_close(kl_in(lambda: mll(model(x), y), kernel), expected.expand(3))


def test_reading_the_kl_for_a_log_does_not_take_it_from_an_objective():
    x, y = toy(N, dtype=torch.float64)
    kernel = BaKerKernel(2, num_pairs=4).double()
    sparse, model = SVGP(x[:4], kernel).double(), Exact(x, y, kernel).double()
    elbo, mll = VariationalELBO(model.likelihood, sparse, N), ExactMarginalLogLikelihood(model.likelihood, model)

    def logged(objective, gp):
        output = gp(x)
        sparse.variational_strategy.kl_divergence()
        gpytorch_baker.kl_divergence(gp)
        [prior.log_prob(closure(module)) for _, module, prior, closure, _ in gp.named_priors()]
        objective(output, y)
        return objective(output, y)  # a second time, on the same output

    for objective, gp in ((elbo, sparse), (mll, model)):
        assert_close(kl_in(lambda: logged(objective, gp), kernel), kernel.kl_divergence() / N)  # noqa: B023


def test_objectives_read_the_strategy_then_added_terms_then_priors():
    """The ledger leans on this order."""
    x, y = toy(N)
    order = []

    class Term(gpytorch.mlls.AddedLossTerm):
        def loss(self):
            order.append("term")
            return 0.0

    class Strategy(VariationalStrategy):
        def kl_divergence(self):
            order.append("strategy")
            return super().kl_divergence()

    kernel = gpytorch.kernels.RBFKernel()
    kernel.register_added_loss_term("term")
    kernel.update_added_loss_term("term", Term())
    kernel.register_prior(
        "prior", gpytorch.priors.NormalPrior(0, 1), lambda m: (order.append("prior"), m.lengthscale)[1]
    )
    sparse, model = SVGP(x[:4], kernel, Strategy), Exact(x, y, kernel)
    VariationalELBO(model.likelihood, sparse, N)(sparse(x), y)
    ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
    assert order == ["strategy", "term", "prior", "term", "prior"]


class Features(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernels = torch.nn.ModuleList(BaKerKernel(2, num_pairs=1) for _ in range(2))

    def forward(self, x):
        return self.kernels[1].features(self.kernels[0].features(x))


def test_a_bridge_outside_the_model_can_be_named_to_the_strategy():
    x, y = toy(N, dtype=torch.float64)
    extractor = Features().double()
    model = SVGP(x[:4], gpytorch.kernels.RBFKernel(), extractor=extractor).double()
    elbo = VariationalELBO(GaussianLikelihood(), model, N, beta=0.5).double()
    kernel = extractor.kernels[0]
    assert_close(kl_in(lambda: elbo(model(extractor(x)), y), kernel), 0.5 * kernel.kl_divergence() / N)
    assert not set(extractor.parameters()) & set(model.parameters())


@pytest.mark.parametrize("fix", ["none", "only logged", "extractor", "by hand", "weight zero"])
def test_a_kl_that_nothing_reads_warns_once(fix):
    x, y = toy(N)
    extractor = Features()
    model = SVGP(x[:4], gpytorch.kernels.RBFKernel(), extractor=extractor if fix == "extractor" else None)
    elbo = VariationalELBO(GaussianLikelihood(), model, N)
    for kernel in extractor.kernels:
        kernel.kl_weight = 0 if fix == "weight zero" else 1

    def objective():
        kl = gpytorch_baker.kl_divergence(extractor) / N
        return elbo(model(extractor(x)), y) - {"by hand": kl, "only logged": kl.item()}.get(fix, 0)

    with our_warnings() as messages:
        train(objective, torch.nn.ModuleList([elbo, extractor]), 3)
    assert len(messages) == (fix in ("none", "only logged"))
    assert all("extractor=" in message and "kl_divergence" in message for message in messages)


def test_a_model_list_counts_each_members_kl():
    x, y = toy(N, dtype=torch.float64)
    kernel = BaKerKernel(2, num_pairs=4)
    model = gpytorch.models.IndependentModelList(Exact(x, y, kernel), Exact(x, y, BaKerKernel(2))).double()
    mll = gpytorch.mlls.SumMarginalLogLikelihood(model.likelihood, model)
    assert_close(kl_in(lambda: mll(model(x, x), [y, y]), kernel), kernel.kl_divergence() / N / 2)


def test_a_deep_gp_counts_a_shared_kernel_once():
    class Layer(gpytorch.models.deep_gps.DeepGPLayer):
        def __init__(self, width):
            batch_shape = torch.Size([width] if width else [])
            q = gpytorch.variational.CholeskyVariationalDistribution(4, batch_shape=batch_shape)
            super().__init__(CopulaVariationalStrategy(self, torch.randn(*batch_shape, 4, 2), q), 2, width)
            self.kernel = kernel

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

    (x, y), kernel = toy(N, dtype=torch.float64), BaKerKernel(2, num_pairs=4)
    model = gpytorch.models.deep_gps.DeepGP()
    model.first, model.second = Layer(2), Layer(None)
    elbo = gpytorch.mlls.DeepApproximateMLL(VariationalELBO(GaussianLikelihood(), model, N)).double()
    model.second(model.first(x))
    objective = lambda: (torch.manual_seed(0), elbo(model.second(model.first(x)), y))[1]  # noqa: E731
    assert_close(kl_in(objective, kernel), kernel.kl_divergence() / N)
