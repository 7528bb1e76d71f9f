"""Element-wise functions that keep their values and gradients where the textbook forms lose them. All need float64."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

TINY = torch.finfo(torch.float64).tiny


def inside_unit_interval(u: Tensor) -> Tensor:
    """Move 0 and 1 to their nearest neighbours, where logarithms and quantiles are finite."""
    info = torch.finfo(u.dtype)
    return u.clamp(info.tiny, 1 - info.eps / 2)


def normal_cdf(score: Tensor) -> Tensor:
    """Phi, with full relative accuracy in the lower tail, where ``torch.special.ndtr`` rounds to zero."""
    return 0.5 * torch.erfc(score * -math.sqrt(0.5))


def to_exponential(score: Tensor) -> Tensor:
    """-log Phi(score), which is accurate in both tails and never zero."""
    return torch.special.log_ndtr(score).neg().clamp(min=TINY)


def from_exponential(x: Tensor) -> Tensor:
    """The inverse of :func:`to_exponential`."""
    return from_tails(torch.exp(-x), -torch.expm1(-x))


def from_tails(lower: Tensor, upper: Tensor) -> Tensor:
    """The normal score with probability ``lower`` below it and ``upper`` above it, read from the smaller one."""
    is_low = lower < upper
    return sign_of(is_low) * torch.special.ndtri(torch.where(is_low, lower, upper).clamp(min=TINY))


def sign_of(is_positive: Tensor) -> Tensor:
    """1 or -1. Unlike ``x.abs()``, ``sign_of(x >= 0) * x`` has a gradient at zero."""
    return is_positive.double().mul_(2).sub_(1)


def _over_x(function: Callable[[Tensor], Tensor], x: Tensor, linear: float, quadratic: float) -> Tensor:
    is_small = x.abs() < 1e-5
    small, large = torch.where(is_small, x, 0.0), torch.where(is_small, 1.0, x)
    return torch.where(is_small, 1 + small * (linear + quadratic * small), function(large) / large)


def exprel(x: Tensor) -> Tensor:
    """(exp(x) - 1) / x, continued through zero."""
    return _over_x(torch.expm1, x, 1 / 2, 1 / 6)


def logrel(x: Tensor) -> Tensor:
    """log(1 + x) / x, continued through zero."""
    return _over_x(torch.log1p, x, -1 / 2, 1 / 3)


def scaled_softplus(theta: Tensor, x: Tensor) -> Tensor:
    """log(1 + theta exp(x)) / theta, continued through theta = 0. Where x is above 100, theta must be above 1e-20."""
    capped = x.clamp(max=100.0)
    y = capped.exp()
    return y * logrel(theta * y) + (x - capped) / torch.where(x > 100, theta, math.inf)


def normal_rule(step: float, limit: float, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Nodes and weights of the trapezoid rule for a mean over a standard Normal variable.

    Phi of the nodes is a rule for [0, 1] that crowds towards both ends, so it copes with singularities there.
    """
    nodes = torch.arange(-limit, limit + step / 2, step, dtype=torch.float64, device=device)
    return nodes, torch.softmax(-0.5 * nodes.square(), 0)


class Table:
    """A smooth function on ``[low, high]``, stored as a cubic spline and constant outside. A call costs one look-up.

    ``function`` is called once, at the centres of ``size`` equal cells, so it need not be defined at the ends.
    """

    def __init__(self, function: Callable[[np.ndarray], np.ndarray], low: float, high: float, size: int = 2048) -> None:
        self.low, self.high, self.step = low, high, (high - low) / size
        knots = np.arange(size)
        self.coefficients = CubicSpline(knots, function(low + self.step * (knots + 0.5))).c
        self._on_device: dict[torch.device, Tensor] = {}

    def _rows(self, device: torch.device) -> Tensor:
        if device not in self._on_device:
            with torch.inference_mode(False):
                self._on_device[device] = torch.from_numpy(self.coefficients).to(device)
        return self._on_device[device]

    def __call__(self, x: Tensor) -> Tensor:
        position = (x.clamp(self.low, self.high) - (self.low + self.step / 2)) / self.step
        index = position.detach().long().clamp(0, self.coefficients.shape[1] - 1)
        a, b, c, d = (row.take(index) for row in self._rows(x.device))
        t = position - index
        return d.addcmul(t, c.addcmul(t, b.addcmul(t, a)))
