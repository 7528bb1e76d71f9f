"""The log density of an exact GP's step, with a gradient written by hand."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .vecchia import noisy_factor


def log_density(covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    r""":math:`\log N(r \mid 0, C)` for :math:`C = K + \mathrm{diag}(s)`, from ``... x n x n`` and twice ``... x n``.

    With :math:`\alpha = C^{-1} r`, its gradient in :math:`C` is :math:`(\alpha \alpha^T - C^{-1}) / 2`: one inverse,
    where autograd would run several triangular solves.

    :return: The log density, and without gradients :math:`\alpha` and the diagonal of :math:`K C^{-1}`. All have
        the dtype of :math:`K`.

    >>> round(log_density(torch.zeros(1, 1), torch.ones(1), torch.zeros(1))[0].item(), 3)
    -0.919
    """
    return _LogDensity.apply(covariance, *torch.broadcast_tensors(noise.to(covariance), residual.to(covariance)))


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factor = noisy_factor(covariance, noise)
        white = torch.linalg.solve_triangular(factor, residual.unsqueeze(-1), upper=False)
        alpha = torch.linalg.solve_triangular(factor.mT, white, upper=True)[..., 0]
        inverse = torch.cholesky_inverse(factor).mT
        of_noise = noise * inverse.diagonal(dim1=-1, dim2=-2)  # near 1, the difference from 1 would lose its digits
        diagonal = torch.where(of_noise < 0.5, 1 - of_noise, torch.linalg.vecdot(covariance, inverse))
        ctx.save_for_backward(alpha, inverse)
        ctx.mark_non_differentiable(alpha, diagonal)
        log_scale = factor.diagonal(dim1=-1, dim2=-2).log()
        return -(0.5 * alpha * residual + log_scale + 0.5 * math.log(2 * math.pi)).sum(-1), alpha, diagonal

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        alpha, inverse = ctx.saved_tensors
        of_total = torch.addcmul(inverse, alpha.unsqueeze(-1), alpha.unsqueeze(-2), value=-1)
        of_total.mul_(-0.5 * gradient[..., None, None])
        return of_total, of_total.diagonal(dim1=-1, dim2=-2).clone(), -gradient.unsqueeze(-1) * alpha
