"""Stock kernels whose hyperparameters are learned as logarithms, under the priors of the default models."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.priors import HalfCauchyPrior, NormalPrior, Prior
from torch import Tensor

from .._utils.parameters import location_and_spread
from .matern import MaternKernel
from .warped_baker_kernel import WarpedBaKerKernel

REGRESSION_SPREAD, CLASS_SPREAD = 1.5, 0.4  # of the priors on the columns' log lengthscales, around their mean


def column_units(x: Tensor) -> Tensor:
    """For ``n x d``, each column's standard deviation, or if it has two values half their distance: ``1 x d``.

    >>> column_units(torch.tensor([[0.0, 0], [0, 3], [0, 6], [4, 7]]))
    tensor([[2.0000, 2.7386]])
    """
    (low, high), spread = x.aminmax(dim=0), location_and_spread(x)[1]
    has_two = ((x == low) | (x == high)).all(0) & (spread <= high - low)
    return torch.where(has_two, high / 2 - low / 2, spread)


def scaled(kernel: Kernel, batch_shape: torch.Size, variance: Tensor | float = 1.0) -> ScaleKernel:
    """``kernel`` times a variance, under a wide prior around ``variance``."""
    scale = ScaleKernel(kernel, batch_shape=batch_shape, outputscale_constraint=Positive(torch.exp, torch.log))
    scale.register_prior("outputscale_prior", NormalPrior(torch.as_tensor(variance).log(), 3.0), _log_outputscale)
    return scale


def matern(
    nu: float, units: Tensor, batch_shape: torch.Size, is_regression: bool = True, columns: Sequence[int] | None = None
) -> Kernel:
    """With a lengthscale for each column of these ``units``, or for some ``columns`` of them."""
    columns = None if columns is None or len(columns) == units.size(-1) else list(columns)
    units = units if columns is None else units[:, columns]
    options = {"batch_shape": batch_shape, "active_dims": columns}
    kernel = MaternKernel(
        nu, ard_num_dims=units.size(-1), lengthscale_constraint=Positive(torch.exp, torch.log), **options
    )
    return with_lengthscale_prior(kernel, units, is_regression)


def warped(base: Kernel, units: Tensor, is_regression: bool) -> WarpedBaKerKernel:
    """With a warp of its own, whose weights have a standard Normal prior."""
    kernel = WarpedBaKerKernel(base, units.size(-1), batch_shape=base.batch_shape)
    kernel.register_prior("displacement_prior", NormalPrior(0.0, 1.0), _displacement)
    return with_lengthscale_prior(kernel, units, is_regression)


def lengthscale_prior(units: Tensor) -> Prior:
    """For :func:`relative_logs` of lengthscales."""
    return NormalPrior(relative_logs(units.log()), REGRESSION_SPREAD)


def with_lengthscale_prior(kernel: Any, units: Tensor, is_regression: bool) -> Any:
    """Add a prior that pulls the columns' lengthscales together, each in its own unit.

    For classes it is narrow, since labels constrain the lengthscales less, but its Cauchy tails allow a few outliers.
    """
    kernel.register_buffer("log_units", units.log(), persistent=False)
    if is_regression:
        kernel.register_prior("lengthscale_prior", lengthscale_prior(units), _relative_log_lengthscale)
    else:
        kernel.register_prior("lengthscale_prior", HalfCauchyPrior(CLASS_SPREAD), _log_lengthscale_distance)
    return kernel


def equalize_lengthscales(kernel: Kernel, log_factor: float = 0.0) -> None:
    """In each part that has that prior, give all columns their median lengthscale, each in its own unit."""
    for part in kernel.modules():
        if isinstance(part, Kernel) and hasattr(part, "log_units") and part.raw_lengthscale.requires_grad:
            logs = part.raw_lengthscale.data
            logs[:] = (logs - part.log_units).median(-1, keepdim=True).values + part.log_units + log_factor


def scale_rare_columns(kernel: Kernel, center: Tensor, units: Tensor) -> Tensor:
    """A start reads a sample, in which a column of rare values may be constant. There, let the warps use its unit.

    :param center: The mean of that sample.
    :return: The factor by which each column's scale has changed.
    """
    warps = [part for part in kernel.modules() if isinstance(part, WarpedBaKerKernel)]
    stand_in = location_and_spread(center)[1]  # the spread that a constant column gets
    factor = torch.where(warps[0].spread == stand_in, units / stand_in, 1) if warps else torch.ones_like(units)
    for warp in warps:
        warp.spread = warp.spread * factor
    return factor


def relative_logs(logs: Tensor) -> Tensor:
    return logs - logs.mean(-1, keepdim=True)


# A prior that names its parameter by a string cannot be pickled, so each has a function.
def _log_outputscale(kernel: Kernel) -> Tensor:
    return kernel.raw_outputscale


def _displacement(kernel: Kernel) -> Tensor:
    return kernel.raw_displacement


def _relative_log_lengthscale(kernel: Kernel) -> Tensor:
    return relative_logs(kernel.raw_lengthscale)


def _log_lengthscale_distance(kernel: Kernel) -> Tensor:
    return relative_logs(kernel.raw_lengthscale - kernel.log_units).abs()
