"""The draw and the KL of Gaussian pairs in few passes over the weights, which is where a wide network's time goes.

A pair is stored as its mean and its Cholesky factor ``[[a, 0], [c t, c]]``, with ``raw_scale = log (a, c)``. The
general code in :class:`~gpytorch_baker.bridge.Bridge` gives the same values, and is the oracle of the tests.
"""

from typing import Any

import torch
from torch import Tensor


def gaussian_draw(loc: Tensor, raw_scale: Tensor, slope: Tensor, noise: Tensor, pair_dim: int) -> Tensor:
    first, second = noise.unbind(pair_dim)
    return torch.addcmul(loc, raw_scale.exp(), torch.stack([first, torch.addcmul(second, slope, first)], pair_dim))


class GaussianKL(torch.autograd.Function):
    r""":math:`\sum (\mu^2 + \mu'^2 + a^2 + c^2 (1 + t^2) - 2) / 2 - \log a c`, for each member of a batch."""

    @staticmethod
    def forward(ctx: Any, loc: Tensor, raw_scale: Tensor, slope: Tensor, pair_dim: int) -> Tensor:
        ctx.save_for_backward(loc, raw_scale, slope)
        ctx.pair_dim = pair_dim
        terms = raw_scale.mul(2).exp_()
        second = terms.select(pair_dim, 1)
        second.addcmul_(second * slope, slope)
        return 0.5 * terms.sub_(1).sub_(raw_scale, alpha=2).addcmul_(loc, loc).flatten(pair_dim).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        loc, raw_scale, slope = ctx.saved_tensors
        gradient = gradient.reshape(*gradient.shape, *[1] * -ctx.pair_dim)
        variance = raw_scale.mul(2).exp_()
        of_slope = variance.select(ctx.pair_dim, 1) * slope * gradient.squeeze(ctx.pair_dim)
        of_scale = variance.sub(1).mul_(gradient)
        of_scale.select(ctx.pair_dim, 1).addcmul_(of_slope, slope)
        return loc * gradient, of_scale, of_slope, None
