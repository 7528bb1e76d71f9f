"""A GP's prior at test rows, and its covariance with the rows that it is conditioned on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import BlockInterleavedLinearOperator
from torch import Tensor, nn

from .._utils.host import LAZY_EVALUATION, is_traced, untraced
from ..linalg.dense import join
from ..linalg.kernel_matrices import Matrix, evaluate_kernel, interleave, is_lazy_kernel
from ..linalg.lazy_priors import lazy_prior
from ..linalg.moments import diagonal_blocks, operator_blocks
from .posterior import Posterior

BLOCK_ROWS = 64


class PriorCovariance:
    """The covariance of a prior, read in parts. Its ``T`` outputs of a row lie next to each other."""

    def __init__(self, operator: LinearOperator, num_outputs: int) -> None:
        self.operator, self.num_outputs = operator, num_outputs

    def _entries(self, rows: slice) -> slice:
        return slice(*(end and end * self.num_outputs for end in (rows.start, rows.stop)))

    def matrix(self, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        """The covariance between two ranges of rows."""
        part = (
            self.operator
            if rows == columns == slice(None)
            else self.operator[..., self._entries(rows), self._entries(columns)]
        )
        return part.evaluate_kernel()

    def part(self, rows: slice) -> "PriorCovariance":
        return PriorCovariance(self.operator[..., self._entries(rows), self._entries(rows)], self.num_outputs)

    def diagonal(self) -> Tensor:
        return self.operator.diagonal(dim1=-1, dim2=-2)

    def blocks(self) -> Tensor:
        """The covariance within each row, ``... x n x T x T``."""
        return operator_blocks(self.operator, self.num_outputs)


class KernelCovariance(PriorCovariance):
    """One that is a kernel at some points, and is computed without GPyTorch's lazy evaluation.

    :param is_batch: Whether the outputs are independent, and the kernel's last batch dimension.
    """

    def __init__(self, kernel: Kernel, points: Tensor, num_outputs: int, is_batch: bool) -> None:
        self.kernel, self.points, self.num_outputs, self.is_batch = kernel, points, num_outputs, is_batch

    def between(self, first: Tensor, second: Tensor) -> Matrix:
        matrix = evaluate_kernel(self.kernel, first, second)
        return interleave(to_dense(matrix).movedim(-3, -1).diag_embed()) if self.is_batch else matrix

    def matrix(self, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        first = self.points[..., rows, :]
        return self.between(first, first if rows == columns else self.points[..., columns, :])

    def part(self, rows: slice) -> "KernelCovariance":
        return KernelCovariance(self.kernel, self.points[..., rows, :], self.num_outputs, self.is_batch)

    def diagonal(self) -> Tensor:
        diagonal = to_dense(evaluate_kernel(self.kernel, self.points, self.points, diag=True))
        return diagonal.mT.flatten(-2) if self.is_batch else diagonal

    def blocks(self) -> Tensor:
        ranges = (slice(start, start + BLOCK_ROWS) for start in range(0, self.points.size(-2), BLOCK_ROWS))
        return torch.cat([diagonal_blocks(to_dense(self.matrix(rows, rows)), self.num_outputs) for rows in ranges], -3)


def covariance_of(prior: MultivariateNormal) -> PriorCovariance:
    operator, num_outputs = prior.lazy_covariance_matrix, prior.event_shape[1:].numel()
    is_batch = type(operator) is BlockInterleavedLinearOperator
    inner = operator.base_linear_op if is_batch else operator
    if is_lazy_kernel(inner) and not inner.params:
        return KernelCovariance(inner.kernel, inner.x1, num_outputs, is_batch)
    return PriorCovariance(operator, num_outputs)


class JointPrior(NamedTuple):
    """The prior at ``m`` test rows, beside ``n`` known ones.

    :param mean: ``... x mT``
    :param cross: ``... x nT x mT``
    :param covariance: Of the test rows.
    """

    mean: Tensor
    cross: Tensor
    covariance: PriorCovariance


def joint_prior(model: nn.Module, known: Sequence[Tensor], inputs: Sequence[Tensor]) -> JointPrior:
    """``model.forward`` runs once on all rows, as it does in GPyTorch."""
    if is_traced(inputs[0]):
        return _separate_priors(model, known, inputs)
    prior = lazy_prior(model, *map(join, zip(known, inputs, strict=True)))
    covariance, size = covariance_of(prior), known[0].size(-2)
    cross = to_dense(covariance.matrix(slice(size), slice(size, None)))
    return JointPrior(prior.loc[..., size * covariance.num_outputs :], cross, covariance.part(slice(size, None)))


def _separate_priors(model: nn.Module, known: Sequence[Tensor], inputs: Sequence[Tensor]) -> JointPrior:
    """In an export the known rows go through the model by themselves, so that their part becomes a constant."""
    with untraced():
        old = covariance_of(lazy_prior(model, *known))
    if not isinstance(old, KernelCovariance):
        raise TypeError(
            "A GP whose forward computes with kernel matrices cannot be exported. Let it return kernel(x) of one "
            "kernel, which may be a sum or a product with active_dims."
        )
    pairs = zip(known, inputs, strict=True)
    prior = lazy_prior(
        model, *(x.expand(*torch.broadcast_shapes(z.shape[:-2], x.shape[:-2]), -1, -1) for z, x in pairs)
    )
    new: Any = covariance_of(prior)
    return JointPrior(prior.loc, to_dense(new.between(old.points, new.points)), new)


class PriorPosterior(Posterior):
    """A posterior that is computed from the model's prior, which is its ``forward``.

    :ivar takes_turns: Whether that ``forward`` computes with kernel matrices, which threads must not do at once.
    """

    takes_turns = True

    def turn(self) -> AbstractContextManager[Any]:
        return LAZY_EVALUATION if self.takes_turns else nullcontext()
