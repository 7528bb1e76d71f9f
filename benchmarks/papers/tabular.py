"""BaKer-Nets' Table 3, its tuning, and the two ablations, which follow its protocol with a smaller network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import data
from ..store import Cell, Result
from . import classical, methods, metrics, selection
from .selection import Candidate

CLASSIFICATION = ("a3a", "ionosphere", "sonar", "wdbc")
REGRESSION = ("airfoil", "power", "wine-red", "wine-white")
METHODS = (*methods.METHODS, "GP", "Boosting", "BaKerGP")
OTHERS = {"GP": classical.gp, "Boosting": classical.boosting, "BaKerGP": classical.default_gp}
CAPS = {  # in steps; the cheapest set first
    "sonar": 96,
    "ionosphere": 96,
    "wdbc": 96,
    "a3a": 96,
    "wine-red": 128,
    "wine-white": 384,
    "airfoil": 2048,
    "power": 2048,
}
SIGMOID_FACTOR = 3  # a sigmoid network learns more slowly, and its steps are cheap
SIGMOID_CAPS = {"wine-red": 1024, "wine-white": 4096}  # there, validation asks for more than that factor gives
KINDS = {"small": ("sonar", "ionosphere", "wdbc"), "noisy": ("a3a", "wine-red", "wine-white")}
KINDS |= {"precise": ("airfoil", "power")}
CHOSEN = {  # the index of the candidate that `table3-tuning` found best on the other sets of the same kind
    "sonar": {"DNN": 0, "SRFF": 1, "DSKN": 2, "BaKer-Net": 3},
    "ionosphere": {"DNN": 0, "SRFF": 1, "DSKN": 2, "BaKer-Net": 2},
    "wdbc": {"DNN": 1, "SRFF": 2, "DSKN": 0, "BaKer-Net": 1},
    "a3a": {"DNN": 1, "SRFF": 2, "DSKN": 0, "BaKer-Net": 0},
    "wine-red": {"DNN": 1, "SRFF": 2, "DSKN": 2, "BaKer-Net": 1},
    "wine-white": {"DNN": 0, "SRFF": 2, "DSKN": 2, "BaKer-Net": 0},
    "airfoil": {"DNN": 1, "SRFF": 2, "DSKN": 2, "BaKer-Net": 3},
    "power": {"DNN": 1, "SRFF": 2, "DSKN": 1, "BaKer-Net": 3},
}

ABLATION_CAPS = {"sonar": 96, "wine-red": 256, "airfoil": 768}
VARIANTS = {
    "copula": ("independence", "gaussian", "clayton", "frank", "gumbel", "amh"),
    "posterior": ("full", "copula", "point", "prior"),
}


def kind_of(name: str) -> str:
    return next(kind for kind, names in KINDS.items() if name in names)


def candidates(method: str, kind: str) -> list[Candidate]:
    if method == "DNN":
        return [{"lr": lr} for lr in ((0.003, 0.01) if kind == "precise" else (0.001, 0.003))]
    half = {"amplitude": 0.35 if method == "SRFF" else 0.5}
    if kind == "precise":
        shared = [{"lr": 0.01}, {"lr": 0.03} | half, {"lr": 0.03, "spectrum": "matern32"} | half]
        sharp = [each | {"kl_factor": 0.1, "initial_scale": 0.05} for each in shared[1:]]
        return [*shared[:2], *sharp] if method == "BaKer-Net" else shared
    shared = [{"lr": 0.003}, {"lr": 0.01}, {"lr": 0.01} | half]
    return [*shared, {"lr": 0.01, "kl_factor": 4.0}] if method == "BaKer-Net" else shared


def load(name: str, seed: int, max_rows: int | None = None) -> data.Split:
    """A standardized 50/50 split. Labels are integers, and regression targets are standardized too."""
    split = data.random_split(*data.tabular(name), seed)
    x, y, test_x, test_y = data.standardized(data.Split(*(part[:max_rows] for part in split)), name in REGRESSION)
    return data.Split(x, y, test_x, test_y) if name in REGRESSION else data.Split(x, y.long(), test_x, test_y.long())


def checkpoints(steps: int, stop: bool) -> list[int]:
    return [max(steps // divisor, 1) for divisor in ((8, 4, 1) if stop else (1,))]


def validate(name: str, method: str, steps: int, folds: int, rows: int | None = None, **candidate: Any) -> Result:
    """A candidate's mean loss on random fifths of the first split's training half, at its best checkpoint."""
    x, y = load(name, 0, rows)[:2]
    marks = checkpoints(steps, kind_of(name) == "noisy")
    runs = [selection.losses(method, data.random_split(x, y, i, 0.8), marks, i, **candidate) for i in range(folds)]
    return {"loss": float(np.mean(runs, 0).min())}


def network(
    method: str, split: data.Split, seed: int, steps: int, stop: bool, lr: float, kernel_steps: int = 0, **model: Any
) -> tuple[dict[str, Tensor], Result]:
    """The guesses of the network and, given ``kernel_steps``, of the deep kernels that start from it.

    :param stop: Let a fifth of the training rows choose the length of training. If an early checkpoint is best, the
        run on all the rows takes twice its steps, since the cosine halves the mean learning rate.
    """
    x, y, test_x = split[:3]
    if stop:
        marks = checkpoints(steps, stop)
        found = selection.losses(method, data.random_split(x, y, seed, 0.8), marks, seed, lr=lr, **model)
        steps = min(steps, 2 * marks[np.argmin(found)])
    elbo = methods.build(method, x, y, seed=seed, **model)
    list(methods.descend(elbo, x, y, steps, lr, seed))
    guesses = {method: methods.guesses(elbo, x, test_x, 32)}
    for name in methods.DEEP_KERNELS if kernel_steps else ():
        torch.manual_seed(seed)
        gp = methods.deep_kernel(name, elbo, x, y)
        list(methods.tune_deep_kernel(gp, x, y, kernel_steps, lr, seed))
        guesses[name] = methods.guesses(gp, x, test_x, 1)
    return guesses, {"steps": steps}


def evaluate(name: str, method: str, seed: int, rows: int | None = None, **settings: Any) -> Result:
    """The test score, under the name of each method that the cell trains, and what validation chose."""
    split = load(name, seed, rows)
    if method in methods.NETWORKS:
        guesses, chosen = network(method, split, seed, **settings)
    else:
        guess, chosen = OTHERS[method](split, seed, **settings)
        guesses = {method: guess}
    score = metrics.loss if name in REGRESSION else metrics.accuracy
    return {each: score(guess, split.test_y) for each, guess in guesses.items()} | {"chosen": chosen}


def method_settings(method: str, name: str, quick: bool) -> dict[str, Any]:
    if method == "GP":
        return {"steps": 2 if quick else 40, "max_rows": 600, "smoothness": [None, 1.5, 0.5]}
    if method == "Boosting":
        return {"trees": 10 if quick else 1000 if kind_of(name) == "precise" else 300, "depths": [2, 4, 8]}
    if method == "BaKerGP":
        return {"max_steps": 2} if quick else {}
    cap = 2 if quick else CAPS[name]
    settings = {"widths": [8, 4] if quick else [1000, 500, 50], "steps": cap, "stop": kind_of(name) == "noisy"}
    if method == "DNN":
        steps = SIGMOID_CAPS.get(name, SIGMOID_FACTOR * cap)
        settings |= {"steps": cap, "kernel_steps": 1} if quick else {"steps": steps, "kernel_steps": max(cap // 8, 32)}
    return settings | candidates(method, kind_of(name))[CHOSEN[name][method]]


def common(name: str, method: str, quick: bool) -> dict[str, Any]:
    return {"name": name, "method": method} | ({"rows": 40} if quick else {})


def tuning_cells(quick: bool) -> list[Cell]:
    """To save time, the runs take at most 512 steps, and the cosine networks are narrower."""
    cells = []
    for name in ("sonar",) if quick else CAPS:
        for method in methods.NETWORKS:
            steps = min(CAPS[name], 512) * (SIGMOID_FACTOR if method == "DNN" else 1)
            sizes = {"widths": [1000, 500, 50] if method == "DNN" else [500, 125, 50], "steps": steps}
            sizes |= {"folds": 2 if kind_of(name) == "small" else 1}
            fixed = common(name, method, quick) | ({"widths": [8, 4], "steps": 2, "folds": 1} if quick else sizes)
            for candidate in candidates(method, kind_of(name))[: 1 if quick else None]:
                label = f"{name}/{method}/{selection.describe(candidate)}"
                cells.append(Cell("table3-tuning", label, validate, fixed | candidate))
    return cells


def table3_cells(quick: bool) -> list[Cell]:
    return [
        Cell(
            f"table3-{name}",
            f"{method}/{seed}",
            evaluate,
            common(name, method, quick) | {"seed": seed} | method_settings(method, name, quick),
        )
        for name in (("sonar", "wine-red") if quick else CAPS)
        for seed in range(1 if quick else 10)
        for method in METHODS
        if method not in methods.DEEP_KERNELS
    ]


def ablation_cells(option: str, quick: bool) -> list[Cell]:
    """The default BaKer-Net with each value of one option. The ablations share the cells of the defaults."""
    cells = []
    for name, cap in ({"airfoil": 2} if quick else ABLATION_CAPS).items():
        fixed = {"widths": [8, 4] if quick else [128, 64, 32], "lr": 0.01, "steps": cap}
        fixed |= common(name, "BaKer-Net", quick) | {"stop": kind_of(name) == "noisy"}
        for seed in range(1 if quick else 5):
            for value in VARIANTS[option]:
                bridge = {"copula": "gaussian", "posterior": "full"} | {option: value}
                label = f"{name}/{'/'.join(bridge.values())}/{seed}"
                cells.append(Cell("ablations", label, evaluate, fixed | bridge | {"seed": seed}))
    return cells
