"""Regret of Bayesian optimization with LogEI: our surrogates beside BoTorch's, on four functions and two campaigns.

    python -m benchmarks bayesopt

Each finished run is stored, so an interrupted call goes on where it stopped, and several processes share the work. Try
changes on other seeds than the twenty that are reported: ``--first-seed 100`` stores its results apart.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from botorch import fit_gpytorch_mll
from botorch.acquisition import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.transforms import Warp
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin, Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior
from scipy import stats
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_baker.botorch import DKLBNGP, BaKerGP

from . import command, data
from .report import table
from .store import Cell, Store

NUM_STEPS, NUM_SCORED_STEPS = 20, 10
NAMES = ("hartmann3", "chirp2", "cliff2", "noisy2", "crossed-barrel", "p3ht")


class Problem(NamedTuple):
    """A function to maximize on the unit cube.

    :param floor: Regrets count as at least this.
    :param noise: The standard deviation of a measurement.
    :param pool: The only points that can be measured, each once.
    """

    function: Callable[[Tensor], Tensor]
    num_dims: int
    optimum: float
    floor: float = 1e-5  # Hartmann's optimum is known to no more digits
    noise: Callable[[Tensor], Tensor] | None = None
    pool: Tensor | None = None
    num_initial: int = 10


def chirp(x: Tensor) -> Tensor:
    """A sum over the columns of a curve that swings fast near 0 and is nearly straight above 0.5."""
    return -(torch.sin(30 * (x - 0.9) ** 4) * torch.cos(2 * (x - 0.9)) + (x - 0.9) / 2).sum(-1)


def cliff(x: Tensor) -> Tensor:
    """A hill whose top, of height 0 at (0.55, 0.4), lies 0.09 from an oblique edge."""
    hill = -2 * (x[:, 0] - 0.55) ** 2 - 3 * (x[:, 1] - 0.4) ** 2
    return hill - 2 * torch.sigmoid((x[:, 0] + 0.5 * x[:, 1] - 0.85) / 0.005)


def campaign(name: str) -> Problem:
    """A design's value is the mean of its measurements. The floor is a hundredth of the range."""
    frame = pd.read_csv(data.locate(f"experiments/{name}.csv"))
    designs = torch.tensor(frame.groupby(list(frame.columns[:-1]), as_index=False).mean().to_numpy())
    x, y = designs[:, :-1], designs[:, -1]
    pool = (x - x.amin(0)) / (x.amax(0) - x.amin(0))
    floor = (y.max() - y.min()).item() / 100
    return Problem(lambda points: y[torch.cdist(points, pool).argmin(-1)], x.size(1), y.max().item(), floor, pool=pool)


@functools.cache
def problem_named(name: str) -> Problem:
    if name == "hartmann3":
        return Problem(hartmann := Hartmann(dim=3, negate=True), 3, hartmann.optimal_value)
    if name == "chirp2":
        return Problem(chirp, 2, 2 * chirp(torch.linspace(0, 1, 10**6, dtype=torch.float64)[:, None]).max().item())
    if name == "cliff2":
        return Problem(cliff, 2, 0.0)
    if name == "noisy2":
        branin, corner = Branin(negate=True), torch.tensor([-5.0, 0.0])
        options: Any = {"noise": lambda x: 2 * 10 ** x[:, 0], "num_initial": 30}
        return Problem(lambda x: branin(corner + 15 * x), 2, branin.optimal_value, **options)
    return campaign(name)


def stock_matern(X: Tensor, Y: Tensor, **options: Any) -> SingleTaskGP:
    kernel = get_covar_module_with_dim_scaled_prior(X.size(-1), use_rbf_kernel=False)
    return SingleTaskGP(X, Y, covar_module=kernel, **options)


def stock_warp(X: Tensor, Y: Tensor) -> SingleTaskGP:
    """Each column goes through a Kumaraswamy CDF, with the priors of BoTorch's tutorial."""
    priors = {f"concentration{i}_prior": LogNormalPrior(0.0, 0.75**0.5) for i in (0, 1)}
    warp = Warp(X.size(-1), list(range(X.size(-1))), bounds=unit_cube(X.size(-1)), **priors)
    return SingleTaskGP(X, Y, input_transform=warp)


SURROGATES: dict[str, Callable[..., SingleTaskGP]] = {
    "SingleTaskGP": SingleTaskGP,
    "SingleTaskGP, Matern": stock_matern,
    "SingleTaskGP, Warp": stock_warp,
    "BaKerGP": BaKerGP,
    "BaKerGP, heteroskedastic": functools.partial(BaKerGP, heteroskedastic=True),
    "BaKerGP, no warp": lambda X, Y: stock_matern(X, Y, likelihood=BaKerGP(X, Y).likelihood),
    "DKLBNGP": DKLBNGP,
}
RANKED = list(SURROGATES)[:4]
ONLY_ON = {"BaKerGP, heteroskedastic": ("noisy2",), "BaKerGP, no warp": NAMES[:3], "DKLBNGP": ("hartmann3", "chirp2")}


