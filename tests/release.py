"""Records what a release stores and documents, for ``compatibility/test_releases.py`` to hold every later one to.

At a release, run ``python -m tests.release``. It writes ``tests/stored/VERSION/``, which is never rewritten.
Models are kept in float64, so that their predictions can be compared closely on any CPU.
"""

import io
import lzma
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch import kernels as stock
from gpytorch import likelihoods
from sklearn.base import is_regressor

import gpytorch_baker
from gpytorch_baker import NoveltyScore, estimators, fit, freeze, predict
from gpytorch_baker.kernels import BaKerKernel, ClassifierKernel
from gpytorch_baker.likelihoods import GaussianSites
from gpytorch_baker.mlls import MonteCarloObjective
from gpytorch_baker.models import FieldGP, NearestNeighborGP, StructuralGP
from gpytorch_baker.nn import BatchNormExtractor

from .cases import CASES
from .cases.common import baker, exact, svgp, variational
from .helpers import documented_programs

STORED = Path(__file__).parent / "stored"
X = torch.linspace(-1, 1, 8, dtype=torch.float64).view(4, 2)
MODELS = {
    name: CASES[name]
    for name in (
        *("exact, scaled", "exact, gumbel", "exact, matern and laplacian", "exact, deep", "exact, expected"),
        *("exact, warped", "exact, warped baker", "exact, rbf + baker", "exact, used twice", "exact, no bridge"),
        *("exact, active dims", "exact, multitask", "exact, batch of tasks", "exact, inducing point kernel"),
        *("svgp, scaled", "svgp, deep", "svgp, expected", "svgp, warped", "stock strategy", "stock lmc", "decoupled"),
        *("unwhitened", "weight space", "lmc, weight space", "independent, batched", "exact, extractor"),
        *("dklbn, regression", "dklbn, binary", "dklbn, classes", "dklbn, baker head", "dklbn, input space"),
        *("dklbn, spectral conv", "dklbn, frozen layer", "dklbn, net", "exact dklbn, baker head"),
        *("exact dklbn, tasks", "net, regression", "net, tasks", "net, classes", "net, convolutional"),
        *("svgp, net and baker", "streaming", "exact, correlated prior", "exact, modulated baker", "net, ard"),
        *("exact, heteroskedastic", "svgp, shared field", "neighbors, shared field", "neighbors, tasks"),
    )
} | {
    "svgp, student": lambda: variational(svgp(baker()), likelihoods.StudentTLikelihood()),
    "exact, linear + baker": lambda: exact(stock.LinearKernel() + baker()),
    "exact, baker + linear": lambda: exact(baker() + stock.LinearKernel()),
    "exact, grid": lambda: exact(stock.GridInterpolationKernel(stock.RBFKernel(), 6, 2, [(-4, 4)] * 2)),
}


def mixture(prediction, y):
    return [prediction.draw_means, prediction.draw_variances, prediction.log_prob(y)]


def in_float64(case):
    case.both.double()
    case.x, case.y = case.x.double(), case.y.double() if case.y.is_floating_point() else case.y
    return case


def training_value(case):
    """The objective under the stored draw, which holds the KL."""
    torch.manual_seed(0)
    case.both.train()
    return case.objective().detach()


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def models():
    for name, make in MODELS.items():
        case = in_float64(make().fit())
        case.both.train().eval()
        frozen = freeze(case.model, case.likelihood, num_draws=2)
        record = {
            "case": pickle.dumps(case),
            "state": saved(case.both.state_dict()),
            "frozen": pickle.dumps(frozen),
            "frozen state": saved(frozen.state_dict()),
            "prediction": pickle.dumps(frozen.predict(X)),
            "mixture": mixture(frozen.predict(X), case.y[:4]),
            "objective": training_value(case),
        }
        yield name, record


def ready_made(name):
    """A model for ``fit``, before it. The second column has three levels."""
    t = torch.arange(24.0, dtype=torch.float64)
    x, y = torch.stack([t.sin(), t % 3], 1), (t % 4 == 0) + (t * t).cos()
    sites = GaussianSites(likelihoods.BernoulliLikelihood(), (y > 0).double())
    return {
        "field": lambda: FieldGP(x, y),
        "field, groups": lambda: FieldGP(x, y, groups=[1]),
        "field, outputs": lambda: FieldGP(x, y, outputs=1),
        "structural": lambda: StructuralGP(t, y, periods=[4], num_draws=2),
        "sites": lambda: NearestNeighborGP(x, sites.targets, sites, ClassifierKernel(x), max_exact_rows=3000).double(),
    }[name]()


def own_mixture(model):
    prediction = predict(model, model.train_inputs[0][:4], num_draws=2)
    return [prediction.draw_means, prediction.draw_variances, prediction.observed_mean]


def fitted_models():
    for name in ("field", "field, groups", "field, outputs", "structural", "sites"):
        model = fit(ready_made(name), max_steps=3)
        yield name, (pickle.dumps(model), saved(model.state_dict()), own_mixture(model))


