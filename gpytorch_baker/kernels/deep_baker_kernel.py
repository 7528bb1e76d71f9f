from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import check_count
from ..bridge import Bridge
from .bridged_kernel import take_kernel_keywords
from .feature_kernel import FeatureKernel, fourier_features


class DeepBaKerKernel(FeatureKernel):
    r"""Stacked BaKer mappings: :math:`k(x, y) = \Phi(x)^T \Phi(y)` with :math:`\Phi = \Phi_L \circ \dots \circ \Phi_1`.

    Each :math:`\Phi_l` is the mapping of :class:`BaKerKernel`, with equal amplitudes and a bridge of its own, so the
    kernel has ``2 * widths[-1]`` features. The first layer has the kernel's lengthscales, and each later one a single
    learned scale.

    :param num_dims: The number of (active) input columns.
    :param widths: The number of frequency pairs in each layer.
    :param options: As for :class:`BaKerKernel`. Those of the bridge apply to every layer.

    >>> DeepBaKerKernel(3, widths=(16, 8)).features(torch.randn(100, 3)).shape
    torch.Size([100, 16])
    """

    def __init__(self, num_dims: int, *, widths: Sequence[int] = (256, 128, 50), **options: Any) -> None:
        super().__init__(num_dims, **take_kernel_keywords(options))
        if not isinstance(widths, Sequence) or not widths:
            raise ValueError(f"widths must be a sequence with a width for each layer, such as (64, 32), not {widths}.")
        self.widths = tuple(check_count("A width", width) for width in widths)
        fan_ins = [self.num_dims, *(2 * width for width in self.widths[:-1])]
        self.bridges = nn.ModuleList(
            Bridge(shape, batch_shape=self.batch_shape, **options) for shape in zip(self.widths, fan_ins, strict=True)
        )
        if len(self.widths) > 1:
            self.log_hidden_scales = nn.Parameter(torch.zeros(*self.batch_shape, len(self.widths) - 1))

    def _features(self, x: Tensor) -> Tensor:
        scales = [self.lengthscale.reciprocal().unsqueeze(-3)]
        if len(self.widths) > 1:
            scales += self.log_hidden_scales.exp()[..., None, None, None].unbind(-4)
        for bridge, scale, width in zip(self.bridges, scales, self.widths, strict=True):
            x = fourier_features(x, bridge(scale), width**-0.5)
        return x
