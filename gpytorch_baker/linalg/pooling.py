"""Noisy observations at equal inputs, as one observation at each distinct input."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.rows import distinct_indices


class Pools(NamedTuple):
    """The groups of equal inputs among ``n`` rows.

    :param rows: One row of each group.
    :param group: The group of each row, ``n``.

    >>> pools = Pools.of(torch.tensor([[1.0], [1.0], [0.0]]))
    >>> pools.pooled(torch.tensor([0.0, 4.0, 5.0]), torch.tensor([3.0, 1.0, 1.0]))
    (tensor([5., 1.]), tensor([1., 4.]))
    """

    rows: Tensor
    group: Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Pools | None":
        """None if the rows of ``x`` all differ."""
        if len(x[:, 0].unique()) == len(x):  # which is quicker to find out
            return None
        group = torch.from_numpy(distinct_indices(x.numpy(force=True)))
        rows = group.new_empty(int(group.max()) + 1)
        rows.scatter_reduce_(0, group, torch.arange(len(x), device="cpu"), "amin", include_self=False)
        return None if len(rows) == len(x) else cls(rows.to(x.device), group.to(x.device))

    def sums(self, values: Tensor) -> Tensor:
        """Over each group, along the last dimension."""
        return values.new_zeros(*values.shape[:-1], len(self.rows)).index_add_(-1, self.group, values)

    def pooled(self, y: Tensor, precision: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's weighted mean of ``y``, ``... x n``, and the sum of its weights."""
        total = self.sums(precision)
        return self.sums(precision * y) / total, total
