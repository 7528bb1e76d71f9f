"""BaKer-Nets' Table 3, and the two ablations, which follow its protocol with a smaller network."""

from typing import Any

from torch import Tensor

from .. import data
from . import classical, methods, metrics
from .selection import Candidate, search
from .store import Cell, Result

CLASSIFICATION = ("a3a", "ionosphere", "sonar", "wdbc")
REGRESSION = ("airfoil", "power", "wine-red", "wine-white")
METHODS = (*methods.METHODS, "GP", "Boosting")
CAPS = {  # the most steps of a run on the validation split, and of the last run; the cheapest set first
    "sonar": (128, 128),
    "ionosphere": (128, 128),
    "wdbc": (128, 128),
    "wine-red": (256, 256),
    "a3a": (192, 192),
    "wine-white": (768, 768),
    "power": (512, 2048),
    "airfoil": (768, 3072),
}
SIGMOID_FACTOR = 2  # sigmoid networks learn more slowly, so they get this many times the steps

ABLATION_CAPS = {"sonar": (128, 128), "wine-red": (256, 256), "airfoil": (512, 2048)}
VARIANTS = {
    "copula": ("independence", "gaussian", "clayton", "frank", "gumbel", "amh"),
    "posterior": ("full", "copula", "point", "prior"),
}


def candidates(method: str) -> list[Candidate]:
    """Two for each method: a cautious one and a bold one."""
    if method not in methods.BRIDGES:
        return [{"lr": 0.001}, {"lr": 0.003}]
    bold = {"lr": 0.03, "amplitude": 0.35 if method == "SRFF" else 0.5}  # half the default amplitude
    return [{"lr": 0.003}, bold | ({"kl_factor": 0.1, "initial_scale": 0.05} if method == "BaKer-Net" else {})]


def load(name: str, seed: int, max_rows: int | None = None) -> data.Split:
    """A standardized 50/50 split. Labels are integers, and regression targets are standardized too."""
    split = data.random_split(*data.tabular(name), seed)
    x, y, test_x, test_y = data.standardized(data.Split(*(part[:max_rows] for part in split)), name in REGRESSION)
    return data.Split(x, y, test_x, test_y) if name in REGRESSION else data.Split(x, y.long(), test_x, test_y.long())


def network(
    method: str, split: data.Split, seed: int, candidates: list[Candidate], caps: list[int], **model: Any
) -> tuple[Tensor, Result]:
    """Choose on a fifth of the training rows, then train anew on all of them.

    If an early checkpoint was best, the last run takes twice its steps: the cosine halves the mean learning rate.
    """
    x, y = split[:2]
    checkpoints = [caps[0] // divisor for divisor in (16, 8, 4, 1)]
    chosen, step = search(method, data.random_split(x, y, seed, 0.8), candidates, checkpoints, seed, **model)
    steps = caps[1] if step == caps[0] else 2 * step
    elbo = methods.build(method, x, y, steps=steps, seed=seed, **chosen, **model)
    list(methods.descend(elbo, x, y, steps, chosen["lr"], seed))
    return methods.guesses(elbo, x, split.test_x, 32), chosen | {"steps": steps}


def evaluate(name: str, method: str, seed: int, rows: int | None = None, **settings: Any) -> Result:
    split = load(name, seed, rows)
    if method in methods.METHODS:
        guesses, chosen = network(method, split, seed, **settings)
    else:
        guesses, chosen = (classical.gp if method == "GP" else classical.boosting)(split, seed, **settings)
    score = metrics.loss if name in REGRESSION else metrics.accuracy
    return {"score": score(guesses, split.test_y), "chosen": chosen}


def method_settings(method: str, name: str, quick: bool) -> dict[str, Any]:
    if method == "GP":
        return {"steps": 2 if quick else 50, "max_rows": 800, "smoothness": [None, 1.5, 0.5]}
    if method == "Boosting":
        return {"trees": 10 if quick else 1000 if name in REGRESSION else 300, "depths": [2, 4, 8]}
    factor = 1 if method in methods.BRIDGES else SIGMOID_FACTOR
    caps = [2, 2] if quick else [factor * cap for cap in CAPS[name]]
    return {"widths": [8, 4] if quick else [1000, 500, 50], "candidates": candidates(method), "caps": caps}


def common(name: str, method: str, seed: int, quick: bool) -> dict[str, Any]:
    return {"name": name, "method": method, "seed": seed} | ({"rows": 40} if quick else {})


def table3_cells(quick: bool) -> list[Cell]:
    return [
        Cell(
            f"table3-{name}",
            f"{method}/{seed}",
            evaluate,
            common(name, method, seed, quick) | method_settings(method, name, quick),
        )
        for name in (("sonar", "airfoil") if quick else CAPS)
        for seed in range(1 if quick else 10)
        for method in METHODS
    ]


def ablation_cells(option: str, quick: bool) -> list[Cell]:
    """The default BaKer-Net with each value of one option. The ablations share the cells of the defaults."""
    cells = []
    for name, caps in ({"airfoil": (2, 2)} if quick else ABLATION_CAPS).items():
        fixed = {"widths": [8, 4] if quick else [256, 128, 50], "candidates": [{"lr": 0.01}], "caps": caps}
        for seed in range(1 if quick else 5):
            for value in VARIANTS[option]:
                bridge = {"copula": "gaussian", "posterior": "full"} | {option: value}
                settings = common(name, "BaKer-Net", seed, quick) | fixed | bridge
                cells.append(Cell("ablations", f"{name}/{'/'.join(bridge.values())}/{seed}", evaluate, settings))
    return cells
