"""The default GP on data frames and counts, against boosting: ``python -m benchmarks frames {scores,report}``.

Finished cells are kept, so a run resumes, and several processes can share ``scores``. It needs the ``benchmark`` extra.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, mean_squared_error
from sklearn.model_selection import KFold, train_test_split
from sklearn.preprocessing import OrdinalEncoder

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor

from . import command, data
from .report import table
from .scoring import LEVELS, quantile_scores
from .store import Cell, Result, Store

TARGETS = {"mpg": "mpg", "diamonds": "price", "titanic": "survived", "bikes": "rentals", "randhie": "mdvis"}
COUNTS = ("bikes", "randhie")
METHODS = dict.fromkeys(("mpg", "diamonds", "titanic"), ("BaKerGP", "CatBoost", "Boosting"))
METHODS |= dict.fromkeys(COUNTS, ("BaKerGP", "Boosting"))
NUM_SPLITS = 5


def load(name: str, seed: int) -> list[Any]:
    """The training and the test frame, and their targets. A random fifth of the rows is for the test."""
    if name == "randhie":
        from statsmodels.datasets import randhie

        frame = randhie.load_pandas().data
    else:
        frame = data.frame(name)
    y = frame.pop(TARGETS[name]).to_numpy()
    return train_test_split(frame, y, test_size=0.2, random_state=seed)


def for_trees(train: pd.DataFrame, test: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Text as integer codes, of which the last is for missing and unseen levels, and dates as calendar columns."""
    frames = [train.copy(), test.copy()]
    for frame in frames:
        for name in frame.select_dtypes("datetime"):
            time = frame.pop(name).dt
            frame["hour"], frame["weekday"], frame["day_of_year"] = time.hour, time.weekday, time.dayofyear
            frame["days"] = time.year * 366 + time.dayofyear + time.hour / 24
    text = list(frames[0].select_dtypes(exclude=["number", "bool"]))
    options = {"handle_unknown": "use_encoded_value", "unknown_value": 254, "encoded_missing_value": 254}
    for name in text:
        encoder = OrdinalEncoder(max_categories=250, **options).fit(frames[0][[name]])
        for frame in frames:
            frame[name] = encoder.transform(frame[[name]])[:, 0].astype(int)
    return frames[0], frames[1], text


def folds(x: pd.DataFrame) -> list[tuple[np.ndarray, np.ndarray]]:
    """Five folds of a small frame, and the first of them for a large one."""
    return list(KFold(5, shuffle=True, random_state=0).split(x))[: 5 if len(x) < 5000 else 1]


def boosting(x: pd.DataFrame, y: np.ndarray, text: list[str], loss: str, **options: Any) -> Any:
    """``HistGradientBoosting``. Validation chooses the size of the trees, unless it is given, and their number."""
    kind = HistGradientBoostingClassifier if loss == "log_loss" else HistGradientBoostingRegressor
    metric = {
        "log_loss": log_loss,
        "squared_error": mean_squared_error,
        "poisson": mean_poisson_deviance,
        "quantile": lambda y, values: mean_pinball_loss(y, values, alpha=options["quantile"]),
    }[loss]
    is_small, results = len(x) < 5000, []
    for leaves in [options.pop("max_leaf_nodes")] if "max_leaf_nodes" in options else (4, 31) if is_small else (31, 95):
        model = kind(loss=loss, max_iter=150 if is_small else 400, max_leaf_nodes=leaves, **options)
        model.set_params(categorical_features=text or None, early_stopping=False, min_samples_leaf=10, random_state=0)
        curves = []
        for fit, held in folds(x):
            fitted = clone(model).fit(x.iloc[fit], y[fit])
            stages = (fitted.staged_predict_proba if loss == "log_loss" else fitted.staged_predict)(x.iloc[held])
            curves.append([metric(y[held], values) for step, values in enumerate(stages, 1) if step % 10 == 0])
        curve = np.mean(curves, 0)
        results.append((curve.min(), model.set_params(max_iter=10 * (int(curve.argmin()) + 1))))
    return min(results, key=lambda result: result[0])[1].fit(x, y)


def catboost(x: pd.DataFrame, y: np.ndarray, text: list[str], loss: str) -> Any:
    """Validation chooses the depth and the number of trees."""
    from catboost import CatBoost

    fixed = {"loss_function": loss, "cat_features": text, "one_hot_max_size": 16, "learning_rate": 0.05}
    fixed |= {"thread_count": 1, "verbose": False, "allow_writing_files": False, "random_seed": 0}
    results = []
    for depth, count in ((4, 500), (6, 500)) if len(x) < 5000 else ((6, 2000), (8, 1500)):
        curves = []
        for fit, held in folds(x):
            model = CatBoost(fixed | {"depth": depth, "iterations": count})
            model.fit(x.iloc[fit], y[fit], eval_set=(x.iloc[held], y[held]))
            curves.append(model.get_evals_result()["validation"][loss])
        curve = np.mean(curves, 0)
        results.append((curve.min(), {"depth": depth, "iterations": int(curve.argmin()) + 1}))
    return CatBoost(fixed | min(results, key=lambda result: result[0])[1]).fit(x, y)


