"""Seasons and trends of series that are made from known parts."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpytorch_baker.estimators import BaKerGPRegressor, BaKerNetRegressor
from gpytorch_baker.linalg.seasons import find_seasons

from .common import quick

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


@given(st.floats(4.5, 40), st.floats(-5, 5), st.sampled_from([1e-3, 1.0, 86_400.0]))
def test_a_period_is_found_under_a_trend_and_with_gaps(period, slope, unit):
    t = np.sort(np.random.default_rng(0).permutation(400)[:360]).astype(float)
    y = slope * t / 400 + np.sin(2 * np.pi * t / period) + 0.5 * np.cos(4 * np.pi * t / period) + 0.3 * noise(360)
    strongest = max(find_seasons(unit * t, y[:, None]), key=lambda season: season.variances.sum())
    assert 400 * unit / strongest.period == pytest.approx(400 / period, abs=0.25)


def test_steps_trends_and_most_random_walks_have_no_season():
    t = np.arange(300.0)
    for y in (t**2, np.exp(t / 50), (t > 120) + 0.05 * noise(300), 0 * t):
        assert find_seasons(t, y[:, None]) == []
    assert sum(bool(find_seasons(t, noise(300, seed).cumsum()[:, None])) for seed in range(40)) < 8


def test_a_growing_season_is_carried_on_and_the_intervals_widen():
    t = np.arange(144.0)
    truth = (100 + 2 * t) * (1 + 0.2 * np.sin(2 * np.pi * t / 12) + 0.1 * np.cos(2 * np.pi * t / 4))
    estimator = quick(BaKerGPRegressor, 90, kl_weight=1.0).fit(t[:120, None], (truth + 3 * noise(144))[:120])
    mean, std = estimator.predict(t[120:, None], return_std=True)
    assert np.sqrt(np.mean((mean - truth[120:]) ** 2)) < 8  # the season alone has a deviation of 57 there
    assert std[:12].mean() < std[12:].mean() < estimator.predict(t[:12, None] + 480, return_std=True)[1].mean()


def test_days_and_weeks_of_a_long_hourly_series():
    time = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=24 * 35, freq="h")})
    hours = np.arange(len(time))
    truth = np.sin(2 * np.pi * hours / 24) ** 3 + np.cos(2 * np.pi * hours / 168)
    estimator = quick(BaKerGPRegressor, 10, kl_weight=1.0).fit(time[:-168], (truth + 0.1 * noise(len(time)))[:-168])
    assert estimator.score(time[-168:], truth[-168:]) > 0.95


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS"])
def test_months_of_unequal_length_count_as_equal(frequency):
    time = pd.DataFrame({"time": pd.date_range("2015-01-01", periods=14, freq=frequency)})
    estimator = quick(BaKerGPRegressor).fit(time[:10], noise(10))
    steps = estimator.model_inputs(time).diff(dim=0)
    assert steps.min().item() == pytest.approx(steps.max().item(), rel=1e-9)


def test_two_weeks_of_dates_give_the_weekend():
    time = pd.DataFrame({"time": pd.date_range("2024-01-01", periods=21)})
    y = 10.0 * (time["time"].dt.day_of_week > 4) + 0.3 * noise(21)
    assert quick(BaKerGPRegressor, 45, kl_weight=1.0).fit(time[:14], y[:14]).score(time[14:], y[14:]) > 0.8


@pytest.mark.parametrize("kind", [BaKerGPRegressor, BaKerNetRegressor])
def test_a_date_beside_other_columns_gives_the_weekday(kind):
    frame = pd.DataFrame({"price": noise(160), "day": pd.date_range("2024-01-01", periods=160)})
    y = frame["price"] + 2 * (frame["day"].dt.day_of_week > 4) + 0.1 * noise(160, seed=1)
    assert quick(kind, 60).fit(frame[:146], y[:146]).score(frame[146:], y[146:]) > 0.75  # 0.55 without it
