"""The rows that a model is called with: their checks, their layout, and loaders of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .batches import split_batch, tensors_of
from .checks import check_columns, check_tensor, dtype_of
from .host import VariationalStrategyBase, is_traced
from .protocols import FlattensInputs, HasBackbone, HasRowDim, declares
from .seeds import generator_for
from .source import Source

Inputs = Tensor | Sequence[Tensor]


def embedder_of(model: nn.Module) -> Callable[[Any], Tensor] | None:
    return model.input_embedder() if declares(model, HasBackbone) else None


def as_inputs(model: nn.Module, x: Inputs, name: str) -> tuple[Tensor, ...]:
    """Check ``x``, a tensor or a tuple of them, and return the arguments of ``model``. A backbone runs here."""
    if (embed := embedder_of(model)) is not None and not any(is_traced(part) for part in tensors_of(x)):
        x = embed(x)
    is_tuple = isinstance(x, (tuple, list)) and len(x) > 0 and all(isinstance(part, Tensor) for part in x)
    inputs = tuple(check_tensor(name, part) for part in (x if is_tuple else [x]))
    if any(part.dim() == 0 for part in inputs):
        raise ValueError(f"{name} must have a row for each point, but it is a scalar. Reshape it to 1 x 1.")
    if isinstance(model, (ExactGP, ApproximateGP, Kernel)):
        inputs = tuple(part.unsqueeze(-1) if part.dim() == 1 else part for part in inputs)
    if declares(model, FlattensInputs):
        inputs = tuple(model.as_rows(part) for part in inputs)
    if isinstance(model, ExactGP) and model.train_inputs is not None:
        if len(inputs) != len(model.train_inputs):
            raise ValueError(f"The model takes {len(model.train_inputs)} inputs: pass {name} as a tuple of as many.")
        for part, train in zip(inputs, model.train_inputs, strict=True):
            check_columns(part, train.size(-1), type(model).__name__)
            check_tensor(name, part, train.dtype)
    if is_stock_gp(model):
        for strategy in model.modules():
            if isinstance(strategy, VariationalStrategyBase) and len(getattr(strategy, "inducing_points", ())):
                check_columns(inputs[0], strategy.inducing_points.size(-1), type(model).__name__)
    for part in inputs:
        if part.is_floating_point() and embed is None:  # integers may be indices
            check_tensor(name, part, dtype_of(model))
    return inputs


def takes_indices(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding) for layer in network.modules())


def row_dim(model: nn.Module, x: Tensor) -> int:
    """The dimension of ``x`` that counts points: -2 for a stock GP, else 0, unless the model has a ``row_dim``."""
    if declares(model, HasRowDim):
        return model.row_dim(x)
    return x.dim() - 2 if isinstance(model, (ExactGP, Kernel)) or is_stock_gp(model) else 0


def is_stock_gp(model: nn.Module) -> bool:
    """Whether ``model`` is a GP whose ``forward`` is its prior at the inputs that it is called with.

    So is one whose ``__call__`` only flattens them first, with a method ``as_rows``.
    """
    return type(model).__call__ in (ExactGP.__call__, ApproximateGP.__call__) or declares(model, FlattensInputs)


def read_batch(model: nn.Module, batch: Any) -> tuple[Tensor, Any]:
    """The inputs in one batch of a ``DataLoader``, embedded if the model has a backbone, and its targets or None."""
    embed = embedder_of(model)
    x, y = split_batch(batch, embed is not None)
    return check_tensor("A DataLoader's batch", x if embed is None else embed(x)), y


def loader_inputs(model: nn.Module, loader: DataLoader) -> Iterator[tuple[Tensor, ...]]:
    """The arguments of ``model`` for each batch of a ``Source``, on its device."""
    device = next(itertools.chain(model.parameters(), model.buffers()), torch.zeros(())).device
    embed = embedder_of(model)
    for x, _ in Source(loader, embed is not None).epoch(generator_for(0)):
        x = check_tensor("A DataLoader's batch", x if embed is None else embed(x))
        yield as_inputs(model, x.to(device), "A DataLoader's batch")


def distinct_indices(values: np.ndarray) -> np.ndarray:
    """For each row, its place among the distinct rows, in the order of their bytes."""
    flat = np.ascontiguousarray(values.reshape(len(values), -1) + 0)  # adding 0 turns -0.0 into 0.0
    if flat.dtype.kind == "f":
        flat[np.isnan(flat)] = np.nan  # NaN has many bit patterns
    return np.unique(flat.view(f"V{flat.shape[1] * flat.itemsize}").ravel(), return_inverse=True)[1].astype(np.int64)


def run_kernels(output: object) -> None:
    """Make the kernels behind a lazy result run."""
    if isinstance(output, MultivariateNormal):
        output.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)
