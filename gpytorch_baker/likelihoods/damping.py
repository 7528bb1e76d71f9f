from typing import NamedTuple

import torch
from torch import Tensor

from ..linalg.moments import Moments


class Damping(NamedTuple):
    r"""Leaves a logarithm :math:`f` as it is up to a ``bound`` :math:`c`, and beyond it gives :math:`c + s (f - c)`.

    The mean of :math:`e^f` comes from the far tail of :math:`f`, where no data support a Normal. So where :math:`f` is
    uncertain, it would be absurd. With :math:`s = (1 + \mathrm{Var} f)^{-1/2}`, a well-known :math:`f` is left alone,
    and the tail never has a deviation above 1.
    """

    bound: Tensor
    slope: Tensor

    @classmethod
    def of(cls, logs: Moments, bound: Tensor) -> "Damping":
        """:param bound: Where the mean of :math:`f` over its draws is larger, that takes its place."""
        center, variance = logs.pooled()
        return cls(torch.maximum(bound, center), 1 / (1 + variance).sqrt())

    def __call__(self, f: Tensor) -> Tensor:
        return torch.minimum(f, self.bound + self.slope * (f - self.bound))

    def inverse(self, damped: Tensor) -> Tensor:
        return torch.maximum(damped, self.bound + (damped - self.bound) / self.slope)

    def moments(self, logs: Moments) -> tuple[Tensor, Tensor]:
        """The mean and the mean square of the exponential of the result, for a Normal :math:`f`."""
        stddev, gap = (logs.variance + 1e-30).sqrt(), logs.mean - self.bound

        def of_side(power: int, slope: Tensor | float, sign: int) -> Tensor:
            rate = power * slope
            share = torch.special.log_ndtr(sign * (gap / stddev + rate * stddev))
            return (power * self.bound + rate * (gap + rate * logs.variance / 2) + share).exp()

        return tuple(of_side(power, 1.0, -1) + of_side(power, self.slope, 1) for power in (1, 2))  # type: ignore[return-value]
