import torch
from torch import Tensor

from .copula import Copula


class IndependenceCopula(Copula):
    """:math:`C(u, v) = u v`. It has no parameter.

    >>> IndependenceCopula().cdf(torch.tensor([0.5, 0.4]))
    tensor(0.2000)
    """

    arg_constraints = {}

    def __init__(self, validate_args: bool | None = None) -> None:
        super().__init__(torch.zeros(()), validate_args)

    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        return noise

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros_like(self.cdf(value))

    def cdf(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return value.prod(-1)

    def mutual_information(self) -> Tensor:
        return torch.zeros_like(self._like)

    def kendall_tau(self) -> Tensor:
        return torch.zeros_like(self._like)
