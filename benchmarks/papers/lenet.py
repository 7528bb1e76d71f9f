"""BaKer-Nets' Table 4 and Figure 5: LeNet on three sets of images."""

from typing import Any

import torch

from .. import data
from ..store import Cell, Result
from . import methods, metrics, selection, training
from .selection import Candidate

EPOCHS = {"MNIST": 16, "FashionMNIST": 28, "CIFAR10": 24}
KERNEL_EPOCHS = 2
WIDTHS = (120, 84)
CANDIDATES: dict[str, list[Candidate]] = {  # the chosen one first
    "DNN": [{"lr": 0.02}, {"lr": 0.003}, {"lr": 0.01}, {"lr": 0.04}],
    "SRFF": [
        {"lr": 0.03, "amplitude": 0.35},
        {"lr": 0.01},
        {"lr": 0.02, "amplitude": 0.35},
        {"lr": 0.06, "amplitude": 0.25},
    ],
    "DSKN": [
        {"lr": 0.06, "amplitude": 0.35},
        {"lr": 0.01},
        {"lr": 0.02, "amplitude": 0.5},
        {"lr": 0.03, "amplitude": 0.5},
    ],
    "BaKer-Net": [
        {"lr": 0.03, "amplitude": 0.5, "kl_factor": 0.03, "initial_scale": 0.1},
        {"lr": 0.01},
        {"lr": 0.03, "amplitude": 0.5},
        {"lr": 0.03, "amplitude": 0.5, "kl_factor": 0.1, "initial_scale": 0.1},
    ],
}


def load(name: str, rows: int | None) -> data.Split:
    x, y, test_x, test_y = (part[:rows] for part in data.images(name))
    return data.Split((x - x.mean()) / x.std(), y, (test_x - x.mean()) / x.std(), test_y)


def validate(name: str, method: str, steps: int, rows: int | None = None, **candidate: Any) -> Result:
    """A candidate's loss on a tenth of the training images, after a short run on the others."""
    split = data.random_split(*load(name, rows)[:2], 0, 0.9)
    return {"loss": selection.losses(method, split, [steps], seed=0, widths=WIDTHS, **candidate)[0]}


def evaluate(
    name: str, method: str, epochs: int, lr: float, kernel_epochs: int = 0, rows: int | None = None, **model: Any
) -> Result:
    """The test accuracy after each epoch. Given ``kernel_epochs``, the deep kernels go on from the network's end."""
    x, y, test_x, test_y = load(name, rows)
    per_epoch = max(len(y) // methods.BATCH_SIZE, 1)

    def curve(elbo: training.Objective, steps: training.Steps) -> list[float]:
        ends = (step for step, _ in steps if step % per_epoch == 0)
        return [metrics.accuracy(methods.guesses(elbo, x, test_x, 8), test_y) for _ in ends]

    elbo = methods.build(method, x, y, widths=WIDTHS, seed=0, **model)
    curves = {method: curve(elbo, methods.descend(elbo, x, y, epochs * per_epoch, lr, seed=0))}
    for kernel in methods.DEEP_KERNELS if kernel_epochs else ():
        torch.manual_seed(0)
        gp = methods.deep_kernel(kernel, elbo, x, y)
        curves[kernel] = curve(gp, methods.tune_deep_kernel(gp, x, y, kernel_epochs * per_epoch, lr, seed=0))
    return curves


def tuning_cells(quick: bool) -> list[Cell]:
    sizes = {"name": "FashionMNIST"} | ({"steps": 1, "rows": 40} if quick else {"steps": 800})
    return [
        Cell("table4-tuning", f"{method}/{selection.describe(each)}", validate, {"method": method} | sizes | each)
        for method, candidates in CANDIDATES.items()
        for each in candidates[: 1 if quick else None]
    ]


def cells(quick: bool) -> list[Cell]:
    cells = []
    for name, epochs in ({"MNIST": 2} if quick else EPOCHS).items():
        for method, candidates in CANDIDATES.items():
            settings = {"name": name, "method": method, "epochs": epochs} | candidates[0]
            settings |= {"kernel_epochs": KERNEL_EPOCHS} if method == "DNN" else {}
            cells.append(Cell("table4", f"{name}/{method}", evaluate, settings | ({"rows": 40} if quick else {})))
    return cells
