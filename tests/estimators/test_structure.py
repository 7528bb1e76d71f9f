"""Groups, labels, several outputs and the globe in the default regressor."""

import pickle
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpytorch_baker.estimators import BaKerGPRegressor

from .common import quick

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def visits(count, first=0, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"t": np.tile(np.arange(6.0), count), "who": np.repeat([f"s{first + i}" for i in range(count)], 6)}
    )
    return frame, np.repeat(rng.normal(0, 4, count), 6) + 0.3 * frame["t"].to_numpy() + rng.normal(0, 0.3, 6 * count)


@pytest.mark.parametrize(("count", "route"), [(8, "dense"), (20, "dense"), (20, "neighbors")])
def test_the_rows_of_a_new_subject_move_together_and_partial_fit_learns_it(count, route):
    model = BaKerGPRegressor(route=route, random_state=0).fit(*visits(count))
    (new, y), other = visits(1, first=100, seed=3), pd.DataFrame({"t": [0.0], "who": "another"})
    correlations = np.corrcoef(model.sample_y(pd.concat([new[:2], other]), 400))
    assert correlations[0, 1] > 0.9 and abs(correlations[0, 2]) < 4 / 400**0.5
    mean, std = pickle.loads(pickle.dumps(model.partial_fit(new[:5], y[:5]))).predict(new[5:], return_std=True)
    assert std < 1.2 and abs(mean - y[5:]) < 3 * std


def test_crossed_groups_add_up():
    rng = np.random.default_rng(0)
    (a, b), effects = rng.integers(25, size=(2, 360)), rng.normal(size=(2, 25))
    frame, truth = pd.DataFrame({"a": a, "b": b}).astype("category"), effects[0, a] + effects[1, b]
    model = BaKerGPRegressor(random_state=0).fit(frame[:300], (truth + 0.1 * rng.normal(size=360))[:300])
    assert model.score(frame[300:], truth[300:]) > 0.98


@pytest.mark.slow
def test_a_weak_grouping_is_found_beside_a_strong_one():
    """Against the exact GP with the true variances. Without the weak grouping the error is about a fifth higher."""
    rng = np.random.default_rng(11)
    a, b, x = rng.integers(200, size=1700), rng.integers(500, size=1700), rng.normal(size=1700)
    y = x + rng.normal(size=200)[a] + 0.3 * rng.normal(size=500)[b] + 0.3 * rng.normal(size=1700)
    frame = pd.DataFrame({"x": x, "a": pd.Categorical(a), "b": pd.Categorical(b)})
    covariance = np.outer(x, x) + (a[:, None] == a) + 0.09 * (b[:, None] == b) + 0.09 * np.eye(1700)
    best = covariance[1200:, :1200] @ np.linalg.solve(covariance[:1200, :1200], y[:1200])
    found = BaKerGPRegressor(random_state=0).fit(frame[:1200], y[:1200]).predict(frame[1200:])
    assert np.linalg.norm(found - y[1200:]) < 1.07 * np.linalg.norm(best - y[1200:])


@pytest.mark.parametrize(
    ("fitted", "new", "expected"),
    [
        (pd.Categorical(["3.1", "3.9"]), pd.Categorical(["3.10", "3.9"]), [np.nan, 1]),
        (pd.Categorical([2**60, 2**60 + 1]), [2**60 + 1, 2**60], [1, 0]),
        (["False", "True", "unknown"], [False, True], [0, 1]),
        (["Bern", "Gen\u00e8ve"], [unicodedata.normalize("NFD", "Gen\u00e8ve"), " Bern"], [1, 0]),
    ],
)
def test_labels_are_matched_exactly(fitted, new, expected):
    frame = pd.DataFrame({"label": pd.Series(fitted).repeat(4).reset_index(drop=True)})
    model = quick(BaKerGPRegressor).fit(frame, np.arange(len(frame)))
    assert_array_equal(model.numeric_inputs(pd.DataFrame({"label": new}))[:, 0], expected)


def test_a_misspelt_level_a_stray_text_and_swapped_columns_name_their_column():
    model = quick(BaKerGPRegressor).fit(pl.DataFrame({"town": ["New York", "Bern"] * 4, "size": range(8)}), range(8))
    with pytest.raises(ValueError, match="'town'.*only in case or spaces"):
        model.predict(pl.DataFrame({"town": ["newyork"], "size": [1]}))
    with pytest.raises(ValueError, match="order"):
        model.predict(pl.DataFrame({"size": [1], "town": ["Bern"]}))
    with pytest.raises(ValueError, match="'dose'.*looks like numbers"):
        model.fit(pd.DataFrame({"dose": ["#DIV/0!", *["1", "2.5", "4"] * 10]}), range(31))


@pytest.mark.slow
def test_an_output_that_is_known_informs_one_that_is_missing():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(90, 2))
    rough = np.sin(25 * x[:, 0]) * np.cos(20 * x[:, 1])
    y = np.column_stack([rough, 5 - 3 * rough]) + 0.05 * rng.normal(size=(90, 2))
    y[60:, 0] = np.nan
    model = BaKerGPRegressor(random_state=0).fit(x, y)
    assert np.mean((model.predict(x[60:])[:, 0] - rough[60:]) ** 2) < 0.2 * rough.var()
    covariance = model.predict_covariance(new := rng.uniform(size=(1, 2)), across_targets=True)[0, :, 0]
    samples = model.sample_y(new, 2000, observed=False)[0]
    assert covariance[0, 1] < 0 and model.noise_.shape == (2,)
    assert_allclose(np.cov(samples), covariance, rtol=0.25)


def test_complete_outputs_share_their_errors_only_if_they_are_related():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(200, 1)), rng.normal(size=(200, 3))
    y = x + noise @ [[1, 0.8, 0], [0, 0.6, 0], [0, 0, 1]]
    samples = quick(BaKerGPRegressor, 20, kl_weight=1.0).fit(x, y).sample_y([[0.0]], 1500)[0]
    assert_allclose(np.corrcoef(samples)[0], [1, 0.8, 0], atol=3 / 200**0.5)


def test_the_date_line_is_no_edge_in_either_convention():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"lat": rng.uniform(-20, 20, 80), "lon": rng.uniform(160, 200, 80)})
    y, other = np.sin(frame["lon"] / 6), frame.assign(lon=(frame["lon"] + 180) % 360 - 180)
    model = quick(BaKerGPRegressor, 20, kl_weight=1.0, coordinates=("lon", "lat")).fit(other[:60], y[:60])
    assert model.score(frame[60:], y[60:]) > 0.98
    assert_allclose(model.predict(frame), model.predict(other), atol=1e-8)
    with pytest.raises(ValueError, match="longitude first"):
        model.set_params(coordinates=("lat", "lon")).fit(frame, y)


def test_in_a_small_study_a_new_subject_varies_as_the_known_ones_do():
    """With 8 subjects, a new one's offset has a t distribution of 7 degrees around their mean."""
    frame, y = visits(8)
    model = BaKerGPRegressor(random_state=0).fit(frame, y)
    between = y.reshape(8, 6).mean(1).std(ddof=1)
    stddev = model.predict(visits(1, first=100)[0], return_std=True)[1]
    assert model.model_inputs(frame)[:, -1].unique().tolist() == list(range(8))
    assert_allclose(stddev, between * (1 + 1 / 8) ** 0.5, rtol=2 / 14**0.5)  # two standard errors of a deviation
