from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor, nn

from .._utils.checks import check_count
from .._utils.parameters import fit_to, location_and_spread, set_constrained
from .._utils.precision import full_precision
from ..bridge import Bridge
from ..linalg.kernel_matrices import call_kernel
from .bridged_kernel import BridgedKernel, take_kernel_keywords
from .feature_kernel import fourier_features, is_same_input

DISPLACEMENT_UNIT = 0.2  # in standard deviations of the inputs; it sets how far one step of Adam moves them
FIRST_LENGTHSCALE = 0.7  # of the warp, in standard deviations of the inputs times the root of their dimension


class WarpedBaKerKernel(BridgedKernel):
    r"""Any kernel, on inputs that a BaKer mapping moves: its lengthscale can then differ from place to place.

    .. math:: k(x, y) = k_\text{base}(u(x), u(y)), \qquad u(x) = x + \Phi(x) A

    :math:`\Phi` is the mapping of :class:`BaKerKernel`, and :math:`A` is learned. :math:`A` starts at zero, so the
    kernel starts as its base, and moves away only where the gain in likelihood exceeds the KL of the frequencies. This
    kernel's own ``lengthscale`` is that of the warp.

    :param base_kernel: A kernel on ``num_dims`` columns.
    :param num_dims: The number of (active) input columns.
    :param num_pairs: The number of frequency pairs in the warp.
    :param options: As for :class:`BaKerKernel`.

    >>> from gpytorch.kernels import MaternKernel
    >>> kernel, x = WarpedBaKerKernel(MaternKernel(), 2), torch.randn(5, 2)
    >>> torch.allclose(kernel(x).to_dense(), kernel.base_kernel(x).to_dense())
    True
    """

    spread: Tensor
    uses_call_kernel = True

    def __init__(
        self, base_kernel: Kernel, num_dims: int, *, num_pairs: int = 8, initial_scale: float = 0.01, **options: Any
    ) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"base_kernel must be a GPyTorch kernel, but got {type(base_kernel).__name__}.")
        super().__init__(num_dims, **take_kernel_keywords(options))
        self.num_pairs = check_count("num_pairs", num_pairs)
        batch_shape = self.batch_shape
        shape = (self.num_pairs, self.num_dims)
        self.bridge = Bridge(shape, batch_shape=batch_shape, initial_scale=initial_scale, **options)
        self.raw_displacement = nn.Parameter(torch.zeros(*batch_shape, 2 * self.num_pairs, self.num_dims))
        self.register_buffer("spread", torch.ones(*batch_shape, 1, self.num_dims))
        self.base_kernel = base_kernel

    @property
    def displacement(self) -> Tensor:
        """:math:`A`, in the units of the inputs: ``batch_shape x 2M x num_dims``."""
        return self.raw_displacement * self.spread * DISPLACEMENT_UNIT

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        super().initialize_from_inputs(x, None)
        self.spread = fit_to(location_and_spread(x)[1], self.spread).clone()
        set_constrained(self, "lengthscale", FIRST_LENGTHSCALE * self.spread * self.num_dims**0.5)
        self.raw_displacement.data.zero_()

    def warp(self, x: Tensor) -> Tensor:
        """:math:`u(x)` under the current draw, for the active columns: ``... x n x num_dims``."""
        return self._warp(self._active(x))

    def _warp(self, x: Tensor) -> Tensor:
        centered = self._centered(x)
        x = x if x.size(-1) == self.num_dims else self._active(x)
        with full_precision():
            frequencies = self.bridge(self.lengthscale.reciprocal().unsqueeze(-3))
            return x + fourier_features(centered, frequencies, self.num_pairs**-0.5) @ self.displacement

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        first = self._warp(x1)
        second = first if is_same_input(x1, x2) else self._warp(x2)
        with full_precision():
            return call_kernel(self.base_kernel, first, second, diag, **params)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(x1, x2)
