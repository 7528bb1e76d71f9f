"""The likelihood of blocks against dense float64 algebra, which autograd differentiates."""

import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods, means
from gpytorch.mlls import ExactMarginalLogLikelihood
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from gpytorch_baker import initialize_from_data, kl_divergence
from gpytorch_baker.bridge.kl_term import log_prior
from gpytorch_baker.kernels import BaKerKernel, WarpedBaKerKernel
from gpytorch_baker.likelihoods import GaussianSites, MultinomialProbitLikelihood
from gpytorch_baker.linalg.neighbors import NeighborSearch
from gpytorch_baker.mlls import BlockMarginalLogLikelihood
from gpytorch_baker.mlls.blocks import RandomBlocks
from gpytorch_baker.models import FieldGP, NearestNeighborGP

from ..helpers import Exact, assert_mean_near, perturb, toy

TWO = torch.Size([2])


def matern():
    return stock.ScaleKernel(stock.MaternKernel(ard_num_dims=2))


def field_gp(x, y):
    model = FieldGP(x, y)
    initialize_from_data(model, x, y.mT if y.dim() > 1 else y)
    model.field.training_dtype = None
    return model


def correlated_outputs(x, y):
    kernel, mean = stock.MultitaskKernel(matern(), 2, rank=1), means.MultitaskMean(means.ConstantMean(), 2)
    return Exact(x, torch.stack([y, y.square()], -1), kernel, likelihoods.MultitaskGaussianLikelihood(2, rank=1), mean)


MODELS = {
    "stock": lambda x, y: Exact(x, y, matern(), mean=means.LinearMean(2)),
    "unknown terms": lambda x, y: Exact(x, y, stock.RQKernel() * stock.PeriodicKernel() + stock.RBFKernel()),
    "global terms": lambda x, y: Exact(x, y, stock.ScaleKernel(BaKerKernel(2)) + stock.LinearKernel() + matern()),
    "warp": lambda x, y: Exact(x, y, WarpedBaKerKernel(matern(), 2)),
    "deep kernel": lambda x, y: Exact(x, y, matern(), extractor=torch.nn.Linear(2, 2)),
    "known noise": lambda x, y: Exact(x, y, matern(), likelihoods.FixedNoiseGaussianLikelihood(0.1 + y.abs(), True)),
    "batch": lambda x, y: Exact(x, torch.stack([y, -y]), stock.MaternKernel(batch_shape=TWO)),
    "correlated outputs": correlated_outputs,
    "default": field_gp,
    "default, two outputs": lambda x, y: field_gp(x, torch.stack([y, y.square()])),
    "default, series": lambda x, y: field_gp(t := torch.arange(len(y)).to(y)[:, None], y / 9 + (1.3 * t[:, 0]).sin()),
}


def built(name, n=30):
    return perturb(MODELS[name](*toy(n, dtype=torch.float64)).double(), 0.1)


def dense_density(model, rows):
    """Of the targets at these rows, from the model's own marginal distribution at all rows."""
    (x,), y = model.train_inputs, model.train_targets
    marginal = model.likelihood(model(x), x)
    mean, covariance = marginal.loc, marginal.covariance_matrix
    if len(marginal.event_shape) > 1:
        y, rows = y.flatten(), torch.stack([2 * rows, 2 * rows + 1], -1).flatten()
    normal = torch.distributions.MultivariateNormal(mean[..., rows], covariance[..., rows, :][..., rows])
    return normal.log_prob(y[..., rows])


def with_gradient(value, model):
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [value, *torch.autograd.grad(value.sum(), learned, materialize_grads=True)]


@pytest.mark.parametrize("name", MODELS)
def test_one_block_is_the_dense_marginal_likelihood(name):
    model = built(name)
    count = model.train_targets.numel() if name == "correlated outputs" else 30
    expected = (dense_density(model, torch.arange(30)).sum() + log_prior(model) - kl_divergence(model)) / count
    found = BlockMarginalLogLikelihood(model.likelihood, model)().sum()
    assert_close(with_gradient(found, model), with_gradient(expected, model), rtol=1e-6, atol=1e-7)


def test_one_block_is_gpytorchs_objective():
    model = built("global terms")
    stock_value = ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    assert_close(BlockMarginalLogLikelihood(model.likelihood, model)(), stock_value)


@pytest.mark.parametrize("name", MODELS)
def test_a_block_scores_its_inner_rows_given_its_outer_ones(name):
    model, blocks = built(name), torch.stack([torch.randperm(30)[:8] for _ in range(3)])
    found = BlockMarginalLogLikelihood(model.likelihood, model, block_size=8).log_likelihood(blocks)
    expected = sum(dense_density(model, rows) - dense_density(model, rows[:4]) for rows in blocks) * 30 / 12
    assert_close(with_gradient(found, model), with_gradient(expected, model), rtol=1e-6, atol=1e-6)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=6), st.booleans())
def test_weights_and_equal_inputs_are_repeated_rows(counts, are_weights):
    (x, y), counts, kernel = toy(len(counts), dtype=torch.float64), torch.tensor(counts), matern().double()
    all_x, all_y = x.repeat_interleave(counts, 0), y.repeat_interleave(counts)
    all_y = all_y if are_weights else all_y + torch.randn_like(all_y)
    plain = Exact(all_x, all_y, kernel).double()
    model = (
        NearestNeighborGP(x, y, plain.likelihood, kernel, weights=counts.double()).double() if are_weights else plain
    )
    mll = BlockMarginalLogLikelihood(model.likelihood, model)
    assert mll.rows.size == len(x)
    assert_close(mll() * len(model.train_targets), dense_density(plain, torch.arange(len(all_y))))


