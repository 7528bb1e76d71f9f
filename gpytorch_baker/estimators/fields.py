"""The default regression model: one field moves the inputs, and sets the amplitudes, the noise and the mean."""

from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean

from ..kernels import ModulatedBaKerKernel, WarpedBaKerKernel
from ..models.field_mean import FieldMean
from ..nn.field import BaKerField, FieldPart
from .kernels import matern, scaled, with_lengthscale_prior

SMOOTHNESS = (2.5, 0.5)
NUM_OTHER_OUTPUTS = len(SMOOTHNESS) + 2  # after the warp: an amplitude for each term, the noise and the mean
MAX_PAIRS = 128


class FieldModel(NamedTuple):
    kernel: Kernel
    mean: Mean | None
    noise: FieldPart | None = None


def num_pairs(num_rows: int) -> int:
    return min(max(round(0.75 * num_rows**0.5), 4), MAX_PAIRS)


def default_field(num_rows: int, num_dims: int, batch_shape: torch.Size, **options: object) -> BaKerField:
    count = num_pairs(num_rows)
    field = BaKerField(num_dims, num_dims + NUM_OTHER_OUTPUTS, num_pairs=count, batch_shape=batch_shape, **options)  # type: ignore[arg-type]
    field.training_dtype = torch.float32
    return with_lengthscale_prior(field)


def field_model(field: BaKerField) -> FieldModel:
    """The sum of a smooth and a rough Matern kernel on the same warped inputs, each with its own amplitude."""
    num_dims, batch_shape, terms = field.num_dims, field.batch_shape, []
    for place, nu in enumerate(SMOOTHNESS):
        base = matern(nu, num_dims, batch_shape)
        warped = WarpedBaKerKernel(base, num_dims, field=field.part(0, num_dims))
        terms.append(scaled(ModulatedBaKerKernel(warped, num_dims, field=field.part(num_dims + place)), batch_shape))
    mean, noise = (field.part(field.num_outputs - place) for place in (1, 2))
    return FieldModel(terms[0] + terms[1], FieldMean(mean), noise)
