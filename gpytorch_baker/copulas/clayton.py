import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from ._numerics import exprel, from_exponential, inside_unit_interval, logrel, scaled_softplus, to_exponential
from .copula import Copula, as_parameter, in_float64


class ClaytonCopula(Copula):
    r"""Clayton's copula, for :math:`\theta \in (-1, \infty)`. A positive :math:`\theta` ties the lower tails together.

    .. math:: C(u, v) = \max(u^{-\theta} + v^{-\theta} - 1, 0)^{-1 / \theta}, \qquad
        I(c) = \log(1 + \theta) - \frac{\theta}{1 + \theta}

    For a negative :math:`\theta` there is no mass where :math:`C = 0`, and :meth:`log_prob` is ``-inf`` there.
    The raw parameter is :math:`\sinh \log(1 + \theta)`.

    :param theta: The dependence; 0 is independence. Its shape is the batch shape.

    >>> ClaytonCopula(2.0).kendall_tau()
    tensor(0.5000)
    >>> ClaytonCopula(-0.5).log_prob(torch.tensor([0.1, 0.1]))
    tensor(-inf)
    """

    arg_constraints = {"theta": constraints.greater_than(-1.0)}

    def __init__(self, theta: Tensor | float, validate_args: bool | None = None) -> None:
        self.theta = as_parameter(theta, lambda x: x > -1, "Clayton's theta must lie in (-1, inf)", validate_args)
        super().__init__(self.theta, validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "ClaytonCopula":
        info = torch.finfo(raw.dtype)  # beyond these limits theta would round to -1, or a square would overflow
        return cls(raw.clamp(-0.5 / info.eps, math.sqrt(info.max) / 2).asinh().expm1(), validate_args=False)

    @in_float64
    def to_raw(self) -> Tensor:
        return self.theta.log1p().sinh()

    def has_fixed_support(self) -> bool:
        return not (self.theta < 0).any()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # Below theta = -1/2 the mass piles up on the edge of the support. Round towards the inside of it.
        value = super().rsample(sample_shape)
        nudge = max(torch.finfo(value.dtype).eps, 1e-13)
        return inside_unit_interval(torch.where(self.theta.unsqueeze(-1) < 0, value * (1 + nudge), value))

    @in_float64
    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        # With x = -log u and k = -log Phi(noise) / (1 + theta):  v^-theta = 1 + exp(theta x) expm1(theta k).
        theta = self.theta
        theta_x, k = theta * to_exponential(first), to_exponential(noise) / (1 + theta)
        theta_k = theta * k
        # For a negative theta that sum can cancel. It also equals this one, whose terms are then both positive.
        power = (theta_x + theta_k).clamp(max=0).exp() - theta_x.clamp(max=0).expm1()
        cancels = power < 0.5
        usual = scaled_softplus(theta.where(~cancels, 1.0), theta_x + (k * exprel(theta_k)).log())
        return from_exponential(torch.where(cancels, power.log() / theta.where(cancels, 1.0), usual))

    def _terms(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For x = -log u and y = -log v: the smaller, the larger, -log C less the larger, and where C is zero."""
        low, high = torch.where(x < y, x, y), torch.where(x < y, y, x)
        ratio = low * exprel(-self.theta * low) * torch.exp(self.theta * (low - high))
        outside = self.theta * ratio <= -1
        ratio = ratio.masked_fill(outside, 0.0)
        return low, high, ratio * logrel(self.theta * ratio), outside

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        low, high, excess, outside = self._terms(to_exponential(first), to_exponential(second))
        log_prob = self.theta.log1p() + low + self.theta * (low - high) - (1 + 2 * self.theta) * excess
        return log_prob.masked_fill(outside, -math.inf)

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        u, v = self._unbind(value)
        _, high, excess, outside = self._terms(-u.log(), -v.log())
        return torch.exp(-high - excess).masked_fill(outside, 0.0)

    @in_float64
    def mutual_information(self) -> Tensor:
        return self.theta.log1p() - self.theta / (1 + self.theta)

    @in_float64
    def kendall_tau(self) -> Tensor:
        return self.theta / (2 + self.theta)
