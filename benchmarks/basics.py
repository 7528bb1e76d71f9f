"""The two papers' main jobs: ``python -m benchmarks basics [airfoil] [periodic] [odd_even]``."""

import math

import gpytorch
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from gpytorch_baker import initialize_from_data, predict
from gpytorch_baker.kernels import BaKerKernel
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor, collect_statistics

from . import command, data
from .gps import MANY_PAIRS, MANY_PAIRS_SCHEDULE, ExactGP, fit_exact, fit_svgp
from .store import Cell
from .training import maximize, on_batches

AIRFOIL_FITS = {  # the options of a BaKerKernel, or None for RBF; the fit; its steps and its rate
    "exact, RBF": (None, fit_exact, 100, 0.1),
    "exact, BaKer": ({}, fit_exact, 100, 0.1),
    "exact, BaKer, many pairs": (MANY_PAIRS, fit_exact, *MANY_PAIRS_SCHEDULE),
    "SVGP, RBF": (None, fit_svgp, 1000, 0.01),
    "SVGP, BaKer": ({}, fit_svgp, 1000, 0.01),
}


def regression_scores(model: torch.nn.Module, split: data.Split) -> dict[str, float]:
    prediction = predict(model, split.test_x)
    return {
        "mse": (prediction.mean - split.test_y).square().mean().item(),
        "nll": -prediction.log_prob(split.test_y).mean().item(),
    }


def airfoil(seed: int) -> dict[str, dict[str, float]]:
    """A 50/50 split, standardized. The SVGP has 128 inducing points."""
    split = data.standardized(data.random_split(*data.table("tabular/airfoil"), seed))
    scores = {}
    for name, (options, fit, steps, lr) in AIRFOIL_FITS.items():
        torch.manual_seed(seed)
        kernel = RBFKernel(ard_num_dims=5) if options is None else BaKerKernel(5, **options)
        scores[name] = regression_scores(fit(split.train_x, split.train_y, ScaleKernel(kernel), steps, lr), split)
    return scores


def periodic_split(seed: int) -> data.Split:
    """sin(2 pi x) with noise 0.1: 200 training points in [0, 5], and 200 test points in [5, 7]."""
    generator = torch.Generator().manual_seed(seed)
    train_x, test_x = 5 * torch.rand(200, 1, generator=generator), 5 + 2 * torch.rand(200, 1, generator=generator)
    train_y, test_y = (
        torch.sin(2 * math.pi * x[:, 0]) + 0.1 * torch.randn(200, generator=generator) for x in (train_x, test_x)
    )
    return data.Split(train_x, train_y, test_x, test_y)


def periodic(seed: int) -> dict[str, dict[str, float]]:
    """A forecast by an exact GP after 300 steps at 0.05, with a learned bridge and with one held at the prior.

    The last two rows leave out the periodogram and the amplitudes, to show what the bridge learns by itself.
    """
    split, scores = periodic_split(seed), {}
    for posterior in ("full", "prior"):
        torch.manual_seed(seed)
        model = fit_exact(split.train_x, split.train_y, ScaleKernel(BaKerKernel(1, posterior=posterior)), 300, 0.05)
        scores[posterior] = regression_scores(model, split)
    for posterior in ("full", "prior"):
        torch.manual_seed(seed)
        scores[f"{posterior}, bridge alone"] = regression_scores(fit_bridge_alone(split, posterior), split)
    return scores


def fit_bridge_alone(split: data.Split, posterior: str) -> ExactGP:
    """8 pairs of equal amplitude, from a random start that has not seen the targets; 1,000 steps at 0.01."""
    kernel = BaKerKernel(1, num_pairs=8, posterior=posterior, learn_amplitudes=False)
    model = ExactGP(split.train_x, split.train_y, ScaleKernel(kernel))
    initialize_from_data(model, split.train_x)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    maximize(lambda: mll(model(split.train_x), split.train_y), model, 1000, 0.01)
    return model


def fit_odd_even(x: torch.Tensor, y: torch.Tensor, steps: int = 600) -> tuple[DKLBN, gpytorch.likelihoods.Likelihood]:
    """The paper's network with 2 features; Adam on batches of 64, from 0.003 down to 0 on a cosine."""
    model = DKLBN(BatchNormExtractor.conv((1, 28, 28), num_features=2))
    likelihood = gpytorch.likelihoods.BernoulliLikelihood()
    initialize_from_data(model, x, y)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(y))
    objective = on_batches(lambda x, y: elbo(model(x), y), x, y, (torch.randperm(len(y))[:64] for _ in range(steps)))
    maximize(objective, model, steps, 0.003, cosine=True)
    collect_statistics(model, x)
    return model, likelihood


def odd_even(seed: int) -> dict[str, dict[str, float]]:
    """1,000 random training images of MNIST, and its whole test set."""
    mnist = data.mnist()
    torch.manual_seed(seed)
    rows = torch.randperm(len(mnist.train_y))[:1000]
    model, likelihood = fit_odd_even(mnist.train_x[rows], (mnist.train_y[rows] % 2).float())
    prediction, labels = predict(model, mnist.test_x, likelihood), mnist.test_y % 2
    scores = {
        "accuracy": (prediction.probs.argmax(-1) == labels).float().mean().item(),
        "nll": -prediction.log_prob(labels).mean().item(),
        "draw_variance": prediction.draw_variance.mean().item(),
        "conditional_variance": prediction.conditional_variance.mean().item(),
    }
    return {"DKL-BN": scores}


TASKS = {"airfoil": (airfoil, 3), "periodic": (periodic, 5), "odd_even": (odd_even, 3)}

if __name__ == "__main__":
    parts = {
        name: [Cell("basics", f"{name}/{seed}", run, {"seed": seed}) for seed in range(count)]
        for name, (run, count) in TASKS.items()
    }
    command.main(__doc__, parts)
