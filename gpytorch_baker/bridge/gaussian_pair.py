r"""The draw and the KL of jointly Normal pairs, each as one autograd node.

A pair is stored by its Cholesky factor: :math:`\omega = \mu + a e` and :math:`\omega' = \mu' + c (t e + e')`, with
``raw_scale`` :math:`= \log (a, c)` and ``slope`` :math:`= t`. In a network the time goes into element-wise passes over
the weights, and these functions make a fraction of autograd's. ``Bridge``'s general formulas are their oracle.
"""

from typing import Any

import torch
from torch import Tensor


def draw(loc: Any, raw_scale: Any, slope: Any, noise: Tensor, dim: int) -> Tensor:
    """The pairs for this noise, along dimension ``dim``."""
    needs_gradient = torch.is_grad_enabled() and (loc.requires_grad or raw_scale.requires_grad or slope.requires_grad)
    return (_Draw.apply if needs_gradient else _draw)(loc, raw_scale, slope, noise, dim)


def _draw(loc: Tensor, raw_scale: Tensor, slope: Tensor, noise: Tensor, dim: int) -> Tensor:
    scale = raw_scale.exp()
    pairs = torch.addcmul(loc, scale, noise)
    pairs.select(dim, 1).addcmul_(scale.select(dim, 1).mul_(slope), noise.select(dim, 0))
    return pairs


class _Draw(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loc: Tensor, raw_scale: Tensor, slope: Tensor, noise: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(raw_scale, slope, noise)
        ctx.dim = dim
        return _draw(loc, raw_scale, slope, noise, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        raw_scale, slope, noise = ctx.saved_tensors
        scaled = grad * raw_scale.exp()
        grad_slope = scaled.select(ctx.dim, 1) * noise.select(ctx.dim, 0)
        grad_scale = scaled * noise
        grad_scale.select(ctx.dim, 1).addcmul_(grad_slope, slope)
        return grad, grad_scale, grad_slope, None, None


class KL(torch.autograd.Function):
    r""":math:`(\mu^2 + \mu'^2 + a^2 + c^2 (1 + t^2)) / 2 - \log a - \log c - 1`, summed from ``dim`` on."""

    @staticmethod
    def forward(ctx: Any, loc: Tensor, raw_scale: Tensor, slope: Tensor, dim: int) -> Tensor:
        ctx.save_for_backward(loc, raw_scale, slope)
        ctx.dim = dim
        terms = (2 * raw_scale).exp_()
        second = terms.select(dim, 1)
        second.addcmul_(second * slope, slope)
        terms.sub_(1).sub_(raw_scale, alpha=2).addcmul_(loc, loc)
        return 0.5 * terms.flatten(dim).sum(-1).clamp_min(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        loc, raw_scale, slope = ctx.saved_tensors
        grad = grad[(..., *[None] * -ctx.dim)]
        scaled = (2 * raw_scale).exp_() * grad
        grad_slope = scaled.select(ctx.dim, 1) * slope
        grad_scale = scaled - grad
        grad_scale.select(ctx.dim, 1).addcmul_(grad_slope, slope)
        return loc * grad, grad_scale, grad_slope, None
