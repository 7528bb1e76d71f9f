"""The nearest-neighbour GP against brute-force searches and the dense float64 GP."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import (
    BernoulliLikelihood,
    FixedNoiseGaussianLikelihood,
    GaussianLikelihood,
    MultitaskGaussianLikelihood,
)
from gpytorch.means import LinearMean
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

from gpytorch_baker import freeze, initialize_from_data, kl_divergence, predict
from gpytorch_baker.kernels.metric import stationary_inputs
from gpytorch_baker.linalg.neighbors import NeighborSearch, row_order
from gpytorch_baker.linalg.vecchia import conditionals
from gpytorch_baker.mlls import VecchiaMarginalLogLikelihood, vecchia
from gpytorch_baker.models import NearestNeighborGP
from gpytorch_baker.nn import BaKerField

from ..cases.common import baker
from ..cases.extensions import GrowingNoise
from ..cases.fields import noise, sharing_a_field
from ..cases.kernels import warped
from ..contracts.test_contract import LargestTensor
from ..helpers import dense_posterior, perturb, single_draws, toy, train

X = torch.randn(5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(3))
KNOWN = torch.linspace(0.01, 0.5, 40, dtype=torch.float64)


def objective(model):
    return VecchiaMarginalLogLikelihood(model.likelihood, model)


@given(st.integers(1, 400), st.integers(1, 12), st.integers(1, 3))
def test_the_search_against_brute_force(n, count, num_dims):
    points = np.random.default_rng(n).normal(size=(n, num_dims))
    distances, search = np.linalg.norm(points[:, None] - points, axis=-1), NeighborSearch(points)
    nearest = search.neighbors(points, count)
    assert (nearest[:, :count] == distances.argsort(1)[:, :count]).all()
    for row, found in enumerate(search.neighbors(points, count, before=np.arange(n))):
        used, near = found[found >= 0], found[:count][found[:count] >= 0]
        assert len(set(used)) == len(used) and (used < row).all()
        assert (near == distances[row, :row].argsort()[: len(near)]).all()
        assert row > count or len(near) == row


def test_coarser_scales_reach_across_a_gap():
    points = np.random.default_rng(0).uniform(size=(20000, 1))
    points += points > 0.5
    found = NeighborSearch(points).neighbors(np.array([[0.99]]), 16)[0]
    assert (points[found[:16]] < 1).all() and (points[found[found >= 0]] > 1).any()


@given(st.integers(1, 5), st.integers(0, 3))
def test_the_small_conditionals_are_those_of_dense_solves(count, num_outer):
    size = count + num_outer
    root, logs, residual = (torch.randn(3, size, *shape).double().requires_grad_() for shape in ((9,), (), ()))
    covariance, expected = root @ root.mT, []
    for i in range(num_outer, size):
        cross = covariance[:, i, :i]
        weights = torch.linalg.solve(covariance[:, :i, :i] + logs[:, :i].exp().diag_embed(), cross[..., None])[..., 0]
        expected.append(
            torch.stack([(weights * residual[:, :i]).sum(1), covariance[:, i, i] - (weights * cross).sum(1)])
        )
    pull = torch.randn(2, 3, count).double()
    results = torch.stack(conditionals(covariance, logs.exp(), residual, count)), torch.stack(expected, -1)
    assert_close(*([v, *torch.autograd.grad(v, [root, logs, residual], pull, retain_graph=True)] for v in results))


PARTS = {  # the kernel, the likelihood and the mean; and the variances of the noise
    "stock": (lambda: (stock.ScaleKernel(stock.MaternKernel()), GaussianLikelihood(), LinearMean(2)), None),
    "features": (lambda: (baker() + stock.PeriodicKernel(active_dims=[0]), GaussianLikelihood(), None), None),
    "known noise": (
        lambda: (warped(), FixedNoiseGaussianLikelihood(KNOWN, learn_additional_noise=True), BaKerField(2)),
        lambda likelihood, x: KNOWN + likelihood.second_noise,
    ),
    "fields": (sharing_a_field, lambda likelihood, x: likelihood.noise_at(x)),
    "both noises": (
        lambda: (stock.RBFKernel(), noise(noise=KNOWN), None),
        lambda likelihood, x: KNOWN + likelihood.noise_at(x),
    ),
    "own noise": (
        lambda: (stock.RBFKernel(), GrowingNoise(), None),
        lambda likelihood, x: likelihood.noise * (0.1 + x[:, 0].square()),
    ),
}


@single_draws
@pytest.mark.parametrize("name", PARTS)
def test_with_every_earlier_row_it_is_the_dense_gp(name):
    (x, y), (make, variances) = toy(dtype=torch.float64), PARTS[name]
    kernel, likelihood, mean = make()
    model = perturb(NearestNeighborGP(x, y, likelihood, kernel, mean=mean, num_neighbors=39)).double()
    variances = likelihood.noise.expand(40) if variances is None else variances(likelihood, x)
    density = MultivariateNormal(model.mean_module(x), kernel(x).to_dense() + variances.diag()).log_prob(y)
    values = objective(model)(), (density - kl_divergence(model)) / 40
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value, list(model.parameters())) for value in values))

    shift, covariance = dense_posterior(kernel, 0, x, y - model.mean_module(x), variances, X)
    output = model.eval()(X)
    assert_close((output.mean, output.variance), (model.mean_module(X) + shift, covariance.diagonal()))
    assert_close(model.build_posterior().covariance(X).to_dense(), covariance)


def test_with_few_neighbours_it_is_the_product_of_their_conditionals():
    x, y = toy(20, dtype=torch.float64)
    kernel = stock.RBFKernel(ard_num_dims=2).initialize(lengthscale=torch.tensor([0.5, 4.0]))
    model, order, expected = (
        NearestNeighborGP(x, y, GaussianLikelihood(), kernel, num_neighbors=10).double(),
        row_order(20),
        0,
    )
    for place, row in enumerate(order):
        earlier = torch.from_numpy(order[:place])
        near = earlier[((x[earlier] - x[row]) / kernel.lengthscale).norm(dim=-1).argsort()[:10]]
        mean, variance = dense_posterior(kernel, 0, x[near], y[near], model.likelihood.noise, x[[row]])
        expected += Normal(mean[0], (variance[0, 0] + model.likelihood.noise[0]).sqrt()).log_prob(y[row])
    assert_close(objective(model)(), expected / 20)


def test_a_weight_of_two_is_the_row_twice():
    (x, y), weights, kernel = toy(dtype=torch.float64), torch.arange(40) % 3 + 1, stock.MaternKernel()
    once = NearestNeighborGP(x, y, GaussianLikelihood(), kernel, num_neighbors=99, weights=weights.double()).double()
    rows = torch.arange(40).repeat_interleave(weights)
    repeated = NearestNeighborGP(x[rows], y[rows], GaussianLikelihood(), kernel, num_neighbors=99).double()
    assert_close(objective(once)() * 40, objective(repeated)() * len(rows))
    assert_close(freeze(once)(X), freeze(repeated)(X))


@pytest.mark.parametrize("is_multitask", [True, False])
def test_several_targets_are_so_many_models_with_their_own_neighbours(is_multitask):
    x, y, batch = toy(dtype=torch.float64)[0], torch.randn(2, 40).double(), torch.Size([2])
    kernel = stock.RBFKernel(ard_num_dims=2, batch_shape=batch).initialize(lengthscale=torch.eye(2)[:, None] * 9 + 0.5)
    likelihood = (
        MultitaskGaussianLikelihood(2, has_global_noise=False)
        if is_multitask
        else GaussianLikelihood(batch_shape=batch)
    )
    both = NearestNeighborGP(x, y.T if is_multitask else y, likelihood, kernel, num_neighbors=3).double()
    each = [NearestNeighborGP(x, y[t], GaussianLikelihood(), kernel[t], num_neighbors=3).double() for t in range(2)]
    values = torch.stack([objective(model)() for model in each])
    assert_close(objective(both)(), values.mean() if is_multitask else values)
    expected = torch.stack([predict(model, X).observed_variance for model in each], -1 if is_multitask else 0)
    assert_close(predict(both, X).observed_variance, expected)
    for model in (both, *each):
        model.num_test_neighbors = 40
    covariances, joint = torch.stack([freeze(model).covariance(X) for model in each]), freeze(both).covariance(X)
    assert_close(torch.stack([joint[t::2, t::2] for t in range(2)]) if is_multitask else joint, covariances)


def test_minibatches_and_chunks_add_up_to_the_whole(monkeypatch):
    kernel, likelihood, mean = sharing_a_field()
    model = NearestNeighborGP(*toy(dtype=torch.float64), likelihood, kernel, mean=mean, num_neighbors=4)
    mll = objective(perturb(model).double())
    values = [mll(), torch.stack([mll(rows) for rows in torch.randperm(40).split(10)]).mean()]
    monkeypatch.setattr(vecchia, "CHUNK_ROWS", 7)
    values.append(mll())
    results = [(value, *torch.autograd.grad(value, list(model.parameters()))) for value in values]
    assert_close(results[1:], results[:1] * 2)


def test_the_neighbours_follow_the_kernel_and_survive_a_copy():
    x, y = toy(300, dtype=torch.float64)

    def build(lengthscale):
        kernel = stock.RBFKernel(ard_num_dims=2).double().initialize(lengthscale=torch.tensor(lengthscale))
        return NearestNeighborGP(x, y, GaussianLikelihood(), kernel, num_neighbors=4).double()

    model = build([50.0, 1.0])
    objective(model)()
    model.covar_module.lengthscale = torch.tensor([1.0, 50.0])
    assert_close(objective(model)(), objective(build([1.0, 50.0]))())
    snapshot = model.training_neighbors.snapshot
    model.covar_module.lengthscale = torch.tensor([1.1, 45.0])  # too little for a new search
    loaded = build([1.0, 1.0])
    objective(loaded)()
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert_close(objective(other)(), objective(model)(), rtol=0, atol=0)
    assert model.training_neighbors.snapshot is snapshot


@pytest.mark.parametrize(
    "make", [lambda: warped(), lambda: stock.PeriodicKernel(ard_num_dims=2) * stock.RBFKernel(active_dims=[1])]
)
def test_the_kernel_is_a_function_of_the_distance_in_its_space(make):
    kernel = perturb(make()).double()
    points = stationary_inputs(kernel, X)
    r = torch.cdist(points, points)
    matern = (1 + 5**0.5 * r + 5 / 3 * r**2) * (-(5**0.5) * r).exp()
    assert_close(kernel(X).to_dense(), (-(r**2) / 2).exp() if isinstance(kernel, stock.ProductKernel) else matern)


def test_further_rows_and_a_joint_covariance_with_few_neighbours():
    x, y = toy(dtype=torch.float64)
    frozen, whole = (
        freeze(NearestNeighborGP(x[:n], y[:n], GaussianLikelihood(), stock.RBFKernel(), num_neighbors=2).double())
        for n in (25, 40)
    )
    frozen.update(x[25:], y[25:])
    assert_close(frozen(X), whole(X))
    assert_close(whole.covariance(X).diagonal(), whole(X)[1])
    assert torch.linalg.eigvalsh(whole.covariance(X)).min() > 0
    assert_close(whole(X.expand(3, 5, 2)), tuple(part.expand(3, 5) for part in whole(X)))


def test_nothing_grows_with_the_square_of_the_rows():
    x, y = toy(20000)
    kernel, likelihood, mean = sharing_a_field()
    model = NearestNeighborGP(x, y, likelihood, kernel, mean=mean, num_neighbors=8)
    with LargestTensor() as largest:
        train(lambda: objective(model)(torch.arange(64)), model, 1)
        predict(model, x[:50], num_draws=1)
    assert len(x) <= largest.size < 20 * len(x)


def test_repeated_rows_in_float32():
    x, y = (part[torch.arange(600) % 20] for part in toy(20))
    model = NearestNeighborGP(x, y, GaussianLikelihood(), stock.ScaleKernel(stock.RBFKernel()))
    model.likelihood.noise = 2e-4
    assert objective(model)().isfinite()
    assert_close(predict(model, x[:20]).mean, y[:20], atol=0.02, rtol=0)


@pytest.mark.slow
def test_a_field_in_the_mean_averages_more_rows_than_the_neighbours_do():
    x, test_x = torch.rand(20000, 1), torch.rand(300, 1)
    y, errors = (6 * x[:, 0]).sin() + torch.randn(20000), []
    for mean in (None, BaKerField(1, num_pairs=8)):
        kernel = stock.ScaleKernel(stock.MaternKernel())
        model = NearestNeighborGP(x, y, GaussianLikelihood(), kernel, mean=mean, num_neighbors=8)
        initialize_from_data(model, x, y)
        for rate in (0.1, 0.03, 0.01):
            train(lambda model=model: objective(model)(torch.randint(20000, (512,))), model, 150, rate)
        errors.append((predict(model, test_x, num_draws=8).mean - (6 * test_x[:, 0]).sin()).square().mean().sqrt())
    assert errors[1] < 0.6 * errors[0]


def plain(y=None, likelihood=None, kernel=None, **options):
    x, own = toy()
    return NearestNeighborGP(
        x, own if y is None else y, likelihood or GaussianLikelihood(), kernel or baker(), **options
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plain(torch.zeros(40, 2)), ValueError, "MultitaskGaussianLikelihood"),
        (lambda: plain(torch.full((40,), torch.nan)), ValueError, "NaN"),
        (lambda: plain(likelihood=BernoulliLikelihood()), TypeError, "must be Gaussian"),
        (lambda: plain(likelihood=FixedNoiseGaussianLikelihood(torch.ones(3))), ValueError, "each of the 40 rows"),
        (lambda: plain(kernel=stock.MultitaskKernel(baker(), 2)), ValueError, "batch_shape"),
        (lambda: plain(weights=torch.zeros(40)), ValueError, "must be positive"),
        (lambda: plain(num_neighbors=0), ValueError, "at least 1"),
        (lambda: objective(plain())([40]), IndexError, "0 to 39"),
        (lambda: objective(plain())(torch.ones(40, dtype=torch.bool)), ValueError, "row numbers"),
        (lambda: objective(model := plain())(model(toy()[0]), toy()[1]), TypeError, r"mll\(index\)"),
        (lambda: VecchiaMarginalLogLikelihood(GaussianLikelihood(), plain()), TypeError, "its own likelihood"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
