"""Observations under each kind of likelihood, against SciPy's quadrature and against samples."""

import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats
from torch import distributions
from torch.testing import assert_close
from torch.utils.data import DataLoader

from gpytorch_baker import Prediction, predict
from gpytorch_baker.likelihoods import (
    ObservationModel,
    SoftmaxLikelihood,
    observation_model,
    register_observation_model,
)
from gpytorch_baker.mlls import NetworkELBO
from gpytorch_baker.posteriors import Moments

from ..cases.extensions import GrowingNoise
from ..helpers import assert_mean_near, perturb

MEANS, STDDEVS = (1.5, 0.2), (0.4, 0.9)
LATENT = Moments(*(torch.tensor(part, dtype=torch.float64).view(2, 1, 1) for part in (MEANS, np.square(STDDEVS))))


class Own(likelihoods.Likelihood):
    def __init__(self, conditional):
        super().__init__()
        self.conditional = conditional

    def forward(self, f):
        return self.conditional(f)


class Logistic(likelihoods.BernoulliLikelihood):
    def forward(self, f, *args, **kwargs):
        return distributions.Bernoulli(logits=f)


def softplus(f):
    return np.logaddexp(0, f)


S = float(softplus(0))  # where GPyTorch's positive parameters start
LIKELIHOODS = {  # each with SciPy's distribution of y given f, and a possible y
    "gaussian": (likelihoods.GaussianLikelihood, lambda f: stats.norm(f, (S + 1e-4) ** 0.5), 0.3),
    "student": (likelihoods.StudentTLikelihood, lambda f: stats.t(7, f, S**0.5), 0.3),
    "laplace": (likelihoods.LaplaceLikelihood, lambda f: stats.laplace(f, S**0.5), 0.3),
    "beta": (
        likelihoods.BetaLikelihood,
        lambda f: stats.beta(*(special.expit(sign * f) * softplus(1) + 1 for sign in (1, -1))),
        0.3,
    ),
    "probit": (likelihoods.BernoulliLikelihood, lambda f: stats.bernoulli(special.ndtr(f)), 1),
    "logistic": (Logistic, lambda f: stats.bernoulli(special.expit(f)), 0),
    "poisson": (lambda: Own(lambda f: distributions.Poisson(f.exp())), lambda f: stats.poisson(np.exp(f)), 2),
    "negative binomial": (
        lambda: Own(lambda f: distributions.NegativeBinomial(3, logits=f)),
        lambda f: stats.nbinom(3, special.expit(-f)),
        2,
    ),
    "binomial": (
        lambda: Own(lambda f: distributions.Binomial(9, logits=f)),
        lambda f: stats.binom(9, special.expit(f)),
        2,
    ),
    "lognormal": (
        lambda: Own(lambda f: distributions.LogNormal(f, 0.5)),
        lambda f: stats.lognorm(0.5, 0, np.exp(f)),
        2,
    ),
    "gamma": (lambda: Own(lambda f: distributions.Gamma(2.0, (-f).exp())), lambda f: stats.gamma(2, 0, np.exp(f)), 2),
}
each_likelihood = pytest.mark.parametrize("name", LIKELIHOODS)


def expectation(function):
    """Over the latent mixture, by Simpson's rule on a fine grid."""
    f = np.linspace(-7, 8, 30_001)
    return integrate.simpson(
        function(f) * np.mean([stats.norm.pdf(f, *pair) for pair in zip(MEANS, STDDEVS, strict=True)], 0), x=f
    )


def prediction_of(name):
    return Prediction(observation_model(LIKELIHOODS[name][0]().double().requires_grad_(False), LATENT))


@each_likelihood
def test_moments_and_densities(name):
    make, given_f, y = LIKELIHOODS[name]
    p, target = prediction_of(name), torch.tensor([float(y)], dtype=torch.float64)
    mean = expectation(lambda f: given_f(f).mean())
    variance = expectation(lambda f: given_f(f).var() + (given_f(f).mean() - mean) ** 2)
    assert (p.observed_mean.item(), p.observed_variance.item()) == pytest.approx((mean, variance), rel=1e-5)

    def log_density(f):
        return given_f(f).logpmf(y) if hasattr(given_f(f).dist, "pmf") else given_f(f).logpdf(y)

    assert p.log_prob(target).item() == pytest.approx(np.log(expectation(lambda f: np.exp(log_density(f)))), abs=1e-5)
    expected_log_prob = observation_model(make().double(), LATENT).expected_log_prob(target).mean().item()
    assert expected_log_prob == pytest.approx(
        expectation(log_density), abs=0.02 if name == "laplace" else 1e-5
    )  # a kink


@each_likelihood
def test_quantiles(name):
    """The grid's cells add a twelfth of their squared width, 1.5e-4, to the latent variance."""
    given_f, p, levels = LIKELIHOODS[name][1], prediction_of(name), [0.025, 0.5, 0.975]
    found = p.quantile(levels)
    for level, y in zip(levels, found.flatten().tolist(), strict=True):
        at, before = (expectation(lambda f, end=end: given_f(f).cdf(end)) for end in (y, y - 1))
        if hasattr(given_f(0.0).dist, "pmf"):
            assert y == round(y) and before < level <= at
        else:
            assert at == pytest.approx(level, abs=1e-4)
    assert_close(p.interval(0.95), (found[0], found[2]))


@each_likelihood
def test_samples_of_observations(name):
    p = prediction_of(name)
    samples = p.sample(20_000, observed=True)
    assert samples.shape == (20_000, 1)
    assert_mean_near(samples, p.observed_mean)
    assert_mean_near((samples - p.observed_mean).square(), p.observed_variance)


