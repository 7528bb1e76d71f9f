"""The regressor's likelihoods, and the classifier's, against SciPy and against sums over a grid."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, LaplaceLikelihood
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.kernels.monotone import MonotoneInputKernel
from gpytorch_baker.likelihoods import observation_model
from gpytorch_baker.likelihoods.multinomial_probit import MultinomialProbitLikelihood
from gpytorch_baker.likelihoods.named import NegativeBinomial, Poisson, StudentT
from gpytorch_baker.likelihoods.propagation import Sites, evidence_of, propagate
from gpytorch_baker.posteriors import Moments

from ..helpers import perturb, unchanged
from .common import quick

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TRUTHS = {  # the distribution of a target whose latent value is f
    "poisson": lambda f: stats.poisson(np.exp(f)),
    "negative_binomial": lambda f: stats.nbinom(3, 3 / (3 + np.exp(f))),
    "lognormal": lambda f: stats.lognorm(0.5, scale=np.exp(f)),
    "student_t": lambda f: stats.t(3, 100 + 10 * f, 2),
}


def data(name, n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    truth = TRUTHS[name](1 + 1.5 * np.sin(x[:, 0]))
    return x, truth.rvs(random_state=rng), truth


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route"),
    [*((name, "dense") for name in TRUTHS), ("negative_binomial", "neighbors"), ("poisson", "variational")],
)
def test_a_likelihood_recovers_its_own_data(name, route):
    (x, y, _), (new_x, new_y, truth) = data(name, 200), data(name, 400, seed=1)
    estimator = quick(BaKerGPRegressor, 45, likelihood=name, route=route, kl_weight=1.0).fit(x, y)
    best = truth.logpmf(new_y) if hasattr(truth.dist, "logpmf") else truth.logpdf(new_y)
    found = estimator.predict_distribution(new_x).log_prob(torch.tensor(new_y).double())
    assert best.mean() - found.mean() < 0.1  # about 40 fitted quantities, at half a nat each, over 200 rows

    (mean, std), samples = estimator.predict(new_x[:3], return_std=True), estimator.sample_y(new_x[:3], 4000)
    assert (abs(samples.mean(1) - mean) < 4.5 * std / 4000**0.5).all()
    quantiles = estimator.predict_quantiles(new_x[:3], [0.1, 0.9])[..., None]
    margin = 4.5 * 0.3 / 4000**0.5
    assert ((samples[:, None] < quantiles).mean(-1) < np.array([0.1, 0.9]) + margin).all()
    assert ((samples[:, None] <= quantiles).mean(-1) > np.array([0.1, 0.9]) - margin).all()
    lower, upper = estimator.predict_interval(new_x[:3], observed=False)
    assert ((lower < mean) & (mean < upper)).all()
    for values in (samples, estimator.predict_interval(new_x[:50], 0.999)[0]) if name != "student_t" else ():
        assert (values > 0).all() if name == "lognormal" else ((values >= 0) & (values == values.round())).all()


def test_student_t_ignores_wild_targets():
    x, y, truth = data("student_t", 120)
    y[::15] += 1e4
    mean = quick(BaKerGPRegressor, 45, likelihood="student_t", kl_weight=1.0).fit(x, y).predict(x)
    assert abs(mean - truth.mean()).mean() < 2


@pytest.mark.parametrize("route", ["dense", "neighbors"])
def test_the_users_likelihood_is_trained_as_a_copy(route):
    """Laplace's has no curvature, so that plain expectation propagation overshoots."""
    (x, y, truth), likelihood = data("student_t", 120), LaplaceLikelihood()
    with unchanged(likelihood):
        estimator = quick(BaKerGPRegressor, 30, likelihood=likelihood, route=route, kl_weight=1.0).fit(x, y)
    assert estimator.likelihood_.noise < likelihood.noise and abs(estimator.predict(x) - truth.mean()).mean() < 2


