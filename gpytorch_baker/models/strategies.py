"""The variational strategies inside :class:`~gpytorch_baker.models.DKLBN`."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel
from torch import Tensor

from .._utils.precision import full_precision
from ..variational import CopulaIndependentMultitaskVariationalStrategy, CopulaVariationalStrategy

RELATIVE_JITTER = 1e-5


class HeadStrategy(CopulaVariationalStrategy):
    """Works on features. If its inducing points are inputs, each call brings their ``inducing_features``."""

    keeps_base_prediction = True

    @property
    def jitter_val(self) -> float:
        """GPyTorch's, or more for a kernel of large variance, whose rounding errors grow with it."""
        kernels = [kernel for kernel in self.model.modules() if isinstance(kernel, ScaleKernel)]
        return max([super().jitter_val, *(RELATIVE_JITTER * kernel.outputscale.max().item() for kernel in kernels)])

    @jitter_val.setter
    def jitter_val(self, value: float) -> None:
        CopulaVariationalStrategy.jitter_val.fset(self, value)

    def forward(
        self, x: Tensor, inducing_points: Tensor, *args: Any, inducing_features: Tensor | None = None, **kwargs: Any
    ) -> MultivariateNormal:
        points = inducing_points if inducing_features is None else inducing_features.expand(*x.shape[:-2], -1, -1)
        return super().forward(x, points, *args, **kwargs)

    @full_precision()
    def kl_divergence(self) -> Tensor:
        return super().kl_divergence()


class MultitaskHeadStrategy(CopulaIndependentMultitaskVariationalStrategy):
    @full_precision()
    def kl_divergence(self) -> Tensor:
        return super().kl_divergence()
