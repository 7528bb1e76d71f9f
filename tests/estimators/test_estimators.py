"""The estimators as scikit-learn's users meet them."""

import copy
import io
import pickle
import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel
from gpytorch.means import LinearMean, ZeroMean
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits, make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.estimators import (
    BaKerGPClassifier,
    BaKerGPRegressor,
    BaKerNetRegressor,
    DKLBNClassifier,
    DKLBNRegressor,
)
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.nn import BaKerLinear, BatchNormExtractor
from gpytorch_baker.settings import BaKerWarning

from ..helpers import our_warnings, unchanged
from .common import ALL, CLASSIFIERS, REGRESSORS, outputs, quick, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NEED_A_GOOD_FIT = (
    "check_regressors_train",
    "check_classifiers_train",
    "check_class_weight",
    "check_classifiers_classes",
)


@pytest.mark.slow
@parametrize_with_checks([quick(kind, 1) for kind in ALL])
def test_scikit_learn_checks(estimator, check, request):
    check(
        clone(estimator).set_params(max_steps=25) if any(n in request.node.name for n in NEED_A_GOOD_FIT) else estimator
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALL)
def test_the_defaults_learn_and_are_calibrated(kind):
    (x, y), (new_x, new_y) = table(kind, 300), table(kind, 1000, seed=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fits = [kind(random_state=seed).fit(x, y) for seed in range(3 if kind in REGRESSORS else 1)]
    assert all(estimator.score(new_x, new_y) > 0.9 for estimator in fits)
    if kind in REGRESSORS:
        # A deviation from 60 validation rows has a standard error of 9%. Four of them below 1 leave a coverage of 0.78,
        # and for the mean of three fits 0.87.
        intervals = [estimator.predict_interval(new_x) for estimator in fits]
        coverages = [np.mean((lower < new_y) & (new_y < upper)) for lower, upper in intervals]
        assert min(coverages) > 0.78 and 0.87 < np.mean(coverages) < 0.998
    else:
        assert -np.log(fits[0].predict_proba(new_x)[np.arange(1000), new_y]).mean() < 0.25


@pytest.mark.parametrize("kind", [DKLBNRegressor, DKLBNClassifier])
def test_beta_weighs_the_kl_of_the_gp(kind):
    x, y = table(kind)
    default, one, tenth = (outputs(quick(kind, 5, beta=beta).fit(x, y), x) for beta in (None, 1.0, 0.1))
    assert_array_equal(default, one)
    assert not np.allclose(one, tenth)


@pytest.mark.slow
def test_pipelines_searches_and_parallel_jobs():
    x, y = table(BaKerGPRegressor)
    search = GridSearchCV(
        make_pipeline(StandardScaler(), quick(BaKerGPRegressor)), {"bakergpregressor__kl_weight": [1, 0.1]}, cv=2
    )
    assert search.fit(x, y).best_estimator_[-1].kl_weight_ == search.best_params_["bakergpregressor__kl_weight"]
    estimator = quick(BaKerGPRegressor, kernel=BaKerKernel(2, num_pairs=4))
    assert_allclose(*(cross_val_score(estimator, x, y, cv=2, n_jobs=jobs) for jobs in (2, None)), rtol=1e-6)


@pytest.mark.parametrize("kind", ALL)
def test_seeds_and_copies(kind, capsys):
    x, y = table(kind)
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    estimator = quick(kind).fit(x, y)
    expected = outputs(estimator, x)
    assert torch.equal(states[0], torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()
    assert capsys.readouterr() == ("", "")

    joblib.dump(estimator, file := io.BytesIO())
    file.seek(0)
    with torch.no_grad():
        again = clone(estimator).set_params(verbose=True).fit(torch.tensor(x), y.tolist())
    assert "kl_weight" in capsys.readouterr().err
    for other in (again, joblib.load(file), pickle.loads(pickle.dumps(estimator)), copy.deepcopy(estimator)):
        assert_array_equal(outputs(other, x.tolist()), expected)
    assert not np.allclose(outputs(quick(kind, random_state=1).fit(x, y), x), expected)


@pytest.mark.parametrize("kind", ALL)
def test_bad_input_leaves_the_earlier_fit(kind):
    x, y = table(kind)
    frame = pd.DataFrame({"a": x[:, 0], "b": (100 * x[:, 1]).astype(int), "c": x[:, 1] > 0})
    estimator = quick(kind).fit(frame, y)
    expected = outputs(estimator, frame)
    cases = [
        ("infinity", (np.where(x > 1, np.inf, x), y)),
        ("NaN", (x, np.where(y > 0, np.nan, y))),
        ("Column 'd' of X is text that looks like numbers", (frame.assign(d="1,5"), y)),
        ("inconsistent numbers of samples", (x, y[1:])),
        ("Negative", (x, y, -np.ones(len(y)))),
        *([("at least two classes", (x, 0 * y))] if kind in CLASSIFIERS else [("variance", (x, y, None, -1.0))]),
    ]
    for message, arguments in cases:
        with pytest.raises(ValueError, match=message):
            estimator.fit(*arguments)
    for name, value in [("kl_weight", "best"), ("learning_rate", 0), ("max_steps", 0), ("batch_size", 1)]:
        with pytest.raises(ValueError, match=name):
            copy.copy(estimator).set_params(**{name: value}).fit(x, y)
    with pytest.raises(ValueError, match="feature names"):
        estimator.predict(frame[["b", "a", "c"]])
    assert_array_equal(outputs(estimator, frame), expected)
    with pytest.raises(NotFittedError):
        kind().predict(x)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize(
    "case", ["constant column", "constant inputs", "duplicates", "ten rows", "wide", "degenerate y"]
)
def test_awkward_data(kind, case):
    x, y = table(kind, 10 if case in ("ten rows", "wide") else 30)
    if case == "constant column":
        x[:, 1] = 7
    elif case == "constant inputs":
        x[:] = 7
    elif case == "duplicates":
        x, y = np.tile(x, (3, 1)), np.tile(y, 3)
    elif case == "wide":
        x = np.column_stack([x, np.random.default_rng(0).normal(size=(10, 200))])
    elif case == "degenerate y":
        y = np.full(30, 3.0) if kind in REGRESSORS else np.r_[2, y[1:]]
    with our_warnings() as messages:
        estimator = quick(kind, 4, kl_weight="auto", **{"beta": None} if "DKLBN" in kind.__name__ else {}).fit(x, y)
        found = outputs(estimator, np.r_[x, 1e300 + x[:1]])
    assert messages == [] and np.isfinite(found).all()
    if kind in CLASSIFIERS:
        assert_allclose(found.sum(1), 1, rtol=1e-6)
    elif case == "degenerate y":
        assert_allclose(found[0, :-1], 3, rtol=1e-6)


@pytest.mark.parametrize("kind", REGRESSORS)
@settings(max_examples=3)
@given(st.sampled_from([1e-4, 1e6]), st.lists(st.sampled_from([1e-9, 1.0, 1e12]), min_size=2, max_size=2))
def test_units_do_not_matter(kind, unit, column_units):
    """Powers of two change no digit of the standardized values."""
    (x, y), unit, column_units = table(kind), 2 ** np.round(np.log2(unit)), 2 ** np.round(np.log2(column_units))
    scaled = quick(kind).fit(x * column_units, y * unit)
    assert_allclose(outputs(scaled, x * column_units) / unit, outputs(quick(kind).fit(x, y), x), rtol=1e-6)


@pytest.mark.parametrize("kind", CLASSIFIERS)
@pytest.mark.parametrize("names", [["pear", "apple", "fig"], [True, False], [40, -3, 7]], ids=str)
def test_labels(kind, names):
    x, index = make_blobs(60, centers=[[0, 9], [9, 0], [-9, -9]][: len(names)], random_state=0)
    y = np.array(names)[index]
    estimator = quick(kind, 16).fit(x, y)
    assert estimator.classes_.tolist() == sorted(names)
    assert_array_equal(estimator.predict(x), y, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in CLASSIFIERS), *((BaKerGPClassifier, {"route": r}) for r in ("variational", "neighbors"))],
)
def test_class_weights_set_the_odds_where_the_inputs_say_nothing(kind, options):
    x, y = np.zeros((100, 1)), np.arange(100) < 20
    for class_weight, expected in [(None, 0.2), ("balanced", 0.5), ({True: 16, False: 1}, 0.8)]:
        estimator = quick(kind, 40, class_weight=class_weight, **options).fit(x, y)
        assert estimator.predict_proba(x[:1])[0, 1] == pytest.approx(expected, abs=0.08)


