"""Active learning with the default ``BaKerGPRegressor``: ``python -m benchmarks active {scores,report}``.

Each rule starts from the same random rows, and picks the rest from a pool in rounds, with a warm start after each. Its
last fit is a new one, as are those on random rows. Try changes on other seeds: ``--first-seed 100``.
"""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import root_mean_squared_error

from gpytorch_baker.estimators import BaKerGPRegressor

from . import command, data
from .report import table
from .store import Cell, Result, Store

NUM_SEEDS, MAX_CANDIDATES, MAX_TEST = 3, 3000, 3000
RULES = ("variance reduction", "variance", "draw variance", "random")
METHODS = [*((rule, 1.0) for rule in RULES), ("random", 1.5)]  # each with a factor on the number of labels


class Plan(NamedTuple):
    """:param sizes: The labels after each round. Random picks also get half as many again as the last."""

    file: str
    sizes: tuple[int, ...]


PLANS = {
    "airfoil": Plan("tabular/airfoil.csv", tuple(range(100, 501, 50))),
    "kin40k": Plan("large/kin40k.csv.gz", (200, 400, 600, 800, 1000)),
}


def picks(model: BaKerGPRegressor, pool: np.ndarray, count: int, rule: str) -> list[int]:
    """Greedily: after each pick, the covariance is what it will be once that row is measured."""
    prediction = model.predict_distribution(pool)
    if rule == "draw variance":
        return prediction.draw_variance.topk(count).indices.tolist()
    covariance, noise = model.predict_covariance(pool), (prediction.observed_variance - prediction.variance).numpy()
    chosen: list[int] = []
    for _ in range(count):
        variance = covariance.diagonal()
        gains = (
            variance.copy()
            if rule == "variance"
            else np.einsum("ij,ij->i", covariance, covariance) / (variance + noise)
        )
        gains[chosen] = -np.inf
        chosen.append(row := int(gains.argmax()))
        own = torch.tensor(covariance[row])
        torch.from_numpy(covariance).addr_(own, own, alpha=-1 / (variance[row] + noise[row]))
    return chosen


def score(name: str, rule: str, seed: int, size: int) -> Result:
    generator = np.random.default_rng(seed)
    values = generator.permutation(np.loadtxt(data.locate(PLANS[name].file), delimiter=",", skiprows=1))
    num_test = min(len(values) // 4, MAX_TEST)
    test, pool = values[:num_test], values[num_test:]
    x, y, sizes = pool[:, :-1], pool[:, -1], [size] if rule == "random" else PLANS[name].sizes
    rows, model = np.arange(sizes[0]), BaKerGPRegressor(warm_start=True, random_state=seed)
    for count in np.diff(sizes):
        left = generator.permutation(np.setdiff1d(np.arange(len(pool)), rows))[:MAX_CANDIDATES]
        rows = np.r_[rows, left[picks(model.fit(x[rows], y[rows]), x[left], count, rule)]]
    model = BaKerGPRegressor(random_state=seed).fit(x[rows], y[rows])
    return {"rmse": root_mean_squared_error(test[:, -1], model.predict(test[:, :-1])) / values[:, -1].std()}


def cell(name: str, rule: str, factor: float, seed: int, group: str) -> Cell:
    size = round(factor * PLANS[name].sizes[-1])
    return Cell(group, f"{name}/{rule}/{size}/{seed}", score, {"name": name, "rule": rule, "seed": seed, "size": size})


def report(store: Store, seeds: range, group: str) -> str:
    def entry(name: str, rule: str, factor: float) -> str:
        errors = [result["rmse"] for result in store.results([cell(name, rule, factor, s, group) for s in seeds])]
        return f"{np.mean(errors):.3f} ({', '.join(f'{error:.3f}' for error in errors)})" if errors else ""

    return table(
        ["RMSE", "Labels", *PLANS], [[*method, *(entry(name, *method) for name in PLANS)] for method in METHODS]
    )


if __name__ == "__main__":
    parser = command.parser_for(__doc__, ["scores"])
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    group = f"active_from_{options.first_seed}" if options.first_seed else "active"
    seeds = range(options.first_seed, options.first_seed + NUM_SEEDS)
    cells = [cell(name, *method, seed, group) for seed in seeds for name in PLANS for method in METHODS]
    command.execute(options, {"scores": cells}, lambda store: report(store, seeds, group))
