"""The default regressor on data whose noise, amplitude or scale differs from place to place."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.testing import assert_close

from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.models import NearestNeighborGP

pytestmark = pytest.mark.filterwarnings("error::gpytorch_baker.settings.BaKerWarning")


def growing_noise(n, seed=0):
    """The deviation rises from 0.03 to 0.6."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, (n, 1))
    stddev = 0.03 * 20 ** x[:, 0]
    return x, np.sin(6 * x[:, 0]) + stddev * rng.normal(size=n), stddev


@pytest.mark.slow
@pytest.mark.parametrize(("n", "route"), [(300, "dense"), (700, "dense"), (3500, "neighbors")])
def test_the_noise_follows_the_inputs(n, route):
    estimator = BaKerGPRegressor(kl_weight=1, max_steps=100, random_state=0).fit(*growing_noise(n)[:2])
    x, y, stddev = growing_noise(600, seed=1)
    mean, found = estimator.predict(x, return_std=True)
    # One noise for all rows would be off by 1.1, and a log deviation of 4 parameters has a standard error of 0.08.
    assert estimator.route_ == route and np.mean(np.log(found / stddev) ** 2) ** 0.5 < 0.3
    for half in (x[:, 0] < 0.5, x[:, 0] > 0.5):
        assert np.mean(abs(y - mean)[half] < 1.96 * found[half]) > 0.87
    restored = pickle.loads(pickle.dumps(estimator))
    assert_array_equal(restored.predict(x[:5], return_std=True), estimator.predict(x[:5], return_std=True))
    assert_allclose(estimator.predict(x[7:8]), mean[7], rtol=1e-9)


def test_with_all_rows_as_neighbours_the_route_gives_scikit_learns_gp():
    x, y, _ = growing_noise(50)
    estimator = BaKerGPRegressor(RBFKernel(), mean=ZeroMean(), route="neighbors", max_steps=20, random_state=0)
    weight = np.resize([0.5, 1.5], 50)
    kernel = estimator.fit(x, y, weight).model_.covar_module
    x_unit = np.cov(x[:, 0], aweights=weight, ddof=0) ** 0.5
    theirs = (kernel.outputscale.item() * estimator.y_scale_**2) * RBF(kernel.base_kernel.lengthscale.item() * x_unit)
    oracle = GaussianProcessRegressor(theirs, alpha=estimator.noise_ / weight, optimizer=None)
    new = np.linspace(-1, 2, 9)[:, None]
    expected = estimator.y_center_ + oracle.fit(x, y - estimator.y_center_).predict(new)
    assert_allclose(estimator.predict(new), expected, atol=1e-6)


def test_leaving_one_row_out_has_its_closed_form():
    x, y, kernel = torch.randn(12, 2).double(), torch.randn(12).double(), RBFKernel().double()
    model = NearestNeighborGP(x, y, GaussianLikelihood().double(), kernel, mean=ZeroMean(), num_neighbors=12).eval()
    inverse = (kernel(x).to_dense() + model.likelihood.noise * torch.eye(12)).inverse()
    rows = torch.tensor([7, 0, 3])
    error, variance, noise = (part[:, 0] for part in model.build_posterior().leave_one_out(rows))
    assert_close(error, (inverse @ y / inverse.diagonal())[rows])  # Rasmussen and Williams, Eq. 5.12
    assert_close(variance + noise, 1 / inverse.diagonal()[rows])


@pytest.mark.slow
@pytest.mark.parametrize("n", [3000, 3001])
def test_a_short_cycle_in_a_long_series_is_found(n):
    rng = np.random.default_rng(1)
    day = rng.permutation(3500).astype(float)
    y = np.sin(2 * np.pi * day / 14) + np.cos(day / 50) + 0.1 * rng.normal(size=3500)
    estimator = BaKerGPRegressor(random_state=0).fit(day[:n, None], y[:n])
    assert np.std(estimator.predict(day[n:, None]) - y[n:]) < 0.14  # taken for noise, it would leave 0.71


@pytest.mark.slow
def test_a_few_rows_without_noise_do_not_make_it_too_sure():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1100, 4))
    y = np.sin(3 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2
    lower, upper = BaKerGPRegressor(random_state=0).fit(x[:100], y[:100]).predict_interval(x[100:])
    assert np.mean((lower < y[100:]) & (y[100:] < upper)) > 0.85
