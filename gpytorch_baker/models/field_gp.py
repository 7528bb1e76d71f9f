"""The default regression model: one field moves the inputs, and sets the amplitudes, the noise and the mean."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import AdditiveKernel, Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from torch import Tensor, nn

from .._utils.checks import check_tensor
from .._utils.parameters import location_and_spread
from ..initialization.targets import starting_targets
from ..kernels import ModulatedBaKerKernel, OutputKernel, WarpedBaKerKernel
from ..kernels.priors import (
    column_units,
    equalize_lengthscales,
    lengthscale_prior,
    matern,
    relative_logs,
    scale_rare_columns,
    scaled,
)
from ..likelihoods import HeteroskedasticLikelihood
from ..nn.field import BaKerField, FieldPart, check_field
from .nearest_neighbor_gp import NearestNeighborGP
from .series import Series, TimeKernel
from .structure import OutputNoise, OwnFunctions, curve_columns, group_terms

SMOOTHNESS = (2.5, 0.5)
NUM_OTHER_OUTPUTS = len(SMOOTHNESS) + 2  # after the warp: an amplitude for each term, the noise and the mean
MAX_PAIRS = 128
MIN_NOISE = 1e-6  # as a share of the targets' variance
MAX_EXACT_ROWS = 3000
MAX_EXACT_ENTRIES = 25_000_000  # over all outputs: each draw keeps a Cholesky factor of this size
NUM_NEIGHBORS = 24
NUM_TEST_NEIGHBORS, MAX_TEST_NEIGHBORS = 64, 128  # the first is for one column, and grows with the root of their number
MAX_DRAWS, DRAWN_ROWS = 8, 4000  # the draws times the rows are at most the second


def default_field(
    num_rows: int, num_dims: int, batch_shape: torch.Size, num_further: int = 0, **options: Any
) -> BaKerField:
    """:param num_further: Outputs for the amplitudes of further terms."""
    count = min(max(round(0.75 * num_rows**0.5), 4), MAX_PAIRS)
    field = BaKerField(
        num_dims, num_dims + NUM_OTHER_OUTPUTS + num_further, num_pairs=count, batch_shape=batch_shape, **options
    )
    field.training_dtype = torch.float32
    return field


def default_sizes(num_dims: int, num_outputs: int) -> dict[str, Any]:
    """The keywords of ``NearestNeighborGP`` for the default models."""
    return {
        "num_neighbors": NUM_NEIGHBORS,
        "num_test_neighbors": min(round(NUM_TEST_NEIGHBORS * num_dims**0.5), MAX_TEST_NEIGHBORS),
        "max_exact_rows": min(MAX_EXACT_ROWS, int((MAX_EXACT_ENTRIES / num_outputs) ** 0.5)),
    }


def default_draws(num_rows: int) -> int:
    """For an exact prediction. With more rows a draw costs more, and draws differ less; 0 stands for the medians."""
    count = min(DRAWN_ROWS // num_rows, MAX_DRAWS)
    return count if count > 1 else 0


class StandardizedMean(Mean):
    """A constant plus any field, both in the standard units of the targets ``y``, ``batch_shape x n``."""

    center: Tensor
    unit: Tensor

    def __init__(self, y: Tensor, field: FieldPart | None) -> None:
        super().__init__()
        for name, value in zip(("center", "unit"), location_and_spread(y.unsqueeze(-1)), strict=True):
            self.register_buffer(name, value[..., 0])
        self.offset, self.field = nn.Parameter(torch.zeros_like(self.center)), field

    def finish_start(self) -> None:
        self.offset.data.zero_()

    def forward(self, x: Tensor) -> Tensor:
        values = torch.zeros_like(x[..., 0]) if self.field is None else self.field(x).squeeze(-1)
        return torch.addcmul(self.center, self.unit, values + self.offset)


class FieldGP(NearestNeighborGP):
    r"""A GP for regression that is stationary unless the data ask for more. ``BaKerGPRegressor`` fits this model.

    .. math:: k(x, x') = \sum_j e^{a_j(x)} \, k_j\big(x + u(x), x' + u(x')\big) \, e^{a_j(x')}

    The :math:`k_j` are a Matern 5/2 and a Matern 1/2 kernel. One :class:`~gpytorch_baker.nn.BaKerField` gives the warp
    :math:`u`, the log amplitudes :math:`a_j`, the log of the noise, and a term of the mean. Where an input is time, a
    random walk, a damped slope and the seasons are added. The field then reads only the other columns, unless the time
    is the only column and has no season. The priors follow the scales of the columns and of the targets.

    Up to 3,000 rows it predicts exactly, by default under up to 8 draws. Beyond, it predicts from
    :math:`64 \sqrt{d}` neighbours, at most 128, with the medians of the field's weights.

    :param train_x: ``n x d``. The model gets its dtype and its device.
    :param train_y: ``n``, or ``T x n`` for several independent targets.
    :param likelihood: Default: a noise that the field sets. Pass a ``FixedNoiseGaussianLikelihood`` for a known noise,
        or ``GaussianSites`` for counts and other observations.
    :param time: The column that is time, or None. By default a single column is.
    :param periods: Seasons that are always tried, in the units of that column. Others come from the periodogram.
    :param groups: Columns that hold the codes of groups, such as subjects. Each group gets a random offset, and a curve
        of its own along the columns that vary within groups. A dictionary names those columns for each.
    :param outputs: For correlated outputs, a row for each observed value: the column that numbers them, from 0.
    :param field: One with :math:`d + 4` outputs, and one more for each of the ``groups``, and for a time beside
        other columns. Default: one of :math:`0.75 \sqrt{n}` pairs, from 4 to 128.
    :param options: Those of :class:`NearestNeighborGP`, such as ``weights``, ``mean`` and ``max_exact_rows``.

    >>> from gpytorch_baker import fit, predict
    >>> x = 1000 * torch.rand(50, 2)
    >>> model = fit(FieldGP(x, 5 + x[:, 0] / 100))
    >>> predict(model, torch.tensor([[500.0, 500.0]])).mean.round()
    tensor([10.])
    """

    def __init__(
        self,
        train_x: Tensor,
        train_y: Tensor,
        likelihood: Likelihood | None = None,
        *,
        time: int | str | Series | None = "auto",
        periods: Sequence[float] = (),
        groups: Sequence[int] | Mapping[int, Sequence[int]] = (),
        outputs: int | None = None,
        field: BaKerField | None = None,
        **options: Any,
    ) -> None:
        x, y = checked_rows(train_x, train_y)
        (num_rows, num_dims), batch_shape, units = x.shape, y.shape[:-1], column_units(x.detach())
        codes = [*groups] if outputs is None else [*groups, outputs]
        if not set(codes) <= set(range(num_dims)):
            raise ValueError(f"groups and outputs must be numbers of columns, 0 to {num_dims - 1}, but got {codes}.")
        time = (0 if num_dims == 1 and not codes else None) if time == "auto" else time
        if not (time is None or isinstance(time, Series) or time in range(num_dims)):
            raise ValueError(f"time must be None or the number of a column, 0 to {num_dims - 1}, but got {time!r}.")
        values, has_others = starting_targets(y.detach(), likelihood), time is not None and num_dims > 1
        series = Series.of(x.detach(), values, time, periods) if isinstance(time, int) else time
        field = default_field(num_rows, num_dims, batch_shape, len(groups) + has_others) if field is None else field
        check_field(field, num_dims, num_dims + NUM_OTHER_OUTPUTS + len(groups) + has_others, {})
        variance = location_and_spread(values.unsqueeze(-1))[1][..., 0, 0].square()
        task = None if outputs is None else (outputs, int(x[:, outputs].max()) + 1)
        kernel = _field_kernel(x.detach(), field, units, variance, groups, task)
        field.ignored_dims = codes
        if isinstance(series, Series):
            kernel = TimeKernel(kernel, series, field.part(field.num_outputs - 1) if has_others else None)
            if has_others or series.seasons or series.dates:  # a field's waves would add cycles to a forecast
                field.ignored_dims = [*codes, series.column]
        if likelihood is None:
            floor = GreaterThan(MIN_NOISE * variance.unsqueeze(-1).squeeze(0), torch.exp, torch.log)
            noise: Any = {"field": field.part(num_dims + 2), "noise_constraint": floor}
            likelihood = OutputNoise(num_dims, *task, **noise) if task else HeteroskedasticLikelihood(num_dims, **noise)
        mean = options.pop("mean", None) or StandardizedMean(values, field.part(num_dims + 3))
        super().__init__(x, y, likelihood, kernel, mean=mean, **default_sizes(num_dims, batch_shape.numel()) | options)
        # Here the prior counts once. GPyTorch would read one of the field's own for each part that uses the field.
        self.register_prior("field_lengthscale_prior", lengthscale_prior(units), _relative_field_lengthscale)
        self.__dict__["field"] = field  # its parts are submodules already
        self.to(x.device, x.dtype)

    def finish_start(self) -> None:
        equalize_lengthscales(self.covar_module)
        factor = scale_rare_columns(self.covar_module, self.field.center, column_units(self.train_inputs[0].detach()))
        if self.field.raw_lengthscale.requires_grad:
            self.field.raw_lengthscale.data.add_(factor.log())

    def default_draws(self) -> int:
        return default_draws(len(self.train_inputs[0])) if self.is_exact else 0


def checked_rows(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = check_tensor("train_x", x), check_tensor("train_y", y)
    x = x.unsqueeze(-1) if x.dim() == 1 else x
    if not x.is_floating_point():
        raise TypeError(f"train_x must hold real numbers, but has dtype {x.dtype}. Convert it with .double().")
    if x.dim() != 2 or not x.numel() or y.dim() not in (1, 2) or y.size(-1) != len(x):
        raise ValueError(
            f"train_x must be n x d and train_y n, but they are {tuple(x.shape)} and {tuple(y.shape)}. Give one target "
            "as a vector, and several as T x n."
        )
    return x, y.to(x)


def _field_kernel(
    x: Tensor, field: BaKerField, units: Tensor, variance: Tensor, groups: Any, task: tuple[int, int] | None
) -> Kernel:
    """:param task: The column of the outputs, and their number."""
    num_dims, batch_shape, terms = field.num_dims, field.batch_shape, []
    others = [j for j in range(num_dims) if j not in (*groups, task and task[0])]
    for place, nu in enumerate(SMOOTHNESS if others else ()):
        warped = WarpedBaKerKernel(
            matern(nu, units, batch_shape, columns=others), num_dims, field=field.part(0, num_dims)
        )
        term: Kernel = ModulatedBaKerKernel(warped, num_dims, field=field.part(num_dims + place))
        term = term if task is None else term * OutputKernel(task[1], active_dims=[task[0]])
        terms.append(scaled(term, batch_shape, variance))
    if task is not None and others:
        terms.append(scaled(OwnFunctions(*task, others, units), batch_shape, variance))
    for place, column in enumerate(groups):
        curve = groups[column] if isinstance(groups, Mapping) else curve_columns(x, column, others)
        terms += group_terms(column, curve, units, field.part(num_dims + NUM_OTHER_OUTPUTS + place), variance, task)
    return AdditiveKernel(*terms)


def _relative_field_lengthscale(model: FieldGP) -> Tensor:
    return relative_logs(model.field.raw_lengthscale)
