"""The user's arrays and datasets, before scikit-learn checks them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from narwhals.stable.v2.dependencies import is_into_dataframe
from scipy import sparse
from sklearn.utils import check_array
from torch import Tensor

from .._utils.checks import check_unmasked
from .._utils.memory import require_memory
from .._utils.seeds import generator_for
from .._utils.source import Source
from ..nn.backbone import Backbone

NUM_VIEWS = 4  # of each augmented row


class Numbers(NamedTuple):
    """Rows as ``numeric_inputs`` gives them, which an estimator takes in the place of its frame."""

    values: np.ndarray


def as_numpy(name: str, value: Any) -> Any:
    """``value``, with tensors turned into arrays, also those in a list. Masked entries are refused."""
    if isinstance(value, (list, tuple)) and value and isinstance(value[0], Tensor):
        return np.stack([as_numpy(name, row) for row in value])
    if not isinstance(value, Tensor):
        return check_unmasked(name, value)
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def as_arrays(dataset: Any, verbose: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """The inputs of a ``Dataset`` or ``DataLoader``, and its targets if it has any."""
    inputs, targets = zip(*Source(dataset, False).epoch(generator_for(0), verbose), strict=True)
    return np.concatenate([as_numpy("X", batch_tensor(x)) for x in inputs]), joined_targets(targets)


def batch_tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"The inputs in a batch of X must be a tensor, but are a {type(x).__name__}. Only a DKL-BN estimator whose "
            "extractor is a backbone takes tuples and dicts."
        )
    return x


def joined_targets(batches: Sequence[Any]) -> np.ndarray | None:
    return None if batches[0] is None else np.concatenate([np.asarray(as_numpy("y", y)) for y in batches])


def as_inputs(X: Any) -> Any:
    """A frame or a masked array as it is, and anything else as a dense array. A list keeps its mixed types."""
    if is_into_dataframe(X) or np.ma.isMaskedArray(X):
        return X
    if hasattr(X, "to_frame"):
        raise ValueError(
            f"X must be a 2D table, but is a {type(X).__name__}. For one column pass X.to_frame(), and for one row "
            "select it with a list, as in frame.iloc[[0]]."
        )
    if sparse.issparse(X):
        work, fix = f"A dense copy of the sparse X of shape {X.shape}", "Pass the categories themselves, in a frame."
        require_memory(8 * math.prod(X.shape), torch.device("cpu"), work, fix)
        return X.toarray()
    if isinstance(X, (list, tuple)) and any(map(np.ma.isMaskedArray, X)):
        return np.ma.array(X)
    if are_sequences(X) and len({row.shape for row in X}) > 1:
        raise ValueError(
            "X holds arrays of unequal shapes. Only a DKL-BN estimator takes such sequences: with its default network, "
            "or with yours as BatchNormExtractor.on(network, trainable=True), which then meets no padding."
        )
    array = np.asarray(as_numpy("X", X))
    return np.array(X, dtype=object) if array.dtype.kind == "U" else array


def precisions(X: Any) -> np.ndarray:
    """The relative rounding error of each column of a frame, or of a whole array, in the type that it came in."""
    types = list(X.dtypes) if hasattr(X, "columns") and hasattr(X, "dtypes") else [getattr(X, "dtype", float)]
    names = [str(each).lower() for each in types]
    return np.array([np.finfo(name if name == "float32" else float).eps for name in names], float)


def is_gap(value: Any) -> bool:
    """None, NaN, NaT or pandas' NA."""
    return value is None or not ((value == value) is True or (value == value) is np.True_)


def check_present(name: str, values: Any, fix: str) -> Any:
    """Refuse NaN, None, pandas' NA and infinity."""
    array = np.asarray(values)
    if array.dtype == object:
        is_fine = not any(map(is_gap, array.flat))
    else:
        is_fine = array.dtype.kind != "f" or np.isfinite(array).all()
    if not is_fine:
        raise ValueError(f"{name} contains NaN, a missing value or infinity. {fix}")
    return values


def for_each_row(name: str, values: Any, num_rows: int, fix: str) -> np.ndarray:
    """A number, or one for each row, as ``n`` finite ones."""
    values = np.full(num_rows, values) if isinstance(values, numbers.Real) else as_numpy(name, values)
    array = check_array(check_present(name, values, fix), ensure_2d=False, dtype=np.float64, input_name=name)
    if array.shape != (num_rows,):
        raise ValueError(f"{name} must have shape {(num_rows,)}, one for each row, but has {array.shape}.")
    return array


def as_weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    fix = "Use 0 to drop a row."
    weight = for_each_row("sample_weight", 1 if sample_weight is None else sample_weight, num_rows, fix)
    if (weight < 0).any():
        raise ValueError(f"Negative values in data passed to `sample_weight`. {fix}")
    if not weight.any():
        raise ValueError("sample_weight is all zero. Give at least two rows a positive weight.")
    return weight


def as_exposure(exposure: Any, num_rows: int) -> np.ndarray | None:
    fix = "Give the time or the population over which each row was counted, and drop the rows that have none."
    if exposure is not None and not ((exposure := for_each_row("exposure", exposure, num_rows, fix)) > 0).all():
        raise ValueError(f"exposure must be positive. {fix}")
    return exposure


def are_sequences(X: Any) -> bool:
    """Whether ``X`` is a list of matrices, or an array or a series that holds them as objects."""
    is_list = isinstance(X, list) or (getattr(X, "dtype", None) == np.dtype(object) and X.ndim == 1)
    return is_list and len(X) > 0 and getattr(next(iter(X)), "ndim", 0) == 2


def backbone_inputs(X: Any) -> Any:
    """A table or a list of rows as an array. A tuple is the backbone's arguments, and a dict its keywords."""
    return np.asarray(as_inputs(X)) if is_table(X) or isinstance(X, list) else X


def is_table(X: Any) -> bool:
    """Whether ``X`` has columns that scikit-learn should check. Tokens may come in any length."""
    is_real = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind == "f"
    return is_real or is_into_dataframe(X) or sparse.issparse(X)


def targets_of(source: Source, verbose: bool) -> np.ndarray | None:
    return joined_targets([y for _, y in source.epoch(verbose=verbose)])


@torch.no_grad()
def embedded(backbone: Backbone, source: Source, is_augmented: bool, verbose: bool) -> tuple[np.ndarray, Any]:
    """The embeddings, ``n x d`` or if augmented ``n x NUM_VIEWS x d``, and the targets or None."""
    views = []
    for _ in range(NUM_VIEWS if is_augmented else 1):
        embeddings, targets = zip(*((backbone(x).cpu(), y) for x, y in source.epoch(verbose=verbose)), strict=True)
        views.append(as_numpy("X", torch.cat(embeddings).float()))
    return np.stack(views, 1) if is_augmented else views[0], joined_targets(targets)
