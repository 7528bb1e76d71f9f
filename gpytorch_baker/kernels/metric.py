"""The space in which a kernel is stationary, so that near rows are the correlated ones."""

import functools
import math
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, MultitaskKernel, PeriodicKernel, ProductKernel, ScaleKernel
from torch import Tensor

from ..linalg.dense import join
from ..linalg.kernel_matrices import active_columns
from .groups import GroupKernel, OutputKernel
from .seasonal import SeasonalKernel
from .wrapper_kernel import WrapperKernel


def stationary_inputs(
    kernel: Kernel, x: Tensor, are_active: bool = False, codes: dict[Any, Tensor] | None = None
) -> Tensor:
    """``... x n x d`` as ``... x n x e``: warped, and in units of the lengthscales.

    The terms of a sum lie side by side, each times the root of its variance. A kernel without a lengthscale that this
    function does not know leaves its columns as they are, unless it has a method of this name.

    :param are_active: Whether ``x`` has only the kernel's ``active_dims``, as in a lazy kernel matrix.
    :param codes: Groups have no distances. This gets the rows' codes in each grouping instead, ``n x c``.

    >>> from gpytorch.kernels import RBFKernel
    >>> stationary_inputs(RBFKernel(active_dims=[1]).initialize(lengthscale=0.5), torch.tensor([[1.0, 2.0]])).item()
    4.0
    """
    inside = functools.partial(stationary_inputs, codes=codes)
    if are_active and kernel.active_dims is not None:  # put the columns back in their places
        x = x.new_zeros(*x.shape[:-1], int(kernel.active_dims.max()) + 1).index_copy(-1, kernel.active_dims, x)
    if isinstance(kernel, ScaleKernel):  # it has its base's active_dims
        return inside(kernel.base_kernel, x) * kernel.outputscale.sqrt()[..., None, None]
    if isinstance(kernel, SeasonalKernel):
        return kernel.features(x)
    x = active_columns(kernel, x)
    if isinstance(kernel, (GroupKernel, OutputKernel)):
        if codes is not None:
            codes[str(kernel.active_dims)] = x.detach()[(0,) * (x.dim() - 2)]
        return torch.zeros_like(x[..., :1])
    if hasattr(kernel, "stationary_inputs"):
        return kernel.stationary_inputs(x)
    if isinstance(kernel, MultitaskKernel):
        return inside(kernel.data_covar_module, x)
    if isinstance(kernel, WrapperKernel):
        return inside(kernel.base_kernel, kernel.decompose(x).inputs)
    if isinstance(kernel, (AdditiveKernel, ProductKernel)):
        return join([inside(term, x) for term in kernel.kernels], -1)
    if isinstance(kernel, PeriodicKernel):  # whose lengthscale is a square
        angle, scale = 2 * math.pi * x / kernel.period_length, kernel.lengthscale.rsqrt()
        return torch.cat([angle.cos() * scale, angle.sin() * scale], -1)
    return x / kernel.lengthscale if kernel.has_lengthscale else x
