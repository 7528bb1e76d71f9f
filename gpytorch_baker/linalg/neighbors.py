"""The rows that a row is conditioned on: its nearest neighbours, and a few at each coarser scale."""

import functools
import math
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree

COARSENING = 8  # each coarser scale has this many times fewer rows
GROWTH = 1.5  # of the trees from which earlier rows are taken
MAX_DIMS = 32
MAX_KEPT = 2**16
MAX_SCANNED_ROWS, MAX_TREE_DIMS = 2**16, 4  # of fewer rows in more dimensions, a scan of all is quicker than a tree
SCAN_ENTRIES = 2**19
PROJECTED_ROWS = 128
GROUP_DISTANCE = 100  # in diameters of all points
SPLIT_ROWS = 64  # of a cell, which choose the direction of its split


def row_order(num_rows: int) -> np.ndarray:
    """The fixed random order of the rows. NumPy keeps the stream of ``RandomState`` the same in every release."""
    return np.random.RandomState(0).permutation(num_rows).astype(np.int64)


def suits_scan(num_rows: int, num_dims: int) -> bool:
    return num_rows <= MAX_SCANNED_ROWS and num_dims > MAX_TREE_DIMS


def random_cells(points: np.ndarray, count: int, size: int, generator: np.random.Generator) -> np.ndarray:
    """``count x size`` rows of ``points``: cells of near rows, each in random order. Every row is equally likely.

    A random subset is halved again and again, each part across a direction in which it is wide. The cells of one
    partition are used up before those of the next.

    >>> cells = random_cells(np.array([[0.0], [9.0], [1.0], [8.0]]), 2, 2, np.random.default_rng(0))
    >>> sorted(np.sort(cells).tolist())
    [[0, 2], [1, 3]]
    """
    depth = int(math.log2(len(points) / size))
    cells = np.stack(
        [generator.choice(len(points), size << depth, replace=False) for _ in range(math.ceil(count / 2**depth))]
    )
    for _ in range(depth):
        cells = cells if len(cells) <= count else generator.choice(cells, count, replace=False)
        sample = points[cells[:, :SPLIT_ROWS]]
        sample -= sample.mean(1, keepdims=True)
        direction = sample[:, 0, :, None]
        for _ in range(2):  # steps of two-means
            direction = sample.transpose(0, 2, 1) @ np.sign(sample @ direction)
        places = (points[cells] @ direction)[..., 0].argpartition(cells.shape[1] // 2, 1)
        cells = generator.permuted(np.take_along_axis(cells, places, 1).reshape(2 * len(cells), -1), axis=1)
    return generator.choice(cells, count, replace=False)


class Projection:
    """Onto the leading principal axes of a sample, ``n x e``. A k-d tree splits best along those.

    :param for_scan: Only centre the points.
    :ivar slack: How far the search may err: a neighbour is at most ``1 + slack`` times as far as the true one. It is
        zero up to three effective dimensions, and then grows, since an exact search would visit nearly every row.
    """

    slack: float | None = None

    def __init__(self, sample: np.ndarray, for_scan: bool = False) -> None:
        self.center = sample.mean(0)
        if for_scan:
            return
        _, values, axes = np.linalg.svd(sample - self.center, full_matrices=False)
        self.axes = axes[: max(min(np.count_nonzero(values > 1e-6 * values[0]), MAX_DIMS), 1)].T
        shares = (values / values[0]) ** 2 if values[0] else np.ones(1)
        self.slack = max(math.sqrt(shares.sum() ** 2 / (shares**2).sum() / 3) - 1, 0.0)

    def __call__(self, points: Any) -> Any:
        """Of an array or a tensor."""
        same: Any = torch.tensor if isinstance(points, torch.Tensor) else np.asarray
        return points - same(self.center) if self.slack is None else (points - same(self.center)) @ same(self.axes)


class WithinGroups:
    """Points on their leading axes, and one more along which the groups lie far apart, in random order.

    The nearest rows are then those of the same group, as far as it has any.

    :param points: Those of all rows, ``n x e``, with their ``codes``, ``n x c``.
    """

    def __init__(
        self, points: np.ndarray, codes: np.ndarray, generator: np.random.Generator | np.random.RandomState
    ) -> None:
        self.projection, self.known = Projection(points[:PROJECTED_ROWS]), np.unique(_as_keys(codes))
        self.slack, size = self.projection.slack, np.linalg.norm(np.ptp(points, axis=0)) or 1.0
        self.places = GROUP_DISTANCE * size * generator.permutation(len(self.known))

    def __call__(self, points: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """A new group takes the place of another, whose rows do no harm."""
        groups = self.known.searchsorted(_as_keys(codes)).clip(max=len(self.known) - 1)
        return np.column_stack([self.projection(points), self.places[groups]])

    def traced(self, points: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        known = torch.tensor(self.known.view(np.float64).reshape(len(self.known), -1))
        groups = (codes.unsqueeze(-2) == known).all(-1).long().argmax(-1, keepdim=True)
        return torch.cat([self.projection(points), torch.tensor(self.places)[groups]], 1)


def _as_keys(codes: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(codes + 0.0).view(f"V{codes.shape[1] * codes.itemsize}").ravel()


def without_repeats(positions: np.ndarray) -> np.ndarray:
    """With -1 in the place of each position that came earlier in its row."""
    order = positions.argsort(1, kind="stable")
    is_repeat = np.zeros(positions.shape, dtype=bool)
    np.put_along_axis(is_repeat, order[:, 1:], np.diff(np.take_along_axis(positions, order, 1)) == 0, 1)
    return np.where(is_repeat, -1, positions)


class NeighborSearch:
    """k-d trees over the first rows of ``points``, ``n x e``, which are in random order.

    The first ``m`` rows are therefore a random sample. That gives both the earlier rows that Vecchia's approximation
    needs, and the coarser scales that reach across gaps. All trees together take :math:`O(n \\log n)` time to build.

    :param slack: See :class:`Projection`. With None there are no trees: each query is compared with all rows.

    >>> search = NeighborSearch(np.array([[0.0], [5.0], [1.0], [4.5]]))
    >>> search.neighbors(search.points[[1, 3]], 2, before=np.array([1, 3]))
    array([[ 0, -1],
           [ 1,  2]])
    """

    def __init__(self, points: np.ndarray, slack: float | None = 0.0) -> None:
        self.points, self.slack = points, slack
        self._trees: dict[int, KDTree] = {}
        self._found: dict[tuple[int, int], np.ndarray] = {}

    def neighbors(self, queries: np.ndarray, count: int, before: np.ndarray | None = None) -> np.ndarray:
        """For each query, its ``count`` nearest rows, then its ``sqrt(count)`` nearest at each coarser scale.

        :param before: For each query, the position before which its rows must lie.
        :return: Positions, with -1 in the place of a repeat and where there are too few rows.
        """
        (count, size), *coarser = self._scales(count)
        found = self.nearest(queries, count, size) if before is None else self._earlier(queries, count, before)
        positions = np.concatenate([found, *(self.nearest(queries, *scale) for scale in coarser)], 1)
        if before is not None:
            positions[positions >= before[:, None]] = -1
        return without_repeats(positions)

    def _scales(self, count: int) -> list[tuple[int, int]]:
        """For each scale, the number of neighbours and that of the rows."""
        scales = [(count := min(count, len(self.points)), len(self.points))]
        while scales[-1][1] // COARSENING >= count:
            scales.append((math.isqrt(count), scales[-1][1] // COARSENING))
        return scales

    def traced_neighbors(self, queries: torch.Tensor, count: int) -> torch.Tensor:
        """:meth:`neighbors` for a graph, which compares each query with all rows. Repeats stay."""
        points = torch.tensor(self.points)
        distances = (self._squares if self.slack is None else (points * points).sum(1)) - 2 * queries @ points.mT
        return torch.cat([distances[:, :size].topk(own, largest=False).indices for own, size in self._scales(count)], 1)

    def earlier_neighbors(self, positions: np.ndarray, count: int) -> np.ndarray:
        """The :meth:`neighbors` of some of the rows among those before them. The first ``MAX_KEPT`` are remembered."""
        keys = [(position, count) for position in positions.tolist()]
        new = np.array([key[0] for key in keys if key not in self._found], dtype=np.int64)
        rows = self.neighbors(self.points[new], count, new) if len(new) else ()
        found = {(position, count): row for position, row in zip(new.tolist(), rows, strict=True)}
        if len(self._found) < MAX_KEPT:
            self._found |= found
        return np.stack([found[key] if key in found else self._found[key] for key in keys])

    @functools.cached_property
    def _squares(self) -> torch.Tensor:
        """The rows' squared norms. They rise a little with the position, so that rounding does not decide a tie."""
        squares = torch.from_numpy(self.points).square().sum(1)
        return squares + torch.linspace(0, 1e-8, len(squares), dtype=squares.dtype, device="cpu") * squares.median()

    def _scan(self, queries: np.ndarray, count: int, size: int) -> np.ndarray:
        points, found = torch.from_numpy(self.points[:size]), []
        for chunk in torch.from_numpy(queries).split(max(SCAN_ENTRIES // size, 1)):
            distances = (-2 * chunk @ points.mT).add_(self._squares[:size]).numpy()
            near = distances.argpartition(count - 1, 1)[:, :count]
            found.append(np.take_along_axis(near, np.take_along_axis(distances, near, 1).argsort(1), 1))
        return np.concatenate(found)

    def nearest(self, queries: np.ndarray, count: int, size: int) -> np.ndarray:
        """For each query its ``count`` nearest among the first ``size`` rows, by rising distance."""
        if self.slack is None:
            return self._scan(queries, count, size)
        if size not in self._trees:
            self._trees[size] = KDTree(self.points[:size], leafsize=16, balanced_tree=False)
        return self._trees[size].query(queries, count, eps=self.slack)[1].reshape(len(queries), count)

    def _earlier(self, queries: np.ndarray, count: int, before: np.ndarray) -> np.ndarray:
        """From the smallest tree that holds all earlier rows. Two thirds of its rows, or more, are earlier ones."""
        num_candidates, sizes = math.ceil(GROWTH * count) + math.isqrt(count), [len(self.points)]
        while sizes[0] > num_candidates:
            sizes.insert(0, int(sizes[0] / GROWTH))
        levels, positions = np.searchsorted(sizes, before), np.full((len(queries), count), -1)
        for level in np.unique(levels):
            rows = np.flatnonzero(levels == level)
            candidates = self.nearest(queries[rows], min(num_candidates, sizes[level]), sizes[level])
            first = (candidates >= before[rows, None]).argsort(1, kind="stable")[:, :count]
            positions[rows, : first.shape[1]] = np.take_along_axis(candidates, first, 1)
        return positions
