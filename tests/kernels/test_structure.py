"""The kernels of groups, outputs, the sphere and time, against closed forms and dense algebra."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import haversine_distances
from torch.testing import assert_close

from gpytorch_baker import fit, predict
from gpytorch_baker._utils.calendar import month_and_day
from gpytorch_baker.kernels import (
    CalendarKernel,
    CycleKernel,
    DampedSlopeKernel,
    GroupKernel,
    JumpKernel,
    LogTrendKernel,
    OutputKernel,
    RandomWalkKernel,
    SphereKernel,
)
from gpytorch_baker.kernels.random_features import RandomFeatures
from gpytorch_baker.kernels.terms import TILE_ROWS, covariance_of_terms, terms_of, tiled_covariance
from gpytorch_baker.models import NearestNeighborGP

from ..helpers import Exact, assert_mean_near, perturb

TIMES = torch.tensor([[-3.0], [0.5], [1.0], [4.0], [9.0]], dtype=torch.float64)
OF_TIME = {
    "walk": lambda: RandomWalkKernel(1.0, 2.0),
    "slope": lambda: DampedSlopeKernel(1.0).initialize(lengthscale=3.0),
    "log": lambda: LogTrendKernel(0.0, 2.0),
    "jumps": lambda: JumpKernel().set_jumps([0.7, 5.0], 0.0),
    "smooth cycle": lambda: CycleKernel(7.0),
    "sharp cycle": lambda: CycleKernel(7.0, 0.2),
    "calendar": lambda: CalendarKernel("month", unit=86_400),
}


def subjects(count, size):
    x = torch.stack([torch.rand(count * size), torch.arange(count * size) % count], 1).double()
    return x, torch.randn(count).double()[x[:, 1].long()] + x[:, 0] + 0.1 * torch.randn(len(x))


def grouped_kernel():
    curve = GroupKernel(active_dims=[1]) * MaternKernel(1.5, active_dims=[0])
    return ScaleKernel(MaternKernel(active_dims=[0])) + ScaleKernel(GroupKernel(active_dims=[1])) + ScaleKernel(curve)


@pytest.mark.parametrize("name", OF_TIME)
def test_the_diagonal_the_terms_and_the_features_of_a_time_kernel_agree_with_its_matrix(name):
    kernel = OF_TIME[name]().double().requires_grad_(False)
    matrix = kernel(TIMES).to_dense()
    assert torch.linalg.eigvalsh(matrix).min() > -1e-9
    assert_close(kernel(TIMES, diag=True), matrix.diagonal())
    assert_close(covariance_of_terms(terms_of(kernel, TIMES)), matrix)
    features = torch.stack([RandomFeatures(kernel, seed).called(TIMES) for seed in range(30)])
    assert_mean_near(features @ features.mT, matrix, slack=0.01)


def test_a_damped_slope_is_the_integral_of_an_exponential_kernel():
    step, kernel = 0.005, DampedSlopeKernel().double().initialize(lengthscale=2.0)
    t = step * (torch.arange(1000).double() + 0.5)
    integral = (-(t - t[:, None]).abs() / 2).exp().cumsum(0).cumsum(1) * (step / 2) ** 2
    assert_close(kernel((t + step / 2)[99::100]).to_dense(), integral[99::100, 99::100], atol=1e-4, rtol=0)


@pytest.mark.parametrize("smoothness", [2.0, 0.2])
def test_a_cycle_has_no_mean(smoothness):
    t = 7 * (torch.arange(4000).double().unsqueeze(-1) + 0.5) / 4000
    assert CycleKernel(7.0, smoothness)(t, t.new_zeros(1, 1)).to_dense().mean().abs() < 1e-4


def test_the_wait_for_the_next_jump_is_exponential():
    kernel, waits = JumpKernel(end=10.0).set_jumps([3.0], rate=0.5), []
    for seed in range(400):
        kernel.redraw(seed)
        waits.append(kernel.times[-1] - 10)
    assert_mean_near(torch.stack(waits), 2.0)


@given(st.integers(-(10**10), 10**10))
def test_the_calendar_is_numpys(seconds):
    month, day = month_and_day(torch.tensor(seconds, dtype=torch.float64))
    date = np.datetime64(seconds, "s").astype("datetime64[D]")
    assert (month, day) == (date.astype("datetime64[M]").astype(int), (date - date.astype("datetime64[M]")).astype(int))


def test_a_date_of_the_year_holds_through_leap_years():
    dates = pd.to_datetime(["2023-12-25", "2024-12-25", "2024-12-24"]).as_unit("s").astype("int64")
    t = torch.tensor(dates.to_numpy(float)).unsqueeze(-1)
    assert CalendarKernel("year")(t).to_dense()[0].tolist() == [1, 1, 0]


def test_distances_on_the_sphere_are_chords_of_the_great_circle():
    places = torch.tensor([[179.0, 10], [-179, 10], [181, 10], [0, 90], [120, 90], [20, -89]]).double()
    chords = 2 * np.sin(haversine_distances(places.flip(1).deg2rad()) / 2)
    kernel = SphereKernel(MaternKernel(0.5).initialize(lengthscale=1.0)).double()
    assert_close(kernel(places).to_dense(), torch.from_numpy(np.exp(-chords)), atol=1e-6, rtol=0)


def test_an_output_kernel_times_another_is_their_kronecker_product():
    outputs, inputs = OutputKernel(3, active_dims=[1]).double(), MaternKernel(active_dims=[0]).double()
    perturb(outputs)
    x = torch.cartesian_prod(t := torch.rand(4).double(), torch.arange(3.0).double())
    expected = torch.kron(inputs(t[:, None]).to_dense(), outputs.root @ outputs.root.mT)
    assert_close((inputs * outputs)(x).to_dense(), expected)
    assert_close(covariance_of_terms(terms_of(inputs * outputs, x)), expected)
    with pytest.raises(ValueError, match="numbered from 0 to 2"):
        outputs(x + 1).to_dense()


@pytest.mark.parametrize("count", [TILE_ROWS, TILE_ROWS + 1, 2 * TILE_ROWS + 30])
def test_a_covariance_that_is_built_in_tiles_is_the_kernels(count):
    x = torch.stack([torch.rand(count), torch.arange(count) % 7], 1).double()
    kernel = (grouped_kernel() + RandomWalkKernel(active_dims=[0])).double()
    terms = terms_of(kernel, x)
    assert all(term.is_pairwise for term in terms)  # or there would be no tiles
    assert_close(tiled_covariance(terms), kernel(x).to_dense())


def test_the_neighbours_of_a_row_include_its_group():
    """Among 200 groups, the 32 rows that are nearest in time seldom have one of a row's own."""
    (x, y), kernel, likelihood = subjects(200, 5), grouped_kernel().double(), GaussianLikelihood().double()
    likelihood.noise, new = 0.01, torch.tensor([[0.5, 3], [0.2, 150], [0.5, 999]]).double()
    near, exact = (
        predict(NearestNeighborGP(x, y, likelihood, kernel, num_neighbors=16, max_exact_rows=size), new)
        for size in (0, len(x))
    )
    assert_close(near.mean[:2], exact.mean[:2], atol=0.05, rtol=0)
    assert_close(near.stddev, exact.stddev, atol=0, rtol=0.1)


def test_fit_learns_the_variance_of_the_groups_in_a_stock_model():
    x, y = subjects(150, 4)
    model = fit(Exact(x, y, grouped_kernel(), GaussianLikelihood()).double(), num_steps=80)
    new = predict(model, torch.tensor([[0.5, -7.0]]).double())
    assert new.variance.item() == pytest.approx(1, abs=4 * math.sqrt(2 / 150))
    assert model.likelihood.noise.item() < 0.03
