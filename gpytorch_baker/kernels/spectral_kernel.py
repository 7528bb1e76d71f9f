from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import check_count
from .._utils.parameters import location_and_spread, set_constrained
from ..bridge import Bridge
from ..copulas import Copula
from ..linalg.lines import find_lines, regression_pair
from .bridged_kernel import BridgedKernel, take_kernel_keywords

MAX_LINES = 8
LINE_WIDTH = 0.25  # radians per standard deviation of the inputs: a small part of the periodogram's resolution
FIRST_LINE_SCALE = 0.1  # of a line's posterior, in units of its prior's


class SpectralKernel(BridgedKernel):
    r"""A kernel made of :math:`M` weighted pairs of frequencies, all from one bridge.

    A pair's prior is the classic kernel's spectrum, with scale ``1 / lengthscale``. But where
    :func:`~gpytorch_baker.initialize_from_data` finds a season, the first pairs become *lines*: one for the trend and
    one for each peak, with a narrow prior around it that does not move with the lengthscale. Only ``posterior="full"``
    has lines and learns the pairs' ``amplitudes``.
    """

    line_frequencies: Tensor
    line_widths: Tensor
    _bridge_class = Bridge

    def __init__(self, num_dims: int, num_pairs: int, **options: Any) -> None:
        super().__init__(num_dims, **take_kernel_keywords(options))
        self.num_pairs = check_count("num_pairs", num_pairs)
        shape = (self.num_pairs, self.num_dims)
        self.bridge = self._bridge_class(shape, batch_shape=self.batch_shape, **options)
        self.register_buffer("line_frequencies", torch.zeros(*self.batch_shape, *shape))
        self.register_buffer("line_widths", torch.zeros(*self.batch_shape, *shape))
        raw_amplitudes = torch.zeros(*self.batch_shape, self.num_pairs)
        if self.bridge.posterior == "full":
            self.raw_amplitudes = nn.Parameter(raw_amplitudes)
        else:
            self.register_buffer("raw_amplitudes", raw_amplitudes)

    @property
    def is_stationary(self) -> bool:
        return self.bridge.stationary

    @property
    def amplitudes(self) -> Tensor:
        """Each pair's share of the variance, ``batch_shape x M``. They sum to 1."""
        return self.raw_amplitudes.softmax(-1)

    @property
    def copula(self) -> Copula:
        r"""The learned copulas, one per pair and input column: batch shape ``batch_shape x M x num_dims``.

        With a ``prior_correlation`` they couple :math:`\omega` to :math:`\epsilon`, and leave that correlation out.
        """
        return self.bridge.copula

    def sample_frequencies(self, num_samples: int) -> tuple[Tensor, Tensor]:
        r"""Samples of :math:`\omega` and :math:`\omega'`, in radians per unit of the inputs.

        Each has shape ``num_samples x batch_shape x M x num_dims``. The current draw stays.
        """
        with torch.no_grad():
            location, scale = self._prior()
            pairs = location + scale * self.bridge.sample(check_count("num_samples", num_samples))
        return pairs[..., 0, :, :], pairs[..., -1, :, :]

    def _prior(self) -> tuple[Tensor, Tensor]:
        """The location and the scale of the frequencies' prior: shaped to broadcast with a draw."""
        widths, radial = self.line_widths.unsqueeze(-3), self.bridge.radial
        broad = self.lengthscale.reciprocal().unsqueeze(-3)
        narrow = widths if radial is None else widths / radial  # a line is Normal, whatever the spectrum
        return self.line_frequencies.unsqueeze(-3), torch.where(widths > 0, narrow, broad)

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        super().initialize_from_inputs(x, y)
        if self.bridge.posterior != "full":
            return
        self.line_frequencies, self.line_widths = torch.zeros_like(self.line_widths), torch.zeros_like(self.line_widths)
        set_constrained(self, "amplitudes", torch.zeros(()))
        pair = regression_pair(x, y)
        lines = None if pair is None else find_lines(*pair, min(MAX_LINES, max(self.num_pairs - 1, 2)))
        if pair is None or lines is None:
            return
        frequencies, shares = (part[-self.num_pairs :] for part in lines)  # a single pair takes the peak
        count, spread = len(shares), location_and_spread(pair[0])[1]
        self.line_frequencies[..., :count, :] = frequencies
        self.line_widths[..., :count, :] = LINE_WIDTH / spread
        self.bridge.concentrate(count, FIRST_LINE_SCALE)
        rest = (1 - shares.sum()).clamp_min(1e-3) / max(self.num_pairs - count, 1)
        set_constrained(
            self, "amplitudes", torch.cat([shares.clamp_min(1e-3), rest.expand(self.num_pairs - count)]).log()
        )
