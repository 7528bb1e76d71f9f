"""Covariance matrices held as products of features, and their solves in float64."""

from typing import Any

import torch
from linear_operator import LinearOperator, to_dense, to_linear_operator
from linear_operator.operators import (
    DiagLinearOperator,
    LowRankRootAddedDiagLinearOperator,
    LowRankRootLinearOperator,
    RootLinearOperator,
    TriangularLinearOperator,
)
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .._utils.host import summands
from .._utils.precision import full_precision
from .normal_equations import RidgeSystem, solve, sums_of


def has_root(matrix: Any) -> bool:
    """Whether ``matrix`` is stored as :math:`R R^T` and is not diagonal, so that :math:`R` can serve as features."""
    return isinstance(matrix, RootLinearOperator) and not isinstance(matrix, DiagLinearOperator)


class FeatureOperator(LinearOperator):
    r"""The matrix :math:`\Phi_1 \Phi_2^T`, or :math:`\Phi \Phi^T` if only one factor is given.

    It stays in this form when scaled or added to another of its kind, and becomes a :class:`WoodburyOperator` when
    noise is added. It is no ``RootLinearOperator``, because before linear_operator 0.6.2 a dense matrix plus one of
    those runs a Cholesky factorization and an SVD, which are slow and can fail.

    :param left: ``... x n x F``
    :param right: ``... x m x F``

    >>> FeatureOperator(torch.ones(2, 3)).to_dense()
    tensor([[3., 3.],
            [3., 3.]])
    """

    def __init__(self, left: Tensor, right: Tensor | None = None) -> None:
        self.factors: tuple[Tensor, ...] = (left,)
        if right is not None:
            batch_shape = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
            self.factors = tuple(
                f if f.shape[:-2] == batch_shape else f.expand(*batch_shape, -1, -1) for f in (left, right)
            )
        super().__init__(*self.factors)
        self.left, self.right = self.factors[0], self.factors[-1]
        self.is_symmetric = right is None

    def _size(self) -> torch.Size:
        return torch.Size([*self.left.shape[:-1], self.right.size(-2)])

    def _matmul(self, rhs: Tensor) -> Tensor:
        with full_precision():
            return self.left @ (self.right.mT @ rhs)

    def _transpose_nonbatch(self) -> "FeatureOperator":
        return FeatureOperator(*reversed(self.factors))

    def _diagonal(self) -> Tensor:
        return (self.left * self.right).sum(-1)

    def _expand_batch(self, batch_shape: torch.Size) -> "FeatureOperator":
        return FeatureOperator(*self._expanded(batch_shape))

    def _expanded(self, batch_shape: torch.Size) -> list[Tensor]:
        return [factor.expand(*batch_shape, -1, -1) for factor in self.factors]

    def _getitem(self, row_index: Any, col_index: Any, *batch_indices: Any) -> LinearOperator:
        if not (isinstance(row_index, slice) and isinstance(col_index, slice)):
            return super()._getitem(row_index, col_index, *batch_indices)
        left = self.left[(*batch_indices, row_index)]
        if self.is_symmetric and row_index == col_index:
            return FeatureOperator(left)
        return FeatureOperator(left, self.right[(*batch_indices, col_index)])

    def _get_indices(self, row_index: Any, col_index: Any, *batch_indices: Any) -> Tensor:
        return (self.left[(*batch_indices, row_index)] * self.right[(*batch_indices, col_index)]).sum(-1)

    def to_dense(self) -> Tensor:
        with full_precision():
            return self.left @ self.right.mT

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return RootLinearOperator(self.left) if self.is_symmetric else super().root_decomposition(method=method)

    def mul(self, other: Any) -> LinearOperator:
        if isinstance(other, Tensor) and other.shape[-2:].numel() == 1 and (other.is_meta or (other > 0).all()):
            return FeatureOperator(*(factor * other.sqrt() for factor in self.factors))
        return super().mul(other)

    def _mul_matrix(self, other: Tensor | LinearOperator) -> LinearOperator:
        return to_linear_operator(self.to_dense() * to_dense(other))

    def add_diagonal(self, diag: Tensor) -> LinearOperator:
        return self + super().add_diagonal(diag).linear_ops[1]

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, DiagLinearOperator) and self.is_symmetric:
            return WoodburyOperator(LowRankRootLinearOperator(self.left), other)
        if has_root(other):
            other = FeatureOperator(other.root.to_dense())
        if not isinstance(other, FeatureOperator):
            return super().__add__(other)
        batch_shape = torch.broadcast_shapes(self.batch_shape, other.batch_shape)
        first, second = (FeatureOperator(*term._expanded(batch_shape)) for term in (self, other))
        left = torch.cat([first.left, second.left], -1)
        if self.is_symmetric and other.is_symmetric:
            return FeatureOperator(left)
        return FeatureOperator(left, torch.cat([first.right, second.right], -1))


