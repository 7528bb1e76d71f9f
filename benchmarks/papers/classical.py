"""The baselines that the BaKer-Nets paper left out. Each takes a split, and tunes itself on the training part alone."""

from itertools import islice

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import Matern
from torch import Tensor

from gpytorch_baker import predict
from gpytorch_baker.estimators import BaKerGPClassifier, BaKerGPRegressor

from .. import data, gps
from ..store import Result
from . import metrics


def default_gp(split: data.Split, seed: int, **options: int) -> tuple[Tensor, Result]:
    """Our GP estimators, with nothing tuned."""
    x, y, test_x = (part.numpy() for part in split[:3])
    if split.train_y.is_floating_point():
        return torch.from_numpy(BaKerGPRegressor(random_state=seed, **options).fit(x, y).predict(test_x)), {}
    return torch.from_numpy(BaKerGPClassifier(random_state=seed, **options).fit(x, y).predict_proba(test_x)), {}


def boosting(split: data.Split, seed: int, trees: int, depths: list[int]) -> tuple[Tensor, Result]:
    """Validation chooses the depth and the number of trees."""
    is_regression = split.train_y.is_floating_point()
    kind = GradientBoostingRegressor if is_regression else GradientBoostingClassifier
    fixed = {"learning_rate": 0.05, "subsample": 0.7, "max_features": 0.5, "min_samples_leaf": 3, "random_state": seed}
    x, y, held_x, held_y = data.random_split(split.train_x, split.train_y, seed, train_fraction=0.8)
    losses = {}
    for depth in depths:
        model = kind(n_estimators=trees, max_depth=depth, **fixed).fit(x.numpy(), y.numpy())
        stages = (model.staged_predict if is_regression else model.staged_predict_proba)(held_x.numpy())
        for count, guesses in islice(enumerate(stages, 1), 9, None, 10):
            losses[depth, count] = metrics.loss(torch.from_numpy(guesses), held_y)
    depth, count = min(losses, key=losses.__getitem__)
    model = kind(n_estimators=count, max_depth=depth, **fixed).fit(split.train_x.numpy(), split.train_y.numpy())
    guesses = (model.predict if is_regression else model.predict_proba)(split.test_x.numpy())
    return torch.from_numpy(guesses), {"depth": depth, "trees": count}


def gp(
    split: data.Split, seed: int, steps: int, max_rows: int, smoothness: list[float | None]
) -> tuple[Tensor, Result]:
    """Validation chooses a Matern kernel's smoothness (None: RBF), and the marginal likelihood its hyperparameters.

    Those come from at most ``max_rows`` rows, but the predictions condition on all of them.
    """

    def regress(nu: float | None, x: Tensor, y: Tensor, new_x: Tensor) -> Tensor:
        base = RBFKernel(ard_num_dims=x.size(-1)) if nu is None else MaternKernel(nu, ard_num_dims=x.size(-1))
        with gpytorch.settings.max_cholesky_size(max_rows):
            model = gps.fit_exact(x[:max_rows], y[:max_rows], ScaleKernel(base), steps, lr=0.1)
        model.set_train_data(x, y, strict=False)
        return predict(model, new_x).mean

    def classify(nu: float | None, x: Tensor, y: Tensor, new_x: Tensor) -> Tensor:
        inputs, labels = x.double().numpy(), y.numpy()
        kernel = 10.0 * Matern(x.size(-1) ** 0.5, nu=nu or float("inf"))
        tuned = GaussianProcessClassifier(kernel).fit(inputs[:max_rows], labels[:max_rows]).kernel_
        model = GaussianProcessClassifier(tuned, optimizer=None).fit(inputs, labels)
        return torch.from_numpy(model.predict_proba(new_x.double().numpy()))

    torch.manual_seed(seed)
    fit = regress if split.train_y.is_floating_point() else classify
    x, y, held_x, held_y = data.random_split(split.train_x, split.train_y, seed, train_fraction=0.8)
    nu = min(smoothness, key=lambda nu: metrics.loss(fit(nu, x, y, held_x), held_y))
    return fit(nu, *split[:3]), {"smoothness": nu}
