import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ._numerics import Table, from_tails, normal_cdf, normal_rule
from .copula import Copula, as_parameter, in_float64

_POLE = 1.01  # the table's axis is log((_POLE + theta) / (1 - theta)): fine at both ends, and finite at -1


class AliMikhailHaqCopula(Copula):
    r"""The copula of Ali, Mikhail and Haq, for :math:`\theta \in [-1, 1)`. It covers weak dependence only.

    .. math:: C(u, v) = \frac{u v}{1 - \theta (1 - u) (1 - v)}, \qquad
        \tau = 1 - \frac{2 (\theta + (1 - \theta)^2 \log(1 - \theta))}{3 \theta^2}

    So :math:`\tau` lies between -0.182 and 1/3. The raw parameter is :math:`\operatorname{artanh} \theta`.

    :param theta: The dependence; 0 is independence. Its shape is the batch shape.

    >>> AliMikhailHaqCopula(-1.0).kendall_tau()
    tensor(-0.1817)
    """

    arg_constraints = {"theta": constraints.half_open_interval(-1.0, 1.0)}

    def __init__(self, theta: Tensor | float, validate_args: bool | None = None) -> None:
        rule = "Ali-Mikhail-Haq's theta must lie in [-1, 1)"
        self.theta = as_parameter(theta, lambda x: (x >= -1) & (x < 1), rule, validate_args)
        super().__init__(self.theta, validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "AliMikhailHaqCopula":
        return cls(raw.tanh().clamp(max=1 - torch.finfo(raw.dtype).eps / 2), validate_args=False)

    def to_raw(self) -> Tensor:
        return self.theta.clamp(min=torch.finfo(self.theta.dtype).eps / 2 - 1).atanh()

    # The formulas below are arranged as sums of non-negative terms, with a bar for one minus a variable. The usual
    # ones cancel at (1, 1) for theta = -1, where the density vanishes, and at (0, 0) as theta nears 1.

    @in_float64
    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        # The odds r = v / (1 - v) solve w_bar r^2 + b r - w p^2 = 0.
        u, u_bar, w, w_bar = normal_cdf(first), normal_cdf(-first), normal_cdf(noise), normal_cdf(-noise)
        gap = 1 - self.theta
        p, q = gap * u_bar + u, gap * u_bar + (1 + self.theta) * u
        b = w_bar * gap - w * q
        root = (w_bar * gap.square() + w * q.square()).sqrt()
        lower = torch.where(b > 0, 2 * w * p.square(), root - b)
        upper = torch.where(b > 0, root + b, 2 * w_bar)
        total = lower + upper
        return from_tails(lower / total, upper / total)

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        u, u_bar, v, v_bar = normal_cdf(first), normal_cdf(-first), normal_cdf(second), normal_cdf(-second)
        gap = 1 - self.theta
        numerator = gap * (gap * u_bar * v_bar + u * v_bar + u_bar * v) + (1 + self.theta) * u * v
        return numerator.log() - 3 * (u + u_bar * (v + gap * v_bar)).log()

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        u, v = self._unbind(value)
        return u * v / (u + (1 - u) * (v + (1 - self.theta) * (1 - v)))

    @in_float64
    def mutual_information(self) -> Tensor:
        return self.theta.square() * _table()(torch.log((_POLE + self.theta) / (1 - self.theta)))

    @in_float64
    def kendall_tau(self) -> Tensor:
        is_small = self.theta.abs() < 0.05
        series = sum(self.theta**k * (4 / (3 * k * (k + 1) * (k + 2))) for k in range(1, 10))
        theta = self.theta.masked_fill(is_small, 0.5)
        closed = 1 - 2 * (theta + (1 - theta).square() * torch.log1p(-theta)) / (3 * theta.square())
        return torch.where(is_small, series, closed)


@functools.cache
def _table() -> Table:
    """I / theta^2. As for any Archimedean copula, I is a single integral over the level w = C(u, v)."""

    def factor(position: np.ndarray) -> np.ndarray:
        nodes, weights = normal_rule(1 / 8, 9, torch.device("cpu"))
        w, w_bar = normal_cdf(nodes).numpy(), normal_cdf(-nodes).numpy()
        gap = (1 + _POLE) / (1 + np.exp(position[:, None]))
        p, q = gap * w_bar + w, gap * w_bar + (2 - gap) * w
        level_density = np.log1p(gap * w_bar / w) * q / gap
        integrand = level_density * np.log(w * p * q) - 2 * np.log(w * p)
        return integrand @ weights.numpy() / (1 - gap[:, 0]) ** 2

    return Table(factor, math.log((_POLE - 1) / 2) - 1e-9, 38.0)  # -1 lies just inside, so it keeps its gradient
