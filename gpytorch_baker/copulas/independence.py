import torch
from torch import Tensor

from .copula import Copula, in_float64


class IndependenceCopula(Copula):
    """:math:`C(u, v) = u v`. It has no parameter; :meth:`expand` gives it a batch shape.

    >>> IndependenceCopula().cdf(torch.tensor([0.5, 0.4]))
    tensor(0.2000)
    """

    def __init__(self, validate_args: bool | None = None) -> None:
        super().__init__(torch.zeros(()), validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "IndependenceCopula":
        """Only the shape, dtype and device of ``raw`` matter."""
        return cls(validate_args=False)._map(lambda x: x.to(raw)).expand(raw.shape)

    def to_raw(self) -> Tensor:
        return torch.zeros_like(self._like)

    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        return noise.expand(torch.broadcast_shapes(first.shape, noise.shape, self.batch_shape))

    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.zeros_like(self.couple(first, second))

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        u, v = self._unbind(value)
        return u * v

    def mutual_information(self) -> Tensor:
        return torch.zeros_like(self._like)

    def kendall_tau(self) -> Tensor:
        return torch.zeros_like(self._like)
