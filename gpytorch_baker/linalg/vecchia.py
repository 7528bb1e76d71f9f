"""Many small Gaussians, in each of which the last values are conditioned on noisy observations of earlier ones."""

from typing import Any

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.linalg import solve_triangular

from .._utils.checks import can_read

UNOBSERVED = 1e30  # a noise variance at which a value has no effect


def noisy_factor(covariance: Tensor, noise: Tensor) -> Tensor:
    """The Cholesky factor of ``covariance`` plus a diagonal ``noise``, ``... x k``.

    If there is none, it raises on a CPU. An accelerator gives NaN, so that the host need not wait for it.
    """
    total = covariance.expand(*noise.shape, -1).clone(memory_format=torch.contiguous_format)
    total.diagonal(dim1=-1, dim2=-2).add_(noise)
    factor, failures = torch.linalg.cholesky_ex(total.mT)  # it is symmetric, and LAPACK reads columns
    if not can_read(failures, in_step=True):
        return factor.where(failures[..., None, None] == 0, torch.nan)
    return psd_safe_cholesky(total) if failures.any() else factor


def kriging_weights(covariance: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    r"""The weights of ``k`` noisy values in the mean of a last one, and the variance that they leave.

    .. math:: b = C^{-1} k, \qquad k_{**} - k^T b, \qquad C = K + \mathrm{diag}(s)

    :param covariance: ``... x (k + 1) x (k + 1)``
    :param noise: ``... x k``

    >>> [round(part.item(), 6) for part in kriging_weights(torch.ones(2, 2), torch.ones(1))]
    [0.5, 0.5]
    """
    factor = noisy_factor(covariance[..., :-1, :-1], noise)
    white = solve_triangular(factor, covariance[..., -1, :-1, None], upper=False)
    weights = solve_triangular(factor.mT, white, upper=True)
    return weights[..., 0], (covariance[..., -1, -1] - white.square().sum((-1, -2))).clamp_min(0)


def conditionals(covariance: Tensor, noise: Tensor, residual: Tensor, count: int) -> tuple[Tensor, Tensor]:
    r"""For each of the last ``count`` values, given those before it: the shift of its mean, and its variance.

    .. math:: k_i^T C_{<i}^{-1} r_{<i}, \qquad k_{ii} - k_i^T C_{<i}^{-1} k_i, \qquad C = K + \mathrm{diag}(s)

    One factorization gives them all, as ``... x count`` in float64. There are no second derivatives.

    :param covariance: ``... x k x k``. The ``noise`` and the ``residual`` are ``... x k``.

    >>> shift, variance = conditionals(torch.ones(2, 2), torch.ones(2), torch.tensor([3.0, 0.0]), 1)
    >>> round(shift.item(), 6), round(variance.item(), 6)
    (1.5, 0.5)
    """
    noise, residual = torch.broadcast_tensors(noise.double(), residual.double())
    return _Conditionals.apply(covariance.double(), noise, residual, count)


class _Conditionals(torch.autograd.Function):
    r"""Both results are quadratic forms in :math:`C`, so the gradient of each conditional is one outer product.

    With :math:`b_i = C_{<i}^{-1} k_i`, :math:`\alpha_i = C_{<i}^{-1} r_{<i}` and :math:`l_i = e_i - b_i`, the shift has
    the gradient :math:`l_i \alpha_i^T`, and the variance :math:`l_i l_i^T`.
    """

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, noise: Tensor, residual: Tensor, count: int) -> tuple[Tensor, Tensor]:
        factor, first = noisy_factor(covariance, noise), noise.size(-1) - count
        white = solve_triangular(factor, residual.unsqueeze(-1), upper=False)
        rows = factor[..., first:, :].tril(first - 1)
        ctx.save_for_backward(factor, white, rows)
        variance = covariance.diagonal(dim1=-1, dim2=-2)[..., first:] - torch.linalg.vecdot(rows, rows)
        return (rows @ white)[..., 0], variance.clamp_min_(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_shift: Tensor, of_variance: Tensor) -> tuple[Tensor | None, ...]:
        factor, white, rows = ctx.saved_tensors
        first = rows.size(-1) - rows.size(-2)
        head = white.mT.clone()
        head[..., first:] = 0
        solved = solve_triangular(factor, torch.cat([head, rows], -2), upper=False, left=False)
        weights = solved[..., 1:, :]
        left = torch.eye(rows.size(-1), dtype=rows.dtype, device=rows.device)[first:] - weights
        steps = left * (white[..., first:, :] / factor.diagonal(dim1=-1, dim2=-2)[..., first:, None])
        alpha = steps.cumsum(-2).sub_(steps).add_(solved[..., :1, :])  # each conditional adds its step to the next
        right = alpha.mul_(of_shift.unsqueeze(-1)).addcmul_(left, of_variance.unsqueeze(-1))
        of_noise = torch.linalg.vecdot(weights, right, dim=-2).neg_()
        return left.mT @ right, of_noise, (of_shift.unsqueeze(-2) @ weights)[..., 0, :], None
