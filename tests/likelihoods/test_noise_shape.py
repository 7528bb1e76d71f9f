"""The learned shape of the noise, damped counts and reweighted classes, against SciPy and quadrature."""

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from torch.testing import assert_close

from gpytorch_baker import Prediction
from gpytorch_baker.likelihoods import NegativeBinomial, NoiseShape, ShapedNoise, observation_model
from gpytorch_baker.likelihoods.named import DampedCounts
from gpytorch_baker.likelihoods.transformed import Reweighted
from gpytorch_baker.linalg.dense import Conditional
from gpytorch_baker.posteriors import Moments

from ..helpers import assert_mean_near


def shape_of(errors):
    errors = torch.as_tensor(errors).view(len(errors), -1)
    return NoiseShape.of(errors, torch.full_like(errors, 0.2), torch.full_like(errors, 0.8))


def shaped(shape, variance=0.2, noise=0.8, count=1):
    variance, noise = (torch.full((1, count, len(shape.weights)), v, dtype=torch.float64) for v in (variance, noise))
    return Prediction(ShapedNoise(shape, Moments(shape.shift(variance, noise), variance), noise))


@pytest.mark.parametrize(
    "law", [stats.gamma(2), stats.t(3), stats.dgamma(12, scale=0.1)], ids=["skewed", "heavy", "two"]
)
def test_it_comes_close_to_the_true_density_and_keeps_the_mean(law):
    errors, new = law.rvs((2, 3000), random_state=0)
    prediction = shaped(shape_of(errors), count=3000)
    loss = np.mean(law.logpdf(new) - prediction.log_prob(torch.tensor(new)).numpy())
    assert loss < 0.04 < np.mean(law.logpdf(new) - stats.norm(errors.mean(), errors.std()).logpdf(new))
    assert prediction.observed_mean[0].item() == pytest.approx(errors.mean())


@given(st.integers(0, 99), st.sampled_from([2, 30, 1000]))
def test_normal_errors_stay_normal(seed, count):
    assert shape_of(stats.norm.rvs(size=count, random_state=seed)).is_centred


def test_density_moments_quantiles_and_samples_agree():
    shape = shape_of(np.c_[stats.expon.rvs(size=500, random_state=0), stats.t(3).rvs(500, random_state=0)])
    first = NoiseShape(*(part[:1] for part in shape))
    y = torch.linspace(-40, 40, 16001, dtype=torch.float64)
    mass, one = shaped(first, count=len(y)).log_prob(y).exp() * (y[1] - y[0]), shaped(first)
    assert_allclose(
        [mass.sum(), mass @ y, mass @ (y - mass @ y) ** 2], [1, *one.observed_mean, *one.observed_variance], 1e-5
    )
    assert mass[y <= one.quantile(0.9)].sum().item() == pytest.approx(0.9, abs=2e-3)
    both = shaped(shape)
    assert_mean_near((both.sample(20_000, observed=True) <= both.quantile(0.3)).double(), torch.full((1, 2), 0.3))


def test_a_noise_that_is_far_too_small_costs_little_and_far_rows_stay_gaussian():
    shape, y = shape_of(stats.norm.rvs(size=200, random_state=0)), torch.tensor([1.0])
    assert shaped(shape, 0.0, 1e-8).log_prob(y) > stats.norm.logpdf(1) - 8  # a Normal has -5e7
    bimodal = shape_of(stats.dgamma(12, scale=0.1).rvs(500, random_state=0))
    assert shaped(bimodal, 1e4).quantile(0.975).item() == pytest.approx(196, rel=0.01)


@given(st.floats(-5, 5), st.floats(0.01, 50), st.floats(-2, 6))
def test_the_moments_of_damped_counts_are_those_of_quadrature(mean, variance, bound):
    likelihood, as_row = NegativeBinomial().double(), lambda value: torch.full((1, 1, 1), value, dtype=torch.float64)
    counts = DampedCounts(likelihood, Moments(as_row(mean), as_row(variance)), as_row(bound)[0])
    z = torch.linspace(-12, 12, 48001, dtype=torch.float64)
    given_f, mass = counts.conditional((mean + variance**0.5 * z).view(-1, 1, 1)), (-z * z / 2).softmax(0)
    first = mass @ given_f.mean[:, 0]
    expected = torch.stack([first, mass @ (given_f.variance + (given_f.mean - first) ** 2)[:, 0]])
    assert_close(torch.stack(counts.moments()).flatten(), expected, rtol=1e-4, atol=0)
    assert first < 3 * np.exp(max(mean, bound))


def test_reweighted_classes_have_their_odds_multiplied():
    inner = observation_model(BernoulliLikelihood(), Moments(torch.randn(1, 5, 1), torch.rand(1, 5, 1)))
    before, after = Prediction(inner).probs, Prediction(Reweighted(inner, torch.tensor([0.2, 1.0]))).probs
    assert_close(after[:, 1] / after[:, 0], 5 * before[:, 1] / before[:, 0])


@given(st.integers(2, 700), st.sampled_from([(), (2,)]))
def test_leaving_one_out_equals_the_inverse(size, batch_shape):
    root, y = torch.randn(size, 5).double(), torch.randn(*batch_shape, size).double()
    covariance, rows = root @ root.T + torch.eye(size), torch.randperm(size)[: max(size - 3, 1)]
    inverse = torch.linalg.inv(covariance)
    error, variance = Conditional.given(covariance, y).left_out(rows)
    assert_close(
        [error, variance], [(y @ inverse / inverse.diag())[..., rows], (1 / inverse.diag()[rows]).expand_as(error)]
    )
