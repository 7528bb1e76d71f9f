"""The terms of a structural time-series model. Each kernel takes one column, the time."""

import math
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.calendar import DAY, month_and_day
from .._utils.checks import check_columns, check_count, check_option, check_positive
from .._utils.seeds import generator_for
from ..draws import RandomModule
from .feature_kernel import ExplicitKernel

GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples cover the unit interval evenly, however many are taken
LAST_DAYS = 3
NUM_PHASES = 1024


def _lags(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool) -> tuple[Tensor, Tensor]:
    """Two times, which broadcast to the kernel's shape."""
    check_columns(x1, 1, type(kernel).__name__)
    return x1.double(), (x2 if diag else x2.mT).double()


class IncrementKernel(Kernel):
    r"""A process that is 0 at its ``origin``, and whose change over a time :math:`r` has the variance :math:`g(r)`.

    .. math:: k(t, t') = \big(g(|t - t_0|) + g(|t' - t_0|) - g(|t - t'|)\big) / 2

    Add a constant kernel for its value at the origin.
    """

    def __init__(self, origin: float = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.origin = origin

    def scaled(self, t: Tensor) -> Tensor:
        """The time since the origin, in the units that the next two methods take."""
        raise NotImplementedError

    def variogram(self, r: Tensor) -> Tensor:
        """:math:`g`."""
        raise NotImplementedError

    def spectral_density(self, frequency: Tensor) -> Tensor:
        r""":math:`S` in :math:`g(r) = \int_0^\infty 2 (1 - \cos \omega r) \, S(\omega) \, d\omega`."""
        raise NotImplementedError

    def stationary_inputs(self, t: Tensor) -> Tensor:
        return self.scaled(t)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first, second = map(self.scaled, _lags(self, x1, x2, diag))
        own, theirs, between = (self.variogram(r.abs()) for r in (first, second, first - second))
        matrix = ((own + theirs - between) / 2).to(x1.dtype)
        return matrix.squeeze(-1) if diag else matrix


class RandomWalkKernel(IncrementKernel):
    r"""A level that wanders. It never returns to a mean, and its variance grows by 1 in each ``unit`` of time.

    .. math:: k(t, t') = \min(|t - t_0|, |t' - t_0|) / u \quad \text{on the same side of } t_0, \text{ and else } 0

    >>> RandomWalkKernel()(torch.tensor([[2.0], [5.0]])).to_dense()
    tensor([[2., 2.],
            [2., 5.]])
    """

    def __init__(self, origin: float = 0.0, unit: float = 1.0, **options: Any) -> None:
        super().__init__(origin, **options)
        self.unit = check_positive("unit", unit)

    def scaled(self, t: Tensor) -> Tensor:
        return (t - self.origin) / self.unit

    def variogram(self, r: Tensor) -> Tensor:
        return r

    def spectral_density(self, frequency: Tensor) -> Tensor:
        return 1 / (math.pi * frequency.square())


class DampedSlopeKernel(IncrementKernel):
    r"""A trend whose slope fades over one ``lengthscale``: the integral of an Ornstein-Uhlenbeck process.

    .. math:: g(r) = 2 \, (r / \ell - 1 + e^{-r / \ell})

    The slope has the deviation :math:`1 / \ell`. So a forecast goes on straight at first, and then levels off.

    >>> kernel = DampedSlopeKernel().initialize(lengthscale=1.0)
    >>> kernel(torch.tensor([[101.0]]), diag=True).round().item()
    200.0
    """

    has_lengthscale = True

    def scaled(self, t: Tensor) -> Tensor:
        return (t - self.origin) / self.lengthscale

    def variogram(self, r: Tensor) -> Tensor:
        return 2 * (r + (-r).expm1())

    def spectral_density(self, frequency: Tensor) -> Tensor:
        return 2 / (math.pi * frequency.square() * (1 + frequency.square()))


class LogTrendKernel(ExplicitKernel):
    r"""A trend that slows, as steady growth does on a logarithmic scale. Before the ``origin`` it is flat.

    .. math:: k(t, t') = \log(1 + (t - t_0) / u) \, \log(1 + (t' - t_0) / u)

    >>> LogTrendKernel()(torch.tensor([[-1.0], [math.e - 1]]), diag=True)
    tensor([0., 1.])
    """

    def __init__(self, origin: float = 0.0, unit: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.origin, self.unit = origin, check_positive("unit", unit)

    def features(self, t: Tensor) -> Tensor:
        return (1 + (t - self.origin).clamp_min(0) / self.unit).log()


class JumpKernel(ExplicitKernel, RandomModule):
    r"""A level that jumps at some times :math:`s_j`, each time by a standard Normal amount.

    .. math:: k(t, t') = \sum_j [t > s_j] \, [t' > s_j]

    After the time ``end`` it may jump once more. When it does is a draw, with an exponential wait.

    :param max_jumps: How many times :meth:`set_jumps` can take.

    >>> kernel = JumpKernel().set_jumps([1.0, 3.0], rate=0.0)
    >>> kernel(torch.tensor([[0.0], [2.0], [4.0]]), diag=True)
    tensor([0., 1., 2.])
    """

    times: Tensor
    rate: Tensor

    def __init__(self, end: float = 0.0, max_jumps: int = 4, **options: Any) -> None:
        super().__init__(**options)
        self.end = end
        self.register_buffer("times", torch.full((check_count("max_jumps", max_jumps) + 1,), math.inf))
        self.register_buffer("rate", torch.zeros(()))

    def set_jumps(self, times: Any, rate: float) -> "JumpKernel":
        """:param rate: The expected number of jumps in a unit of time after ``end``."""
        if len(times) >= len(self.times):
            raise ValueError(f"There is room for {len(self.times) - 1} jumps, but got {len(times)}. Raise max_jumps.")
        self.times = self.times.new_tensor([*times, *[math.inf] * (len(self.times) - len(times))])
        self.rate = self.rate.new_tensor(rate)
        return self

    def redraw(self, seed: int, index: int | None = None) -> None:
        share = torch.rand((), generator=generator_for(seed)).item() if index is None else (index + 1) * GOLDEN_RATIO
        wait = -math.log1p(-(share % 1)) / self.rate
        self.times = torch.cat([self.times[:-1], self.end + wait.nan_to_num(math.inf, math.inf).view(1)])

    def features(self, t: Tensor) -> Tensor:
        return (t > self.times).to(t.dtype)


class CycleKernel(Kernel):
    r"""A season of any shape, with no mean: a Matern 1/2 kernel on a circle.

    .. math:: k(t, t') = \frac{e^{-|\sin(\pi (t - t') / p)| / \ell} - c}{1 - c}

    :math:`c` is the mean of the exponential over a period. With a ``smoothness`` :math:`\ell` of 2, harmonic :math:`h`
    has a variance of about :math:`1 / h^2`. The lower it is, the sharper the peaks can be.

    >>> CycleKernel(7.0)(torch.tensor([[0.0]]), torch.tensor([[14.0]])).to_dense()
    tensor([[1.]])
    """

    def __init__(self, period: float, smoothness: float = 2.0, **options: Any) -> None:
        super().__init__(**options)
        self.period, self.smoothness = check_positive("period", period), check_positive("smoothness", smoothness)
        angles = math.pi * (torch.arange(NUM_PHASES, dtype=torch.float64, device="cpu") + 0.5) / NUM_PHASES
        self.offset = (-angles.sin() / smoothness).exp().mean().item()

    def stationary_inputs(self, t: Tensor) -> Tensor:
        angles = t * t.new_tensor(2 * math.pi / self.period)
        return torch.cat([angles.cos(), angles.sin()], -1)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first, second = (t * t.new_tensor(math.pi / self.period) for t in _lags(self, x1, x2, diag))
        chords = (first.sin() * second.cos() - first.cos() * second.sin()).abs()
        matrix = (((chords / -self.smoothness).exp() - self.offset) / (1 - self.offset)).to(x1.dtype)
        return matrix.squeeze(-1) if diag else matrix


class CalendarKernel(ExplicitKernel):
    r"""An effect for each day of the month, or for each date of the year: 1 where two times share it.

    The days of a month count from its start, and its last three also from its end.

    :param within: ``"month"`` or ``"year"``.
    :param origin: The time 0, in seconds since 1970; ``unit`` is the seconds in a unit of time.

    >>> days = torch.tensor([[0.0], [30.0], [31.0]])  # 1 January 1970, 31 January and 1 February
    >>> CalendarKernel("month", unit=86_400)(days[:1], days).to_dense()
    tensor([[1., 0., 1.]])
    """

    def __init__(self, within: str, origin: float = 0.0, unit: float = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.within, self.origin, self.unit = check_option("within", within, ("month", "year")), origin, unit

    def stationary_inputs(self, t: Tensor) -> Tensor:
        return torch.zeros_like(t)

    def features(self, t: Tensor) -> Tensor:
        origin, unit = torch.tensor([self.origin, self.unit], dtype=torch.float64, device=t.device)
        month, day = month_and_day(seconds := origin + unit * t.detach().double())
        if self.within == "year":
            return (31 * (month - 12 * (month / 12).floor()) + day == torch.arange(372, device=t.device)).to(t.dtype)
        later = month_and_day(seconds + DAY * torch.arange(1, LAST_DAYS + 1, device=t.device))[1]
        return torch.cat([day == torch.arange(31, device=t.device), later == 0], -1).to(t.dtype)