ROUTES = [(BaKerGPRegressor, {"route": route}) for route in ("variational", "neighbors")]
ROUTES += [(kind, {}) for kind in REGRESSORS]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), ROUTES)
def test_several_targets_and_their_samples(kind, options):
    x, y = table(kind, 100)
    y = np.column_stack([y, 500 + 100 * x[:, 1]])
    estimator = quick(kind, 40, **options).fit(x, y)
    mean, std = estimator.predict(x[:3], return_std=True)
    assert estimator.score(x, y) > 0.8 and mean.shape == std.shape == (3, 2)
    samples = estimator.sample_y(x[:3], 4000)
    assert (abs(samples.mean(-1) - mean) < 4.5 * std / 4000**0.5).all()
    assert_allclose(samples.std(-1), std, rtol=4.5 / 4000**0.5)
    lower, upper = estimator.predict_interval(x[:3], 0.8)
    assert_allclose(
        ((lower[..., None] < samples) & (samples < upper[..., None])).mean(-1), 0.8, atol=4.5 * 0.4 / 4000**0.5
    )
    twins = estimator.sample_y(np.r_[x[:1], x[:1] + 1e-4], 50, observed=False)
    assert np.corrcoef(twins[:, 0])[0, 1] > 0.5 or kind is not BaKerGPRegressor


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [*ROUTES, (BaKerGPRegressor, {"route": "streaming"})])
def test_known_noise_and_zero_weights_discount_rows(kind, options):
    x, y = table(kind, 100)
    is_bad = np.arange(100) % 3 == 0
    spoiled = y + 3 * is_bad
    for discount in ({"noise": np.where(is_bad, 1e3, 0.01)}, {"sample_weight": ~is_bad}):
        estimator = quick(kind, 100 if kind is DKLBNRegressor else 40, **options).fit(x, spoiled, **discount)
        assert estimator.score(x, y) > 0.8
    latent = estimator.predict_distribution(x[:2]).variance.numpy()
    assert_allclose(estimator.predict(x[:2], True, noise=[1.0, 2.0])[1] ** 2, latent + np.array([1, 2]))
    with pytest.raises(ValueError, match="noise must be a number, or have shape"):
        estimator.predict(x, noise=np.ones(3))


