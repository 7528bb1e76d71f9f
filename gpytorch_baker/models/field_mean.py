from gpytorch.means import ConstantMean
from torch import Tensor

from ..nn.field import Field


class FieldMean(ConstantMean):
    """A constant plus a field with one output: a term of low rank, which all rows inform."""

    def __init__(self, field: Field) -> None:
        super().__init__(batch_shape=field.batch_shape)
        self.field = field

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.field(x).squeeze(-1)
