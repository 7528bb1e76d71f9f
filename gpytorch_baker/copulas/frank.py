import functools

import numpy as np
import torch
from scipy import integrate, special
from torch import Tensor
from torch.distributions import constraints

from ._numerics import TINY, Table, exprel, normal_cdf, scaled_softplus, sign_of
from .copula import Copula, as_parameter, in_float64

_SCALE = 6.0  # near independence, theta / 6 acts as a Gaussian copula's slope does


class FrankCopula(Copula):
    r"""Frank's copula, for any real :math:`\theta`. It is symmetric and leaves the tails independent.

    .. math:: C(u, v) = -\frac{1}{\theta} \log\left(1 + \frac{(e^{-\theta u} - 1)(e^{-\theta v} - 1)}{e^{-\theta} - 1}
        \right), \qquad I(c) = \log \frac{\theta}{1 - e^{-\theta}} - 2 (1 - D(\theta))

    Here :math:`D(\theta) = \theta^{-1} \int_0^\theta t / (e^t - 1)\, dt` is Debye's function. The raw parameter is
    :math:`\theta / 6`, so that near independence a step changes the dependence as much as in the Gaussian family.

    :param theta: The dependence; 0 is independence. Its shape is the batch shape.

    >>> FrankCopula(torch.tensor([-5.0, 0.0, 5.0])).mutual_information()
    tensor([0.2580, 0.0000, 0.2580])
    """

    arg_constraints = {"theta": constraints.real}

    def __init__(self, theta: Tensor | float, validate_args: bool | None = None) -> None:
        self.theta = as_parameter(theta, torch.isfinite, "Frank's theta must be finite", validate_args)
        super().__init__(self.theta, validate_args)

    @classmethod
    def from_raw(cls, raw: Tensor) -> "FrankCopula":
        limit = torch.finfo(raw.dtype).max / (2 * _SCALE)
        return cls(_SCALE * raw.clamp(-limit, limit), validate_args=False)

    def to_raw(self) -> Tensor:
        return self.theta / _SCALE

    @in_float64
    def couple(self, first: Tensor, noise: Tensor) -> Tensor:
        # Negating theta mirrors u, and mirroring u and w mirrors v. So it is enough to solve for a >= 0 and v <= 1/2.
        sign = sign_of(self.theta >= 0)
        a, first = sign * self.theta, sign * first
        with torch.no_grad():
            mirror = sign_of(normal_cdf(noise).logit() < a * (0.5 - normal_cdf(first)))
        noise = mirror * noise
        u, w, w_bar = normal_cdf(mirror * first), normal_cdf(noise), normal_cdf(-noise)
        ratio = w * exprel(-a) / (w * torch.exp(a * (u - 1)) + w_bar)
        v = scaled_softplus(a, a * u + ratio.clamp(min=TINY).log())
        return mirror * torch.special.ndtri(v)

    @in_float64
    def log_prob_scores(self, first: Tensor, second: Tensor) -> Tensor:
        sign = sign_of(self.theta >= 0)
        a, u, v = sign * self.theta, normal_cdf(sign * first), normal_cdf(second)
        return exprel(-a).log() - 2 * _log_denominator(a, u, v, normal_cdf(-second))

    @in_float64
    def cdf(self, value: Tensor) -> Tensor:
        u, v = self._unbind(value)
        a = sign_of(self.theta >= 0) * self.theta
        positive = a * (u + v) / 2 - _log_denominator(a, u, v, 1 - v)
        negative = a * (u + v - 1) - exprel(-a).log()
        return scaled_softplus(a, _log_mass(a, u) + _log_mass(a, v) + torch.where(self.theta >= 0, positive, negative))

    @in_float64
    def mutual_information(self) -> Tensor:
        size = self.theta.abs()
        return 0.5 * (self.theta * _tables()[0](size / (size + _SCALE))).square().log1p()

    @in_float64
    def kendall_tau(self) -> Tensor:
        squashed = self.theta / (self.theta.abs() + _SCALE)
        return squashed * _tables()[1](squashed.abs())


def _log_mass(a: Tensor, u: Tensor) -> Tensor:
    """The log of the integral of exp(-a t) from 0 to u."""
    return u.clamp(min=TINY).log() + exprel(-a * u).log()


def _log_denominator(a: Tensor, u: Tensor, v: Tensor, v_bar: Tensor) -> Tensor:
    """log d, where the density for theta = a >= 0 is exprel(-a) / d^2, from a sum of two positive terms."""
    half_gap = a * (u - v) / 2
    return torch.logaddexp(_log_mass(a, v) - half_gap, _log_mass(a, v_bar) + half_gap)


@functools.cache
def _tables() -> tuple[Table, Table]:
    """sqrt(exp(2 I) - 1) / theta and tau / t, which are smooth and positive in t = theta / (theta + 6) on [0, 1]."""

    def one_minus_debye(theta: np.ndarray) -> np.ndarray:
        end = np.minimum(theta, 40)[:, None]  # t / (e^t - 1) has no mass beyond 40
        head, _ = integrate.fixed_quad(lambda s: end * (1 - 1 / special.exprel(end * s)), 0, 1, n=64)
        return (head + (theta - end[:, 0])) / theta

    def slope(t: np.ndarray) -> np.ndarray:
        theta = _SCALE * t / (1 - t)
        return np.sqrt(np.expm1(-2 * np.log(special.exprel(-theta)) - 4 * one_minus_debye(theta))) / theta

    def tau(t: np.ndarray) -> np.ndarray:
        theta = _SCALE * t / (1 - t)
        return (1 - 4 * one_minus_debye(theta) / theta) / t

    return Table(slope, 0, 1, size=256), Table(tau, 0, 1, size=256)
