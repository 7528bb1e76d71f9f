import torch
from torch import Tensor

from .._utils.checks import check_count
from .module import RandomModule


class DrawnVariances(RandomModule):
    """Stored draws of some variances, which a model averages over and does not fit.

    :ivar table: The draws, ``num_draws x count``.
    :ivar current: The one in use, ``count``.

    >>> variances = DrawnVariances(3, num_draws=2)
    >>> variances.table[1] = 4.0
    >>> variances.redraw(0, index=1)
    >>> variances.current
    tensor([4., 4., 4.])
    """

    table: Tensor
    current: Tensor
    _counters = ("position",)

    def __init__(self, count: int, num_draws: int) -> None:
        super().__init__()
        self.position = 0
        self.register_buffer("table", torch.ones(check_count("num_draws", num_draws), count))
        self.register_buffer("current", torch.ones(count))

    @property
    def max_draws(self) -> int:
        return len(self.table)

    def redraw(self, seed: int, index: int | None = None) -> None:
        self.position = (self.position + 1 if index is None else index) % len(self.table)
        self.current = self.table[self.position].clone()
