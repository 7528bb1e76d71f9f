"""The tables of ``series``. ``python -m benchmarks.series_report --pictures`` draws fits into ``build``."""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy import stats

from gpytorch_baker import predict

from . import series
from .command import RESULTS
from .report import table
from .store import Store

IMAGES = Path(__file__).parents[1] / "build"


def report(store: Store) -> str:
    """Bold is a lower score than RBF's and than Matern's, each by a two-sided paired t-test at 0.05."""

    def scores(task: str, name: str, metric: str) -> np.ndarray:
        return np.array([result[metric] for result in store.results(series.cells(task, name))])

    def entry(task: str, name: str, metric: str) -> str:
        values, *rivals = (scores(task, each, metric) for each in (name, "RBF", "Matern"))
        good = values[np.isfinite(values)]
        if len(values) < series.NUM_SEEDS or len(good) < 2:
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
            [metric.upper(), *series.TASKS],
            [[name, *(entry(task, name, metric) for task in series.TASKS)] for name in series.KERNELS],
        )
        for metric in ("nll", "rmse")
    )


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
        print(report(Store(RESULTS)))