@pytest.mark.parametrize("kind", [BaKerGPRegressor, BaKerGPClassifier, DKLBNRegressor, DKLBNClassifier])
def test_the_users_kernel_and_mean_are_trained_as_copies(kind):
    num_dims = 2 if "GP" in kind.__name__ else 16
    kernel, mean = BaKerKernel(num_dims, num_pairs=4), LinearMean(num_dims)
    with unchanged(kernel), unchanged(mean), our_warnings() as messages:
        model = quick(kind, kernel=kernel, mean=mean).fit(*table(kind)).model_
    assert messages == []
    assert isinstance(model.covar_module.base_kernel, BaKerKernel)
    assert not torch.equal(model.mean_module.weights.float(), mean.weights)
    with pytest.raises(TypeError, match="kernel must be None or a Kernel"):
        quick(kind, kernel="rbf").fit(*table(kind))


def test_the_route_follows_the_size_and_the_kernel():
    for n, kernel, route in [
        (50, None, "dense"),
        (3001, None, "neighbors"),
        (3001, RBFKernel(), "neighbors"),
        (3001, BaKerKernel(2, num_pairs=4), "streaming"),
    ]:
        assert quick(BaKerGPRegressor, 1, kernel=kernel).fit(*table(BaKerGPRegressor, n)).route_ == route
    assert quick(BaKerGPClassifier, 1).fit(*table(BaKerGPClassifier, 3001)).route_ == "neighbors"
    with pytest.raises(ValueError, match="is for regression"):
        BaKerGPClassifier(route="streaming").fit(*table(BaKerGPClassifier))
    with pytest.raises(ValueError, match="finitely many features"):
        BaKerGPRegressor(RBFKernel(), mean=ZeroMean(), route="streaming").fit(*table(BaKerGPRegressor))


