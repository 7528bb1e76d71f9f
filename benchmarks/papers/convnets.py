"""The models of the DKL-BN paper: one convolutional network, with or without batch norm, under a GP or a dense head."""

from typing import Any

import torch
from torch import nn

from gpytorch_baker.models import DKLBN
from gpytorch_baker.nn import BatchNormExtractor

SHAPE = (1, 28, 28)


def body(num_features: int, *, pool: bool, batch_norm: bool) -> nn.Sequential:
    """The layers of ``BatchNormExtractor.conv``. Where batch norm is left out, a bias takes its place."""
    layers: list[nn.Module] = []
    for layer in BatchNormExtractor.conv(SHAPE, num_features=num_features, pool=pool).network:
        if batch_norm or not isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layers.append(layer)
        else:
            layers[-1].bias = nn.Parameter(torch.zeros(layer.num_features))
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def deep_kernel(
    num_outputs: int,
    *,
    batch_norm: bool,
    pool: bool,
    num_features: int,
    num_inducing: int,
    num_draws: int,
    **options: Any,
) -> DKLBN:
    """DKL-BN, or plain DKL with the same GP and the same start: its only batch norm is frozen at the identity."""
    network = body(num_features, pool=pool, batch_norm=batch_norm)
    if not batch_norm:
        network.append(nn.BatchNorm1d(num_features, affine=False).eval())
    extractor = BatchNormExtractor(
        network, num_features=num_features, num_draws=num_draws if batch_norm else 1, input_shape=SHAPE, **options
    )
    return DKLBN(extractor, num_inducing, num_outputs=num_outputs)
