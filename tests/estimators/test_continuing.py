"""``partial_fit`` and ``warm_start`` of the GP estimators."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import make_blobs
from sklearn.metrics import log_loss

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor

from ..helpers import assert_mean_near

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROUTES = ("dense", "neighbors", "streaming", "variational")


def waves(count, num_targets=1):
    x = 4 * torch.rand(count, 2).double().numpy()
    y = 10 + 3 * np.sin(2 * x[:, :num_targets]) + 0.2 * torch.randn(count, num_targets).numpy()
    return x, y.squeeze()


def quick(kind=BaKerGPRegressor, **options):
    return kind(**{"max_steps": 5, "kl_weight": 1.0, "num_inducing": 16, "random_state": 0} | options)


@pytest.mark.parametrize(
    ("route", "num_targets"), [*((route, 1) for route in ROUTES), ("dense", 2), ("variational", 2)]
)
def test_a_row_moves_the_prediction_at_its_input_by_bayes_rule(route, num_targets):
    (x, y), new = waves(40, num_targets), np.array([[4.5, 1.0]])
    estimator = quick(route=route, num_draws=1).fit(x, y)
    estimator._predictor.shape = None  # so that the predicted noise is the Gaussian one that a row is taken with
    before, target = estimator.predict_distribution(new), y[:1] + 5
    share = (before.variance / (before.variance + (before.observed_variance - before.variance) / 3)).numpy()
    after = estimator.partial_fit(new, target, sample_weight=[3]).predict_distribution(new)
    assert_allclose(after.mean, before.mean.numpy() + share * (target - before.mean.numpy()), rtol=1e-3)
    assert_allclose(after.variance, before.variance * (1 - share), rtol=0.02)

    estimator.partial_fit(x[:5] + 0.1, y[:5], noise=0.5)
    expected = estimator.predict(x, return_std=True)
    assert_allclose(pickle.loads(pickle.dumps(estimator)).predict(x, return_std=True), expected, rtol=1e-6)
    assert_allclose(estimator.freeze()(estimator.numeric_inputs(x))[0], expected[0], rtol=1e-6)
    assert estimator.sample_y(x[:3], 2).shape == (3, *y.shape[1:], 2)


def test_in_parts_it_equals_a_model_with_all_rows():
    x, y = waves(60)
    parts = quick(kernel=MaternKernel()).partial_fit(x[:30], y[:30])
    whole = copy.deepcopy(parts)
    targets = torch.tensor((y - whole.y_center_) / whole.y_scale_)
    whole.model_.set_train_data(whole.model_inputs(x), targets, strict=False)
    for rows in (slice(30, 31), slice(31, 60)):
        parts.partial_fit(x[rows], y[rows])
    assert_allclose(parts.predict(x + 0.1, return_std=True), whole.predict(x + 0.1, return_std=True), rtol=1e-8)


@pytest.mark.parametrize(("route", "num_classes"), [("dense", 2), ("dense", 3), ("neighbors", 3), ("variational", 2)])
def test_a_classifier_learns_a_new_region(route, num_classes):
    x, blob = make_blobs(160, centers=[[0, 0], [4, 0], [0, 4], [7, 0]], cluster_std=0.4, random_state=0)
    y, is_old = np.array(["a", "b", "abc"[num_classes - 1], "a"])[blob], blob < 3
    estimator = quick(BaKerGPClassifier, route=route, max_steps=20).fit(x[is_old], y[is_old])
    new, labels = x[~is_old], y[~is_old]
    before = log_loss(labels[20:], estimator.predict_proba(new[20:]), labels=estimator.classes_)
    estimator.partial_fit(new[:20], labels[:20])
    assert log_loss(labels[20:], estimator.predict_proba(new[20:]), labels=estimator.classes_) < min(before, 0.3)
    assert estimator.score(x[is_old], y[is_old]) > 0.95
    with pytest.raises(ValueError, match="has not seen the class 'z'"):
        estimator.partial_fit(new[:1], ["z"])


def test_a_count_gives_the_moments_of_its_posterior():
    x, new = 4 * torch.rand(40, 2).numpy(), np.array([[5.0, 5.0]])
    estimator = quick(likelihood="poisson", num_draws=1).fit(x, torch.poisson(torch.tensor(3 + x[:, 0])).numpy())
    before = estimator.predict_distribution(new)
    f = before.mean + before.stddev * torch.linspace(-8, 8, 2001).double()
    weights = (12 * f - f.exp() - (f - before.mean).square() / (2 * before.variance)).softmax(0)
    after = estimator.partial_fit(new, [12]).predict_distribution(new)
    assert_allclose([after.mean[0], after.variance[0]], [weights @ f, weights @ (f - weights @ f) ** 2], rtol=0.01)


def test_bad_rows_change_nothing():
    x, y = waves(30)
    frame = pd.DataFrame({"a": x[:, 0], "kind": np.where(x[:, 1] > 2, "u", "v")})
    estimator = quick().fit(frame, y).partial_fit(pd.DataFrame({"a": [np.nan], "kind": ["w"]}), y[:1])
    expected = estimator.predict(frame)
    for message, arguments in [("NaN", [frame[:1], [np.nan]]), ("1 columns", [frame[:2], np.ones((2, 2))])]:
        with pytest.raises(ValueError, match=message):
            estimator.partial_fit(*arguments)
    with pytest.raises(ValueError, match="likelihood has changed"):
        estimator.set_params(likelihood="lognormal").partial_fit(frame, y)
    assert_array_equal(estimator.predict(frame), expected)


@pytest.mark.parametrize(
    "options",
    [*({"route": route} for route in ROUTES), {"likelihood": "student_t"}, {"kind": BaKerGPClassifier}],
    ids=str,
)
def test_a_warm_start_goes_on_from_the_fitted_parameters(options):
    x, y = waves(80)
    y = y > 10 if "kind" in options else y
    estimator = quick(max_steps=15, warm_start=True, **options).fit(x[:60], y[:60])
    model, state = estimator.model_, copy.deepcopy(estimator.model_.state_dict())
    estimator.partial_fit(x[:1] + 1, y[:1]).set_params(learning_rate=1e-9, max_steps=1).fit(x, y)
    assert estimator.model_ is not model and not estimator._predictor.new_rows
    for name, value in estimator.model_.named_parameters():
        if "natural" not in name:  # q(u) has a step of its own
            torch.testing.assert_close(value, state[name], atol=1e-6, rtol=1e-6, msg=name)
    if options.get("route", "dense") != "variational":
        assert len(estimator.model_.train_inputs[0]) == 80
    with pytest.raises(ValueError, match="differ from the fit's|take several targets"):
        estimator.fit(x, np.arange(80) % 3 if "kind" in options else np.c_[y, y])


def test_a_warm_start_takes_a_dataset_as_it_does_arrays():
    x, y = waves(30)
    dataset = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    fits = quick(warm_start=True).fit(dataset).fit(dataset), quick(warm_start=True).fit(x, y).fit(x, y)
    assert_allclose(*(fit.predict(x) for fit in fits))


def test_a_warm_start_may_move_to_the_neighbours_but_not_to_inducing_points():
    x, y = waves(120)
    estimator = quick(max_steps=30, warm_start=True).fit(x[:50], y[:50])
    assert estimator.set_params(route="neighbors").fit(x[:80], y[:80]).score(x[80:], y[80:]) > 0.9
    with pytest.raises(ValueError, match="cannot continue"):
        estimator.set_params(route="variational").fit(x, y)


@pytest.mark.parametrize(("route", "num_targets"), [("dense", 1), ("dense", 2), ("neighbors", 1), ("variational", 2)])
def test_the_covariance_is_that_of_the_samples(route, num_targets):
    x, y = waves(30, num_targets)
    estimator, new = quick(route=route, num_draws=2).fit(x, y), 4 + 0.3 * x[:3]
    samples = np.stack([estimator.sample_y(new, 64, seed, observed=False) for seed in range(30)])
    deviations = torch.tensor(samples - estimator.predict(new)[..., None]).movedim(1, -2)
    assert_mean_near(deviations @ deviations.mT / 64, torch.tensor(estimator.predict_covariance(new)))


def test_new_weights_count_in_the_units_of_the_fits():
    (x, y), new = waves(40), np.array([[4.5, 1.0]])
    results = [
        quick().fit(x, y, np.full(40, unit)).partial_fit(new, [20.0], [unit]).predict(new)
        for unit in (1, 2**-10, 2**10)
    ]
    assert_allclose(results[1:], results[:1] * 2, rtol=1e-6)


def test_known_noise_on_neighbours_with_a_stock_kernel_and_in_a_warm_start():
    x, y = waves(40)
    estimator = quick(kernel=MaternKernel(), route="neighbors", warm_start=True)
    assert estimator.fit(x, y, noise=0.04).fit(x, y, noise=0.04).score(x, y) > 0.9
