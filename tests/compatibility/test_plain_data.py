"""A pickled estimator is plain data, from which its model is built again."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_array_equal
from torch import nn

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor, DKLBNClassifier, DKLBNRegressor

from ..estimators.common import ALL, outputs, quick, table

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def reopened(estimator):
    """A copy through a pickle, and the names in that pickle of this package and of GPyTorch, or of torch's layers."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith(("gpytorch", "linear_operator", "torch.nn")):
                names.add(name)
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(estimator))).load(), names


def frame(count=48):
    rng, t = np.random.default_rng(0), np.arange(count)
    x = pd.DataFrame(
        {"month": pd.date_range("2020-01-01", periods=count, freq="MS"), "shop": rng.choice([*"abc"], count)}
    )
    return x.assign(size=np.where(t % 4, rng.normal(size=count), np.nan)), 1 + t % 12 + 3 * (x["shop"] == "a")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ALL),
        *((BaKerGPRegressor, {"route": route}) for route in ("neighbors", "streaming", "variational")),
        *((BaKerGPRegressor, {"likelihood": name}) for name in ("student_t", "lognormal", "negative_binomial")),
        (BaKerGPClassifier, {"route": "variational"}),
    ],
)
def test_it_names_only_its_own_class(kind, options):
    x, y = frame()
    estimator = quick(kind, **options).fit(x, y if "Regressor" in kind.__name__ else y % 3)
    twin, names = reopened(estimator)
    assert names == {kind.__name__}
    assert_array_equal(outputs(twin, x), outputs(estimator, x))


def test_only_the_users_modules_are_objects():
    x, y = table(BaKerGPRegressor)
    assert reopened(quick(DKLBNRegressor, extractor=nn.Linear(2, 3)).fit(x, y))[1] == {"DKLBNRegressor", "Linear"}
    trained = quick(DKLBNClassifier, extractor=nn.Linear(2, 3), kernel=RBFKernel()).fit(x, y > 0)
    twin, names = reopened(trained)
    assert names == {"DKLBNClassifier", "Linear"} | reopened(RBFKernel())[1]
    assert_array_equal(twin.novelty_score(x), trained.novelty_score(x))


@pytest.mark.parametrize(
    "change", [{}, {"route": "neighbors"}, {"noise": 0.1}, {"kernel": RBFKernel(), "noise": 0.1}], ids=str
)
def test_a_fit_that_has_gone_on_opens_as_it_was(change):
    x, y = frame(60)
    x, options = x[["month"]], {name: value for name, value in change.items() if name != "noise"}
    estimator = quick(BaKerGPRegressor, warm_start=True, kernel=options.pop("kernel", None)).fit(x[:40], y[:40])
    for noise in (change.get("noise"), None):
        estimator = reopened(estimator)[0].set_params(**options).fit(x[:55], y[:55], noise=noise)
        estimator.partial_fit(x[55:], y[55:])
        np.testing.assert_allclose(outputs(reopened(estimator)[0], x), outputs(estimator, x), rtol=1e-9)


def test_changes_to_the_parameters_are_stored_and_a_load_draws_nothing():
    x, y = table(BaKerGPRegressor)
    estimator = quick(BaKerGPRegressor).fit(x, y)
    before, state = estimator.predict(x + 9), torch.get_rng_state()
    with torch.no_grad():
        estimator.model_.mean_module.offset += 1
    twin = reopened(estimator.set_params(route="variational", likelihood="poisson"))[0]
    assert_array_equal(twin.predict(x + 9), estimator.predict(x + 9))
    assert (twin.predict(x + 9) > before).all() and torch.equal(torch.get_rng_state(), state)


def test_a_load_that_fails_says_why_and_changes_nothing():
    x, y = table(BaKerGPRegressor)
    estimator = quick(BaKerGPRegressor).fit(x, y)
    expected, state = estimator.predict(x), copy.deepcopy(quick(BaKerGPRegressor).fit(x, -y).__getstate__())
    del state["_predictor"]["parts"]["state"]["model.mean_module.offset"]
    with pytest.raises(RuntimeError, match="(?s)cannot be rebuilt.*mean_module.offset"):
        estimator.__setstate__(state)
    assert_array_equal(estimator.predict(x), expected)
