"""The ready-made networks behind ``BatchNormExtractor.conv`` and ``.mlp``."""

from collections.abc import Sequence

from torch import nn

from .._utils.checks import check_count
from .standardize import Standardize


def _dense_layers(num_dims: int, widths: Sequence[int], num_features: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Linear(num_dims, check_count("A width", width), bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        num_dims = width
    return [*layers, nn.Linear(num_dims, check_count("num_features", num_features))]


def mlp(num_dims: int, widths: Sequence[int], num_features: int) -> nn.Sequential:
    return nn.Sequential(Standardize(check_count("num_dims", num_dims)), *_dense_layers(num_dims, widths, num_features))


def conv(input_shape: Sequence[int], pool: bool, num_features: int, widths: Sequence[int] = (32, 64)) -> nn.Sequential:
    if len(input_shape) != 3:
        raise ValueError(f"input_shape must be (channels, height, width), but got {tuple(input_shape)}.")
    channels, height, width = (check_count("An entry of input_shape", size) for size in input_shape)
    layers: list[nn.Module] = [Standardize(channels, num_spatial_dims=2)]
    for filters in widths:
        layers += [nn.Conv2d(channels, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU()]
        channels = filters
        if pool:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            height, width = (height + 1) // 2, (width + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), *_dense_layers(channels * height * width, [100], num_features))
