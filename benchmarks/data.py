"""Readers for the data folder: ``$GPYTORCH_BAKER_DATA``, or ``../shared/data`` beside the repository.

``tabular`` and ``images`` fall back on the publishers' own files, which they download once into ``DOWNLOADS``.
"""

import gzip
import io
import os
import tempfile
import urllib.request
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import torch
from filelock import FileLock
from sklearn.datasets import load_svmlight_file
from torch import Tensor

ROOT = Path(os.environ.get("GPYTORCH_BAKER_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gpytorch_baker"

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
URLS = {
    "a3a": "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary/a3a",
    "ionosphere": f"{UCI}/ionosphere/ionosphere.data",
    "sonar": f"{UCI}/undocumented/connectionist-bench/sonar/sonar.all-data",
    "wdbc": f"{UCI}/breast-cancer-wisconsin/wdbc.data",
    "airfoil": f"{UCI}/00291/airfoil_self_noise.dat",
    "power": f"{UCI}/00294/CCPP.zip",
    "wine-red": f"{UCI}/wine-quality/winequality-red.csv",
    "wine-white": f"{UCI}/wine-quality/winequality-white.csv",
}
SHAPES = {  # rows and features
    "a3a": (3185, 123),
    "ionosphere": (351, 34),
    "sonar": (208, 60),
    "wdbc": (569, 30),
    "airfoil": (1503, 5),
    "power": (9568, 4),
    "wine-red": (1599, 11),
    "wine-white": (4898, 11),
}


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


def frame(name: str) -> pd.DataFrame:
    """One of the tables in ``frames``, as ``read_csv`` gives it, with a column ``time`` parsed."""
    path = locate(f"frames/{name}.csv.gz")
    return pd.read_csv(path, parse_dates=["time"] if name == "bikes" else None)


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


def first_sheet(workbook: bytes) -> np.ndarray:
    """The numbers below the header row in the first sheet of an ``.xlsx`` file."""
    with zipfile.ZipFile(io.BytesIO(workbook)) as archive:
        sheet = ElementTree.fromstring(archive.read("xl/worksheets/sheet1.xml"))
    rows = [[float(value.text or "nan") for value in row.findall(".//{*}v")] for row in sheet.findall(".//{*}row")[1:]]
    return np.array([row for row in rows if row])


def read_original(name: str, content: bytes) -> tuple[Tensor, Tensor]:
    """The inputs and targets in a publisher's file, as ``table`` gives them."""
    if name == "a3a":
        x, y = load_svmlight_file(io.BytesIO(content), n_features=SHAPES[name][1], zero_based=False)
        values = np.column_stack([x.toarray(), y > 0])
    elif name == "power":
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            values = first_sheet(archive.read("CCPP/Folds5x2_pp.xlsx"))
    elif name == "airfoil":
        values = np.loadtxt(content.decode().splitlines())
    elif name in ("wine-red", "wine-white"):
        values = np.loadtxt(content.decode().splitlines(), delimiter=";", skiprows=1)
    else:
        fields = np.loadtxt(content.decode().splitlines(), dtype=str, delimiter=",")
        x, y = (fields[:, 2:], fields[:, 1]) if name == "wdbc" else (fields[:, :-1], fields[:, -1])
        values = np.column_stack([x.astype(float), y == ("g" if name == "ionosphere" else "M")])
    return torch.from_numpy(values[:, :-1]), torch.from_numpy(values[:, -1])


def download(name: str) -> Path:
    """The publisher's file. It is kept only once it has been read and has the right size."""
    url = URLS[name]
    path = DOWNLOADS / url.rpartition("/")[2]
    if not path.exists():
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
            shape = tuple(read_original(name, content)[0].shape)
            if shape != SHAPES[name]:
                raise ValueError(f"expected {SHAPES[name]} rows and features, but got {shape}")
        except (OSError, ValueError, LookupError, zipfile.BadZipFile) as error:
            raise OSError(f"Could not get {url} ({error}). Put that file in {DOWNLOADS}.") from error
        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=DOWNLOADS, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
    return path


def tabular(name: str) -> tuple[Tensor, Tensor]:
    """One of the sets in ``URLS``, from the data folder if it is there."""
    if (ROOT / "tabular" / f"{name}.csv").exists():
        return table(f"tabular/{name}")
    return read_original(name, download(name).read_bytes())


def images(name: str) -> Split:
    """MNIST, FashionMNIST or CIFAR10 as ``mnist`` gives them, from the data folder, or else through torchvision."""
    if (ROOT / "images" / name / "raw" / "train-images-idx3-ubyte.gz").exists():
        return mnist(name)
    if name == "CIFAR10" and (ROOT / "images" / "cifar10").exists():
        files = ([f"train_{index}" for index in range(1, 6)], ["test"])
        archives = [[np.load(locate(f"images/cifar10/{file}.npz")) for file in part] for part in files]
        arrays = [[np.concatenate([archive[key] for archive in part]) for key in "xy"] for part in archives]
    else:
        from torchvision import datasets

        DOWNLOADS.mkdir(parents=True, exist_ok=True)
        with FileLock(DOWNLOADS / f"{name}.lock"):
            sets = [getattr(datasets, name)(DOWNLOADS, train=train, download=True) for train in (True, False)]
        arrays = [[part.data, part.targets] for part in sets]
    parts = []
    for x, y in arrays:
        pixels = torch.as_tensor(x)
        parts += [(pixels.unsqueeze(1) if pixels.dim() == 3 else pixels.permute(0, 3, 1, 2)) / 255, torch.as_tensor(y)]
    return Split(*parts)
