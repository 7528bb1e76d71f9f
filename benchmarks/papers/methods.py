"""The seven methods of the BaKer-Nets paper, as dense networks for rows and as LeNets for images."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gpytorch.kernels import Kernel, LinearKernel, RBFKernel, ScaleKernel, SpectralMixtureKernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor, nn

from gpytorch_baker.bridge import bridges
from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BaKerNet, BatchNormExtractor

from . import training
from .training import Steps

DEEP_KERNELS = ("DKL-LI", "DKL-GA", "DKL-SM")  # each starts from the trained DNN, and so belongs to its cell
BRIDGES: dict[str, dict[str, Any]] = {
    "SRFF": {"posterior": "point", "stationary": True},
    "DSKN": {"posterior": "point"},
    "BaKer-Net": {"initial_scale": 0.3},
}
NETWORKS = ("DNN", *BRIDGES)
METHODS = ("DNN", *DEEP_KERNELS, *BRIDGES)
BATCH_SIZE = 128
NUM_INDUCING = 64
WARMUP = 0.1


def descend(elbo: training.Objective, x: Tensor, y: Tensor, steps: int, lr: float, seed: int) -> Steps:
    return training.descend(elbo, x, y, steps=steps, batch_size=BATCH_SIZE, lr=lr, seed=seed, warmup=WARMUP)


def sigmoid_network(shape: torch.Size, widths: Sequence[int], num_outputs: int) -> nn.Sequential:
    """Sigmoid units with Xavier's start. For images, the convolutions of ``BaKerNet.lenet`` come first."""
    layers: list[nn.Module] = []
    if len(shape) == 3:
        for channels, filters in pairwise((shape[0], 6, 16)):
            layers += [nn.Conv2d(channels, filters, 5), nn.MaxPool2d(2), nn.Sigmoid()]
        layers.append(nn.Flatten())
    num_dims = nn.Sequential(*layers)(torch.zeros(1, *shape)).size(-1)
    for sizes in pairwise((num_dims, *widths)):
        layers += [nn.Linear(*sizes), nn.Sigmoid()]
    network = nn.Sequential(*layers, nn.Linear(widths[-1], num_outputs))
    for layer in network:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network.to(memory_format=torch.channels_last)


def kernel(method: str, num_features: int) -> Kernel:
    """For standardized features. The spectral mixture starts as four slow waves, from narrow to wide."""
    if method == "DKL-LI":
        return LinearKernel()
    if method == "DKL-GA":
        return ScaleKernel(RBFKernel())
    mixture = SpectralMixtureKernel(4, ard_num_dims=num_features)
    lengthscales = num_features**0.5 * torch.tensor([1.0, 2, 4, 8]).view(4, 1, 1).expand(4, 1, num_features)
    mixture.mixture_scales = 1 / (2 * math.pi * lengthscales)
    mixture.mixture_means = mixture.mixture_scales * torch.empty(4, 1, num_features).uniform_(0.1, 1)
    mixture.mixture_weights = torch.full((4,), 0.25)
    return ScaleKernel(mixture)


def deep_kernel(method: str, dnn: training.Objective, x: Tensor, y: Tensor) -> training.Objective:
    """Plain DKL on a copy of a trained DNN, whose outputs are the features. A single output gets a second, untrained.

    Its one batch norm is frozen: it centres the features, and divides them all by one number.
    """
    *body, last = copy.deepcopy(dnn.model)
    (likelihood, num_outputs), num_features = training.head(y), max(2, last.out_features)
    features = nn.Linear(last.in_features, num_features)
    features.weight.data[:num_outputs] = last.weight.data
    network, scaling = nn.Sequential(*body, features), nn.BatchNorm1d(num_features, affine=False).eval()
    with torch.no_grad():
        variance, scaling.running_mean = torch.var_mean(network(x[torch.randperm(len(y))[:1024]]), 0)
    scaling.running_var = variance.mean().repeat(num_features)
    extractor = BatchNormExtractor(network.append(scaling), num_features=num_features, num_draws=1)
    model = DKLBN(extractor, NUM_INDUCING, num_outputs=num_outputs, kernel=kernel(method, num_features))
    return training.objective(model, likelihood, x, y)


def tune_deep_kernel(elbo: training.Objective, x: Tensor, y: Tensor, steps: int, lr: float, seed: int) -> Steps:
    """Train the GP at a high rate, and with it the network, at a tenth of the rate ``lr`` that it was trained with."""
    schedule = {"steps": steps, "batch_size": BATCH_SIZE, "seed": seed, "warmup": WARMUP}
    return training.descend(elbo, x, y, lr=lr / 10, gp_lr=training.NOISE_LR, **schedule)


def build(
    method: str, x: Tensor, y: Tensor, *, widths: Sequence[int], seed: int, kl_factor: float = 1.0, **options: Any
) -> training.Objective:
    """The objective of one of ``NETWORKS``, initialized from the data.

    :param kl_factor: A factor on the KL weight min(1, 3 n / P), for n rows and P frequencies.
    :param options: For ``BaKerNet``.
    """
    torch.manual_seed(seed)
    likelihood, num_outputs = training.head(y)
    if method == "DNN":
        return training.objective(sigmoid_network(x.shape[1:], widths, num_outputs), likelihood, x, y)
    options = BRIDGES[method] | options
    if x.dim() == 4:
        net = BaKerNet.lenet(x.shape[1:], num_outputs, **options)
    else:
        net = BaKerNet(x.size(-1), num_outputs, widths=widths, **options)
    elbo = training.objective(net, likelihood, x, y)
    elbo.kl_weight = kl_factor * min(1, 3 * len(y) / sum(bridge.noise.numel() for bridge in bridges(net)))
    return elbo


def guesses(elbo: training.Objective, train_x: Tensor, x: Tensor, num_draws: int) -> Tensor:
    """Means for regression, and otherwise class probabilities."""
    if isinstance(elbo.model, DKLBN):
        training.settle(elbo.model, train_x, 2)
    is_random = isinstance(elbo.model, BaKerNet) and elbo.model.layers[0].bridge.is_random
    prediction = training.forecast(elbo, x, num_draws if is_random else None)
    return prediction.mean if isinstance(elbo.likelihood, GaussianLikelihood) else prediction.probs