def several_draws():
    case = in_float64(CASES["exact, used twice"]().fit())
    objective = MonteCarloObjective(case.mll, 3)
    return pickle.dumps(objective), case.x, case.y, objective(case.x, case.y).detach()


def novelty_parts():
    case = in_float64(CASES["dklbn, classes"]().fit())
    return NoveltyScore(case.model, case.x, case.likelihood)


def novelty():
    score = novelty_parts()
    return pickle.dumps(score), saved(score.state_dict()), score(3 * X)


def surrogate(name):
    from botorch.models.transforms import Normalize

    from gpytorch_baker.botorch import DKLBNGP, BaKerGP

    x = torch.rand(8, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y = (3 * x).sin()
    return {
        "BaKerGP": lambda: BaKerGP(x, y[:, :1], input_transform=Normalize(2), num_draws=3),
        "BaKerGP, two outputs": lambda: BaKerGP(x, y, torch.full_like(y, 0.01), num_draws=3),
        "BaKerGP, fields": lambda: BaKerGP(x, y[:, :1], heteroskedastic=True, amplitude=True, num_draws=3),
        "DKLBNGP": lambda: DKLBNGP(x, y[:, :1], extractor=BatchNormExtractor.mlp(2, widths=[4], num_draws=3)),
    }[name]()


def surrogate_mixture(model):
    posterior = model.posterior(X.abs(), observation_noise=True)
    return [posterior.mean.detach(), posterior.variance.detach()]


def surrogates():
    from botorch import fit_gpytorch_mll
    from gpytorch.mlls import ExactMarginalLogLikelihood

    for name in ("BaKerGP", "BaKerGP, two outputs", "BaKerGP, fields", "DKLBNGP"):
        model = surrogate(name)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model), optimizer_kwargs={"step_limit": 5})
        yield name, (pickle.dumps(model), saved(model.state_dict()), surrogate_mixture(model))


def answers(estimator, x):
    prediction = estimator.predict_distribution(x)
    found = [prediction.draw_means, prediction.draw_variances]
    if is_regressor(estimator):
        found += [*estimator.predict(x, return_std=True), *estimator.predict_interval(x), estimator.noise_]
    else:
        found += [estimator.predict_proba(x)]
    found += [estimator.novelty_score(x)] if hasattr(estimator, "novelty_score") else []
    return [torch.as_tensor(part) for part in found if part is not None]


def fitted_estimators():
    """Each route, with and without validation rows, known noise and uneven weights."""
    x = np.random.default_rng(0).normal(size=(40, 2))
    x[0, 1] = 1e3
    y, labels = np.sin(x[:, 0]), np.arange(40) % 3
    few, net = {"num_inducing": 4}, BatchNormExtractor.mlp(2, num_features=2, widths=[4], num_draws=2)
    for name, (estimator, data) in {
        "dense": (estimators.BaKerGPRegressor(), (x, y)),
        "dense, tempered, two targets": (estimators.BaKerGPRegressor(kl_weight=0.1), (x, np.c_[y, y**2])),
        "dense, known noise": (estimators.BaKerGPRegressor(), (x, y, None, np.linspace(0.01, 0.1, 40))),
        "dense, uneven weights": (estimators.BaKerGPRegressor(), (x, y, np.r_[100.0, np.ones(39)])),
        "streaming": (estimators.BaKerGPRegressor(BaKerKernel(2, num_pairs=2), route="streaming"), (x, y)),
        "variational": (estimators.BaKerGPRegressor(route="variational", **few), (x, np.c_[y, y**2])),
        "neighbors": (estimators.BaKerGPRegressor(route="neighbors"), (x, y)),
        "dense, counts": (estimators.BaKerGPRegressor(likelihood="negative_binomial"), (x, labels)),
        "neighbors, three classes": (estimators.BaKerGPClassifier(route="neighbors"), (x, labels)),
        "dense, two classes": (estimators.BaKerGPClassifier(), (x, y > 0)),
        "dense, three classes": (estimators.BaKerGPClassifier(), (x, labels)),
        "variational, two classes": (estimators.BaKerGPClassifier(route="variational", **few), (x, y > 0)),
        "variational, three classes": (estimators.BaKerGPClassifier(route="variational", **few), (x, labels)),
        "net": (estimators.BaKerNetRegressor((4, 3)), (x, y)),
        "net, few rows": (estimators.BaKerNetRegressor((4, 3)), (x[:12], y[:12])),
        "net, classes": (estimators.BaKerNetClassifier((4, 3)), (x, labels)),
        "dklbn": (estimators.DKLBNRegressor(net, beta=0.5, **few), (x, y)),
        "dklbn, classes": (estimators.DKLBNClassifier(net, **few), (x, labels)),
        "backbone": (estimators.DKLBNRegressor(torch.nn.Linear(2, 3)), (x, y)),
        "backbone, classes": (estimators.DKLBNClassifier(torch.nn.Linear(2, 3)), (x, labels)),
        "backbone, trained head": (
            estimators.DKLBNClassifier(torch.nn.Linear(2, 3), kernel=stock.RBFKernel(), **few),
            (x, labels),
        ),
    }.items():
        estimator.set_params(max_steps=5, num_draws=2, random_state=0).fit(*data)
        yield name, (pickle.dumps(estimator), answers(estimator, X.numpy()))


