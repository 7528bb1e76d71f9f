"""Columns that are at the limit of their floating-point type."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import warn

ROUNDING_STEPS = 8  # how far apart a short computation can leave values that should be equal
MIN_RESOLUTION = 1e-3  # in standard deviations; finer rounding does no harm


def precision_of(x: Tensor) -> float:
    """The relative rounding error of arithmetic on ``x``. Half precision is only stored, and computed in float32."""
    return torch.finfo(torch.float32 if x.is_floating_point() and x.element_size() <= 4 else torch.float64).eps


def rounding_step(x: Tensor, eps: Tensor | float) -> Tensor:
    """The gap between neighbouring numbers at the size of each column of ``... x n x d``: ``... x 1 x d``."""
    return eps * x.double().abs().amax(-2, keepdim=True).log2().floor().exp2()


def is_constant(x: Tensor, eps: Tensor | float) -> Tensor:
    """Whether each column of ``... x n x d`` changes by no more than rounding: ``... x 1 x d``.

    >>> is_constant(torch.tensor([[1.0, 1.0], [1.0000001, 1.001]]), torch.finfo().eps)
    tensor([[ True, False]])
    """
    low, high = x.double().aminmax(dim=-2, keepdim=True)
    return high / 2 - low / 2 <= ROUNDING_STEPS / 2 * rounding_step(x, eps)


def warn_if_rounded(x: Tensor, eps: Tensor | float, name: str, columns: Sequence[Any] = ()) -> None:
    """Warn of a column of ``n x d`` that lies so far from zero that its type has merged its values.

    :param columns: Their names. Default: their indices.
    """
    low, high = x.double().aminmax(dim=0)
    steps, is_flat = rounding_step(x, eps)[0], is_constant(x, eps)[0]
    is_far = (low < high) & (high - low < torch.minimum(low.abs(), high.abs()))
    is_far &= steps > MIN_RESOLUTION * x.double().std(0, correction=0)
    for column in (is_far & ~(is_flat & (steps < 1))).nonzero()[:, 0].tolist():  # whole numbers are never a residue
        if x[:, column].double().unique().diff().median() <= steps[column]:
            warn(
                f"Column {columns[column] if columns else column!r} of {name} is near {high[column]:.3g}, where its "
                f"type rounds to steps of {steps[column]:.3g}, so its values have merged. Load it as float64, or "
                "subtract an offset before converting it to float32."
            )
            return
