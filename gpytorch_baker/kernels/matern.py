import math
from typing import Any

import gpytorch
import torch
from torch import Tensor

from .._utils.host import is_traced
from ..linalg.matern import matern_matrix


class MaternKernel(gpytorch.kernels.MaternKernel):
    """GPyTorch's Matern kernel. Its gradient in training takes two passes over the matrix instead of a dozen.

    >>> kernel, x = MaternKernel(ard_num_dims=2), torch.randn(5, 2)
    >>> torch.allclose(kernel(x).to_dense(), kernel.eval()(x).to_dense(), atol=1e-5)
    True
    """

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        is_differentiated = x1.requires_grad or x2.requires_grad or self.lengthscale.requires_grad
        if diag or params.get("last_dim_is_batch") or is_traced(x1) or (is_differentiated and not self.training):
            return super().forward(x1, x2, diag=diag, **params)
        is_square = x1 is x2 or (not is_differentiated and torch.equal(x1, x2))
        centre, zero = x1.detach().mean(-2, keepdim=True), x1.new_zeros(1, 1)
        first = scaled_inputs(self, x1 - centre)
        return matern_matrix(self.nu, first, first if is_square else scaled_inputs(self, x2 - centre), zero, zero)


def scaled_inputs(kernel: gpytorch.kernels.MaternKernel, x: Tensor) -> Tensor:
    """``x`` in the units that ``matern_matrix`` takes."""
    return x * (math.sqrt(2 * kernel.nu) / kernel.lengthscale)
