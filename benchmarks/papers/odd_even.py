"""DKL-BN's Figures 1 and 2 and its Table 1: odd against even MNIST, with the appendix's network."""

from typing import Any

import torch
from gpytorch.likelihoods import BernoulliLikelihood
from torch import Tensor, nn

from gpytorch_baker import Prediction
from gpytorch_baker.likelihoods import SoftmaxLikelihood

from .. import data
from ..store import Cell, Result
from . import convnets, metrics, training

METHODS = ("DNN", "DNN-BN", "DKL", "DKL-BN")
STEPS = {10: 60, 100: 100, 1000: 250, 10000: 468, 50000: 781}  # for each n, in batches of 64 or of n / 2
BATCH_SIZES = (16, 64, 256)
BATCH_EPOCHS = {1000: 16, 50000: 1}


def sample(n: int, seed: int) -> data.Split:
    """``n`` random training images, half of them odd, and the test set, whose targets are still digits."""
    x, digits, test_x, test_digits = data.images("MNIST")
    order = torch.randperm(len(digits), generator=torch.Generator().manual_seed(seed))
    rows = torch.cat([order[digits[order] % 2 == parity][: n // 2] for parity in (0, 1)])
    return data.Split(x[rows], digits[rows] % 2, test_x, test_digits)


def fit(
    method: str, x: Tensor, y: Tensor, *, steps: int, batch_size: int, lr: float, pool: bool, num_draws: int, seed: int
) -> training.Objective:
    """As in the paper, a GP has as many inducing points as a batch has images."""
    torch.manual_seed(seed)
    network = {"pool": pool, "batch_norm": method.endswith("BN")}
    schedule = {"steps": steps, "batch_size": batch_size, "lr": lr, "seed": seed, "warmup": 0.2}
    if method.startswith("DKL"):
        gp = convnets.deep_kernel(1, num_features=2, num_inducing=batch_size, num_draws=num_draws, **network)
        if method == "DKL":
            training.pretrain(gp.extractor.network, x, y, **schedule)
        elbo = training.objective(gp, BernoulliLikelihood(), x, y)
    else:
        norm = [nn.BatchNorm1d(100)] if network["batch_norm"] else []
        model = nn.Sequential(*convnets.body(100, **network), *norm, nn.ReLU(), nn.Linear(100, 2))
        elbo = training.objective(model, SoftmaxLikelihood(num_classes=2, mixing_weights=False), x, y)
    list(training.descend(elbo, x, y, **schedule))
    training.settle(elbo.model, x, batch_size)
    return elbo


def evaluate(method: str, n: int, seed: int, num_test: int, **settings: Any) -> Result:
    x, y, test_x, digits = sample(n, seed)
    prediction = training.forecast(fit(method, x, y, seed=seed, **settings), test_x[:num_test])
    return metrics.classification(prediction.probs, digits[:num_test] % 2)


def view(prediction: Prediction, row: int) -> Result:
    return {
        "odd": prediction.probs[row, 1].item(),
        "conditional_variance": prediction.conditional_variance[row].item(),
        "draw_variance": prediction.draw_variance[row].item(),
    }


def ambiguous(n: int, seed: int, num_test: int, **settings: Any) -> Result:
    """For each deep kernel, the test digit with the largest p (1 - p), and what both make of it."""
    x, y, test_x, digits = sample(n, seed)
    predictions = {
        method: training.forecast(fit(method, x, y, seed=seed, **settings), test_x[:num_test])
        for method in ("DKL-BN", "DKL")
    }
    result = {}
    for method, own in predictions.items():
        row = int(own.probs.prod(-1).argmax())
        pixels = bytes((255 * test_x[row]).round().long().flatten().tolist()).hex()
        views = {name: view(prediction, row) for name, prediction in predictions.items()}
        result[method] = {"row": row, "digit": int(digits[row]), "views": views, "pixels": pixels}
    return result


def settings(n: int, seed: int, steps: int, batch_size: int, quick: bool) -> dict[str, Any]:
    sizes = {"steps": 1, "pool": True, "num_draws": 2, "num_test": 16} if quick else {}
    full = {"steps": steps, "pool": False, "num_draws": 8, "num_test": 10000}
    return {"n": n, "seed": seed, "batch_size": batch_size, "lr": 0.001} | full | sizes


def cell(method: str, n: int, seed: int, steps: int, batch_size: int, quick: bool) -> Cell:
    name = f"n={n}/batch={batch_size}/{method}/{seed}"
    return Cell("odd-even", name, evaluate, {"method": method} | settings(n, seed, steps, batch_size, quick))


def size_cells(quick: bool) -> list[Cell]:
    return [
        cell(method, n, seed, STEPS[n], min(64, n // 2), quick)
        for n in ((10,) if quick else STEPS)
        for seed in range(3 if n <= 100 and not quick else 1)
        for method in METHODS
    ]


def batch_cells(quick: bool) -> list[Cell]:
    """Equal epochs for each batch size. The cells for 64 are also those of the other half of the figure."""
    return [
        cell("DKL-BN", n, 0, epochs * n // size, size, quick)
        for n, epochs in ({40: 1} if quick else BATCH_EPOCHS).items()
        for size in ((4, 8) if quick else BATCH_SIZES)
    ]


def ambiguous_cells(quick: bool) -> list[Cell]:
    n, batch_size = (40, 8) if quick else (1000, 64)
    return [Cell("ambiguous", f"n={n}", ambiguous, settings(n, 0, STEPS[1000], batch_size, quick))]