def served(estimator, x):
    """The estimator, its frozen module and a prediction, each with what it gives at ``x``."""
    frozen, prediction = estimator.freeze(), estimator.predict_distribution(x)
    return {
        "x": x.to_dict("list") if isinstance(x, pd.DataFrame) else x,
        "estimator": pickle.dumps(estimator),
        "answers": answers(estimator, x),
        "frozen": pickle.dumps(frozen),
        "frozen state": saved(frozen.state_dict()),
        "outputs": frozen(estimator.numeric_inputs(x)),
        "prediction": pickle.dumps(prediction),
        "summary": summary(prediction, is_regressor(estimator)),
    }


def summary(prediction, is_regression):
    return [prediction.observed_mean, prediction.quantile(0.9)] if is_regression else [prediction.probs]


def served_estimators():
    """Further rows, each named likelihood, frames, seasons, more rows than neighbours, and each kind of structure."""
    rng, regressor, classifier = np.random.default_rng(0), estimators.BaKerGPRegressor, estimators.BaKerGPClassifier
    x, wide, t = rng.normal(size=(40, 2)), rng.normal(size=(300, 6)), np.arange(100.0)[:, None]
    y, labels, season = np.sin(x[:, 0]), np.arange(40) % 3, np.sin(t[:, 0]) + t[:, 0] / 50 + 0.1 * wide[:100, 0]
    frame = pd.DataFrame({"a": np.where(labels, x[:, 0], np.nan), "b": np.array(list("uvw"))[labels]})
    frame["day"] = pd.date_range("2020-01-01", periods=40).strftime("%Y-%m-%d")
    visits = pd.DataFrame({"subject": np.repeat(list("abcdefgh"), 5), "week": np.arange(40.0) % 5})
    panel = visits.assign(week=np.tile(frame["day"][:35:7], 8))
    globe = pd.DataFrame({"lon": 90 * x[:, 0], "lat": 20 * x[:, 1]})
    sequences = rng.normal(size=(40, 2, 6))
    for name, (estimator, inputs, targets) in {
        "further rows": (regressor(), x, y),
        "further rows, neighbors": (regressor(route="neighbors"), x, y),
        "further rows, classes": (classifier(), x, labels),
        "poisson": (regressor(likelihood="poisson"), x, labels),
        "student_t": (regressor(likelihood="student_t"), x, y),
        "lognormal": (regressor(likelihood="lognormal"), x, np.exp(y)),
        "frame": (regressor(), frame, y + labels),
        "seasons": (regressor(), t, season),
        "seasons, neighbors": (regressor(route="neighbors"), t, season),
        "equal inputs, neighbors": (regressor(route="neighbors"), t % 3, season),
        "six columns, neighbors": (regressor(route="neighbors"), wide, np.sin(wide).sum(1)),
        "skewed noise": (regressor(), wide[:, :2], np.exp(wide[:, 2])),
        "logarithms": (regressor(), t, np.exp(season)),
        "groups": (regressor(), visits, y + np.arange(40) // 5),
        "panel": (regressor(), panel, y + np.arange(40) // 5),
        "missing targets": (regressor(), x, np.c_[y, np.where(labels, y, np.nan)]),
        "sphere": (regressor(coordinates=("lon", "lat")), globe, y),
        "sequences": (estimators.DKLBNClassifier(num_inducing=4), list(sequences), labels),
        "several labels": (estimators.DKLBNClassifier(torch.nn.Identity()), x, x > 0),
    }.items():
        estimator.set_params(max_steps=5, num_draws=2, random_state=0).fit(inputs, targets)
        if name.startswith("further"):
            estimator.partial_fit(inputs[:5] + 0.5, targets[:5])
        yield name, served(estimator, inputs[:4] + 0.25 if isinstance(inputs, np.ndarray) else inputs[:4])


def earlier_mixtures():
    """The mixtures of the states in ``format1.pt``, which that file does not hold."""
    for name, (state, _) in torch.load(STORED / "format1.pt", weights_only=True).items():
        model = CASES[name]().model
        model.load_state_dict(state)
        prediction = predict(model.double(), X, num_draws=2)
        yield name, [prediction.draw_means, prediction.draw_variances]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    folder = STORED / gpytorch_baker.__version__
    folder.mkdir()
    records = {
        "models": dict(models()),
        "fitted models": dict(fitted_models()),
        "several draws": several_draws(),
        "novelty": novelty(),
        "estimators": dict(fitted_estimators()),
        "earlier mixtures": dict(earlier_mixtures()),
        "surrogates": dict(surrogates()),  # last, as importing BoTorch changes GPyTorch's settings
    }
    (folder / "records.pkl.xz").write_bytes(lzma.compress(pickle.dumps(records)))
    (folder / "served.pkl.xz").write_bytes(lzma.compress(pickle.dumps(dict(served_estimators()))))
    (folder / "programs").mkdir()
    for name, code in documented_programs().items():
        (folder / "programs" / f"{name}.txt").write_text(code, encoding="utf-8")
