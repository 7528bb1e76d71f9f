r"""A kernel split into the work for each row and the work for each pair of rows.

.. math:: k(x, x') = \sum_j e^{g_j(x)} \, k_j\big(z_j(x), z_j(x')\big) \, e^{g_j(x')}

Fields, maps and scales go into :math:`z_j` and :math:`g_j`. So they run once for a row, however many matrices it is in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import gpytorch
import torch
from gpytorch.kernels import AdditiveKernel, Kernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor

from .._utils.protocols import inherits
from ..linalg.kernel_matrices import Matrix, active_columns, dense_float64, evaluate_kernel
from ..linalg.matern import matern_matrix
from .bridged_kernel import BridgedKernel
from .matern import MaternKernel, scaled_inputs
from .modulated_baker_kernel import ModulatedBaKerKernel
from .monotone import MonotoneInputKernel
from .seasonal import GrowingKernel
from .warped_baker_kernel import WarpedBaKerKernel


class Term(NamedTuple):
    """One term at ``n`` rows.

    :param base: :math:`k_j`: the smoothness of a Matern kernel, or any other kernel, or a function of the points that
        gives their covariance.
    :param points: :math:`z_j`, ``... x n x e``
    :param log_amplitude: :math:`g_j`, ``... x n x 1``
    """

    base: float | Kernel | Callable[[Tensor], Matrix]
    points: Tensor
    log_amplitude: Tensor

    @classmethod
    def of(cls, base: float | Kernel | Callable[[Tensor], Matrix], points: Tensor) -> "Term":
        return cls(base, points, points.new_zeros(*points.shape[:-1], 1))

    def times(self, log_amplitude: Tensor) -> "Term":
        return Term(self.base, self.points, self.log_amplitude + log_amplitude)

    def map(self, function: Callable[..., Tensor], *others: "Term") -> "Term":
        """Apply ``function`` to the points, and to the log amplitudes, of this term and the ``others``."""
        return Term(self.base, *map(function, self[1:], *(other[1:] for other in others)))

    def matrix(self, other: "Term") -> Tensor:
        if isinstance(self.base, float):
            return matern_matrix(self.base, self.points, other.points, self.log_amplitude, other.log_amplitude)
        is_kernel = isinstance(self.base, Kernel)
        base = evaluate_kernel(self.base, self.points, other.points) if is_kernel else self.base(self.points)
        return dense_float64(base) * self.log_amplitude.exp() * other.log_amplitude.exp().mT

    def variance(self) -> Tensor:
        scale = (2 * self.log_amplitude[..., 0]).exp()
        if isinstance(self.base, float):
            return scale
        return scale * to_dense(evaluate_kernel(self.base, self.points, self.points, diag=True))


def terms_of(kernel: Kernel, x: Tensor) -> list[Term]:
    """The terms of a kernel with one output at ``... x n x d``. Call it within ``sharing_field_values``.

    >>> kernel, x = ScaleKernel(WarpedBaKerKernel(MaternKernel(), 2)), torch.randn(5, 2)
    >>> torch.allclose(covariance_of_terms(terms_of(kernel, x)).float(), kernel(x).to_dense(), atol=1e-5)
    True
    """
    if not any(inherits(kernel, kind, "__call__") for kind in (Kernel, BridgedKernel)):
        return [Term.of(AdditiveKernel(kernel), x)]  # a sum calls its parts
    return _of_forward(kernel, active_columns(kernel, x))


def _of_forward(kernel: Kernel, x: Tensor) -> list[Term]:
    if inherits(kernel, ScaleKernel, "forward"):
        log_scale = kernel.outputscale.log()[..., None, None] / 2
        return [term.times(log_scale) for term in _of_forward(kernel.base_kernel, x)]
    if inherits(kernel, AdditiveKernel, "forward"):
        return [term for part in kernel.kernels for term in terms_of(part, x)]
    if inherits(kernel, WarpedBaKerKernel, "forward"):
        return terms_of(kernel.base_kernel, kernel._warp(x))
    if inherits(kernel, ModulatedBaKerKernel, "forward"):
        log_amplitude = kernel._field_values(x)
        return [term.times(log_amplitude) for term in terms_of(kernel.base_kernel, x)]
    if inherits(kernel, MonotoneInputKernel, "forward"):
        return terms_of(kernel.base_kernel, kernel.map(x))
    if inherits(kernel, GrowingKernel, "forward"):
        terms = terms_of(kernel.base_kernel, x)
        if kernel.level_variance:  # a constant is a Matern kernel at one point
            terms.append(
                Term.of(0.5, torch.zeros_like(x[..., :1])).times(x.new_tensor(kernel.level_variance).log() / 2)
            )
        log_amplitude = kernel.amplitude(x).log().unsqueeze(-1)
        return [term.times(log_amplitude) for term in terms]
    if any(inherits(kernel, kind, "forward") for kind in (MaternKernel, gpytorch.kernels.MaternKernel)):
        return [Term.of(float(kernel.nu), scaled_inputs(kernel, x.double()))]  # x may lie far from zero
    return [Term.of(kernel, x)]


def covariance_of_terms(rows: Sequence[Term], columns: Sequence[Term] | None = None) -> Tensor:
    """The kernel matrix between the rows of two sets of terms, or within one."""
    return functools.reduce(torch.add, map(Term.matrix, rows, rows if columns is None else columns))
