"""The mean of skewed targets and of counts, exposures, weights, further rows, and odd values."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.estimators.units import usual_range
from gpytorch_baker.settings import BaKerWarning

from .common import CLASSIFIERS, quick, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:A few extreme")


@pytest.mark.parametrize(
    ("options", "draw"),
    [
        ({}, lambda rng, n: (rng.random(n) < 0.04) * rng.exponential(100, n)),
        ({"route": "neighbors"}, lambda rng, n: rng.lognormal(0, 1.5, n)),
        ({"likelihood": "poisson"}, lambda rng, n: (rng.random(n) < 0.2) * rng.poisson(30, n)),
        ({"likelihood": "negative_binomial"}, lambda rng, n: (rng.random(n) < 0.2) * rng.poisson(30, n)),
    ],
    ids=["rare claims", "amounts", "poisson", "negative binomial"],
)
def test_where_the_inputs_say_nothing_the_mean_is_the_samples(options, draw):
    rng = np.random.default_rng(0)
    x, y = rng.random((1250, 3)), draw(rng, 250)
    mean = BaKerGPRegressor(random_state=0, **options).fit(x[:250], y).predict(x[250:]).mean()
    assert abs(mean - y.mean()) < 2 * y.std() / 250**0.5


def test_a_bimodal_noise_gets_its_quantiles_in_every_prediction():
    rng = np.random.default_rng(0)
    x = rng.random((300, 2))
    y = x[:, 0] + 5 * (rng.random(300) < 0.25) + 0.2 * rng.normal(size=300)
    model, new = BaKerGPRegressor(random_state=0).fit(x, y), np.array([[0.5, 0.5]])
    assert_allclose(model.predict_quantiles(new, [0.375, 0.875]), [[0.5, 5.5]], atol=0.4)
    (mean, std), samples = model.predict(new, return_std=True), model.sample_y(new, 4000)
    assert np.mean((samples > 2) & (samples < 4)) < 0.02 and abs(samples.mean() - mean) < 4 * std / 4000**0.5
    assert_allclose([mean, std], model.freeze()(model.numeric_inputs(new)))
    assert_allclose(model.predict(new), mean)


@pytest.mark.parametrize("route", ["dense", "neighbors", "variational"])
def test_counts_are_in_proportion_to_their_exposure(route):
    rng = np.random.default_rng(0)
    x, exposure = rng.random((160, 2)), 1000 * rng.lognormal(0, 1.5, 160)
    y = rng.poisson(exposure * (rate := 0.01 * np.exp(x[:, 0])))
    model = BaKerGPRegressor(likelihood="poisson", route=route, num_inducing=16, max_steps=40, random_state=0)
    model.fit(x[:100], y[:100], exposure=exposure[:100]).partial_fit(x[100:130], y[100:130], exposure=exposure[100:130])
    assert_allclose(model.predict(x), rate, rtol=0.2)
    mean = model.predict(x, exposure=exposure)
    assert_allclose(mean, exposure * model.predict(x))
    assert_allclose(model.freeze()(model.numeric_inputs(x), torch.tensor(exposure))[0], mean)
    low, high = model.predict_interval(x[130:], exposure=exposure[130:])
    assert np.mean((low <= y[130:]) & (y[130:] <= high)) > 0.8
    assert_allclose(model.sample_y(x[:3], 50, exposure=1e6).mean(1), model.predict(x[:3], exposure=1e6), rtol=0.05)


def test_impossible_values_are_refused_by_name():
    x, y, gap = table(BaKerGPRegressor)[0], np.arange(40) % 3, np.r_[np.nan, np.ones(39)]
    for message, arguments in [
        ("^y contains NaN.*Drop", {"y": gap}),
        ("^y .*missing.*", {"y": pd.array(gap, "Int64")}),
        ("^sample_weight contains NaN.*Use 0", {"sample_weight": gap}),
        ("^exposure contains NaN.*Give", {"exposure": gap}),
        ("^exposure must be positive.*Give", {"exposure": y}),
    ]:
        with pytest.raises(ValueError, match=message):
            quick(BaKerGPRegressor, likelihood="poisson").fit(x, **{"y": y} | arguments)
    with pytest.raises(ValueError, match="^y contains NaN.*Drop"):
        quick(BaKerGPClassifier).fit(x, np.where(y, "a", None))
    for call in (lambda m: m.fit(x, y, exposure=2), lambda m: m.fit(x, y).predict(x, exposure=2)):
        with pytest.raises(ValueError, match="exposure= is for"):
            call(quick(BaKerGPRegressor))
    with pytest.raises(ValueError, match="label 2, which is not in classes"):
        quick(BaKerGPClassifier).partial_fit(x, y, classes=[0, 1])


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_the_scale_of_weights_is_no_evidence_and_a_class_weight_is_a_factor_on_the_odds(kind):
    x, y = table(kind)
    plain, weights = quick(kind).fit(x, y).predict_proba(x), np.where(y, 4096, 1024)
    for model in (quick(kind).fit(x, y, weights), quick(kind, class_weight={0: 1, 1: 4}).fit(x, y)):
        found, draws = model.predict_proba(x), quick(kind).fit(x, y).predict_distribution(x).draw_probs.numpy() * [1, 4]
        assert_allclose(found, (draws / draws.sum(-1, keepdims=True)).mean(0), rtol=1e-6)
    assert not np.allclose(quick(kind, repeated_rows="observations").fit(x, y, 50).predict_proba(x), plain)


def test_uneven_weights_do_about_as_well_as_in_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3200, 3))
    y, weights = rng.logistic(size=3200) < 2 * x[:, 0] - 1, 1000 * rng.lognormal(0, 1, 200)
    models = BaKerGPClassifier(random_state=0), LogisticRegression()
    ours, theirs = (log_loss(y[200:], m.fit(x[:200], y[:200], weights).predict_proba(x[200:])) for m in models)
    assert ours < theirs + 0.05


def test_further_rows_with_a_gap_count_for_what_they_say():
    rng = np.random.default_rng(0)
    x = rng.random((630, 2))
    y = np.cos(4 * x[:, 0]) + 4 * x[:, 1] + 0.05 * rng.normal(size=630)
    model = BaKerGPRegressor(random_state=0).fit(x[:100], y[:100])
    before = np.std(model.predict(x[130:]) - y[130:])
    model.partial_fit(x[100:130] * [1, np.nan], y[100:130])
    assert model._predictor.new_rows and np.std(model.predict(x[130:]) - y[130:]) < 1.1 * before


@pytest.mark.parametrize("first", [5, 60])
def test_further_rows_that_outweigh_the_fit_give_a_new_one(first):
    x, y = table(BaKerGPRegressor, 80)
    y[:first] = 0
    updated = quick(BaKerGPRegressor, kl_weight=1).fit(x[:first], y[:first]).partial_fit(x[first:], y[first:])
    assert_array_equal(updated.predict(x), quick(BaKerGPRegressor, kl_weight=1).fit(x, y).predict(x))


def test_a_warm_start_on_another_scale_starts_anew():
    x, y = table(BaKerGPRegressor)
    assert quick(BaKerGPRegressor, 20, warm_start=True).fit(x, 0 * y).fit(x, 5 + y).score(x, 5 + y) > 0.9


@pytest.mark.parametrize(("code", "share"), [(-999, 0.04), (1e9, 0.2)])
def test_a_code_for_missing_costs_only_its_own_rows(code, share):
    rng = np.random.default_rng(0)
    x = rng.random((450, 2))
    truth = np.sin(9 * x[:, 0]) + x[:, 1]
    x[: int(share * 150), 0] = code
    model = BaKerGPRegressor(random_state=0).fit(x[:150], truth[:150] + 0.1 * rng.normal(size=150))
    assert np.std(model.predict(x[150:]) - truth[150:]) < 0.1


@pytest.mark.parametrize("values", [[1, 10, 100, 1000], [-5, -2.4, -2.3, -2.2, 0], [0] * 90 + [0.001, 5, 7, 9], [0, 1]])
def test_the_levels_of_a_design_are_not_odd(values):
    assert usual_range(np.array(values, float)) == (min(values), max(values))


def wave_with_noise(n):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (n, 2))
    return x, np.sin(2 * x[:, 0]) + x[:, 1] / 2 + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize(("slips", "route"), [([60.0, 80.0, -50.0], "dense"), ([1e4], "neighbors")])
def test_a_few_mistyped_targets_cost_only_their_own_rows(slips, route):
    (x, y), count = wave_with_noise(400), len(slips)
    with pytest.warns(BaKerWarning, match="leaves out the rows with the extreme targets"):
        model = BaKerGPRegressor(route=route, random_state=0).fit(x[:200], np.r_[slips, y[count:200]])
    assert np.sqrt(np.mean((model.predict(x[200:]) - y[200:]) ** 2)) < 0.15  # the noise is 0.1


def test_extreme_targets_stay_if_a_column_explains_them():
    (x, y), is_rare = wave_with_noise(200), np.arange(200) < 3
    model = BaKerGPRegressor(random_state=0).fit(np.c_[x, is_rare], y + 100 * is_rare)
    assert_allclose(model.predict([[0, 0, 0], [0, 0, 1]]), [0, 100], atol=15)
