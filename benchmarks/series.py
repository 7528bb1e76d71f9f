"""Our kernels against GPyTorch's, on series and uneven functions: ``python -m benchmarks series``."""

import math
import warnings
from collections.abc import Callable

import gpytorch
import numpy as np
import torch
from gpytorch import kernels as stock
from linear_operator.utils.errors import NanError, NotPSDError
from scipy import stats
from torch import Tensor

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel, DeepBaKerKernel, ExpectedBaKerKernel, WarpedBaKerKernel

from . import command, data
from .gps import MANY_PAIRS, MANY_PAIRS_SCHEDULE, ExactGP
from .report import table
from .store import Cell, Store
from .training import maximize

NOISE = 0.1
STEPS, LR = 200, 0.1
MAX_FIT_ROWS = 400
NUM_SEEDS = 10

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "chirp": lambda x: torch.sin(2 * math.pi * (2 * x[:, 0] + 6 * x[:, 0] ** 2)),
    "step": lambda x: torch.sign(x[:, 0] - 0.5),
    "2-D": lambda x: torch.sin(20 * x[:, 0] ** 2) * torch.cos(6 * x[:, 0] * x[:, 1]),
}
FORECASTS = ("airline", "co2")
TASKS = (*FUNCTIONS, "mcycle", "solar", *FORECASTS)


def matern(d: int) -> stock.Kernel:
    return stock.MaternKernel(nu=2.5, ard_num_dims=d)


KERNELS: dict[str, Callable[[int], stock.Kernel]] = {
    "RBF": lambda d: stock.RBFKernel(ard_num_dims=d),
    "Matern": matern,
    "SpectralMixture": lambda d: stock.SpectralMixtureKernel(4, ard_num_dims=d),
    "SpectralDelta": lambda d: stock.SpectralDeltaKernel(d, num_deltas=128, ard_num_dims=d),
    "RFF": lambda d: stock.RFFKernel(128, d, ard_num_dims=d),
    "BaKer": BaKerKernel,
    "BaKer, many pairs": lambda d: BaKerKernel(d, **MANY_PAIRS),
    "Deep": DeepBaKerKernel,
    "Expected": ExpectedBaKerKernel,
    "Warped RBF": lambda d: WarpedBaKerKernel(stock.RBFKernel(ard_num_dims=d), d),
    "Warped Matern": lambda d: WarpedBaKerKernel(matern(d), d),
}


def load(task: str, seed: int) -> data.Split:
    """Inputs are standardized, and so are the targets of the real series."""
    if task in FUNCTIONS:
        generator = torch.Generator().manual_seed(seed)
        n, d = (600, 2) if task == "2-D" else (200, 1)
        x = torch.rand(n + 1000, d, generator=generator)
        y = FUNCTIONS[task](x) + NOISE * torch.randn(len(x), generator=generator)
        return data.standardized(data.Split(x[:n], y[:n], x[n:], y[n:]), targets=False)
    x, y = data.table(f"series/{task}")
    n = int(0.8 * len(y))
    forecast = data.Split(x[:n], y[:n], x[n:], y[n:])
    return data.standardized(forecast if task in FORECASTS else data.random_split(x, y, seed, 0.8))


def start_spectral(kernel: stock.Kernel, x: Tensor, y: Tensor) -> None:
    """Give GPyTorch's spectral kernels the start that ours get: the same lines, and the same lengthscale."""
    ours = BaKerKernel(x.size(-1), num_pairs=4)
    initialize_from_data(ours, x, y)
    is_line = ours.line_widths > 0
    if isinstance(kernel, stock.SpectralMixtureKernel):
        means = torch.where(is_line, ours.line_frequencies, torch.randn(is_line.shape) / ours.lengthscale)
        scales = torch.where(is_line, 0.1 * ours.line_widths, 0.5 / ours.lengthscale)
        kernel.mixture_means = (means.abs().clamp_min(1e-3) / (2 * math.pi)).detach().unsqueeze(-2)
        kernel.mixture_scales = (scales / (2 * math.pi)).detach().unsqueeze(-2)
        kernel.mixture_weights = ours.amplitudes.detach()
    else:
        kernel.lengthscale = ours.lengthscale.detach()
        deltas = torch.randn(kernel.Z.shape)
        deltas[:4] = torch.where(is_line, ours.line_frequencies * ours.lengthscale.detach(), deltas[:4])
        kernel.Z = deltas.abs().clamp_min(1e-3) / (2 * math.pi)


