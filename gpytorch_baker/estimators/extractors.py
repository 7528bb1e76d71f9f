"""The networks that a DKL-BN estimator starts from."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from ..nn import BatchNormExtractor, architectures

NUM_FEATURES = 16
WIDTHS = (128, 64, 64)
MAX_WAVES, MAX_WAVES_PER_COLUMN = 128, 16
MAX_SIDE = 8


class Waves(nn.Module):
    r"""Follows the columns with :math:`\cos 2 \pi (w x_i + b)` of each, for learned :math:`w` and :math:`b`.

    A plain network is slow to learn a target that varies quickly along one column.

    >>> Waves(3, 4)(torch.randn(5, 3)).shape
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


def default_extractor(shape: torch.Size, num_outputs: int) -> BatchNormExtractor:
    """For inputs of this shape: rows, or ``channels x height x width``."""
    num_features = max(NUM_FEATURES, min(num_outputs, WIDTHS[-1]))
    if len(shape) == 1:
        network = _dense(shape[0], num_features)
    else:  # the paper's two convolutions, and one more for each halving that a large image needs
        depth = max(2, math.ceil(math.log2(math.sqrt(shape[1:].numel()) / MAX_SIDE)))
        network = architectures.conv(shape, True, num_features, (32, *[64] * (depth - 1)))
        network = network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return BatchNormExtractor(network, num_features=num_features, input_shape=shape)


def _dense(num_dims: int, num_features: int) -> nn.Sequential:
    count = min(MAX_WAVES_PER_COLUMN, MAX_WAVES // num_dims)
    layers: list[nn.Module] = [Waves(num_dims, count)] if count else []
    for sizes in pairwise((num_dims * (count + 1), *WIDTHS)):
        layers += [nn.Linear(*sizes, bias=False), nn.BatchNorm1d(sizes[1]), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTHS[-1], num_features))
