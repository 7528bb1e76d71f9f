"""The estimators' defaults against tuned baselines: ``python -m benchmarks estimators {scores,report}``.

Finished cells are kept, so a run resumes, and several processes can share one.
"""

from typing import Any

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits, load_wine
from sklearn.ensemble import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.svm import SVC

from gpytorch_baker import Prediction, estimators, initialize_from_data, predict

from . import command, data, gps
from .papers.tabular import CLASSIFICATION
from .papers.tabular import REGRESSION as REGRESSION_TABLES
from .report import table
from .store import Cell, Result, Store

REGRESSION = (*REGRESSION_TABLES, "mcycle")
MANY_CLASSES = ("digits", "cultivars", "wine-red-classes", "wine-white-classes", "cut")
OURS = ("BaKerGP", "BaKerNet", "DKLBN")
METHODS = dict.fromkeys(CLASSIFICATION, (*OURS, "SVC", "Logistic", "Boosting", "ExtraTrees"))
METHODS |= dict.fromkeys(MANY_CLASSES, ("BaKerGP", "SVC", "Logistic", "Boosting", "ExtraTrees"))
METHODS |= dict.fromkeys(REGRESSION, (*OURS, "Matern GP", "Boosting", "ExtraTrees"))
NUM_SPLITS, MAX_TRAIN, MAX_TEST = 5, 1500, 3000


def columns(name: str) -> tuple[Any, Any]:
    """``cultivars`` is scikit-learn's wine set. ``cut`` is that of the diamonds, from their seven numeric columns."""
    if name in ("digits", "cultivars"):
        return (load_digits if name == "digits" else load_wine)(return_X_y=True)
    if name == "cut":
        frame = data.frame("diamonds")
        return frame.select_dtypes("number"), pd.factorize(frame["cut"])[0]
    return data.table("series/mcycle") if name == "mcycle" else data.tabular(name.removesuffix("-classes"))


def load(name: str, seed: int) -> data.Split:
    """Four fifths of the distinct rows, or 1,500, to train on, in their own units."""
    rows = np.unique(np.column_stack(columns(name)), axis=0)
    rows = torch.from_numpy(rows[np.random.default_rng(seed).permutation(len(rows))])
    count = min(MAX_TRAIN, int(0.8 * len(rows)))
    train, test = rows[:count], rows[count : count + MAX_TEST]
    return data.Split(train[:, :-1], train[:, -1], test[:, :-1], test[:, -1])


def ours(method: str, is_regression: bool, seed: int) -> Any:
    return getattr(estimators, method + ("Regressor" if is_regression else "Classifier"))(random_state=seed)