def test_images_and_their_novelty():
    digits = load_digits()
    x, y = digits.images[digits.target < 4].astype(np.uint8), digits.target[digits.target < 4]
    estimator = DKLBNClassifier(max_steps=40, random_state=0).fit(x[:400], y[:400])
    assert estimator.score(x[400:], y[400:]) > 0.9
    strange = digits.images[digits.target >= 4][:200]
    scores = pickle.loads(pickle.dumps(estimator)).novelty_score(np.r_[x[-200:], strange])
    assert roc_auc_score(np.arange(400) >= 200, scores) > 0.9
    with pytest.raises(ValueError, match="must be n x 8 x 8, as in fit"):
        estimator.predict(x[:, :, :7])
    with pytest.raises(ValueError, match="channels come last"):
        DKLBNClassifier().fit(np.ones((8, 16, 16, 3)), np.arange(8) % 2)


def test_large_images_get_more_convolutions():
    model = quick(DKLBNRegressor, 1).fit(torch.rand(6, 3, 64, 48), np.arange(6.0)).model_
    assert sum(isinstance(layer, nn.Conv2d) for layer in model.modules()) == 3


@pytest.mark.parametrize("kind", [DKLBNRegressor, DKLBNClassifier])
def test_novelty_rises_away_from_a_table(kind):
    x, y = table(kind, 100)
    estimator = quick(kind).fit(x, y)
    far = estimator.novelty_score([[0, 6], [0, 60], [0, 1e5]])
    assert np.quantile(estimator.novelty_score(x), 0.95) < far[0] < far[1] < far[2]


@pytest.mark.parametrize("name", ["flat images", "grey images", "tokens", "baker layer"])
def test_the_users_extractor(name):
    x, y = np.random.default_rng(0).integers(0, 5, (30, 16)), np.arange(30) % 3
    if "images" in name:
        extractor, x = BatchNormExtractor.conv((1, 4, 4), num_features=3), x.reshape(30, 4, 4) if "grey" in name else x
    else:
        front = [nn.Embedding(5, 1), nn.Flatten()] if name == "tokens" else [BaKerLinear(16, 16)]
        extractor = BatchNormExtractor(nn.Sequential(*front, nn.BatchNorm1d(16), nn.Linear(16, 3)), num_features=3)
    with unchanged(extractor), our_warnings() as messages:
        estimator = quick(DKLBNClassifier, extractor=extractor).fit(x, y)
        assert estimator.predict_proba(x).shape == (30, 3) and estimator.novelty_score(x).shape == (30,)
    assert messages == [] and estimator.model_.extractor.num_features == 3
    with pytest.raises(TypeError, match="must be a torch.nn.Module"):
        DKLBNClassifier(torch.relu).fit(x, y)


