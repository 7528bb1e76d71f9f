"""BaKer-Nets' Figures 3 and 4: the KL divergence and the likelihood loss, as training goes on."""

import torch

from gpytorch_baker import kl_divergence

from ..store import Cell, Result
from . import methods, metrics, tabular

KL_FACTORS = (0.1, 1.0, 10.0)


def trace(name: str, widths: list[int], steps: int, lr: float, kl_factor: float, num_points: int) -> Result:
    """The whole KL, and the mean negative log likelihood of the training rows under a step's draw, both in nats."""
    x, y, test_x, test_y = tabular.load(name, seed=0)
    elbo = methods.build("BaKer-Net", x, y, widths=widths, seed=0, kl_factor=kl_factor)
    result: Result = {"kl_weight": elbo.kl_weight, "step": [], "kl": [], "loss": []}
    for step, _ in methods.descend(elbo, x, y, steps, lr, seed=0):
        if step == 1 or step % (steps // num_points) == 0:
            with torch.no_grad():
                kl = kl_divergence(elbo.model).item()
                result["loss"].append(-elbo(elbo.model(x), y).item() - elbo.kl_factor * kl / len(y))
            result["kl"].append(kl)
            result["step"].append(step)
    return result | {"mse": metrics.loss(methods.guesses(elbo, x, test_x, 32), test_y)}


def cells(quick: bool) -> list[Cell]:
    full = {"widths": [1000, 500, 50], "steps": 1024, "num_points": 32}
    settings = {"name": "airfoil", "lr": 0.01} | ({"widths": [8, 4], "steps": 2, "num_points": 2} if quick else full)
    return [Cell("terms", f"kl_factor={factor}", trace, settings | {"kl_factor": factor}) for factor in KL_FACTORS]