def matern_gp(split: data.Split) -> Prediction:
    """GPyTorch's exact GP in float64, with Cholesky factors, trained to convergence by L-BFGS."""
    x, y = split.train_x.double(), split.train_y.double()
    model = gps.ExactGP(x, y, ScaleKernel(MaternKernel(2.5, ard_num_dims=x.size(-1)))).double()
    initialize_from_data(model, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=60, tolerance_change=1e-6, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = -mll(model(x), y)
        loss.backward()
        return loss

    with gpytorch.settings.max_cholesky_size(MAX_TRAIN):
        optimizer.step(closure)
    return predict(model, split.test_x.double())


def tuned(method: str, x: np.ndarray, y: np.ndarray, is_regression: bool) -> Any:
    """A scikit-learn baseline whose settings are chosen by three-fold cross-validation on the training rows."""
    boosting = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    trees = ExtraTreesRegressor if is_regression else ExtraTreesClassifier
    model, grid = {
        "SVC": (SVC(), {"C": [0.3, 3, 30], "gamma": np.array([0.1, 0.3, 1, 3]) / x.shape[1]}),
        "Logistic": (LogisticRegression(max_iter=1000), {"C": np.logspace(-3, 2, 11)}),
        "Boosting": (boosting(max_features=0.5, random_state=0), {"max_iter": [40, 150], "max_depth": [2, 6]}),
        "ExtraTrees": (trees(100, max_features=0.5, random_state=0), {"min_samples_leaf": [1, 3, 8]}),
    }[method]
    scoring = "neg_mean_squared_error" if is_regression else "roc_auc" if method == "SVC" else "neg_log_loss"
    if method == "SVC" and len(np.unique(y)) > 2:  # Platt's scaling of each pair of classes, coupled by libsvm
        best = GridSearchCV(model, grid, cv=3).fit(x, y).best_estimator_
        return best.set_params(probability=True, random_state=0).fit(x, y)
    if not is_regression and len(np.unique(y)) > 2:  # a fold may lack a rare class
        scoring, splits = lambda fit, x, y: -class_scores(fit, x, y)["nll"], KFold(3)
        return GridSearchCV(model, grid, scoring=scoring, cv=splits).fit(x, y).best_estimator_
    best = GridSearchCV(model, grid, scoring=scoring, cv=3).fit(x, y).best_estimator_
    return CalibratedClassifierCV(best, ensemble=False).fit(x, y) if method == "SVC" else best


def class_scores(model: Any, x: np.ndarray, y: np.ndarray) -> Result:
    """No probability counts as less than 1e-4, since a forest can say 0, and a class may be missing in training."""
    probs = model.predict_proba(x).astype(float).clip(1e-4, 1 - 1e-4)
    of_labels = (probs * (y[:, None] == model.classes_)).sum(1).clip(1e-4) / probs.sum(1)
    return {"nll": float(-np.log(of_labels).mean()), "accuracy": float(np.mean(model.classes_[probs.argmax(1)] == y))}


def score(name: str, method: str, seed: int) -> Result:
    """Regression scores are in units of the training targets' standard deviation."""
    split, is_regression = load(name, seed), name in REGRESSION
    unit = split.train_y.std().item()
    if method not in OURS:
        split, unit = data.standardized(split, is_regression), 1.0
    x, y, test_x, test_y = (part.numpy() for part in split)
    result: Result = {"rows": len(test_y)}
    if method == "Matern GP":
        prediction = matern_gp(split)
    elif method in OURS:
        model = ours(method, is_regression, seed).fit(x, y)
        prediction = model.predict_distribution(test_x) if is_regression else None
        result |= {"kl_weight": model.kl_weight_, "steps": model.n_iter_}
    else:
        model, prediction = tuned(method, x, y, is_regression), None
    if not is_regression:
        return result | class_scores(model, test_x, test_y)
    mean = model.predict(test_x) if prediction is None else prediction.mean.numpy()
    result["rmse"] = float(np.mean((mean - test_y) ** 2) ** 0.5 / unit)
    if prediction is not None:
        targets, (lower, upper) = split.test_y.double(), prediction.interval(0.95)
        result["nll"] = -prediction.log_prob(targets).mean().item() - float(np.log(unit))
        result["coverage"] = ((lower <= targets) & (targets <= upper)).double().mean().item()
    return result


def score_cell(name: str, method: str, seed: int) -> Cell:
    return Cell("estimators", f"{name}/{method}/{seed}", score, {"name": name, "method": method, "seed": seed})


def report(store: Store) -> str:
    def values(name: str, method: str, key: str) -> np.ndarray:
        results = store.results([score_cell(name, method, seed) for seed in range(NUM_SPLITS)])
        return np.array([result[key] for result in results if key in result])

    def means(names: tuple[str, ...], method: str, keys: tuple[str, ...]) -> list[str]:
        found = ([values(name, method, key) for key in keys] for name in names)
        return [" / ".join(f"{each.mean():.3f}" for each in entry if len(each) == NUM_SPLITS) for entry in found]

    rows = [[m, *means(REGRESSION, m, ("rmse", "nll", "coverage"))] for m in METHODS[REGRESSION[0]]]
    pairs = [[values(name, method, "nll") for method in ("BaKerGP", "Matern GP")] for name in REGRESSION]
    rows.append(
        [
            "NLL, BaKerGP minus Matern GP",
            *(f"{np.mean(a - b):+.3f} (p = {stats.ttest_rel(a, b).pvalue:.2g})" for a, b in pairs),
        ]
    )
    tables = [table(["RMSE / NLL / coverage", *REGRESSION], rows)]

    methods = METHODS[CLASSIFICATION[0]]
    ranked = [method for method in methods if method not in OURS[1:]]
    names = (*CLASSIFICATION, *MANY_CLASSES)
    losses = np.array([[values(name, method, "nll").mean() for name in names] for method in ranked])
    ranks = dict(zip(ranked, stats.rankdata(losses, axis=0).mean(1), strict=True))
    rows = [[name, *(means((name,), method, ("accuracy", "nll"))[0] for method in methods)] for name in names]
    rows.append(["Mean rank in NLL", *(f"{ranks[method]:.2f}" if method in ranks else "" for method in methods)])
    tables.append(table(["Accuracy / NLL", *methods], rows))
    return "\n\n".join(tables)


if __name__ == "__main__":
    cells = [score_cell(n, method, seed) for seed in range(NUM_SPLITS) for n in METHODS for method in METHODS[n]]
    command.main(__doc__, {"scores": cells}, report)
