"""How every network and deep kernel here is started, trained and asked to predict."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, Likelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn
from tqdm import tqdm

from gpytorch_baker import Prediction, initialize_from_data, predict
from gpytorch_baker.likelihoods import SoftmaxLikelihood
from gpytorch_baker.mlls import NetworkELBO
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import collect_statistics

from ..training import ascend, batches, on_batches

Objective = NetworkELBO | VariationalELBO  # each holds its model and its likelihood
Steps = Iterator[tuple[int, float]]  # after each step, their number and its loss
NOISE_LR = 0.02  # at a network's rate, a Gaussian likelihood's noise would hardly move


def head(y: Tensor) -> tuple[Likelihood, int]:
    """The likelihood for real targets or for integer labels, and the number of outputs that it takes."""
    if y.is_floating_point():
        return GaussianLikelihood(), 1
    num_classes = int(y.max()) + 1
    if num_classes <= 2:
        return BernoulliLikelihood(), 1
    return SoftmaxLikelihood(num_classes=num_classes, mixing_weights=False), num_classes


def objective(model: nn.Module, likelihood: Likelihood, x: Tensor, y: Tensor) -> Objective:
    """Initialize the model from the data. Without a bridge, ``NetworkELBO`` is the mean log likelihood."""
    initialize_from_data(model, x, y, likelihood=likelihood)
    return (VariationalELBO if isinstance(model, DKLBN) else NetworkELBO)(likelihood, model, num_data=len(y))


def descend(
    elbo: Objective,
    x: Tensor,
    y: Tensor,
    *,
    steps: int,
    batch_size: int,
    lr: float,
    seed: int,
    warmup: float = 0.0,
    gp_lr: float | None = None,
) -> Steps:
    """Adam, with rates that fall to 0 on a cosine.

    :param warmup: The share of the steps over which the rates first rise from 0.
    :param gp_lr: A rate of its own for what a deep kernel has beside its network.
    """
    network = list((elbo.model if gp_lr is None else elbo.model.extractor).parameters())
    known = set(network)
    groups = [
        {"params": network},
        {"params": [p for p in elbo.model.parameters() if p not in known], "lr": gp_lr or lr},
        {"params": elbo.likelihood.parameters(), "lr": NOISE_LR},
    ]
    objective = on_batches(lambda x, y: elbo(elbo.model(x), y), x, y, batches(len(y), batch_size, seed))
    values = tqdm(ascend(objective, groups, lr, steps, warmup), total=steps, leave=False, disable=None, delay=2)
    for step, value in enumerate(values, 1):
        yield step, -value.item()


def pretrain(network: nn.Sequential, x: Tensor, y: Tensor, *, steps: int, **schedule: Any) -> None:
    """Train plain DKL's network under a linear head, for a quarter of ``steps``, and then standardize its features.

    Without this they outrun the inducing points in the first steps, and the GP stays at chance.

    :param network: Its last layer is a frozen batch norm, which takes the standardization.
    """
    (likelihood, num_outputs), body, scaling = head(y), network[:-1], network[-1]
    elbo = objective(nn.Sequential(body, nn.Linear(scaling.num_features, num_outputs)), likelihood, x, y)
    list(descend(elbo, x, y, steps=max(steps // 4, 1), **schedule))
    with torch.no_grad():
        features = torch.cat([body(x[rows]) for rows in torch.randperm(len(y))[:1024].split(128)])
    scaling.running_var, scaling.running_mean = torch.var_mean(features, 0)


def settle(model: nn.Module, x: Tensor, batch_size: int) -> None:
    """Give batch norm the statistics of the current weights: draws for a GP, or the mean of 32 batches otherwise."""
    if isinstance(model, DKLBN):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*all draws are equal")  # as plain DKL's are meant to be
            collect_statistics(model, x, batch_size=batch_size)
    else:
        rows = batches(len(x), batch_size, seed=0)
        torch.optim.swa_utils.update_bn((x[next(rows)] for _ in range(32)), model)


def forecast(elbo: Objective, x: Tensor, num_draws: int | None = None) -> Prediction:
    return predict(elbo.model, x, elbo.likelihood, num_draws=num_draws)
