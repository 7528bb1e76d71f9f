"""Does the copula matter, or a correlated prior? ``python -m benchmarks copulas``.

Each model is an exact GP on 60 rows under the true ELBO, with few pairs, so that each pair has to carry the fit. A seed
gives every variant the same rows.
"""

import math
from collections.abc import Callable
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy import stats
from torch import Tensor

from gpytorch_baker import initialize_from_data, predict, redraw
from gpytorch_baker.bridge import bridges
from gpytorch_baker.kernels import BaKerKernel, WarpedBaKerKernel
from gpytorch_baker.mlls import MonteCarloObjective

from . import command, data
from .gps import ExactGP
from .report import table
from .store import Cell, Result, Store
from .training import maximize

NUM_ROWS, NUM_PAIRS, NUM_SEEDS, STEPS, BOUND_DRAWS = 60, 4, 12, 300, 256
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "packet": lambda x: torch.exp(-20 * (x - 0.5) ** 2) * torch.sin(30 * x),
    "beat": lambda x: (torch.sin(24 * x) + torch.sin(30 * x)) / 2,
    "chirp": lambda x: torch.sin(2 * math.pi * (x + 3 * x**2)),
    "step": lambda x: torch.sign(x - 0.5),
}
TASKS = (("kernel", "packet"), ("kernel", "beat"), ("kernel", "chirp"), ("warp", "chirp"), ("warp", "step"))
VARIANTS: dict[str, dict[str, Any]] = {
    **{family: {"copula": family} for family in ("independence", "gaussian", "frank", "clayton")},
    "prior_correlation=0.9": {"prior_correlation": 0.9},
    "stationary": {"stationary": True},
}


def score(model: str, function: str, seed: int, **options: Any) -> Result:
    """The bound and the test NLL, in nats for each row, and the largest Kendall's tau of any pair."""
    torch.manual_seed(seed)
    x = torch.rand(NUM_ROWS + 500, 1)
    y = FUNCTIONS[function](x[:, 0]) + 0.1 * torch.randn(len(x))
    x, y, test_x, test_y = data.standardized(data.Split(x[:NUM_ROWS], y[:NUM_ROWS], x[NUM_ROWS:], y[NUM_ROWS:]), False)
    options = {"num_pairs": NUM_PAIRS} | options
    kernel = BaKerKernel(1, **options) if model == "kernel" else WarpedBaKerKernel(MaternKernel(), 1, **options)
    gp = ExactGP(x, y, ScaleKernel(kernel))
    torch.manual_seed(seed)
    initialize_from_data(gp, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(gp.likelihood, gp)
    maximize(lambda: mll(gp(x), y), gp, STEPS, 0.1, cosine=True)
    redraw(gp)
    with torch.no_grad():
        bound = MonteCarloObjective(mll, BOUND_DRAWS, parallel=True)(x, y).item()
    nll = -predict(gp, test_x).log_prob(test_y).mean().item()
    return {"bound": bound, "nll": nll, "tau": bridges(kernel)[0].copula.kendall_tau().abs().max().item()}


def cells(model: str, function: str, variant: str) -> list[Cell]:
    settings = {"model": model, "function": function} | VARIANTS[variant]
    return [
        Cell("copulas", f"{model}/{function}/{variant}/{seed}", score, settings | {"seed": seed})
        for seed in range(NUM_SEEDS)
    ]


def report(store: Store) -> str:
    def values(task: tuple[str, str], variant: str, key: str) -> np.ndarray:
        return np.array([result[key] for result in store.results(cells(*task, variant))])

    def entry(task: tuple[str, str], variant: str, key: str) -> str:
        own, reference = values(task, variant, key), values(task, "independence", key)
        if len(own) < NUM_SEEDS or len(reference) < NUM_SEEDS:
            return ""
        if variant == "independence" or key == "tau":
            return f"{own.mean():.2f}"
        return f"{np.mean(own - reference):+.2f} ({stats.sem(own - reference):.2f})"

    titles = {"bound": "Bound, and gains on it", "nll": "Test NLL, and changes to it", "tau": "Largest tau"}
    return "\n\n".join(
        table([title, *map(", ".join, TASKS)], [[v, *(entry(task, v, key) for task in TASKS)] for v in VARIANTS])
        for key, title in titles.items()
    )


if __name__ == "__main__":
    command.main(__doc__, {"scores": [cell for task in TASKS for v in VARIANTS for cell in cells(*task, v)]}, report)