def fit(task: str, name: str, split: data.Split) -> ExactGP:
    """Adam, with a rate that falls to zero on a cosine. Forecasts get a linear mean, whatever the kernel.

    On co2, hyperparameters are fitted on 400 random rows, and predictions condition on all 1,780.
    """
    rows = torch.randperm(len(split.train_y))[: MAX_FIT_ROWS if task == "co2" else None]
    x, y = split.train_x[rows], split.train_y[rows]
    kernel = KERNELS[name](x.size(-1))
    model = ExactGP(x, y, stock.ScaleKernel(kernel))
    initialize_from_data(model, x, y)
    if task in FORECASTS:
        model.mean_module = gpytorch.means.LinearMean(1)
        model.mean_module.initialize(weights=torch.linalg.lstsq(x, y.unsqueeze(-1)).solution, bias=0.0)
    if name.startswith("Spectral"):
        start_spectral(kernel, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    steps, lr = MANY_PAIRS_SCHEDULE if name == "BaKer, many pairs" else (STEPS, LR)
    maximize(lambda: mll(model(x), y), model, steps, lr, cosine=True)
    model.set_train_data(split.train_x, split.train_y, strict=False)
    return model


def run(task: str, name: str, seed: int) -> dict[str, float]:
    split = load(task, seed)
    torch.manual_seed(seed)
    try:
        prediction = predict(fit(task, name, split), split.test_x)
    except (NanError, NotPSDError):
        return {"rmse": math.nan, "nll": math.nan}
    rmse, nll = (prediction.mean - split.test_y).square().mean().sqrt(), -prediction.log_prob(split.test_y).mean()
    return {"rmse": round(rmse.item(), 4), "nll": round(nll.item(), 4)}


def cells(task: str, name: str) -> list[Cell]:
    settings = [{"task": task, "name": name, "seed": seed} for seed in range(NUM_SEEDS)]
    return [Cell("series", "/".join(map(str, each.values())), run, each) for each in settings]


def report(store: Store) -> str:
    """Bold is a lower score than RBF's and than Matern's, each by a two-sided paired t-test at 0.05."""

    def scores(task: str, name: str, metric: str) -> np.ndarray:
        return np.array([result[metric] for result in store.results(cells(task, name))])

    def entry(task: str, name: str, metric: str) -> str:
        values, *rivals = (scores(task, each, metric) for each in (name, "RBF", "Matern"))
        good = values[np.isfinite(values)]
        if len(values) < NUM_SEEDS or len(good) < 2:
            return ""
        text = f"{good.mean():.3f} ({stats.sem(good):.3f})"
        if len(good) < len(values):
            return f"{text} [{len(values) - len(good)} failed]"
        beats = (
            len(rival) == len(values) and values.mean() < rival.mean() and stats.ttest_rel(values, rival).pvalue < 0.05
            for rival in rivals
        )
        return f"**{text}**" if all(beats) else text

    return "\n\n".join(
        table(
            [metric.upper(), *TASKS],
            [[name, *(entry(task, name, metric) for task in TASKS)] for name in KERNELS],
        )
        for metric in ("nll", "rmse")
    )


if __name__ == "__main__":
    parser = command.parser_for(__doc__, ["scores"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--kernels", nargs="+", choices=KERNELS, default=KERNELS)
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore", gpytorch.utils.warnings.NumericalWarning)
    chosen = [cell for task in options.tasks for name in options.kernels for cell in cells(task, name)]
    command.execute(options, {"scores": chosen}, report)
