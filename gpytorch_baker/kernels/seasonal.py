"""The spectral kernel of one season."""

import math

import torch
from torch import Tensor, nn

from .._utils.parameters import location_and_spread, set_constrained
from ..linalg.seasons import Season
from .baker_kernel import BaKerKernel
from .spectral_kernel import LINE_WIDTH

FIRST_SCALE = 0.1  # of a frequency's posterior, in units of its prior's


class SeasonalKernel(BaKerKernel):
    r"""A ``BaKerKernel`` on time, with a line at each harmonic of a season, whose amplitude may grow or fade.

    .. math:: k(t, t') = s(t) \, s(t') \sum_h a_h \cos \omega_h (t - t'), \qquad s(t) \propto \log(1 + e^{1 + b t})

    The :math:`\omega_h` are random, so the phase is less sure the further it is carried. Time is in standard units.

    >>> import numpy as np
    >>> kernel = SeasonalKernel(Season(0.5, np.array([2.0, 4.0]), np.array([0.9, 0.1])), column=0)
    >>> kernel.initialize_from_inputs(torch.randn(50, 1), None)
    >>> kernel.amplitudes.detach()
    tensor([0.9000, 0.1000])
    """

    def __init__(self, season: Season, column: int) -> None:
        super().__init__(1, num_pairs=len(season.frequencies), stationary=True, active_dims=[column])
        self.season = season
        self.register_parameter("growth", nn.Parameter(torch.zeros(())))

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        super().initialize_from_inputs(x, None)
        self.line_frequencies[:, 0] = 2 * math.pi * torch.from_numpy(self.season.frequencies)
        self.line_widths[:] = LINE_WIDTH / location_and_spread(x)[1]
        self.bridge.concentrate(self.num_pairs, FIRST_SCALE)
        variances = torch.from_numpy(self.season.variances)
        set_constrained(self, "amplitudes", variances.clamp_min(1e-4 * variances.max() + 1e-30).log())

    def _size(self, x: Tensor) -> Tensor:
        softplus = torch.logaddexp(1 + self.growth * x, x.new_zeros(()))  # onnxruntime's own lacks float64
        return softplus / math.log1p(math.e)

    def _features(self, x: Tensor) -> Tensor:
        return super()._features(x) * self._size(x)

    def _variances(self, x: Tensor) -> Tensor:
        return self._size(x).square().squeeze(-1)
