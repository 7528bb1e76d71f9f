"""The user's arrays, before scikit-learn checks them."""

import math
from typing import Any

import numpy as np
import torch
from narwhals.stable.v2.dependencies import is_into_dataframe
from scipy import sparse
from torch import Tensor

from .._utils.checks import check_unmasked
from .._utils.memory import require_memory


def as_numpy(name: str, value: Any) -> Any:
    """``value``, with tensors turned into arrays, also those in a list. Masked entries are refused."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return np.stack([as_numpy(name, row) for row in value])
    if not isinstance(value, Tensor):
        return check_unmasked(name, value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def as_inputs(X: Any) -> Any:
    """A frame or a masked array as it is, and anything else as a dense array. A list keeps its mixed types."""
    if is_into_dataframe(X) or np.ma.isMaskedArray(X):
        return X
    if sparse.issparse(X):
        work, fix = f"A dense copy of the sparse X of shape {X.shape}", "Pass the categories themselves, in a frame."
        require_memory(8 * math.prod(X.shape), torch.device("cpu"), work, fix)
        return X.toarray()
    if isinstance(X, (list, tuple)) and any(map(np.ma.isMaskedArray, X)):
        return np.ma.array(X)
    array = np.asarray(as_numpy("X", X))
    return np.array(X, dtype=object) if array.dtype.kind == "U" else array


def precisions(X: Any) -> np.ndarray:
    """The relative rounding error of each column of a frame, or of a whole array, in the type that it came in."""
    types = list(X.dtypes) if hasattr(X, "columns") and hasattr(X, "dtypes") else [getattr(X, "dtype", float)]
    names = [str(each).lower() for each in types]
    return np.array([np.finfo(name if name == "float32" else float).eps for name in names], float)
