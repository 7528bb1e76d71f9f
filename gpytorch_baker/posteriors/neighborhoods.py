"""The neighbours of points among a GP's training rows, and the GP conditioned on them."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.host import is_traced
from ..kernels.metric import stationary_inputs
from ..kernels.terms import Term, covariance_of_terms
from ..linalg.neighbors import NeighborSearch, Projection, WithinGroups, row_order, suits_scan, without_repeats
from ..linalg.vecchia import UNOBSERVED, kriging_weights
from ..nn.field import sharing_field_values

CHUNK_ROWS = 2048


class Neighborhoods:
    """A search among the rows ``x`` for each member of a batch, in the space of that member's kernel as it is now.

    Results are row indices, ``m x batch_shape x k``, with -1 where there is no row.

    :param may_scan: Search without trees where that is quicker.
    """

    def __init__(self, kernel: Kernel, x: Tensor, batch_shape: torch.Size, may_scan: bool = False) -> None:
        self.batch_shape, self.device, self.order = batch_shape, x.device, row_order(len(x))
        self.positions = self.order.argsort()
        chunks = (embed(kernel, x[index], batch_shape) for index in torch.from_numpy(self.order).split(CHUNK_ROWS))
        first = next(chunks)
        self.projections = [Projection(member, may_scan and suits_scan(len(x), member.shape[1])) for member in first[0]]
        each = ([*self._project(points), *codes] for points, codes in itertools.chain([first], chunks))
        joined = list(map(np.concatenate, zip(*each, strict=True)))
        members, groupings = joined[: len(self.projections)], joined[len(self.projections) :]
        self.views = [
            [WithinGroups(points, codes, np.random.RandomState(0)) for codes in groupings] for points in members
        ]
        self.searches = [
            list(map(NeighborSearch, own, _slacks(projection, views)))
            for own, projection, views in zip(
                self._viewed(members, groupings), self.projections, self.views, strict=True
            )
        ]

    def _project(self, points: np.ndarray) -> list[np.ndarray]:
        return [projection(member) for projection, member in zip(self.projections, points, strict=True)]

    def _viewed(self, members: list[np.ndarray], groupings: list[np.ndarray]) -> list[list[np.ndarray]]:
        """For each member, its points as they are, and within each grouping."""
        return [
            [points, *(view(points, codes) for view, codes in zip(views, groupings, strict=True))]
            for points, views in zip(members, self.views, strict=True)
        ]

    def _counts(self, count: int) -> list[int]:
        """The groupings share half of the neighbours, unless those are all rows."""
        if not (num_groupings := len(self.views[0])) or count >= len(self.order):
            return [count, *[1] * num_groupings]
        return [-(-count // 2), *[-(-count // (2 * num_groupings))] * num_groupings]

    def of_points(self, kernel: Kernel, x: Tensor, count: int) -> Tensor:
        """Among all rows, for ``m x d`` points."""
        if is_traced(x):
            return self._traced(kernel, x, count)
        points, codes = embed(kernel, x, self.batch_shape)
        pairs = zip(self.searches, self._viewed(self._project(points), codes), strict=True)
        return self._indices([map(NeighborSearch.neighbors, *pair, self._counts(count)) for pair in pairs])

    def _traced(self, kernel: Kernel, x: Tensor, count: int) -> Tensor:
        codes: dict[Any, Tensor] = {}
        points = stationary_inputs(kernel, x, codes=codes).double().expand(*self.batch_shape, -1, -1)
        members = []
        for own, projection, views, searches in zip(
            points.reshape(-1, *points.shape[-2:]), self.projections, self.views, self.searches, strict=True
        ):
            own = projection(own)
            queries = [own, *(view.traced(own, c.double()) for view, c in zip(views, codes.values(), strict=True))]
            members.append(
                torch.cat(list(map(NeighborSearch.traced_neighbors, searches, queries, self._counts(count))), 1)
            )
        positions = torch.stack(members, 1).reshape(x.size(0), *self.batch_shape, -1)
        is_repeat = (positions.unsqueeze(-1) == positions.unsqueeze(-2)).tril(-1).any(-1)
        return torch.tensor(self.order)[positions].masked_fill(is_repeat, -1)

    def of_rows(self, index: Tensor, count: int) -> Tensor:
        """Among the rows that come earlier in the random order, for ``m`` of the rows themselves."""
        positions = itertools.repeat(self.positions[index.cpu().numpy()])
        return self._indices(
            [map(NeighborSearch.earlier_neighbors, own, positions, self._counts(count)) for own in self.searches]
        )

    def _indices(self, found: list[Iterable[np.ndarray]]) -> Tensor:
        members = [without_repeats(np.concatenate(list(each), 1)) for each in found]
        positions = np.stack(members, 1).reshape(len(members[0]), *self.batch_shape, -1)
        return torch.from_numpy(np.where(positions < 0, -1, self.order[positions])).to(self.device)


def _slacks(projection: Projection, views: list[WithinGroups]) -> list[float | None]:
    """Where all rows are scanned, which is exact, the search within groups is exact too."""
    return [projection.slack, *(0.0 if projection.slack is None else view.slack for view in views)]


@torch.no_grad()
def embed(kernel: Kernel, x: Tensor, batch_shape: torch.Size) -> tuple[np.ndarray, list[np.ndarray]]:
    """``stationary_inputs`` for each member of the batch, ``T x m x e``, and the codes in each grouping."""
    codes: dict[Any, Tensor] = {}
    with sharing_field_values():
        points = stationary_inputs(kernel, x, codes=codes)
    if not points.isfinite().all():
        raise ValueError("The kernel has NaN or infinite values. Train it again with a lower learning rate.")
    points = points.expand(*batch_shape, -1, -1).reshape(-1, *points.shape[-2:])
    return points.double().cpu().numpy(), [each.double().cpu().numpy() for each in codes.values()]


def gather(values: Tensor, index: Tensor) -> Tensor:
    """From values ``batch_shape x n``, each member's own at ``index``, ``m x batch_shape x k``."""
    return _gather_rows(values.unsqueeze(-1), index % values.size(-1))[..., 0]


