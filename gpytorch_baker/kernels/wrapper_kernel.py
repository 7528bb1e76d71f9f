"""Kernels that move the inputs of another kernel, or scale its values."""

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from .._utils.precision import full_precision
from .._utils.protocols import inherits
from ..linalg.kernel_matrices import call_kernel
from ..linalg.operators import FeatureOperator
from .feature_kernel import is_same_input


class Decomposition(NamedTuple):
    r"""What a :class:`WrapperKernel` does to its base at ``n`` rows.

    :param inputs: :math:`u(x)`, ``... x n x e``
    :param log_amplitude: :math:`g(x)`, ``... x n x 1``. None stands for 0.
    :param constant: :math:`c`
    """

    inputs: Tensor
    log_amplitude: Tensor | None = None
    constant: float = 0.0


class WrapperKernel(Kernel):
    r"""A kernel around a ``base_kernel``, which describes itself through :meth:`decompose` alone.

    .. math:: k(x, y) = e^{g(x)} \big(k_\text{base}(u(x), u(y)) + c\big) e^{g(y)}

    Its matrices, its blocks in training, its neighbours and its sample paths all follow from that method.

    >>> from gpytorch.kernels import LinearKernel
    >>> class LogInputKernel(WrapperKernel):
    ...     def __init__(self, base_kernel):
    ...         super().__init__()
    ...         self.base_kernel = base_kernel
    ...     def decompose(self, x):
    ...         return Decomposition(x.log())
    >>> LogInputKernel(LinearKernel())(torch.ones(1, 1)).to_dense().item()
    0.0
    """

    uses_call_kernel = True
    base_kernel: Kernel

    def decompose(self, x: Tensor) -> Decomposition:
        """At the active columns ``x``, ``... x n x d``. Each row's result must depend on that row alone."""
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        parts = [self.decompose(x) for x in ((x1,) if is_same_input(x1, x2) else (x1, x2))]
        with full_precision():
            base = call_kernel(self.base_kernel, parts[0].inputs, parts[-1].inputs, diag, **params)
        if parts[0].constant:
            base = to_dense(base) + parts[0].constant
        if parts[0].log_amplitude is None:
            return base
        count = self.num_outputs_per_input(x1, x2)
        scales: Any = [part.log_amplitude.exp() for part in parts]  # type: ignore[union-attr]
        scales = scales if count == 1 else [scale.repeat_interleave(count, -2) for scale in scales]
        if diag:
            return base * (scales[0] * scales[-1]).squeeze(-1)
        if isinstance(base, FeatureOperator) and len(base.factors) == len(scales):
            return FeatureOperator(*map(torch.mul, base.factors, scales))
        return to_dense(base) * (scales[0] * scales[-1].mT)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self.base_kernel.num_outputs_per_input(x1, x2)


def is_wrapper(kernel: Kernel) -> bool:
    """Whether ``decompose`` says all that the kernel does."""
    return inherits(kernel, WrapperKernel, "forward")
