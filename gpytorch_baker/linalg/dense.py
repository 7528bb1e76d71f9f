"""A Gaussian conditioned on noisy values of itself, through a Cholesky factor in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

CHUNK_ROWS = 512


class Conditional(NamedTuple):
    r"""With :math:`L L^T` the covariance of the known values, :math:`r` their residual, and :math:`H = L^{-1} K_{f*}`:

    .. math:: \mu_* = m_* + H^T L^{-1} r, \qquad \Sigma_* = K_{**} - H^T H

    :param factor: :math:`L`, ``... x n x n``
    :param white: :math:`L^{-1} r`, ``... x n x 1``
    :param observed: ``... x n x 1``, False where a value is missing; or None.
    :param tail: The rows that :meth:`extended` has added to :math:`L`, ``... x m x (n + m)``; or None. ``white`` and
        ``observed`` include them. They are kept apart, since copying ``factor`` would take longer than all the rest.

    >>> conditional = Conditional.given(torch.tensor([[2.0]]), torch.tensor([3.0]))
    >>> round(conditional.mean_shift(conditional.whiten(torch.ones(1, 1))).item(), 6)
    1.5
    """

    factor: Tensor
    white: Tensor
    observed: Tensor | None = None
    tail: Tensor | None = None

    @classmethod
    def given(cls, covariance: Tensor, residual: Tensor) -> "Conditional":
        """:param residual: ``... x n``. NaN marks a missing value."""
        observed = ~residual.isnan().unsqueeze(-1)
        if not observed.all():  # a missing value becomes independent of everything else
            covariance = covariance * observed * observed.mT + (~observed[..., 0]).to(covariance).diag_embed()
        factor = psd_safe_cholesky(covariance.double())
        white = torch.linalg.solve_triangular(factor, residual.double().nan_to_num().unsqueeze(-1), upper=False)
        return cls(factor, white, observed)

    def whiten(self, cross: Tensor) -> Tensor:
        """:math:`H`, from the covariance of the known values with others: ``... x n x m``."""
        cross = cross.double() if self.observed is None else cross.double() * self.observed
        size = self.factor.size(-1)
        head = torch.linalg.solve_triangular(self.factor.double(), cross[..., :size, :], upper=False)
        if self.tail is None:
            return head
        left, corner = self.tail.double().tensor_split([size], -1)
        return join([head, torch.linalg.solve_triangular(corner, cross[..., size:, :] - left @ head, upper=False)])

    def path_weights(self, prior_values: Tensor) -> Tensor:
        r""":math:`(L L^T)^{-1} (r - g)` of Matheron's rule, for prior samples :math:`g`, ``... x n x S``."""
        head, parts = self.white - self.whiten(prior_values), []
        if self.tail is not None:
            size = self.factor.size(-1)
            left, corner = self.tail.double().tensor_split([size], -1)
            parts = [torch.linalg.solve_triangular(corner.mT, head[..., size:, :], upper=True)]
            head = head[..., :size, :] - left.mT @ parts[0]
        return join([torch.linalg.solve_triangular(self.factor.double().mT, head, upper=True), *parts])

    def blocks(self, size: int) -> Tensor:
        """The blocks on the diagonal of :math:`L L^T`: ``... x (n / size) x size x size``."""
        rows = [part.double().unflatten(-2, (-1, size)) for part in (self.factor, self.tail) if part is not None]
        return join([(part @ part.mT).flatten(-2) for part in rows]).unflatten(-1, (size, size))

    def mean_shift(self, whitened: Tensor) -> Tensor:
        """:math:`H^T L^{-1} r`: ``... x m``."""
        return (whitened * self.white).sum(-2)

    def left_out(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The error and the variance of each of these ``m`` known values, given all others: ``... x m``."""
        ordered, order = rows.sort()
        sums = []
        for chunk in ordered.split(CHUNK_ROWS):  # the inverse of the factor has zeros above its diagonal
            first = int(chunk[0])
            factor = self.factor[..., first:, first:]
            units = (torch.arange(first, self.factor.size(-1), device=rows.device).unsqueeze(-1) == chunk).to(factor)
            columns = torch.linalg.solve_triangular(factor, units, upper=False)
            weighted = (columns * self.white[..., first:, :]).sum(-2)
            sums.append(torch.stack(torch.broadcast_tensors(weighted, columns.square().sum(-2))))
        weighted, precision = torch.cat(sums, -1)[..., order.argsort()]
        return weighted / precision, 1 / precision

    def extended(self, cross: Tensor, covariance: Tensor, residual: Tensor) -> "Conditional":
        """Given ``m`` further values as well, in :math:`O(n^2 m)` time. ``covariance`` includes their noise."""
        whitened = self.whiten(cross)
        new = Conditional.given(covariance - whitened.mT @ whitened, residual - self.mean_shift(whitened))
        top = [] if self.tail is None else [torch.nn.functional.pad(self.tail.double(), (0, residual.size(-1)))]
        bottom = join([whitened.mT * new.observed, new.factor], -1)  # type: ignore[operator]
        observed = torch.ones_like(self.white, dtype=torch.bool) if self.observed is None else self.observed
        white, observed = join([self.white, new.white]), join([observed, new.observed])  # type: ignore[list-item]
        return Conditional(self.factor, white, observed, join([*top, bottom]))


def join(matrices: Sequence[Tensor], dim: int = -2) -> Tensor:
    """Concatenate the rows, or the columns, of ``... x n x d`` tensors, broadcasting their batches."""
    batch_shape = torch.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return torch.cat([matrix.expand(*batch_shape, -1, -1) for matrix in matrices], dim)
