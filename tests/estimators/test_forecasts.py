"""Seasons and trends of series that are made from known parts."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from gpytorch_baker.estimators import BaKerGPRegressor, BaKerNetRegressor
from gpytorch_baker.linalg.seasons import find_seasons
from gpytorch_baker.models import StructuralGP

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


def test_the_shared_shocks_of_a_panel_are_no_season():
    t, shocks = np.tile(np.arange(70.0), 5), np.tile(noise(70).cumsum(), 5) + 0.1 * noise(350, 1)
    assert find_seasons(t, shocks[:, None], [7]) == []
    assert [season.period for season in find_seasons(t, (shocks + 3 * (t % 7 == 0))[:, None], [7])] == [7]


def test_intervals_cover_a_random_walk_far_ahead():
    days, shares = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200)}), []
    for seed in range(8):
        y = noise(100, seed).cumsum()
        low, high = BaKerGPRegressor(num_draws=8, random_state=0).fit(days[:100], y).predict_interval(days[-1:])
        shares.append(np.diff(stats.norm.cdf([low[0], high[0]], y[-1], 10))[0])
    assert np.mean(shares) > 0.95 - 3 * stats.sem(shares)


def test_a_lasting_drop_stays_and_a_series_in_logarithms_speaks_in_its_own_units():
    weeks = pd.DataFrame({"week": pd.date_range("2020-01-05", periods=150, freq="W")})
    y = np.where(np.arange(150) < 100, 100, 20) * np.exp(0.08 * noise(150))
    model, future = BaKerGPRegressor(num_draws=8, random_state=0).fit(weeks[:130], y[:130]), weeks[130:]
    assert model.takes_log_ and abs(model.predict_quantiles(future, 0.5) - 20).max() < 3
    prediction, samples = model.predict_distribution(future[:1]), model.sample_y(future[:1], 4000)[0]
    assert samples.min() > 0 and abs(samples.mean() - prediction.mean.item()) < 4 * stats.sem(samples)
    assert_allclose(model.predict_covariance(future).diagonal(), model.predict_distribution(future).variance)
    grid = torch.linspace(1, 60, 1000).double()
    density = model.predict_distribution(future[:1].iloc[[0] * 1000]).log_prob(grid).exp()
    assert torch.trapezoid(density, grid).item() == pytest.approx(1, abs=1e-3)
    assert not model.partial_fit(future[:1], [0.0]).takes_log_


@pytest.mark.parametrize("others", [{}, {"store": "A", "size": 3.0}])
def test_a_mistyped_year_and_constant_columns_leave_the_week(others):
    frame, truth = (
        pd.DataFrame({"day": pd.date_range("2024-01-01", periods=70)} | others),
        3.0 * (np.arange(70) % 7 > 4),
    )
    frame.loc[30, "day"] = pd.Timestamp("2004-02-01")
    model = quick(BaKerGPRegressor, 5).fit(frame[:56], (truth + 0.2 * noise(70))[:56])
    assert isinstance(model.model_, StructuralGP) and model.score(frame[56:], truth[56:]) > 0.95


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Santiago", "Asia/Kolkata"])
def test_zoned_dates_follow_their_local_clock(zone):
    hours = pd.DataFrame({"time": pd.date_range("2024-01-01", "2025-01-01", freq="7h", tz=zone)})
    local, y = hours.assign(time=hours["time"].dt.tz_localize(None)), noise(20)
    zoned, plain = (quick(BaKerGPRegressor).fit(each[:20], y) for each in (hours, local))
    assert_allclose(zoned.model_inputs(hours), plain.model_inputs(local))
    assert_allclose(
        zoned.model_inputs(hours.assign(time=hours["time"].dt.tz_convert("UTC"))), zoned.model_inputs(hours)
    )


@pytest.mark.parametrize(("start", "end"), [("MS", "ME"), ("QS", "QE"), ("ME", "MS")])
def test_any_day_of_a_month_or_a_quarter_is_that_period(start, end):
    first, last = (pd.DataFrame({"time": pd.date_range("2015-01-01", periods=14, freq=each)}) for each in (start, end))
    model = quick(BaKerGPRegressor).fit(first[:10], noise(10))
    assert_allclose(model.model_inputs(last), model.model_inputs(first))


@pytest.mark.parametrize("has_price", [False, True])
def test_the_first_and_the_last_day_of_each_month_are_forecast(has_price):
    days = pd.date_range("2023-01-01", periods=290)
    frame = pd.DataFrame({"day": days} | ({"price": noise(290, 1)} if has_price else {}))
    truth = 10.0 * days.is_month_start - 10 * days.is_month_end
    model = quick(BaKerGPRegressor, 40, kl_weight=1.0).fit(frame[:230], (truth + noise(290))[:230])
    assert abs(model.predict(frame[230:]) - truth[230:]).max() < 3


@pytest.mark.parametrize(("has_price", "route"), [(False, "dense"), (True, "dense"), (True, "neighbors")])
def test_the_parts_of_a_fit_are_the_true_ones_and_add_up(has_price, route):
    t, price = np.arange(84), has_price * noise(84, 1)
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=84), "price": price})
    truth = {"trend": t / 20 - 2, "week": np.sin(2 * np.pi * t / 7)} | ({"other columns": price} if has_price else {})
    model = quick(BaKerGPRegressor, 40, kl_weight=1.0, route=route).fit(frame, sum(truth.values()) + 0.1 * noise(84))
    parts = model.predict_components(frame)
    assert_allclose(sum(part.value for part in parts.values()), model.predict(frame), atol=0.05)
    for name, expected in truth.items():
        assert np.std(parts[name].value - expected) < 0.15 and (parts[name].lower < parts[name].upper).all()
    assert_array_equal(parts["trend"].time, frame["day"])


def test_only_a_fit_over_time_has_parts():
    with pytest.raises(ValueError, match="no terms of time"):
        quick(BaKerGPRegressor).fit(np.eye(3), noise(3)).predict_components(np.eye(3))
