from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._utils.parameters import fit_to, location_and_spread
from .._utils.upgrades import Upgradable
from ..bridge import Bridge, bridges
from ..nn.field import Field
from .field_kernel import FieldKernel
from .wrapper_kernel import Decomposition

DISPLACEMENT_UNIT = 0.2  # in standard deviations of the inputs; it sets how far one step of Adam moves them


class WarpedBaKerKernel(Upgradable, FieldKernel):
    r"""Any kernel, on inputs that a field moves: its lengthscale can then differ from place to place.

    .. math:: k(x, y) = k_\text{base}(u(x), u(y)), \qquad u(x) = x + \Phi(x) A

    :math:`\Phi A` is a :class:`~gpytorch_baker.nn.BaKerField` whose :math:`A` is a plain parameter. It starts at zero,
    so the kernel starts as its base, and moves away only where the gain in likelihood exceeds the KL of the
    frequencies. This kernel's own ``lengthscale`` is that of the warp.

    :param base_kernel: A kernel on ``num_dims`` columns.
    :param num_dims: The number of (active) input columns.
    :param num_pairs: The number of frequency pairs in the warp.
    :param field: One with ``num_dims`` outputs, in the place of the kernel's own. A unit of it is a fifth of a
        column's standard deviation.
    :param options: As for :class:`BaKerKernel`.

    >>> from gpytorch.kernels import MaternKernel
    >>> kernel, x = WarpedBaKerKernel(MaternKernel(), 2), torch.randn(5, 2)
    >>> torch.allclose(kernel(x).to_dense(), kernel.base_kernel(x).to_dense())
    True
    """

    spread: Tensor

    def __init__(
        self,
        base_kernel: Kernel,
        num_dims: int,
        *,
        num_pairs: int = 8,
        initial_scale: float = 0.01,
        field: Field | None = None,
        **options: Any,
    ) -> None:
        if field is None:
            options = {"num_pairs": num_pairs, "initial_scale": initial_scale, "random_weights": False} | options
        super().__init__(base_kernel, num_dims, num_dims, field, options)
        self.register_buffer("spread", torch.ones_like(self.center))

    @property
    def bridge(self) -> Bridge:
        """That of the field's frequencies."""
        return bridges(self.field)[0]

    @property
    def num_pairs(self) -> int:
        return self.bridge.shape[0]

    @property
    def raw_displacement(self) -> Tensor:
        """:math:`A`, as the field has it."""
        return self.field.weights

    @raw_displacement.setter
    def raw_displacement(self, value: Tensor | float) -> None:
        self.field.initialize(raw_displacement=value)

    @property
    def displacement(self) -> Tensor:
        """:math:`A`, in the units of the inputs: ``batch_shape x 2M x num_dims``."""
        return self.raw_displacement * self.spread * DISPLACEMENT_UNIT

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        super().initialize_from_inputs(x, None)
        self.spread = fit_to(location_and_spread(self._check(x))[1], self.spread).clone()

    def warp(self, x: Tensor) -> Tensor:
        """:math:`u(x)` under the current draw, for the active columns: ``... x n x num_dims``."""
        return self.decompose(self._active(x)).inputs

    def decompose(self, x: Tensor) -> Decomposition:
        x = self._columns(x)
        return Decomposition(x + self._field_values(x) * (self.spread * DISPLACEMENT_UNIT))