def test_on_data_from_the_model_the_expected_gradient_is_zero():
    """So the blocks' optimum lies at the true parameters, as the marginal likelihood's does."""
    x = torch.randn(150, 2).double()
    model, gradients = Exact(x, x[:, 0], matern()).double(), []
    mll = BlockMarginalLogLikelihood(model.likelihood, model, block_size=16, num_blocks=8)
    for y in model.likelihood(model(x)).sample(torch.Size([150])):
        model.set_train_data(targets=y)
        gradients.append(torch.cat([part.flatten() for part in with_gradient(mll(), model)[1:]]))
    assert_mean_near(torch.stack(gradients), 0)


def test_the_variance_power_changes_the_gradient_and_not_the_value():
    model, blocks = built("default"), torch.randperm(30)[:16].view(2, 8)
    plain, weighted = (
        with_gradient(mll.log_likelihood(blocks), model)
        for power in (0.0, 1.0)
        for mll in [BlockMarginalLogLikelihood(model.likelihood, model, block_size=8, variance_power=power)]
    )
    assert_close(plain[0], weighted[0])
    assert not torch.allclose(plain[1], weighted[1])


def test_sites_converge_to_the_orthant_probability():
    x, y = torch.randn(5, 1).double(), torch.tensor([1.0, 0, 1, 1, 0]).double()
    sites, kernel = GaussianSites(likelihoods.BernoulliLikelihood(), y), stock.RBFKernel().double()
    mll = BlockMarginalLogLikelihood(sites, Exact(x, sites.targets, kernel, sites).double())
    signs = (2 * y - 1).numpy()
    signed = signs[:, None] * (kernel(x).to_dense().numpy(force=True) + np.eye(5)) * signs
    exact = stats.multivariate_normal(cov=signed, seed=0).cdf(np.zeros(5))
    assert 5 * [mll() for _ in range(30)][-1].item() == pytest.approx(np.log(exact), abs=0.01)


def test_it_follows_new_training_data():
    model = built("stock")
    mll = BlockMarginalLogLikelihood(model.likelihood, model)
    model.set_train_data(*toy(12, dtype=torch.float64), strict=False)
    assert_close(12 * mll(), dense_density(model, torch.arange(12)))


def ungrouped(points):
    return lambda rows: (points[rows], [])


@given(st.integers(40, 300), st.integers(1, 8), st.integers(2, 20))
def test_a_block_has_distinct_rows(n, num_dims, size):
    points = torch.randint(3, (n, num_dims)).double()
    blocks = RandomBlocks(n, 3, size, size // 2).take(ungrouped(points), points.device)
    assert [len(rows.unique()) for rows in blocks] == [size] * 3


def test_blocks_are_tight_and_score_the_fringe_as_often_as_the_centre():
    points, shares = torch.randn(500, 6).double(), []
    is_fringe = points.norm(dim=1) > points.norm(dim=1).median()
    for _ in range(30):
        sampler = RandomBlocks(500, 50, 16, 8)
        blocks = sampler.take(ungrouped(points), points.device)
        shares.append(is_fringe[blocks[:, 8:]].double().mean())
    assert_mean_near(torch.stack(shares), 0.5)
    assert points[blocks].var(1).mean() < 0.6 * points.var()


@pytest.mark.parametrize("n", [2000, 400_000])
def test_some_blocks_reach_far_however_many_rows_there_are(n):
    """Without such blocks, a fit to a million rows folded its warp, and had twice the error."""
    points = torch.rand(n, 1).double()
    spans = points[RandomBlocks(n, 200, 64, 32).take(ungrouped(points), points.device)].std(1) * 12**0.5
    assert (spans > 0.01).double().mean() > 0.02 and spans.min() < 2 * 64 / n


def test_the_rows_are_searched_rarely_and_by_a_tree_if_they_are_many(monkeypatch):
    monkeypatch.setattr(NeighborSearch, "_scan", lambda *_: pytest.fail("every row was compared with an anchor"))
    points, embedded = torch.randn(70_000, 6), []
    sampler = RandomBlocks(len(points), 2, 16, 8)
    for _ in range(400):
        sampler.take(lambda rows: embedded.append(len(rows)) or (points[rows], []), points.device)
    assert sum(embedded) <= 10 * len(points)


def test_bad_calls_say_what_to_do():
    model, (x, y) = built("stock"), toy()
    with pytest.raises(TypeError, match=r"no arguments"):
        BlockMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
    with pytest.raises(TypeError, match="its own likelihood"):
        BlockMarginalLogLikelihood(likelihoods.GaussianLikelihood(), model)
    grid = Exact(x, y, stock.GridInterpolationKernel(stock.RBFKernel(), 8, 2))
    with pytest.raises(TypeError, match="ExactMarginalLogLikelihood"):
        BlockMarginalLogLikelihood(grid.likelihood, grid)
    with pytest.raises(ValueError, match="from 0 to 2"):
        GaussianSites(MultinomialProbitLikelihood(), torch.tensor([0, -1, 2]))
