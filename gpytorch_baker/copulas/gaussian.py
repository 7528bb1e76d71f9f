import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from .copula import Copula, inside_unit_interval

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(128)


class GaussianCopula(Copula):
    r"""The copula of two Normal variables with correlation :math:`\rho \in (-1, 1)`.

    .. math:: C(u, v) = \Phi_\rho(\Phi^{-1}(u), \Phi^{-1}(v)), \qquad I(c) = -\log(1 - \rho^2) / 2

    Its raw parameter is the slope :math:`\rho / \sqrt{1 - \rho^2}`, which stays exact where :math:`\rho` rounds to 1.

    >>> GaussianCopula(0.5).kendall_tau()
    tensor(0.3333)
    """

    arg_constraints = {"rho": constraints.interval(-1.0, 1.0)}

    def __init__(self, rho: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rho,) = torch.distributions.utils.broadcast_all(rho)
        super().__init__(self.rho, validate_args)
        if self._validate_args and (self.rho.abs() == 1).any():
            raise ValueError("rho must lie strictly between -1 and 1. To tie two frequencies, use stationary=True.")
        self._slope = self.rho / ((1 - self.rho) * (1 + self.rho)).sqrt()

    @classmethod
    def from_raw(cls, raw: Tensor) -> "GaussianCopula":
        copula = cls(raw * (1 + raw.square()).rsqrt(), validate_args=False)
        copula._slope = raw
        return copula

    def to_raw(self) -> Tensor:
        return self._slope

    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        return (self._slope * first + noise) * (1 + self._slope.square()).rsqrt()

    def _normal_scores(self, value: Tensor) -> tuple[Tensor, ...]:
        if self._validate_args:
            self._validate_sample(value)
        return torch.special.ndtri(inside_unit_interval(value).double()).unbind(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        x, y = self._normal_scores(value)
        slope = self._slope.double()
        noise = y * (1 + slope.square()).sqrt() - slope * x
        return (0.5 * (slope.square().log1p() + y.square() - noise.square())).to(value.dtype)

    def cdf(self, value: Tensor) -> Tensor:
        # Plackett's identity: the derivative of the CDF in rho is the density. Integrate it over the angle asin(rho).
        x, y = (score.unsqueeze(-1) for score in self._normal_scores(value))
        end = self._slope.double().atan()
        angle = end.unsqueeze(-1) * (x.new_tensor(_NODES) + 1) / 2
        density = torch.exp(-0.5 * (((x - y * angle.sin()) / angle.cos()).square() + y.square()))
        return (value.double().prod(-1) + end * (density @ x.new_tensor(_WEIGHTS)) / (4 * math.pi)).to(value.dtype)

    def mutual_information(self) -> Tensor:
        return 0.5 * self._slope.square().log1p()

    def kendall_tau(self) -> Tensor:
        return self._slope.atan() * (2 / math.pi)
