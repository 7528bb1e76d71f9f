"""The eleven figures of BaKer-Net, with that network tuned for each set, and with the default DKL-BN."""

from typing import Any

import torch

from gpytorch_baker.estimators import DKLBNClassifier

from .. import data
from ..store import Cell, Result
from . import lenet, methods, metrics, tabular

NOISY = {"lr": 0.01, "kl_factor": 30.0, "steps": 200}
PRECISE = tabular.candidates("BaKer-Net", "precise")[-1] | {"ard": True}
LENET = {"lr": 0.03, "amplitude": 0.5, "kl_factor": 0.1, "initial_scale": 0.1}
TABLES: dict[str, dict[str, Any]] = {
    "a3a": NOISY,
    "wine-red": NOISY,
    "airfoil": PRECISE | {"steps": 2048},
    "power": PRECISE | {"steps": 4096},
}
EPOCHS = dict.fromkeys(lenet.EPOCHS, 56)  # the paper trains for more than 50
NUM_DRAWS = 64


def network(name: str, seed: int, steps: int, lr: float, rows: int | None = None, **model: Any) -> Result:
    """The test score after the last step."""
    x, y, test_x, test_y = lenet.load(name, rows) if name in EPOCHS else tabular.load(name, seed, rows)
    elbo = methods.build("BaKer-Net", x, y, seed=seed, **model)
    list(methods.descend(elbo, x, y, steps, lr, seed))
    score = metrics.loss if y.is_floating_point() else metrics.accuracy
    return {"score": score(methods.guesses(elbo, x, test_x, NUM_DRAWS), test_y)}


def default_dklbn(name: str, rows: int | None = None, **options: Any) -> Result:
    x, y, test_x, test_y = (part[:rows] for part in data.images(name))
    probs = DKLBNClassifier(random_state=0, **options).fit(x, y).predict_proba(test_x)
    return {"score": metrics.accuracy(torch.from_numpy(probs), test_y)}


def cells(quick: bool) -> list[Cell]:
    steps = {
        name: epochs * ((50_000 if name == "CIFAR10" else 60_000) // methods.BATCH_SIZE)
        for name, epochs in EPOCHS.items()
    }
    runs = [LENET | {"name": name, "seed": 0, "steps": steps[name], "widths": lenet.WIDTHS} for name in EPOCHS]
    runs += [
        each | {"name": name, "seed": seed, "widths": [1000, 500, 50]}
        for name, each in TABLES.items()
        for seed in range(10)
    ]
    if quick:
        tiny = {"steps": 2, "rows": 40, "widths": [8, 4]}
        runs = [each | tiny for each in runs if each["name"] in ("MNIST", "wine-red") and each["seed"] == 0]
    return [Cell("remedies", f"{each['name']}/{each['seed']}", network, each) for each in runs]


def dklbn_cells(quick: bool) -> list[Cell]:
    runs = [{"name": "MNIST", "rows": 40, "max_steps": 2}] if quick else [{"name": name} for name in EPOCHS]
    return [Cell("table4-dklbn", each["name"], default_dklbn, each) for each in runs]
