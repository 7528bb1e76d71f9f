"""A kernel on columns that are each stretched and squeezed, without a change of their order."""

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from .._utils.parameters import location_and_spread
from .._utils.rounding import MIN_RESOLUTION
from .wrapper_kernel import Decomposition, WrapperKernel

NUM_PIECES = 8
PRIOR_STDDEV = 1.0  # of the logarithm of a piece's slope
QUANTILE_SHARE = 0.5  # how far the first map lies on the way from the identity to the quantile transform


class MonotoneInputKernel(WrapperKernel):
    r""":math:`k_\text{base}(u(x), u(y))`, where each :math:`u_i(x_i)` is increasing, and linear between quantiles.

    The slopes are learned. Their prior is centred halfway between the identity and the quantile transform, so a skewed
    column starts less skewed. The sample keeps its standard deviation, which leaves the scale to the base kernel.

    :param sample: Inputs ``n x d``.

    >>> from gpytorch.kernels import RBFKernel
    >>> x = torch.linspace(-1, 1, 50).unsqueeze(-1) ** 3
    >>> bool((MonotoneInputKernel(RBFKernel(), x).map(x).diff(dim=0) > 0).all())
    True
    """

    starts: Tensor
    lower: Tensor
    upper: Tensor
    first_slopes: Tensor
    covariance: Tensor

    def __init__(self, base_kernel: Kernel, sample: Tensor) -> None:
        super().__init__()
        self.base_kernel = base_kernel
        levels = torch.linspace(0, 1, NUM_PIECES + 1, dtype=sample.dtype)
        knots = sample.quantile(levels, 0, interpolation="nearest").mT
        widths = knots.diff()
        relative = (widths / location_and_spread(sample)[1].mT).clamp_min(MIN_RESOLUTION)  # or rounding is magnified
        slopes = relative**-QUANTILE_SHARE
        self.register_buffer("starts", knots[:, :-1].clone())
        self.register_buffer("lower", torch.zeros_like(widths).where(self.starts > knots[:, :1], -torch.inf))
        self.register_buffer("upper", widths.where(knots[:, 1:] < knots[:, -1:], torch.inf))
        self.register_buffer("first_slopes", slopes.where(widths > 0, 0))
        pieces = self._pieces(sample).transpose(0, 1)
        pieces = pieces - pieces.mean(1, keepdim=True)
        self.register_buffer("covariance", pieces.mT @ pieces / len(sample))
        self.register_parameter("raw_slopes", nn.Parameter(torch.zeros_like(widths)))
        self.register_prior("slopes_prior", NormalPrior(0.0, PRIOR_STDDEV), _log_slopes)

    def _pieces(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(-1) - self.starts).maximum(self.lower).minimum(self.upper)

    def map(self, x: Tensor) -> Tensor:
        """:math:`u(x)`: ``... x n x d``."""
        slopes = self.first_slopes * self.raw_slopes.exp()
        variances = (slopes.unsqueeze(-1) * self.covariance * slopes.unsqueeze(-2)).sum((-1, -2))
        ratios = self.covariance.sum((-1, -2)).clamp_min(1e-30) / variances.clamp_min(1e-30)
        return (self._pieces(x) * slopes).sum(-1) * ratios.sqrt()

    def decompose(self, x: Tensor) -> Decomposition:
        return Decomposition(self.map(x))


def _log_slopes(kernel: Kernel) -> Tensor:
    return kernel.raw_slopes
