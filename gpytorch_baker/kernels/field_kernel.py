from typing import Any

from gpytorch.kernels import Kernel, Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad, RBFKernelGradGrad
from torch import Tensor

from .._utils.parameters import location_and_spread, set_constrained
from ..nn.field import FIRST_LENGTHSCALE, BaKerField, Field, check_field
from .bridged_kernel import BridgedKernel, take_kernel_keywords
from .wrapper_kernel import WrapperKernel

DERIVATIVE_KERNELS = (Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad, RBFKernelGradGrad)


class FieldKernel(WrapperKernel, BridgedKernel):
    """A base kernel that a field changes from place to place.

    A field of the kernel's own has the kernel's ``lengthscale``. A given one brings its own, and may serve others too.
    """

    def __init__(
        self, base_kernel: Kernel, num_dims: int, num_outputs: int, field: Field | None, options: dict[str, Any]
    ) -> None:
        if not isinstance(base_kernel, Kernel):
            raise TypeError(f"base_kernel must be a GPyTorch kernel, but got {type(base_kernel).__name__}.")
        if any(isinstance(part, DERIVATIVE_KERNELS) for part in base_kernel.modules()):
            raise TypeError(
                f"A {type(self).__name__} does not apply the chain rule, so around a kernel of derivatives it would "
                "give wrong covariances. Use that kernel by itself."
            )
        if field is None:
            super().__init__(num_dims, **take_kernel_keywords(options))
            field = BaKerField(num_dims, num_outputs, batch_shape=self.batch_shape, scales_inputs=False, **options)
        else:
            self.has_lengthscale, active_dims = False, options.pop("active_dims", None)
            check_field(field, num_dims, num_outputs, options)
            super().__init__(num_dims, batch_shape=field.batch_shape, active_dims=active_dims)
        self.field: Any = field
        self.base_kernel = base_kernel

    def initialize_from_inputs(self, x: Tensor, y: Tensor | None) -> None:
        if self.has_lengthscale:
            super().initialize_from_inputs(x, None)
            set_constrained(self, "lengthscale", FIRST_LENGTHSCALE * location_and_spread(x)[1] * self.num_dims**0.5)
            self.field.initialize_from_inputs(x, None)

    def _columns(self, x: Tensor) -> Tensor:
        """The active columns, also if a wrapper has not selected them."""
        return x if x.size(-1) <= self.num_dims else self._active(x)

    def _field_values(self, x: Tensor) -> Tensor:
        return self.field(self._centered(x) / self.lengthscale if self.has_lengthscale else x)
