"""Regret of Bayesian optimization with LogEI: our surrogates beside BoTorch's, on a stationary function and another.

    python -m benchmarks.bayesopt

Each finished run is stored, so an interrupted call goes on where it stopped. Try changes on other seeds than the ten
that are reported: ``--first-seed 100`` stores its results apart.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_baker.botorch import DKLBNGP, BaKerGP

from . import report

NUM_INITIAL = 10
NUM_STEPS = 20
FLOOR = 1e-5  # regrets count as at least this: Hartmann's optimum is known to no more digits


class Problem(NamedTuple):
    """A function to maximize on the unit cube."""

    function: Callable[[Tensor], Tensor]
    num_dims: int
    optimum: float


def chirp(x: Tensor) -> Tensor:
    """A sum over the columns of a curve that swings fast near 0 and is nearly straight above 0.5."""
    return -(torch.sin(30 * (x - 0.9) ** 4) * torch.cos(2 * (x - 0.9)) + (x - 0.9) / 2).sum(-1)


def problems() -> dict[str, Problem]:
    hartmann = Hartmann(dim=3, negate=True)
    peak = chirp(torch.linspace(0, 1, 10**6, dtype=torch.float64).unsqueeze(-1)).max().item()
    return {"hartmann3": Problem(hartmann, 3, hartmann.optimal_value), "chirp2": Problem(chirp, 2, 2 * peak)}


def stock_matern(X: Tensor, Y: Tensor) -> SingleTaskGP:
    """BaKerGP without its warp."""
    return SingleTaskGP(X, Y, covar_module=get_covar_module_with_dim_scaled_prior(X.size(-1), use_rbf_kernel=False))


SURROGATES: dict[str, Callable[[Tensor, Tensor], SingleTaskGP]] = {
    "SingleTaskGP": SingleTaskGP,
    "SingleTaskGP, Matern": stock_matern,
    "BaKerGP": BaKerGP,
    "DKLBNGP": DKLBNGP,
}


def run(problem: Problem, surrogate: str, seed: int, num_steps: int = NUM_STEPS) -> dict[str, Any]:
    """The simple regret after the initial design, which all surrogates share, and after each further evaluation."""
    torch.manual_seed(seed)
    bounds = torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, problem.num_dims)
    X = SobolEngine(problem.num_dims, scramble=True, seed=seed).draw(NUM_INITIAL, dtype=torch.float64)
    start = time.process_time()
    for _ in range(num_steps):
        Y = problem.function(X).unsqueeze(-1)
        model = SURROGATES[surrogate](X, Y)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        candidate, _ = optimize_acqf(LogExpectedImprovement(model, Y.max()), bounds, 1, num_restarts=4, raw_samples=256)
        X = torch.cat([X, candidate])
    regrets = problem.optimum - problem.function(X).cummax(0).values[NUM_INITIAL - 1 :]
    seconds = (time.process_time() - start) / num_steps
    return {"regrets": " ".join(f"{value:.3g}" for value in regrets), "seconds": round(seconds, 3)}


def log_regrets(runs: list[dict[str, Any]]) -> Tensor:
    """``runs x (1 + steps)``, to base 10."""
    return torch.tensor([list(map(float, one["regrets"].split())) for one in runs]).clamp_min(FLOOR).log10()


def table(results: dict[str, Any]) -> str:
    """Means over the seeds with their standard errors. The difference is taken seed by seed."""

    def cell(values: Tensor) -> str:
        return f"{values.mean():.2f} +- {values.std() / math.sqrt(len(values)):.2f}"

    lines = [
        f"| Function | Surrogate | After 10 steps | After {NUM_STEPS} | Difference from the default | Seconds a step |",
        "|---|---|---|---|---|---|",
    ]
    for name, surrogates in results.items():
        default = log_regrets(list(surrogates["SingleTaskGP"].values()))
        for surrogate, runs in surrogates.items():
            values, seconds = log_regrets(list(runs.values())), sum(one["seconds"] for one in runs.values()) / len(runs)
            difference = "" if surrogate == "SingleTaskGP" else cell(values[:, -1] - default[:, -1])
            cells = name, surrogate, cell(values[:, 10]), cell(values[:, -1]), difference, f"{seconds:.2f}"
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--num-seeds", type=int, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    stem = f"bayesopt_from_{args.first_seed}" if args.first_seed else "bayesopt"
    path = report.RESULTS / f"{stem}.json"
    results = json.loads(path.read_text())["results"] if path.exists() else {}
    for seed in range(args.first_seed, args.first_seed + args.num_seeds):
        for name, problem in problems().items():
            for surrogate in SURROGATES:
                runs = results.setdefault(name, {}).setdefault(surrogate, {})
                if str(seed) not in runs:
                    runs[str(seed)] = run(problem, surrogate, seed)
                    report.save(stem, results)
    print(table(results))


if __name__ == "__main__":
    main()
