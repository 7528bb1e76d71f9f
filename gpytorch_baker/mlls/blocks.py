"""Random blocks of near rows, which follow the kernel as it is learned."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.seeds import new_seed
from ..linalg.neighbors import NeighborSearch, Projection, WithinGroups, random_cells, suits_scan

MIN_STEPS_AHEAD, MAX_STEPS_AHEAD = 20, 200  # blocks are found at once for half as many steps as have been taken
MIN_HALVINGS, SPANNED_HALVINGS = 0.5, 8  # see `_halvings`
CHUNK_ROWS = 2048

Embed = Callable[[Tensor], tuple[Tensor, list[Tensor]]]


class RandomBlocks:
    """A block holds first its outer rows, and then its inner ones in random order.

    The inner rows are a cell of a random partition, and the outer ones are the rows nearest to its centre. So every row
    is scored equally often. (The rows nearest to a random one would not do: those leave out the rows on the fringe.)
    Some blocks are taken from a random share of the rows, so that they span longer distances.

    Old blocks are valid too, only less tight. So the search, which makes the host wait for the device, gets rarer.

    :param size: The rows in a block, of which ``num_inner`` are inner ones.
    """

    def __init__(self, num_rows: int, count: int, size: int, num_inner: int) -> None:
        self.num_rows, self.count, self.size, self.num_inner = num_rows, count, size, num_inner
        self.steps = 0
        self.ready: list[Tensor] = []

    def take(self, embed: Embed, device: torch.device) -> Tensor:
        """The rows of one step, ``count x size``.

        :param embed: Maps ``m`` row numbers to points ``m x e``, whose distances say which rows are near, and to
            their codes in each grouping. The blocks take turns: near among all rows, and near within each grouping.
        """
        if not self.ready:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            total = self.count * min(max(self.steps // 2, MIN_STEPS_AHEAD), MAX_STEPS_AHEAD)
            rows = self._draw(embed, total, np.random.default_rng([new_seed(), rank]))
            self.ready = list(torch.from_numpy(rows).to(device, torch.long).split(self.count))
        self.steps += 1
        return self.ready.pop()

    def _draw(self, embed: Embed, total: int, generator: np.random.Generator) -> np.ndarray:
        if self.num_inner == self.size:  # nothing is conditioned on, so any rows will do
            return np.stack([generator.choice(self.num_rows, self.size, replace=False) for _ in range(total)])
        order = generator.permutation(self.num_rows)
        chunks = map(embed, torch.from_numpy(order).split(CHUNK_ROWS))
        first = next(chunks)
        projection = Projection(_array(first[0]), suits_scan(self.num_rows, first[0].size(1)))
        each = ((projection(_array(rows)), *map(_array, codes)) for rows, codes in itertools.chain([first], chunks))
        points, *groupings = map(np.concatenate, zip(*each, strict=True))
        blocks = [self._near(NeighborSearch(points, projection.slack), -(-total // (1 + len(groupings))), generator)]
        for codes in groupings:
            view = WithinGroups(points, codes, generator)
            blocks.append(self._near(NeighborSearch(view(points, codes), view.slack), len(blocks[0]), generator))
        return order[np.stack(blocks, 1).reshape(-1, self.size)[:total]]

    def _near(self, search: NeighborSearch, total: int, generator: np.random.Generator) -> np.ndarray:
        points, blocks = search.points, np.empty((total, self.size), dtype=np.int64)
        halvings = _halvings(self.num_rows / self.size, total, generator)
        for times in np.unique(halvings).tolist():
            places, size = np.flatnonzero(halvings == times), len(points) >> times
            inner = random_cells(points[:size], len(places), self.num_inner, generator)
            near = search.nearest(points[inner].mean(1), self.size, size)
            ranks = (near[:, :, None] == inner[:, None]).any(2).argsort(1, kind="stable")
            blocks[places] = np.concatenate([np.take_along_axis(near, ranks[:, : -self.num_inner], 1), inner], 1)
        return blocks


def _array(values: Tensor) -> np.ndarray:
    return values.double().numpy(force=True)


def _halvings(ratio: float, count: int, generator: np.random.Generator) -> np.ndarray:
    """For ``count`` blocks, how often the rows are thinned by half first. They are ``ratio`` times as many as a block.

    The more rows there are, the further some blocks must reach. Tiny blocks alone leave a field free to fold the
    inputs, since any draw of it is nearly constant within each.
    """
    depth = math.log2(ratio)
    mean = max((depth - SPANNED_HALVINGS) / 2, MIN_HALVINGS)
    return (generator.geometric(1 / (1 + mean), count) - 1).clip(max=int(depth))
