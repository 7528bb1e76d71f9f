import functools
import math

import numpy as np
import torch
from scipy import integrate, special
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from ._numerics import Table, from_exponential, to_exponential
from .copula import Copula, as_parameter, in_float64

_SHIFT = 3.0
_NEWTON_STEPS = 6  # enough for float64 at scores up to 8 in size, whatever theta is
_LOG_RANGE = 36.0  # of theta - 1 in the table; float64 has no smaller gap above 1


class GumbelCopula(Copula):
    r"""Gumbel's copula, for :math:`\theta \in [1, \infty)`. It ties the upper tails together.

    .. math:: C(u, v) = \exp\left(-\left((-\log u)^\theta + (-\log v)^\theta\right)^{1 / \theta}\right), \qquad
        I(c) = \gamma + \log \delta + \frac{e^\delta E_1(\delta) - \delta}{\theta}

    Here :math:`\delta = \theta - 1`, :math:`\gamma` is Euler's constant and :math:`E_1` the exponential integral.
    Independence is an end of the range, so :math:`\theta = 1 + \mathrm{softplus}(\text{raw} - 3)` starts next to it,
    at :math:`\theta = 1.049`, where the gradient is not yet flat.

    :param theta: The dependence; 1 is independence. Its shape is the batch shape.

    >>> GumbelCopula(2.0).mutual_information()
    tensor(0.3754)
    """

    arg_constraints = {"theta": constraints.greater_than_eq(1.0)}

    def __init__(self, theta: Tensor | float, validate_args: bool | None = None) -> None:
        self.theta = as_parameter(theta, lambda x: x >= 1, "Gumbel's theta must lie in [1, inf)", validate_args)
        super().__init__(self.theta, validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "GumbelCopula":
        return cls(1 + softplus(raw - _SHIFT, threshold=40), validate_args=False)

    def to_raw(self) -> Tensor:
        delta = (self.theta - 1).clamp(min=torch.finfo(self.theta.dtype).eps)
        return _SHIFT + delta + torch.log(-torch.expm1(-delta))

    @in_float64
    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        # With x = -log u and -log C = x exp(t), the conditional is exp(-x expm1(t) - delta t). The exponent is convex
        # in t, so Newton's method descends to the root from an upper bound. The last step carries the gradient.
        x, target, delta = to_exponential(first), to_exponential(noise), self.theta - 1

        def newton(t: Tensor) -> Tensor:
            growth = x * t.expm1()
            return t - (growth + delta * t - target) / (growth + x + delta).detach()

        with torch.no_grad():
            t = torch.minimum(torch.log1p(target / x), target / (x + delta))
            for _ in range(_NEWTON_STEPS):
                t = newton(t)
        t = newton(t)
        return from_exponential(x * torch.exp(t + torch.log(-torch.expm1(-self.theta * t)) / self.theta))

    def _log_norm(self, log_x: Tensor, log_y: Tensor) -> Tensor:
        """log(-log C), for x = -log u and y = -log v."""
        high = torch.maximum(log_x, log_y).detach()
        return high + torch.logaddexp(self.theta * (log_x - high), self.theta * (log_y - high)) / self.theta

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        x, y, delta = to_exponential(first), to_exponential(second), self.theta - 1
        log_ratio = x.log() - y.log()
        norm = self._log_norm(x.log(), y.log()).exp()
        log_shares = -2 * torch.logaddexp(self.theta * log_ratio / 2, -self.theta * log_ratio / 2)
        return x + y - norm + delta / self.theta * log_shares + torch.log1p(delta / norm)

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        u, v = self._unbind(value)
        return torch.exp(-self._log_norm(u.log().neg().log(), v.log().neg().log()).exp())

    @in_float64
    def mutual_information(self) -> Tensor:
        delta = self.theta - 1
        return 0.5 * torch.log1p(delta.square() * _table()(delta.clamp(min=math.exp(-_LOG_RANGE)).log()))

    @in_float64
    def kendall_tau(self) -> Tensor:
        return (self.theta - 1) / self.theta


@functools.cache
def _table() -> Table:
    """(exp(2 I) - 1) / delta^2 against log delta. The closed form cancels near 0, so this integrates its derivative."""

    def derivative(log_delta: np.ndarray) -> np.ndarray:
        delta = np.exp(log_delta)
        capped = np.minimum(delta, 700)  # beyond, exp(delta) E1(delta) is the start of its continued fraction
        scaled = np.where(delta < 700, np.exp(capped) * special.exp1(capped), 1 / (delta + 1 - 1 / (delta + 3)))
        return (delta / (1 + delta)) ** 2 * (1 + scaled)

    def factor(log_delta: np.ndarray) -> np.ndarray:
        end = log_delta[:, None]
        width = np.maximum(end, 0) + 18
        information, _ = integrate.fixed_quad(lambda s: width * derivative(end - width * s), 0, 1, n=128)
        return np.expm1(2 * information) * np.exp(-2 * log_delta)

    return Table(factor, -_LOG_RANGE, _LOG_RANGE)
