"""Tables as people have them: text, dates, gaps and identifiers, in pandas, polars and arrays."""

import datetime
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import is_regressor
from sklearn.preprocessing import OneHotEncoder

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.estimators.columns import learn_columns, read_columns
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.settings import BaKerWarning

from ..helpers import our_warnings
from .common import ALL, CLASSIFIERS, REGRESSORS, outputs, quick

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NAN, NOON = np.nan, 1_700_049_600  # 2023-11-15 12:00 in UTC


def shop(n=80, seed=0):
    """A column of each kind. The target depends on the size and the colour."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=n),
            "colour": rng.choice(["red", "green", "blue"], n),
            "grade": pd.Categorical(rng.choice([10, 20, 30], n)),
            "is_new": rng.random(n) < 0.5,
            "stock": pd.array(np.where(np.arange(n) % 5, rng.integers(9, size=n), None), "Int64"),
            "sold": pd.to_datetime(NOON + rng.integers(10**6, size=n), unit="s", utc=True).tz_convert("Asia/Tokyo"),
            "wait": pd.to_timedelta(rng.integers(99, size=n), unit="min"),
        }
    )
    return frame, (frame["size"] + 2 * (frame["colour"] == "green") + 0.1 * rng.normal(size=n)).to_numpy()


def fitted(kind, x, y, steps=2, **options):
    return quick(kind, steps, **options).fit(x, y if kind in REGRESSORS else y > np.median(y))


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series([1, None, 3], dtype="Int8"), [1, NAN, 3]),
        (pd.Series([1.5, None], dtype="Float32"), [1.5, NAN]),
        (pd.Series([True, None, False], dtype="boolean"), [1, NAN, 0]),
        (pd.Series([True, NAN, False], dtype=object), [1, NAN, 0]),
        (pd.Series([0.0, 2.0], dtype="Sparse[float]"), [0, 2]),
        (pd.Series(["b", None, " a ", ""], dtype="string"), [1, NAN, 0, NAN]),
        (pd.Series(["b", NAN, "a", pd.NA], dtype=object), [1, NAN, 0, NAN]),
        (pd.Series([7, None, 5], dtype="category"), [1, NAN, 0]),
        (pd.Series(["2023-11-15 12:00", None], dtype="datetime64[s]"), [NOON, NAN]),
        (pd.Series([pd.Timestamp("2023-11-15 21:00", tz="Asia/Tokyo"), None]), [NOON, NAN]),
        (pd.Series([datetime.date(2023, 11, 15), None]), [NOON - 43_200, NAN]),
        (pd.Series([pd.Period("2023-11-15", "D"), None]), [NOON - 43_200, NAN]),
        (pd.Series([pd.Timedelta("90s"), None]), [90, NAN]),
        (pl.Series([1, None, 3], dtype=pl.UInt8), [1, NAN, 3]),
        (pl.Series([True, None, False]), [1, NAN, 0]),
        (pl.Series(["1.25", None]).cast(pl.Decimal(9, 2)), [1.25, NAN]),
        (pl.Series(["b", None, "a"], dtype=pl.Enum(["b", "a"])), [1, NAN, 0]),
        (pl.Series([datetime.date(2023, 11, 15), None]), [NOON - 43_200, NAN]),
        (pl.Series([1000 * NOON, None]).cast(pl.Datetime("ms", "America/Lima")), [NOON, NAN]),
        (pl.Series([datetime.timedelta(seconds=90), None]), [90, NAN]),
        (pl.Series([datetime.time(0, 1, 30), None]), [90, NAN]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_each_type_of_column_is_read(series, expected):
    with our_warnings() as messages:
        columns, numbers = learn_columns(series.to_frame())
    assert messages == []
    assert_array_equal(numbers[:, 0], expected)
    assert_array_equal(read_columns(series.to_frame(), columns), numbers)


@given(st.sampled_from(["s", "ms", "us", "ns"]), st.sampled_from(["UTC", "Asia/Kolkata", "America/Lima"]), st.data())
def test_an_instant_is_the_same_in_any_unit_and_zone(unit, zone, data):
    seconds = data.draw(st.lists(st.integers(-(10**9), 4 * 10**9), min_size=1, max_size=4))
    instants = pd.Series(pd.to_datetime(seconds, unit="s", utc=True))
    columns = learn_columns(instants.to_frame())[0]
    assert_array_equal(read_columns(instants.dt.as_unit(unit).dt.tz_convert(zone).to_frame(), columns)[:, 0], seconds)


@pytest.mark.parametrize("kind", ALL)
def test_pandas_and_polars_give_one_model(kind):
    frame, y = shop()
    lists = {name: [None if pd.isna(value) else value for value in frame[name].tolist()] for name in frame}
    lists["grade"] = pl.Series(map(str, lists["grade"]), dtype=pl.Categorical)
    other = pl.DataFrame(lists)
    with our_warnings() as messages:
        estimator = pickle.loads(pickle.dumps(fitted(kind, frame, y)))
        assert_allclose(outputs(fitted(kind, other, y), other), outputs(estimator, frame))
    assert messages == [] and estimator.categories_ == {"colour": ("blue", "green", "red"), "grade": (10, 20, 30)}
    assert_allclose(outputs(estimator, frame[:1]), outputs(estimator, frame).take([0], int(is_regressor(estimator))))


def test_the_order_of_a_frames_categories_does_not_matter():
    frame, y = shop()
    estimator = fitted(BaKerGPRegressor, frame, y)
    recoded = frame.assign(colour=pd.Categorical(frame["colour"], ["red", "pink", "green", "blue"]))
    assert_array_equal(estimator.predict(recoded.astype({"grade": float})), estimator.predict(frame))


def test_sparse_and_masked_arrays_are_their_dense_twins():
    frame, y = shop()
    sparse = OneHotEncoder().fit_transform(frame[["colour", "grade"]])
    x = np.random.default_rng(0).normal(size=(80, 2))
    for given_x, twin in [(sparse, sparse.toarray()), (np.ma.array(x, mask=x > 1), np.where(x > 1, NAN, x))]:
        assert_array_equal(*(outputs(fitted(BaKerGPRegressor, each, y), each) for each in (given_x, twin)))


@pytest.mark.parametrize("kind", REGRESSORS)
def test_an_unknown_value_widens_a_regression_by_what_its_column_explains(kind):
    (frame, y), (new, new_y) = shop(150), shop(300, seed=1)
    frame, new = frame[["size", "colour"]], new[["size", "colour"]]
    estimator = fitted(kind, frame, y, 60)
    known = estimator.predict(new, return_std=True)[1]  # at an outlying size, a network is wider than at a missing one
    for gaps, lost in [(new.assign(size=NAN), 1), (new.assign(colour="pink"), 8 / 9), (new.assign(colour=None), 8 / 9)]:
        mean, std = estimator.predict(gaps, return_std=True)
        assert np.mean(std > known) > 0.95 and 0.5 * lost < np.mean(std**2 - known**2) < 2 * lost
        assert np.mean(abs(mean - new_y) < 1.96 * std) > 0.85


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_an_unknown_value_makes_a_classifier_less_sure(kind):
    frame, y = shop(150)
    estimator, new = fitted(kind, frame[["size", "colour"]], y, 40), pd.DataFrame({"size": [-2, NAN], "colour": "red"})
    sure, unsure = estimator.predict_proba(new)[:, 0]
    assert sure > 0.9 and 0.5 < unsure < sure - 0.05


def test_a_gap_that_says_something_is_learned():
    rng = np.random.default_rng(0)
    x, is_missing = rng.normal(size=(120, 2)), np.arange(120) % 3 == 0
    y = x[:, 0] + 3 * is_missing + 0.1 * rng.normal(size=120)
    x[is_missing, 1] = NAN
    assert_allclose(fitted(BaKerGPRegressor, x, y, 30).predict([[0, NAN], [0, 0]]), [3, 0], atol=0.3)


@pytest.mark.slow
def test_hundreds_of_levels_take_one_feature_and_an_identifier_none():
    rng = np.random.default_rng(0)
    city, x, effect = rng.integers(200, size=1500), rng.normal(size=1500), rng.normal(size=200)
    frame = pd.DataFrame({"x": x, "city": [f"city {c}" for c in city], "id": [f"order {i}" for i in range(1500)]})
    frame["note"] = [f"remark number {i}" for i in rng.integers(700, size=1500)]
    y = x + effect[city] + 0.3 * rng.normal(size=1500)
    by_effects = fitted(BaKerGPRegressor, frame[:1200], y[:1200], 15, route="variational")
    assert by_effects.model_inputs(frame).size(1) == 2 and by_effects.feature_importances_[2:].tolist() == [0, 0]
    by_groups = fitted(BaKerGPRegressor, frame[:1200], y[:1200], 60)  # the remarks repeat, so they are groups too
    assert by_groups.model_inputs(frame).size(1) == 3 and by_groups.feature_importances_[2] == 0
    assert by_groups.feature_importances_[3] < 0.01
    for estimator in (by_effects, by_groups):
        assert estimator.score(frame[1200:], y[1200:]) > 0.85  # 0.48 without the city, and 0.96 with its true effect


def test_the_effect_of_a_level_counts_repeated_rows():
    rng = np.random.default_rng(0)
    city = rng.integers(40, size=1500)
    frame, rates = pd.DataFrame({"city": [f"city {c}" for c in city]}), np.where(city % 2, 0.85, 0.15)
    probs = quick(BaKerGPClassifier, 30).fit(frame, rng.random(1500) < rates).predict_proba(frame)[:, 1]
    assert abs(probs - rates).mean() < 0.06  # one city's own frequency is off by 0.05


def test_twenty_levels_that_only_interact_are_kept():
    rng = np.random.default_rng(0)
    level, x = np.arange(300) % 20, rng.normal(size=300)
    frame, y = pd.DataFrame({"level": pd.Categorical(level), "x": x}), np.where(level % 2, x, -x)
    assert fitted(BaKerGPRegressor, frame[:240], y[:240], 30).score(frame[240:], y[240:]) > 0.9


def test_a_weight_is_a_repeated_row_among_many_levels():
    frame, y = pd.DataFrame({"store": [f"store {i}" for i in range(20)]}), np.arange(20.0)
    weighted = quick(BaKerGPRegressor, repeated_rows="observations").fit(frame, y, np.full(20, 9))
    repeated = quick(BaKerGPRegressor, repeated_rows="observations").fit(frame.loc[frame.index.repeat(9)], y.repeat(9))
    assert_array_equal(weighted.predict(frame), repeated.predict(frame))
    assert weighted.score(frame, y) > 0.9


def test_a_label_may_come_as_a_number_or_as_text():
    columns = learn_columns(pd.DataFrame({"zip": pd.Categorical(["01234", "94110"]), "n": pd.Categorical([5, 7])}))[0]
    assert read_columns(pd.DataFrame({"zip": [94110, 1234], "n": ["5", "7"]}), columns).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "labels",
    [
        ["Market 10", "Junior 12"],
        ["10.0.0.1", "10.0.0.2"],
        ["2 bed", "3 bed"],
        ["2019-20", "2020-21"],
        [uuid.UUID(int=1)],
    ],
    ids=lambda labels: str(labels[0]),
)
def test_labels_with_digits_are_labels(labels):
    with our_warnings() as messages:
        assert set(learn_columns(pd.DataFrame({"a": labels}))[0][0].levels) == set(labels)
    assert messages == []


def test_amounts_with_a_unit_warn_and_so_does_a_table_without_a_feature():
    with our_warnings() as messages:
        fitted(BaKerGPRegressor, pd.DataFrame({"mass": [f"{i}.5 kg" for i in range(20)]}), np.arange(20.0))
    assert "'mass' of X is text that starts with numbers" in messages[0] and "is a constant" in messages[1]


@pytest.mark.parametrize("kind", [BaKerGPRegressor, BaKerGPClassifier])
def test_the_users_kernel_gets_one_feature_for_each_column(kind):
    frame, y = shop()
    assert fitted(kind, frame, y, kernel=BaKerKernel(7, num_pairs=4)).model_inputs(frame).shape == (80, 7)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (["01/02/2024", "03/02/2024"], ValueError, "looks like dates.*pd.to_datetime"),
        (["5 Jan 2024", "6 Feb 2024"], ValueError, "looks like dates"),
        (["2024-01-02T10:00+01:00", "2024-01-03T10:00Z"], ValueError, "looks like dates"),
        (["1991 Jul", "1991-Aug-03", "1991M09"], ValueError, "looks like dates"),
        (["1,5", "2,25"], ValueError, "looks like numbers.*decimal="),
        (["$1,200.50", "$30"], ValueError, "looks like numbers"),
        ([*map(str, range(19)), "?"], ValueError, r"looks like numbers.*'\?'.*na_values="),
        ([1.0, np.inf], ValueError, "contains infinity"),
        (["01/2020", "12/2020"], ValueError, "looks like dates"),
        ([{}, {}], TypeError, "cannot be read"),
        ([[1], [1, 2]], TypeError, "cannot be read"),
    ],
)
def test_errors_name_the_column(values, error, message):
    with pytest.raises(error, match=f"Column 'odd' of X.*{message}"):
        BaKerGPRegressor().fit(pd.DataFrame({"fine": range(len(values)), "odd": values}), np.arange(len(values)))


@pytest.mark.parametrize(
    ("text", "numbers"), [(["1.5", "-2e3"], [1.5, -2000]), (["1970-01-02", "2023-11-15 12:00"], [86_400, NOON])]
)
def test_text_with_one_reading_is_read_and_warns(text, numbers):
    with pytest.warns(BaKerWarning, match="Column 'a' of X is text, and was read as.*Parse it"):
        assert learn_columns(pd.DataFrame({"a": text}))[1][:, 0].tolist() == numbers


def test_a_column_that_changes_its_kind_is_refused():
    frame, y = shop()
    estimator = fitted(BaKerGPRegressor, frame, y)
    for name, values in {"sold": frame["sold"].dt.tz_localize(None), "wait": 5.0, "size": "large"}.items():
        with pytest.raises(ValueError, match=f"Column '{name}' of X held .* in fit, but now holds"):
            estimator.predict(frame.assign(**{name: values}))