def probabilities(method: str, x: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, seed: int) -> np.ndarray:
    if method == "BaKerGP":
        return BaKerGPClassifier(random_state=seed).fit(x, y).predict_proba(test)
    x, test, text = for_trees(x, test)
    if method == "CatBoost":
        return catboost(x, y, text, "Logloss").predict(test, prediction_type="Probability")
    return boosting(x, y, text, "log_loss").predict_proba(test)


def mean_and_quantiles(
    method: str, x: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, is_count: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    places = [0, -1] if is_count else list(range(len(LEVELS)))  # counts are scored by their interval alone
    quantiles = np.zeros((len(test), len(LEVELS)))
    if method == "BaKerGP":
        model = BaKerGPRegressor(likelihood="negative_binomial" if is_count else "gaussian", random_state=seed)
        prediction = model.fit(x, y).predict_distribution(test)
        quantiles[:, places] = prediction.quantile([LEVELS[place] for place in places]).numpy().T
        return prediction.observed_mean.numpy(), quantiles
    x, test, text = for_trees(x, test)
    if method == "CatBoost":
        center, scale = y.mean(), y.std()
        model = catboost(x, (y - center) / scale, text, "RMSEWithUncertainty")
        mean, variance = model.predict(test, prediction_type="RMSEWithUncertainty").T
        quantiles = center + scale * stats.norm.ppf(LEVELS, mean[:, None], variance[:, None] ** 0.5)
        return catboost(x, y, text, "RMSE").predict(test), quantiles
    model = boosting(x, y, text, "poisson" if is_count else "squared_error")
    for place in places:
        options = {"quantile": LEVELS[place]} | ({} if is_count else {"max_leaf_nodes": model.max_leaf_nodes})
        quantiles[:, place] = boosting(x, y, text, "quantile", **options).predict(test)
    return model.predict(test), quantiles if is_count else np.sort(quantiles)


def score(name: str, method: str, seed: int) -> Result:
    x, test, y, test_y = load(name, seed)
    if name == "titanic":
        probs = probabilities(method, x, y, test, seed)
        return {"nll": log_loss(test_y, probs), "accuracy": float(np.mean(probs.argmax(1) == test_y))}
    mean, quantiles = mean_and_quantiles(method, x, y, test, name in COUNTS, seed)
    result = quantile_scores(test_y, quantiles)
    if name in COUNTS:
        del result["crps"]
        return result | {"deviance": mean_poisson_deviance(test_y, mean)}
    is_covered = (quantiles[:, 0] <= test_y) & (test_y <= quantiles[:, -1])
    thirds = [float(is_covered[rows].mean()) for rows in np.array_split(mean.argsort(), 3)]
    return result | {"rmse": mean_squared_error(test_y, mean) ** 0.5, "coverage_by_third": thirds}


def cell(name: str, method: str, seed: int) -> Cell:
    return Cell("frames", f"{name}/{method}/{seed}", score, {"name": name, "method": method, "seed": seed})


def report(store: Store) -> str:
    def entry(name: str, method: str, keys: tuple[str, ...]) -> str:
        results = store.results([cell(name, method, seed) for seed in range(NUM_SPLITS)])
        if len(results) < NUM_SPLITS:
            return ""
        return " / ".join(f"{v:.4g}" for key in keys for v in np.atleast_1d(np.mean([r[key] for r in results], 0)))

    groups = [
        ("RMSE / CRPS", ("mpg", "diamonds"), ("rmse", "crps")),
        ("Coverage in the lowest / middle / highest third", ("mpg", "diamonds"), ("coverage_by_third",)),
        ("Accuracy / NLL", ("titanic",), ("accuracy", "nll")),
        ("Poisson deviance / interval score / coverage", COUNTS, ("deviance", "interval_score", "coverage")),
    ]
    return "\n\n".join(
        table([title, *names], [[m, *(entry(name, m, keys) for name in names)] for m in METHODS[names[0]]])
        for title, names, keys in groups
    )


if __name__ == "__main__":
    cells = [cell(name, method, seed) for seed in range(NUM_SPLITS) for name in METHODS for method in METHODS[name]]
    command.main(__doc__, {"scores": cells}, report)
