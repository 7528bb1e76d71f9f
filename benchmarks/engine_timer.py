"""Fits one method to one case, for ``benchmarks.engine``, and prints a line of JSON. Arguments: METHOD CASE DATA."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import make_friedman1
from sklearn.metrics import log_loss

from gpytorch_baker import fit, predict
from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor
from gpytorch_baker.models import FieldGP


def load(case: str, seed: int, folder: Path) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]:
    """The inputs, the targets, the training rows and the test rows."""
    generator = np.random.default_rng(seed)
    if case == "100 rows":
        x, y = make_friedman1(1100, noise=1.0, random_state=seed)
        return pd.DataFrame(x), y, np.arange(100), np.arange(100, 1100)
    if case == "100 points":
        t = np.arange(112)
        y = 0.05 * t + np.sin(2 * np.pi * t / 12) + 0.3 * generator.normal(size=112)
        return pd.DataFrame({"month": pd.date_range("2000", periods=112, freq="MS")}), y, t[:100], t[100:]
    if case == "a million rows":  # a chirp whose noise varies tenfold
        x = generator.random((1_002_000, 2))
        y = np.sin(30 * x[:, 0] ** 2) * np.cos(5 * x[:, 1]) + 0.03 * 10 ** x[:, 1] * generator.normal(size=len(x))
        return pd.DataFrame(x), y, np.arange(2000, len(x)), np.arange(2000)
    frame = pd.read_csv(folder / ("suite" if "-" in case else "large") / f"{case}.csv.gz")
    order, size = generator.permutation(len(frame)), min(len(frame) // 5, 3000)
    if "-" in case:
        train, test = order[size : size + 4000], order[:size]
    else:  # as in benchmarks.large
        train, test = order[: int(0.64 * len(order))], order[int(0.8 * len(order)) :]
    return frame.drop(columns="target"), frame["target"].to_numpy(), train, test


class Core:
    """``fit(FieldGP(x, y))`` on the columns as they are."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> None:
        self.model = fit(FieldGP(torch.tensor(x.to_numpy(float)), torch.tensor(y)))

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        return predict(self.model, torch.tensor(x.to_numpy(float))).mean.numpy()


def build(method: str, has_classes: bool, seed: int, texts: list[Any]) -> Any:
    if method == "CatBoost":
        from catboost import CatBoostClassifier, CatBoostRegressor

        options = {"thread_count": 1, "verbose": False, "allow_writing_files": False}
        return (CatBoostClassifier if has_classes else CatBoostRegressor)(
            cat_features=texts, random_seed=seed, **options
        )
    if method == "RealMLP":  # its tuned defaults. It holds out a fifth of the rows, and keeps the best of 256 epochs
        from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

        options = {"device": "cpu", "n_threads": 1, "random_state": seed}
        if has_classes:  # as its manual advises where probabilities count
            return RealMLP_TD_Classifier(val_metric_name="cross_entropy", use_ls=False, **options)
        return RealMLP_TD_Regressor(**options)
    BaKerGPRegressor(max_steps=1).fit(np.eye(5), np.arange(5))  # torch imports much in its first step
    return (
        Core(seed)
        if method == "FieldGP"
        else (BaKerGPClassifier if has_classes else BaKerGPRegressor)(random_state=seed)
    )


def measure(method: str, case: str, seed: int, folder: Path) -> dict[str, float]:
    """The error is the log loss, or the RMSE in standard deviations of the training targets."""
    (x, y, train, test), has_classes = load(case, seed, folder), case.startswith("cls-")
    texts = list(x.select_dtypes(exclude=["number", "datetime"]))
    x = x.fillna(dict.fromkeys(texts, "")) if method in ("CatBoost", "RealMLP") else x
    if method == "RealMLP":  # it takes no missing number
        x = x.fillna(x.iloc[train].median(numeric_only=True)).astype(dict.fromkeys(texts, "category"))
    model, train_x, test_x = build(method, has_classes, seed, texts), x.iloc[train], x.iloc[test]
    answer = model.predict_proba if has_classes else model.predict
    start = time.process_time()
    model.fit(train_x, y[train])
    middle, found = time.process_time(), answer(test_x)
    result = {"fit": middle - start, "predict": time.process_time() - middle}
    if case == "a million rows":
        import resource  # not on Windows

        result["megabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    if has_classes:
        return result | {"error": log_loss(y[test], found, labels=model.classes_)}
    return result | {"error": np.mean((found - y[test]) ** 2) ** 0.5 / y[train].std()}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2], 0, Path(sys.argv[3]))))