@settings(max_examples=10)
@given(st.sampled_from([(), (2,)]), st.integers(0, 3), st.integers(1, 3), st.sampled_from([0.0, 1e-3, 1e3]))
def test_quantiles_for_any_shape_and_scale(batch_shape, num_rows, num_draws, stddev):
    """A Gaussian likelihood, through the quadrature, has the closed form's quantiles to half a cell of the grid."""
    mean = 50 + stddev * torch.randn(num_draws, *batch_shape, num_rows, 1, dtype=torch.float64)
    latent, likelihood = Moments(mean, torch.full_like(mean, stddev**2)), likelihoods.GaussianLikelihood().double()
    expected = observation_model(likelihood, latent).quantile(0.9)
    assert_close(ObservationModel(likelihood, latent).quantile(0.9), expected, rtol=0, atol=0.04 * stddev + 1e-6)


@pytest.mark.skipif(not hasattr(likelihoods, "PoissonLikelihood"), reason="GPyTorch has it from 1.15 on.")
def test_large_counts_of_a_network():
    network, x = torch.nn.Identity(), torch.tensor([[-30.0], [3.0], [5000.0]])
    p = predict(network, x, likelihoods.PoissonLikelihood())
    assert_close(p.observed_mean, torch.nn.functional.softplus(x[:, 0]))
    assert p.quantile(0.9).tolist() == stats.poisson(softplus(x[:, 0].double().numpy())).ppf(0.9).tolist()


def test_a_likelihood_that_reads_the_inputs():
    class Exposure(likelihoods.Likelihood):
        def forward(self, f, x):
            return distributions.Poisson(x[..., 1] * f.exp())

    network, x = torch.nn.Linear(2, 1), torch.rand(5, 2) + 0.5
    for inputs in (x, DataLoader(x, batch_size=2)):
        assert_close(predict(network, inputs, Exposure()).observed_mean, x[:, 1] * network(x)[:, 0].exp())
        likelihood = GrowingNoise()
        assert_close(predict(network, inputs, likelihood).observed_variance, likelihood.noise * (0.1 + x[:, 0] ** 2))


def test_a_multitask_likelihoods_own_noise():
    class Doubled(likelihoods.MultitaskGaussianLikelihood):
        def _shaped_noise_covar(self, *args, **kwargs):
            return 2 * super()._shaped_noise_covar(*args, **kwargs)

    own, stock = perturb(Doubled(2, rank=1)), likelihoods.MultitaskGaussianLikelihood(2, rank=1)
    stock.load_state_dict(own.state_dict())
    network, x = torch.nn.Linear(2, 2), torch.randn(3, 2)
    p = predict(network, x, own)
    assert_close(p.observed_variance, 2 * predict(network, x, stock).observed_variance)
    noise = p.sample(20_000, observed=True)[:, 0] - p.mean[0]
    expected = 2 * (stock.task_noise_covar + stock.noise * torch.eye(2)).detach()
    assert_mean_near(noise[:, :, None] * noise[:, None, :], expected)


def test_classes_of_a_users_likelihood_and_samples_of_labels():
    ordinal = Own(lambda f: distributions.Categorical(logits=f.unsqueeze(-1) * torch.arange(3)))
    p = Prediction(observation_model(ordinal, LATENT))
    expected = [expectation(lambda f, c=c: special.softmax(f[:, None] * np.arange(3), 1)[:, c]) for c in range(3)]
    assert p.probs[0].tolist() == pytest.approx(expected, abs=1e-6)
    assert p.observed_mean.item() == pytest.approx(np.dot(expected, range(3)), abs=1e-6)
    assert p.quantile(expected[0] + 0.01).item() == 1
    p = predict(torch.nn.Linear(2, 3), torch.randn(2, 2), SoftmaxLikelihood(3, 3))
    assert_mean_near(torch.nn.functional.one_hot(p.sample(20_000, observed=True)).float(), p.probs)


def test_a_registered_model_serves_prediction_and_the_network_objective():
    class Base(likelihoods.Likelihood):
        def forward(self, f):
            raise AssertionError("The closed forms should have been used.")

    class Derived(Base):
        pass

    @register_observation_model(Base)
    class Closed(ObservationModel):
        def log_likelihood(self, f, y):
            return -(f.squeeze(-1) - y).abs()

        def moments(self):
            return 2 * self.latent.mean, self.latent.variance

    network, x = torch.nn.Linear(2, 1), torch.randn(4, 2)
    assert_close(predict(network, x, Derived()).observed_mean, 2 * network(x)[:, 0])
    assert_close(NetworkELBO(Derived(), network, 4)(network(x), x[:, 0]), -(network(x)[:, 0] - x[:, 0]).abs().mean())


def test_questions_without_an_answer():
    x = torch.randn(3, 2)
    classes, angles = (
        predict(torch.nn.Identity(), x, SoftmaxLikelihood(2, 2)),
        Own(lambda f: distributions.VonMises(f, 1)),
    )
    pairs = Own(lambda f: distributions.Independent(distributions.Normal(f, 1), 1))
    for question, message in [
        (lambda: classes.observed_mean, "Use probs"),
        (lambda: classes.quantile(0.5), "Use probs"),
        (lambda: prediction_of("poisson").probs, "no classes"),
        (lambda: prediction_of("poisson").quantile(1.0), "between 0 and 1"),
        (lambda: predict(torch.nn.Identity(), x).sample(observed=True), "needs a likelihood"),
        (lambda: predict(torch.nn.Identity(), x, pairs).observed_mean, "several latent values"),
        (lambda: predict(torch.nn.Linear(2, 1), x, angles).interval(), "cdf method"),
    ]:
        with pytest.raises(ValueError, match=message):
            question()