@pytest.mark.parametrize(
    ("likelihood", "y", "options", "message"),
    [
        ("poisson", [1, -1, 2], {}, "outside that support, such as -1"),
        ("negative_binomial", [1, 0.5, 2], {}, "outside that support, such as 0.5"),
        ("lognormal", [1, 0, 2], {}, "positive targets"),
        ("poisson", [[1, 1]] * 3, {}, "MultiOutputRegressor"),
        ("student_t", [1, 0, 2], {"noise": 1.0}, "noise= is for"),
        ("gaussian", ["1", "(3)", "2"], {}, "y must hold numbers"),
        ("gaussian", np.arange(3).astype("timedelta64[s]"), {}, "dates or durations"),
        ("gamma", [1, 3, 2], {}, "Unknown likelihood"),
        (FixedNoiseGaussianLikelihood(torch.ones(3)), [1, 3, 2], {}, "cannot be an estimator's likelihood"),
    ],
)
def test_what_a_likelihood_cannot_take_is_refused(likelihood, y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BaKerGPRegressor(likelihood=likelihood).fit([[0], [1], [2]], y, **options)


def conditional(likelihood, f):
    if isinstance(likelihood, StudentT):
        return stats.t(likelihood.deg_free.item(), f, likelihood.noise.item() ** 0.5)
    if isinstance(likelihood, NegativeBinomial):
        size = 1 / likelihood.dispersion.item()
        return stats.nbinom(size, size / (size + np.exp(f)))
    return stats.poisson(np.exp(f))


LIKELIHOODS = st.sampled_from([Poisson(), NegativeBinomial(), StudentT(1e-6)]).map(lambda each: each.double())


@given(LIKELIHOODS, st.floats(-2, 4), st.floats(0.01, 1.5))
def test_the_moments_are_those_of_the_mixture(likelihood, mean, variance):
    z = np.linspace(-12, 12, 2001)
    each, weights = conditional(likelihood, mean + variance**0.5 * z), stats.norm.pdf(z) * (z[1] - z[0])
    expected = weights @ each.mean()
    latent = Moments(*(torch.full((1, 1, 1), value, dtype=torch.float64) for value in (mean, variance)))
    found = [part.item() for part in observation_model(likelihood, latent).moments()]
    assert_allclose(found, [expected, weights @ (each.var() + (each.mean() - expected) ** 2)], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("likelihood", [Poisson().double(), NegativeBinomial().double()], ids=["poisson", "binomial"])
@pytest.mark.parametrize("y", [(0, 3), (400, 350)], ids=str)
def test_propagation_finds_the_evidence_of_two_counts(likelihood, y):
    covariance, f = np.array([[4, 3.5], [3.5, 4]]), np.linspace(-9, 9, 1201)
    prior = stats.multivariate_normal([1, 1], covariance).pdf(np.dstack(np.meshgrid(f, f)))
    exact = conditional(likelihood, f).pmf(y[0]) @ prior @ conditional(likelihood, f).pmf(y[1]) * (f[1] - f[0]) ** 2
    ones = torch.ones(1, 2, dtype=torch.float64)
    sites, evidence = Sites(ones, ones), evidence_of(likelihood, torch.tensor(y).double())
    for _ in range(40):
        value, better = propagate(torch.tensor(covariance), ones, evidence, ones[0], sites)
        sites = Sites(*map(torch.lerp, sites, better, [0.6] * 2))
    assert value.item() == pytest.approx(np.log(exact), abs=0.02)


@pytest.mark.parametrize("route", ["dense", "neighbors"])
@pytest.mark.parametrize("copies", [100, 10_000])
def test_rows_that_repeat_often_give_their_frequencies(route, copies):
    x, shares = np.arange(3.0)[:, None], np.array([[0.7, 0.2, 0.1], [0.3, 0.4, 0.3], [0.1, 0.2, 0.7]])
    arguments, options = (x.repeat(3, 0), [0, 1, 2] * 3, copies * shares.ravel()), {"route": route, "kl_weight": 1.0}
    assert_allclose(quick(BaKerGPClassifier, 20, **options).fit(*arguments).predict_proba(x), shares, atol=0.03)
    counts = quick(BaKerGPRegressor, 20, likelihood="poisson", **options).fit(*arguments)
    assert_allclose(counts.predict(x), shares @ [0, 1, 2], atol=0.05)


@given(st.integers(2, 6))
def test_the_multinomial_probit_is_the_chance_of_being_largest(num_classes):
    mean, variance = torch.randn(1, 1, num_classes).double(), 3 * torch.rand(1, 1, num_classes).double()
    probs = observation_model(MultinomialProbitLikelihood(), Moments(mean, variance)).log_probs().exp().flatten()
    winners = (mean[0] + (1 + variance[0]).sqrt() * torch.randn(40_000, num_classes)).argmax(1)
    assert_allclose(probs, winners.bincount(minlength=num_classes) / 40_000, atol=4.5 * 0.5 / 40_000**0.5)


@given(st.integers(2, 40), st.floats(0, 3))
def test_an_input_map_rises_and_keeps_the_deviation(n, skew):
    x = (skew * torch.randn(n, 2).double()).exp() + torch.randn(n, 2)
    kernel = perturb(MonotoneInputKernel(RBFKernel(), x := x / x.std(0)).double(), 1.0)
    assert (kernel.map(torch.linspace(-9, 9, 200).double().unsqueeze(-1)).diff(dim=0) > 0).all()
    assert_allclose(kernel.map(x).std(0).detach(), 1)


def test_an_input_map_does_not_magnify_rounding():
    x = torch.tensor([0, 1e-15, 1, 2]).double().repeat(9).unsqueeze(-1)
    kernel = MonotoneInputKernel(RBFKernel(), x).double()
    assert (kernel.map(x - 1e-7) - kernel.map(x)).abs().max() < 1e-4


@pytest.mark.parametrize("route", ["dense", "neighbors"])
def test_a_classifier_finds_the_one_skewed_column_that_matters(route):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(700, 6))
    x, y = np.exp(2 * z), np.digitize(z[:, 0], [-0.6, 0.2])
    estimator = quick(BaKerGPClassifier, 40, route=route, kl_weight=1.0).fit(x[:200], y[:200])
    assert estimator.score(x[200:], y[200:]) > 0.9 and estimator.feature_importances_[0] > 0.9
