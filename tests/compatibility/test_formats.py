"""What each release stored must load, whole, and predict the same.

To add the files of a new format: ``python -m tests.compatibility.test_formats``. Never rewrite those of a released one.
"""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from sklearn.base import clone, is_regressor
from torch.testing import assert_close

from gpytorch_baker import estimators, predict
from gpytorch_baker._utils.upgrades import STATE_FORMAT
from gpytorch_baker.kernels import BaKerKernel

from ..cases import CASES

STORED = Path(__file__).parents[1] / "stored"
FORMATS = sorted(int(path.stem.removeprefix("format")) for path in STORED.glob("format*.pt"))
NAMES = [
    "exact, scaled",
    "svgp, stationary",
    "exact, deep",
    "exact, expected",
    "exact, warped",
    "weight space",
    "dklbn, baker head",
    "dklbn, input space",
    "dklbn, spectral conv",
    "net, convolutional",
    "streaming",
    "exact, heteroskedastic",
    "svgp, shared field",
    "neighbors, shared field",
]
X = torch.linspace(-1, 1, 8).view(4, 2)


def one_draw(model):
    """The stored draw. Fresh ones depend on torch's generator, which may change between its versions."""
    output = model.eval()(X)
    return (output,) if isinstance(output, torch.Tensor) else (output.mean.detach(), output.variance.detach())


@pytest.mark.filterwarnings("ignore:In eval mode")
@pytest.mark.parametrize("version", FORMATS)
def test_stored_states_load(version):
    for name, (state, expected) in torch.load(STORED / f"format{version}.pt", weights_only=True).items():
        model = CASES[name]().model
        model.load_state_dict(state)
        assert_close(one_draw(model), expected, rtol=1e-3, atol=1e-4)
        assert predict(model, X, num_draws=2).variance.isfinite().all()


@pytest.mark.parametrize("version", FORMATS)
def test_pickles_load(version):
    kernel, expected = pickle.loads((STORED / f"format{version}.pkl").read_bytes())
    assert_close(kernel.features(X), expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("version", FORMATS)
def test_estimators_load(version):
    stored = pickle.loads(lzma.decompress((STORED / f"estimators{version}.pkl.xz").read_bytes()))
    assert {type(estimator).__name__ for estimator, _, _ in stored} == set(estimators.__all__)
    for estimator, x, expected in stored:
        assert_close(answers(estimator, x), expected, rtol=1e-3, atol=1e-3)
        assert clone(estimator).get_params().keys() == estimator.get_params().keys()


def answers(estimator, x):
    found = [*estimator.predict(x, return_std=True)] if is_regressor(estimator) else [estimator.predict_proba(x)]
    return [*found, estimator.novelty_score(x)] if hasattr(estimator, "novelty_score") else found


def fitted_estimators():
    """One of each class, route and default network, and small."""
    x, images, labels = torch.randn(30, 2).numpy(), torch.rand(30, 1, 2, 2).numpy(), list("abc" * 10)
    y, few = x[:, 0] ** 2, {"num_inducing": 4}
    months, counts = np.datetime64("2020-01") + np.arange(30), np.arange(30) % 12
    mixed = np.array([months.tolist(), labels, np.where(counts % 3, x[:, 0], np.nan)], dtype=object).T
    for estimator, inputs, targets in [
        (estimators.BaKerGPRegressor(), x, x**2),
        (estimators.BaKerGPRegressor(BaKerKernel(2, num_pairs=2), route="streaming"), x, y),
        (estimators.BaKerGPRegressor(route="variational", **few), x, y),
        (estimators.BaKerGPRegressor(route="neighbors"), x, y),
        (estimators.BaKerGPRegressor(likelihood="negative_binomial"), mixed, counts),
        (estimators.BaKerGPRegressor(likelihood="student_t"), months[:, None], counts),
        (estimators.BaKerGPClassifier(), x, labels),
        (estimators.BaKerGPClassifier(route="neighbors"), mixed, counts % 3),
        (estimators.BaKerGPClassifier(route="variational", **few), x, y > 1),
        (estimators.BaKerNetRegressor((4, 3)), x, y),
        (estimators.BaKerNetClassifier((4, 3)), x, labels),
        (estimators.DKLBNRegressor(**few), x, y),
        (estimators.DKLBNClassifier(**few), images, labels),
    ]:
        estimator.set_params(max_steps=5, num_draws=2, random_state=0).fit(inputs, targets)
        yield estimator, inputs[:3], answers(estimator, inputs[:3])


def test_a_newer_format_is_refused():
    kernel = BaKerKernel(2)
    state = kernel.state_dict()
    state["bridge._extra_state"][0] += 1
    with pytest.raises(RuntimeError, match="Upgrade"):
        kernel.load_state_dict(state)
    kernel.bridge._format += 1
    with pytest.raises(RuntimeError, match="Upgrade"):
        pickle.loads(pickle.dumps(kernel))


def test_a_newer_estimator_is_refused(monkeypatch):
    estimator = estimators.BaKerGPRegressor(RBFKernel(), random_state=0).fit(X, X[:, 0])
    monkeypatch.setattr(estimators.storage, "STATE_FORMAT", STATE_FORMAT + 1)
    with pytest.raises(RuntimeError, match="Upgrade"):
        pickle.loads(pickle.dumps(estimator))


if __name__ == "__main__":
    torch.manual_seed(0)
    models = {name: CASES[name]().fit().model for name in NAMES}
    torch.save({name: (m.state_dict(), one_draw(m)) for name, m in models.items()}, STORED / f"format{STATE_FORMAT}.pt")
    kernel = BaKerKernel(2, num_pairs=2)
    (STORED / f"format{STATE_FORMAT}.pkl").write_bytes(pickle.dumps((kernel, kernel.features(X).detach())))
    (STORED / f"estimators{STATE_FORMAT}.pkl.xz").write_bytes(lzma.compress(pickle.dumps(list(fitted_estimators()))))
