"""The default model of the GP classifier."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor

from ..kernels.monotone import MonotoneInputKernel
from ..nn.field import BaKerField
from .fields import FieldModel, num_pairs
from .kernels import default_kernel
from .likelihoods import batch_of
from .rows import Rows

MAX_QUANTILE_ROWS = 4096


class ClassMeans(ConstantMean):
    """For each class, a constant plus one output of a field that they share. Inputs are ``n x d``, or have a batch."""

    def __init__(self, field: BaKerField) -> None:
        super().__init__(batch_shape=batch_of(field.num_outputs))
        self.field = field

    def forward(self, x: Tensor) -> Tensor:
        values = self.field(x)
        if not self.batch_shape:
            return super().forward(x) + values.squeeze(-1)
        is_own = torch.eye(values.size(-1), dtype=values.dtype, device=values.device).unsqueeze(-2)
        return super().forward(x) + (values * is_own).sum(-1)


def class_model(rows: Rows, route: str) -> FieldModel:
    """One kernel for all classes. A few neighbours say little of a probability, so that route adds a field's mean."""
    num_dims, sample = rows.x.size(-1), rows.sample(MAX_QUANTILE_ROWS).x
    kernel: Kernel = MonotoneInputKernel(default_kernel(num_dims, torch.Size(), is_regression=False), sample)
    if route != "neighbors":
        return FieldModel(kernel.double(), None)
    field: Any = BaKerField(num_dims, rows.num_outputs, num_pairs=num_pairs(rows.size))
    field.training_dtype = torch.float32
    return FieldModel(kernel.double(), ClassMeans(field))
