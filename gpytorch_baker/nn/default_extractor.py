"""The networks that a DKL-BN estimator starts from."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from .._utils.seeds import normal_like
from . import architectures
from .extractor import BatchNormExtractor

NUM_FEATURES = 16
WIDTHS = (128, 64, 64)
MAX_COSINES, MAX_COSINES_PER_COLUMN = 128, 16
MAX_SIDE = 8
FIRST_NOISE, NOISY_STEPS = 0.7, 300


class InputNoise(nn.Module):
    """Adds noise in training, which fades over the first steps. So stopping early also chooses how much is left."""

    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and torch.is_grad_enabled()):
            return x
        self.steps += 1
        return x + FIRST_NOISE * (1 - self.steps / NOISY_STEPS).clamp_min(0) * normal_like(x)


class CosineFeatures(nn.Module):
    r"""Follows the columns with :math:`\cos 2 \pi (w x_i + b)` of each, for learned :math:`w` and :math:`b`.

    A plain network is slow to learn a target that varies quickly along one column.

    >>> CosineFeatures(3, 4)(torch.randn(5, 3)).shape
    torch.Size([5, 15])
    """

    def __init__(self, num_dims: int, count: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(0.3 * torch.randn(num_dims * count))
        self.phase = nn.Parameter(torch.rand(num_dims * count))
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        turns = torch.addcmul(self.phase, x.repeat(1, self.count), self.frequency)
        return torch.cat([x, torch.cos(2 * math.pi * turns)], -1)


class TableNetwork(nn.Module):
    """A linear map plus a network, both batch-normalized. After few steps the result is still nearly linear.

    >>> TableNetwork(3, 2)(torch.randn(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(self, num_dims: int, num_features: int) -> None:
        super().__init__()
        count = min(MAX_COSINES_PER_COLUMN, MAX_COSINES // num_dims)
        layers: list[nn.Module] = [CosineFeatures(num_dims, count)] if count else []
        for sizes in pairwise((num_dims * (count + 1), *WIDTHS)):
            layers += [nn.Linear(*sizes, bias=False), nn.BatchNorm1d(sizes[1]), nn.SiLU()]
        self.blur = InputNoise()  # the name is in stored states
        self.linear = nn.Sequential(nn.Linear(num_dims, num_features, bias=False), nn.BatchNorm1d(num_features))
        self.deep = nn.Sequential(*layers, nn.Linear(WIDTHS[-1], num_features))
        for part in (self.linear, self.deep):
            first = next(layer.weight for layer in part if isinstance(layer, nn.Linear)).detach()
            first[:, :num_dims] *= 0.1  # before batch norm, small weights are soon replaced by learned ones
            first[:, num_dims:] = 0

    def forward(self, x: Tensor) -> Tensor:
        x = self.blur(x)
        return self.linear(x) + self.deep(x)


def default_extractor(shape: torch.Size, num_outputs: int, num_draws: int) -> BatchNormExtractor:
    """For inputs of this shape: rows, ``channels x height x width``, or those of ``pad_sequences``."""
    num_features = max(NUM_FEATURES, min(num_outputs, WIDTHS[-1]))
    if len(shape) == 2:
        return BatchNormExtractor.sequence(shape[0] - 1, num_features=num_features, num_draws=num_draws)
    if len(shape) == 1:
        network: nn.Module = TableNetwork(shape[0], num_features)
    else:  # the paper's two convolutions, and one more for each halving that a large image needs
        depth = max(2, math.ceil(math.log2(math.sqrt(shape[1:].numel()) / MAX_SIDE)))
        network = architectures.conv(shape, True, num_features, (32, *[64] * (depth - 1)))
        network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return BatchNormExtractor(network, num_features=num_features, num_draws=num_draws, input_shape=shape)
