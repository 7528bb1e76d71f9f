import math

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.distributions.utils import lazy_property

from ._numerics import normal_cdf, normal_rule
from .copula import Copula, as_parameter, in_float64


class GaussianCopula(Copula):
    r"""The copula of two Normal variables with correlation :math:`\rho \in (-1, 1)`.

    .. math:: C(u, v) = \Phi_\rho(\Phi^{-1}(u), \Phi^{-1}(v)), \qquad I(c) = -\log(1 - \rho^2) / 2

    Its raw parameter is the slope :math:`\rho / \sqrt{1 - \rho^2}`, which stays exact where :math:`\rho` rounds to 1.

    :param rho: The correlation. Its shape is the batch shape.

    >>> GaussianCopula(0.5).kendall_tau()
    tensor(0.3333)
    """

    arg_constraints = {"rho": constraints.interval(-1.0, 1.0)}

    def __init__(self, rho: Tensor | float, validate_args: bool | None = None) -> None:
        rule = "rho must lie strictly between -1 and 1 (to tie two frequencies, use stationary=True)"
        rho = vars(self)["rho"] = as_parameter(rho, lambda x: x.abs() < 1, rule, validate_args)
        exact = rho.double()  # near the ends, the slope's derivative would magnify the rounding in a float32 gradient
        self._slope = exact / ((1 - exact) * (1 + exact)).sqrt()
        super().__init__(rho, validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "GaussianCopula":
        limit = math.sqrt(torch.finfo(raw.dtype).max) / 2  # the square of the slope must not overflow
        copula = cls.__new__(cls)
        copula._slope = raw.clamp(-limit, limit)
        Copula.__init__(copula, copula._slope, validate_args=False)
        return copula

    def to_raw(self) -> Tensor:
        return self._slope.to(self._like.dtype)

    @lazy_property
    def rho(self) -> Tensor:
        """The correlation. Training never reads it, so :meth:`from_raw` does not compute it."""
        limit = 1 - torch.finfo(self._slope.dtype).eps / 2
        return (self._slope * (1 + self._slope.square()).rsqrt()).clamp(-limit, limit)

    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        dtype = torch.promote_types(first.dtype, self._like.dtype)
        first = first.to(torch.promote_types(dtype, self._slope.dtype))
        return ((self._slope * first + noise) * (1 + self._slope.square()).rsqrt()).to(dtype)

    def _noise(self, first: Tensor, second: Tensor) -> Tensor:
        """The inverse of :meth:`couple`."""
        return second * (1 + self._slope.square()).sqrt() - self._slope * first

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        return self.mutual_information() + 0.5 * (second.square() - self._noise(first, second).square())

    @in_float64
    def conditional_cdf(self, value: Tensor) -> Tensor:
        return normal_cdf(self._noise(*map(torch.special.ndtri, self._unbind(value))))

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        # Plackett's identity: the derivative of the CDF in rho is the density. Integrate it over the angle asin(rho),
        # from rho = 0, where C = u v. Where C may be far below u v, start from rho = -1 instead, where it is zero.
        u, v = self._unbind(value)
        x, y = torch.special.ndtri(u), torch.special.ndtri(v)
        is_small = (self._slope < 0) & (x + y < -1)
        start = is_small.double() * (-math.pi / 2)
        width = self._slope.atan() - start
        nodes, weights = normal_rule(1 / 16, 7, u.device)
        angle = start + width * normal_cdf(nodes).view(-1, *[1] * u.dim())
        density = torch.exp(-0.5 * (((x - y * angle.sin()) / angle.cos()).square() + y.square())) / (2 * math.pi)
        return (u * v).masked_fill(is_small, 0.0) + width * torch.tensordot(weights, density, 1)

    def mutual_information(self) -> Tensor:
        return 0.5 * self._slope.square().log1p().to(self._like.dtype)

    def kendall_tau(self) -> Tensor:
        return (self._slope.atan() * (2 / math.pi)).to(self._like.dtype)
