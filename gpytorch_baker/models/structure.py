"""What the default regression model gains where a column names a row's group, or which of several outputs it is."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import NormalPrior
from torch import Tensor, nn

from ..kernels import GroupKernel, ModulatedBaKerKernel, OutputKernel
from ..kernels.groups import one_hot_outputs
from ..kernels.priors import matern, scaled
from ..kernels.wrapper_kernel import Decomposition, WrapperKernel
from ..likelihoods import HeteroskedasticLikelihood
from ..nn.field import FieldPart

MIN_CURVE_ROWS = 3


def curve_columns(x: Tensor, column: int, others: Sequence[int]) -> list[int]:
    """Those of the ``others`` along which a group can have a curve: they vary within it, and have over two values.

    There are none if a typical row's group has fewer than three rows for each of them, too few to tell a curve by.
    """
    ordered = x[x[:, column].argsort()]
    varies = (ordered.diff(dim=0)[ordered[:, column].diff() == 0] != 0).any(0)
    curve = [j for j in others if varies[j] and len(x[:, j].unique()) > 2]
    _, group, counts = x[:, column].unique(return_inverse=True, return_counts=True)
    return curve if counts[group].median() >= MIN_CURVE_ROWS * len(curve) else []


def group_terms(
    column: int,
    curve: Sequence[int],
    units: Tensor,
    amplitude: FieldPart,
    variance: Tensor,
    task: tuple[int, int] | None,
) -> list[Kernel]:
    """A random offset for each group, and a Matern 3/2 curve of its own along the columns ``curve``.

    :param task: The column that numbers correlated outputs, and their number.
    """
    terms: list[Kernel] = [GroupKernel(active_dims=[column])]
    if curve:
        terms.append(GroupKernel(active_dims=[column]) * matern(1.5, units, variance.shape, columns=curve))
    terms = [term if task is None else term * OutputKernel(task[1], active_dims=[task[0]]) for term in terms]
    modulated = (ModulatedBaKerKernel(term, amplitude.num_dims, field=amplitude) for term in terms)
    return [scaled(term, variance.shape, variance) for term in modulated]


class OwnFunctions(WrapperKernel):
    """A function for each output that no other shares, with its own amplitude and lengthscales."""

    def __init__(self, column: int, num_outputs: int, others: Sequence[int], units: Tensor) -> None:
        super().__init__()
        self.column, self.base_kernel = column, GroupKernel(active_dims=[column])
        self.base_kernel = self.base_kernel * matern(2.5, units, torch.Size(), columns=others)
        self.register_parameter("raw_factors", nn.Parameter(torch.zeros(num_outputs, units.size(-1))))
        self.register_prior("factors_prior", NormalPrior(0.0, 1.0), _raw_factors)

    def decompose(self, x: Tensor) -> Decomposition:
        """The factor in the outputs' own column is the amplitude."""
        logs = one_hot_outputs(x[..., self.column, None], len(self.raw_factors)) @ self.raw_factors
        is_code = torch.arange(x.size(-1), device=x.device) == self.column
        return Decomposition(torch.where(is_code, x, x * logs.exp()), logs[..., self.column, None])


class OutputNoise(HeteroskedasticLikelihood):
    """A noise field, times a factor for each output."""

    def __init__(self, num_dims: int, column: int, num_outputs: int, **options: Any) -> None:
        super().__init__(num_dims, **options)
        self.column = column
        self.register_parameter("raw_factors", nn.Parameter(torch.zeros(num_outputs)))

    def noise_at(self, x: Tensor) -> Tensor:
        floor = self.noise_covar.raw_noise_constraint.lower_bound
        logs = one_hot_outputs(x[..., self.column, None], len(self.raw_factors)) @ self.raw_factors
        return floor + (super().noise_at(x) - floor) * logs.exp()


def _raw_factors(kernel: Kernel) -> Tensor:
    return kernel.raw_factors
