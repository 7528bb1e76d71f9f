"""A Matern matrix with an amplitude for each row, in few passes over its entries."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._utils.gradients import differentiable_gradients


def matern_matrix(nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
    r""":math:`e^{g_i} \, p_\nu(r_{ij}) \, e^{-r_{ij}} \, e^{h_j}` for :math:`r_{ij} = |a_i - b_j|`: ``... x n x m``.

    The polynomials of 1/2, 3/2 and 5/2 are :math:`1`, :math:`1 + r` and :math:`1 + r + r^2 / 3`.

    :param log_a: :math:`g`, ``... x n x 1``. It broadcasts, as does ``log_b``.

    >>> zero = torch.zeros(1, 1)
    >>> round(matern_matrix(1.5, zero, zero + 1, zero, zero).item(), 4)
    0.7358
    """
    return _Matern.apply(nu, a, b, log_a, log_b)


def _plain_matrix(nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
    r = (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1).clamp_min(1e-30).sqrt()
    return (1 + (nu > 1) * r + (nu > 2) * r.square() / 3) * (log_a + log_b.mT - r).exp()


class _Matern(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
        inputs, is_square, centre = (a, b, log_a, log_b), a is b, a.mean(-2, keepdim=True)
        a = a - centre
        b = a if is_square else b - centre
        r = torch.cdist(a, b, compute_mode="use_mm_for_euclid_dist")
        if is_square:
            r.diagonal(dim1=-1, dim2=-2).zero_()
        r.clamp_(max=-1.7 * math.log(torch.finfo(r.dtype).eps))  # denormal numbers are slow
        decay = (log_a - r).add_(log_b.mT).exp_()
        r = r if r.shape == decay.shape else r.expand_as(decay).clone()
        if not any(ctx.needs_input_grad):
            return decay if nu == 0.5 else decay.addcmul_(decay, r if nu == 1.5 else r.addcmul_(r, r, value=1 / 3))
        if nu == 0.5:  # the slope is -k'(r) / r, times ctx.factor
            value, slope = decay, torch.div(decay, torch.threshold_(r, 1e-6, math.inf), out=r)
        elif nu == 1.5:
            value, slope = r.add_(1).mul_(decay), decay
        else:
            slope = torch.addcmul(decay, decay, r)
            value = torch.addcmul(slope, r.square_(), decay, value=1 / 3, out=r)
        ctx.save_for_backward(a, b, value, slope, *inputs)
        ctx.nu, ctx.factor = nu, 1 / 3 if nu == 2.5 else 1.0
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, value, slope, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *differentiable_gradients(functools.partial(_plain_matrix, ctx.nu), inputs, gradient)
        pull = gradient * slope
        of_a = (pull @ b).addcmul_(pull.sum(-1, keepdim=True), a, value=-1).mul_(ctx.factor)
        of_b = (pull.mT @ a).addcmul_(pull.sum(-2).unsqueeze(-1), b, value=-1).mul_(ctx.factor)
        if not any(ctx.needs_input_grad[3:]):
            return None, of_a, of_b, None, None
        pull = gradient * value
        return None, of_a, of_b, pull.sum(-1, keepdim=True), pull.sum(-2).unsqueeze(-1)