def _gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    *batch_shape, size, width = rows.shape
    index = index + size * torch.arange(math.prod(batch_shape), device=index.device).view(*batch_shape, 1)
    return rows.reshape(-1, width).index_select(0, index.flatten()).view(*index.shape, width)


def distinct(index: Tensor) -> tuple[Tensor, Tensor]:
    """Each member's distinct rows, ``batch_shape x N``, and the place among them of each entry of ``index``.

    >>> distinct(torch.tensor([[7, 3], [3, 9]]))
    (tensor([3, 7, 9]), tensor([[1, 0],
            [0, 2]]))
    """
    ordered, order = index.movedim(0, -2).flatten(-2).sort()
    ranks = (ordered.diff(prepend=ordered[..., :1]) > 0).cumsum(-1)
    rows = ordered.new_zeros(*ordered.shape[:-1], int(ranks.max()) + 1).scatter_(-1, ranks, ordered)
    return rows, ranks.scatter(-1, order, ranks).unflatten(-1, (len(index), -1)).movedim(-2, 0)


class RowPrior(NamedTuple):
    """All that a GP's prior needs of each of some rows: its ``mean``, ``... x n x 1``, and its kernel's terms."""

    mean: Tensor
    terms: list[Term]

    def map(self, function: Callable[..., Tensor], *others: "RowPrior") -> "RowPrior":
        """Apply ``function`` to each tensor of this prior, with those of the ``others`` as further arguments."""
        terms = zip(self.terms, *(other.terms for other in others), strict=True)
        mean = function(self.mean, *(other.mean for other in others))
        return RowPrior(mean, [term.map(function, *rest) for term, *rest in terms])

    def take(self, index: Tensor) -> "RowPrior":
        """Each member's rows at ``index``, ``m x batch_shape x k``, which is not negative."""
        return self.map(lambda rows: _gather_rows(rows, index))

    def of_last(self, y: Tensor, noise: Tensor, is_observed: Tensor) -> tuple[Tensor, Tensor]:
        """The latent mean and variance at the last row, in float64, given noisy values ``y`` of the others."""
        mean, noise = self.mean[..., 0], noise.double().where(is_observed, UNOBSERVED)
        weights, variance = kriging_weights(covariance_of_terms(self.terms), noise)
        return mean[..., -1] + (weights * (y - mean[..., :-1])).sum(-1), variance


class Transient(dict):
    """A cache that is empty in a copy or a pickle."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Transient, ()
