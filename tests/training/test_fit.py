"""``fit`` on stock models and on the default ones."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods, means
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from torch.testing import assert_close

from gpytorch_baker import fit, freeze, predict
from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.kernels import BaKerKernel, ClassifierKernel
from gpytorch_baker.likelihoods import GaussianSites, MultinomialProbitLikelihood, Poisson
from gpytorch_baker.models import FieldGP, LowRankGP, NearestNeighborGP
from gpytorch_baker.nn import BatchNormExtractor

from ..helpers import SVGP, Exact, assert_mean_near, toy, unchanged


def matern():
    return stock.ScaleKernel(stock.MaternKernel(ard_num_dims=2))


def rmse(model, x):
    return (predict(model, x, num_draws=4).mean.view(len(x), -1) - (2 * x[:, :1]).sin()).square().mean().sqrt()


@pytest.mark.parametrize("n", [60, 500])
def test_a_stock_gp_reaches_scikit_learns_optimum(n):
    x, y = toy(n, 1, torch.float64)
    model = fit(Exact(x, y, stock.ScaleKernel(stock.MaternKernel()), mean=means.ZeroMean()).double())
    kernel = model.covar_module
    found = [kernel.outputscale.item(), kernel.base_kernel.lengthscale.item(), model.likelihood.noise.item()]
    oracle = GaussianProcessRegressor(ConstantKernel() * Matern(nu=2.5) + WhiteKernel()).fit(x, y)
    shortfall = oracle.log_marginal_likelihood_value_ - oracle.log_marginal_likelihood(np.log(found))
    assert not model.training and shortfall < 3.9  # the 95% confidence region of three parameters


def inducing(x, y):
    likelihood = likelihoods.GaussianLikelihood()
    return Exact(x, y, stock.InducingPointKernel(matern(), x[:20].clone(), likelihood), likelihood)


def multitask(x, y):
    kernel, mean = stock.MultitaskKernel(matern(), 2), means.MultitaskMean(means.ConstantMean(), 2)
    return Exact(
        x, torch.stack([y, y + 0.1 * torch.randn_like(y)], -1), kernel, likelihoods.MultitaskGaussianLikelihood(2), mean
    )


MODELS = {
    "features": lambda x, y: Exact(x, y, stock.ScaleKernel(BaKerKernel(2))),
    "streamed": lambda x, y: LowRankGP(
        x.numpy(), y.numpy(), likelihoods.GaussianLikelihood(), stock.ScaleKernel(BaKerKernel(2))
    ),
    "inducing points": inducing,
    "multitask": multitask,
    "known noise": lambda x, y: Exact(x, y, matern(), likelihoods.FixedNoiseGaussianLikelihood(0.01 + 0 * y)),
    "deep kernel": lambda x, y: Exact(x, y, matern(), extractor=torch.nn.Linear(2, 2)),
    "batch norm": lambda x, y: Exact(x, y, stock.ScaleKernel(stock.RBFKernel()), extractor=BatchNormExtractor.mlp(2)),
    "neighbours": lambda x, y: NearestNeighborGP(x, y, likelihoods.GaussianLikelihood(), matern()),
    "default": FieldGP,
}


@pytest.mark.parametrize("name", MODELS)
def test_it_trains_any_exact_gp(name):
    model = fit(MODELS[name](*toy(420)), num_steps=60)
    assert rmse(model, torch.randn(100, 2).clamp(-2, 2)) < 0.2  # the function's deviation is 0.7


class Hadamard(gpytorch.models.ExactGP):
    def __init__(self, x, tasks, y):
        super().__init__((x, tasks), y, likelihoods.GaussianLikelihood())
        self.kernel, self.task_kernel = stock.RBFKernel(), stock.IndexKernel(2)

    def forward(self, x, tasks):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x).mul(self.task_kernel(tasks)))


def test_it_trains_on_task_numbers_and_on_dirichlet_targets():
    (x, y), tasks, new = toy(450), torch.randint(2, (450, 1)), torch.randn(50, 2).clamp(-1.5, 1.5)
    truth, two = (2 * new[:, 0]).sin(), torch.Size([2])
    assert (fit(Hadamard(x, tasks, y), num_steps=20)(new, tasks[:50]).mean - truth).abs().mean() < 0.1
    likelihood = likelihoods.DirichletClassificationLikelihood((y > 0).long(), learn_additional_noise=True)
    model = Exact(x, likelihood.transformed_targets, stock.ScaleKernel(stock.RBFKernel(batch_shape=two)), likelihood)
    assert (fit(model, num_steps=20)(new).mean.argmax(0) == (truth > 0)).float().mean() > 0.85


def test_it_trains_the_members_of_a_list_and_refuses_a_variational_gp():
    members = [Exact(*toy(50), matern()) for _ in range(2)]
    fit(gpytorch.models.IndependentModelList(*members), num_steps=40)
    assert all(rmse(member, torch.randn(50, 2).clamp(-1.5, 1.5)) < 0.2 for member in members)
    with pytest.raises(TypeError, match="ELBO"):
        fit(SVGP(torch.randn(4, 2), matern()))


def test_frozen_parameters_stay_and_training_can_go_on(capsys):
    model, steps = Exact(*toy(), matern()), []
    lengthscale = model.covar_module.base_kernel.raw_lengthscale.requires_grad_(False)
    fit(model, max_steps=5, callback=lambda step, _: steps.append(step))
    assert steps == list(range(5)) and not lengthscale.any() and not capsys.readouterr().err
    with unchanged(model):
        fit(model, num_steps=0, start=False)
    fit(model, num_steps=3, start=False, verbose=True)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("num_dims", [1, 3])
def test_the_default_model_does_not_depend_on_the_units(num_dims):
    (x, y), new, results = toy(40, num_dims, torch.float64), torch.randn(9, num_dims).double(), []
    for unit, origin in ((1.0, 0.0), (torch.logspace(-3, 4, num_dims).double(), 50.0)):
        torch.manual_seed(1)
        factor = 1e4 if origin else 1.0
        found = predict(fit(FieldGP((x + origin) * unit, (y + origin) * factor), num_steps=10), (new + origin) * unit)
        results.append([found.mean / factor - origin, found.observed_variance / factor**2])
    assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("has_classes", [False, True])
def test_nor_does_it_on_the_unit_of_a_column_that_is_nearly_always_zero(has_classes):
    x, y = toy(30_000, 3, torch.float64)
    x[1:, 2], matrices = 0, []
    for unit in (1.0, 1e-5):
        torch.manual_seed(1)
        rows, likelihood = x * x.new_tensor([1, 1, unit]), likelihoods.GaussianLikelihood().double()
        model = NearestNeighborGP(rows, y, likelihood, ClassifierKernel(rows)) if has_classes else FieldGP(rows, y)
        matrices.append(fit(model, num_steps=3).train().covar_module(rows[:6]).to_dense())
    assert_close(*matrices, rtol=1e-3, atol=1e-4)


def test_the_default_model_scores_as_the_estimator():
    (x, y), (new_x, new_y) = toy(150, dtype=torch.float64), toy(500, dtype=torch.float64)
    own, wrapped = predict(fit(FieldGP(x, y)), new_x), BaKerGPRegressor(random_state=0).fit(x, y)
    assert_mean_near(own.log_prob(new_y) - wrapped.predict_distribution(new_x).log_prob(new_y), 0, slack=0.02)


@pytest.mark.parametrize("max_exact_rows", [0, 3000])
def test_the_default_model_is_stored_whole(max_exact_rows):
    (x, y), new = toy(), torch.randn(5, 2)
    model = fit(FieldGP(x, y, max_exact_rows=max_exact_rows), num_steps=5)
    loaded = FieldGP(x, y, max_exact_rows=max_exact_rows)
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(predict(other, new).mean, predict(model, new).mean)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.randn(5, 2), torch.randn(5, 2)), "several as T x n"),
        ((torch.ones(5, 2, dtype=torch.long), torch.randn(5)), r"\.double\(\)"),
        ((torch.randn(5, 2), torch.full((5,), torch.nan)), "train_y"),
    ],
)
def test_bad_rows_say_what_to_do(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FieldGP(*arguments)


@pytest.mark.parametrize("max_exact_rows", [0, 3000])
def test_sites_give_the_classes_and_the_counts(max_exact_rows):
    x, new = torch.randn(420, 2).double(), torch.randn(300, 2).double().clamp(-1.5, 1.5)
    edges = torch.tensor([-0.5, 0.5]).double()
    sites = GaussianSites(MultinomialProbitLikelihood(), torch.bucketize(x[:, 0].contiguous(), edges), dtype=x.dtype)
    model = NearestNeighborGP(x, sites.targets, sites, ClassifierKernel(x), max_exact_rows=max_exact_rows)
    found = predict(fit(model, num_steps=30), new, num_draws=2).probs.argmax(-1)
    assert (found == torch.bucketize(new[:, 0].contiguous(), edges)).double().mean() > 0.93

    sites = GaussianSites(Poisson(), torch.poisson((2 + x[:, 0].sin()).exp()))
    model = fit(FieldGP(x, sites.targets, sites, max_exact_rows=max_exact_rows), num_steps=40)
    found = predict(model, new)
    assert found.stddev.mean() < 0.37 / 3  # one count alone gives its log rate to about 0.37
    assert ((found.mean - 2 - new[:, 0].sin()) / found.stddev).square().mean() < 2**2


@pytest.mark.slow
def test_overdispersed_counts_at_few_distinct_inputs():
    generator = np.random.default_rng(0)
    x = generator.integers(4, size=(8000, 3)).astype(float)
    rate = np.exp(0.4 * x[:, 0] + 0.3 * (x[:, 1] > 1))
    model = BaKerGPRegressor(likelihood="negative_binomial", random_state=0)
    model.fit(x, generator.negative_binomial(0.7, 0.7 / (0.7 + rate)))
    assert np.abs(np.log(model.predict(x[:300]) / rate[:300])).mean() < 0.12  # the error of each input's own mean


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 1000, 20_000])
@pytest.mark.parametrize("is_chirp", [False, True])
def test_a_baker_kernel_does_no_harm_beside_its_classic_kernel(n, is_chirp):
    x = torch.rand(n + 1000, 2).double()
    y = (torch.sin(12 * x[:, 0] ** 2) if is_chirp else (3 * x).cos().prod(1)) + 0.2 * torch.randn(len(x))

    def scores(with_baker):
        kernel, likelihood = stock.ScaleKernel(stock.RBFKernel(ard_num_dims=2)), likelihoods.GaussianLikelihood()
        kernel = stock.ScaleKernel(BaKerKernel(2, num_pairs=16)) + kernel if with_baker else kernel
        model = NearestNeighborGP(x[:n], y[:n], likelihood, kernel, max_exact_rows=3000).double()
        return predict(fit(model), x[n:], num_draws=8).log_prob(y[n:])

    gains = scores(True) - scores(False)
    assert gains.mean() > -3 * gains.std() / 1000**0.5 - 0.02


class Layer(DeepGPLayer):
    def __init__(self, num_dims, width):
        batch_shape = torch.Size([width] if width else [])
        distribution = CholeskyVariationalDistribution(6, batch_shape=batch_shape, mean_init_std=1.0)
        super().__init__(
            VariationalStrategy(self, torch.randn(*batch_shape, 6, num_dims), distribution), num_dims, width
        )
        self.kernel = stock.RBFKernel(batch_shape=batch_shape)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))


class Deep(DeepGP):
    def __init__(self):
        super().__init__()
        self.hidden, self.last, self.likelihood = Layer(2, 2), Layer(2, None), likelihoods.GaussianLikelihood()

    def forward(self, x):
        return self.last(self.hidden(x))


def test_a_deep_gp_predicts_as_gpytorchs_samples_do():
    model, x = Deep().eval(), torch.randn(4, 2)
    with torch.no_grad(), gpytorch.settings.num_likelihood_samples(4000):
        sampled = model(x)
    state, frozen = torch.get_rng_state(), freeze(model, num_draws=40)
    found = frozen.predict(x)
    error = sampled.mean.std(0) / 4000**0.5
    assert_mean_near(found.draw_means, sampled.mean.mean(0), slack=4.5 * error)
    assert_close(found.variance, sampled.variance.mean(0) + sampled.mean.var(0), rtol=0.15, atol=0)
    assert_close(frozen.predict(x[2:]).mean, found.mean[2:], rtol=1e-4, atol=1e-4)
    assert torch.equal(state, torch.get_rng_state())
