"""Prints the tables of ``docs/series.md`` from the stored results, and redraws its pictures with ``--pictures``."""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from gpytorch_baker import predict

from . import series

IMAGES = Path(__file__).parents[1] / "docs" / "images"
NOISE_FLOOR = 0.5 * math.log(2 * math.pi * math.e * series.NOISE**2)
OURS = ("BaKer", "Deep", "Expected", "Warped RBF", "Warped Matern")


def scores(task: str, name: str, metric: str = "nll") -> np.ndarray:
    results = series.stored(task)
    return np.array([results[f"{name}/{seed}"][metric] for seed in range(series.NUM_SEEDS)])


def beats_both(task: str, name: str) -> bool:
    """A lower NLL than RBF's and than Matern's, each by a two-sided paired t-test at 0.05."""
    tests = (stats.ttest_rel(scores(task, name), scores(task, rival)) for rival in ("RBF", "Matern"))
    return all(test.statistic < 0 and test.pvalue < 0.05 for test in tests)


def table(metric: str) -> str:
    lines = [f"| {metric.upper()} | {' | '.join(series.TASKS)} |", "|---" * (1 + len(series.TASKS)) + "|"]
    for name in series.KERNELS:
        cells = []
        for task in series.TASKS:
            values = scores(task, name, metric)
            good = values[np.isfinite(values)]
            cell = f"{good.mean():.3f} ({stats.sem(good):.3f})" if len(good) > 1 else ""
            cell += f" [{len(values) - len(good)} failed]" if len(good) < len(values) else ""
            cells.append(
                f"**{cell}**" if metric == "nll" and name not in ("RBF", "Matern") and beats_both(task, name) else cell
            )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def summary() -> str:
    lines = []
    for task in series.FUNCTIONS:
        best = min(scores(task, rival).mean() for rival in ("RBF", "Matern"))
        closed = {name: round(float((best - scores(task, name).mean()) / (best - NOISE_FLOOR)), 2) for name in OURS}
        lines.append(f"{task}: share of the gap to the noise floor that is closed: {closed}")
    for base in ("RBF", "Matern"):
        excess = {task: (scores(task, f"Warped {base}") - scores(task, base)) for task in series.TASKS}
        cells = ", ".join(f"{task} {values.mean():.3f} and {values.max():.3f}" for task, values in excess.items())
        lines.append(f"Warped {base} minus {base}, mean and worst seed: {cells}")
    return "\n".join(lines)


def picture(file: str, tasks: tuple[str, ...], names: tuple[str, ...]) -> None:
    """The mean and the 95% interval of seed 0."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(len(tasks), len(names), figsize=(4 * len(names), 2.3 * len(tasks)), sharey="row")
    for row, task in zip(axes, tasks, strict=True):
        split = series.load(task, 0)
        grid = torch.linspace(split.train_x.min(), max(split.train_x.max(), split.test_x.max()), 600)
        for ax, name in zip(row, names, strict=True):
            torch.manual_seed(0)
            prediction = predict(series.fit(task, name, split), grid)
            ax.fill_between(grid, *prediction.interval(0.95), alpha=0.3, linewidth=0)
            ax.plot(split.train_x, split.train_y, ".", color="0.3", markersize=1.5)
            if task not in series.FUNCTIONS:
                ax.plot(split.test_x, split.test_y, ".", color="C3", markersize=1.5)
            ax.plot(grid, prediction.mean, linewidth=1)
            ax.set(title=f"{task}: {name}", xticks=[])
    figure.tight_layout()
    IMAGES.mkdir(exist_ok=True)
    figure.savefig(IMAGES / file, dpi=80)


if __name__ == "__main__":
    if "--pictures" in sys.argv:
        picture("series_warped.png", ("chirp", "step", "mcycle"), ("RBF", "Matern", "Warped Matern"))
        picture("series_forecasts.png", series.FORECASTS, ("RBF", "BaKer", "Expected"))
    else:
        print(table("nll"), table("rmse"), summary(), sep="\n\n")
