"""The moments of a Gaussian at each of its points."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor


class Moments(NamedTuple):
    """The latent moments at each test point, always with a dimension for the outputs.

    :param mean: ``... x n x T``
    :param variance: ``... x n x T``
    :param covariance: ``... x n x T x T``, or None if the outputs are independent.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None

    def pooled(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the equal mixture along the first dimension."""
        center = self.mean.mean(0)
        return center, (self.variance + (self.mean - center) * (self.mean - center)).mean(0)


def combine(pieces: Sequence[Moments], join: Any = torch.cat) -> Moments:
    """Apply ``join(tensors, the dimension of the rows)`` to each field."""
    means, variances, covariances = zip(*pieces, strict=True)
    return Moments(join(means, -2), join(variances, -2), None if covariances[0] is None else join(covariances, -3))


def diagonal_blocks(matrix: Tensor, size: int) -> Tensor:
    """The ``... x n x T x T`` blocks on the diagonal of ``... x nT x nT``, where ``T`` is ``size``."""
    return matrix.unflatten(-1, (-1, size)).unflatten(-3, (-1, size)).diagonal(dim1=-4, dim2=-2).movedim(-1, -3)


def operator_blocks(covariance: LinearOperator, size: int) -> Tensor:
    """:func:`diagonal_blocks` of an operator, which is not made dense."""
    if size == 1:
        return covariance.diagonal(dim1=-1, dim2=-2)[..., None, None]
    covariance = covariance.evaluate_kernel()
    index = torch.arange(covariance.size(-1), device=covariance.device).view(-1, size)
    rows, columns = torch.broadcast_tensors(index.unsqueeze(-1), index.unsqueeze(-2))
    return covariance[..., rows.flatten(), columns.flatten()].unflatten(-1, rows.shape)


def sample_normal(mean: Tensor, covariance: Tensor) -> Tensor:
    """One sample for each of ``... x T`` means, with covariances ``... x T x T`` that may be singular."""
    return mean + (symmetric_root(covariance) @ torch.randn_like(mean).unsqueeze(-1)).squeeze(-1)


def symmetric_root(covariance: Tensor) -> Tensor:
    """Of a covariance that rounding may have made indefinite. It is continuous in it, unlike other roots."""
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.clamp_min(0).sqrt().unsqueeze(-2)) @ vectors.mT
