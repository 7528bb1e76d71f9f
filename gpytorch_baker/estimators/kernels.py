"""The kernel that a GP estimator starts from."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.priors import HalfCauchyPrior, NormalPrior
from torch import Tensor, nn

from .._utils.host import replicate
from ..kernels import WarpedBaKerKernel
from ..kernels.matern import MaternKernel

REGRESSION_SPREAD, CLASS_SPREAD = 1.5, 0.4  # of the priors on the columns' log lengthscales, around their mean


def scaled(kernel: Kernel, batch_shape: torch.Size) -> ScaleKernel:
    """``kernel`` times a variance that is learned as a logarithm, under a wide prior."""
    scale = ScaleKernel(kernel, batch_shape=batch_shape, outputscale_constraint=Positive(torch.exp, torch.log))
    scale.register_prior("outputscale_prior", NormalPrior(0.0, 3.0), _log_outputscale)
    return scale


def default_kernel(num_dims: int, batch_shape: torch.Size, is_regression: bool) -> Kernel:
    """A warped Matern 5/2 kernel, to which regression adds a rough part, Matern 1/2."""
    smoothness = (2.5, 0.5) if is_regression else (2.5,)
    parts = [scaled(matern(nu, num_dims, batch_shape, is_regression), batch_shape) for nu in smoothness]
    kernel = WarpedBaKerKernel(sum(parts[1:], parts[0]), num_dims, batch_shape=batch_shape)
    kernel.register_prior("displacement_prior", NormalPrior(0.0, 1.0), _displacement)
    return with_lengthscale_prior(kernel, is_regression)


def start_default(kernel: Kernel, is_regression: bool) -> None:
    """Give all columns one lengthscale, since they are standardized already, and a classifier a large variance."""
    for part in kernel.modules():
        if isinstance(part, Kernel) and part.has_lengthscale:
            logs = part.raw_lengthscale.data
            logs[:] = logs.median(-1, keepdim=True).values + (0 if is_regression else 0.7)
        if isinstance(part, ScaleKernel) and not is_regression:
            part.raw_outputscale.data.fill_(1.5)


def matern(nu: float, num_dims: int, batch_shape: torch.Size, is_regression: bool = True) -> Kernel:
    kernel = MaternKernel(
        nu, ard_num_dims=num_dims, batch_shape=batch_shape, lengthscale_constraint=Positive(torch.exp, torch.log)
    )
    return with_lengthscale_prior(kernel, is_regression)


def with_lengthscale_prior(module: Any, is_regression: bool = True) -> Any:
    """Add a prior that pulls the columns' lengthscales together.

    For classes it is narrow, since labels constrain the lengthscales less, but its Cauchy tails allow a few outliers.
    """
    if is_regression:
        module.register_prior("lengthscale_prior", NormalPrior(0.0, REGRESSION_SPREAD), _relative_log_lengthscale)
    else:
        module.register_prior("lengthscale_prior", HalfCauchyPrior(CLASS_SPREAD), _log_lengthscale_distance)
    return module


# A prior that names its parameter by a string cannot be pickled, so each has a function.
def _log_outputscale(kernel: Kernel) -> Tensor:
    return kernel.raw_outputscale


def _displacement(kernel: Kernel) -> Tensor:
    return kernel.raw_displacement


def _relative_log_lengthscale(kernel: Kernel) -> Tensor:
    return kernel.raw_lengthscale - kernel.raw_lengthscale.mean(-1, keepdim=True)


def _log_lengthscale_distance(kernel: Kernel) -> Tensor:
    return _relative_log_lengthscale(kernel).abs()


def own_copy(name: str, module: Any, kind: type[nn.Module]) -> Any:
    """A copy to train of what the user passed as ``name``, or None."""
    if module is not None and not isinstance(module, kind):
        raise TypeError(f"{name} must be None or a {kind.__name__}, but got {type(module).__name__}.")
    return None if module is None else replicate(module).cpu().train()


def own_kernel(kernel: Any, batch_shape: torch.Size, is_shared: bool = False) -> Kernel:
    """A copy of the user's kernel, with a variance to learn if it has none."""
    kernel = own_copy("kernel", kernel, Kernel)
    if kernel.batch_shape not in ((), batch_shape):
        raise ValueError(f"kernel must be unbatched, or have a member for each output, {list(batch_shape)}.")
    if any(isinstance(part, ScaleKernel) for part in kernel.modules()):
        return kernel
    return scaled(kernel, kernel.batch_shape if is_shared else batch_shape)
