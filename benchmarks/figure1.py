"""Figure 1 of BaKer-Nets: ``python -m benchmarks figure1``.

One unit, f(x) = (cos w x + cos w' x) / 2, learns cos x on [-4 pi, 4 pi]. Its global optima are |w| = |w'| = 1. All the
starts are trained at once, as a batch of independent layers.
"""

import itertools
import math
from pathlib import Path
from typing import Any

import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor

from gpytorch_baker.mlls import NetworkELBO
from gpytorch_baker.nn import BaKerLinear

from . import command
from .report import table
from .store import Cell, Result, Store
from .training import ascend

X = torch.linspace(-4 * math.pi, 4 * math.pi, 100).unsqueeze(-1)
Y = X[:, 0].cos()
TOLERANCE = 0.05  # the basin of a global optimum reaches about 0.17 to each side
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "figure1.png"


def descend(starts: Tensor, steps: int, lr: float, decay: bool = False, **options: Any) -> Tensor:
    """The path of the frequencies' locations under Adam, ``steps + 1 x len(starts) x 2``.

    :param decay: Add the log of the bridge's prior, for a point estimate, which has no KL.
    """
    options = {"amplitude": 0.5, "prior_scale": 1.0, "kl_weight": 1.0, **options}
    batch_shape = torch.Size([len(starts)])
    layer = BaKerLinear(1, 1, batch_shape=batch_shape, **options)
    likelihood = GaussianLikelihood(batch_shape=batch_shape)
    layer.phase.requires_grad_(False).zero_()
    loc = layer.bridge.loc
    loc.data.copy_(starts.view_as(loc))
    elbo = NetworkELBO(likelihood, layer, num_data=len(Y))
    values = ascend(lambda: elbo(layer(X), Y).sum() - decay * 0.5 * loc.square().sum() / len(Y), elbo.parameters(), lr)
    return torch.stack([starts, *(loc.detach().view_as(starts).clone() for _ in itertools.islice(values, steps))])


def is_optimal(frequencies: Tensor) -> Tensor:
    return ((frequencies.abs() - 1).abs() < TOLERANCE).all(-1)


def error(frequencies: Tensor) -> Tensor:
    """The mean squared error of the unit, for frequencies ``... x 2``."""
    return ((frequencies.unsqueeze(-2) * X).cos().mean(-1) - Y).square().mean(-1)


def draw(bridge: Tensor, point: Tensor) -> None:
    """The landscape with both paths from the first start at which they part, and where all the starts end."""
    import matplotlib.pyplot as plt

    axis = torch.linspace(-3.2, 3.2, 257)
    landscape = error(torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1))
    shown = int((is_optimal(bridge[-1]) & ~is_optimal(point[-1]) & (point[0].abs() > 2).all(-1)).nonzero()[0])
    figure, (left, right) = plt.subplots(1, 2, figsize=(9.6, 4.6), sharey=True, layout="constrained")
    for axes in (left, right):
        image = axes.contourf(axis, axis, landscape, torch.linspace(0, 1.6, 17), cmap="gray", extend="max")
        axes.set(xlabel=r"$\omega$", aspect="equal")
    for name, path, color in (("BaKer-Net", bridge, "tab:red"), ("DSKN", point, "gold")):
        left.plot(*path[:, shown].T, color=color, linewidth=1.2, label=name)
        left.plot(*path[-1, shown], "*", color=color, markersize=11)
        share = is_optimal(path[-1]).float().mean()
        right.plot(*path[-1].T, ".", color=color, zorder=3 if path is bridge else 2, label=f"{name}: {share:.0%}")
    left.plot(*point[0, shown], "o", color="cyan", markersize=5, label="start")
    left.set(title="Both paths from one start", ylabel=r"$\omega'$")
    right.set(title=f"Where {point.size(1)} starts end; share at an optimum")
    for axes in (left, right):
        axes.legend(loc="center", ncols=3, fontsize=9, bbox_to_anchor=(0.5, -0.19), frameon=False)
    figure.colorbar(image, label="mean squared error", shrink=0.8)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)


def compare(steps: int) -> Result:
    torch.manual_seed(0)
    starts = 6 * torch.rand(400, 2) - 3
    paths = {
        "BaKer-Net, lr 0.02": descend(starts, steps, 0.02),
        "DSKN, lr 0.02": descend(starts, steps, 0.02, posterior="point"),
        "DSKN, lr 0.2": descend(starts, steps, 0.2, posterior="point"),
        "DSKN with the prior, lr 0.02": descend(starts, steps, 0.02, decay=True, posterior="point"),
    }
    results = {}
    for name, path in paths.items():
        shares = {step: round(is_optimal(path[step]).float().mean().item(), 4) for step in range(0, steps + 1, 1000)}
        results[name] = {"share_at_optimum": shares, "median_mse": error(path[-1]).median().item()}
    draw(paths["BaKer-Net, lr 0.02"], paths["DSKN, lr 0.02"])
    return results


CELLS = [Cell("figure1", "shares", compare, {"steps": 6000})]


def report(store: Store) -> str:
    (results,), steps = store.results(CELLS), ("1000", "2000", "4000", "6000")
    rows = [[name, *(f"{each['share_at_optimum'][step]:.0%}" for step in steps)] for name, each in results.items()]
    return table(["Steps of Adam", *steps], rows)


if __name__ == "__main__":
    command.main(__doc__, {"scores": CELLS}, report)
