"""Draws fits of ``series`` into ``build``: ``python -m benchmarks.series_pictures``."""

from pathlib import Path

import torch

from gpytorch_baker import predict

from . import series

IMAGES = Path(__file__).parents[1] / "build"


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
    picture("series_warped.png", ("chirp", "step", "mcycle"), ("RBF", "Matern", "Warped Matern"))
    picture("series_forecasts.png", series.FORECASTS, ("RBF", "BaKer", "Expected"))
