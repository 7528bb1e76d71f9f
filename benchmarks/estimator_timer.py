"""Times the default GP estimators of whichever ``gpytorch_baker`` is on the path: ``estimator_timer.py SEED``.

``benchmarks.speed`` runs it in turns on this checkout and on release 0.2.1. It prints one line of JSON.
"""

import json
import statistics
import sys
import time
import timeit

import numpy as np
import torch
from sklearn.datasets import make_friedman1

from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor


def measure(is_regression: bool, n: int, seed: int, max_steps: int | None = None) -> dict[str, float]:
    """On Friedman's first function of ten columns. The two classes lie on either side of its median."""
    x, y = make_friedman1(n + 1000, noise=1.0, random_state=seed)
    y = y if is_regression else (y > np.median(y)).astype(int)
    model = (BaKerGPRegressor if is_regression else BaKerGPClassifier)(max_steps=max_steps, random_state=seed)
    start = time.perf_counter()
    model.fit(x[:n], y[:n])
    result = {"fit": time.perf_counter() - start}
    result["nll"] = -model.predict_distribution(x[n:]).log_prob(torch.from_numpy(y[n:])).mean().item()
    calls = {"one row": lambda: model.predict(x[-1:])}
    if is_regression:
        calls["one row, with its deviation"] = lambda: model.predict(x[-1:], return_std=True)
    return result | {name: statistics.median(timeit.repeat(call, number=1, repeat=21)) for name, call in calls.items()}


if __name__ == "__main__":
    tasks, seed = {"regression": True, "classes": False}, int(sys.argv[1])
    for task in tasks.values():
        measure(task, 30, seed, max_steps=3)  # a warm-up
    print(json.dumps({f"{name}, {n}": measure(task, n, seed) for name, task in tasks.items() for n in (100, 1500)}))
