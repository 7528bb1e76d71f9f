"""The two networks of BaKer-Nets: the stack of dense layers, and LeNet."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import check_columns, check_count
from .._utils.parameters import fit_to, location_and_spread
from .._utils.precision import checked_input, full_precision
from .layers import BaKerConv2d, BaKerLinear
from .standardize import Standardize


class BaKerNet(nn.Module):
    r"""Stacked :class:`BaKerLinear` layers between a standardization and a linear readout (Xue and Wu, BaKer-Nets).

    .. math:: f(x) = W \, \Phi_L(\cdots \Phi_1((x - m) / s)) + b

    It maps ``... x n x num_dims`` to ``... x n x num_outputs`` under one draw. Train it with ``NetworkELBO``, and
    average over draws with :func:`~gpytorch_baker.predict`. :func:`~gpytorch_baker.initialize_from_data` sets
    :math:`m` and :math:`s`, and puts the readout in the units of regression targets, if each output has one.

    :param widths: The number of units in each layer.
    :param ard: Learn a lengthscale for each column, as a factor on its :math:`s`.
    :param options: For every layer: ``amplitude``, ``prior_scale`` and the bridge's options.

    >>> net = BaKerNet(3, 2, widths=(16, 8))
    >>> net(torch.randn(5, 3)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        num_dims: int,
        num_outputs: int,
        *,
        widths: Sequence[int] = (1000, 500, 50),
        ard: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(widths, Sequence) or not widths:
            raise ValueError(f"widths must hold the size of each layer, such as (100, 50), but got {widths!r}.")
        sizes = [check_count("num_dims", num_dims), *(check_count("A width", width) for width in widths)]
        self.input_shape = torch.Size([num_dims])
        self.num_outputs = check_count("num_outputs", num_outputs)
        self.standardize = Standardize(num_dims)
        if ard:
            self.raw_lengthscale = nn.Parameter(torch.zeros(*options.get("batch_shape", ()), 1, num_dims))
        self.layers = nn.Sequential(*(BaKerLinear(a, b, **options) for a, b in pairwise(sizes)))
        self.readout = Readout(sizes[-1], num_outputs, options.get("batch_shape", ()))

    @classmethod
    def lenet(cls, input_shape: Sequence[int], num_outputs: int, **options: Any) -> "BaKerNet":
        """LeNet-5 in BaKer layers: 6 and 16 filters of 5 x 5, each with 2 x 2 max pooling, then 120 and 84 units.

        It takes images, ``... x n x input_shape``, or the same as flat rows, which is what a GP passes on. Its
        ``initial_scale`` is 0.1 by default.

        :param input_shape: ``(channels, height, width)``, of at least 16 x 16 pixels.

        >>> BaKerNet.lenet((1, 28, 28), 10)(torch.rand(5, 1, 28, 28)).shape
        torch.Size([5, 10])
        """
        if not isinstance(input_shape, Sequence) or len(input_shape) != 3:
            raise ValueError(f"input_shape must be (channels, height, width), but got {input_shape!r}.")
        channels = check_count("The number of channels", input_shape[0])
        sides = [(check_count("An image's side", side, minimum=16) - 12) // 4 for side in input_shape[1:]]
        if options.pop("ard", False):
            raise ValueError("ard=True gives each column of a table a lengthscale. For images, leave it out.")
        options = {"initial_scale": 0.1} | options
        net = cls(16 * math.prod(sides), num_outputs, widths=(120, 84), **options)
        first, second = BaKerConv2d(channels, 6, 5, **options), BaKerConv2d(6, 16, 5, **options)
        net.input_shape = torch.Size(input_shape)
        net.standardize = Standardize(channels, num_spatial_dims=2)
        net.layers = nn.Sequential(first, _MaxPool(2), second, _MaxPool(2), nn.Flatten(-3), *net.layers)
        return net

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        """Set the units of the outputs. :func:`~gpytorch_baker.initialize_from_data` calls this."""
        if y is not None and y.size(-1) == self.num_outputs:
            self.readout.set_units(y)

    def _shaped(self, x: Tensor) -> Tensor:
        shape = self.input_shape
        if len(shape) == 1:
            check_columns(x, shape[0], type(self).__name__)
        if x.dim() > len(shape) and x.shape[-len(shape) :] == shape:
            return x
        if x.dim() > 1 and x.size(-1) == shape.numel():
            return x.unflatten(-1, shape)
        raise ValueError(
            f"{type(self).__name__} expects inputs of shape n x {' x '.join(map(str, shape))} or n x {shape.numel()}, "
            f"but got {tuple(x.shape)}. Reshape them, or build it for their shape."
        )

    def row_dim(self, x: Tensor) -> int:
        return self._shaped(x).dim() - len(self.input_shape) - 1

    def forward(self, x: Tensor) -> Tensor:
        x = self._shaped(checked_input(self, x, self.readout.weight.dtype))
        with full_precision():
            x = self.standardize(x)
            return self.readout(self.layers(x / self.raw_lengthscale.exp() if hasattr(self, "raw_lengthscale") else x))


class Readout(nn.Module):
    """A linear map whose result is in fixed units, ``center + scale * (x W' + b)``, so that its weights stay near 1."""

    center: Tensor
    scale: Tensor

    def __init__(self, num_features: int, num_outputs: int, batch_shape: Sequence[int] = ()) -> None:
        super().__init__()
        bound = num_features**-0.5
        self.weight = nn.Parameter(torch.empty(*batch_shape, num_outputs, num_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(*batch_shape, 1, num_outputs))
        self.register_buffer("center", torch.zeros_like(self.bias))
        self.register_buffer("scale", torch.ones_like(self.bias))

    def set_units(self, y: Tensor) -> None:
        self.center, self.scale = (fit_to(value, self.center).clone() for value in location_and_spread(y))

    def forward(self, x: Tensor) -> Tensor:
        return self.center + self.scale * (x @ self.weight.mT + self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.size(-1)}, {self.weight.size(-2)}"


class _MaxPool(nn.MaxPool2d):
    """Takes any number of leading dimensions."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(0, -4)).unflatten(0, x.shape[:-3])
