import math
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .wrapper_kernel import Decomposition, WrapperKernel


class SphereKernel(WrapperKernel):
    r"""Any kernel, on places that are given as longitude and latitude in degrees.

    .. math:: k(x, x') = k_\text{base}(u(x), u(x')), \qquad u = (\cos\phi \cos\lambda, \cos\phi \sin\lambda, \sin\phi)

    Distances are then chords of the unit sphere. They are right across the date line and at the poles, and longitudes
    may run from -180 or from 0.

    :param base_kernel: A kernel on three columns.
    :param options: ``active_dims`` names the longitude and then the latitude.

    >>> from gpytorch.kernels import RBFKernel
    >>> SphereKernel(RBFKernel())(torch.tensor([[-180.0, 40.0]]), torch.tensor([[180.0, 40.0]])).to_dense().item()
    1.0
    """

    def __init__(self, base_kernel: Kernel, **options: Any) -> None:
        super().__init__(**options)
        self.base_kernel = base_kernel

    def decompose(self, x: Tensor) -> Decomposition:
        if x.size(-1) != 2:
            raise ValueError(f"A SphereKernel takes two columns, but got {x.size(-1)}. Name them with active_dims.")
        return Decomposition(on_sphere(x))


def on_sphere(degrees: Tensor) -> Tensor:
    """Unit vectors ``... x 3``, for longitudes and latitudes ``... x 2``."""
    longitude, latitude = (degrees * degrees.new_tensor(math.pi / 180)).unbind(-1)
    return torch.stack([latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], -1)
