"""BaKer-Nets' Table 4 and Figure 5: LeNet on three sets of images."""

from .. import data
from . import methods, metrics
from .selection import Candidate, search
from .store import Cell, Result

EPOCHS = {"MNIST": 10, "FashionMNIST": 15, "CIFAR10": 15}
WIDTHS = (120, 84)


def evaluate(
    name: str, method: str, epochs: int, candidates: list[Candidate], search_steps: int, rows: int | None = None
) -> Result:
    """The test accuracy after each epoch. Short runs, scored on a tenth of the training images, choose the settings."""
    x, y, test_x, test_y = (part[:rows] for part in data.images(name))
    x, test_x = (x - x.mean()) / x.std(), (test_x - x.mean()) / x.std()
    chosen, _ = search(method, data.random_split(x, y, 0, 0.9), candidates, [search_steps], seed=0, widths=WIDTHS)
    per_epoch = max(len(y) // methods.BATCH_SIZE, 1)
    elbo = methods.build(method, x, y, widths=WIDTHS, steps=epochs * per_epoch, seed=0, **chosen)
    curve = [
        metrics.accuracy(methods.guesses(elbo, x, test_x, 8), test_y)
        for step, _ in methods.descend(elbo, x, y, epochs * per_epoch, chosen["lr"], seed=0)
        if step % per_epoch == 0
    ]
    return {"accuracy": curve, "chosen": chosen}


def candidates(method: str) -> list[Candidate]:
    return [{"lr": 0.003}, {"lr": 0.01} | ({"kl_factor": 0.3} if method == "BaKer-Net" else {})]


def cells(quick: bool) -> list[Cell]:
    cells = []
    for name, epochs in ({"MNIST": 2} if quick else EPOCHS).items():
        for method in methods.METHODS:
            settings = {"name": name, "method": method, "epochs": epochs, "candidates": candidates(method)}
            settings |= {"search_steps": 1, "rows": 40} if quick else {"search_steps": 500}
            cells.append(Cell("table4", f"{name}/{method}", evaluate, settings))
    return cells
