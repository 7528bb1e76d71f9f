"""``predict``, ``freeze`` and ``Prediction`` against direct computations."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy import integrate, stats
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_baker import freeze, predict, redraw
from gpytorch_baker.bridge import bridges
from gpytorch_baker.kernels import BaKerKernel

from ..cases import CASES, kernels
from ..helpers import SVGP, Exact, assert_mean_near, dense_posterior, fit, perturb, single_draws, toy, unchanged

X = torch.randn(5, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(3))


def fitted(name):
    case = CASES[name]().fit()
    case.both.double()
    return case


@pytest.fixture
def model():
    return fit(Exact(*toy(), ScaleKernel(BaKerKernel(2, num_pairs=3)))).double()


@single_draws
@pytest.mark.parametrize("name", kernels.CASES)
def test_each_draw_equals_a_fresh_copy_with_that_draw(name):
    case = fitted(name)
    frozen = freeze(case.model, num_draws=3)
    prediction = frozen.predict(X)
    for k, posterior in enumerate(frozen.posteriors):
        fresh = CASES[name]().model.double()
        fresh.load_state_dict(case.model.state_dict())
        for bridge, source in zip(bridges(fresh), bridges(posterior), strict=True):
            bridge.noise = source.noise
        output = fresh.eval()(X)
        assert_close((prediction.draw_means[k], prediction.draw_variances[k]), (output.mean, output.variance))


def test_a_stock_gp_on_many_rows_is_solved_exactly():
    x, y = toy(1000, dtype=torch.float64)
    model = Exact(x, y, ScaleKernel(MaternKernel())).double()
    model.likelihood.noise = 1e-3
    mean, covariance = dense_posterior(model.covar_module, 0, x, y, model.likelihood.noise, X)
    prediction = predict(model, X)
    assert_close((prediction.mean, prediction.variance), (mean, covariance.diagonal()))
    assert prediction.draw_means.shape == (1, 5)
    assert not prediction.draw_variance.any()


def test_the_mixture(model):
    p, y = predict(model, X, num_draws=6), torch.randn(5).double()
    noise = model.likelihood.noise.item()
    components = torch.distributions.Normal(p.draw_means.T, (p.draw_variances.T + noise).sqrt())
    mixture = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(torch.ones(6).double()), components)
    assert_close((p.mean, p.observed_variance, p.stddev**2), (mixture.mean, mixture.variance, mixture.variance - noise))
    assert_close(p.draw_variance, p.draw_means.var(0, correction=0))
    assert_close(p.conditional_variance + p.draw_variance, p.variance)
    assert_close(p.log_prob(y), mixture.log_prob(y))
    for end, level in zip(p.interval(0.9), (0.05, 0.95), strict=True):
        assert_close(mixture.cdf(end), torch.full_like(end, level))

    samples, (lower, upper) = p.sample(20_000), p.interval(0.8, observed=False)
    assert_mean_near(samples, p.mean)
    assert_mean_near((samples - p.mean) ** 2, p.variance)
    assert_mean_near(((lower < samples) & (samples < upper)).double(), 0.8)
    assert_close(freeze(model, num_draws=6)(X), (p.mean, p.variance))


def test_results_do_not_follow_the_model(model):
    frozen, prediction = freeze(model), predict(model, X)
    before = copy.deepcopy((prediction.mean, prediction.observed_variance))
    redraw(perturb(model))
    for later in (prediction, frozen.train().predict(X)):
        assert_close((later.mean, later.observed_variance), before, rtol=0, atol=0)


@single_draws
@pytest.mark.parametrize("name", ["exact, multitask", "stock lmc", "independent, batched"])
def test_several_outputs_are_joint_within_a_row(name):
    case = fitted(name)
    case.likelihood = perturb(likelihoods.MultitaskGaussianLikelihood(case.y.size(-1), rank=1)).double()
    frozen, y = freeze(case.model, case.likelihood, num_draws=1), case.y[:5].double()
    prediction, single = frozen.predict(X), frozen.posteriors[0].model
    marginals = [case.likelihood(single(row[None])) for row in X]
    assert_close(prediction.log_prob(y), torch.stack([m.log_prob(t[None]) for m, t in zip(marginals, y, strict=True)]))
    assert_close(prediction.observed_variance, torch.cat([m.variance for m in marginals]))
    centred = prediction.sample(20_000)[:, 0] - prediction.mean[0]
    assert_mean_near(centred[:, :, None] * centred[:, None, :], single(X[:1]).covariance_matrix)


@pytest.mark.parametrize("name", ["dklbn, classes", "stock lmc"])
def test_softmax_probabilities_against_sampling(name):
    case = fitted(name)
    size = 3 if name == "dklbn, classes" else 2
    likelihood = likelihoods.SoftmaxLikelihood(size, 4).double()
    likelihood.mixing_weights.data.mul_(5)
    p = predict(case.model, X[:size], likelihood, num_draws=3)  # as many rows as outputs: the stock class transposes
    assert_mean_near((p.sample(20_000) @ likelihood.mixing_weights.T).softmax(-1), p.probs, slack=2e-3)
    assert_close(p.log_prob(torch.arange(size)), p.probs.diagonal().log())
    assert p.draw_probs.shape == (3, size, 4)


@pytest.mark.parametrize(
    ("likelihood", "density"),
    [
        (likelihoods.BernoulliLikelihood(), lambda lik, f: stats.norm.cdf(f)),
        (
            likelihoods.StudentTLikelihood(),
            lambda lik, f: stats.t.pdf(1, lik.deg_free.item(), f, lik.noise.item() ** 0.5),
        ),
    ],
)
def test_other_likelihoods_against_quadrature(likelihood, density):
    p = predict(fitted("svgp, baker").model, X[:1], likelihood.double(), num_draws=2)
    expected = [
        integrate.quad(lambda f, m=m, v=v: density(likelihood, f) * stats.norm.pdf(f, m, v**0.5), -12, 12)[0]
        for m, v in zip(p.draw_means.flatten().tolist(), p.draw_variances.flatten().tolist(), strict=True)
    ]
    assert p.log_prob(torch.ones(1)).item() == pytest.approx(np.log(np.mean(expected)), abs=1e-6)
    if isinstance(likelihood, likelihoods.BernoulliLikelihood):
        assert_close(p.probs[0].tolist(), [1 - np.mean(expected), np.mean(expected)])
    else:
        nu = likelihood.deg_free
        assert_close(p.observed_variance, p.variance + likelihood.noise * nu / (nu - 2))


def test_known_noise():
    x, y = toy(5, dtype=torch.float64)
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(torch.rand(5) + 0.1, learn_additional_noise=True)
    model, noise = Exact(x, y, BaKerKernel(2), likelihood).double(), torch.rand(5).double()
    p = predict(model, X, noise=noise, batch_size=2)
    assert_close(p.observed_variance, p.variance + noise + likelihood.second_noise)
    with pytest.raises(ValueError, match="Pass noise="):  # as many rows as in training: GPyTorch would reuse that noise
        predict(model, X).log_prob(y)


def test_a_plain_network():
    network = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1)).double()
    p = predict(network, X, likelihoods.BernoulliLikelihood())
    assert network.training
    assert_close(p.mean, network.eval()(X)[:, 0])
    assert not p.variance.any()


def test_batches_of_models_and_of_inputs(model):
    x, y = torch.randn(3, 10, 2).double(), torch.randn(3, 10).double()
    batched = Exact(x, y, BaKerKernel(2, batch_shape=[3], posterior="point")).double()
    p = predict(batched, X, batch_size=2)
    assert_close(p.mean, batched.eval()(X).mean)
    assert p.log_prob(y[:, :5]).shape == p.interval()[0].shape == (3, 5)
    assert_close(predict(model, x, batch_size=4).mean, predict(model, x.view(30, 2)).mean.view(3, 10))


def test_a_model_with_two_inputs():
    class Hadamard(Exact):
        def forward(self, x, task):
            return gpytorch.distributions.MultivariateNormal(
                self.mean_module(x), self.covar_module(x).mul(self.tasks(task))
            )

    (x, y), tasks = toy(dtype=torch.float64), torch.randint(2, (40, 1))
    model = Hadamard((x, tasks), y, BaKerKernel(2, posterior="point"))
    model.tasks = gpytorch.kernels.IndexKernel(2)
    p, expected = predict(model.double(), (X, tasks[:5]), batch_size=2), model.eval()(X, tasks[:5])
    assert_close((p.mean, p.variance), (expected.mean, expected.variance))


def test_a_data_loader_and_inference_mode(model):
    with torch.inference_mode():
        loaded = predict(model, DataLoader(TensorDataset(X, torch.zeros(5)), batch_size=2))
    assert_close(loaded.draw_means, predict(model, X).draw_means)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X * torch.nan, {}, ValueError, "NaN or infinite"),
        (X[:, :1], {}, ValueError, "2 columns"),
        (X.float(), {}, TypeError, "dtype"),
        (X.numpy(), {}, TypeError, "torch.as_tensor"),
        (X, {"num_draws": 0}, ValueError, "num_draws"),
        (X, {"batch_size": 0}, ValueError, "batch_size"),
        (X, {"noise": -1.0}, ValueError, "negative"),
        (X, {"noise": torch.ones(5, 1)}, ValueError, r"shape \(5,\)"),
        (X, {"likelihood": "gaussian"}, TypeError, "likelihood"),
        (X, {"likelihood": likelihoods.MultitaskGaussianLikelihood(2)}, ValueError, "1 outputs"),
        (X, {"likelihood": likelihoods.SoftmaxLikelihood(3, 3)}, ValueError, "num_outputs=3"),
    ],
)
def test_bad_input(model, x, options, error, message):
    with unchanged(model), pytest.raises(error, match=message):
        predict(model, x, **options)


def test_bad_questions(model):
    sparse = SVGP(X, BaKerKernel(2)).double()
    latent, binary = predict(sparse, X), predict(sparse, X, likelihoods.BernoulliLikelihood())
    for question, message in [
        (lambda: latent.observed_variance, "needs a likelihood"),
        (lambda: latent.interval(), "observed=False"),
        (lambda: latent.interval(95, observed=False), "between 0 and 1"),
        (lambda: binary.log_prob(torch.tensor([-1.0, 0, 1, 1, 0])), "labels from 0 to 1"),
        (lambda: binary.log_prob(torch.full([5], 0.5)), "labels from 0 to 1"),
        (lambda: predict(model, X).probs, "no classes"),
        (lambda: predict(model, X).log_prob(torch.zeros(5, 1)), r"shape \(5,\)"),
        (lambda: predict(sparse, X[:, :1]), "2 columns"),
        (lambda: predict(torch.nn.BatchNorm1d(2, track_running_stats=False), X), "BatchNormExtractor"),
    ]:
        with pytest.raises(ValueError, match=message):
            question()


@pytest.mark.parametrize("noise", [1.0, 1e-2, 1e-6])
def test_a_narrow_likelihood_against_its_closed_form(noise):
    likelihood = likelihoods.LaplaceLikelihood().double().initialize(noise=noise)
    p, y = predict(SVGP(X, MaternKernel()).double(), X, likelihood), torch.tensor([0.1, -1.3, 2.7, 6.0, -20.0]).double()
    z, ratio = (y - p.mean) / p.stddev, p.stddev / likelihood.noise.sqrt()
    tails = torch.stack([sign * z * ratio + torch.special.log_ndtr(-sign * z - ratio) for sign in (1, -1)])
    assert_close(
        p.log_prob(y), tails.logsumexp(0) + ratio**2 / 2 - (2 * likelihood.noise.sqrt()).log(), atol=1e-3, rtol=0
    )


def test_functional_gradients_of_a_frozen_model(model):
    frozen, x = freeze(model, num_draws=2), X.clone().requires_grad_()
    assert_close(torch.func.grad(lambda x: frozen(x)[0].sum())(X), torch.autograd.grad(frozen(x)[0].sum(), x)[0])


def test_models_whose_predictions_would_be_wrong_are_refused():
    x, y = toy()
    noise = likelihoods.HeteroskedasticNoise(Exact(x, y, BaKerKernel(2)))
    for model, message in [
        (Exact(x, y, gpytorch.kernels.GridInterpolationKernel(MaternKernel(), 8, 2)), "grid_bounds"),
        (Exact(x, y, MaternKernel(), likelihoods._GaussianLikelihoodBase(noise)), "ExpectedBaKerKernel"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            predict(model, x)
