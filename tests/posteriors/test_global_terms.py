"""What a neighbour model solves from all rows, against the dense posterior; and what 0.3.0 lost beyond 3,000 rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels as stock
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpytorch_baker import freeze
from gpytorch_baker.estimators import BaKerGPRegressor
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.models import NearestNeighborGP

from ..helpers import dense_posterior, single_draws, toy

pytestmark = [single_draws, pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")]


def baker():
    return stock.ScaleKernel(BaKerKernel(2, num_pairs=4, posterior="point"))


def both_posteriors(kernel, x, y, new, **options):
    model = NearestNeighborGP(x, y, GaussianLikelihood(), kernel, mean=ZeroMean(), **options).double()
    frozen = freeze(model)
    with torch.no_grad():
        expected = dense_posterior(kernel, 0, x, y, model.likelihood.noise, new)
    assert_close(frozen.predict(new).variance, frozen.covariance(new).diagonal())
    return (frozen.predict(new).mean, frozen.covariance(new)), expected


@given(st.integers(5, 120), st.integers(1, 4))
def test_features_alone_are_exact_with_any_neighbours(n, count):
    x, y = toy(n, dtype=torch.float64)
    kernel = baker() + stock.LinearKernel() + stock.ConstantKernel()
    assert_close(*both_posteriors(kernel, x, y, 2 * torch.randn(6, 2).double(), num_neighbors=count))


@pytest.mark.parametrize("num_inducing", [0, 5, None])
def test_with_all_neighbours_the_split_changes_nothing(num_inducing):
    x, y = toy(30, dtype=torch.float64)
    kernel = baker() + stock.ScaleKernel(stock.MaternKernel(1.5)) + stock.LinearKernel() * stock.RBFKernel()
    found = both_posteriors(kernel, x, y, torch.randn(6, 2).double(), num_neighbors=30, num_inducing=num_inducing)
    assert_close(*found, rtol=1e-5, atol=1e-6)


def test_a_trend_is_known_far_from_the_rows():
    x = torch.rand(1000, 1).double() * 100
    y, new = 0.1 * x[:, 0] + torch.randn(1000), torch.tensor([[150.0], [300.0]]).double()
    (mean, covariance), (exact, joint) = both_posteriors(
        stock.LinearKernel() + stock.MaternKernel(0.5), x, y, new, num_neighbors=8
    )
    assert ((mean - exact).abs() < 0.1 * joint.diagonal().sqrt()).all()
    assert_close(covariance, joint, rtol=0.1, atol=0)


def test_equal_inputs_use_all_their_rows():
    x = (torch.arange(600) % 3).double().unsqueeze(-1)
    assert_close(*both_posteriors(stock.MaternKernel(), x, torch.randn(600).double(), x[:3] + 0.1, num_neighbors=3))


def test_a_forecast_from_neighbours_keeps_its_seasons():
    t = np.arange(3400)
    truth = 0.001 * t + 2 * np.cos(2 * np.pi * t / 365.25) + (t % 7 == 2)
    y, days = (
        truth + np.random.default_rng(1).normal(size=len(t)),
        pd.DataFrame({"day": pd.date_range("2001", periods=len(t))}),
    )
    model = BaKerGPRegressor(max_steps=40, random_state=0).fit(days[:3100], y[:3100])
    assert model.route_ == "neighbors"
    assert np.std(model.predict(days[3100:]) - truth[3100:]) < 0.25  # the yearly season alone has 1.4


def test_partial_fit_moves_to_neighbours_and_keeps_every_row(monkeypatch):
    monkeypatch.setattr("gpytorch_baker.models.field_gp.MAX_EXACT_ROWS", 60)
    x, y = (part.numpy() for part in toy(90, dtype=torch.float64))
    new, options = np.random.default_rng(0).normal(size=(9, 2)), {"max_steps": 5, "random_state": 0}
    moved, dense = (BaKerGPRegressor(stock.MaternKernel(), route=route, **options) for route in ("auto", "dense"))
    for rows, route in zip(np.split(np.arange(90), 3), ("dense", "dense", "neighbors"), strict=True):
        assert moved.partial_fit(x[rows], y[rows]).route_ == route
        dense.partial_fit(x[rows], y[rows])
    assert_close(moved.predict(new, return_std=True), dense.predict(new, return_std=True))  # it has 91 neighbours
