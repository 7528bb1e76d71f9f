"""The variance of each gradient estimator: ``python -m benchmarks gradients``."""

import gpytorch
import torch
from torch import Tensor

from gpytorch_baker import initialize_from_data, redraw
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.mlls import MonteCarloObjective

from . import command, series
from .gps import ExactGP
from .report import table
from .store import Cell, Store

NUM_DRAWS, REPEATS = 8, 200


def variances(num_pairs: int) -> dict[str, float]:
    """The variance of the gradient of the objective, summed over the bridge's parameters, at the start of a fit."""
    torch.manual_seed(0)
    x, y = (part[:50].double() for part in series.load("chirp", 0)[:2])
    kernel = BaKerKernel(1, num_pairs=num_pairs)
    model, bridge = ExactGP(x, y, gpytorch.kernels.ScaleKernel(kernel)).double(), kernel.bridge
    initialize_from_data(model, x, y)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def ours(gradient: str, control_variates: bool = True) -> Tensor:
        bridge.gradient = gradient
        return MonteCarloObjective(mll, NUM_DRAWS, parallel=True, control_variates=control_variates)(x, y)

    def as_written() -> Tensor:
        """Eq. 16 with nothing added: the KL is sampled too."""
        bridge.gradient, terms = "pathwise", []
        for noise in bridge.draw_set(NUM_DRAWS):
            log_q = bridge.log_prob_of(noise)
            with torch.no_grad(), bridge.using(noise):
                log_p = torch.distributions.Normal(0.0, 1.0).log_prob(bridge()).sum()
                signal = model.likelihood(model(x)).log_prob(y) + log_p - log_q
            terms.append(log_q * signal / len(y))
        return torch.stack(terms).mean()

    estimators = {
        "pathwise": lambda: ours("pathwise"),
        "score, Eq. 16 as written": as_written,
        "score, Rao-Blackwellized": lambda: ours("score", control_variates=False),
        "score, with control variates too": lambda: ours("score"),
    }
    results = {}
    for name, estimator in estimators.items():
        samples = []
        for _ in range(REPEATS):
            redraw(model)
            samples.append(
                torch.cat([g.flatten() for g in torch.autograd.grad(estimator(), list(bridge.parameters()))])
            )
        results[name] = torch.stack(samples).var(0).sum().item()
    return results


CELLS = [Cell("gradients", f"{count} pairs", variances, {"num_pairs": count}) for count in (4, 32)]


def report(store: Store) -> str:
    results = store.results(CELLS)
    rows = [[name, *(f"{result[name]:.3g}" for result in results)] for name in results[0]]
    return table(["Variance of the gradient", *(cell.name for cell in CELLS)], rows)


if __name__ == "__main__":
    command.main(__doc__, {"scores": CELLS}, report)
