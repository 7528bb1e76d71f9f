r"""A kernel split into the work for each row and the work for each pair of rows.

.. math:: k(x, x') = \sum_j e^{g_j(x)} \, k_j\big(z_j(x), z_j(x')\big) \, \phi_j(x)^T \phi_j(x') \, e^{g_j(x')}

Fields, maps and scales go into :math:`z_j` and :math:`g_j`. So they run once for a row, however many matrices it is in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    LinearKernel,
    ProductKernel,
    RFFKernel,
    ScaleKernel,
    SpectralDeltaKernel,
)
from linear_operator import to_dense
from torch import Tensor

from .._utils.protocols import inherits
from ..linalg.kernel_matrices import Matrix, active_columns, dense_float64, evaluate_kernel, features_of
from ..linalg.matern import matern_matrix
from .bridged_kernel import BridgedKernel
from .feature_kernel import ExplicitKernel, FeatureKernel
from .groups import GroupKernel, same_codes
from .matern import MaternKernel, scaled_inputs
from .wrapper_kernel import is_wrapper

TILE_ROWS = 256
FEATURE_KERNELS = (FeatureKernel, ExplicitKernel, LinearKernel, RFFKernel, SpectralDeltaKernel)


class Term(NamedTuple):
    """One term at ``n`` rows.

    :param base: :math:`k_j`: the smoothness of a Matern kernel, or any other kernel, or a function of the points that
        gives their covariance. None stands for 1.
    :param points: :math:`z_j`, ``... x n x e``
    :param log_amplitude: :math:`g_j`, ``... x n x 1``
    :param features: :math:`\\phi_j`, ``... x n x F``. None stands for 1.
    :param codes: ``... x n x c``. The term is 0 between rows whose codes differ.
    """

    base: float | Kernel | Callable[[Tensor], Matrix] | None
    points: Tensor
    log_amplitude: Tensor
    features: Tensor | None = None
    codes: Tensor | None = None

    @classmethod
    def of(cls, base: float | Kernel | Callable[[Tensor], Matrix], points: Tensor) -> "Term":
        return cls(base, points, points.new_zeros(*points.shape[:-1], 1))

    @classmethod
    def of_features(cls, features: Tensor) -> "Term":
        zeros = features.new_zeros(*features.shape[:-1], 1, dtype=torch.float64)
        return cls(None, zeros, zeros, features.double())

    def times(self, log_amplitude: Tensor) -> "Term":
        return self._replace(log_amplitude=self.log_amplitude + log_amplitude)

    def map(self, function: Callable[..., Tensor], *others: "Term") -> "Term":
        """Apply ``function`` to each tensor of this term, with those of the ``others`` as further arguments."""
        columns = zip(self[1:], *(other[1:] for other in others), strict=True)
        return Term(self.base, *(None if parts[0] is None else function(*parts) for parts in columns))  # type: ignore[arg-type]

    def product(self, other: "Term") -> "Term | None":
        """None unless the two have different factors."""
        pairs = [(getattr(self, name), getattr(other, name)) for name in ("base", "features", "codes")]
        if any(own is not None and theirs is not None for own, theirs in pairs):
            return None
        base, features, codes = (theirs if own is None else own for own, theirs in pairs)
        points = other.points if self.base is None else self.points
        return Term(base, points, self.log_amplitude + other.log_amplitude, features, codes)

    @property
    def is_global(self) -> bool:
        """Whether it has finitely many features."""
        return self.base is None and self.codes is None

    @property
    def is_pairwise(self) -> bool:
        """Whether it gives the covariance between two sets of rows. A function of the points takes only one."""
        return self.base is None or isinstance(self.base, (float, Kernel))

    def scaled_features(self) -> Tensor:
        return self.log_amplitude.exp() if self.features is None else self.features * self.log_amplitude.exp()

    def matrix(self, other: "Term") -> Tensor:
        if self.base is None:
            own = self.scaled_features()
            matrix = own @ (own if other is self else other.scaled_features()).mT
        elif isinstance(self.base, float):
            matrix = matern_matrix(self.base, self.points, other.points, self.log_amplitude, other.log_amplitude)
        else:
            is_kernel = isinstance(self.base, Kernel)
            base = evaluate_kernel(self.base, self.points, other.points) if is_kernel else self.base(self.points)
            matrix = dense_float64(base) * self.log_amplitude.exp() * other.log_amplitude.exp().mT
        if self.base is not None and self.features is not None and other.features is not None:
            matrix = matrix * (self.features @ other.features.mT)
        return (
            matrix
            if self.codes is None or other.codes is None
            else matrix.where(same_codes(self.codes, other.codes), 0)
        )

    def variance(self) -> Tensor:
        scale = (2 * self.log_amplitude[..., 0]).exp()
        scale = scale if self.features is None else scale * self.features.square().sum(-1)
        if self.base is None or isinstance(self.base, float):
            return scale
        return scale * to_dense(evaluate_kernel(self.base, self.points, self.points, diag=True))


def terms_of(kernel: Kernel, x: Tensor, are_active: bool = False) -> list[Term]:
    """The terms of a kernel with one output at ``... x n x d``. Call it within ``sharing_field_values``.

    :param are_active: Whether ``x`` is what the kernel's ``forward`` takes, as in a lazy kernel matrix.

    >>> from gpytorch_baker.kernels import WarpedBaKerKernel
    >>> kernel, x = ScaleKernel(WarpedBaKerKernel(MaternKernel(), 2)), torch.randn(5, 2)
    >>> torch.allclose(covariance_of_terms(terms_of(kernel, x)).float(), kernel(x).to_dense(), atol=1e-5)
    True
    """
    if are_active:
        return _of_forward(kernel, x)
    if not any(inherits(kernel, kind, "__call__") for kind in (Kernel, BridgedKernel)):
        return [Term.of(AdditiveKernel(kernel), x)]  # a sum calls its parts
    return _of_forward(kernel, active_columns(kernel, x))


def _of_forward(kernel: Kernel, x: Tensor) -> list[Term]:
    if inherits(kernel, ScaleKernel, "forward"):
        log_scale = kernel.outputscale.log()[..., None, None] / 2
        return [term.times(log_scale) for term in _of_forward(kernel.base_kernel, x)]
    if inherits(kernel, AdditiveKernel, "forward"):
        return [term for part in kernel.kernels for term in terms_of(part, x)]
    if is_wrapper(kernel):
        inputs, log_amplitude, constant = kernel.decompose(x)
        terms = terms_of(kernel.base_kernel, inputs)
        terms += [Term.of_features(torch.full_like(x[..., :1], constant**0.5))] if constant else []
        return terms if log_amplitude is None else [term.times(log_amplitude) for term in terms]
    if any(inherits(kernel, kind, "forward") for kind in (MaternKernel, gpytorch.kernels.MaternKernel)):
        return [Term.of(float(kernel.nu), scaled_inputs(kernel, x.double()))]  # x may lie far from zero
    if inherits(kernel, gpytorch.kernels.ConstantKernel, "forward"):
        return [Term.of_features(kernel.constant.sqrt().unsqueeze(-1) * torch.ones_like(x[..., :1]))]
    if isinstance(kernel, FEATURE_KERNELS) and (features := features_of(evaluate_kernel(kernel, x, x))) is not None:
        return [Term.of_features(features)]
    if inherits(kernel, GroupKernel, "forward"):
        zeros = x.new_zeros(*x.shape[:-1], 1, dtype=torch.float64)
        return [Term(None, zeros, zeros, codes=x.detach())]
    if inherits(kernel, ProductKernel, "forward"):
        factors: Any = [term for part in kernel.kernels for term in terms_of(part, x)]
        if len(factors) == len(kernel.kernels) and (term := functools.reduce(lambda a, b: a and a.product(b), factors)):
            return [term]
    return [Term.of(kernel, x)]


def covariance_of_terms(rows: Sequence[Term], columns: Sequence[Term] | None = None) -> Tensor:
    """The kernel matrix between the rows of two sets of terms, or within one."""
    return functools.reduce(torch.add, map(Term.matrix, rows, rows if columns is None else columns))


def tiled_covariance(terms: Sequence[Term]) -> Tensor:
    """``covariance_of_terms(terms)`` of many rows: only half of it, in tiles that stay in the processor's cache."""
    count = terms[0].points.size(-2)
    if count <= TILE_ROWS or not all(term.is_pairwise for term in terms):
        return covariance_of_terms(terms)
    spans = [slice(start, start + TILE_ROWS) for start in range(0, count, TILE_ROWS)]
    parts = [[term.map(lambda rows, span=span: rows[..., span, :]) for term in terms] for span in spans]
    tiles = {(i, j): covariance_of_terms(parts[i], parts[j]) for i in range(len(parts)) for j in range(i + 1)}
    rows = ([tiles[i, j] if j <= i else tiles[j, i].mT for j in range(len(parts))] for i in range(len(parts)))
    return torch.cat([torch.cat(row, -1) for row in rows], -2)
