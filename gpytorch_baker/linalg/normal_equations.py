r"""The Gaussian marginal likelihood of a feature kernel, and its gradient, from sums over the rows.

With :math:`K = \Phi \Phi^T + W^{-1}` for a diagonal :math:`W`, everything follows from :math:`A = \Phi^T W \Phi` and
:math:`b = \Phi^T W r`, which add up over chunks of rows and over machines. Writing :math:`B = (I + A)^{-1}`,
:math:`\alpha = B b` and :math:`e = W (r - \Phi \alpha)`:

.. math::

    r^T K^{-1} r = r^T W r - b^T \alpha, \qquad \log |K| = \log |I + A| - \log |W|,

    \partial_\Phi \, r^T K^{-1} r = -2 e \alpha^T, \qquad \partial_\Phi \log |K| = 2 W \Phi B.

So a step takes two large matrix products. They run in float32 where that is accurate; all sums are in float64.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from .._utils.precision import full_precision

BLOCK_ROWS = 2048
MAX_AMPLIFICATION = 1e3  # of float32's rounding error, 6e-8


class Sums(NamedTuple):
    """``gram`` is ``... x F x F``, ``projection`` is ``... x F x 1``, and the others are ``...``."""

    gram: Tensor
    projection: Tensor
    square: Tensor
    log_noise: Tensor
    num_rows: Tensor

    def plus(self, other: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(self, other, strict=True)))


def sums_of(features: Tensor, residual: Tensor, noise: Tensor, dtype: torch.dtype) -> Sums:
    """Sum over the rows of ``features`` (``... x n x F``), with ``residual`` and ``noise`` of shape ``... x n``."""
    total = None
    blocks = (features.split(BLOCK_ROWS, -2), residual.split(BLOCK_ROWS, -1), noise.split(BLOCK_ROWS, -1))
    with full_precision():
        for rows, errors, variances in zip(*blocks, strict=True):
            weight = variances.to(dtype).rsqrt().unsqueeze(-1)
            psi, white = rows * weight, errors.unsqueeze(-1) * weight
            products = (_gram(psi), psi.mT @ white)
            total = (
                [p.double() for p in products]
                if total is None
                else [t.add_(p) for t, p in zip(total, products, strict=True)]
            )
    assert total is not None
    square = (residual.double().square() / noise).sum(-1)
    return Sums(*total, square, noise.double().log().sum(-1), square.new_tensor(residual.size(-1)))  # type: ignore[call-arg]


def _gram(psi: Tensor) -> Tensor:
    """``psi.mT @ psi``, without computing the lower left quarter."""
    half = psi.size(-1) // 2
    if half < 64:
        return psi.mT @ psi
    top, right = psi[..., :half].mT @ psi, psi[..., half:]
    return torch.cat([top, torch.cat([top[..., half:].mT, right.mT @ right], -1)], -2)


class RidgeSystem:
    r""":math:`I + A` for a Gram matrix :math:`A`, factorized. Every such system in this package is solved here.

    >>> RidgeSystem(torch.tensor([[3.0]])).solve(torch.ones(1, 1)).item()
    0.25
    """

    def __init__(self, gram: Tensor) -> None:
        self.matrix = gram + torch.eye(gram.size(-1), dtype=gram.dtype, device=gram.device)
        self.factor, failures = torch.linalg.cholesky_ex(self.matrix)
        self.has_failed = not failures.is_meta and bool(failures.any())

    def checked(self) -> "RidgeSystem":
        if self.has_failed:
            raise NotPSDError(
                "The features' Gram matrix cannot be factorized: the parameters hold NaN, or the noise is too small "
                "beside the kernel's variance. Lower the learning rate, or raise the noise's lower bound."
            )
        return self

    def solve(self, rhs: Tensor) -> Tensor:
        return torch.cholesky_solve(rhs, self.factor)

    def whiten(self, rhs: Tensor) -> Tensor:
        """:math:`L^{-1}` times ``rhs``, for the lower Cholesky factor :math:`L`."""
        return torch.linalg.solve_triangular(self.factor, rhs, upper=False)

    def logdet(self) -> Tensor:
        return 2 * self.factor.diagonal(dim1=-1, dim2=-2).log().sum(-1)

    def inverse_root(self) -> Tensor:
        """:math:`L^{-T}`, a root of the inverse."""
        return self.whiten(torch.eye(self.factor.size(-1), dtype=self.factor.dtype, device=self.factor.device)).mT


class Solution:
    """The normal equations, solved in float64. ``dtype`` is that of the products behind ``sums``."""

    def __init__(self, sums: Sums, dtype: torch.dtype) -> None:
        self.sums, self.dtype = sums, dtype
        self.system = RidgeSystem(sums.gram)
        self.alpha = self.system.solve(sums.projection)
        self.inv_quad = sums.square - (sums.projection * self.alpha).sum((-1, -2))
        self.logdet = self.system.logdet() + sums.log_noise

    @functools.cached_property
    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.system.factor)

    @property
    def is_accurate(self) -> bool:
        """Whether float32 products would do: neither the solve nor the quadratic form amplifies their error much."""
        if self.system.has_failed or self.alpha.is_meta:
            return not self.system.has_failed
        diagonal = self.system.matrix.diagonal(dim1=-1, dim2=-2)
        inflation = diagonal * self.inverse.diagonal(dim1=-1, dim2=-2)
        cancellation = (self.sums.square + (diagonal * self.alpha.squeeze(-1).square()).sum(-1)) / self.sums.num_rows
        return bool((inflation.amax() < MAX_AMPLIFICATION) & (cancellation.amax() < MAX_AMPLIFICATION))

    def gradients(
        self, features: Tensor, residual: Tensor, noise: Tensor, of_inv_quad: Tensor, of_logdet: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of ``of_inv_quad * inv_quad + of_logdet * logdet`` with respect to any of the summed rows."""
        q, d = (factor.to(self.dtype)[..., None, None] for factor in (of_inv_quad, of_logdet))
        alpha, inverse = self.alpha.to(self.dtype), self.inverse.to(self.dtype)
        pieces = []
        blocks = (features.split(BLOCK_ROWS, -2), residual.split(BLOCK_ROWS, -1), noise.split(BLOCK_ROWS, -1))
        with full_precision():
            for rows, errors, variances in zip(*blocks, strict=True):
                rows, weight = rows.to(self.dtype), variances.to(self.dtype).reciprocal().unsqueeze(-1)
                e, spread = weight * (errors.unsqueeze(-1) - rows @ alpha), rows @ inverse
                leverage = torch.linalg.vecdot(spread, rows).unsqueeze(-1)
                of_rows = (spread * (2 * d * weight)).addcmul_(-2 * q * e, alpha.mT)
                of_noise = d * weight * (1 - weight * leverage) - q * e.square()
                pieces.append((of_rows.to(features.dtype), (2 * q * e).to(residual.dtype), of_noise.to(noise.dtype)))
        of_features, of_residual, of_noise = (
            p[0] if len(p) == 1 else torch.cat(p, -2) for p in zip(*pieces, strict=True)
        )
        return of_features, of_residual.squeeze(-1), of_noise.squeeze(-1)


def solve(sum_rows: Callable[[torch.dtype], Sums], dtype: torch.dtype) -> Solution:
    """Solve with products in ``dtype``, and again in float64 if that was not accurate.

    >>> rows, ones = torch.ones(3, 1), torch.ones(3)
    >>> round(solve(lambda dtype: sums_of(rows, ones, ones, dtype), torch.float32).alpha.item(), 6)
    0.75
    """
    if dtype == torch.float32 and not _has_reduced_precision():
        solution = Solution(sum_rows(dtype), dtype)
        if solution.is_accurate:
            return solution
    solution = Solution(sum_rows(torch.float64), torch.float64)
    solution.system.checked()
    return solution


def _has_reduced_precision() -> bool:
    """Whether float32 matrix products may run in TF32 or bfloat16."""
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # the precision was set for one backend only
        return True
