"""The rows that a start is computed from."""

import math

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, SequentialSampler

from .._utils.checks import check_tensor
from .._utils.rows import read_batch, row_dim
from .._utils.seeds import permutation
from ..linalg.missing import allows_missing

MAX_ROWS = 2048
MIN_ROWS, MAX_ENTRIES = 256, 2**23  # fewer rows of large images, whose activations must fit in memory


def _sample_size(x: Tensor, dim: int) -> int:
    return min(MAX_ROWS, max(MIN_ROWS, MAX_ENTRIES // max(math.prod(x.shape[dim + 1 :]), 1)))


def sample_loader(model: nn.Module, loader: DataLoader) -> tuple[Tensor, Tensor | None]:
    """A sample of a loader's inputs and targets: the rows that drew the smallest random keys so far."""
    kept: list[Tensor] = []
    for batch in loader:
        x, targets = read_batch(model, batch)
        y = () if targets is None else (targets,)
        if any(not isinstance(part, Tensor) or part.shape[:1] != x.shape[:1] for part in y):
            raise ValueError("The second part of a DataLoader's batch must be a tensor with a target for each row.")
        parts = [torch.rand(len(x), device="cpu"), x, *y]
        parts = [torch.cat(pair) for pair in zip(kept, parts, strict=True)] if kept else parts
        size = _sample_size(x, 0)
        rows = parts[0].argsort()[:size]
        kept = [part[rows] for part in parts]
        if len(rows) == size and not isinstance(loader.sampler, SequentialSampler):
            break  # it shuffles, or it is a stream that may never end
    if not kept:
        raise ValueError("The DataLoader gave no batch. Pass one over the training data.")
    device = next(model.parameters(), kept[1]).device
    return kept[1].to(device), kept[2].to(device) if len(kept) > 2 else None


def sample_rows(
    model: nn.Module, inputs: tuple[Tensor, ...], y: Tensor | None, likelihood: nn.Module | None
) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """At most ``MAX_ROWS`` rows of the inputs, and of the targets as ``... x n x T``."""
    dim = row_dim(model, inputs[0])
    num_rows = inputs[0].size(dim)
    if num_rows == 0:
        raise ValueError("train_x has no rows. Pass the training inputs.")
    if y is not None:
        if allows_missing(likelihood) and isinstance(y, Tensor):
            y = torch.where(y.isnan(), y.nanmean(), y) if y.is_floating_point() else y
        shape = check_tensor("train_y", y).shape
        if num_rows not in shape[-2:]:
            raise ValueError(
                f"train_x has {num_rows} rows, but train_y has shape {tuple(shape)}. Give each row a target."
            )
        y = y if (len(shape) == dim + 2 and shape[-2] == num_rows) or shape[-1] != num_rows else y.unsqueeze(-1)
    size = _sample_size(inputs[0], dim)
    if num_rows > size:
        rows = permutation(num_rows)[:size].to(inputs[0].device)
        inputs = tuple(part.index_select(dim, rows) for part in inputs)
        y = None if y is None else y.index_select(-2, rows)
    return inputs, y
