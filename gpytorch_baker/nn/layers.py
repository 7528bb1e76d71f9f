"""The kernel mapping of BaKer-Nets (Xue and Wu, Eq. 6) as torch layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._utils.checks import check_columns, check_count, check_option, check_positive
from .._utils.precision import checked_input, full_precision
from .tempering import LayerBridge

Size2d = int | Sequence[int]


class BaKerLayer(nn.Module):
    """What the layers share: a bridge over weights of the given shape, a phase for each unit, and Eq. 6."""

    def __init__(self, shape: Sequence[int], amplitude: str | float, prior_scale: str | float, **options: Any) -> None:
        super().__init__()
        self.bridge = LayerBridge(shape, **options)
        fan_in, fan_out = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        unit = 0.5**0.5 if self.bridge.stationary else 1.0
        self.amplitude = _choose("amplitude", amplitude, unit=unit, paper=(2 * shape[0]) ** -0.5)
        self.prior_scale = _choose(
            "prior_scale", prior_scale, fan_in=fan_in**-0.5, xavier=(2 / (fan_in + fan_out)) ** 0.5
        )
        self.bridge.units = f"amplitude={self.amplitude:.6g}, prior_scale={self.prior_scale:.6g}"
        self.phase = nn.Parameter(torch.empty(*self.bridge.batch_shape, shape[0]).uniform_(-math.pi, math.pi))

    def _check_shape(self, x: Tensor) -> None:
        raise NotImplementedError

    def _cosines(self, x: Tensor) -> Tensor:
        """The sum of each unit's cosines. A stationary unit has one."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = checked_input(self, x, self.phase.dtype)
        self._check_shape(x)
        with full_precision():
            factor = self.amplitude * (2 if self.bridge.stationary else 1)
            output = self._cosines(x) if factor == 1 else factor * self._cosines(x)
        if self.bridge.is_random and not any(parameter.requires_grad for parameter in self.bridge.parameters()):
            self.bridge.mark_used(output)  # no gradient reaches such frequencies, so they cannot tell who trains them
        return output


