"""Kernels on time: the spectral kernel of one season, and the growth of another kernel."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._utils.parameters import location_and_spread, set_constrained
from ..linalg.seasons import Season
from .baker_kernel import BaKerKernel
from .spectral_kernel import FIRST_LINE_SCALE, LINE_WIDTH
from .wrapper_kernel import Decomposition, WrapperKernel


class SeasonalKernel(BaKerKernel):
    r"""A ``BaKerKernel`` on time, with a line at each harmonic of a season.

    .. math:: k(t, t') = \sum_h a_h \cos \omega_h (t - t')

    The :math:`\omega_h` are random, so the phase grows uncertain with the forecast horizon.

    >>> import numpy as np
    >>> kernel = SeasonalKernel(Season(0.5, np.array([2.0, 4.0]), np.array([0.9, 0.1])), column=0)
    >>> kernel.initialize_from_inputs(torch.randn(50, 1), None)
    >>> kernel.amplitudes.detach()
    tensor([0.9000, 0.1000])
    """

    def __init__(self, season: Season, column: int) -> None:
        super().__init__(1, num_pairs=len(season.frequencies), stationary=True, active_dims=[column])
        self.season = season

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        super().initialize_from_inputs(x, None)
        self.line_frequencies[:, 0] = 2 * math.pi * x.new_tensor(self.season.frequencies)
        self.line_widths[:] = LINE_WIDTH / location_and_spread(x)[1]
        self.bridge.concentrate(self.num_pairs, FIRST_LINE_SCALE)
        variances = torch.from_numpy(self.season.variances).to(x.device)
        set_constrained(self, "amplitudes", variances.clamp_min(1e-4 * variances.max() + 1e-30).log())


class GrowingKernel(WrapperKernel):
    r"""Any kernel, with an amplitude that grows or fades with time. Far ahead it grows no faster than linearly.

    .. math:: k(x, x') = s(t) \, (k_\text{base}(x, x') + c) \, s(t'), \qquad s(t) \propto \log(1 + e^{1 + b t})

    :param column: That of the time :math:`t`, which is measured from ``center`` in units of ``unit``.
    :param level_variance: :math:`c`. It makes :math:`s` itself a trend.

    >>> from gpytorch.kernels import RBFKernel
    >>> GrowingKernel(RBFKernel(), 0).initialize(growth=1.0)(torch.tensor([[0.0], [1.0]]), diag=True).detach()
    tensor([1.0000, 2.6230])
    """

    center, unit = 0.0, 1.0

    def __init__(
        self, base_kernel: Kernel, column: int, level_variance: float = 0.0, center: float = 0.0, unit: float = 1.0
    ) -> None:
        super().__init__()
        self.center, self.unit = center, unit
        self.base_kernel, self.column, self.level_variance = base_kernel, column, level_variance
        self.register_parameter("growth", nn.Parameter(torch.zeros(())))

    def decompose(self, x: Tensor) -> Decomposition:
        t = (x[..., self.column, None] - self.center) / self.unit
        softplus = torch.logaddexp(1 + self.growth * t, x.new_zeros(()))  # ONNX's own lacks float64
        return Decomposition(x, (softplus / math.log1p(math.e)).log(), self.level_variance)
