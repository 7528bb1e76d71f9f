"""The neighbours of points among a GP's training rows, and the GP conditioned on them."""

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..kernels.metric import stationary_inputs
from ..linalg.kernel_matrices import dense_float64
from ..linalg.neighbors import NeighborSearch, Projection, row_order
from ..linalg.vecchia import condition_last
from ..nn.field import sharing_field_values

CHUNK_ROWS = 2048


class Neighborhoods:
    """A search among the rows ``x`` for each member of a batch, in the space of that member's kernel as it is now.

    Results are row indices, ``m x batch_shape x k``, with -1 where there is no row.
    """

    def __init__(self, kernel: Kernel, x: Tensor, batch_shape: torch.Size) -> None:
        self.batch_shape, self.device, self.order = batch_shape, x.device, row_order(len(x))
        self.positions = self.order.argsort()
        chunks = (embed(kernel, x[index], batch_shape) for index in torch.from_numpy(self.order).split(CHUNK_ROWS))
        first = next(chunks)
        self.projections = [Projection(member) for member in first]
        columns = zip(self._project(first), *map(self._project, chunks), strict=True)
        pairs = zip(columns, self.projections, strict=True)
        self.searches = [NeighborSearch(np.concatenate(parts), projection.slack) for parts, projection in pairs]

    def _project(self, points: np.ndarray) -> list[np.ndarray]:
        return [projection(member) for projection, member in zip(self.projections, points, strict=True)]

    def of_points(self, kernel: Kernel, x: Tensor, count: int) -> Tensor:
        """Among all rows, for ``m x d`` points."""
        pairs = zip(self.searches, self._project(embed(kernel, x, self.batch_shape)), strict=True)
        return self._indices([search.neighbors(points, count) for search, points in pairs])

    def of_rows(self, index: Tensor, count: int) -> Tensor:
        """Among the rows that come earlier in the random order, for ``m`` of the rows themselves."""
        positions = self.positions[index.cpu().numpy()]
        return self._indices([search.neighbors(search.points[positions], count, positions) for search in self.searches])

    def _indices(self, members: list[np.ndarray]) -> Tensor:
        positions = np.stack(members, 1).reshape(len(members[0]), *self.batch_shape, -1)
        return torch.from_numpy(np.where(positions < 0, -1, self.order[positions])).to(self.device)


@torch.no_grad()
def embed(kernel: Kernel, x: Tensor, batch_shape: torch.Size) -> np.ndarray:
    """``stationary_inputs`` for each member of the batch: ``T x m x e``."""
    with sharing_field_values():
        points = stationary_inputs(kernel, x)
    if not points.isfinite().all():
        raise ValueError("The kernel has NaN or infinite values. Train it again with a lower learning rate.")
    return points.expand(*batch_shape, -1, -1).reshape(-1, *points.shape[-2:]).double().cpu().numpy()


def gather(values: Tensor, index: Tensor) -> Tensor:
    """From values ``batch_shape x n``, each member's own at ``index``, ``m x batch_shape x k``."""
    values = values.expand(*index.shape[1:-1], -1)
    members = torch.arange(values.shape[:-1].numel(), device=index.device).view(*values.shape[:-1], 1)
    return values.reshape(-1, values.size(-1))[members, index]


def condition_on_neighbors(model: nn.Module, x: Tensor, y: Tensor, noise: Tensor, index: Tensor) -> tuple[Tensor, ...]:
    """The latent mean and variance at the last row of each ``x``, ``m x batch_shape x (k + 1) x d``, in float64.

    :param y: The targets of the other ``k`` rows, which have this ``noise`` and this ``index``.
    """
    prior = model.forward(x)
    covariance = dense_float64(prior.lazy_covariance_matrix)
    shift, variance = condition_last(covariance, noise, y - prior.loc[..., :-1], index >= 0)
    return prior.loc[..., -1] + shift, variance.clamp_min(0)


class Transient(dict):
    """A cache that a copy or a pickle leaves behind."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()
