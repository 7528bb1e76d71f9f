"""The user's arrays, before scikit-learn checks them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._utils.checks import check_unmasked


def as_numpy(name: str, value: Any) -> Any:
    """``value``, with tensors turned into arrays, also those in a list. Masked entries are refused."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return np.stack([as_numpy(name, row) for row in value])
    if not isinstance(value, Tensor):
        return check_unmasked(name, value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def precisions(X: Any) -> np.ndarray:
    """The relative rounding error of each column of a frame, or of a whole array, in the type that it came in."""
    types = list(X.dtypes) if hasattr(X, "columns") and hasattr(X, "dtypes") else [getattr(X, "dtype", float)]
    names = [str(each).lower() for each in types]
    return np.array([np.finfo(name if name == "float32" else float).eps for name in names], float)
