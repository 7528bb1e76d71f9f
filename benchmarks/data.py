"""Readers for the data folder: ``$GPYTORCH_BAKER_DATA``, or ``../shared/data`` beside the repository."""

import gzip
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROOT = Path(os.environ.get("GPYTORCH_BAKER_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


class Split(NamedTuple):
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor


def locate(relative: str) -> Path:
    path = ROOT / relative
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Set GPYTORCH_BAKER_DATA to a folder that holds {relative}.")
    return path


def table(relative: str) -> tuple[Tensor, Tensor]:
    """The inputs and the last column of a CSV file with a header line, in float64."""
    values = torch.from_numpy(np.loadtxt(locate(f"{relative}.csv"), delimiter=",", skiprows=1))
    return values[:, :-1], values[:, -1]


def standardize(train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
    """Both parts in float32, scaled by the training part's mean and standard deviation."""
    spread, location = torch.std_mean(train, dim=0)
    spread = torch.where(spread > 0, spread, 1.0)
    return ((train - location) / spread).float(), ((test - location) / spread).float()


def random_split(x: Tensor, y: Tensor, seed: int, train_fraction: float = 0.5) -> Split:
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(y)))
    train, test = order[: int(train_fraction * len(y))], order[int(train_fraction * len(y)) :]
    return Split(x[train], y[train], x[test], y[test])


def standardized(split: Split, targets: bool = True) -> Split:
    train_x, test_x = standardize(split.train_x, split.test_x)
    train_y, test_y = standardize(split.train_y, split.test_y) if targets else (split.train_y, split.test_y)
    return Split(train_x, train_y.float(), test_x, test_y.float())


def mnist(name: str = "MNIST") -> Split:
    """Images (``n x 1 x 28 x 28``, in [0, 1]) and labels of MNIST or FashionMNIST, from the original files."""

    def read(file: str, header: int) -> Tensor:
        raw = gzip.decompress(locate(f"images/{name}/raw/{file}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

    parts = []
    for part in ("train", "t10k"):
        parts += [read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28) / 255, read(f"{part}-labels-idx1", 8).long()]
    return Split(*parts)