def unit_cube(num_dims: int) -> Tensor:
    return torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, num_dims)


def next_point(problem: Problem, acquisition: LogExpectedImprovement, X: Tensor) -> Tensor:
    if problem.pool is None:
        return optimize_acqf(acquisition, unit_cube(problem.num_dims), 1, num_restarts=4, raw_samples=256)[0]
    left = problem.pool[torch.cdist(problem.pool, X).amin(-1) > 1e-6]
    with torch.no_grad():
        return left[acquisition(left.unsqueeze(-2)).argmax(0, keepdim=True)]


def run(name: str, surrogate: str, seed: int, num_steps: int = NUM_STEPS) -> dict[str, Any]:
    """The regret after the initial design, which all surrogates share, and after each further measurement.

    It is that of the best point so far. With noise, that is the measured point with the highest posterior mean.
    """
    problem, generator = problem_named(name), torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    if problem.pool is None:
        X = SobolEngine(problem.num_dims, scramble=True, seed=seed).draw(problem.num_initial, dtype=torch.float64)
    else:
        X = problem.pool[torch.randperm(len(problem.pool), generator=generator)[: problem.num_initial]]
    errors = torch.randn(len(X) + num_steps, dtype=torch.float64, generator=generator)
    regrets, seconds = [], 0.0
    for step in range(num_steps + 1):
        values, start = problem.function(X), time.process_time()
        believed = values if problem.noise is None else values + problem.noise(X) * errors[: len(X)]
        if step < num_steps or problem.noise is not None:
            model = SURROGATES[surrogate](X, believed.unsqueeze(-1))
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        if problem.noise is not None:
            believed = model.posterior(X).mean.detach().view(-1, len(X)).mean(0)
        regrets.append(problem.optimum - values[believed.argmax()].item())
        if step < num_steps:
            X = torch.cat([X, next_point(problem, LogExpectedImprovement(model, believed.max()), X)])
            seconds += (time.process_time() - start) / num_steps
    return {"regrets": " ".join(f"{value:.3g}" for value in regrets), "seconds": round(seconds, 3)}


def cell(name: str, surrogate: str, seed: int, group: str) -> Cell:
    return Cell(group, f"{name}/{surrogate}/{seed}", run, {"name": name, "surrogate": surrogate, "seed": seed})


def score(name: str, result: dict[str, Any]) -> float:
    """The mean of log10 regret over the last steps."""
    regrets = np.array(result["regrets"].split(), float)[-NUM_SCORED_STEPS:]
    return np.log10(regrets.clip(problem_named(name).floor)).mean()


def report(store: Store, seeds: Sequence[int] = range(20), group: str = "bayesopt") -> str:
    """Means over the seeds. Differences are taken seed by seed, and have their standard errors."""
    scores, seconds = {}, {}
    for name in NAMES:
        for surrogate in SURROGATES:
            if len(results := store.results([cell(name, surrogate, seed, group) for seed in seeds])) == len(seeds):
                scores[name, surrogate] = np.array([score(name, result) for result in results])
                seconds[name, surrogate] = np.mean([result["seconds"] for result in results])

    def rows(entry: Callable[[str, str], str], surrogates: Sequence[str]) -> list[list[str]]:
        return [[each, *(entry(name, each) if (name, each) in scores else "" for name in NAMES)] for each in surrogates]

    def lead(name: str, rival: str) -> str:
        differences = scores[name, rival] - scores.get((name, "BaKerGP"), np.nan)
        return f"{differences.mean():.2f} +- {stats.sem(differences):.2f}"

    means = [[scores.get((name, each), np.array(np.nan)).mean() for each in RANKED] for name in NAMES]
    ranks = zip(RANKED, stats.rankdata(means, axis=1).mean(0), strict=True)
    parts = [
        table(["log10 regret", *NAMES], rows(lambda *key: f"{scores[key].mean():.2f}", list(SURROGATES))),
        table(["BaKerGP's lead over", *NAMES], rows(lead, [each for each in SURROGATES if each != "BaKerGP"])),
        table(["Seconds a step", *NAMES], rows(lambda *key: f"{seconds[key]:.2f}", list(SURROGATES))),
        "Mean rank: " + "; ".join(f"{surrogate} {rank:.2f}" for surrogate, rank in ranks),
    ]
    return "\n\n".join(parts)


if __name__ == "__main__":
    parser = command.parser_for(__doc__, ["scores"])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--num-seeds", type=int, default=20)
    options = parser.parse_args()
    group = f"bayesopt_from_{options.first_seed}" if options.first_seed else "bayesopt"
    seeds = range(options.first_seed, options.first_seed + options.num_seeds)
    pairs = [(name, surrogate) for surrogate in SURROGATES for name in ONLY_ON.get(surrogate, NAMES)]
    cells = [cell(*pair, seed, group) for seed in seeds for pair in pairs]
    command.execute(options, {"scores": cells}, lambda store: report(store, seeds, group))
