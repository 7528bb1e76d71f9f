"""A Matern matrix with an amplitude for each row, in few passes over its entries."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._utils.gradients import differentiable_gradients
from .._utils.host import is_traced

LOG2_E = math.log2(math.e)


def matern_matrix(nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
    r""":math:`e^{g_i} \, p_\nu(r_{ij}) \, e^{-r_{ij}} \, e^{h_j}` for :math:`r_{ij} = |a_i - b_j|`: ``... x n x m``.

    The polynomials of 1/2, 3/2 and 5/2 are :math:`1`, :math:`1 + r` and :math:`1 + r + r^2 / 3`.

    :param log_a: :math:`g`, ``... x n x 1``. It broadcasts, as does ``log_b``.

    >>> zero = torch.zeros(1, 1)
    >>> round(matern_matrix(1.5, zero, zero + 1, zero, zero).item(), 4)
    0.7358
    """
    if is_traced(a) or is_traced(b):
        return _of_distances(nu, torch.cdist(a, b, p=2), log_a, log_b)
    return _Matern.apply(nu, a, b, log_a, log_b)


def _plain_matrix(nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
    return _of_distances(nu, (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1).clamp_min(1e-30).sqrt(), log_a, log_b)


def _of_distances(nu: float, r: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
    return (1 + (nu > 1) * r + (nu > 2) * r.square() / 3) * (log_a + log_b.mT - r).exp()


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """In one product."""
    left = torch.cat([a, torch.linalg.vecdot(a, a).unsqueeze(-1), torch.ones_like(a[..., :1])], -1)
    ones, squares = left[..., -1:], left[..., -2:-1]
    if b is not a:
        ones, squares = torch.ones_like(b[..., :1]), torch.linalg.vecdot(b, b).unsqueeze(-1)
    return left @ torch.cat([-2 * b, ones, squares], -1).mT


class _Matern(torch.autograd.Function):
    """It uses ``rsqrt`` and ``exp2``, which on some processors take a third of the time of ``sqrt`` and ``exp``."""

    @staticmethod
    def forward(ctx: Any, nu: float, a: Tensor, b: Tensor, log_a: Tensor, log_b: Tensor) -> Tensor:
        inputs, is_square, centre = (a, b, log_a, log_b), a is b, a.mean(-2, keepdim=True)
        a = a - centre
        b = a if is_square else b - centre
        squares = _squared_distances(a, b)
        if is_square:
            squares.diagonal(dim1=-1, dim2=-2).zero_()
        squares.clamp_(1e-36, (1.7 * math.log(torch.finfo(a.dtype).eps)) ** 2)  # denormal numbers are slow
        inverse = squares.rsqrt()
        r = squares.mul_(inverse)
        decay = torch.add(LOG2_E * log_a, r, alpha=-LOG2_E).add_(log_b.mT, alpha=LOG2_E).exp2_()
        if not any(ctx.needs_input_grad):
            return decay if nu == 0.5 else decay.addcmul_(decay, r if nu == 1.5 else r.addcmul_(r, r, value=1 / 3))
        if nu == 0.5:  # the slope times ctx.factor is -k'(r) / r, and 0 where the points coincide
            value, slope = decay, decay * torch.threshold_(inverse.neg_(), -1e6, 0)
        elif nu == 1.5:
            value, slope = torch.addcmul(decay, decay, r), decay
        else:
            slope = torch.addcmul(decay, decay, r)
            value = torch.addcmul(slope, r.square_(), decay, value=1 / 3, out=decay)
        ctx.save_for_backward(a, b, value, slope, *inputs)
        ctx.nu, ctx.factor = nu, {0.5: -1.0, 1.5: 1.0, 2.5: 1 / 3}[nu]
        ctx.is_symmetric = is_square and log_a is log_b
        return value

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, value, slope, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *differentiable_gradients(functools.partial(_plain_matrix, ctx.nu), inputs, gradient)
        gradient = gradient + gradient.mT if ctx.is_symmetric else gradient  # then the rows take the columns' share
        pull, of_scale = gradient * slope, gradient * value if any(ctx.needs_input_grad[3:]) else None

        def of_rows(pull: Tensor, own: Tensor, other: Tensor) -> Tensor:
            return (pull @ other).addcmul_(pull.sum(-1, keepdim=True), own, value=-1).mul_(ctx.factor)

        of_log_a = None if of_scale is None else of_scale.sum(-1, keepdim=True)
        if ctx.is_symmetric:
            return None, of_rows(pull, a, b), None, of_log_a, None
        of_log_b = None if of_scale is None else of_scale.sum(-2).unsqueeze(-1)
        return None, of_rows(pull, a, b), of_rows(pull.mT, b, a), of_log_a, of_log_b