class PosteriorOperator(LowRankRootLinearOperator):
    """:math:`R R^T` as a root, which is what GPyTorch's and BoTorch's samplers look for, with the same solves."""

    def __add__(self, other: Any) -> LinearOperator:
        return WoodburyOperator(self, other) if isinstance(other, DiagLinearOperator) else super().__add__(other)


class WoodburyOperator(LowRankRootAddedDiagLinearOperator):
    r""":math:`\Phi \Phi^T + D`, solved through the smaller of :math:`I + \Psi^T \Psi` and :math:`I + \Psi \Psi^T`.

    Here :math:`\Psi = D^{-1/2} \Phi`. The algebra is in float64: in float32 it fails at ordinary noise levels. A
    marginal likelihood takes the faster way of :mod:`.normal_equations`.
    """

    def evaluate_kernel(self) -> "WoodburyOperator":
        return self

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        low_rank, noise = summands(self)
        matrix = FeatureOperator(low_rank.root.to_dense().double()).to_dense() + noise.to_dense().double()
        return TriangularLinearOperator(psd_safe_cholesky(matrix, upper=upper).to(self.dtype), upper=upper)

    def _factorize(self) -> tuple[Tensor, Tensor | None, RidgeSystem]:
        r""":math:`D^{-1/2}` as a column, :math:`\Psi` (None if it is not tall), and the smaller system."""
        low_rank, noise = summands(self)
        weight = noise.diagonal().double().rsqrt().unsqueeze(-1)
        psi = low_rank.root.to_dense() * weight
        if psi.size(-1) < psi.size(-2):
            return weight, psi, RidgeSystem(psi.mT @ psi).checked()
        return weight, None, RidgeSystem(psi @ psi.mT).checked()

    def _solve(self, rhs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        weight, psi, system = self._factorize()
        white = rhs * weight
        if psi is None:
            return (weight * system.solve(white)).to(rhs.dtype)
        return (weight * (white - psi @ system.solve(psi.mT @ white))).to(rhs.dtype)

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        low_rank, noise = summands(self)
        features = low_rank.root.to_dense()
        is_likelihood = logdet and reduce_inv_quad and features.size(-1) < self.size(-1)
        if is_likelihood and inv_quad_rhs is not None and inv_quad_rhs.shape == (*self.shape[:-1], 1):
            return _LikelihoodTerms.apply(features, *(v.to(features) for v in (inv_quad_rhs[..., 0], noise.diagonal())))
        return self.plain_inv_quad_logdet(inv_quad_rhs, logdet, reduce_inv_quad)

    def plain_inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None, logdet: bool = True, reduce_inv_quad: bool = True
    ) -> tuple[Tensor | None, Tensor | None]:
        """``inv_quad_logdet`` in float64 throughout, for autograd to differentiate."""
        weight, psi, system = self._factorize()
        inv_quad = log_determinant = None
        if inv_quad_rhs is not None:
            white = weight * (inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs.dim() == 1 else inv_quad_rhs)
            half = system.whiten(white if psi is None else psi.mT @ white)
            inv_quad = half.square().sum(-2) if psi is None else white.square().sum(-2) - half.square().sum(-2)
            inv_quad = (inv_quad.sum(-1) if reduce_inv_quad else inv_quad).to(self.dtype)
        if logdet:
            log_determinant = (system.logdet() - 2 * weight.log().sum((-1, -2))).to(self.dtype)
        return inv_quad, log_determinant


class _LikelihoodTerms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, residual: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(features, residual, noise)
        ctx.solution = solve(lambda dtype: sums_of(features, residual, noise, dtype), features.dtype)
        return ctx.solution.inv_quad.to(features.dtype, copy=True), ctx.solution.logdet.to(features.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        features, residual, noise = inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return ctx.solution.gradients(*inputs, *grads)
        # A second derivative is wanted, which only the plain way has.
        features, residual, noise = inputs = [
            x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs
        ]
        operator = WoodburyOperator(LowRankRootLinearOperator(features), DiagLinearOperator(noise))
        outputs: Any = operator.plain_inv_quad_logdet(residual.unsqueeze(-1))
        return torch.autograd.grad(outputs, inputs, grads, create_graph=True)
