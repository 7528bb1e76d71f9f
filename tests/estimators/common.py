"""Small estimators and tables."""

import numpy as np
from sklearn.base import is_regressor

from gpytorch_baker.estimators import (
    BaKerGPClassifier,
    BaKerGPRegressor,
    BaKerNetClassifier,
    BaKerNetRegressor,
    DKLBNClassifier,
    DKLBNRegressor,
)

REGRESSORS = [BaKerGPRegressor, BaKerNetRegressor, DKLBNRegressor]
CLASSIFIERS = [BaKerGPClassifier, BaKerNetClassifier, DKLBNClassifier]
ALL = REGRESSORS + CLASSIFIERS


def quick(kind, max_steps=2, **options):
    small = {"widths": (32, 16)} if "Net" in kind.__name__ else {"num_inducing": 16}
    weight = {"beta" if "DKLBN" in kind.__name__ else "kl_weight": 0.1}
    return kind(**{"max_steps": max_steps, "num_draws": 2, "random_state": 0} | weight | small | options)


def table(kind, n=40, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=n)
    return x, y if kind in REGRESSORS else (y > 0).astype(int)


def outputs(estimator, x):
    return np.array(estimator.predict(x, return_std=True)) if is_regressor(estimator) else estimator.predict_proba(x)