class BaKerLinear(BaKerLayer):
    r"""A layer of periodic units whose frequency pairs are drawn from a :class:`~gpytorch_baker.bridge.Bridge`.

    .. math:: \Phi_m(x) = a [\cos(\omega_m^\top x + \varphi_m) + \cos(\omega_m'^\top x + \varphi_m)]

    It maps ``... x n x in_features`` to ``... x n x out_features``, and is its own nonlinearity. All rows share one
    draw. Leading dimensions broadcast against the bridge's. The phases start uniform, and are learned.

    :param amplitude: :math:`a`. ``"unit"`` gives features of about unit variance (1, or :math:`1 / \sqrt{2}` if
        stationary); ``"paper"`` is :math:`1 / \sqrt{2 M}` for :math:`M` units; or a number.
    :param prior_scale: The scale of the frequencies' prior, and so of their start. ``"fan_in"`` is
        :math:`1 / \sqrt{D}` for :math:`D` inputs; ``"xavier"`` is :math:`\sqrt{2 / (D + M)}`; or a number.
    :param options: For the bridge. ``posterior="point"`` gives DSKN, and with ``stationary=True`` SRFF.

    >>> layer = BaKerLinear(3, 8, copula="frank")
    >>> layer(torch.randn(5, 3)).shape
    torch.Size([5, 8])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        amplitude: str | float = "unit",
        prior_scale: str | float = "fan_in",
        **options: Any,
    ) -> None:
        shape = check_count("out_features", out_features), check_count("in_features", in_features)
        super().__init__(shape, amplitude, prior_scale, **options)
        self.out_features, self.in_features = shape

    def _check_shape(self, x: Tensor) -> None:
        check_columns(x, self.in_features, type(self).__name__)

    def _cosines(self, x: Tensor) -> Tensor:
        frequencies = self.bridge(None)  # scaling the products is cheaper, as they are fewer
        products = (x @ frequencies.flatten(-3, -2).mT).unflatten(-1, frequencies.shape[-3:-1])
        return self.phase[..., None, None, :].add(products, alpha=self.prior_scale).cos().sum(-2)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class BaKerConv2d(BaKerLayer):
    r""":class:`BaKerLinear` on each patch of an image.

    .. math:: \Phi_m(x) = a [\cos(\omega_m \star x + \varphi_m) + \cos(\omega_m' \star x + \varphi_m)]

    It maps ``... x in_channels x H x W`` to ``... x out_channels x H' x W'``. The sizes mean what they mean in
    :class:`torch.nn.Conv2d`, with zero padding; the keywords are those of :class:`BaKerLinear`.

    >>> layer = BaKerConv2d(2, 6, 3, stride=2, padding=1, groups=2)
    >>> layer(torch.randn(5, 2, 8, 8)).shape
    torch.Size([5, 6, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size2d,
        stride: Size2d = 1,
        padding: Size2d | str = 0,
        dilation: Size2d = 1,
        groups: int = 1,
        *,
        amplitude: str | float = "unit",
        prior_scale: str | float = "fan_in",
        **options: Any,
    ) -> None:
        groups = check_count("groups", groups)
        if check_count("in_channels", in_channels) % groups or check_count("out_channels", out_channels) % groups:
            raise ValueError(f"groups ({groups}) must divide in_channels ({in_channels}) and out_channels.")
        shape = (out_channels, in_channels // groups, *_pair("kernel_size", kernel_size))
        super().__init__(shape, amplitude, prior_scale, **options)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = shape[2:], _pair("stride", stride), _pair("dilation", dilation)
        self.padding: tuple[int, int] | str = (
            check_option("padding", padding, ("same", "valid"))
            if isinstance(padding, str)
            else _pair("padding", padding, minimum=0)
        )
        if self.padding == "same" and self.stride != (1, 1):
            raise ValueError("padding='same' needs a stride of 1. Give the padding as a number.")

    def _check_shape(self, x: Tensor) -> None:
        if x.dim() < 3 or x.size(-3) != self.in_channels:
            raise ValueError(
                f"{type(self).__name__} expects images of shape n x {self.in_channels} x H x W, but got "
                f"{tuple(x.shape)}. Put the channels first, or build it for that many channels."
            )
        if self.padding != "same":
            padding = (0, 0) if isinstance(self.padding, str) else self.padding
            least = [d * (k - 1) + 1 - 2 * p for d, k, p in zip(self.dilation, self.kernel_size, padding, strict=True)]
            if x.size(-2) < least[0] or x.size(-1) < least[1]:
                raise ValueError(
                    f"{type(self).__name__} needs images of at least {least[0]} x {least[1]} pixels, but got "
                    f"{x.size(-2)} x {x.size(-1)}. Use more padding or a smaller kernel."
                )

    def _cosines(self, x: Tensor) -> Tensor:
        pairs = self.bridge(self.prior_scale).transpose(-5, -4)  # a unit's filters side by side, and so in one group
        phases = self.phase.unsqueeze(-1).expand(*self.phase.shape, pairs.size(-4))
        angles = self._convolve(x, pairs.flatten(-5, -4), phases.flatten(-2))
        return angles.cos().unflatten(-3, pairs.shape[-5:-3]).sum(-3)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if weight.dim() > 4:  # a batch of weights, ... x weight, broadcasts against ... x n x image
            x = x.unsqueeze(0) if x.dim() == 3 else x
            batch = torch.broadcast_shapes(x.shape[:-4], weight.shape[:-4])
            members = (tensor.expand(*batch, -1, -1, -1, -1).flatten(0, -5) for tensor in (x, weight))
            biases = bias.expand(*batch, -1).flatten(0, -2)
            return torch.stack(list(map(self._convolve, *members, biases))).unflatten(0, batch)
        images = x.reshape(-1, *x.shape[-3:])
        result = F.conv2d(images, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return result.reshape(*x.shape[:-3], *result.shape[1:])

    def extra_repr(self) -> str:
        sizes = ("kernel_size", "stride", "padding", "dilation", "groups")
        return f"{self.in_channels}, {self.out_channels}, " + ", ".join(f"{s}={getattr(self, s)}" for s in sizes)


def _choose(name: str, value: str | float, **named: float) -> float:
    if isinstance(value, str):
        return named[check_option(name, value, named)]
    return check_positive(name, value, " or ".join(map(repr, named)))


def _pair(name: str, value: Size2d, minimum: int = 1) -> tuple[int, int]:
    sizes = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(sizes) != 2:
        raise ValueError(f"{name} must be an integer or a pair of them, but got {value!r}.")
    return check_count(name, sizes[0], minimum), check_count(name, sizes[1], minimum)
