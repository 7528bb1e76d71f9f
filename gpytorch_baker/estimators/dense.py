"""The two costly parts of an exact GP's step, with gradients written by hand: a Matern matrix, and a log density."""

import math
from typing import Any

import gpytorch
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._utils.host import is_traced


class MaternKernel(gpytorch.kernels.MaternKernel):
    """GPyTorch's Matern kernel. Its gradient in training takes two passes over the matrix instead of a dozen.

    >>> kernel, x = MaternKernel(ard_num_dims=2), torch.randn(5, 2)
    >>> torch.allclose(kernel(x).to_dense(), kernel.eval()(x).to_dense(), atol=1e-5)
    True
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        is_differentiated = x1.requires_grad or x2.requires_grad or self.lengthscale.requires_grad
        if diag or params.get("last_dim_is_batch") or is_traced(x1) or (is_differentiated and not self.training):
            return super().forward(x1, x2, diag=diag, **params)
        centre, scale = x1.detach().mean(-2, keepdim=True), math.sqrt(2 * self.nu) / self.lengthscale
        first = (x1 - centre) * scale
        return _Matern.apply(first, first if x1 is x2 else (x2 - centre) * scale, self.nu)


class _Matern(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, nu: float) -> Tensor:
        r = torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")
        if a is b or torch.equal(a, b):
            r.diagonal(dim1=-1, dim2=-2).zero_()
        decay = r.clamp_(max=60).neg().exp_()  # denormal numbers are slow
        if not any(ctx.needs_input_grad):
            return decay if nu == 0.5 else decay.addcmul_(decay, r if nu == 1.5 else r.addcmul_(r, r, value=1 / 3))
        if nu == 0.5:  # the slope is -k'(r) / r
            value, slope = decay, torch.where(r > 1e-6, decay / r, 0)
        elif nu == 1.5:
            value, slope = r.add_(1).mul_(decay), decay
        else:
            slope = torch.addcmul(decay, decay, r)
            value = torch.addcmul(slope, r.square_(), decay, value=1 / 3)
            slope.div_(3)
        ctx.save_for_backward(a, b, slope)
        return value

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        a, b, slope = ctx.saved_tensors
        pull = gradient * slope
        return pull @ b - pull.sum(-1, keepdim=True) * a, pull.mT @ a - pull.sum(-2).unsqueeze(-1) * b, None


def log_density(covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    r""":math:`\log N(r \mid 0, C)` for :math:`C = K + \mathrm{diag}(s)`, from ``... x n x n`` and twice ``... x n``.

    With :math:`\alpha = C^{-1} r`, its gradient in :math:`C` is :math:`(\alpha \alpha^T - C^{-1}) / 2`: one inverse,
    where autograd would run several triangular solves.

    :return: The log density, and without gradients :math:`\alpha` and the diagonal of :math:`C^{-1}`.

    >>> round(log_density(torch.zeros(1, 1), torch.ones(1), torch.zeros(1))[0].item(), 3)
    -0.919
    """
    return _LogDensity.apply(covariance, *torch.broadcast_tensors(noise, residual))


class _LogDensity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total = covariance.expand(*noise.shape, -1).clone()
        total.diagonal(dim1=-1, dim2=-2).add_(noise)
        factor = torch.linalg.cholesky(total)
        alpha, inverse = torch.cholesky_solve(residual.unsqueeze(-1), factor)[..., 0], torch.cholesky_inverse(factor).mT
        diagonal = inverse.diagonal(dim1=-1, dim2=-2).clone()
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
