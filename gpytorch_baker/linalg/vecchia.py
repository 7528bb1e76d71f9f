"""Many small Gaussians, in each of which the last value is conditioned on noisy observations of the others."""

from typing import Any

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.gradients import differentiable_gradients

UNOBSERVED = 1e30  # a noise variance at which a value has no effect


def condition_last(covariance: Tensor, noise: Tensor, residual: Tensor, is_observed: Tensor) -> tuple[Tensor, Tensor]:
    r"""The shift of the last value's mean, and its variance, in float64.

    .. math:: k^T C^{-1} r, \qquad k_{**} - k^T C^{-1} k, \qquad C = K + \mathrm{diag}(s)

    :param covariance: ``... x (k + 1) x (k + 1)``. The other three are ``... x k``.

    >>> shift, variance = condition_last(torch.ones(2, 2), torch.ones(1), torch.tensor([3.0]), torch.tensor([True]))
    >>> round(shift.item(), 6), round(variance.item(), 6)
    (1.5, 0.5)
    """
    noise, residual = torch.broadcast_tensors(noise.double().where(is_observed, UNOBSERVED), residual.double())
    return _ConditionLast.apply(covariance.double().expand(*noise.shape[:-1], -1, -1), noise, residual)


def _plain(covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    cross = covariance[..., -1, :-1]
    weights = torch.linalg.solve(covariance[..., :-1, :-1] + noise.diag_embed(), cross.unsqueeze(-1))[..., 0]
    return (weights * residual).sum(-1), covariance[..., -1, -1] - (weights * cross).sum(-1)


class _ConditionLast(torch.autograd.Function):
    """Both results are quadratic forms in the covariance, so their gradient is one outer product."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total, cross = covariance[..., :-1, :-1].clone(), covariance[..., -1, :-1]
        total.diagonal(dim1=-1, dim2=-2).add_(noise)
        factor = psd_safe_cholesky(total.mT)  # it is symmetric, and LAPACK reads columns
        white = torch.linalg.solve_triangular(factor, torch.stack([cross, residual], -1), upper=False)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(
                torch.linalg.solve_triangular(factor.mT, white, upper=True), covariance, noise, residual
            )
        return white.prod(-1).sum(-1), covariance[..., -1, -1] - white[..., 0].square().sum(-1)

    @staticmethod
    def backward(ctx: Any, of_shift: Tensor, of_variance: Tensor) -> tuple[Tensor | None, ...]:
        solved, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            return tuple(differentiable_gradients(_plain, inputs, (of_shift, of_variance)))
        weights, alpha = solved.unbind(-1)
        left = torch.nn.functional.pad(-weights, (0, 1), value=1.0)
        right = of_variance.unsqueeze(-1) * left + of_shift.unsqueeze(-1) * torch.nn.functional.pad(alpha, (0, 1))
        return left.unsqueeze(-1) * right.unsqueeze(-2), (left * right)[..., :-1], of_shift.unsqueeze(-1) * weights
