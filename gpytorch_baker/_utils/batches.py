"""The inputs of a backbone, which are a tensor, or a tuple or dict of tensors with a row for each input."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import check_unmasked

TARGET_KEYS = ("labels", "label")


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    """``x`` with ``function`` applied to each tensor or array that has rows. Anything else, such as a flag, stays."""
    if isinstance(x, Mapping):
        return {key: map_tensors(function, value) for key, value in x.items()}
    if isinstance(x, (tuple, list)):
        return tuple(map_tensors(function, part) for part in x)
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        x = torch.from_numpy(np.require(check_unmasked("An input", x), requirements=["C", "W"]))
    return function(x) if isinstance(x, Tensor) and x.dim() else x


def tensors_of(x: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, x)
    return found


def count_rows(x: Any) -> int:
    """The number of rows, on which all the tensors in ``x`` must agree."""
    sizes = [part.size(0) for part in tensors_of(x)]
    if not sizes:
        raise TypeError(
            f"The inputs must be a tensor, or a tuple or dict of tensors, but got a {type(x).__name__} that has none. "
            "Tokenize text with return_tensors='pt', turn images into tensors, and put other datasets in a DataLoader."
        )
    if any(size != sizes[0] for size in sizes[1:]):
        raise ValueError(f"Each tensor of the inputs must have a row for each input, but their lengths are {sizes}.")
    return sizes[0]


def take_rows(x: Any, index: Tensor) -> Any:
    return map_tensors(lambda part: part[index], x)


def split_batch(batch: Any, is_for_backbone: bool) -> tuple[Any, Any]:
    """The inputs and the targets (or None) in one batch of a ``DataLoader``.

    For most models those are its first two parts. For a backbone, the targets are a dict's ``labels`` or ``label``, or
    the last part of a tuple, unless that is a mask: 0 or 1 for each token of the first part.

    >>> tokens, mask, y = torch.ones(4, 9).long(), torch.ones(4, 9), torch.ones(4)
    >>> [len(split_batch(batch, True)[0]) for batch in [(tokens, mask, y), (tokens, mask)]]
    [2, 2]
    """
    if is_for_backbone and isinstance(batch, Mapping):
        inputs = {key: value for key, value in batch.items() if key not in TARGET_KEYS}
        return inputs, next((batch[key] for key in TARGET_KEYS if key in batch), None)
    if not isinstance(batch, (tuple, list)):
        return batch, None
    first, last = batch[0], batch[-1]
    if len(batch) == 1 or not is_for_backbone:
        return first, batch[1] if len(batch) > 1 else None
    if _is_mask(last, first):
        return tuple(batch), None
    return first if len(batch) == 2 else tuple(batch[:-1]), last


def _is_mask(mask: Any, sequences: Any) -> bool:
    if not (isinstance(mask, Tensor) and isinstance(sequences, Tensor)):
        return False
    are_sequences = sequences.dim() == (3 if sequences.is_floating_point() else 2)
    return are_sequences and mask.shape == sequences.shape[:2] and bool(((mask == 0) | (mask == 1)).all())
