"""Random blocks of near rows, which follow the kernel as it is learned."""

import itertools
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.seeds import new_seed
from ..linalg.neighbors import NeighborSearch, Projection, suits_scan

STEPS_AHEAD = 20  # blocks are found for this many steps at once, and only then does the host wait for the device
GROWTH = 1.5  # of the number of steps between two searches
CHUNK_ROWS = 2048


class RandomBlocks:
    """Each block holds the rows nearest to a random one: first the outer rows, then the inner ones in random order.

    An old search gives a valid approximation too, only a coarser one. So it is renewed ever less often.

    :param size: The rows in a block, of which ``num_inner`` are inner ones.
    """

    def __init__(self, num_rows: int, count: int, size: int, num_inner: int) -> None:
        self.num_rows, self.count, self.size, self.num_inner = num_rows, count, size, num_inner
        self.steps = self.next_search = 0
        self.ready: list[Tensor] = []

    def take(self, embed: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
        """The rows of one step, ``count x size``.

        :param embed: Maps ``m`` row numbers to points ``m x e``, whose distances say which rows are near.
        """
        if not self.ready:
            rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            self.ready = list(self._draw(embed, np.random.default_rng([new_seed(), rank])).to(device))
        self.steps += 1
        return self.ready.pop()

    def _draw(self, embed: Callable[[Tensor], Tensor], generator: np.random.Generator) -> Tensor:
        total = STEPS_AHEAD * self.count
        if self.num_inner == self.size:  # nothing is conditioned on, so any rows will do
            rows = np.stack([generator.choice(self.num_rows, self.size, replace=False) for _ in range(total)])
        else:
            if self.steps >= self.next_search:
                self._search(embed, generator)
            inner, outer = np.split(self.search.blocks(total, self.size, generator), [self.num_inner], 1)
            rows = self.order[np.concatenate([outer, generator.permuted(inner, axis=1)], 1)]
        return torch.from_numpy(rows).long().view(STEPS_AHEAD, self.count, self.size)

    def _search(self, embed: Callable[[Tensor], Tensor], generator: np.random.Generator) -> None:
        vars(self).pop("search", None)  # before the next takes as much memory again
        self.order, self.next_search = generator.permutation(self.num_rows), int(GROWTH * self.steps)
        chunks = (embed(rows).double().numpy(force=True) for rows in torch.from_numpy(self.order).split(CHUNK_ROWS))
        first = next(chunks)
        projection = Projection(first, suits_scan(self.num_rows, first.shape[1]))
        points = np.concatenate([projection(chunk) for chunk in itertools.chain([first], chunks)])
        self.search = NeighborSearch(points, projection.slack)
