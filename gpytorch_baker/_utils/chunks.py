"""Training rows that are read a chunk at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.models import ExactGP
from torch import Tensor
from torch.utils.data import DataLoader

from .checks import check_tensor, check_unmasked
from .seeds import new_seed


class Chunk(NamedTuple):
    """``x`` is ``n x d``; ``y`` and the known ``noise``, if there is any, are ``n``."""

    x: Tensor
    y: Tensor
    noise: Tensor | None = None


class ChunkedGP(ExactGP):
    """An exact GP that reads its rows in chunks. ``StreamingMarginalLogLikelihood`` takes these."""


class Stream:
    """Rows outside the model: two arrays, perhaps memory-mapped, or a ``DataLoader``. A model's copies share them."""

    def __init__(self, x: Any, y: Any) -> None:
        if isinstance(x, DataLoader):
            if y is not None:
                raise ValueError("A DataLoader brings its own targets, in batches of (x, y). Pass train_y=None.")
        elif not all(isinstance(part, (np.ndarray, Tensor)) for part in (x, y)):
            raise TypeError(
                f"train_x and train_y must be tensors or NumPy arrays, but got {type(x).__name__} and "
                f"{type(y).__name__}. For a DataLoader, pass it as train_x, with train_y=None."
            )
        else:
            check_shapes(x, y)
        self.x, self.y = x, y

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stream":
        return self

    def chunks(self, size: int, noise: Tensor | None) -> Iterator[Chunk]:
        """:param noise: The known noise of these rows first, and perhaps of others after them."""
        if not isinstance(self.x, DataLoader):
            yield from array_chunks(self.x, self.y, None if noise is None else noise[: len(self.y)], size)
            return
        for batch in self.x:
            if not isinstance(batch, (tuple, list)) or len(batch) != (2 if noise is None else 3):
                raise ValueError(
                    "The DataLoader must give (x, y), or (x, y, noise) if and only if the likelihood has fixed noise."
                )
            check_shapes(*batch[:2])
            yield from array_chunks(batch[0], batch[1], None if noise is None else batch[2], size)


def check_shapes(x: Any, y: Any) -> None:
    if x.ndim not in (1, 2) or tuple(y.shape) != (len(x),):
        raise ValueError(f"x must be n x d and y must be n, but they are {tuple(x.shape)} and {tuple(y.shape)}.")


def sample_arrays(x: Any, y: Any, size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """At most ``size`` random rows of two arrays, reading no others."""
    check_shapes(x, np.asarray(y))
    generator = np.random.default_rng(new_seed())
    rows = np.sort(generator.choice(len(x), min(size, len(x)), replace=False))
    return _tensor("train_x", x[rows]).to(device), _tensor("train_y", y[rows]).to(device)


def _tensor(name: str, rows: np.ndarray | Tensor) -> Tensor:
    return torch.from_numpy(np.array(check_unmasked(name, rows))) if isinstance(rows, np.ndarray) else rows


def array_chunks(x: Any, y: Any, noise: Tensor | None, size: int) -> Iterator[Chunk]:
    if noise is not None and noise.shape != (len(y),):
        raise ValueError(f"The known noise must have a value for each of {len(y)} rows, but is {tuple(noise.shape)}.")
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        inputs, targets = (
            check_tensor(name, _tensor(name, part[rows])) for name, part in (("train_x", x), ("train_y", y))
        )
        yield Chunk(inputs.reshape(len(inputs), -1), targets, None if noise is None else noise[rows])