@pytest.mark.parametrize("route", ["dense", "variational"])
def test_a_gp_for_three_classes_and_its_model(route):
    x, y = make_blobs(60, centers=[[0, 9], [9, 0], [-9, -9]], random_state=0)
    estimator = quick(BaKerGPClassifier, 5, route=route).fit(x, y)
    assert estimator.score(x, y) == 1
    with our_warnings():
        means = estimator.model_(estimator.model_inputs(x + 0.1)).mean
    assert_array_equal(means.argmax(0 if route == "dense" else 1), y)


@pytest.mark.parametrize("kernel", [ScaleKernel(RBFKernel()), LinearKernel()], ids=["shared", "linear"])
def test_several_targets_under_a_stock_kernel(kernel):
    x = table(BaKerGPRegressor)[0]
    estimator = quick(BaKerGPRegressor, 20, kernel=kernel, kl_weight=1.0).fit(x, 5 + x * [1, 10])
    assert_allclose(estimator.sample_y(x[:4], 20).mean(-1), 5 + x[:4] * [1, 10], atol=0.5)
    means = predict(estimator.model_, estimator.model_inputs(x)).mean.numpy().T
    assert_allclose(estimator.y_center_ + estimator.y_scale_ * means, estimator.predict(x))


@pytest.mark.parametrize("case", ["rounding", "wild input", "wild target", "heavy row"])
def test_one_odd_value_does_not_spoil_the_rest(case):
    (x, y), (new_x, new_y), options = table(BaKerGPRegressor, 100), table(BaKerGPRegressor, 1000, seed=1), {}
    if case == "rounding":
        x[:, 1], new_x[:, 1] = np.resize([0.3, 0.1 + 0.2], 100), np.float32(0.3)
    elif case == "wild input":
        x[0, 0] = 9999
    elif case == "wild target":
        y[0], options["noise"] = 1e5, np.r_[1e10, np.full(99, 0.01)]
        with pytest.warns(BaKerWarning, match="extreme targets"):
            quick(BaKerGPRegressor).fit(x, y)
    else:
        options["sample_weight"] = np.r_[1000, np.ones(99)]
    estimator = quick(BaKerGPRegressor, 45, kl_weight=1.0).fit(x, y, **options)
    lower, upper = estimator.predict_interval(new_x)
    assert estimator.score(new_x, new_y) > 0.9 and np.mean((lower < new_y) & (new_y < upper)) > 0.9


def test_a_network_learns_categories_that_were_measured_repeatedly():
    rng, category = np.random.default_rng(0), np.arange(300) % 30
    x, effect = np.eye(30)[category], rng.normal(size=30)[category]
    estimator = quick(BaKerNetRegressor, 200, kl_weight=0.01).fit(x, effect + 0.1 * rng.normal(size=300))
    assert estimator.score(x, effect) > 0.95


def test_a_rare_class_stays_rare():
    x, y = np.random.default_rng(0).normal(size=(400, 2)), np.arange(400) < 4
    estimator = quick(DKLBNClassifier, 60, beta=1.0).fit(x + 4 * y[:, None], y)
    assert estimator.predict_proba(x)[:, 1].mean() < 0.01


def test_a_frozen_extractor_stays_as_it_is():
    x, extractor = torch.rand(30, 3) * 100, BatchNormExtractor.mlp(3, num_draws=4)
    initialize_from_data(extractor, x)
    expected = extractor.requires_grad_(False).eval().network(x)
    with pytest.warns(BaKerWarning, match="all draws are equal"):
        estimator = quick(DKLBNRegressor, extractor=extractor).fit(x / 5, x[:, 0])
    assert torch.equal(estimator.model_.extractor.network(estimator.model_inputs(x)), expected)
    with pytest.raises(ValueError, match="the extractor stores 4"):
        estimator.set_params(num_draws=5).fit(x, x[:, 0])
    assert len(quick(DKLBNRegressor, num_draws=40).fit(x, x[:, 0]).predict_distribution(x).draw_means) == 40
