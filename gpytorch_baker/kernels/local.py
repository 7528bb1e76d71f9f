"""What a kernel is like around each of some points."""

import math

from gpytorch.kernels import Kernel
from torch import Tensor

from ..linalg.kernel_matrices import call_kernel

CORRELATION = math.exp(-0.5)  # that of an RBF kernel at one lengthscale


def local_amplitude(kernel: Kernel, x: Tensor) -> Tensor:
    """The prior standard deviation at ``... x n x d`` points: ``... x n``."""
    return call_kernel(kernel, x, x, diag=True).sqrt()


def local_lengthscale(kernel: Kernel, starts: Tensor, ends: Tensor, distances: Tensor) -> Tensor:
    """The distance at which the correlation first falls to ``CORRELATION``, or the largest of the ``distances``.

    :param starts: ``S x n x d``: for each of ``S`` rising distances, one end of a segment around each point.

    >>> import torch
    >>> from gpytorch.kernels import RBFKernel
    >>> h = torch.logspace(-2, 1, 60)
    >>> ends = h.view(-1, 1, 1) / 2
    >>> round(local_lengthscale(RBFKernel().initialize(lengthscale=0.3), -ends, ends, h).item(), 2)
    0.3
    """
    covariance = call_kernel(kernel, starts, ends, diag=True)
    correlation = (covariance / (local_amplitude(kernel, starts) * local_amplitude(kernel, ends))).cummin(0).values
    above, below = correlation[:-1], correlation[1:]
    shares = ((above - CORRELATION) / (above - below).clamp_min(1e-12)).clamp(0, 1)  # of each step that lies before it
    return distances[0] * (distances.log().diff() @ shares).exp()
